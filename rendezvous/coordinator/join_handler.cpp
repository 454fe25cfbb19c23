#include "rendezvous/coordinator/join_handler.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::coordinator {
namespace {

// Without a job id, only the program tells a spare from another job that has come to this port.
std::optional<Cause> objection_to_latecomer(const Job& job, const protocol::Join& join) {
  const bool is_stranger = job.id == protocol::no_job_id && !job.access.knows_program(join);
  return is_stranger ? different_program(join) : job.pool.disagreement(join);
}

}  // namespace

bool could_take(const Job& job, const protocol::Join& join) {
  return job.may_restart() && !job.is_in<Ended>() && !objection_to_latecomer(job, join);
}

void JoinHandler::handle(const std::string& job_id, JoiningNode node) {
  const protocol::Join& join = node.join;
  Member* const known = job_.members.find(join.token);
  const bool has_other_id = job_id != job_.id;
  const bool is_latecomer = job_.has_started() && job_.may_restart();

  if (join.is_herald) {
    on_herald(job_id, node);
  } else if (known != nullptr && !join.seeking_rival) {
    rebind(*known);
  } else if (known != nullptr ||
             (join.run.empty() && (job_.is_over() || (join.is_searching && has_other_id)))) {
    // The agent has dialled its own server, or belongs to the next job on this port or to a job on
    // another port.
    job_.close(link_);
  } else if (const auto cause = job_.access.objection(node.identity, join, is_latecomer)) {
    refuse_outsider(*cause, node);
  } else if (join.seeking_rival) {
    on_rival(join, !has_other_id);
  } else if (!join.run.empty()) {
    on_returning(std::move(node));
  } else if (const auto mistake = outsiders_mistake(job_id, node)) {
    refuse_outsider(*mistake, node);
  } else if (has_other_id) {
    refuse_and_tell(different_job_id(job_.id, job_id, join));
  } else if (job_.has_started()) {
    on_latecomer(std::move(node));
  } else if (job_.id == protocol::no_job_id && job_.pool.runs_another_program(join)) {
    refuse_and_tell(different_program(join));
  } else {
    admit(std::move(node));
  }
}

// A node with neither proof of identity nor the job's command is probably another user's, on the
// same endpoint by accident. Returns why to refuse it without failing this job's rendezvous.
std::optional<Cause> JoinHandler::outsiders_mistake(const std::string& job_id,
                                                    const JoiningNode& node) const {
  const protocol::Join& join = node.join;
  if (!job_.is_in<Assembling>() || job_.members.empty() || node.identity.is_proven || join.fault ||
      job_.access.knows_program(join)) {
    return std::nullopt;
  }
  if (job_id != job_.id) return different_job_id(job_.id, job_id, join);
  if (job_.id == protocol::no_job_id && job_.pool.runs_another_program(join))
    return different_program(join);
  return job_.pool.objection(join);
}

// A node 0 that does not own the endpoint's address still hosts a server, in case NAT leads to it,
// and dials the endpoint to find out. Reaching another node's server means two nodes claim rank 0.
void JoinHandler::on_rival(const protocol::Join& join, bool is_another_node) {
  const std::optional<Cause> objection = job_.pool.objection(join);
  if (!is_another_node || !objection || job_.is_in<Ended>()) {
    job_.close(link_);
    return;
  }
  refuse(*objection);
  if (job_.is_in<Assembling>()) job_.go(end_for(*objection));
}

// A job that was started at this endpoint runs on, with its server elsewhere. If the nodes here
// have its command, they are meant to replace those that it has lost. If they have begun a job of
// their own meanwhile, that is the younger of the two, and gives way.
void JoinHandler::on_herald(const std::string& job_id, const JoiningNode& node) {
  const protocol::Join& join = node.join;
  job_.close(link_);
  if (job_.members.empty() || job_id != job_.id || job_.pool.disagreement(join) ||
      job_.access.objection(node.identity, join, job_.has_started()))
    return;
  const bool is_named_alike = node.identity.is_proven && job_.id != protocol::no_job_id;
  const bool has_same_command = job_.access.knows_program(join);
  if (job_.is_in<Assembling>() && (is_named_alike || has_same_command)) {
    job_.broadcast(protocol::Referral{node.addresses.agent, join.contact.vote_port});
    job_.pause_until = std::max(job_.pause_until, job_.now + timing::answer);
  } else if (has_same_command && !job_.stands_alone && !join.run.empty() && join.run != job_.run) {
    job_.abort(job_runs_elsewhere(join));
  }
}

void JoinHandler::on_latecomer(JoiningNode node) {
  const protocol::Join& join = node.join;
  if (!job_.may_restart()) {
    Cause cause = job_is_full(job_.node_count, join);
    if (const auto objection = job_.pool.objection(join))
      cause.evidence.push_back(objection->summary);
    refuse_and_tell(cause);
  } else if (job_.hears_nobody()) {
    // The running job may be dead, and this node part of the next one. The node will redial.
    job_.close(link_);
  } else if (const auto cause = join.fault ? join.fault : objection_to_latecomer(job_, join)) {
    refuse_and_tell(*cause);
  } else {
    admit_to_started_job(std::move(node));
  }
}

// A standalone server stores nothing. After it was away, it rebuilds a job from what the nodes say.
void JoinHandler::on_returning(JoiningNode node) {
  const protocol::Join& join = node.join;
  const std::optional<protocol::ResumeState> state = join.resume_state;
  if (job_.stands_alone && state && state->held && !job_.is_in<Ended>()) {
    const bool is_ahead =
        join.run == job_.run && std::pair(state->attempt, state->is_over) >
                                    std::pair(job_.attempt, job_.is_in<Recovering>());
    if (!job_.has_started() || is_ahead) catch_up(join, *state);
    if (join.run == job_.run) {
      job_.recovery.learn(*state);
      job_.access.note_program(join);
    }
    if (auto* const attempt = job_.in<Attempt>(); attempt != nullptr && join.run == job_.run &&
                                                  state->attempt == job_.attempt &&
                                                  attempt->awaits(*state->held)) {
      attempt->resume(job_.enrol(link_, std::move(node)), *state->held);
      return;
    }
  }
  // The server forgot this node's run, and other nodes have started the job anew. Treat the node as
  // left behind, so that it kills its workers and only one run continues.
  const bool is_left_behind = job_.stands_alone && join.run != job_.run && could_take(job_, join);
  if (is_left_behind) node.join.resume_state.emplace();
  if (is_left_behind || (join.run == job_.run && job_.may_restart())) {
    if (node.identity.is_member || join.hosts_server) job_.access.note_program(join);
    admit_to_started_job(std::move(node));
  } else {
    refuse(job_went_on_without(join));
    log_refusal(job_went_on_without(join).summary);
  }
}

// Adopts a returning node's view of the job. Runs again if a node reports a later state, because
// the first to return may be out of date.
void JoinHandler::catch_up(const protocol::Join& join, const protocol::ResumeState& state) {
  // Agents redial several times a second, but one dial may take three seconds.
  constexpr Duration time_to_return = 10s;
  if (job_.is_in<Attempt>()) job_.go(EndAttempt{{.is_late = true}});
  if (!job_.has_started()) {
    job_.wall_epoch = join.wall_clock - job_.now.time_since_epoch() / 1ms;
    job_.run = join.run;
    job_.recovery = Recovery(join.terms);
    job_.phase.emplace<Recovering>(job_);
  }
  for (auto& [token, member] : job_.members) member.last_rank.reset();
  const protocol::Assignment held = state.held.value_or(protocol::Assignment{});
  job_.started_at = job_.now - state.running_for;
  job_.attempt = state.attempt;
  job_.node_count = held.node_count;
  job_.world_size = held.world_size;
  job_.absent_until = job_.now + time_to_return;
  job_.pause_until = job_.now + timing::redial;
  job_.check_by(job_.now);
  if (!state.is_over)
    job_.phase.emplace<Attempt>(job_, join.terms, held.master_port, job_.now - state.attempt_for);
  for (const auto& [token, member] : job_.members) job_.send_status(member);
}

void JoinHandler::admit(JoiningNode node) {
  const Member& member = job_.enrol(link_, std::move(node));
  job_.electorate.greet(member);
  if (job_.expected_nodes == 0) job_.expected_nodes = member.join.terms.nodes.max;
  job_.check_by(std::min(job_.now + job_.announcement_delay(), member.join_deadline()));
  if (auto* const assembling = job_.in<Assembling>()) {
    job_.go(assembling->add(member));
  } else {
    job_.send_status(member);
  }
}

void JoinHandler::admit_to_started_job(JoiningNode node) {
  Member& member = job_.enrol(link_, std::move(node));
  const bool is_running = job_.is_in<Attempt>();
  member.is_latecomer = true;
  job_.log_arrivals();
  if (const std::optional<protocol::ResumeState>& state = member.join.resume_state) {
    const protocol::Restart order{.run = job_.run,
                                  .attempt = state->attempt,
                                  .restarts = state->restarts,
                                  .is_late = !state->is_over};
    job_.members.set_clearing(member, std::make_shared<const protocol::Restart>(order));
    // An elected server may not have heard of the old one's last attempts.
    if (!job_.stands_alone && job_.is_in<Recovering>())
      job_.attempt = std::max(job_.attempt, state->attempt);
    // The node was between attempts when the server went away, so it keeps its node rank.
    if (state->is_over && state->attempt == job_.attempt && state->held && !is_running)
      member.last_rank = state->held->node_rank;
  }
  if (auto* const takeover = job_.in<TakingOver>()) takeover->welcome(member);
  job_.electorate.greet(member);
  if (!job_.is_in<Ended>()) job_.reassess(member);
  if (member.join.console_rank) job_.send(member, protocol::ConsoleLead{});
  if (job_.console_lead.empty()) job_.choose_console_lead();
  if (is_running) job_.say_if_set_aside(member);
  job_.send_status(member);
  job_.check_by(job_.now + member.join.terms.timeouts.node);
  if (!is_running) job_.check_by(job_.now + timing::heartbeat(member.join.terms.timeouts.node));
}

// An agent came back on a new connection, and may have missed anything that was sent before.
void JoinHandler::rebind(Member& member) {
  job_.unlink(member);
  job_.members.attach(member, link_, job_.now);
  job_.electorate.greet(member);
  if (!job_.console_lead.empty())
    job_.send(member, protocol::ConsoleLead{member.join.token == job_.console_lead});
  job_.send_status(member);
}

void JoinHandler::refuse(const Cause& cause) {
  job_.actions.emplace_back(Send{{link_}, Verdict{.causes = {cause}}});
  job_.close(link_);
}

// It is only logged, because someone else's node must not be able to fail the rendezvous.
void JoinHandler::refuse_outsider(const Cause& cause, const JoiningNode& node) {
  refuse(cause);
  log_refusal(fmt::format("{} (it came from {})", cause.summary, node.addresses.agent));
}

void JoinHandler::refuse_and_tell(const Cause& cause) {
  refuse(cause);
  const bool is_news = std::exchange(job_.last_refusal, cause) != cause && !job_.is_in<Ended>();
  if (is_news) job_.announce(job_event::NodeRefused{cause});
  if (!is_news || job_.stands_alone) log_refusal(cause.summary);
  if (auto* const assembling = job_.in<Assembling>()) assembling->on_refusal();
}

void JoinHandler::log_refusal(const std::string& reason) {
  if (std::optional<std::string> line = job_.join_log.refusal_line(reason))
    job_.log(std::move(*line));
}

}  // namespace ddprun::coordinator
