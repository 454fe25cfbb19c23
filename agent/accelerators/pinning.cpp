#include "agent/accelerators/pinning.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "agent/accelerators/vendor.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {

Pinning pin_workers(const VisibleGpus& visible, int workers, const protocol::GpuShare& share,
                    GpuVisibility visibility) {
  std::vector<VisibleGpu> gpus = share.positions.empty() ? visible.gpus : std::vector<VisibleGpu>();
  for (const int position : share.positions) {
    if (position < std::ssize(visible.gpus)) gpus.push_back(visible.gpus[position]);
  }
  const std::string supply =
      counted(std::ssize(visible.gpus), "GPU") +
      (visible.inherited ? fmt::format(" in {}", gpu_vendor().visibility_variable()) : "");
  if (share.workers_wanting > 0) {
    return {.shortage = fmt::format("{}, counting other nodes on this machine, but {}",
                                    counted(share.workers_wanting, "worker"), supply)};
  }
  if (std::ssize(gpus) < workers) {
    return {.shortage = fmt::format("{} but {}", counted(workers, "worker"), supply)};
  }

  // A process can use only one MIG instance, and only if it comes first.
  const bool own =
      visibility == GpuVisibility::own || std::ranges::any_of(gpus, &VisibleGpu::is_mig);
  std::vector<std::string> entries;
  entries.reserve(gpus.size());
  for (const VisibleGpu& gpu : gpus) entries.push_back(gpu.entry);
  const std::string whole_list = join(entries, ",");

  Pinning pinning;
  for (int local_rank = 0; local_rank < workers; ++local_rank) {
    pinning.pins.push_back({.gpu = gpus[local_rank],
                            .visible_devices = own ? entries[local_rank] : whole_list,
                            .ordinal = own ? 0 : local_rank,
                            .sets_pci_order = !visible.inherited});
  }
  return pinning;
}

}  // namespace ddprun
