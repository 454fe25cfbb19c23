#pragma once

#include <optional>
#include <vector>

#include "simulation/scenario.hpp"

namespace ddprun::test {

struct NodeOutcome {
  std::optional<protocol::Assignment> assignment;
  std::optional<Verdict> verdict;
  int messages_sent = 0;  // apart from heartbeats
};

struct Outcome {
  bool ended = false;  // every agent exited, in bounded time
  bool left_workers = false;
  std::vector<NodeOutcome> nodes;
};

// Runs the production coordinator, and a production lifecycle for each node, on simulated time.
Outcome simulate(const Scenario& scenario);

}  // namespace ddprun::test
