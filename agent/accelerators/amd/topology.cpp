#include "agent/accelerators/amd/topology.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <utility>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// The kernel does not say whether a GPU is part of a processor, but the architecture does. 110003
// is gfx1103. An MI300A is part of one too, but is there to compute.
AmdGpu::Kind kind_of_amd_gpu(std::uint64_t target, std::string_view name) {
  constexpr auto integrated = std::to_array<std::uint64_t>(
      {70000, 80001, 80100, 90002, 90009, 90012, 100103, 100303, 100305, 100306, 100307, 110003});
  constexpr auto integrated_names =
      std::to_array<std::string_view>({"kaveri", "carrizo", "raven", "renoir", "vangogh"});
  if (std::ranges::count(integrated, target) > 0 || (target >= 110500 && target < 120000) ||
      std::ranges::count(integrated_names, name) > 0)
    return AmdGpu::Kind::integrated;
  const bool is_instinct =
      target == 90008 || target == 90010 || (target >= 90400 && target < 100000);
  return is_instinct ? AmdGpu::Kind::instinct : AmdGpu::Kind::radeon;
}

// A partition's number stands in the place of the PCI function, which then need not exist.
std::string existing_pci_address(std::string address) {
  if (access(("/sys/bus/pci/devices/" + address).c_str(), F_OK) != 0) address.back() = '0';
  return address;
}

int error_of_opening(const std::string& device) {
  return access(device.c_str(), R_OK | W_OK) == 0 ? 0 : errno;
}

}  // namespace

std::optional<AmdGpu> parse_kfd_node(std::string_view properties, std::string_view name) {
  const auto number = [&](std::string key) {
    return proc::find_number(properties, key.append(" ")).value_or(0);
  };
  const std::uint64_t simds = number("simd_count");
  if (simds == 0) return std::nullopt;
  const std::uint64_t target = number("gfx_target_version");
  const std::uint64_t location = number("location_id");
  const std::uint64_t id = number("unique_id");
  const std::string architecture =
      target == 0 ? printable(name, 32)
                  : fmt::format("gfx{}{:x}{:x}", target / 10000, target / 100 % 100, target % 100);
  const std::uint64_t units = simds / std::max<std::uint64_t>(number("simd_per_cu"), 1);
  return AmdGpu{
      .kind = kind_of_amd_gpu(target, name),
      .uuid = id == 0 ? "" : fmt::format("GPU-{:016x}", id),
      .render_minor = static_cast<int>(number("drm_render_minor")),
      .pci_address = fmt::format("{:04x}:{:02x}:{:02x}.{}", number("domain"), location >> 8 & 0xff,
                                 location >> 3 & 0x1f, location & 7),
      .model = fmt::format("AMD {} with {}", architecture,
                           counted(static_cast<std::int64_t>(units), "CU"))};
}

// ROCm passes over a GPU whose files a container lacks or a cgroup withholds (EPERM), and numbers
// the rest. For any other error, such as a file's mode, it gives up on all of them.
AmdTopology read_amd_topology() {
  AmdTopology topology;
  const auto note_problem = [&](const std::string& device, int error) {
    topology.problem = fmt::format("{} cannot be opened: {}", device, error_text(error));
  };
  for (int node = 0;; ++node) {
    const std::string folder = fmt::format("/sys/devices/virtual/kfd/kfd/topology/nodes/{}", node);
    if (access(folder.c_str(), F_OK) != 0) break;
    if (trim(proc::read_file(folder + "/gpu_id")) == "0") continue;
    std::optional<AmdGpu> gpu = parse_kfd_node(proc::read_file(folder + "/properties"),
                                               trim(proc::read_file(folder + "/name")));
    const std::string device = fmt::format("/dev/dri/renderD{}", gpu ? gpu->render_minor : 0);
    const int error = error_of_opening(device);
    if (!gpu || error == ENOENT || error == EPERM) {
      topology.has_hidden_gpus = true;
      continue;
    }
    if (error != 0) note_problem(device, error);
    gpu->pci_address = existing_pci_address(gpu->pci_address);
    topology.gpus.push_back(std::move(*gpu));
  }
  if (topology.gpus.empty()) return topology;
  const int error = error_of_opening("/dev/kfd");
  if (error == EPERM) return {.has_hidden_gpus = true};
  if (error != 0) note_problem("/dev/kfd", error);
  return topology;
}

}  // namespace ddprun
