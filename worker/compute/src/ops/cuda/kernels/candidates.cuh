// A row's tokens, dealt out to the threads of its block, and ways to rank and cut them without a sort.
//
// Thread t has the places t, t + blockDim.x and so on, so a warp's accesses are contiguous, and a thread can
// drop or reorder its own entries without asking the others. Every thread gets the same return values.

struct alignas(8) Entry {
  float value;
  int token;
};

static inline Entry no_entry() { return {-infinity(), 0x7fffffff}; }

// The higher value goes first, and the lower id on a tie.
static inline bool precedes(Entry a, Entry b) { return a.value > b.value || (a.value == b.value && a.token < b.token); }

static inline Entry exchange(Entry entry, int bits) {
  return {exchange(entry.value, bits), exchange(entry.token, bits)};
}

static inline Entry block_best(Entry own) {
  return block_reduce(own, [](Entry a, Entry b) { return precedes(a, b) ? a : b; });
}

static inline int own_place(int index) { return index * blockDim.x + threadIdx.x; }
static inline int own_count(int places) { return (places + blockDim.x - 1 - threadIdx.x) / blockDim.x; }

// The model's own logits.
struct Logits {
  const Scalar* row;
  int count;
  Entry operator[](int index) const { return {widen(row[own_place(index)]), own_place(index)}; }
};

// The tokens that are still in.
struct Candidates {
  Entry* row;
  int count;
  Entry& operator[](int index) const { return row[own_place(index)]; }
};

// Entries are read in batches, to hide the memory's latency. So `visit` may write up to its index, not beyond.
template <class Source, class Visit>
static inline void for_each(const Source& source, int first, Visit visit) {
  constexpr int BATCH = 8;
  for (; first + BATCH <= source.count; first += BATCH) {
    Entry batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) batch[i] = source[first + i];
#pragma unroll
    for (int i = 0; i < BATCH; i++) visit(batch[i], first + i);
  }
  for (; first < source.count; first++) visit(source[first], first);
}

template <class Source, class Term>
static inline double sum_over(const Source& source, int first, Term term) {
  double sum = 0;
  for_each(source, first, [&](Entry entry, int) { sum += term(entry.value); });
  return block_sum(sum);
}

// Drops the entries from `first` on whose value fails the test.
template <class Test>
static inline void retain(Candidates& candidates, int first, Test test) {
  int kept = first;
  for_each(candidates, first, [&](Entry entry, int) {
    if (test(entry.value)) candidates[kept++] = entry;
  });
  candidates.count = kept;
}

// This thread's best entry among those that `bound` precedes. NaN counts as infinity, so that it is noticed.
template <class Source>
static inline Entry own_best(const Source& source, Entry bound = {infinity(), -1}) {
  Entry best = no_entry();
  for_each(source, 0, [&](Entry entry, int) {
    if (entry.value != entry.value) entry.value = infinity();
    if (precedes(bound, entry) && precedes(entry, best)) best = entry;
  });
  return best;
}

// Visits up to `most` best entries in order, and returns how many there were. Only a winner searches again.
template <class Source, class Visit>
static inline int for_best(const Source& source, int most, Visit visit) {
  Entry own = most > 0 ? own_best(source) : no_entry();
  for (int rank = 0; rank < most; rank++) {
    Entry best = block_best(own);
    if (best.value == -infinity()) return rank;
    visit(best, rank);
    if (best.token == own.token) own = own_best(source, best);
  }
  return most;
}

// Keeps the entries nearest to `centre` until their weights reach `target`, with all that tie with the last.
//
// Distances order like their bits, so this bisects over those. Each probe drops the entries beyond it or
// settles those within it at the front, and either way the next probe has fewer to read.
template <class Weight>
static inline void keep_nearest(Candidates& candidates, double centre, double target, Weight weight) {
  // Most cuts are this near, so doubling from the first finds a bound sooner than halving from infinity.
  constexpr float FIRST_GUESS = 4, LAST_GUESS = 64;
  unsigned low = 0, high = INFINITY_BITS;
  int settled = 0;
  double settled_weight = 0;
  for (float guess = FIRST_GUESS; low < high; guess *= 2) {
    unsigned probe = high == INFINITY_BITS && guess <= LAST_GUESS ? __float_as_uint(guess) : low + (high - low) / 2;
    auto within = [=](float value) { return __float_as_uint(fabsf(float(value - centre))) <= probe; };
    double reached =
        settled_weight + sum_over(candidates, settled, [&](float value) { return within(value) ? weight(value) : 0; });
    if (reached >= target && reached > 0) {
      high = probe;
      retain(candidates, settled, within);
    } else {
      low = probe + 1;
      settled_weight = reached;
      for_each(candidates, settled, [&](Entry entry, int index) {
        if (!within(entry.value)) return;
        candidates[index] = candidates[settled];
        candidates[settled++] = entry;
      });
    }
  }
}

// Puts the entries in order in `candidates.row`, and returns their number. This is a bitonic network whose
// comparisons all point one way, so that the length need not be a power of two.
static inline int sort(Candidates& candidates) {
  int longest = block_reduce(candidates.count, [](int a, int b) { return max(a, b); });
  for (int index = candidates.count; index < longest; index++) candidates[index] = no_entry();
  int count = block_sum(candidates.count), places = longest * blockDim.x;
  for (int run = 2; run / 2 < places; run *= 2) {
    for (int stride = run / 2; stride > 0; stride /= 2) {
      for (int place = threadIdx.x; place < places; place += blockDim.x) {
        int partner = place ^ (stride == run / 2 ? run - 1 : stride);
        if (partner < place || partner >= places) continue;
        Entry early = candidates.row[place], late = candidates.row[partner];
        if (precedes(late, early)) candidates.row[place] = late, candidates.row[partner] = early;
      }
      __syncthreads();
    }
  }
  candidates.count = own_count(count);
  return count;
}
