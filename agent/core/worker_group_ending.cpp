// Passing signals on to the workers, and ending them.

#include <csignal>
#include <vector>

#include <fmt/core.h>

#include "agent/core/worker_group.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/reaping.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {

void WorkerGroup::forward(int signal) {
  if (const std::vector<int> skipped = forward_signal(workers_, signal); !skipped.empty()) {
    console_.say(fmt::format("{} was not sent to {}: no handler for it there", signal_name(signal),
                             rank_list(skipped)));
  }
}

void WorkerGroup::unless_broadcast(int signal, net::Callback callback) {
  broadcasts_.ask(signal, [callback = std::move(callback)](bool was_broadcast) {
    if (!was_broadcast) callback();
  });
}

void WorkerGroup::follow_window_size() {
  for (const Worker& worker : workers_) {
    for (const auto& channel : worker.channels) channel->follow_window_size();
    if (!worker.is_alive() || worker.process.has_ended()) continue;
    // A script gets it too, since what it runs just now may be only a passing command.
    const int program = worker.training_pid();
    if (program != worker.process.pid()) ProcessHandle::open(program).send(SIGWINCH);
    worker.process.send(SIGWINCH);
  }
}

void WorkerGroup::ask_to_end(lifecycle::AskToEnd request) {
  const int signal = request.signal;
  is_resizing_ = request.is_for_resize;
  if (!request.after_failure && !is_resizing_) stop_signal_ = signal;
  is_ending_ = true;
  inspector_.cancel();
  breakpoints_.release_all();
  preloader_.reset();
  time_limit_.reset();
  const auto end_workers = [this, request](bool was_broadcast) {
    snapshots_.end_attempt(request, lifetime_.guard([this, request, was_broadcast] {
      if (is_sweeping_) return;
      if (was_broadcast) {
        wait_for_all_descendants();
      } else {
        stop_politely(request.signal, request.after_failure);
      }
    }));
  };
  if (request.after_failure) {
    end_workers(false);
  } else {
    broadcasts_.ask(signal, end_workers);
  }
}

// Every process was signalled. Wrappers die at once, so their programs can no longer be found
// through them; wait for all descendants instead.
void WorkerGroup::wait_for_all_descendants() {
  if (is_sweeping_) return;
  if (proc::children_of(keeper_.pid()).empty()) {
    emit_(lifecycle::WorkersGone{});
  } else {
    descendants_poll_.after(20ms, [this] { wait_for_all_descendants(); });
  }
}

void WorkerGroup::stop_politely(int signal, bool after_failure) {
  if (keeper_is_lost_) {
    emit_(lifecycle::WorkersGone{});
    return;
  }
  graceful_stop_.emplace(loop_, workers_, signal, after_failure,
                         [this] { emit_(lifecycle::WorkersGone{}); });
  graceful_stop_->check();
}

void WorkerGroup::sweep(Duration linger, bool is_last) {
  preloader_.reset();
  is_ending_ = true;
  is_sweeping_ = true;
  for (const Worker& worker : workers_) {
    const Registrant* const trainer = worker.trainer();
    if (worker.is_alive() ||
        (trainer != nullptr && !trainer->in_background && !trainer->process.has_ended()))
      killed_.insert(worker.facts.rank);
    // A wrapper reaps its program before the keeper can.
    if (trainer == nullptr || trainer->process.pid() == worker.process.pid()) continue;
    for (const std::string& path : shared_memory_of(trainer->process.pid()))
      keeper_.remove_in_sweep(path);
  }
  if (graceful_stop_) graceful_stop_->cancel();
  keeper_.sweep(linger, is_last);
}

void WorkerGroup::finish_output() {
  for (const Worker& worker : workers_) {
    for (const auto& channel : worker.channels) channel->finish();
  }
  const auto close = [this](const FilePair& files) {
    for (const auto& file : files) {
      if (file && !logs_.error) console_.close_log(file);
    }
  };
  for (const LogFiles::OfWorker& worker : logs_.workers) close(worker.streams);
  close(logs_.filtered);
}

}  // namespace ddprun
