// The parts of libtorch's CUDA half that `tch` lacks. shim.rs declares these functions.
// Each returns null, or a message that lasts until the thread's next failure.

#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAEvent.h>

#include <cstring>
#include <memory>
#include <string>

namespace {

template <class Work>
const char* guarded(Work work) noexcept {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

// libtorch pools pinned memory, and reuses a block only when the copies that it has queued for it are done.
at::Tensor pinned_words(int64_t count) {
  return at::empty({count}, at::TensorOptions().dtype(at::kInt).pinned_memory(true));
}

struct Download {
  at::Tensor words;
  c10::cuda::CUDAEvent copied;
};

}  // namespace

extern "C" {

// Gives this thread a device, and a stream other than the default one, which can't be captured.
const char* weft_enter(int device, cudaStream_t* stream) {
  return guarded([&] {
    // The first tensor makes libtorch set up CUDA and its allocator.
    at::empty({1}, at::Device(at::kCUDA, device));
    // This also makes the device's context current, which launches through the driver rely on.
    C10_CUDA_CHECK(cudaSetDevice(device));
    auto own = c10::cuda::getStreamFromPool(false, device);
    c10::cuda::setCurrentCUDAStream(own);
    *stream = own.stream();
  });
}

// What a model that was unloaded has left in libtorch's allocator counts as free.
const char* weft_free_memory(size_t* free) {
  return guarded([&] {
    size_t total;
    c10::cuda::CUDACachingAllocator::emptyCache();
    C10_CUDA_CHECK(cudaMemGetInfo(free, &total));
  });
}

const char* weft_upload(const int* words, int64_t count, const at::Tensor* into) {
  return guarded([&] {
    at::Tensor staged = pinned_words(count);
    std::memcpy(staged.data_ptr(), words, staged.nbytes());
    into->narrow(0, 0, count).copy_(staged, /*non_blocking=*/true);
  });
}

const char* weft_download_begin(const at::Tensor* words, Download** download) {
  return guarded([&] {
    auto begun = std::make_unique<Download>();
    begun->words = pinned_words(words->numel());
    begun->words.copy_(words->view({-1}), /*non_blocking=*/true);
    begun->copied.record(c10::cuda::getCurrentCUDAStream());
    *download = begun.release();
  });
}

const char* weft_download_wait(Download* download, int* words) {
  return guarded([&] {
    download->copied.synchronize();
    std::memcpy(words, download->words.data_ptr(), download->words.nbytes());
  });
}

const char* weft_download_free(Download* download) {
  return guarded([&] { delete download; });
}

// The causal mask is aligned to the ends, so a chunk sees the keys before it. `window` is 0 for none.
const char* weft_flash_attention(const at::Tensor* queries, const at::Tensor* keys, const at::Tensor* values,
                                 const at::Tensor* query_starts, const at::Tensor* key_starts, int64_t most_queries,
                                 int64_t most_keys, int64_t window, double scale, at::Tensor** output) {
  return guarded([&] {
    std::optional<int64_t> left, right;
    if (window) left = window - 1, right = 0;
    *output = new at::Tensor(std::get<0>(at::_flash_attention_forward(
        *queries, *keys, *values, *query_starts, *key_starts, most_queries, most_keys, /*dropout_p=*/0,
        /*is_causal=*/true, /*return_debug_mask=*/false, scale, left, right)));
  });
}

// A thread's graphs never run at once, so they share one pool of memory.
// Other threads, which drive other GPUs, stay free to allocate and wait.
const char* weft_capture_begin(at::cuda::CUDAGraph** graph) {
  return guarded([&] {
    thread_local auto pool = at::cuda::graph_pool_handle();
    auto begun = std::make_unique<at::cuda::CUDAGraph>();
    c10::cuda::getCurrentCUDAStream().synchronize();
    begun->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    *graph = begun.release();
  });
}

const char* weft_capture_end(at::cuda::CUDAGraph* graph) {
  return guarded([&] { graph->capture_end(); });
}

const char* weft_replay(at::cuda::CUDAGraph* graph) {
  return guarded([&] { graph->replay(); });
}

const char* weft_graph_free(at::cuda::CUDAGraph* graph) {
  return guarded([&] { delete graph; });
}
}
