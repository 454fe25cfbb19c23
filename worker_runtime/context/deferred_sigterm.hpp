#pragma once

#include "rendezvous/protocol/snapshot_page.hpp"

namespace ddprun::runtime {

// Slurm sends SIGTERM to every process at once. If the program has no handler, this keeps it alive
// until the agent has had it save.
void defer_sigterm(const protocol::SnapshotPage& page);

}  // namespace ddprun::runtime
