#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "worker_runtime/kernels/cuda_events.hpp"
#include "worker_runtime/kernels/kernels.hpp"
#include "worker_runtime/placement/placement.hpp"

namespace ddprun::runtime {

// This rank's GPU, with the stream that its kernels and copies run on.
class CudaDevice : public ComputeDevice {
 public:
  // Whoever runs collectives, whose failures the stream would never show.
  class Waiter {
   public:
    virtual ~Waiter() = default;
    virtual void wait_until(const std::function<bool()>& is_over) = 0;
    virtual void settle_collectives() = 0;
  };

  // Selects the assigned GPU, and checks that it is the one the agent meant.
  CudaDevice(const Placement& placement, Duration timeout);
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override;

  std::string name() const override { return name_; }
  cudaStream_t stream() const override { return stream_.get(); }
  void wait() override;
  void* allocate(std::size_t bytes) override;
  void release(void* memory) noexcept override;
  void upload(void* to_device, const void* from_host, std::size_t bytes) override;
  void download(void* to_host, const void* from_device, std::size_t bytes) override;
  Kernels& kernels() override;
  void pin(void* memory, std::size_t bytes) override;
  void unpin(void* memory) noexcept override;
  std::unique_ptr<Download> begin_download(char* to_host,
                                           const std::vector<Buffer>& arrays) override;

  // The current device belongs to a thread, and a new thread starts with device 0.
  void select() const;

  // Polls until `is_done`, which may throw. Throws Error at the timeout.
  void poll_until(const std::function<bool()>& is_done, std::string_view what) const;

  void wait_through(Waiter* waiter) { waiter_ = waiter; }

  // A kernel may never end, so from here on whatever would wait for the whole GPU is leaked.
  void give_up() { is_stuck_ = true; }

 private:
  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind direction);
  bool is_safe_to_free() noexcept;

  int index_;
  Duration timeout_;
  std::string name_;
  Stream stream_{nullptr, nullptr};
  Stream download_stream_{nullptr, nullptr};
  EventPool events_;
  std::set<void*> pinned_;
  std::unique_ptr<Kernels> kernels_;
  Waiter* waiter_ = nullptr;
  bool is_stuck_ = false;
};

}  // namespace ddprun::runtime
