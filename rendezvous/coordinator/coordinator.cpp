#include "rendezvous/coordinator/coordinator.hpp"

#include <algorithm>
#include <csignal>
#include <variant>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/trace.hpp"
#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/coordinator/join_handler.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

using coordinator::Assembling;
using coordinator::Attempt;
using coordinator::Ended;
using coordinator::Recovering;
using coordinator::TakingOver;

Coordinator::Coordinator(std::string job_id, const Inheritance& inheritance,
                         const protocol::Join& own, TimePoint now)
    : Coordinator(std::move(job_id)) {
  job_->now = now;
  job_->phase.emplace<TakingOver>(*job_, inheritance, own);
  job_->electorate.inherit(inheritance);
}

std::vector<coordinator::Action> Coordinator::step(coordinator::Event event, TimePoint now) {
  if (last_word_) {
    const auto* const received = std::get_if<coordinator::Received>(&event);
    if (received == nullptr) return {};
    return {coordinator::Send{{received->link}, *last_word_}, coordinator::Close{received->link}};
  }
  job_->now = now;
  const std::size_t phase_before = job_->phase.index();
  if (is_tracing()) trace_event(event);
  if (const Duration absence = overslept(next_wake(), now); absence > 0s) forgive(absence);
  std::visit([this](auto& happened) { on(happened); }, event);
  if (now >= job_->next_check && !last_word_) check_deadlines();
  if (!last_word_) advance();
  if (is_tracing() && job_->phase.index() != phase_before)
    job_->log(trace_line("server", "now " + type_name(job_->phase)));
  return std::exchange(job_->actions, {});
}

// Each of these may lead to the next.
void Coordinator::advance() {
  coordinator::Electorate& electorate = job_->electorate;
  if (auto* const takeover = job_->in<TakingOver>()) {
    electorate.advance();
    if (electorate.is_established()) job_->go(takeover->advance());
  }
  if (job_->absent_until != never && !job_->is_in<TakingOver>() && electorate.has_all_returned())
    job_->absent_until = never;
  if (auto* const attempt = job_->in<Attempt>()) job_->go(attempt->advance());
  // An attempt that has failed is judged first, so that its nodes hear why.
  if (std::optional<Cause> cause = electorate.why_outvoted();
      cause && !has_ended() && !job_->has_failed()) {
    resign(protocol::Resigned{std::move(*cause)});
    return;
  }
  if (auto* const recovering = job_->in<Recovering>()) job_->go(recovering->advance());
  if (const auto* const ended = job_->in<Ended>()) {
    is_done_ = ended->is_done();
    return;
  }
  electorate.advance();
  if (has_drained_nodes_ && !job_->is_in<TakingOver>() && !job_->members.is_any_clearing())
    release_drained();
}

// A drained node stays until every node's workers are gone, because they may need its store. The
// server's own node goes last, once the voters know that the others have gone.
void Coordinator::release_drained() {
  const Member* own = nullptr;
  bool awaits_others = false;
  for (auto& [token, member] : job_->members) {
    if (!member.drain || member.gone) continue;
    if (member.join.hosts_server) {
      own = &member;
      continue;
    }
    awaits_others = true;
    if (!member.is_running && !std::exchange(member.is_released, true))
      job_->send(member, protocol::Drain{*member.drain});
  }
  has_drained_nodes_ = awaits_others || own != nullptr;
  if (own == nullptr || awaits_others || !job_->is_in<Recovering>()) return;
  const int signal = own->drain.value_or(0);
  if (!job_->electorate.has_successor()) {
    job_->go(coordinator::end_for(stop_cause({signal, own->last_rank, own->join.host})));
  } else if (job_->electorate.is_settled()) {
    job_->send(*own, protocol::Drain{signal});
  }
}

void Coordinator::resign(protocol::Message last_word) {
  job_->broadcast(last_word);
  for (auto& [token, member] : job_->members) job_->unlink(member);
  last_word_ = std::move(last_word);
}

// The server's own word that it has gone lets the others go on even if they are only half.
void Coordinator::on(coordinator::Leaving /*leaving*/) {
  if (!has_ended() && job_->electorate.is_active())
    resign(protocol::Departed{job_->electorate.own_id()});
}

TimePoint Coordinator::next_wake() const {
  if (is_done_ || last_word_) return never;
  const auto* const attempt = job_->in<Attempt>();
  return std::min(job_->next_check, attempt != nullptr ? attempt->next_wake() : never);
}

bool Coordinator::could_take(const protocol::Join& join) const {
  return coordinator::could_take(*job_, join);
}

bool Coordinator::is_deserted() const {
  return !has_ended() && !job_->is_in<Attempt>() && job_->members.empty();
}

const Verdict* Coordinator::verdict() const {
  const auto* const ended = job_->in<Ended>();
  return ended != nullptr ? &ended->verdict() : nullptr;
}

void Coordinator::on(coordinator::Received& received) {
  Member* const member = job_->members.find(received.link);
  auto* const join = std::get_if<protocol::Join>(&received.envelope.message);
  if (join == nullptr && member != nullptr) {
    on_message(*member, received.envelope);
  } else if (join != nullptr && member == nullptr && !is_malformed(*join)) {
    coordinator::JoinHandler(*job_, received.link)
        .handle(received.envelope.job_id,
                {std::move(*join), std::move(received.addresses), std::move(received.identity)});
  } else {
    // The nodes of an earlier job are electing a server, which will call here once they have.
    if (std::holds_alternative<protocol::Canvass>(received.envelope.message) && !has_started() &&
        !std::exchange(has_heard_of_job_, true))
      job_->pause_until = std::max(job_->pause_until, job_->now + 2 * timing::call);
    on(coordinator::Closed{received.link});
    job_->close(received.link);
  }
}

void Coordinator::on(const coordinator::ForeignJoin& foreign) {
  coordinator::JoinHandler(*job_, foreign.link)
      .refuse_and_tell(different_version(protocol::version, foreign.version, foreign.address));
}

void Coordinator::on(coordinator::Closed closed) {
  Member* const member = job_->members.find(closed.link);
  if (member == nullptr) return;
  job_->members.detach(*member);
  member->last_heard = job_->now;
  if (auto* const assembling = job_->in<Assembling>()) {
    assembling->withdraw(*member);
  } else {
    job_->check_by(job_->now + timing::reconnect_after_failure);
  }
}

// Handles messages that apply to the whole job. The others go to the attempt that they are from, if
// it still runs.
void Coordinator::on_message(Member& member, protocol::Envelope& envelope) {
  member.last_heard = job_->now;
  if (std::exchange(member.warned_of_silence, false) && !has_ended())
    job_->announce(job_event::NodeAnswersAgain{member.assignment.node_rank, member.join.host});
  std::visit(
      Overloaded{
          [&](protocol::Heartbeat beat) { job_->send(member, beat); },
          [&](protocol::Bye) { on_goodbye(member); },
          [&](protocol::Drain drain) { on_drain(member, drain.signal); },
          [&](protocol::Recorded note) { job_->electorate.on_recorded(member, note.epoch); },
          [&](const protocol::Departed& word) { job_->electorate.on_departed(member, word.id); },
          [&](protocol::Relay relay) { on_relay(member, relay.signal); },
          [&](protocol::Stop stop) { on_stop(member, stop.signal); },
          [&](const MissingOutput& missing) {
            add_missing(job_->missing, {member.join.host, printable(missing.place),
                                        printable(missing.why), missing.copy});
          },
          [&](protocol::ShutdownFailures& report) {
            if (auto* const ended = job_->in<Ended>()) {
              ended->on_shutdown_report(member, std::move(report.causes));
            } else {
              job_->send(member, protocol::ShutdownFailures{});
            }
          },
          [&](inspection::Ask& ask) { on_ask(member, ask); },
          [&](inspection::Tell& tell) {
            if (const Member* const asker = job_->members.find(tell.viewer.link))
              job_->send(*asker, std::move(tell));
          },
          [&](protocol::Abort& abort) { job_->abort(std::move(abort.cause)); },
          [&](const protocol::Cleared& cleared) { on_cleared(member, cleared, envelope.attempt); },
          [&](const auto&) {
            auto* const attempt = job_->in<Attempt>();
            if (attempt != nullptr && member.is_running && envelope.attempt == job_->attempt)
              attempt->on_message(member, envelope.message);
          },
      },
      envelope.message);
}

// Stops the job, unless the sender is a spare that does not host the server.
void Coordinator::on_stop(const Member& member, int signal) {
  if (!has_started() || has_ended() || (!member.last_rank && !member.join.hosts_server)) return;
  const StopRequest request{signal, member.last_rank, member.join.host, job_->now};
  if (auto* const attempt = job_->in<Attempt>()) {
    attempt->on_stop(request);
  } else {
    job_->go(coordinator::end_for(stop_cause(request)));
  }
}

// With nobody left to go on, or to take over the server, a drain is a stop.
void Coordinator::on_drain(Member& member, int signal) {
  if (!has_started() || has_ended()) return;
  member.drain = signal;
  member.is_released = false;
  has_drained_nodes_ = true;
  job_->reassess(member);
  const bool is_anyone_left = std::ranges::any_of(
      job_->members, [](const auto& entry) { return !entry.second.drain && !entry.second.gone; });
  const bool hosts_server = member.join.hosts_server;
  if (!is_anyone_left || (hosts_server && !job_->electorate.has_successor())) {
    on_stop(member, signal);
    return;
  }
  job_->is_server_leaving = job_->is_server_leaving || hosts_server;
  auto* const attempt = job_->in<Attempt>();
  if (attempt != nullptr && (member.is_running || hosts_server)) attempt->on_drain(member);
}

void Coordinator::on_goodbye(Member& member) {
  if (member.join.hosts_server && !has_ended() && job_->electorate.is_active()) {
    on(coordinator::Leaving{});
    return;
  }
  job_->electorate.on_goodbye(member);
  lose(member, member.drain ? "was asked to leave" : "gave up waiting for the rendezvous server");
}

void Coordinator::on_relay(const Member& member, int signal) {
  if (!has_started() || (signal != SIGUSR1 && signal != SIGUSR2 && signal != SIGKILL)) return;
  if (relay_.is_new(signal, member.arrival, job_->now)) job_->broadcast(protocol::Relay{signal});
}

// A debugger runs any code, so only a node that has proved its user may reach one.
void Coordinator::on_ask(const Member& member, inspection::Ask& ask) {
  ask.viewer.link = member.link.value_or(0);
  const bool types = std::holds_alternative<inspection::Keys>(ask.request);
  const bool debugs = types || std::holds_alternative<inspection::Attach>(ask.request);
  auto* const attempt = job_->in<Attempt>();
  const bool is_allowed = attempt != nullptr && (!debugs || member.identity.is_proven);
  const int nodes = is_allowed ? attempt->pass_on(ask) : 0;
  if (!types) job_->send(member, inspection::Tell{ask.viewer, inspection::Expect{nodes}});
}

void Coordinator::on_cleared(Member& member, const protocol::Cleared& cleared, int of_attempt) {
  if (auto* const attempt = job_->in<Attempt>();
      attempt != nullptr && member.is_running && of_attempt == job_->attempt)
    attempt->on_loss(member, "was cut off from the server, and stopped its workers", job_->now);
  if (!member.clearing || of_attempt < member.clearing->attempt || has_ended()) return;
  job_->members.set_clearing(member, nullptr);
  member.join.contact.store_port = cleared.store_port;
  member.join.contact.probe_port = cleared.probe_port;
  if (!cleared.unfit.empty()) {
    member.join.unfit = printable(cleared.unfit);
    job_->reassess(member);
  }
  job_->send_status(member);
}

void Coordinator::check_deadlines() {
  // A check visits every member, so checks run at most this often.
  constexpr Duration spacing = 20ms;
  coordinator::Job& job = *job_;
  job.next_check = never;
  job.log_arrivals();
  for (auto entry = job.members.begin(); entry != job.members.end();)
    check_silence((entry++)->second);
  if (auto* const assembling = job.in<Assembling>()) job.go(assembling->check_deadlines());
  auto* const attempt = job.in<Attempt>();
  if (attempt != nullptr) attempt->check_deadlines();
  if (job.now >= job.absent_until) {
    job.absent_until = never;
    if (attempt != nullptr && job.stands_alone) attempt->stop_waiting_for_absent();
  }
  job.check_by(job.absent_until);
  if (auto* const ended = job.in<Ended>()) ended->check_deadlines();
  if (job.next_check != never) job.next_check = std::max(job.next_check, job.now + spacing);
}

void Coordinator::check_silence(Member& member) {
  if (member.gone) return;
  const Duration node_timeout = member.join.terms.timeouts.node;
  const bool is_recovering = job_->is_in<Recovering>() || job_->is_in<TakingOver>();
  // Once an attempt is over, wrongly declaring a node lost cannot end a healthy job, so the limit
  // is shorter.
  Duration limit =
      has_ended() || is_recovering ? 3 * timing::heartbeat(node_timeout) : node_timeout;
  if (!member.link)
    limit =
        is_recovering || job_->has_failed() ? timing::reconnect_after_failure : timing::reconnect;

  const Duration silence = job_->now - member.last_heard;
  if (silence >= limit && job_->hears_nobody()) {
    // The nodes run on without this server, and tell it of their job when they reach it again.
    for (auto& [token, each] : job_->members) {
      job_->unlink(each);
      job_->members.mark_gone(each);
    }
    is_done_ = true;
    return;
  }
  if (silence >= limit) {
    lose(member, member.link ? fmt::format("was silent for {}", duration_text(limit))
                             : "closed its connection and did not come back");
    return;
  }
  job_->check_by(member.last_heard + limit);

  const Duration warning = timing::silence_warning(node_timeout);
  if (!member.is_running || !member.link) return;
  // A node that was warned about may answer and go silent again, so keep checking.
  job_->check_by((silence < warning ? member.last_heard : job_->now) + warning);
  if (silence >= warning && !std::exchange(member.warned_of_silence, true)) {
    job_->announce(job_event::NodeSilent{member.assignment.node_rank, member.join.host, silence,
                                         node_timeout});
  }
}

void Coordinator::lose(Member& member, const std::string& how) {
  if (auto* const assembling = job_->in<Assembling>()) {
    assembling->withdraw(member);
  } else if (auto* const ended = job_->in<Ended>()) {
    job_->members.mark_gone(member);
    ended->stop_waiting_for(member);
    job_->unlink(member);
  } else if (member.is_running) {
    // A silent node's connection stays open, so the node gets the verdict if it wakes up.
    job_->members.mark_gone(member);
    if (!member.has_finished())
      std::get<Attempt>(job_->phase).on_loss(member, how, member.last_heard);
  } else {
    const job_event::NodeLost loss{member.join.host, how};
    const bool is_missed = member.last_rank && !member.drain;
    job_->withdraw(member);
    if (is_missed) job_->announce(loss);
  }
}

// Time in which the server did not run is nobody's silence.
void Coordinator::forgive(Duration absence) {
  for (auto& [token, member] : job_->members)
    member.last_heard = std::min(job_->now, member.last_heard + absence);
  if (auto* const attempt = job_->in<Attempt>()) attempt->allow_more_time(absence);
}

void Coordinator::trace_event(const coordinator::Event& event) {
  if (const auto* const closed = std::get_if<coordinator::Closed>(&event))
    job_->log(trace_line("server", fmt::format("link {} closed", closed->link)));
  const auto* const received = std::get_if<coordinator::Received>(&event);
  if (received == nullptr || is_routine(received->envelope.message)) return;
  const Member* const sender = job_->members.find(received->link);
  job_->log(trace_line(
      "server", fmt::format("{} on link {} from {}", type_name(received->envelope.message),
                            received->link, sender != nullptr ? sender->join.host : "a new node")));
}

}  // namespace ddprun
