#pragma once

#include <string>

#include "agent/output/final_output.hpp"
#include "launcher/plan/run_plan.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

// The --report document. Its fields are public: they may be added to, and never changed.
std::string report_json(const Verdict& verdict, const std::string& job_id);

// --report, ddprun's own TORCHELASTIC_ERROR_FILE and the site's status file, where there are such.
std::vector<VerdictFile> report_files(const RunPlan& plan);

}  // namespace ddprun
