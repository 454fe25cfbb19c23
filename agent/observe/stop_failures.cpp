#include "agent/observe/stop_failures.hpp"

#include <csignal>
#include <utility>

#include "agent/observe/diagnosis.hpp"
#include "rendezvous/analysis/causes.hpp"

namespace ddprun {

std::vector<Cause> failures_after_stop(const NodeEvidence& node, const std::deque<Worker>& workers,
                                       const std::set<int>& killed, int signal) {
  std::vector<WorkerReport> reports;
  for (const Worker& worker : workers) {
    WorkerReport report = diagnose(worker.collect_facts(), {}, Clock::now());
    if (killed.contains(worker.facts.rank) && report.finding != Finding::raised) {
      report = {report.rank, report.local_rank, report.pid, report.gpu, Finding::crashed};
      report.exit_code = exit_code::signal_base + SIGKILL;
      report.summary = report.predicate = "was killed before it had ended";
      report.advice = "what it was saving may be incomplete; --shutdown-timeout gives it more time";
    }
    if (failed_after_stop(report, signal)) reports.push_back(std::move(report));
  }
  FailedRanks alike;
  for (const WorkerReport& report : reports) {
    if (same_failure(report, reports.front())) alike.push_back({&node, &report});
  }
  if (alike.empty()) return {};
  Cause cause = worker_cause(alike);
  cause.headline = "after the stop, " + cause.headline;
  make_printable(cause);
  return {cause};
}

}  // namespace ddprun
