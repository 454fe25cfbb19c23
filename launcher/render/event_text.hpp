#pragma once

#include <vector>

#include "agent/core/agent.hpp"
#include "rendezvous/protocol/job_events.hpp"

namespace ddprun {

// What the console says when this happens.
std::vector<Remark> event_text(const JobEvent& event);

// The same for the job's history, which also has what only one node printed.
std::vector<Remark> recorded_text(const JobEvent& event);

}  // namespace ddprun
