#pragma once

#include <string>

#include "agent/process/cgroups.hpp"

namespace ddprun {

// The whole life of the keeper process. It is the parent of the workers and, as a subreaper, the
// ancestor of everything that they start. If the agent dies, it ends them all.
[[noreturn]] void run_keeper(int given_channel, const CgroupPath& cgroup,
                             const std::string& scratch_directory);

}  // namespace ddprun
