#pragma once

#include <string>

#include "agent/config/agent_config.hpp"
#include "launcher/options/command_line.hpp"
#include "launcher/plan/installation.hpp"

namespace ddprun {

// A checked JobSpec: the agent's configuration, and where to write reports.
struct RunPlan {
  AgentConfig agent;
  std::string endpoint_source;  // the settings that made it; empty for the default
  std::string report_file;
  std::string torch_error_file;  // ddprun's own TORCHELASTIC_ERROR_FILE
  std::optional<StatusFile> status_file;
  bool is_id_from_command = false;
  std::string meeting_advice;  // the site's, for nodes that do not find each other
};

// Checks how the options go together, and resolves the program. Throws UsageError.
RunPlan plan_run(const JobSpec& spec, const Installation& installation,
                 const ReadVariable& read_variable);

// Turns on rank labels by default, since merged lines from several nodes need them.
void label_merged_output(OutputOptions& output);

}  // namespace ddprun
