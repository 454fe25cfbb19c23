// The end of an agent's attempt: tearing down, and then finishing or making ready for another.

#include <algorithm>
#include <csignal>
#include <utility>

#include "agent/lifecycle/lifecycle.hpp"
#include "rendezvous/analysis/attempt_history.hpp"
#include "rendezvous/base/ensure.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

using namespace lifecycle;

constexpr Duration quiet_teardown = 1s;
// Helpers such as `tee` finish their work once the worker is gone.
constexpr Duration linger_after_success = 1s;
constexpr Duration linger_after_failure = 25ms;

}  // namespace

void Lifecycle::conclude(Verdict verdict) {
  const Verdict& last = verdict_.emplace(std::move(verdict));
  verdict_due_ = never;
  if (is_joining() || is_in<phase::Renewing>()) {
    finish();
  } else if (is_supervising() && last.succeeded()) {
    sweep(linger_after_success);
  } else if (is_supervising()) {
    ask_to_end(last.stopped() ? last.exit_code() - exit_code::signal_base : SIGTERM,
               !last.stopped());
  }
}

void Lifecycle::on(protocol::Restart& restart) {
  if (verdict_) return;
  if (abandoned_ && !abandoned_->ends_job) {
    restart.verdict.causes = {abandoned_->cause};
    conclude(std::move(restart.verdict));
    return;
  }
  if (std::exchange(join_.run, restart.run) != restart.run) resume_state_.reset();
  protocol::ResumeState& state = resume_state_ ? *resume_state_ : resume_state_.emplace();
  const bool is_news = !state.is_over || state.attempt < restart.attempt;
  state.attempt = std::max(state.attempt, restart.attempt);
  state.restarts = std::max(state.restarts, restart.restarts);
  state.is_over = true;
  if (!stop_ && !abandoned_) verdict_due_ = drain_ ? drain_deadline() : never;
  if (!restart.is_late) remember(state.earlier, in_brief(restart.attempt, restart.verdict));

  const bool has_failed = !restart.verdict.succeeded();
  if (is_news && has_failed && !is_joining()) {
    attempt_.to_announce = restart;
  } else if (is_news) {
    announce(restart);
  }
  // The job has moved on without this node. Kill its workers at once, or they could overwrite a
  // newer checkpoint.
  if (restart.is_late && (is_supervising() || is_in<phase::Ending>())) sweep(0s);
  if (is_supervising()) ask_to_end(SIGTERM, has_failed);
  if (is_joining()) send_cleared();
}

void Lifecycle::announce(const protocol::Restart& restart) {
  if (restart.is_late) {
    say(node_event::LeftBehind{});
  } else {
    actions_.emplace_back(
        protocol::Notice{job_event::AttemptEnded{restart.attempt, restart.verdict, restart.plan}});
  }
}

void Lifecycle::ask_to_end(int signal, bool after_failure) {
  ensure(is_supervising(), "an attempt's workers are asked to end once");
  attempt_.asked_to_end_at = now_;
  const Duration grace =
      after_failure ? join_.terms.timeouts.teardown : join_.terms.timeouts.shutdown;
  const Duration quiet = verdict_ && verdict_->stopped() ? timing::quiet_wait : quiet_teardown;
  phase_ =
      phase::Ending{after_failure, now_ + grace, grace > quiet_teardown ? now_ + quiet : never};
  actions_.emplace_back(AskToEnd{signal, after_failure, !after_failure && !verdict_});
}

// Null in a phase that has none.
TimePoint* Lifecycle::teardown_deadline() {
  if (auto* const ending = in<phase::Ending>()) return &ending->deadline;
  if (auto* const sweeping = in<phase::Sweeping>()) return &sweeping->deadline;
  if (auto* const reporting = in<phase::Reporting>()) return &reporting->deadline;
  return nullptr;
}

void Lifecycle::check_teardown() {
  if (auto* const ending = in<phase::Ending>()) {
    check_grace(*ending);
  } else if (auto* const reporting = in<phase::Reporting>()) {
    // After a second Ctrl-C every node kills its workers, so their reports come quickly.
    if (kill_requested_) reporting->deadline = std::min(reporting->deadline, now_ + timing::answer);
    if (!server_.is_connected || now_ >= reporting->deadline) finish();
  } else if (auto* const sweeping = in<phase::Sweeping>();
             sweeping != nullptr && now_ >= sweeping->deadline) {
    say(node_event::KeeperSilent{});
    join_.unfit = "its keeper process does not answer";
    on(Swept{});
  }
}

void Lifecycle::check_grace(phase::Ending& ending) {
  const Duration grace =
      ending.after_failure ? join_.terms.timeouts.teardown : join_.terms.timeouts.shutdown;
  if (is_due(ending.explain_at)) {
    node_event::AwaitingWorkers wait{.grace = grace,
                                     .was_interrupted = first_interrupt_.has_value()};
    if (verdict_ && verdict_->stopped()) wait.stop = verdict_->causes.front();
    say(std::move(wait));
  }
  if (kill_requested_) {
    sweep(0s);
  } else if (now_ >= ending.deadline) {
    say(node_event::GraceOver{grace, ending.after_failure});
    sweep(0s);
  }
}

// Extends the shutdown timeout, so that it starts counting when Slurm's GraceTime ends.
void Lifecycle::on(Reprieved reprieve) {
  if (reprieve.left <= 0s) return;
  const Duration more = now_ + reprieve.left - attempt_.asked_to_end_at;
  join_.terms.timeouts.shutdown += more;
  if (auto* const reporting = in<phase::Reporting>()) reporting->deadline += more;
  if (auto* const ending = in<phase::Ending>()) {
    ending->deadline += more;
    say(node_event::GraceExtended{});
  }
}

void Lifecycle::on(WorkersGone /*gone*/) {
  if (const auto* const ending = in<phase::Ending>())
    sweep(ending->after_failure ? linger_after_failure : linger_after_success);
}

void Lifecycle::sweep(Duration linger) {
  phase_ = phase::Sweeping{now_ + linger + timing::unkillable + timing::answer};
  actions_.emplace_back(Sweep{linger, verdict_.has_value()});
}

void Lifecycle::on(const Swept& swept) {
  if (!is_in<phase::Sweeping>()) return;
  for (const std::string& survivor : swept.survivors) {
    say(node_event::Unkillable{survivor});
    join_.unfit = survivor + " cannot be killed";
  }
  if (verdict_ && verdict_->stopped()) {
    verdict_->causes.insert(verdict_->causes.end(), swept.failures.begin(), swept.failures.end());
    // The other nodes' workers have as long as ours had.
    const bool has_others = verdict_is_shared_ && verdict_->nodes > 1;
    send(protocol::ShutdownFailures{swept.failures});
    const TimePoint grace_ends =
        std::max(now_, attempt_.asked_to_end_at + join_.terms.timeouts.shutdown);
    phase_ = phase::Reporting{has_others ? grace_ends + timing::answer : now_};
  } else if (verdict_) {
    finish();
  } else {
    phase_ = phase::Renewing{};
    actions_.emplace_back(Renew{});
  }
}

void Lifecycle::on(protocol::ShutdownFailures& failures) {
  if (!is_in<phase::Reporting>() || !verdict_) return;
  verdict_->causes.resize(1);
  verdict_->causes.insert(verdict_->causes.end(), failures.causes.begin(), failures.causes.end());
  finish();
}

void Lifecycle::on(Renewed& renewed) {
  if (!is_in<phase::Renewing>()) return;
  phase_ = phase::Joining{now_};
  join_.contact.store_port = renewed.store_port;
  join_.contact.probe_port = renewed.probe_port;
  if (join_.unfit.empty()) join_.unfit = std::move(renewed.unfit);
  if (const auto restart = std::exchange(attempt_.to_announce, std::nullopt)) announce(*restart);
  send_cleared();
}

void Lifecycle::finish() {
  ensure(verdict_.has_value(), "an agent finishes with a verdict");
  send(protocol::Bye{});
  phase_ = phase::Finished{};
  actions_.emplace_back(Finish{verdict_.value_or(Verdict{}), verdict_is_shared_,
                               drain_ && !stop_ && !verdict_is_shared_});
}

}  // namespace ddprun
