#pragma once

#include <optional>
#include <string>
#include <vector>

namespace ddprun {

// `ddprun run`: decides who starts the nodes, and returns the exit code. With `srun_options` it is
// srun, whatever else is said. Throws UsageError.
int run_command(const std::vector<std::string>& words,
                const std::optional<std::vector<std::string>>& srun_options);

}  // namespace ddprun
