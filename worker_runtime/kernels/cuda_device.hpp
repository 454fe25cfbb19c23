#pragma once

#include <functional>
#include <string>
#include <string_view>

#include <cuda_runtime_api.h>

#include "rendezvous/protocol/time.hpp"
#include "worker_runtime/context/placement.hpp"
#include "worker_runtime/kernels/device.hpp"

namespace ddprun::runtime {

// Throws Error unless the status is success.
void check_cuda(cudaError_t status, std::string_view what);

// This rank's GPU, with the one stream that its kernels, copies and collectives run on.
class CudaDevice : public Device {
 public:
  // Selects the assigned GPU, and checks that it is the one the agent meant.
  CudaDevice(const Placement& placement, Duration timeout);
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override;

  std::string name() const override { return name_; }
  void* allocate(std::size_t bytes) override;
  void release(void* memory) noexcept override;
  void upload(void* to_device, const void* from_host, std::size_t bytes) override;
  void download(void* to_host, const void* from_device, std::size_t bytes) override;

  cudaStream_t stream() const { return stream_; }

  // Waits for the stream by polling, because cudaStreamSynchronize never returns once a peer has
  // died in a collective.
  void wait() const;

  // Polls until `is_done`, which may throw. Throws Error at the timeout.
  void wait_until(const std::function<bool()>& is_done, std::string_view what) const;

  // Called during each wait for the stream, to throw errors that the stream would never show.
  void watch_while_waiting(std::function<void()> check) { check_ = std::move(check); }

 private:
  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind direction) const;

  Duration timeout_;
  std::string name_;
  cudaStream_t stream_ = nullptr;
  std::function<void()> check_;
};

}  // namespace ddprun::runtime
