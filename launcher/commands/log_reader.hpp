#pragma once

#include <optional>
#include <vector>

#include "launcher/daemon/daemon_link.hpp"

namespace ddprun {

// Prints the merged logs of a job's nodes, or only one rank's lines. False if a part is missing.
// With `lends_terminal`, a rank that stops in the debugger gets this terminal.
bool print_logs(const std::vector<Daemon>& daemons, const service::Follow& follow,
                std::optional<int> rank, bool lends_terminal = false);

}  // namespace ddprun
