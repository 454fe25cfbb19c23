#pragma once

#include <string>

#include "launcher/plan/run_plan.hpp"

namespace ddprun {

struct DryRun {
  std::string text;
  int exit_code = 0;  // that of a fault which this node can see by itself
};

// The resolved plan, with the source of each setting. It lists the GPUs and opens no port.
DryRun dry_run(const CommandLine& line, const RunPlan& plan);

}  // namespace ddprun
