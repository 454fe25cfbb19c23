#pragma once

#include "agent/workers/worker_facts.hpp"
#include "rendezvous/protocol/worker_report.hpp"

namespace ddprun {

// Fills in the finding and its words. An abort reads as wilful: the caller looks for an MPI error.
void describe_mpi_failure(const MpiFailure& failure, WorkerReport& report);

}  // namespace ddprun
