#include "agent/watch/gpu_watch.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "agent/devices/gpu_reporter.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/spawn.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/protocol/descriptors.hpp"
#include "rendezvous/protocol/text.hpp"

namespace ddprun {
namespace {

// Ranks may touch GPU 0 on the way to their own.
constexpr int rounds_until_piled = 3;
constexpr std::size_t most_faults = 4;

}  // namespace

GpuWatch::GpuWatch(net::EventLoop& loop, std::deque<Worker>& workers, std::vector<GpuPin> pins,
                   Duration interval, Warn warn)
    : workers_(workers), pins_(std::move(pins)), warn_(std::move(warn)), pids_(pins_.size()) {
  Command command{"/proc/self/exe",
                  {"ddprun", gpu_reporter_word, std::to_string(interval / 1ms)},
                  environment_entries()};
  for (const GpuPin& pin : pins_) {
    if (!pin.gpu.identity.starts_with("GPU-") || pin.gpu.pci_address.empty()) return;
    command.arguments.push_back(pin.gpu.identity);
  }
  auto [ours, theirs] = open_socket_pair(SOCK_STREAM);
  if (!ours) return;
  const UniqueFd nowhere = open_nowhere();
  stream_ = net::Stream::adopt(loop, std::move(ours));
  const Spawned child = spawn(command, {nowhere.get(), theirs.get(), nowhere.get()}, {});
  if (child.error == 0) reporter_ = ProcessHandle::open(child.pid);
  stream_->read({.on_data =
                     [this](std::string_view bytes) {
                       std::vector<std::string> lines = split(unread_.append(bytes), '\n');
                       unread_ = lines.back();
                       lines.pop_back();
                       for (const std::string& line : lines) on_line(line);
                     },
                 .on_closed = [](const std::string&) {}});
}

// One that is stuck in the driver cannot be reaped, and is not waited for.
GpuWatch::~GpuWatch() {
  if (reporter_.pid() == 0) return;
  reporter_.send(SIGKILL);
  pollfd ended{.fd = reporter_.fd(), .events = POLLIN};
  poll(&ended, 1, 100);
  waitpid(reporter_.pid(), nullptr, WNOHANG);
}

void GpuWatch::on_line(const std::string& line) {
  std::vector<std::string> words = split(line, ' ');
  words.resize(3);
  const std::size_t local = parse_number<std::size_t>(words[1]).value_or(pins_.size());
  const int number = parse_number<int>(words[2]).value_or(0);
  if (words[0] == "end") end_round();
  if (local >= pins_.size()) return;
  const VisibleGpu& gpu = pins_[local].gpu;
  if (words[0] == "user") {
    if (std::ranges::count(gpu.holders, number, &GpuProcess::pid) == 0)
      pids_[local].push_back(number);
  } else if (words[0] == "ecc") {
    record(local, {fmt::format("GPU {} had an uncorrectable ECC error", gpu.entry), true});
  } else if (words[0] == "lost") {
    record(local, {fmt::format("GPU {} has fallen off the bus", gpu.entry), true});
  } else if (std::optional<GpuFault> fault = describe_xid(gpu.entry, number)) {
    record(local, std::move(*fault));
  }
}

void GpuWatch::record(std::size_t local_rank, GpuFault fault) {
  WorkerFacts& facts = workers_.at(local_rank).facts;
  fault.at = Clock::now();
  if (const auto known = std::ranges::find(facts.gpu_faults, fault.text, &GpuFault::text);
      known != facts.gpu_faults.end()) {
    known->at = fault.at;
  } else if (facts.gpu_faults.size() < most_faults || fault.is_fatal) {
    facts.gpu_faults.push_back(fault);
    warn_(fmt::format("rank {}'s {}", facts.rank, fault.text));
  }
}

void GpuWatch::end_round() {
  const std::vector<std::vector<int>> pids = std::exchange(pids_, decltype(pids_)(pins_.size()));
  if (piled_rounds_ >= rounds_until_piled || std::ranges::none_of(pids, &std::vector<int>::empty))
    return;
  std::map<int, int> local_ranks;  // by pid
  for (const Worker& worker : workers_) {
    if (!worker.is_alive() || worker.process.pid() == 0) continue;
    for (const int pid : proc::family_of(worker.process.pid()))
      local_ranks[pid] = worker.facts.local_rank;
  }
  GpuUsers users(pids.size());
  for (std::size_t gpu = 0; gpu < pids.size(); ++gpu) {
    for (const int pid : pids[gpu]) {
      const auto own = local_ranks.find(pid);
      users[gpu].push_back(own == local_ranks.end() ? std::nullopt : std::optional(own->second));
    }
  }
  const std::optional<std::string> pile = describe_pile(pins_, users, workers_.front().facts.rank);
  piled_rounds_ = pile ? piled_rounds_ + 1 : 0;
  if (pile && piled_rounds_ == rounds_until_piled) warn_(*pile);
}

}  // namespace ddprun
