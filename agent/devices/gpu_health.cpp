#include "agent/devices/gpu_health.hpp"

#include <algorithm>
#include <array>
#include <set>

#include <fmt/core.h>

#include "rendezvous/protocol/text.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

struct Xid {
  int code = 0;
  std::string_view meaning;
  bool is_fatal = false;
};

constexpr auto xids = std::to_array<Xid>({
    {13, "a kernel raised an exception"},
    {31, "a kernel touched memory that is not its own"},
    {48, "an uncorrectable ECC error", true},
    {63, "a row of its memory is to be retired"},
    {64, "a faulty row of its memory could not be retired", true},
    {74, "an NVLink error"},
    {79, "it has fallen off the bus", true},
    {92, "many corrected ECC errors"},
    {94, "an uncorrectable ECC error in this program's memory", true},
    {95, "an uncorrectable ECC error that affects every program", true},
    {119, "its system processor does not answer", true},
    {120, "its system processor has failed", true},
    {140, "an ECC error that it cannot recover from", true},
});

}  // namespace

std::optional<GpuFault> describe_xid(const std::string& gpu, int xid) {
  constexpr int channel_stopped = 43;
  constexpr int cleaned_up = 45;
  if (xid == channel_stopped || xid == cleaned_up) return std::nullopt;
  const auto* const known = std::ranges::find(xids, xid, &Xid::code);
  const Xid row = known == xids.end() ? Xid{xid, "see NVIDIA's list of Xid errors"} : *known;
  return GpuFault{fmt::format("GPU {} reported Xid {}: {}", gpu, xid, row.meaning), row.is_fatal};
}

std::vector<std::string> describe_holders(const std::vector<GpuPin>& pins) {
  std::vector<std::string> warnings;
  for (const GpuPin& pin : pins) {
    const std::vector<GpuProcess>& holders = pin.gpu.holders;
    if (holders.empty()) continue;
    const GpuProcess& largest = *std::ranges::max_element(holders, {}, &GpuProcess::bytes);
    warnings.push_back(fmt::format(
        "GPU {} is already held by pid {}{}{}; end it, or choose other GPUs with "
        "CUDA_VISIBLE_DEVICES",
        pin.gpu.entry, largest.pid, largest.bytes == 0 ? "" : " (" + size_text(largest.bytes) + ")",
        holders.size() == 1 ? "" : fmt::format(" and {} more", holders.size() - 1)));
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
