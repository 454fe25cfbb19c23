#pragma once

// AMD's GPUs, as the kernel's compute driver (KFD) shows them in sysfs. This loads no library and
// opens no device, so it neither wakes a GPU nor waits for one.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ddprun {

// A whole GPU, or one partition of it.
struct AmdGpu {
  enum class Kind { integrated, radeon, instinct } kind = Kind::radeon;
  std::string uuid;  // empty if it has none; the partitions of a GPU may share theirs
  int render_minor = 0;
  std::string pci_address;
  std::string model;
};

struct AmdTopology {
  std::vector<AmdGpu> gpus;  // those that ROCm numbers for this process, in its order
  bool has_hidden_gpus = false;
  std::string problem;  // why ROCm cannot start
};

// Nothing for a node that is a CPU. Kernels before 5.15 give no architecture but the node's `name`.
std::optional<AmdGpu> parse_kfd_node(std::string_view properties, std::string_view name);

AmdTopology read_amd_topology();

}  // namespace ddprun
