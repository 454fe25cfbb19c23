#include "worker_runtime/kernels/cuda_events.hpp"

#include <fmt/core.h>

#include "ddprun/error.hpp"

namespace ddprun::runtime {

// The agent's table of error texts knows which of these can be a peer's doing.
void check_cuda(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  throw Error(fmt::format("CUDA failure in {}: {} (error {})", what, cudaGetErrorString(status),
                          static_cast<int>(status)),
              Blame::unknown);
}

Stream make_stream(bool is_urgent) {
  int least = 0;
  int greatest = 0;
  check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest),
             "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check_cuda(
      cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, is_urgent ? greatest : least),
      "cudaStreamCreateWithPriority");
  return {stream, cudaStreamDestroy};
}

EventPool::~EventPool() {
  for (cudaEvent_t event : spare_) cudaEventDestroy(event);
}

Event EventPool::record(cudaStream_t stream) {
  cudaEvent_t handle = nullptr;
  if (spare_.empty()) {
    check_cuda(cudaEventCreate(&handle), "cudaEventCreate");
  } else {
    handle = spare_.back();
    spare_.pop_back();
  }
  Event event(handle, [this](cudaEvent_t used) { spare_.push_back(used); });
  check_cuda(cudaEventRecord(handle, stream), "cudaEventRecord");
  return event;
}

bool has_happened(const Event& event) {
  const cudaError_t status = cudaEventQuery(event.get());
  if (status != cudaErrorNotReady) check_cuda(status, "a kernel");
  return status == cudaSuccess;
}

void make_wait(cudaStream_t stream, const Event& event) {
  check_cuda(cudaStreamWaitEvent(stream, event.get(), 0), "cudaStreamWaitEvent");
}

Duration time_between(const Event& earlier, const Event& later) {
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, earlier.get(), later.get()),
             "cudaEventElapsedTime");
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<float, std::milli>(milliseconds));
}

}  // namespace ddprun::runtime
