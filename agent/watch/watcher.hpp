#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "agent/watch/progress_tracker.hpp"
#include "agent/watch/ras_watch.hpp"
#include "agent/watch/surveyor.hpp"
#include "agent/workers/worker_socket.hpp"

namespace ddprun {

// Polls a node's workers for signs of progress, and tells the server what it sees.
class Watcher {
 public:
  // With GPUs, it adds what NCCL needs to `environment`.
  Watcher(net::EventLoop& loop, std::deque<Worker>& workers, const protocol::Assignment& node,
          std::optional<Duration> threshold, bool has_gpus, Environment& environment,
          EmitEvent emit);

  void survey(protocol::Survey request);

 private:
  void poll();
  void collect();
  bool nccl_sees_stall(bool is_any_blind);
  void on_surveyed(int round, std::vector<Sighting> ranks);

  net::EventLoop& loop_;
  std::deque<Worker>& workers_;
  bool asks_nccl_;
  Duration threshold_;
  Duration interval_;
  EmitEvent emit_;
  ProgressTracker tracker_;
  std::optional<RasWatch> ras_;
  std::optional<Surveyor> surveyor_;
  TimePoint last_poll_ = Clock::now();
  TimePoint next_ras_query_;
  bool was_standing_ = false;
  net::Timer timer_;
};

}  // namespace ddprun
