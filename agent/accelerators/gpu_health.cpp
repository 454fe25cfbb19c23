#include "agent/accelerators/gpu_health.hpp"

#include <algorithm>
#include <functional>
#include <set>

#include <fmt/core.h>

#include "agent/accelerators/vendor.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {

std::optional<GpuFault> lasting_obstacle(const VisibleGpu& gpu) {
  const std::vector<GpuFault> found = gpu_vendor().judge(gpu.label, gpu.reading, {}, 0);
  if (found.empty() || found.front().severity != Severity::unusable) return std::nullopt;
  return found.front();
}

std::vector<GpuFault> current_faults(std::vector<GpuFault> faults, TimePoint since) {
  std::erase_if(faults, [&](const GpuFault& fault) { return !fault.is_fatal && fault.at < since; });
  std::ranges::stable_sort(faults, std::greater(), [](const GpuFault& fault) {
    return std::pair(fault.is_fatal, fault.severity);
  });
  return faults;
}

std::vector<std::string> describe_holders(const std::vector<GpuPin>& pins) {
  std::vector<std::string> warnings;
  for (const GpuPin& pin : pins) {
    const std::vector<GpuProcess>& holders = pin.gpu.holders;
    if (holders.empty()) continue;
    const GpuProcess& largest = *std::ranges::max_element(holders, {}, &GpuProcess::bytes);
    warnings.push_back(fmt::format(
        "GPU {} is already held by pid {}{}{}; end it, or choose other GPUs with {}", pin.gpu.entry,
        largest.pid, largest.bytes == 0 ? "" : " (" + size_text(largest.bytes) + ")",
        holders.size() == 1 ? "" : fmt::format(" and {} more", holders.size() - 1),
        gpu_vendor().visibility_variable()));
  }
  return warnings;
}

std::optional<std::string> describe_pile(const std::vector<GpuPin>& pins, const GpuUsers& users,
                                         int first_rank) {
  std::vector<std::string> idle;
  bool sees_own_pids = false;
  for (std::size_t local = 0; local < users.size(); ++local) {
    if (users[local].empty()) idle.push_back(pins[local].gpu.entry);
    for (const std::optional<int>& user : users[local]) sees_own_pids = sees_own_pids || user;
  }
  for (std::size_t gpu = 0; gpu < users.size() && !idle.empty(); ++gpu) {
    std::set<int> ranks;
    bool has_stray = false;
    for (const std::optional<int>& user : users[gpu]) {
      if (!user) continue;
      ranks.insert(first_rank + *user);
      has_stray = has_stray || users.at(*user).empty();
    }
    if (sees_own_pids ? !has_stray || ranks.size() < 2 : users[gpu].size() <= idle.size()) continue;
    return fmt::format(
        "{} hold memory on GPU {}, while GPU {} {} idle; call "
        "torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"])) first, or use --gpu-visibility own",
        sees_own_pids ? rank_list({ranks.begin(), ranks.end()})
                      : fmt::format("{} processes", users[gpu].size()),
        pins[gpu].gpu.entry, join(idle, ","), idle.size() == 1 ? "is" : "are");
  }
  return std::nullopt;
}

}  // namespace ddprun
