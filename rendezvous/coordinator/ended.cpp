#include "rendezvous/coordinator/ended.hpp"

#include <algorithm>
#include <utility>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::coordinator {

Ended::Ended(JobState& job, Verdict verdict) : job_(job), verdict_(std::move(verdict)) {
  if (job.has_started()) {
    verdict_.elapsed = job.now - job.started_at;
    verdict_.started_at = job.wall_clock_at(job.started_at);
    verdict_.lost = job.time_account.lost(verdict_.elapsed);
    verdict_.nodes = job.node_count;
    verdict_.ranks = job.world_size;
    verdict_.attempts = job.attempt + 1;
    verdict_.earlier = job.recovery.earlier();
  }
  for (Cause& cause : verdict_.causes) make_printable(cause);
  verdict_.warnings = job.warnings;
  verdict_.missing = job.missing;
  job.log_arrivals();
  job.choose_console_lead();
  job.broadcast(verdict_);

  // The other nodes' workers may need the store until their grace is over.
  Duration grace = 0s;
  // Wait to tell late nodes why the job never started, unless the join timeout has passed.
  bool awaits_latecomers = !job.has_started();
  for (auto& [token, member] : job.members) {
    const protocol::Timeouts& timeouts = member.join.terms.timeouts;
    grace = std::max({grace, timeouts.shutdown, timeouts.teardown});
    awaits_latecomers = awaits_latecomers && job.now < member.join_deadline();
    member.part.owes_shutdown_report = verdict_.stopped() && member.is_running && !member.gone;
    owed_reports_ += member.part.owes_shutdown_report ? 1 : 0;
    member.is_running = false;
  }
  latecomers_until_ = job.now + (awaits_latecomers ? timing::tell_latecomers : 0s);
  leave_by_ = job.now + grace + timing::unkillable + timing::tell_latecomers;
  job.check_by(job.now);
}

bool Ended::is_done() const {
  const bool all_came = job_.has_started() || std::ssize(job_.members) >= job_.expected_nodes;
  // Nodes may still be on their way to a server that was elected.
  if (!job_.stands_alone && job_.absent_until != never) return false;
  return job_.now >= leave_by_ ||
         (job_.members.are_all_gone() && (all_came || job_.now >= latecomers_until_));
}

void Ended::check_deadlines() {
  job_.check_by(leave_by_);
  if (job_.now < latecomers_until_) job_.check_by(latecomers_until_);
}

void Ended::on_shutdown_report(Member& member, std::vector<Cause> causes) {
  constexpr std::size_t most = 2;
  if (!member.part.owes_shutdown_report) {
    // The node was between attempts, and nobody waits for it.
    if (owed_reports_ == 0) job_.send(member, failures_);
    return;
  }
  for (Cause& cause : causes) {
    make_printable(cause);
    if (failures_.causes.size() < most) failures_.causes.push_back(std::move(cause));
  }
  stop_waiting_for(member);
}

void Ended::stop_waiting_for(Member& member) {
  if (std::exchange(member.part.owes_shutdown_report, false) && --owed_reports_ == 0)
    job_.broadcast(failures_);
}

}  // namespace ddprun::coordinator
