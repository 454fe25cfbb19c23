#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "agent/accelerators/health_monitor.hpp"
#include "agent/observe/worker_socket.hpp"
#include "agent/workers/worker.hpp"
#include "rendezvous/net/event_loop.hpp"
#include "rendezvous/protocol/inspection.hpp"

namespace ddprun {

// Measures a node's ranks: now and then for the job's history, and closely while someone watches.
class UsageMeter {
 public:
  using Done = std::function<void(inspection::Figures)>;

  // Without `polls`, the workers are asked nothing until someone watches.
  UsageMeter(net::EventLoop& loop, std::deque<Worker>& workers, HealthMonitor& health, int nodes,
             bool polls, EmitEvent emit);

  void measure(Duration window, Done done);

 private:
  // A rank's counters at one moment.
  struct Mark {
    TimePoint at;
    std::int64_t collectives = 0;
    std::uint64_t cpu_ticks = 0;
    std::optional<Duration> waited;
  };

  struct Tally {
    Mark start;
    int samples = 0;
    int waiting = 0;
  };

  struct Window {
    TimePoint until;
    std::vector<Tally> ranks;
    Done done;
  };

  void poll();
  void report_later();
  void report();
  void sample();
  inspection::RankFigures figures_of(const Worker& worker, const Tally& tally) const;
  std::optional<Duration> step_time_of(const Worker& worker) const;

  std::deque<Worker>& workers_;
  HealthMonitor& health_;
  Duration least_interval_;
  bool polls_;
  EmitEvent emit_;
  TimePoint began_ = Clock::now();
  // By local rank, the last two reports at which its count of collectives had risen.
  std::vector<std::array<Mark, 2>> rises_;
  std::list<Window> windows_;
  net::Timer report_timer_;
  net::Timer sample_timer_;
};

}  // namespace ddprun
