// The number formats, and reductions over a block. No CUDA header is needed, so NVRTC needs no toolkit.

#define KERNEL(name, most_threads) extern "C" __global__ void __launch_bounds__(most_threads) name

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffffu;
constexpr unsigned INFINITY_BITS = 0x7f800000u;

static inline float infinity() { return __uint_as_float(INFINITY_BITS); }

// `Scalar` is the model's dtype. All arithmetic is in f32.
#if defined(DTYPE_bf16)
typedef unsigned short Scalar;
static inline float widen(Scalar value) { return __uint_as_float(unsigned(value) << 16); }
static inline Scalar narrow(float value) {
  unsigned bits = __float_as_uint(value);
  // To nearest, and to even on a tie. That carry would turn some NaNs into numbers.
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#elif defined(DTYPE_f16) && defined(__CUDA_ARCH__)
typedef unsigned short Scalar;
static inline float widen(Scalar value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}
static inline Scalar narrow(float value) {
  Scalar half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}
#else
#if defined(DTYPE_f16)
typedef _Float16 Scalar;
#else
typedef float Scalar;
#endif
static inline float widen(Scalar value) { return value; }
static inline Scalar narrow(float value) { return Scalar(value); }
#endif

// Neighbours that move in one memory access. N is WIDE where rows are multiples of that, and otherwise 1.
template <int N, class T = Scalar>
struct alignas(N == 1 ? sizeof(T) : 16) Pack {
  T at[N];
};

template <int N, class T>
static inline Pack<N, T> load(const T* from) {
  return *reinterpret_cast<const Pack<N, T>*>(from);
}

template <int N>
static inline void store(Scalar* to, Pack<N> pack) {
  *reinterpret_cast<Pack<N>*>(to) = pack;
}

// The value of the lane whose number differs in these bits.
template <class T>
static inline T exchange(T value, int bits) {
  return __shfl_xor_sync(WHOLE_WARP, value, bits);
}

// Gives every thread the combination of all threads' values, in an order that only the block's size decides.
// It is also a barrier.
template <class T, class Combine>
static inline T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[WARP];
  for (int bits = WARP / 2; bits > 0; bits /= 2) value = combine(value, exchange(value, bits));
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, of_warp[warp]);
  __syncthreads();
  return value;
}

template <class T>
static inline T block_sum(T value) {
  return block_reduce(value, [](T a, T b) { return a + b; });
}
