#include "agent/process/sweep.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "agent/process/process_handle.hpp"
#include "agent/process/reaping.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

constexpr Duration grace_after_term = 250ms;
constexpr std::size_t most_names = 8;

class Sweeper {
 public:
  explicit Sweeper(const SweepPlan& plan) : plan_(plan) {}

  // Repeats `each_round` until no descendant is left, or the time is up.
  template <class Round>
  bool until_all_gone(Duration limit, Round each_round) const {
    const TimePoint deadline = Clock::now() + limit;
    for (Duration pause = 200us; !reap(); pause = std::min<Duration>(pause * 2, 10ms)) {
      if (Clock::now() >= deadline) return false;
      each_round();
      std::this_thread::sleep_for(pause);
    }
    return true;
  }

  // Parents come first, so that they cannot replace the children that are killed after them.
  template <class Visit>
  void for_each_descendant(Visit visit) const {
    std::vector<std::pair<int, int>> pending;
    for (const int child : own_children()) pending.emplace_back(child, getpid());
    while (!pending.empty()) {
      const auto [pid, parent] = pending.back();
      pending.pop_back();
      // Checked after the handle is open, so the handle cannot be that of a recycled pid.
      const ProcessHandle process = ProcessHandle::open(pid);
      const auto stat = proc::stat_of(pid);
      if (!stat || (stat->parent != parent && stat->parent != getpid())) continue;
      for (const int child : proc::children_of(pid)) pending.emplace_back(child, pid);
      visit(process, *stat);
    }
  }

  void signal_all(int signal) const {
    for_each_descendant(
        [signal](const ProcessHandle& process, const proc::Stat&) { process.send(signal); });
  }

 private:
  std::vector<int> own_children() const {
    std::vector<int> children = proc::children_of(getpid());
    std::erase_if(children, [this](int pid) { return std::ranges::count(plan_.spared, pid) > 0; });
    return children;
  }

  // True if no descendant is left.
  bool reap() const {
    pid_t reaped = 1;
    while (reaped > 0) reaped = reap_child(-1);
    return reaped < 0 || (!plan_.spared.empty() && own_children().empty());
  }

  const SweepPlan& plan_;
};

}  // namespace

std::vector<std::string> sweep_descendants(const SweepPlan& plan) {
  const Sweeper sweeper(plan);
  if (sweeper.until_all_gone(plan.linger, [] {})) return {};
  if (plan.linger > 0s) {
    sweeper.signal_all(SIGTERM);
    if (sweeper.until_all_gone(grace_after_term, [] {})) return {};
  }
  if (plan.kill_all) plan.kill_all();
  if (sweeper.until_all_gone(timing::unkillable, [&] { sweeper.signal_all(SIGKILL); })) return {};

  std::vector<std::string> survivors;
  sweeper.for_each_descendant([&](const ProcessHandle& process, const proc::Stat& stat) {
    if (survivors.size() == most_names || process.has_ended()) return;
    survivors.push_back(fmt::format("pid {} ({}, state {})", process.pid(), stat.name, stat.state));
  });
  return survivors;
}

}  // namespace ddprun
