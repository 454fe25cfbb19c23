#pragma once

#include "launcher/options/command_line.hpp"

namespace ddprun {

// Each returns the exit code, and throws UsageError.
int timeline_command(const CommandLine& line);
int profile_command(const CommandLine& line);
int debug_command(const CommandLine& line);

}  // namespace ddprun
