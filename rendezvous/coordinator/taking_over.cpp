#include "rendezvous/coordinator/taking_over.hpp"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/analysis/job_evidence.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::coordinator {

TakingOver::TakingOver(JobState& job, const Inheritance& inheritance, const protocol::Join& own)
    : job_(job),
      old_server_(inheritance.roster.server),
      old_servers_rank_(inheritance.roster.progress.server_rank),
      how_lost_(inheritance.how_lost),
      attempt_began_(job.now - inheritance.roster.progress.attempt_for),
      awaited_(inheritance.roster.progress.node_count - (old_servers_rank_ ? 1 : 0)) {
  const protocol::JobProgress& progress = inheritance.roster.progress;
  job.run = own.run;
  job.wall_epoch = own.wall_clock - job.now.time_since_epoch() / 1ms;
  job.started_at = job.now - progress.running_for;
  job.attempt = progress.attempt;
  job.node_count = progress.node_count;
  job.world_size = progress.world_size;
  job.server_node = {.host = own.host};
  job.recovery = Recovery(own.terms);
  job.recovery.learn({.restarts = progress.restarts, .earlier = progress.earlier});
  job.access.inherit(progress.is_home_shared);
  job.time_account.forgotten.resize(static_cast<std::size_t>(TimeUse::recovery) + 1);
  job.time_account.forgotten.back() = progress.lost;
  job.time_account.note(progress.running_for, job_event::AttemptEnded{});
  job.absent_until = job.now + timing::find_new_server(job.node_count);
  job.check_by(job.absent_until);
}

void TakingOver::welcome(Member& member) {
  const std::optional<protocol::ResumeState>& state = member.join.resume_state;
  const bool is_old_server = member.join.id == old_server_.id;
  is_old_server_here_ = is_old_server_here_ || is_old_server;
  if (!state) return;
  // The old server may have told a node more than its voters had recorded.
  job_.recovery.learn(*state);
  job_.attempt = std::max(job_.attempt, state->attempt);
  has_attempt_begun_ = has_attempt_begun_ || state->attempt == job_.attempt;
  if (!state->held || state->attempt + 1 < job_.attempt) return;
  member.last_rank = state->held->node_rank;
  member.is_latecomer = false;
  if (!is_old_server) --awaited_;
}

Transition TakingOver::advance() {
  if (awaited_ > 0 && job_.absent_until != never) return std::nullopt;
  for (const auto& [token, member] : job_.members) {
    if (!member.join.hosts_server) continue;
    job_.server_node = {member.last_rank.value_or(0), member.join.host};
    if (member.join.id != old_server_.id)
      job_.announce(job_event::ServerMoved{old_server_.host, member.join.host,
                                           member.join.contact.vote_port});
  }
  const std::vector<PastAttempt>& earlier = job_.recovery.earlier();
  if (!earlier.empty() && earlier.back().number == job_.attempt) {
    const PastAttempt& last = earlier.back();
    Verdict verdict{.elapsed = last.elapsed, .nodes = last.nodes, .ranks = last.ranks};
    if (last.cause) verdict.causes = {*last.cause};
    return EndAttempt{{.verdict = std::move(verdict), .plan = "restarting"}};
  }
  Verdict verdict{.causes = {cause_of_loss()},
                  .elapsed = job_.now - attempt_began_,
                  .nodes = job_.node_count,
                  .ranks = job_.world_size};
  Recovery::Decision decision =
      job_.recovery.after_failure(job_.attempt, verdict,
                                  {.lost_a_node = true,
                                   .sheds_culprit = !old_servers_rank_ || !has_attempt_begun_,
                                   .culprit = old_server_.host});
  if (decision.goes_on)
    return EndAttempt{{.verdict = std::move(verdict), .plan = std::move(decision.text)},
                      decision.pause};
  verdict.why_final = std::move(decision.text);
  return EndJob{std::move(verdict)};
}

Cause TakingOver::cause_of_loss() const {
  if (old_servers_rank_ && !is_old_server_here_) {
    const NodeEvidence node{
        .node_rank = *old_servers_rank_, .host = old_server_.host, .how_lost = how_lost_};
    return lost_nodes_cause({&node});
  }
  Cause cause =
      rendezvous_cause(fmt::format("the rendezvous server on {} {}", old_server_.host,
                                   is_old_server_here_ ? "was cut off from most nodes"
                                                       : "was lost: it " + how_lost_),
                       fmt::format("check that {} is up and reachable", old_server_.host));
  cause.kind = CauseKind::node_lost;
  cause.host = old_server_.host;
  return cause;
}

void TakingOver::send_status(const Member& member) const {
  job_.send(member, protocol::Waiting{"", job_.run, job_.server_node, !member.join.resume_state});
}

void TakingOver::end(EndAttempt ending) {
  protocol::Restart& order = ending.order;
  order.run = job_.run;
  order.attempt = job_.attempt;
  order.restarts = job_.recovery.restarts();
  const auto clearing = std::make_shared<const protocol::Restart>(order);
  Send send{.message = std::move(order)};
  for (auto& [token, member] : job_.members) {
    if (!member.join.resume_state) continue;
    job_.members.set_clearing(member, clearing);
    if (member.link) send.links.push_back(*member.link);
  }
  job_.actions.emplace_back(std::move(send));
  job_.pause_until = job_.now + ending.pause;
  job_.check_by(job_.now);
}

}  // namespace ddprun::coordinator
