#include "agent/workers/worker.hpp"

#include <algorithm>
#include <tuple>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "agent/process/training_process.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace ddprun {
namespace {

struct Observation {
  ProcessState state = ProcessState::running;
  int dying_signal = 0;
};

Observation observe(int pid) {
  const std::optional<proc::Stat> stat = proc::stat_of(pid);
  const proc::Signals signals = proc::signals_of(pid);
  if (!stat) return {ProcessState::dying};
  if (signals.dumping_core) return {ProcessState::dying, stat->exit_signal};
  if (stat->exiting || signals.kill_pending) return {ProcessState::dying};
  const bool is_paused = stat->state == 'T' || stat->state == 't';
  return {is_paused ? ProcessState::paused : ProcessState::running};
}

}  // namespace

void Registrant::send(const protocol::WorkerMessage& message) const {
  if (stream) stream->write(protocol::encode(message));
}

void Registrant::ask_for_pulse() {
  if (tells_progress && unanswered_polls++ == 0) send(protocol::Poll{});
}

// A failed process is not asked: it has already sent its position at the time of the failure.
void Registrant::ask_for_position() {
  if (!tells_progress || facts.error) return;
  position.reset();
  if (!std::exchange(owes_position, true)) send(protocol::Look{});
}

const Registrant* Worker::trainer() const {
  const Registrant* best = nullptr;
  const auto standing = [](const Registrant& each) {
    const bool is_live = !each.process.has_ended();
    // A process that has just failed takes priority over a helper that is still running.
    // Of those that have ended, the last to end, since helpers start in any order.
    return std::tuple(!each.in_background && (is_live || each.facts.error), is_live,
                      is_live ? never : each.closed_at.value_or(never));
  };
  for (const Registrant& registrant : registrants) {
    if (best == nullptr || standing(registrant) >= standing(*best)) best = &registrant;
  }
  return best;
}

int Worker::training_pid() const {
  const Registrant* const registrant = trainer();
  if (registrant != nullptr && !registrant->process.has_ended()) return registrant->process.pid();
  return descend_through_shells(process.pid()).pid;
}

bool Worker::is_busy() const {
  if (!is_alive() || facts.mpi.failure) return false;
  if (process.pid() == 0) return true;
  const Registrant* const registrant = trainer();
  return (registrant == nullptr || !registrant->facts.error) &&
         (proc::is_busy(training_pid()) || proc::is_busy(process.pid()));
}

bool Worker::is_dying() const {
  if (!is_alive() || process.pid() == 0) return false;
  const Registrant* const registrant = trainer();
  return (registrant == nullptr || !registrant->facts.error) &&
         observe(training_pid()).state == ProcessState::dying;
}

void Worker::ask_about_exceptions() {
  for (Registrant& registrant : registrants) {
    if (!registrant.answers_questions || registrant.facts.error || registrant.owes_answer) continue;
    registrant.owes_answer = true;
    registrant.send(protocol::Question{});
  }
}

launcher_link::RankStatus Worker::status() const {
  constexpr std::size_t longest_output = 200;
  launcher_link::RankStatus status{
      .rank = facts.rank, .gpu = facts.gpu, .pid = facts.pid, .state = "not started"};
  if (facts.exit) {
    status.state = facts.exit->signal != 0 ? "killed by " + signal_name(facts.exit->signal)
                                           : fmt::format("exited {}", facts.exit->code);
  } else if (is_alive() && process.pid() != 0) {
    status.state = observe(training_pid()).state == ProcessState::paused ? "stopped" : "running";
  }
  const auto latest = std::ranges::max_element(
      channels, {}, [](auto& each) { return each->tail().last_written(); });
  if (latest != channels.end()) {
    const std::vector<std::string> lines = (*latest)->tail().lines();
    if (!lines.empty()) status.last_output = printable(lines.back(), longest_output);
  }
  return status;
}

WorkerFacts Worker::collect_facts() const {
  WorkerFacts current = facts;
  if (const Registrant* const registrant = trainer()) {
    current.trainer = registrant->facts;
    current.is_yet_to_answer =
        registrant->stream && registrant->owes_answer && !registrant->has_answered;
    if (registrant->process.has_ended() && registrant->process.pid() != process.pid()) {
      current.trainer->ended_at = registrant->closed_at.value_or(Clock::now());
    }
  }
  if (is_alive() && process.pid() != 0) {
    const Observation seen = observe(training_pid());
    current.state = seen.state;
    current.dying_signal = seen.dying_signal;
  }
  for (const auto& channel : channels) {
    channel->catch_up();
    // A shared channel counts as stderr, which is where errors are looked for.
    StreamTail& tail = channel == channels.back() ? current.err : current.out;
    tail = {channel->tail().lines(), channel->tail().last_written()};
  }
  return current;
}

}  // namespace ddprun
