#pragma once

#include <deque>
#include <functional>
#include <map>

#include "agent/process/keeper.hpp"
#include "agent/workers/worker.hpp"

namespace ddprun {

// Orders a standby for each of an attempt's workers, once these have had the cores to themselves.
class Preloader {
 public:
  // `commands` are the standbys', by local rank.
  Preloader(net::EventLoop& loop, Keeper& keeper, const std::deque<Worker>& workers,
            std::map<int, Command> commands);

 private:
  void order_some();

  Keeper& keeper_;
  const std::deque<Worker>& workers_;
  std::map<int, Command> unordered_;
  net::Timer timer_;
};

}  // namespace ddprun
