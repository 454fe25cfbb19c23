#pragma once

#include "launcher/options/command_line.hpp"

namespace ddprun {

// Returns the exit code. Throws UsageError.
int top_command(const CommandLine& line);

}  // namespace ddprun
