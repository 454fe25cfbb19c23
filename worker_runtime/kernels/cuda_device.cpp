#include "worker_runtime/kernels/cuda_device.hpp"

#include <algorithm>
#include <exception>
#include <thread>
#include <utility>

#include <fmt/core.h>

#include "ddprun/error.hpp"
#include "rendezvous/base/text.hpp"
#include "worker_runtime/kernels/cuda_kernels.hpp"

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

class CudaDownload : public Download {
 public:
  CudaDownload(const CudaDevice& device, Event began, Event ended)
      : device_(device), began_(std::move(began)), ended_(std::move(ended)) {}

  // In the usual mode, a query would spoil a graph that the program's thread is capturing.
  bool has_ended() override {
    device_.select();
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");
    return has_happened(ended_);
  }

  Duration delay() const override { return time_between(began_, ended_); }

 private:
  const CudaDevice& device_;
  Event began_;
  Event ended_;
};

}  // namespace

CudaDevice::CudaDevice(const Placement& placement, Duration timeout)
    : index_(placement.gpu_index.value_or(0)), timeout_(timeout) {
  if (const cudaError_t status = cudaSetDevice(index_); status != cudaSuccess) {
    throw Error(fmt::format(
        "this rank was assigned GPU {}, but CUDA cannot use it: {} (error {}); to train on "
        "the CPU, run ddprun with --device cpu",
        index_, cudaGetErrorString(status), static_cast<int>(status)));
  }
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index_), "cudaGetDeviceProperties");
  verify_uuid(placement, properties.uuid);
  name_ = properties.name;
  stream_ = make_stream(false);
}

CudaDevice::~CudaDevice() {
  if (kernels_ && !is_safe_to_free()) std::ignore = kernels_.release();
}

// cuBLAS takes time and memory to start, and many programs never need it.
Kernels& CudaDevice::kernels() {
  select();
  if (!kernels_) kernels_ = make_cuda_kernels(*this);
  return *kernels_;
}

void CudaDevice::select() const { check_cuda(cudaSetDevice(index_), "cudaSetDevice"); }

void* CudaDevice::allocate(std::size_t bytes) {
  void* memory = nullptr;
  bytes = std::max<std::size_t>(bytes, 1);
  select();
  check_cuda(cudaMalloc(&memory, bytes), "cudaMalloc");
  check_cuda(cudaMemsetAsync(memory, 0, bytes, stream()), "cudaMemsetAsync");
  return memory;
}

void CudaDevice::release(void* memory) noexcept {
  if (is_safe_to_free()) cudaFree(memory);
}

// The next launch would take an error that is left here for its own.
void CudaDevice::pin(void* memory, std::size_t bytes) {
  if (cudaHostRegister(memory, bytes, cudaHostRegisterPortable) == cudaSuccess) {
    pinned_.insert(memory);
  } else {
    cudaGetLastError();
  }
}

void CudaDevice::unpin(void* memory) noexcept {
  if (pinned_.erase(memory) > 0 && is_safe_to_free() && cudaHostUnregister(memory) != cudaSuccess)
    cudaGetLastError();
}

std::unique_ptr<Download> CudaDevice::begin_download(char* to_host,
                                                     const std::vector<Buffer>& arrays) {
  if (!pinned_.contains(to_host)) return ComputeDevice::begin_download(to_host, arrays);
  select();
  if (!download_stream_) download_stream_ = make_stream(false);
  cudaStream_t own = download_stream_.get();
  make_wait(own, events_.record(stream()));
  Event began = events_.record(own);
  for (const Buffer& array : arrays) {
    if (array.bytes() == 0) continue;
    check_cuda(cudaMemcpyAsync(to_host, array.data, array.bytes(), cudaMemcpyDeviceToHost, own),
               "cudaMemcpyAsync");
    to_host += array.bytes();
  }
  Event ended = events_.record(own);
  // Any later kernel may change what is being copied.
  make_wait(stream(), ended);
  return std::make_unique<CudaDownload>(*this, std::move(began), std::move(ended));
}

// Freeing waits for the whole GPU, with no deadline. During an exception the process is about to
// exit anyway.
bool CudaDevice::is_safe_to_free() noexcept {
  if (is_stuck_ || std::uncaught_exceptions() > 0) return false;
  try {
    if (waiter_ != nullptr) waiter_->settle_collectives();
    CudaDevice::wait();
  } catch (const std::exception&) {
    give_up();
  }
  return !is_stuck_;
}

void CudaDevice::upload(void* to_device, const void* from_host, std::size_t bytes) {
  copy(to_device, from_host, bytes, cudaMemcpyHostToDevice);
}

void CudaDevice::download(void* to_host, const void* from_device, std::size_t bytes) {
  copy(to_host, from_device, bytes, cudaMemcpyDeviceToHost);
}

// A copy with pageable memory blocks until the stream reaches it, so the stream is drained first.
void CudaDevice::copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind direction) {
  wait();
  if (bytes == 0) return;
  check_cuda(cudaMemcpyAsync(to, from, bytes, direction, stream()), "cudaMemcpyAsync");
  wait();
}

// cudaStreamSynchronize never returns once a peer has died in a collective.
void CudaDevice::wait() {
  select();
  const auto is_idle = [this] {
    const cudaError_t status = cudaStreamQuery(stream());
    if (status != cudaErrorNotReady) check_cuda(status, "a kernel");
    return status == cudaSuccess;
  };
  if (waiter_ != nullptr) {
    waiter_->wait_until(is_idle);
  } else {
    poll_until(is_idle, "the GPU's work");
  }
}

void CudaDevice::poll_until(const std::function<bool()>& is_done, std::string_view what) const {
  constexpr Duration spin = 1ms;
  for (const TimePoint start = Clock::now(); !is_done();) {
    const Duration waited = Clock::now() - start;
    if (waited >= timeout_)
      throw Error(fmt::format("{} did not finish within {:g} s", what,
                              std::chrono::duration<double>(timeout_).count()),
                  Blame::timed_out);
    if (waited < spin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(100us);
    }
  }
}

}  // namespace ddprun::runtime
