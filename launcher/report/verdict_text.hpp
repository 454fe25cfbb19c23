#pragma once

#include <string>

#include "launcher/plan/run_plan.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

// The block that a job ends with, in whole lines.
std::string verdict_text(const Verdict& verdict);

// Writes the plan's report files, and returns the block after a line for any that failed. May
// block.
std::string record_verdict(const RunPlan& plan, const Verdict& verdict);

}  // namespace ddprun
