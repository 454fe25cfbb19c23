#pragma once

#include <optional>
#include <vector>

#include "launcher/daemon/daemon_link.hpp"

namespace ddprun {

// Prints the merged logs of a job's nodes, or only one rank's lines. False if a part is missing.
bool print_logs(const std::vector<Daemon>& daemons, const service::Follow& follow,
                std::optional<int> rank);

}  // namespace ddprun
