#pragma once

#include <deque>
#include <list>
#include <string>

#include "agent/inspect/breakpoints.hpp"
#include "agent/inspect/profiler.hpp"
#include "agent/inspect/usage_meter.hpp"

namespace ddprun {

// Answers viewers' requests about this node's ranks, for the length of one attempt.
class NodeInspector {
 public:
  struct Node {
    std::string host;
    int nodes = 1;
    int world_size = 1;
    bool polls = true;
    std::string scratch_prefix;
  };

  NodeInspector(net::EventLoop& loop, std::deque<Worker>& workers, HealthMonitor& health,
                Breakpoints& breakpoints, Node node, const EmitEvent& emit);

  void answer(const inspection::Ask& ask);

 private:
  void measure(const inspection::Ask& ask, Duration window, const net::Callback& then);
  void profile(const inspection::Ask& ask, Duration length);
  void tell(const inspection::Viewer& viewer, inspection::Answer answer) const;

  net::EventLoop& loop_;
  std::deque<Worker>& workers_;
  Breakpoints& breakpoints_;
  Node node_;
  EmitEvent emit_;
  UsageMeter meter_;
  std::list<RankProfiler> profilers_;
  int unfinished_ = 0;  // parts of the profile that is being taken
  std::string problem_;
};

}  // namespace ddprun
