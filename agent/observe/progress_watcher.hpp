#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "agent/observe/native_calls.hpp"
#include "agent/observe/progress_tracker.hpp"
#include "agent/observe/ras_watch.hpp"
#include "agent/observe/snapshot_taker.hpp"
#include "agent/observe/worker_socket.hpp"

namespace ddprun {

// Polls a node's workers for signs of progress, and tells the server what it sees.
class ProgressWatcher {
 public:
  // With GPUs, it adds what NCCL needs to `environment`. No time counts while `is_held` gives true.
  ProgressWatcher(net::EventLoop& loop, std::deque<Worker>& workers,
                  const protocol::Assignment& node, std::optional<Duration> threshold,
                  bool has_gpus, Environment& environment, EmitEvent emit,
                  std::function<bool()> is_held);

  void survey(protocol::Survey request, std::vector<StoreWait> store_waits);

 private:
  void poll();
  void collect();
  bool nccl_sees_stall(bool is_any_blind);
  void on_surveyed(int round, std::vector<RankSnapshot> ranks);

  net::EventLoop& loop_;
  std::deque<Worker>& workers_;
  bool asks_nccl_;
  int store_port_;
  Duration threshold_;
  Duration interval_;
  EmitEvent emit_;
  std::function<bool()> is_held_;
  ProgressTracker tracker_;
  MpiCallSampler mpi_calls_{loop_};
  std::optional<RasWatch> ras_;
  std::optional<SnapshotTaker> snapshot_taker_;
  std::vector<StoreWait> store_waits_;
  TimePoint last_poll_ = Clock::now();
  TimePoint next_ras_query_;
  bool was_standing_ = false;
  net::Timer timer_;
};

}  // namespace ddprun
