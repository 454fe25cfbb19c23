#pragma once

#include <string>

#include "launcher/plan/run_plan.hpp"

namespace ddprun {

// Joins the words, quoted as a user would type them in a shell.
std::string shell_words(std::vector<std::string> words);

struct DryRun {
  std::string text;
  int exit_code = 0;  // that of a fault which this node can see by itself
};

// The resolved plan, with the source of each setting. It lists the GPUs and opens no port.
DryRun dry_run(const JobSpec& spec, const RunPlan& plan);

// The same for a job on other hosts, without what only they can know. It contacts none of them.
std::string dry_run_of_hosts(const JobSpec& spec, const RunPlan& plan,
                             const std::vector<std::string>& hosts, const std::string& source);

}  // namespace ddprun
