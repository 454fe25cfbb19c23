#pragma once

#include <string>
#include <vector>

#include "agent/process/cgroups.hpp"
#include "agent/process/keeper.hpp"
#include "agent/process/scratch_directory.hpp"

namespace ddprun {

// What a node keeps for its workers from one attempt to the next.
struct NodeWorkspace {
  // Forks the keeper, so it must come before any thread or signal handler.
  explicit NodeWorkspace(const std::string& node_id);

  std::vector<std::string> warnings;
  std::string socket_name;
  OwnCgroups cgroups = own_cgroups();
  ScratchDirectory scratch;
  Keeper keeper{cgroups.unified, scratch.path()};
  std::string log_directory;
  int attempts = 0;  // on this node
  bool cannot_preload = false;
};

}  // namespace ddprun
