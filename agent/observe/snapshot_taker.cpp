#include "agent/observe/snapshot_taker.hpp"

#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <functional>

#include "agent/observe/debuggers.hpp"
#include "agent/observe/error_sources.hpp"
#include "agent/observe/native_calls.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/analysis/hangs/stacks.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

constexpr Duration answer_poll = 5ms;
constexpr Duration time_to_dump = 100ms;
constexpr Duration time_to_read = 600ms;
constexpr Duration time_to_unwind = 1s;

template <class T>
void keep_last(std::vector<T>& values, std::size_t count) {
  values.erase(values.begin(),
               values.end() - static_cast<std::ptrdiff_t>(std::min(count, values.size())));
}

std::vector<std::string> dump_files(const std::deque<Worker>& workers) {
  std::vector<std::string> files;
  files.reserve(workers.size());
  for (const Worker& worker : workers) files.push_back(worker.files.crash_file + ".stack");
  return files;
}

std::vector<std::string> dumped_stack(const std::string& file) {
  std::vector<std::string> frames = crashed_thread_frames(split(proc::read_file(file), '\n'));
  for (std::string& frame : frames) frame = replaced(trim(frame), " in ", ", in ");
  return frames;
}

// JAX also computes and compiles in its calls, so there only a blocked rank counts as waiting.
void add_native_calls(std::vector<RankSnapshot>& snapshots, const std::vector<bool>& in_mpi) {
  std::vector<int> pids;
  for (std::size_t local = 0; local < snapshots.size(); ++local) {
    const RankSnapshot& snapshot = snapshots[local];
    const bool may_wait =
        in_mpi[local] ? snapshot.activity != Activity::stopped
                      : snapshot.activity == Activity::waiting && snapshot.position.groups.empty();
    pids.push_back(may_wait && snapshot.position.call.empty() ? snapshot.pid : 0);
  }
  if (std::ranges::all_of(pids, std::logical_not())) return;
  const auto calls = net::within(time_to_unwind, [pids, in_mpi] {
    std::vector<SeenCall> found(pids.size());
    for (std::size_t local = 0; local < pids.size(); ++local) {
      if (pids[local] != 0) found[local] = find_native_call(pids[local], in_mpi[local]);
    }
    return found;
  });
  for (std::size_t local = 0; calls && local < snapshots.size(); ++local) {
    const SeenCall& call = (*calls)[local];
    if (call.kind == NativeCall::none) continue;
    snapshots[local].position.call = call.name;
    snapshots[local].position.native_call = call.kind;
  }
}

void trim(Position& position, std::size_t most) {
  constexpr std::size_t longest_name = 100;
  constexpr std::size_t longest_frame = 240;
  std::ranges::stable_sort(position.groups, std::greater(), [](const GroupProgress& group) {
    return std::pair(group.unfinished != 0 || !group.transfers.empty(), group.size);
  });
  position.groups.resize(std::min(position.groups.size(), std::max<std::size_t>(most, 1)));
  position.call = printable(position.call, longest_name);
  position.blind_spot = printable(position.blind_spot, most == 0 ? 0 : longest_frame);
  for (std::string* text : {&position.error, &position.phase, &position.new_group})
    *text = printable(*text, most == 0 ? 0 : longest_frame);
  position.recent_groups.resize(std::min(position.recent_groups.size(), most / 4));
  for (std::string& members : position.recent_groups) members = printable(members, longest_frame);
  position.details.resize(std::min(position.details.size(), most));
  for (std::string& line : position.details) line = printable(line, longest_frame);
  position.stack = abridged(std::move(position.stack), most >= 64 ? 2 * most : most / 2);
  for (std::string& frame : position.stack) frame = printable(frame, longest_frame);
  for (GroupProgress& group : position.groups) {
    group.name = printable(group.name, longest_name);
    keep_last(group.recent, most / 4);
    group.transfers.resize(std::min(group.transfers.size(), most / 2));
    for (Transfer& transfer : group.transfers)
      transfer.size = printable(transfer.size, longest_name);
    for (Collective& collective : group.recent) {
      collective.name = printable(collective.name, longest_name);
      collective.size = printable(collective.size, longest_name);
    }
  }
}

bool fits_a_frame(const protocol::NodeSnapshot& snapshots) {
  try {
    protocol::encode(
        protocol::Envelope{std::string(protocol::max_job_id_bytes, '\1'), 0, snapshots});
    return true;
  } catch (const protocol::ProtocolError&) {
    return false;
  }
}

}  // namespace

// Activity is sampled before the workers are queried, because answering would make them look busy.
SnapshotTaker::SnapshotTaker(net::EventLoop& loop, std::deque<Worker>& workers,
                             std::vector<int> debug_ranks, Done done)
    : loop_(loop),
      workers_(workers),
      debug_ranks_(std::move(debug_ranks)),
      done_(std::move(done)),
      timer_(loop) {
  std::vector<int> pids;
  for (const Worker& worker : workers_) {
    pids.push_back(worker.is_alive() && worker.process.pid() != 0 ? worker.training_pid() : 0);
    snapshots_.push_back({.rank = worker.facts.rank, .pid = pids.back()});
  }
  // Earlier stack dumps are stale. A debugger round keeps them: it directly follows a snapshot, and
  // may find a dump that arrived too late for that snapshot.
  auto stale = debug_ranks_.empty() ? dump_files(workers_) : std::vector<std::string>();
  const auto watch = [pids, stale = std::move(stale)] {
    for (const std::string& dump : stale) std::ignore = truncate(dump.c_str(), 0);
    return watch_activity(pids);
  };
  net::run_in_background(loop, lifetime_, watch,
                         [this](const std::vector<Doing>& doings) { ask(doings); });
}

void SnapshotTaker::ask(const std::vector<Doing>& doings) {
  for (std::size_t local = 0; local < workers_.size(); ++local) {
    Worker& worker = workers_[local];
    RankSnapshot& snapshot = snapshots_[local];
    snapshot.activity = doings[local].activity;
    snapshot.doing = doings[local].text;
    snapshot.waits_for_process = doings[local].waits_for_process;
    for (const GpuFault& fault : worker.facts.gpu_faults) {
      if (!fault.is_fatal) continue;
      snapshot.gpu_fault = fault.text;
      snapshot.gpu_advice = fault.advice;
    }
    snapshot.gpu_warning = gpu_warning_of(worker);
    if (Registrant* const trainer = worker.trainer()) trainer->ask_for_position();
  }
  deadline_ = Clock::now() + timing::position;
  await_positions();
}

void SnapshotTaker::await_positions() {
  bool is_any_owed = false;
  for (std::size_t local = 0; local < workers_.size(); ++local) {
    const Registrant* const trainer = workers_[local].trainer();
    if (trainer == nullptr) continue;
    if (trainer->position) {
      snapshots_[local].has_answered = true;
      snapshots_[local].position = *trainer->position;
    } else if (trainer->is_asked_for_position() &&
               snapshots_[local].activity != Activity::stopped) {
      is_any_owed = true;
    }
  }
  if (!is_any_owed) {
    read_stacks();
  } else if (Clock::now() < deadline_) {
    timer_.after(answer_poll, [this] { await_positions(); });
  } else {
    signal_for_stacks();
  }
}

// Python's hook cannot answer while another thread holds the GIL, but a signal handler in C can.
void SnapshotTaker::signal_for_stacks() {
  for (const Worker& worker : workers_) {
    const Registrant* const trainer = worker.trainer();
    if (trainer == nullptr || !trainer->is_asked_for_position()) continue;
    const int pid = trainer->process.pid();
    const int signal = trainer->stack_signal;
    if (signal >= SIGRTMIN && signal <= SIGRTMAX && proc::signals_of(pid).catches(signal))
      syscall(SYS_tgkill, pid, pid, signal);
  }
  timer_.after(time_to_dump, [this] { read_stacks(); });
}

void SnapshotTaker::read_stacks() {
  // Checked last, because a rank that did not answer may have been exiting.
  for (std::size_t local = 0; local < workers_.size(); ++local) {
    const Worker& worker = workers_[local];
    // An abort may have emptied the worker's records before it answered, or cut the answer short.
    const Registrant* const trainer = worker.trainer();
    const bool has_died = worker.facts.exit && !worker.facts.exit->is_success();
    if (trainer != nullptr && trainer->early_position && (has_died || !trainer->stream))
      snapshots_[local].position = *trainer->early_position;
    snapshots_[local].has_left = trainer != nullptr && trainer->facts.left_at;
    if (!worker.facts.exit) continue;
    snapshots_[local].pid = worker.facts.pid;
    snapshots_[local].activity = Activity::exited;
    snapshots_[local].doing = "gone: " + worker.status().state;
  }
  std::vector<bool> in_mpi;
  in_mpi.reserve(workers_.size());
  for (const Worker& worker : workers_) in_mpi.push_back(worker.is_in_mpi());
  const auto read = [snapshots = snapshots_, dumps = dump_files(workers_), in_mpi,
                     debug_ranks = debug_ranks_]() mutable {
    add_native_calls(snapshots, in_mpi);
    const TimePoint deadline = Clock::now() + timing::debugger;
    bool can_read = true;
    for (std::size_t local = 0; local < snapshots.size(); ++local) {
      RankSnapshot& snapshot = snapshots[local];
      std::vector<std::string>& stack = snapshot.position.stack;
      if (!stack.empty() || snapshot.activity == Activity::exited) continue;
      const auto dumped =
          can_read ? net::within(time_to_read, std::bind_front(dumped_stack, dumps[local]))
                   : std::nullopt;
      can_read = dumped.has_value();
      stack = dumped.value_or(stack);
      if (stack.empty() && std::ranges::count(debug_ranks, snapshot.rank) > 0)
        stack = debug_main_thread(snapshot.pid, deadline);
    }
    return snapshots;
  };
  net::run_in_background(loop_, lifetime_, read, done_);
}

std::string gpu_warning_of(const Worker& worker) {
  // A finding that still holds is renewed every ten seconds.
  const std::vector<GpuFault> faults = current_faults(worker.facts.gpu_faults, Clock::now() - 30s);
  return faults.empty() ? "" : faults.front().text;
}

void trim_for_sending(protocol::NodeSnapshot& snapshots) {
  for (const std::size_t most : {64, 16, 4, 0}) {
    for (RankSnapshot& snapshot : snapshots.ranks) trim(snapshot.position, most);
    if (fits_a_frame(snapshots)) return;
  }
  snapshots.ranks.clear();
}

}  // namespace ddprun
