// The truncations and the draw. Values are tempered logits, of which the best is 0.

constexpr double LN_2 = 0.6931471805599453;

static inline double total_weight(const Candidates& candidates) {
  return sum_over(candidates, 0, [](float value) { return expf(value); });
}

static inline void keep_best(Candidates& candidates, int count) {
  keep_nearest(candidates, 0, count, [](float) { return 1.0f; });
}

static inline void keep_mass(Candidates& candidates, double centre, double mass) {
  keep_nearest(candidates, centre, mass, [](float value) { return expf(value); });
}

// A token's surprise is as far from the entropy as its logit is from the mean logit.
static inline void keep_typical(Candidates& candidates, float mass) {
  double total = total_weight(candidates);
  double mean = sum_over(candidates, 0, [](float value) { return double(expf(value)) * value; }) / total;
  keep_mass(candidates, mean, total * mass);
}

// Each thread takes a run of the sorted second differences, and counts those before the cut.
static inline void drop_tail(Candidates& candidates, float mass) {
  __shared__ double of_thread[SAMPLER_THREADS];
  int differences = sort(candidates) - 2;
  if (differences <= 0) return;
  auto weight = [&](int place) { return exp(double(candidates.row[place].value)); };
  auto curvature = [&](int place) {
    return fabs((weight(place) - weight(place + 1)) - (weight(place + 1) - weight(place + 2)));
  };
  int run = (differences + blockDim.x - 1) / blockDim.x;
  int begin = threadIdx.x * run, end = min(begin + run, differences);
  double own = 0, before = 0, total = 0;
  for (int place = begin; place < end; place++) own += curvature(place);
  of_thread[threadIdx.x] = own;
  __syncthreads();
  for (unsigned thread = 0; thread < blockDim.x; thread++) {
    if (thread == threadIdx.x) before = total;
    total += of_thread[thread];
  }
  int passed = 0;
  own = 0;
  for (int place = begin; place < end; place++) {
    own += curvature(place);
    passed += before + own <= total * mass;
  }
  float lowest = candidates.row[block_sum(passed)].value;
  __syncthreads();
  retain(candidates, 0, [=](float value) { return value >= lowest; });
}

// Mirostat 1's k, as in ops/zipf.rs.
static inline int zipf_top_k(const Candidates& candidates, float mu, int vocab_size) {
  double products = 0, squares = 0;
  float previous = 0;
  for_best(candidates, ZIPF_FITTED_TOKENS, [&](Entry entry, int rank) {
    double rank_step = rank == 0 ? 0 : log(double(rank + 1) / rank);
    products += rank_step * (previous - entry.value);
    squares += rank_step * rank_step;
    previous = entry.value;
  });
  double exponent = products / squares, excess = exponent - 1, log_size = log(double(vocab_size));
  double normaliser = excess == 0 ? 1 / log_size : excess / -expm1(-excess * log_size);
  double k = round(pow(normaliser * exp2(double(mu)), 1 / exponent));
  return k >= vocab_size ? vocab_size : k >= 1 ? int(k) : 1;
}

// The noise of ops/noise.rs.
static inline unsigned scramble(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

static inline float waiting_time(const unsigned key[2], int token) {
  unsigned bits = scramble(scramble(token ^ key[0]) + key[1]);
  return -log1pf(-fminf((float(int(bits >> 1)) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f));
}

// The winning token, with its logit.
static inline Entry race(const Candidates& candidates, const unsigned key[2]) {
  Entry leader = no_entry(), leader_logit = no_entry();
  for_each(candidates, 0, [&](Entry entry, int) {
    Entry runner = {entry.value - logf(waiting_time(key, entry.token)), entry.token};
    if (precedes(runner, leader)) leader = runner, leader_logit = entry;
  });
  return block_best(block_best(leader).token == leader.token ? leader_logit : no_entry());
}
