#pragma once

#include <array>

#include "agent/process/keeper_channel.hpp"

namespace ddprun {

struct Spawned {
  int pid = 0;
  int error = 0;  // an errno, if the program did not start
};

// Starts a worker in a session of its own, so that no terminal signals it, and has the kernel kill
// it if this process dies. The caller must be single-threaded, with every signal blocked.
Spawned spawn(const Command& command, const std::array<int, 3>& standard_streams,
              int cgroup_entrance);

}  // namespace ddprun
