#include "worker_runtime/kernels/cuda_device.hpp"

#include <exception>
#include <thread>

#include <fmt/core.h>

#include "rendezvous/protocol/text.hpp"
#include "worker_runtime/context/error.hpp"

namespace ddprun::runtime {
namespace {

void verify_uuid(const Placement& placement, const cudaUUID_t& actual) {
  // CUDA releases differ on whether a MIG instance reports its own id or its parent's.
  if (!placement.gpu_uuid.starts_with("GPU-")) return;
  std::string expected = lowercase(placement.gpu_uuid.substr(4));
  std::erase(expected, '-');
  const std::string found = to_hex({actual.bytes, sizeof(actual.bytes)});
  if (found != expected) {
    throw Error(fmt::format(
        "this rank was assigned {}, but CUDA gave it the GPU with UUID {}; something between "
        "ddprun and the worker changed CUDA_VISIBLE_DEVICES or CUDA_DEVICE_ORDER",
        placement.gpu_uuid, found));
  }
}

}  // namespace

// The agent's table of error texts knows which of these can be a peer's doing.
void check_cuda(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  throw Error(fmt::format("CUDA failure in {}: {} (error {})", what, cudaGetErrorString(status),
                          static_cast<int>(status)),
              Blame::unknown);
}

CudaDevice::CudaDevice(const Placement& placement, Duration timeout) : timeout_(timeout) {
  const int index = placement.gpu_index.value_or(0);
  if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess) {
    throw Error(fmt::format(
        "this rank was assigned GPU {}, but CUDA cannot use it: {} (error {}); to train on "
        "the CPU, run ddprun with --device cpu",
        index, cudaGetErrorString(status), static_cast<int>(status)));
  }
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  verify_uuid(placement, properties.uuid);
  name_ = properties.name;
  check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking),
             "cudaStreamCreateWithFlags");
}

CudaDevice::~CudaDevice() { cudaStreamDestroy(stream_); }

void* CudaDevice::allocate(std::size_t bytes) {
  void* memory = nullptr;
  bytes = std::max<std::size_t>(bytes, 1);
  wait();
  check_cuda(cudaMalloc(&memory, bytes), "cudaMalloc");
  check_cuda(cudaMemsetAsync(memory, 0, bytes, stream_), "cudaMemsetAsync");
  return memory;
}

// cudaFree waits for the whole GPU. After an error that may be for ever, and the process is
// about to exit anyway.
void CudaDevice::release(void* memory) noexcept {
  if (std::uncaught_exceptions() == 0) cudaFree(memory);
}

void CudaDevice::upload(void* to_device, const void* from_host, std::size_t bytes) {
  copy(to_device, from_host, bytes, cudaMemcpyHostToDevice);
}

void CudaDevice::download(void* to_host, const void* from_device, std::size_t bytes) {
  copy(to_host, from_device, bytes, cudaMemcpyDeviceToHost);
}

// A copy with pageable memory blocks until the stream reaches it, so the stream is drained first.
void CudaDevice::copy(void* to, const void* from, std::size_t bytes,
                      cudaMemcpyKind direction) const {
  wait();
  check_cuda(cudaMemcpyAsync(to, from, bytes, direction, stream_), "cudaMemcpyAsync");
  wait();
}

void CudaDevice::wait() const {
  wait_until(
      [this] {
        const cudaError_t status = cudaStreamQuery(stream_);
        // A collective that has failed may let its kernel end as if it had not.
        if (check_) check_();
        if (status != cudaErrorNotReady) check_cuda(status, "a kernel");
        return status == cudaSuccess;
      },
      "the GPU's work");
}

void CudaDevice::wait_until(const std::function<bool()>& is_done, std::string_view what) const {
  constexpr Duration spin = 1ms;
  for (const TimePoint start = Clock::now(); !is_done();) {
    const Duration waited = Clock::now() - start;
    if (waited >= timeout_)
      throw Error(fmt::format("{} did not finish within {} s", what, timeout_ / 1s),
                  Blame::timed_out);
    if (waited < spin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(100us);
    }
  }
}

}  // namespace ddprun::runtime
