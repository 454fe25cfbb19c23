#include "agent/devices/nvml.hpp"

#include <array>

#include <fmt/core.h>

namespace ddprun {

std::string Nvml::pci_address(Device device) const {
  struct {
    std::array<char, 16> legacy_id;
    unsigned domain, bus, slot, device_id, subsystem_id;
    std::array<char, 32> id;
  } info{};
  if (call("nvmlDeviceGetPciInfo_v3", device, &info) != success) return {};
  return fmt::format("{:04x}:{:02x}:{:02x}.0", info.domain, info.bus, info.slot);
}

std::vector<GpuProcess> Nvml::processes(Device device) const {
  struct Info {
    unsigned pid;
    unsigned long long used_memory;
    unsigned gpu_instance, compute_instance;
  };
  constexpr unsigned long long not_available = ~0ULL;
  std::array<Info, 256> infos{};
  auto count = static_cast<unsigned>(infos.size());
  std::vector<GpuProcess> found;
  if (call("nvmlDeviceGetComputeRunningProcesses_v2", device, &count, infos.data()) != success)
    return found;
  for (unsigned at = 0; at < count && at < infos.size(); ++at) {
    found.push_back({static_cast<int>(infos[at].pid),
                     infos[at].used_memory == not_available ? 0 : infos[at].used_memory});
  }
  return found;
}

int Nvml::count_ecc_errors(Device device, unsigned long long& uncorrected) const {
  constexpr int uncorrected_errors = 1;
  constexpr int volatile_counter = 0;
  return call("nvmlDeviceGetTotalEccErrors", device, uncorrected_errors, volatile_counter,
              &uncorrected);
}

}  // namespace ddprun
