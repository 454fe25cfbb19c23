#pragma once

#include <optional>

#include "agent/workers/worker_facts.hpp"
#include "rendezvous/protocol/worker_report.hpp"

namespace ddprun {

// MPICH tells its launcher only of an abort on MPI_COMM_WORLD. On any other communicator it prints
// a line, and the members exit with the abort's code. `end` is when the worker exited, or now.
std::optional<MpiFailure> printed_mpi_abort(const WorkerFacts& worker, TimePoint end);

// Fills in the finding and its words. An abort reads as wilful: the caller looks for an MPI error.
void describe_mpi_failure(const MpiFailure& failure, WorkerReport& report);

}  // namespace ddprun
