#include "agent/workers/graceful_stop.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include "agent/process/proc_fs.hpp"
#include "agent/process/training_process.hpp"

namespace ddprun {
namespace {

// Only a training process that outlives its wrapper has to be polled for.
constexpr Duration outliver_poll = 20ms;
// How long a wrapper has to exit by itself once its program is gone.
constexpr Duration wrapper_time = 200ms;

}  // namespace

GracefulStop::GracefulStop(net::EventLoop& loop, const std::deque<Worker>& workers, int signal,
                           bool after_failure, net::Callback on_all_gone)
    : workers_(workers),
      signal_(signal),
      after_failure_(after_failure),
      on_all_gone_(std::move(on_all_gone)),
      targets_(workers.size()),
      poll_(loop) {}

void GracefulStop::check() {
  if (!on_all_gone_) return;
  bool all_gone = true;
  for (std::size_t index = 0; index < workers_.size(); ++index) {
    tend(workers_[index], targets_[index]);
    const bool heirs_are_gone = tend_heirs(targets_[index]);
    all_gone = all_gone && heirs_are_gone && !workers_[index].is_alive() &&
               targets_[index].process.has_ended();
  }
  if (all_gone) {
    std::exchange(on_all_gone_, nullptr)();
  } else {
    poll_.after(outliver_poll, [this] { check(); });
  }
}

void GracefulStop::tend(const Worker& worker, Target& target) const {
  if (!target.process.has_ended()) {
    // After MPI_Abort a rank only waits for its launcher to kill it.
    const std::optional<MpiFailure>& failure = worker.facts.mpi.failure;
    if (failure && failure->kind == MpiFailure::Kind::aborted) target.process.send(SIGKILL);
    target.last_seen = Clock::now();
    return;
  }
  const Registrant* const trainer = worker.trainer();
  const bool is_trainer = trainer != nullptr && !trainer->process.has_ended() &&
                          (!target.is_chosen || !trainer->in_background);
  if (is_trainer && (!trainer->in_background || !worker.is_alive() ||
                     descend_through_shells(worker.process.pid()).pid == trainer->process.pid())) {
    target.was_guessed = false;
    ask(worker, target, trainer->process.pid());
    return;
  }
  if (!worker.is_alive() || worker.process.has_ended()) return;
  if (target.is_chosen && Clock::now() - target.last_seen < wrapper_time) return;

  // After a requested stop, what a wrapper runs next is its own clean-up, and is left alone. The
  // exception is a script that only sleeps, where a passing command was taken for its program.
  const Descent descent = descend_through_shells(worker.process.pid());
  if (target.is_chosen && !after_failure_ && !(target.was_guessed && descent.is_shell)) return;
  target.was_guessed = true;
  ask(worker, target, descent.pid);
  for (const int sleeper : descent.sleepers) ProcessHandle::open(sleeper).send(SIGTERM);
}

// True when none is left.
bool GracefulStop::tend_heirs(Target& target) const {
  if (target.heirs.empty()) return true;
  if (target.process.has_ended() && !std::exchange(target.heirs_were_asked, true)) {
    for (const ProcessHandle& heir : target.heirs) heir.send(signal_);
  }
  return std::ranges::all_of(target.heirs, &ProcessHandle::has_ended);
}

void GracefulStop::ask(const Worker& worker, Target& target, int pid) const {
  const bool is_first = !std::exchange(target.is_chosen, true);
  target.process = ProcessHandle::open(pid);
  target.last_seen = Clock::now();
  // A rank that is on its way out with an exception gets to finish its clean-up and its traceback.
  const bool is_leaving =
      worker.last_finding == Finding::raised || worker.last_finding == Finding::unwinding;
  if (after_failure_ && is_first && is_leaving && !target.was_guessed) return;

  // A process with no handler may be a non-shell wrapper around a program that has one.
  if (!after_failure_ && is_first && !proc::signals_of(pid).catches(signal_)) {
    for (const int child : proc::children_of(pid)) {
      if (proc::signals_of(child).may_catch(signal_) && !runs_in_background(child))
        target.heirs.push_back(ProcessHandle::open(child));
    }
  }
  const Registrant* const trainer = worker.trainer();
  if (after_failure_ && trainer != nullptr && trainer->swallows_sigterm &&
      trainer->process.pid() == pid) {
    target.process.send(SIGKILL);
  }
  target.process.send(proc::signals_of(pid).ignores(signal_) ? SIGTERM : signal_);
  target.process.send(SIGCONT);
  if (worker.is_alive()) worker.process.send(SIGCONT);
}

std::vector<int> forward_signal(const std::deque<Worker>& workers, int signal) {
  std::vector<int> without_handler;
  for (const Worker& worker : workers) {
    if (!worker.is_alive() || worker.process.has_ended()) continue;
    const ProcessHandle trainer = ProcessHandle::open(worker.training_pid());
    if (proc::signals_of(trainer.pid()).may_catch(signal)) {
      trainer.send(signal);
    } else {
      without_handler.push_back(worker.facts.rank);
    }
  }
  return without_handler;
}

}  // namespace ddprun
