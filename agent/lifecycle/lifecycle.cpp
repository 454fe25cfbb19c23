#include "agent/lifecycle/lifecycle.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/ensure.hpp"
#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

using namespace lifecycle;

// Ranks finish close together, and are reported together.
constexpr Duration finishing_batch = 100ms;
// `timeout` and others signal a process and then its group, which is not a second Ctrl-C.
constexpr Duration signal_echo = 200ms;

}  // namespace

Lifecycle::Lifecycle(protocol::Join join, std::string server_name, TimePoint now,
                     Duration alarm_delay)
    : join_(std::move(join)),
      alarm_delay_(alarm_delay),
      now_(now),
      phase_(phase::Joining{now}),
      server_{std::move(server_name), now},
      succession_(join_.id, join_.terms.timeouts.vote_lease()),
      began_(now) {
  set_status("waiting for " + server_.name);
}

std::vector<Action> Lifecycle::step(Event event, TimePoint now) {
  if (is_in<phase::Finished>()) {
    // An embedded server stays for nodes that have yet to hear the verdict.
    const auto* const canvassed = std::get_if<Canvassed>(&event);
    if (canvassed == nullptr) return {};
    return {succession_.on_canvass(canvassed->canvass, now)};
  }
  if (const Duration absence = overslept(next_wake(), now); absence > 0s) {
    server_.last_heard = std::min(now, server_.last_heard + absence);
    for (TimePoint* deadline : {&verdict_due_, &server_.must_answer_by, teardown_deadline()}) {
      if (deadline != nullptr && *deadline != never) *deadline += absence;
    }
    if (absence >= timing::redial) succession_.on_absence(now);
  }
  now_ = now;
  std::visit([this](auto& happened) { on(happened); }, event);
  if (!is_in<phase::Finished>()) check_deadlines();
  advance_succession();
  return std::exchange(actions_, {});
}

TimePoint Lifecycle::next_wake() const {
  if (is_in<phase::Finished>()) return never;
  const auto wake_of = Overloaded{
      [](const phase::Joining& joining) { return joining.next_status; },
      [](const phase::Supervising& run) {
        return std::min(run.report_finished, run.delayed_alarm);
      },
      [](const phase::Ending& ending) { return std::min(ending.deadline, ending.explain_at); },
      [](const phase::Sweeping& sweeping) { return sweeping.deadline; },
      [](const phase::Reporting& reporting) { return reporting.deadline; },
      [](const auto&) { return never; },
  };
  return std::min({std::visit(wake_of, phase_), server_.next_heartbeat, verdict_due_,
                   join_deadline(), server_lost_at(), silence_warning_at(), finish_alone_at(),
                   server_.must_answer_by, succession_.next_wake()});
}

void Lifecycle::check_deadlines() {
  if (is_due(server_.next_heartbeat)) {
    send(protocol::Heartbeat{});
    server_.next_heartbeat = now_ + timing::heartbeat(join_.terms.timeouts.node);
  }
  if (auto* const run = in<phase::Supervising>()) {
    if (is_due(run->delayed_alarm)) raise_alarm(true);
    if (is_due(run->report_finished))
      send(protocol::Finished{attempt_.finished_ranks, attempt_.logged});
  } else if (auto* const joining = in<phase::Joining>()) {
    if (is_due(joining->next_status)) say_status(*joining);
  }
  check_server();
  check_teardown();
}

void Lifecycle::on(Received& received) {
  server_.last_heard = now_;
  server_.has_answered = true;
  server_.must_answer_by = never;
  server_.how_lost = closed_for_good;
  server_.why_resigned.reset();
  succession_.on_heard(now_);
  own_verdict_.reset();
  if (std::exchange(server_.warned_of_silence, false))
    say(node_event::ServerAnswersAgain{}, Say::Topic::server);

  std::visit(Overloaded{
                 [&](protocol::Waiting& waiting) { on(waiting); },
                 [&](protocol::Notice& notice) { on(notice); },
                 [&](inspection::Ask& ask) { actions_.emplace_back(std::move(ask)); },
                 [&](inspection::Tell& tell) { actions_.emplace_back(std::move(tell)); },
                 [&](protocol::Assignment& assignment) { on(assignment); },
                 [&](protocol::Restart& restart) { on(restart); },
                 [&](protocol::Roster& roster) { on(roster); },
                 [&](protocol::Resigned& resigned) { on(resigned); },
                 [&](protocol::Referral& referral) { on(referral); },
                 [&](protocol::Drain release) { on(release); },
                 [&](protocol::Inquiry& inquiry) { succession_.on_inquiry(inquiry.voter); },
                 [&](protocol::Departed& word) { succession_.on_departed(word.id); },
                 [&](protocol::ShutdownFailures& failures) { on(failures); },
                 [&](protocol::ConsoleLead lead) { actions_.emplace_back(lead); },
                 [&](protocol::Survey& survey) {
                   if (is_supervising()) actions_.emplace_back(std::move(survey));
                 },
                 [&](protocol::StackReport& picture) { actions_.emplace_back(std::move(picture)); },
                 [&](protocol::Start start) { on(start); },
                 [&](protocol::Posting& posting) {
                   attempt_.open_lookups.erase({posting.rank, posting.key});
                   actions_.emplace_back(Deliver{std::move(posting)});
                 },
                 [&](protocol::Gather request) {
                   if (!is_supervising()) return;
                   gather(request.settle);
                   if (!stop_) verdict_due_ = now_ + request.verdict_within + timing::answer;
                 },
                 [&](Verdict& verdict) {
                   if (verdict_) return;
                   verdict_is_shared_ = true;
                   conclude(std::move(verdict));
                 },
                 [&](protocol::Relay relay) {
                   if (relay.signal == SIGKILL) {
                     kill_requested_ = true;
                   } else if (is_running()) {
                     actions_.emplace_back(ForwardSignal{relay.signal});
                   }
                 },
                 [](const auto&) {},
             },
             received.message);
}

// The server holds its verdict back during a post-mortem.
void Lifecycle::on(protocol::Notice& notice) {
  const auto* const debugging = std::get_if<job_event::Debugging>(&notice.event);
  if (debugging != nullptr && debugging->is_post_mortem && verdict_due_ != never && !stop_)
    verdict_due_ = now_ + timing::debugging_lease + timing::answer;
  actions_.emplace_back(std::move(notice));
}

void Lifecycle::on(protocol::Assignment& assignment) {
  const bool is_repeat = resume_state_ && resume_state_->attempt >= assignment.attempt;
  if (!is_joining() || is_repeat) return;
  phase_ = phase::Supervising{};
  if (!resume_state_) began_ = now_;
  join_.run = assignment.run;
  server_.node = assignment.server_node;
  resume_state_ = {
      .attempt = assignment.attempt,
      .restarts = assignment.restarts,
      .held = assignment,
      .earlier = resume_state_ ? std::move(resume_state_->earlier) : std::vector<PastAttempt>()};
  attempt_ = {.assignment = assignment, .began = now_};
  actions_.emplace_back(Prepare{std::move(assignment)});
}

// An order to start that comes late may have been held up by a partition, and be for an attempt
// that has ended meanwhile, so the server is asked again.
void Lifecycle::on(protocol::Start /*start*/) {
  auto* const run = in<phase::Supervising>();
  if (run == nullptr || !run->awaits_start || attempt_.has_failed || stop_) return;
  if (now_ - run->ready_at >= timing::answer) {
    on(Prepared{});
  } else {
    run->awaits_start = false;
    actions_.emplace_back(StartWorkers{});
  }
}

void Lifecycle::on(Faulted& faulted) {
  if (is_joining()) {
    conclude({.causes = {join_.fault.value_or(std::move(faulted.cause))}});
  } else if (is_supervising() && !attempt_.fault) {
    attempt_.fault = std::move(faulted.cause);
    send(protocol::Fault{*attempt_.fault});
    verdict_due_ = std::min(verdict_due_, now_ + timing::answer);
  }
}

void Lifecycle::on(Abandoned& abandoned) {
  if (verdict_ || (abandoned_ && abandoned_->ends_job)) return;
  abandoned.ends_job =
      abandoned.ends_job || (join_.hosts_server && !succession_.has_other_voters());
  abandoned_ = abandoned;
  if (abandoned.ends_job && has_started()) {
    send(protocol::Abort{abandoned.cause});
    verdict_due_ = std::min(verdict_due_, now_ + timing::answer);
  } else if (is_supervising() || !has_started()) {
    Faulted faulted{std::move(abandoned.cause)};
    on(faulted);
  } else {
    conclude({.causes = {std::move(abandoned.cause)}, .nodes = attempt_.assignment.node_count});
  }
}

void Lifecycle::on(Prepared /*prepared*/) {
  auto* const run = in<phase::Supervising>();
  if (run == nullptr) return;
  run->awaits_start = true;
  run->ready_at = now_;
  send(protocol::Ready{});
}

// Only a second SIGINT means "now": schedulers send SIGTERM twice and still expect the grace.
void Lifecycle::on(StopSignal stop) {
  if (stop.is_for_this_node && can_drain(stop.is_replaced)) {
    drain(stop.signal);
    return;
  }
  if (stop.signal == SIGINT && now_ - first_interrupt_.value_or(now_) >= signal_echo) {
    kill_requested_ = true;
    send(protocol::Relay{SIGKILL});
  }
  if (stop.signal == SIGINT && !first_interrupt_) first_interrupt_ = now_;
  if (stop_ || verdict_) return;

  StopRequest request{.signal = stop.signal, .host = join_.host, .at = now_};
  if (resume_state_) request.node_rank = attempt_.assignment.node_rank;
  stop_ = request;
  // Stopping a spare does not stop the job, unless the spare hosts the server.
  if (!is_spare() || join_.hosts_server) send(protocol::Stop{stop.signal});
  if (resume_state_ || (has_started() && join_.hosts_server)) {
    verdict_due_ = std::min(verdict_due_, now_ + timing::answer);
  } else {
    if (has_started()) say(node_event::SpareStopped{});
    conclude({.causes = {stop_cause(request)}});
  }
}

void Lifecycle::on(UserSignal user) {
  if (server_.is_connected && (is_running() || is_spare())) {
    send(protocol::Relay{user.signal});
  } else if (is_running()) {
    actions_.emplace_back(ForwardSignal{user.signal});
  }
}

void Lifecycle::on(WorkerFailed failed) {
  if (is_running() && failed.settle && alarm_delay_ > 0s) {
    TimePoint& alarm = std::get<phase::Supervising>(phase_).delayed_alarm;
    alarm = std::min(alarm, now_ + alarm_delay_);
  } else {
    raise_alarm(failed.settle);
  }
}

void Lifecycle::raise_alarm(bool settle) {
  if (!is_supervising()) return;
  if (is_running() || (attempt_.settling && !settle)) send(protocol::Alarm{settle});
  if (is_running()) verdict_due_ = std::min(verdict_due_, now_ + timing::answer);
  gather(settle);
}

void Lifecycle::gather(bool settle) {
  ensure(is_supervising(), "workers are examined only before they are signalled");
  attempt_.settling = settle && (is_running() || attempt_.settling);
  attempt_.has_failed = true;
  actions_.emplace_back(Examine{attempt_.settling});
}

void Lifecycle::on(WorkerFinished finished) {
  auto* const run = in<phase::Supervising>();
  if (run == nullptr) return;
  attempt_.finished_ranks.push_back(finished.rank);
  if (finished.logged) attempt_.logged.push_back(std::move(*finished.logged));
  const bool all = std::ssize(attempt_.finished_ranks) == attempt_.assignment.workers;
  if (all) run->all_finished_at = now_;
  run->report_finished = std::min(run->report_finished, all ? now_ : now_ + finishing_batch);
  on(WorkerChanged{});
}

void Lifecycle::on(WorkerChanged /*changed*/) {
  if (is_gathering()) gather(true);
}

void Lifecycle::on(Examined& examined) {
  if (!is_gathering()) return;
  attempt_.settling = false;
  attempt_.examined_at = now_;
  attempt_.evidence = std::move(examined.workers);
  send(protocol::Evidence{*attempt_.evidence});
}

void Lifecycle::on(protocol::Posting& posting) {
  send(posting);
  attempt_.postings.push_back(std::move(posting));
}

void Lifecycle::on(protocol::Lookup& lookup) {
  if (attempt_.open_lookups.insert(lookup).second) send(std::move(lookup));
}

void Lifecycle::on(protocol::Conclusion& conclusion) {
  if (!conclusion.text.empty()) actions_.emplace_back(Print{std::move(conclusion.text)});
  if (!conclusion.failure) return;
  Faulted faulted{std::move(*conclusion.failure)};
  on(faulted);
}

void Lifecycle::on(Observed& observed) {
  if (is_supervising()) send(std::move(observed.message));
}

void Lifecycle::send(protocol::Message message) {
  if (server_.is_connected)
    actions_.emplace_back(Send{std::move(message), resume_state_ ? resume_state_->attempt : 0});
}

bool Lifecycle::is_due(TimePoint& deadline) const {
  return now_ >= deadline && std::exchange(deadline, never) != never;
}

}  // namespace ddprun
