// Routed experts. A choice is one of a token's experts. Each choice gets a row, and the rows are in the order of
// their experts. The host never learns what was chosen, so a graph can hold all of it.

constexpr int MXFP4_GROUP = 32;

// An integer that sorts as the float does. Unlike floats, these have a rank each even with a NaN among them.
static inline int ordered(float value) {
  int bits = value == 0 ? 0 : __float_as_uint(value);
  return bits ^ (bits >> 31 & 0x7fffffff);
}

// A block has one token. `scales` may be null.
KERNEL(route, ROW_THREADS)(int* experts, float* weights, const Scalar* logits, const float* scales, int count,
                           int chosen, int renormalizes) {
  long long token = blockIdx.x;
  logits += token * count, experts += token * chosen, weights += token * chosen;
  float peak = -infinity(), total = 0;
  for (int expert = threadIdx.x; expert < count; expert += blockDim.x) peak = fmaxf(peak, widen(logits[expert]));
  peak = block_reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  for (int expert = threadIdx.x; expert < count; expert += blockDim.x) {
    int own = ordered(widen(logits[expert])), rank = 0;
    for (int other = 0; other < count; other++) {
      int rival = ordered(widen(logits[other]));
      rank += rival > own || (rival == own && other < expert);
    }
    if (rank < chosen) experts[rank] = expert;
    if (rank < chosen || !renormalizes) total += expf(widen(logits[expert]) - peak);
  }
  total = block_sum(total);
  for (int rank = threadIdx.x; rank < chosen; rank += blockDim.x) {
    weights[rank] = expf(widen(logits[experts[rank]]) - peak) / total * (scales ? scales[experts[rank]] : 1);
  }
}

// A block has one expert, and each of its threads a stretch of the choices. `starts` gets each expert's first row,
// and the end of the last.
KERNEL(sort_choices, ROW_THREADS)(int* starts, int* row_of_choice, int* token_of_row, int* expert_of_row,
                                  const int* experts, int choices, int chosen) {
  __shared__ int owned[ROW_THREADS];
  int expert = blockIdx.x, span = (choices + ROW_THREADS - 1) / ROW_THREADS;
  int begin = threadIdx.x * span, end = min(begin + span, choices), earlier = 0, own = 0;
  for (int choice = begin; choice < end; choice++) earlier += experts[choice] < expert, own += experts[choice] == expert;
  owned[threadIdx.x] = own;
  int row = block_sum(earlier);
  if (threadIdx.x == 0) starts[expert] = row;
  if (threadIdx.x == 0 && expert == 0) starts[gridDim.x] = choices;
  if (own == 0) return;
  for (unsigned thread = 0; thread < threadIdx.x; thread++) row += owned[thread];
  for (int choice = begin; choice < end; choice++) {
    if (experts[choice] != expert) continue;
    row_of_choice[choice] = row, token_of_row[row] = choice / chosen, expert_of_row[row] = expert;
    row++;
  }
}

// Readers of N weights of a bank, from the one with this index on.
template <int N>
struct PlainWeights {
  const Scalar* weights;

  Pack<N, float> operator()(long long index) const {
    Pack<N> stored = load<N>(weights + index);
    Pack<N, float> wide;
#pragma unroll
    for (int i = 0; i < N; i++) wide.at[i] = widen(stored.at[i]);
    return wide;
  }
};

struct Mxfp4Weights {
  const unsigned char *blocks, *scales;

  Pack<WIDE, float> operator()(long long index) const {
    static_assert(WIDE == 8, "a word holds eight weights");
    unsigned codes = reinterpret_cast<const unsigned*>(blocks)[index / WIDE];
    float scale = __uint_as_float(unsigned(scales[index / MXFP4_GROUP]) << 23);
    Pack<WIDE, float> wide;
#pragma unroll
    for (int i = 0; i < WIDE; i++) {
      // The exponent and mantissa bits go to the lowest of a float, where they mean the value times 2^-126.
      unsigned code = codes >> 4 * i;
      wide.at[i] = __uint_as_float((code & 8) << 28 | (code & 7) << 22) * __uint_as_float(253u << 23) * scale;
    }
    return wide;
  }
};

// A warp has one output (y) of up to EXPERT_ROWS rows (x) of one expert. Blocks whose row begins no such tile idle.
template <int N, class Weights>
static inline void multiply_tile(Scalar* output, const Scalar* input, Weights weights, const float* biases,
                                 const int* starts, const int* expert_of_row, int inputs, int outputs) {
  long long first = blockIdx.x;
  int expert = expert_of_row[first], rows = min(EXPERT_ROWS, starts[expert + 1] - int(first));
  if ((first - starts[expert]) % EXPERT_ROWS != 0) return;
  int lane = threadIdx.x % WARP, column = place_in_row() / WARP;
  long long line = (long long)expert * outputs + min(column, outputs - 1);
  float sums[EXPERT_ROWS] = {};
  for (int at = lane * N; at < inputs; at += WARP * N) {
    Pack<N, float> own = weights(line * inputs + at);
#pragma unroll
    for (int row = 0; row < EXPERT_ROWS; row++) {
      if (row >= rows) continue;
      Pack<N> values = load<N>(input + (first + row) * inputs + at);
#pragma unroll
      for (int i = 0; i < N; i++) sums[row] = fmaf(own.at[i], widen(values.at[i]), sums[row]);
    }
  }
#pragma unroll
  for (int row = 0; row < EXPERT_ROWS; row++) {
    if (row >= rows) continue;
    for (int bits = WARP / 2; bits > 0; bits /= 2) sums[row] += exchange(sums[row], bits);
    if (lane > 0 || column >= outputs) continue;
    output[(first + row) * outputs + column] = narrow(sums[row] + (biases ? biases[line] : 0));
  }
}

// The bank is `weights`, or else `blocks` and `scales`. `biases` may be null.
KERNEL(expert_linear, ROW_THREADS)(Scalar* output, const Scalar* input, const Scalar* weights,
                                   const unsigned char* blocks, const unsigned char* scales, const float* biases,
                                   const int* starts, const int* expert_of_row, int inputs, int outputs) {
  if (blocks) {
    multiply_tile<WIDE>(output, input, Mxfp4Weights{blocks, scales}, biases, starts, expert_of_row, inputs, outputs);
  } else if (inputs % WIDE == 0) {
    multiply_tile<WIDE>(output, input, PlainWeights<WIDE>{weights}, biases, starts, expert_of_row, inputs, outputs);
  } else {
    multiply_tile<1>(output, input, PlainWeights<1>{weights}, biases, starts, expert_of_row, inputs, outputs);
  }
}

KERNEL(unpack_mxfp4, ROW_THREADS)(Scalar* output, const unsigned char* blocks, const unsigned char* scales, int width) {
  int at = place_in_row() * WIDE;
  if (at >= width) return;
  long long index = (long long)blockIdx.x * width + at;
  Pack<WIDE, float> wide = Mxfp4Weights{blocks, scales}(index);
  Pack<WIDE> narrowed;
  for (int i = 0; i < WIDE; i++) narrowed.at[i] = narrow(wide.at[i]);
  store(output + index, narrowed);
}

KERNEL(combine_experts, ROW_THREADS)(Scalar* output, const Scalar* rows, const int* row_of_choice, const float* weights,
                                     int chosen, int width) {
  long long token = blockIdx.x, at = place_in_row();
  if (at >= width) return;
  float sum = 0;
  for (long long choice = token * chosen; choice < (token + 1) * chosen; choice++) {
    sum = fmaf(weights[choice], widen(rows[(long long)row_of_choice[choice] * width + at]), sum);
  }
  output[token * width + at] = narrow(sum);
}
