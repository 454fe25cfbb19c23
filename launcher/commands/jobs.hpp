#pragma once

// The commands that look at jobs. Each returns the exit code, and throws UsageError.

#include <optional>

#include "launcher/options/command_line.hpp"
#include "launcher/render/job_view.hpp"

namespace ddprun {

int ps_command(const CommandLine& line);
int status_command(const CommandLine& line);
int logs_command(const CommandLine& line);
int attach_command(const CommandLine& line);
int stop_command(const CommandLine& line);

// For the shells' completion.
int print_job_ids();

void require_rank(const JobView& job, std::optional<int> rank);

}  // namespace ddprun
