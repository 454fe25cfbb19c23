#pragma once

#include "agent/evidence/facts.hpp"
#include "rendezvous/protocol/worker_report.hpp"

namespace ddprun {

// What one worker's facts amount to. The report's texts are bounded and printable.
WorkerReport diagnose(const WorkerFacts& worker, const NodeFacts& node, TimePoint now);

// Drops details that no verdict could show, so that any node's reports fit one frame.
void trim_for_sending(std::vector<WorkerReport>& reports);

}  // namespace ddprun
