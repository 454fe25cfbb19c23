#pragma once

#include <string>

#include "launcher/plan/run_plan.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

// The block that a job ends with, in whole lines.
std::string verdict_text(const Verdict& verdict);

// Returns a line for any report file that it could not write. May block.
std::string write_reports(const RunPlan& plan, const Verdict& verdict);

}  // namespace ddprun
