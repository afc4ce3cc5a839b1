// Paged attention. The caches are [slots, key heads, head size].
//
// A block has one token (x), some query heads of one group (y), and one split of the token's keys (z).
// Its threads form teams. A team's lanes divide a head's dimensions, and the teams divide the keys, each with
// a running softmax of its own. Slots outside what the token sees are never read, since they may hold NaN.

// Below every score, yet finite, so that a team without keys computes no NaN.
constexpr float NO_SCORE = -3e38f;
// A split is a multiple of this, so that short contexts need few.
constexpr int SPLIT_KEYS = 64;
// A split's result is its weighted sum of values, and then its peak score and its total weight.
constexpr int PARTIAL_EXTRA = 2;

static inline int keys_per_split(int length, int splits) {
  return (length / (splits * SPLIT_KEYS) + 1) * SPLIT_KEYS;
}

static inline int visible_keys(int position, int window) { return window ? min(position + 1, window) : position + 1; }

// A row of padding has no keys.
static inline Scalar finish_head(float weighted, float weight, float peak, const float* sinks, int head, int length) {
  return narrow(length > 0 ? weighted / (weight + (sinks ? expf(sinks[head] - peak) : 0)) : 0);
}

// One lane's part of a head: PACKS packs of N, which lie a team's width apart. It is zero past the head's end.
template <int N, int PACKS>
struct HeadPart {
  Pack<N> packs[PACKS];

  static int dimension(int index, int lane, int lanes) { return (index / N * lanes + lane) * N + index % N; }

  static HeadPart read(const Scalar* head, bool exists, int size, int lane, int lanes) {
    HeadPart part;
#pragma unroll
    for (int pack = 0; pack < PACKS; pack++) {
      int at = dimension(pack * N, lane, lanes);
      part.packs[pack] = exists && at < size ? load<N>(head + at) : Pack<N>{};
    }
    return part;
  }

  float operator[](int index) const { return widen(packs[index / N].at[index % N]); }
};

// `sinks` may be null, and `window` is 0 for none. A row of `qkv` is `width` wide.
#define ATTEND_PARAMETERS                                                                                       \
  Scalar *output, float *partials, const Scalar *qkv, const Scalar *keys, const Scalar *values,                 \
      const float *sinks, const int *positions, const int *table_starts, const int *blocks, int first_row,      \
      int width, int query_heads, int key_heads, int size, int window, float scale
#define ATTEND_ARGUMENTS                                                                                        \
  output, partials, qkv, keys, values, sinks, positions, table_starts, blocks, first_row, width, query_heads,   \
      key_heads, size, window, scale

// A team reads KEYS keys and values before it uses any, to hide the memory's latency.
template <int N, int PACKS, int QUERIES, int KEYS>
static inline void attend(ATTEND_PARAMETERS) {
  typedef HeadPart<N, PACKS> Part;
  constexpr int HELD = N * PACKS;
  long long row = first_row + blockIdx.x;
  int length = visible_keys(positions[row], window), splits = gridDim.z, span = keys_per_split(length, splits);
  int begin = positions[row] + 1 - length + blockIdx.z * span, end = min(begin + span, positions[row] + 1);
  if (begin >= end && splits > 1) return;

  int group = query_heads / key_heads, tiles = gridDim.y / key_heads;
  int key_head = blockIdx.y / tiles, first_in_group = blockIdx.y % tiles * QUERIES;
  int first_head = key_head * group + first_in_group, heads = min(QUERIES, group - first_in_group);
  int lanes = 1;
  while (lanes * HELD < size) lanes *= 2;
  int lane = threadIdx.x % lanes, team = threadIdx.x / lanes, teams = ATTENTION_THREADS / lanes;
  const int* table = blocks + table_starts[row];

  float query[QUERIES][HELD], sum[QUERIES][HELD], peak[QUERIES], total[QUERIES];
#pragma unroll
  for (int q = 0; q < QUERIES; q++) {
    const Scalar* head = qkv + row * width + (first_head + q) * size;
    Part part = Part::read(head, q < heads, size, lane, lanes);
#pragma unroll
    for (int i = 0; i < HELD; i++) query[q][i] = part[i] * scale, sum[q][i] = 0;
    peak[q] = NO_SCORE, total[q] = 0;
  }

  // All teams make the same number of rounds, because shuffles need the whole warp.
  for (int round = begin; round < end; round += teams * KEYS) {
    Part key[KEYS], value[KEYS];
    bool exists[KEYS];
#pragma unroll
    for (int k = 0; k < KEYS; k++) {
      int position = round + k * teams + team;
      exists[k] = position < end;
      long long slot = exists[k] ? table[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS : 0;
      long long head = (slot * key_heads + key_head) * size;
      key[k] = Part::read(keys + head, exists[k], size, lane, lanes);
      value[k] = Part::read(values + head, exists[k], size, lane, lanes);
    }

    float scores[QUERIES * KEYS];
#pragma unroll
    for (int pair = 0; pair < QUERIES * KEYS; pair++) {
      scores[pair] = 0;
#pragma unroll
      for (int i = 0; i < HELD; i++) scores[pair] = fmaf(query[pair / KEYS][i], key[pair % KEYS][i], scores[pair]);
    }
    for (int bits = lanes / 2; bits > 0; bits /= 2) {
#pragma unroll
      for (int pair = 0; pair < QUERIES * KEYS; pair++) scores[pair] += exchange(scores[pair], bits);
    }

#pragma unroll
    for (int q = 0; q < QUERIES; q++) {
      float before = peak[q];
#pragma unroll
      for (int k = 0; k < KEYS; k++) peak[q] = exists[k] ? fmaxf(peak[q], scores[q * KEYS + k]) : peak[q];
      float fading = expf(before - peak[q]);
      total[q] *= fading;
#pragma unroll
      for (int i = 0; i < HELD; i++) sum[q][i] *= fading;
#pragma unroll
      for (int k = 0; k < KEYS; k++) {
        float weight = exists[k] ? expf(scores[q * KEYS + k] - peak[q]) : 0;
        total[q] += weight;
#pragma unroll
        for (int i = 0; i < HELD; i++) sum[q][i] = fmaf(weight, value[k][i], sum[q][i]);
      }
    }
  }

  // The teams bring their sums to the block's peak, and add them up.
  __shared__ float peaks[QUERIES][ATTENTION_THREADS], totals[QUERIES][ATTENTION_THREADS];
  __shared__ float sums[QUERIES][ATTENTION_THREADS * HELD], block_peaks[QUERIES];
#pragma unroll
  for (int q = 0; q < QUERIES; q++) {
    if (lane == 0) peaks[q][team] = peak[q];
  }
  __syncthreads();
#pragma unroll
  for (int q = 0; q < QUERIES; q++) {
    float block_peak = NO_SCORE;
    for (int other = 0; other < teams; other++) block_peak = fmaxf(block_peak, peaks[q][other]);
    float fading = expf(peak[q] - block_peak);
    if (threadIdx.x == 0) block_peaks[q] = block_peak;
    if (lane == 0) totals[q][team] = total[q] * fading;
#pragma unroll
    for (int i = 0; i < HELD; i++) sums[q][team * lanes * HELD + Part::dimension(i, lane, lanes)] = sum[q][i] * fading;
  }
  __syncthreads();

  for (int index = threadIdx.x; index < heads * size; index += ATTENTION_THREADS) {
    int q = index / size, dimension = index % size;
    float weighted = 0, weight = 0;
    for (int other = 0; other < teams; other++) {
      weighted += sums[q][other * lanes * HELD + dimension];
      weight += totals[q][other];
    }
    if (splits == 1) {
      output[(row * query_heads + first_head + q) * size + dimension] =
          finish_head(weighted, weight, block_peaks[q], sinks, first_head + q, length);
    } else {
      long long head = (long long)blockIdx.x * query_heads + first_head + q;
      float* partial = partials + (head * splits + blockIdx.z) * (size + PARTIAL_EXTRA);
      partial[dimension] = weighted;
      if (dimension == 0) partial[size] = block_peaks[q], partial[size + 1] = weight;
    }
  }
}

// For heads that are multiples of WIDE, up to a warp of packs.
KERNEL(attend_wide, ATTENTION_THREADS)(ATTEND_PARAMETERS) { attend<WIDE, 1, WIDE_QUERIES, 4>(ATTEND_ARGUMENTS); }

// For those up to twice as large.
KERNEL(attend_large, ATTENTION_THREADS)(ATTEND_PARAMETERS) { attend<WIDE, 2, LARGE_QUERIES, 2>(ATTEND_ARGUMENTS); }

// For any head up to 16 x WARP, one query at a time.
KERNEL(attend_any, ATTENTION_THREADS)(ATTEND_PARAMETERS) { attend<1, 16, 1, 1>(ATTEND_ARGUMENTS); }

// A block has one token (x) and one query head (y). Splits without keys have written nothing.
KERNEL(merge_splits, ATTENTION_THREADS)(Scalar* output, const float* partials, const float* sinks,
                                        const int* positions, int first_row, int splits, int size, int window) {
  long long row = first_row + blockIdx.x;
  int length = visible_keys(positions[row], window), span = keys_per_split(length, splits);
  int used = (length + span - 1) / span, stride = size + PARTIAL_EXTRA;
  partials += ((long long)blockIdx.x * gridDim.y + blockIdx.y) * splits * stride;

  float peak = NO_SCORE;
#pragma unroll 8
  for (int split = 0; split < used; split++) peak = fmaxf(peak, partials[split * stride + size]);
  for (int dimension = threadIdx.x; dimension < size; dimension += ATTENTION_THREADS) {
    float weighted = 0, weight = 0;
#pragma unroll 8
    for (int split = 0; split < used; split++) {
      const float* partial = partials + split * stride;
      float fading = expf(partial[size] - peak);
      weighted = fmaf(fading, partial[dimension], weighted);
      weight = fmaf(fading, partial[size + 1], weight);
    }
    output[(row * gridDim.y + blockIdx.y) * size + dimension] =
        finish_head(weighted, weight, peak, sinks, blockIdx.y, length);
  }
}
