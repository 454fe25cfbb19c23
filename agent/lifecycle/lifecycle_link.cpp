// An agent's link to the server: joining, waiting, and what it does when the server is away.

#include <algorithm>
#include <csignal>
#include <utility>

#include <fmt/core.h>

#include "agent/lifecycle/lifecycle.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/analysis/failures/judge.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

using namespace lifecycle;

constexpr Duration status_reminder = 30s;

}  // namespace

void Lifecycle::on(Connected& connected) {
  server_.is_connected = true;
  server_.connected_at = now_;
  server_.has_answered = false;
  server_.must_answer_by = never;
  succession_.on_connected(connected.hosts_server, connected.dialed_address);
  server_.trouble = "it accepts connections but does not answer";
  server_.next_heartbeat = now_ + timing::heartbeat(join_.terms.timeouts.node);
  join_.contact.dialed_address = std::move(connected.dialed_address);
  join_.hosts_server = connected.hosts_server;
  join_.contact.store_port = connected.store_port;

  protocol::Join join = join_;
  if (const auto* const joining = in<phase::Joining>(); joining != nullptr && !has_started())
    join.waited = now_ - joining->since;
  if (resume_state_ && server_.node)
    join.resume_state = {resume_state_->attempt, resume_state_->is_over, resume_state_->restarts};
  if (join.resume_state && resume_state_ && succession_.is_active()) {
    // The roster has the rest, but may lack how the last attempt ended.
    join.resume_state->held = resume_state_->held;
    if (!resume_state_->earlier.empty())
      join.resume_state->earlier = {resume_state_->earlier.back()};
  }
  if (resume_state_ && !server_.node) {
    protocol::ResumeState& told = join.resume_state.emplace(*resume_state_);
    told.running_for = now_ - began_;
    if (!told.is_over) told.attempt_for = now_ - attempt_.began;
  }
  send(std::move(join));
  if (!verdict_) repeat_state();
}

// Whatever was sent on the last connection may have been lost with it.
void Lifecycle::repeat_state() {
  if (stop_) send(protocol::Stop{stop_->signal});
  if (drain_) send(protocol::Drain{drain_->signal});
  if (abandoned_ && abandoned_->ends_job) send(protocol::Abort{abandoned_->cause});
  if (resume_state_ && !resume_state_->is_over) {
    const auto* const run = in<phase::Supervising>();
    if (run != nullptr && run->awaits_start) send(protocol::Ready{});
    for (protocol::Message& message : attempt_.replay(now_)) send(std::move(message));
  }
  if (resume_state_ && is_joining()) send_cleared();
}

void Lifecycle::on(Disconnected& disconnected) {
  if (std::exchange(server_.has_answered, false)) server_.last_heard = now_;
  server_.is_connected = false;
  server_.next_heartbeat = never;
  server_.trouble = std::move(disconnected.reason);
  server_.must_answer_by = never;
  succession_.on_disconnected(now_);
  if (!succession_.is_active())
    set_status(fmt::format("waiting for {} ({})", server_.name, server_.trouble));
  if (is_gathering() && attempt_.settling) gather(false);
}

void Lifecycle::on(protocol::Waiting& waiting) {
  auto* const joining = in<phase::Joining>();
  // A server that has taken over will end the attempt, once the other nodes have come.
  if (succession_.is_active() && is_supervising() && !stop_ && !abandoned_)
    verdict_due_ = drain_ ? drain_deadline() : never;
  if (joining == nullptr) return;
  if (!waiting.run.empty()) {
    join_.run = std::move(waiting.run);
    server_.node = std::move(waiting.server_node);
    if (waiting.is_spare) resume_state_.reset();
    if (waiting.status.empty()) joining->next_status = never;
  }
  set_status(std::move(waiting.status));
}

void Lifecycle::set_status(std::string status) {
  auto* const joining = in<phase::Joining>();
  if (joining == nullptr || join_.fault || status.empty() || status == joining->status) return;
  const Duration pause = joining->last_status == joining->since ? timing::quiet_wait : 1s;
  joining->next_status = std::max(now_, joining->last_status + pause);
  joining->status = std::move(status);
}

void Lifecycle::say_status(phase::Joining& joining) {
  joining.last_status = now_;
  if (has_started() && server_.has_answered) {
    say(node_event::Waiting{joining.status}, is_spare() ? Say::Topic::node : Say::Topic::job);
    return;
  }
  const Duration waited =
      now_ - (has_started() ? std::max(joining.since, server_.last_heard) : joining.since);
  node_event::Waiting wait{.status = joining.status, .limit = join_.terms.timeouts.join};
  if (waited >= status_reminder) wait.waited = waited;
  say(std::move(wait), server_.has_answered ? Say::Topic::job : Say::Topic::server);
  joining.next_status = now_ + status_reminder;
}

TimePoint Lifecycle::join_deadline() const {
  if (!is_joining()) return never;
  const TimePoint since = std::get<phase::Joining>(phase_).since;
  if (join_.fault) return since + std::min(timing::tell_latecomers, join_.terms.timeouts.join);
  // Once the job has started, the server decides how long to wait. This deadline matters only if
  // the server goes silent.
  if (has_started()) {
    const Duration patience = server_.has_answered ? join_.terms.timeouts.node : 0s;
    return std::max(since, server_.last_heard) + patience + join_.terms.timeouts.join;
  }
  // A reachable server knows which nodes are missing, so allow time for its verdict to arrive.
  return since + join_.terms.timeouts.join + (server_.has_answered ? timing::answer : 0s);
}

TimePoint Lifecycle::server_lost_at() const {
  if (!is_joining() && !is_supervising()) return never;
  if (!has_started() || outlives_server() || own_verdict_)
    return server_.is_connected
               ? std::max(server_.last_heard, server_.connected_at) + join_.terms.timeouts.node
               : never;
  if (server_.has_answered) return server_.last_heard + join_.terms.timeouts.node;
  return server_.last_heard +
         (is_gathering() ? timing::reconnect_after_failure : timing::reconnect);
}

TimePoint Lifecycle::silence_warning_at() const {
  if (!is_running() || server_.warned_of_silence) return never;
  if (outlives_server() && !server_.has_answered) return server_.last_heard + timing::reconnect;
  return server_.last_heard + timing::silence_warning(join_.terms.timeouts.node);
}

TimePoint Lifecycle::finish_alone_at() const {
  if (!is_running() || !outlives_server()) return never;
  const TimePoint finished = std::get<phase::Supervising>(phase_).all_finished_at;
  if (finished == never) return never;
  return std::max(finished, server_.last_heard) +
         timing::silence_warning(join_.terms.timeouts.node);
}

void Lifecycle::check_server() {
  if (now_ >= silence_warning_at()) {
    server_.warned_of_silence = true;
    const node_event::ServerSilent silent{now_ - server_.last_heard, join_.terms.timeouts.node};
    say(outlives_server() ? NodeEvent(node_event::ServerAway{}) : silent, Say::Topic::server);
  }
  if (now_ >= join_deadline()) {
    give_up_joining();
  } else if (now_ >= server_lost_at()) {
    on_server_lost();
  } else if (now_ >= verdict_due_) {
    if (server_.is_connected) server_.how_lost = NodeEvidence{}.how_lost;
    conclude_alone(judge_alone(NodeEvidence::Status::silent, NodeEvidence{}.how_lost), true);
  } else if (now_ >= finish_alone_at()) {
    conclude_alone({}, false);
  }
}

// An embedded server that closed its connection has died with its node, though another may take
// over. A silent server may only be cut off, and may return.
void Lifecycle::on_server_lost() {
  if (!has_started() || outlives_server() || own_verdict_) {
    server_.connected_at = now_;
    actions_.emplace_back(Redial{});
  } else if (server_.has_answered) {
    server_.how_lost = "was silent for " + duration_text(join_.terms.timeouts.node);
    conclude_alone(judge_alone(NodeEvidence::Status::lost, server_.how_lost), true);
  } else {
    conclude_alone(judge_alone(NodeEvidence::Status::lost, server_.how_lost),
                   succession_.is_active());
  }
}

void Lifecycle::give_up_joining() {
  if (own_verdict_) {
    if (succession_.is_active())
      own_verdict_->why_final = "too few of the nodes that vote were left to take over the server";
    conclude_alone(*own_verdict_, false);
    return;
  }
  conclude({.causes = {join_.fault.value_or(rendezvous_cause(
                fmt::format("could not reach {} within {}: {}", server_.name,
                            duration_text(join_.terms.timeouts.join), server_.trouble),
                "check that ddprun runs on that node with the same endpoint and, "
                "if it has a --node-rank, with 0, and that no firewall blocks the "
                "port; --join-timeout waits longer"))},
            .nodes = has_started() ? attempt_.assignment.node_count : 0,
            .ranks = has_started() ? attempt_.assignment.world_size : 0});
}

// Each node that misses the server judges from what it has seen itself.
Verdict Lifecycle::judge_alone(NodeEvidence::Status server_status, std::string how) const {
  JobEvidence file{.nodes = {{.node_rank = attempt_.assignment.node_rank,
                              .host = join_.host,
                              .status = NodeEvidence::Status::answered}},
                   .stop = stop_ ? stop_ : drain_};
  if (is_supervising()) {
    file.nodes.front().as_of = attempt_.examined_at;
    file.nodes.front().workers = attempt_.evidence.value_or(std::vector<WorkerReport>());
    file.fault = attempt_.fault;
  }
  if (abandoned_ && !file.fault) file.fault = abandoned_->cause;
  if (server_.why_resigned && !file.fault && !file.stop) file.fault = server_.why_resigned;
  if (server_.node) {
    file.nodes.push_back({.node_rank = server_.node->node_rank,
                          .host = server_.node->host,
                          .status = server_status,
                          .as_of = server_.last_heard,
                          .how_lost = std::move(how)});
  }
  Verdict verdict = judge(file).verdict;
  if (!file.fault && verdict.causes.front().kind == CauseKind::node_lost) {
    verdict.consequences =
        "the rendezvous server went with it, and the other nodes stopped their workers";
  }
  return verdict;
}

void Lifecycle::conclude_alone(Verdict verdict, bool server_may_return) {
  if (server_may_return && join_.terms.may_restart() && !stop_ && !drain_ && !abandoned_) {
    say(node_event::AwaitingServer{verdict.causes.front(), join_.terms.timeouts.join});
    own_verdict_ = std::move(verdict);
    verdict_due_ = never;
    if (server_.is_connected) actions_.emplace_back(Redial{});
    if (is_supervising()) ask_to_end(SIGTERM, true);
    return;
  }
  if (outlives_server()) say(node_event::JudgedAlone{});
  conclude(measured(std::move(verdict)));
}

Verdict Lifecycle::measured(Verdict verdict) const {
  verdict.elapsed = now_ - began_;
  verdict.nodes = attempt_.assignment.node_count;
  verdict.ranks = attempt_.assignment.world_size;
  if (resume_state_) {
    verdict.attempts = resume_state_->attempt + 1;
    verdict.earlier = resume_state_->earlier;
  }
  return verdict;
}

}  // namespace ddprun
