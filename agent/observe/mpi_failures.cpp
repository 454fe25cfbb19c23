#include "agent/observe/mpi_failures.hpp"

#include <cstdint>
#include <string>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

void describe_mpi_failure(const MpiFailure& failure, WorkerReport& report) {
  const auto set = [&](Finding finding, const std::string& predicate) {
    report.finding = finding;
    report.summary = report.predicate = predicate;
  };
  const auto refuse = [&](std::string why, const std::string& advice) {
    set(Finding::not_started, "cannot run on this MPI");
    report.exit_code = exit_code::cannot_run;
    report.summary = std::move(why);
    report.evidence = {report.summary};
    report.advice = advice + "; if each worker is meant to use MPI alone, give --no-mpi";
  };
  report.exit_code = exit_code::failure;
  switch (failure.kind) {
    case MpiFailure::Kind::aborted:
      set(Finding::exited, fmt::format("called MPI_Abort with code {}", failure.number));
      if (const auto code = static_cast<std::uint8_t>(failure.number)) report.exit_code = code;
      break;
    case MpiFailure::Kind::never_finalized:
      set(Finding::exited, "exited without calling MPI_Finalize");
      report.has_left_mpi = true;
      report.advice = "every rank must call it: look for an early return";
      break;
    case MpiFailure::Kind::misses_rank:
      set(Finding::lost_peer,
          fmt::format("waits in MPI for rank {}, which has exited", failure.number));
      report.misses_mpi_rank = true;
      break;
    case MpiFailure::Kind::unserved:
      refuse(fmt::format("its MPI needs {}, which ddprun cannot serve", failure.text),
             "ddprun serves a fixed world through PMI-1, or PMIx if libpmix.so.2 is installed");
      break;
    case MpiFailure::Kind::foreign_pmi:
      refuse(
          fmt::format("its MPI is tied to another launcher by {}", failure.text),
          "build the program with an MPICH, Intel MPI or Open MPI that does not use that library");
      break;
  }
}

}  // namespace ddprun
