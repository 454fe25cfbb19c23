#include "agent/workers/preloader.hpp"

#include <algorithm>
#include <cstdint>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {
namespace {

constexpr Duration head_start = 1s;
// More than a standby with PyTorch's CUDA build keeps to itself.
constexpr std::uint64_t standby_bytes = std::uint64_t{512} << 20;

// Only the Python hook pauses a standby. Without the hook, the program would run a second time.
bool has_loaded_hook(const Worker& worker) {
  return std::ranges::any_of(worker.registrants, [&](const Registrant& each) {
    return each.answers_questions && each.facts.pid == worker.facts.pid;
  });
}

// The same, where there is no worker to tell by.
bool would_load_hook(const std::string& python, const std::string& hook_directory) {
  return run_tool({"env", "PYTHONPATH=" + hook_directory, python, "-c",
                   "import sys; sys.exit('_ddprun_hook' not in sys.modules)"},
                  Clock::now() + 1min)
      .has_value();
}

}  // namespace

Preloader::Preloader(net::EventLoop& loop, const AgentConfig& config, const OwnCgroups& cgroups,
                     Keeper& keeper, const std::deque<Worker>& workers,
                     std::map<int, Command> commands)
    : config_(config),
      cgroups_(cgroups),
      keeper_(keeper),
      workers_(workers),
      unordered_(std::move(commands)),
      count_(unordered_.size()),
      timer_(loop) {
  if (!workers.empty()) {
    timer_.after(head_start, [this] { order_some(); });
  } else if (config.program.invocation.size() > 1) {
    net::run_in_background(
        loop, lifetime_,
        std::bind_front(would_load_hook, config.program.path, config.python_hook_directory),
        [this](bool has_hook) {
          if (has_hook) order_some();
        });
  }
}

bool Preloader::is_due(int local_rank) {
  // PyTorch takes a few seconds to import, and some scripts take their time to come to it.
  constexpr int rounds_of_importing = 3;
  constexpr int rounds_to_look = 300;
  if (workers_.empty()) return true;
  const Worker& worker = workers_.at(local_rank);
  if (!has_loaded_hook(worker)) return false;
  if (!config_.chose_preload) return true;
  int& sightings = sightings_[local_rank];
  if (sightings > 0 ||
      (rounds_ < rounds_to_look &&
       contains(proc::read_file(fmt::format("/proc/{}/maps", worker.facts.pid)), "/libtorch"))) {
    ++sightings;
  }
  return sightings > rounds_of_importing;
}

void Preloader::order_some() {
  // Few enough for the keeper's socket.
  constexpr int most_at_once = 16;
  ++rounds_;
  if (config_.chose_preload && memory_headroom(cgroups_) < 3 * count_ * standby_bytes) {
    watch_memory();
    return;
  }
  int ordered = 0;
  std::erase_if(unordered_, [&](const auto& entry) {
    if (ordered == most_at_once || !is_due(entry.first)) return false;
    keeper_.stand_by(entry.first, entry.second);
    ++ordered;
    return true;
  });
  if (!unordered_.empty()) {
    timer_.after(head_start, [this] { order_some(); });
  } else if (config_.chose_preload) {
    watch_memory();
  }
}

// The program comes first, if it grows.
void Preloader::watch_memory() {
  if (memory_headroom(cgroups_) < count_ * standby_bytes) {
    keeper_.dismiss_standbys();
  } else {
    timer_.after(2s, [this] { watch_memory(); });
  }
}

}  // namespace ddprun
