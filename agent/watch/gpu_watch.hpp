#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "agent/devices/gpu_health.hpp"
#include "agent/workers/worker.hpp"

namespace ddprun {

// Follows the workers' GPUs through a child process, and adds their faults to the workers' facts.
class GpuWatch {
 public:
  // The text completes "warning: on gpu01, ...".
  using Warn = std::function<void(const std::string& text)>;

  // It does nothing unless the driver has named every GPU.
  GpuWatch(net::EventLoop& loop, std::deque<Worker>& workers, std::vector<GpuPin> pins,
           Duration interval, Warn warn);
  GpuWatch(const GpuWatch&) = delete;
  GpuWatch& operator=(const GpuWatch&) = delete;
  ~GpuWatch();

 private:
  void on_line(const std::string& line);
  void record(std::size_t local_rank, GpuFault fault);
  void end_round();

  std::deque<Worker>& workers_;
  std::vector<GpuPin> pins_;
  Warn warn_;
  ProcessHandle reporter_;
  std::unique_ptr<net::Stream> stream_;
  std::string unread_;
  std::vector<std::vector<int>> pids_;  // on each GPU, in this round
  int piled_rounds_ = 0;
};

}  // namespace ddprun
