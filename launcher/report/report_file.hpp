#pragma once

#include <string>

#include "launcher/plan/run_plan.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

// The --report document. Its fields are public: they may be added to, and never changed.
std::string report_json(const Verdict& verdict, const std::string& job_id);

// Returns a line for any report file that it could not write. May block.
std::string write_reports(const RunPlan& plan, const Verdict& verdict);

}  // namespace ddprun
