#pragma once

#include "agent/agent_config.hpp"
#include "launcher/cli/command_line.hpp"

namespace ddprun {

bool names_endpoint(const CommandLine& line);

std::string random_job_id();

// Fills in how many nodes meet, where, under which job id, and who hosts. Returns the sources of
// the settings that gave the endpoint. Throws UsageError.
std::string plan_meeting(const CommandLine& line, AgentConfig& config);

}  // namespace ddprun
