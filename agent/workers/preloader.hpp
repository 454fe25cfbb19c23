#pragma once

#include <cstddef>
#include <deque>
#include <map>

#include "agent/config/agent_config.hpp"
#include "agent/process/cgroups.hpp"
#include "agent/process/keeper.hpp"
#include "agent/workers/worker.hpp"

namespace ddprun {

// Starts a standby for each worker, after a delay so that the standbys do not compete with the
// workers' start-up for CPU. Those that the user did not ask for exist only for workers that have
// loaded PyTorch, and only while memory is plentiful.
class Preloader {
 public:
  // `commands` are the standbys', by local rank. A spare has no workers.
  Preloader(net::EventLoop& loop, const AgentConfig& config, const OwnCgroups& cgroups,
            Keeper& keeper, const std::deque<Worker>& workers, std::map<int, Command> commands);

 private:
  bool is_due(int local_rank);
  void order_some();
  void watch_memory();

  const AgentConfig& config_;
  const OwnCgroups& cgroups_;
  Keeper& keeper_;
  const std::deque<Worker>& workers_;
  std::map<int, Command> unordered_;
  std::size_t count_;
  std::map<int, int> sightings_;  // of PyTorch, by local rank
  int rounds_ = 0;
  net::Timer timer_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
