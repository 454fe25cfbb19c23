#pragma once

#include <functional>
#include <string>
#include <vector>

#include "agent/inspect/samplers.hpp"
#include "agent/workers/worker.hpp"
#include "rendezvous/net/event_loop.hpp"

namespace ddprun {

// Samples one rank for `ddprun profile`. Destroying it drops the result.
class RankProfiler {
 public:
  using Done = std::function<void(std::vector<inspection::Track>, const std::string& problem)>;

  RankProfiler(net::EventLoop& loop, Worker& worker, const SamplingOrder& order,
               std::size_t most_slices, Done done);

 private:
  void await_collectives(TimePoint deadline);

  Worker& worker_;
  TimePoint origin_;
  std::size_t most_slices_;
  Done done_;
  std::vector<inspection::Track> tracks_;
  std::string problem_;
  net::Timer timer_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
