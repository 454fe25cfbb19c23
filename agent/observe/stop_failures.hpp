#pragma once

#include <deque>
#include <set>
#include <vector>

#include "agent/workers/worker.hpp"
#include "rendezvous/analysis/job_evidence.hpp"

namespace ddprun {

// How workers failed after a stop by `signal`, so that a failed checkpoint does not pass for a good
// one. `killed` are the ranks that outlasted their grace.
std::vector<Cause> failures_after_stop(const NodeEvidence& node, const std::deque<Worker>& workers,
                                       const std::set<int>& killed, int signal);

}  // namespace ddprun
