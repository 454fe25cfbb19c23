#pragma once

#include <vector>

#include "rendezvous/coordinator/job_state.hpp"

namespace ddprun::coordinator {

// Marks the nodes that a failed attempt makes suspect or unfit, and returns what that means for a
// restart. `nodes` are the attempt's, which had run for `elapsed`.
Recovery::Circumstances mark_suspect_nodes(JobState& job, const std::vector<Member*>& nodes,
                                           const Cause& cause, Duration elapsed);

}  // namespace ddprun::coordinator
