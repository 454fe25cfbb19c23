#pragma once

// Builds each kind of Cause and its text. failures/judge.cpp decides which evidence counts.

#include <string>
#include <vector>

#include "rendezvous/analysis/job_evidence.hpp"

namespace ddprun {

inline constexpr const char* extra_call_advice =
    "look for a collective, a barrier or a DDP model's forward under `if rank == 0`, or for a rank "
    "with more batches than the others";

// One worker's report, and the node that it came from.
struct FailedRank {
  const NodeEvidence* node = nullptr;
  const WorkerReport* report = nullptr;

  TimePoint when() const { return node->as_of - report->age; }
};

// Never empty, and ordered by time.
using FailedRanks = std::vector<FailedRank>;

std::vector<int> ranks_of(const FailedRanks& witnesses);

// "node 1 (gpu02)".
std::string node_name(int node_rank, const std::string& host);

// Whether two workers failed in the same way, apart from naming their own rank or pid.
bool same_failure(const WorkerReport& left, const WorkerReport& right);

Cause worker_cause(const FailedRanks& culprits);
// The errors that `told` raised show that the fault lies with `culprits`.
Cause named_cause(const FailedRanks& culprits, const FailedRanks& told);
Cause early_exit_cause(const FailedRanks& gone, const FailedRanks& waiting);
Cause extra_call_cause(const FailedRanks& waiting, const FailedRanks& gone);
Cause stall_cause(const std::vector<FailedRank>& absent, const FailedRanks& timed_out,
                  std::vector<std::string> stacks);
// A stall that the framework's timeout has ended.
Cause holdup_cause(Cause stall, bool may_be_slow, const FailedRanks& timed_out);
Cause undetermined_cause(const std::vector<FailedRank>& failed,
                         const std::vector<FailedRank>& unharmed);
Cause lost_nodes_cause(const std::vector<const NodeEvidence*>& nodes);
Cause lost_launcher_cause(int node_rank, const std::string& host, const std::string& how);
bool is_lost_launcher(const Cause& cause);
Cause suspended_launcher_cause(const std::string& host, Duration pause);
Cause stop_cause(const StopRequest& request);
Cause rendezvous_cause(std::string problem, std::string advice);
Cause spawn_cause(int code, std::optional<std::string> host, std::string problem,
                  std::string advice = {});

// For ranks that exited with 0 after printing these errors. Empty if that looks harmless.
std::optional<job_event::ErrorSwallowed> swallowed_errors(const std::vector<WorkerReport>& logged,
                                                          int world_size);

// Bounds every text in the cause, and strips it of control codes and broken UTF-8.
void make_printable(Cause& cause);

}  // namespace ddprun
