#include "rendezvous/coordinator/suspect_nodes.hpp"

#include "rendezvous/base/text.hpp"

namespace ddprun::coordinator {
namespace {

bool is_confined(const Cause& cause) {
  return cause.is_on_one_node || cause.kind == CauseKind::node_lost ||
         cause.kind == CauseKind::spawn;
}

// Whether to blame a failure on a node that has just joined, and restart without using the budget.
// A new node must not bring down a job that ran well without it.
bool excuses_job(const JobState& job, Member& newcomer, const Cause& cause, Duration elapsed) {
  constexpr Duration probation = 5min;
  if (newcomer.gone) return !newcomer.part.is_ready;
  if (cause.kind == CauseKind::spawn) {
    newcomer.join.unfit = "it cannot start workers";
    return true;
  }
  if (!job.recovery.is_spent() || elapsed > probation || !newcomer.suspicion.empty() ||
      !job.pool.can_spare_one()) {
    return false;
  }
  newcomer.lasting_suspicion = "its workers failed as soon as it joined";
  return true;
}

}  // namespace

Recovery::Circumstances mark_suspect_nodes(JobState& job, const std::vector<Member*>& nodes,
                                           const Cause& cause, Duration elapsed) {
  Recovery::Circumstances found{.lost_a_node = cause.kind == CauseKind::node_lost};
  // A node has found its hardware unfit before any worker started, so no work was lost.
  const bool is_refusal = cause.kind == CauseKind::spawn && cause.is_hardware;
  for (Member* node : nodes) {
    found.lost_a_node = found.lost_a_node || (node->gone && !node->has_finished());
    if (node->part.is_newcomer && cause.kind == CauseKind::rendezvous)
      node->lasting_suspicion = "the network check failed when it joined";
    const bool is_named = cause.node_rank ? cause.node_rank == node->assignment.node_rank
                                          : cause.host == node->join.host;
    if (!is_named) continue;
    if (cause.is_hardware) node->lasting_suspicion = "it has a hardware fault";
    if (!is_confined(cause)) continue;
    found.culprit = node->gone ? node->join.host : node->join.token;
    found.sheds_culprit = node->part.is_newcomer && excuses_job(job, *node, cause, elapsed);
    if (is_refusal) node->join.unfit = printable(cause.summary);
  }
  if (is_refusal) {
    for (Member* node : nodes) job.reassess(*node);
    // The job began as soon as it was full, so a spare that was started with it may be on its way.
    job.awaits_late_spare = job.attempt == 0 && !job.pool.has_minimum() && job.pool.size() > 0;
    found.sheds_culprit = found.sheds_culprit || job.pool.has_minimum() || job.awaits_late_spare;
  }
  return found;
}

}  // namespace ddprun::coordinator
