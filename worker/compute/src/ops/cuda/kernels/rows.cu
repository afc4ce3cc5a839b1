// Kernels that treat each row by itself. blockIdx.x is the row, and blockIdx.y a stretch of it.

static inline int place_in_row() { return blockIdx.y * blockDim.x + threadIdx.x; }

// A token of -1 - r stands for the one that row r of the last sampler pass chose.
KERNEL(carry_tokens, ROW_THREADS)(int* tokens, const int* results, int count, int result_words) {
  int index = place_in_row();
  if (index < count && tokens[index] < 0) tokens[index] = results[(-1 - tokens[index]) * result_words];
}

template <int N>
static inline void copy_row(Scalar* to, const Scalar* from, int width) {
  for (int at = threadIdx.x * N; at < width; at += blockDim.x * N) {
    store(to + at, from ? load<N>(from + at) : Pack<N>{});
  }
}

// `table` holds the rows from `first` on. Any other id gives zeros.
KERNEL(gather_rows, ROW_THREADS)(Scalar* output, const Scalar* table, const int* ids, int first, int count, int width) {
  long long row = ids[blockIdx.x] - first;
  const Scalar* from = row >= 0 && row < count ? table + row * width : nullptr;
  Scalar* to = output + (long long)blockIdx.x * width;
  width % WIDE == 0 ? copy_row<WIDE>(to, from, width) : copy_row<1>(to, from, width);
}

template <int N>
static inline void add_norm_row(Scalar* output, Scalar* residual, const Scalar* delta, const float* weight, int width,
                                float epsilon) {
  float squares = 0;
  for (int at = threadIdx.x * N; at < width; at += blockDim.x * N) {
    Pack<N> sum = load<N>(residual + at);
    if (delta) {
      Pack<N> added = load<N>(delta + at);
      for (int i = 0; i < N; i++) sum.at[i] = narrow(widen(sum.at[i]) + widen(added.at[i]));
      store(residual + at, sum);
    }
    for (int i = 0; i < N; i++) squares = fmaf(widen(sum.at[i]), widen(sum.at[i]), squares);
  }
  float scale = 1 / sqrtf(block_sum(squares) / width + epsilon);
  for (int at = threadIdx.x * N; at < width; at += blockDim.x * N) {
    Pack<N> values = load<N>(residual + at);
    Pack<N, float> weights = load<N>(weight + at);
    for (int i = 0; i < N; i++) values.at[i] = narrow(widen(values.at[i]) * scale * weights.at[i]);
    store(output + at, values);
  }
}

// `delta` may be null.
KERNEL(add_norm, ROW_THREADS)(Scalar* output, Scalar* residual, const Scalar* delta, const float* weight, int width,
                              float epsilon) {
  long long row = (long long)blockIdx.x * width;
  if (delta) delta += row;
  width % WIDE == 0 ? add_norm_row<WIDE>(output + row, residual + row, delta, weight, width, epsilon)
                    : add_norm_row<1>(output + row, residual + row, delta, weight, width, epsilon);
}

// `added` and `bias` may be null, and `cap` is 0 for none.
KERNEL(adjust_rows, ROW_THREADS)(Scalar* rows, const Scalar* added, const float* bias, int width, float factor,
                                 float cap) {
  int at = place_in_row();
  if (at >= width) return;
  long long index = (long long)blockIdx.x * width + at;
  float value = (widen(rows[index]) + (added ? widen(added[index]) : 0) + (bias ? bias[at] : 0)) * factor;
  rows[index] = narrow(cap > 0 ? cap * tanhf(value / cap) : value);
}

// A block is one warp, and has one head (y).
KERNEL(norm_heads, WARP)(Scalar* qkv, const float* weights, int width, int size, float epsilon) {
  Scalar* head = qkv + (long long)blockIdx.x * width + blockIdx.y * size;
  weights += blockIdx.y * size;
  float squares = 0;
  for (int at = threadIdx.x; at < size; at += WARP) squares = fmaf(widen(head[at]), widen(head[at]), squares);
  float scale = 1 / sqrtf(block_sum(squares) / size + epsilon);
  for (int at = threadIdx.x; at < size; at += WARP) head[at] = narrow(widen(head[at]) * scale * weights[at]);
}

// Every activation is gate x sigmoid(slope x (gate + cubic x gate^3)) x (up + offset), on values cut off at a limit.
struct Activation {
  float slope, cubic, limit, offset;
};

template <int N>
static inline void gate_row(Scalar* output, const Scalar* gate_row, const Scalar* up_row, int width, Activation form) {
  for (int at = place_in_row() * N; at < width; at += gridDim.y * blockDim.x * N) {
    Pack<N> gates = load<N>(gate_row + at), ups = load<N>(up_row + at);
    for (int i = 0; i < N; i++) {
      // Comparisons keep a NaN, which fminf would drop.
      float gate = widen(gates.at[i]), up = widen(ups.at[i]);
      gate = gate > form.limit ? form.limit : gate;
      up = up > form.limit ? form.limit : up < -form.limit ? -form.limit : up;
      float steepened = form.slope * fmaf(form.cubic * gate * gate, gate, gate);
      ups.at[i] = narrow(gate / (1 + expf(-steepened)) * (up + form.offset));
    }
    store(output + at, ups);
  }
}

// If `ups` is null, they follow the gates in each row.
KERNEL(gated_activation, ROW_THREADS)(Scalar* output, const Scalar* gates, const Scalar* ups, int width, float slope,
                                      float cubic, float limit, float offset) {
  long long row = (long long)blockIdx.x * width;
  gates += ups ? row : 2 * row;
  ups = ups ? ups + row : gates + width;
  Activation form = {slope, cubic, limit, offset};
  width % WIDE == 0 ? gate_row<WIDE>(output + row, gates, ups, width, form)
                    : gate_row<1>(output + row, gates, ups, width, form);
}

KERNEL(rotation, ROW_THREADS)(float* output, const float* frequencies, const int* positions, int pairs) {
  int pair = place_in_row();
  if (pair >= pairs) return;
  float* row = output + (long long)blockIdx.x * 2 * pairs;
  sincosf(positions[blockIdx.x] * frequencies[pair], row + pairs + pair, row + pair);
}

// A thread has one pair of one query, key or value head. A row of padding has a negative slot.
KERNEL(rotary_cache_write, ROW_THREADS)(Scalar* qkv, Scalar* keys, Scalar* values, const float* rotation,
                                        const int* slots, int query_heads, int key_heads, int size) {
  int pairs = size / 2, heads = query_heads + 2 * key_heads;
  int head = place_in_row() / pairs, pair = place_in_row() % pairs;
  long long row = blockIdx.x, slot = slots[row];
  if (head >= heads || slot < 0) return;

  Scalar* from = qkv + (row * heads + head) * size;
  float first = widen(from[pair]), second = widen(from[pairs + pair]);
  int key_head = head - query_heads, value_head = key_head - key_heads;
  if (value_head >= 0) {
    Scalar* to = values + (slot * key_heads + value_head) * size;
    to[pair] = from[pair];
    to[pairs + pair] = from[pairs + pair];
  } else {
    Scalar* to = key_head >= 0 ? keys + (slot * key_heads + key_head) * size : from;
    float cosine = rotation[row * size + pair], sine = rotation[row * size + pairs + pair];
    to[pair] = narrow(first * cosine - second * sine);
    to[pairs + pair] = narrow(second * cosine + first * sine);
  }
}
