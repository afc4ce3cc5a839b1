// As much of CUDA as the kernels use, on one host thread. Each CUDA thread is a fiber.
//
// A warp runs as far as it can before the next one starts, and the order of warps turns around with every
// block. So a missing barrier shows as a wrong result, and one that only some threads reach is an error.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
// AddressSanitizer must not see the jumps between stacks.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined"), noinline))

struct Index {
  unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

[[noreturn]] static void fail(const char* reason) {
  fprintf(stderr, "%s\n", reason);
  _Exit(1);
}

namespace emulation {

constexpr unsigned LANES = 32, MOST_THREADS = 1024, STACK_BYTES = 64 << 10;

enum Stop { AT_SHUFFLE, AT_BARRIER, FINISHED };

struct Fiber {
  void* resume[5];
  bool started;
  Stop stop;
  // The two take turns, so that a lane can offer its next value while others still read the last.
  unsigned long long offered[2];
  unsigned shuffles;
};

static Fiber fibers[MOST_THREADS];
static void* scheduler[5];
static void (*kernel)();

UNCHECKED static void jump(void** to) { __builtin_longjmp(to, 1); }

UNCHECKED static void pause(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  if (!__builtin_setjmp(fibers[threadIdx.x].resume)) jump(scheduler);
}

UNCHECKED static void live() {
  for (;;) kernel(), pause(FINISHED);
}

UNCHECKED static void start() {
  static ucontext_t context;
  getcontext(&context);
  // Stacks of unequal size don't all compete for the same lines of the processor's cache.
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES - threadIdx.x % 64 * 64};
  makecontext(&context, live, 0);
  fibers[threadIdx.x].started = true;
  setcontext(&context);
}

UNCHECKED static Stop run_thread(unsigned thread) {
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler)) fibers[threadIdx.x].started ? jump(fibers[threadIdx.x].resume) : start();
  return fibers[threadIdx.x].stop;
}

// Runs `count` parts in turn, again and again while they stop at `repeat`. All must stop at the same kind of place.
template <class Run>
static Stop together(unsigned count, bool backwards, Stop repeat, Run run) {
  for (;;) {
    Stop first = run(backwards ? count - 1 : 0);
    for (unsigned part = 1; part < count; part++) {
      if (run(backwards ? count - 1 - part : part) != first) fail("only some threads reach a barrier or a shuffle");
    }
    if (first != repeat) return first;
  }
}

static void run_grid() {
  static bool backwards;
  auto run_warp = [](unsigned warp) {
    return together(LANES, backwards, AT_SHUFFLE, [=](unsigned lane) { return run_thread(warp * LANES + lane); });
  };
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++, backwards = !backwards) {
        for (unsigned thread = 0; thread < blockDim.x; thread++) fibers[thread].shuffles = 0;
        together(blockDim.x / LANES, backwards, AT_BARRIER, run_warp);
      }
    }
  }
}

}  // namespace emulation

static void __syncthreads() { emulation::pause(emulation::AT_BARRIER); }

template <class T>
UNCHECKED static T __shfl_xor_sync(unsigned, T value, unsigned bits) {
  using namespace emulation;
  if (bits >= LANES) fail("a shuffle reaches outside its warp");
  unsigned turn = fibers[threadIdx.x].shuffles++ % 2;
  memcpy(&fibers[threadIdx.x].offered[turn], &value, sizeof value);
  pause(AT_SHUFFLE);
  memcpy(&value, &fibers[threadIdx.x ^ bits].offered[turn], sizeof value);
  return value;
}

static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
