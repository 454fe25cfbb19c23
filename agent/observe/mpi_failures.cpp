#include "agent/observe/mpi_failures.hpp"

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

std::optional<MpiFailure> printed_mpi_abort(const WorkerFacts& worker, TimePoint end) {
  if (worker.mpi.stage != MpiFacts::Stage::joined || (worker.exit && worker.exit->signal != 0))
    return std::nullopt;
  constexpr Duration time_to_exit = 2s;
  constexpr std::string_view opening = "Abort(";
  const std::string closing = fmt::format(") on node {} (rank ", worker.rank);
  for (const StreamTail* tail : {&worker.err, &worker.out}) {
    if (end - tail->last_written > time_to_exit) continue;
    for (const std::string& line : tail->lines) {
      const std::size_t close = line.find(closing);
      const std::size_t open = line.rfind(opening, close);
      if (close == std::string::npos || open == std::string::npos) continue;
      const std::size_t digits = open + opening.size();
      const auto code = parse_number<int>(line.substr(digits, close - digits));
      if (!code) continue;
      // PMI reports a world's abort unless the world has one rank, as a worker's helper's has.
      const bool is_on_world = line.find(" in comm 0)", close) != std::string::npos;
      if (!is_on_world || (worker.exit && worker.exit->code == (*code & 0xff)))
        return MpiFailure{MpiFailure::Kind::aborted, *code, line, tail->last_written};
    }
  }
  return std::nullopt;
}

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
