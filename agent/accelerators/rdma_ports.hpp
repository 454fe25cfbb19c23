#pragma once

// The health of InfiniBand and RoCE ports, as sysfs shows it.

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "agent/accelerators/gpu_health.hpp"

namespace ddprun {

struct RdmaPort {
  std::string name;            // as NCCL_IB_HCA spells it: "mlx5_0:1"
  std::string state;           // "ACTIVE", "INIT", "DOWN"
  std::string physical_state;  // "LinkUp", "Polling", "Disabled"
  std::string link_layer;      // "InfiniBand" or "Ethernet"
  std::string rate;
  std::map<std::string, std::uint64_t> errors;  // counters that indicate a bad link

  bool is_active() const { return state.starts_with("ACTIVE"); }
};

inline constexpr const char* rdma_folder = "/sys/class/infiniband";

// Whether NCCL may use the port, given the value of NCCL_IB_HCA.
bool is_selected(const std::string& port, std::string_view hca_list);

// The value of NCCL_IB_HCA, or one that selects nothing if NCCL is told to keep off RDMA. It may
// block.
std::string nccl_hca_list();

// The faults as a vendor's reporter prints them.
std::string port_report(const std::vector<GpuFault>& faults);

// Polls a machine's RDMA ports, and detects faults by comparing successive readings.
class RdmaPorts {
 public:
  explicit RdmaPorts(std::string hca_list = {}, std::string folder = rdma_folder)
      : hca_list_(std::move(hca_list)), folder_(std::move(folder)) {}

  // Returns what is wrong now. It may block, since counters come from the adapters' firmware.
  std::vector<GpuFault> look();

  // As the last look found them, by name.
  const std::map<std::string, RdmaPort>& ports() const { return ports_; }

 private:
  RdmaPort read_port(std::string name, const std::string& path);

  std::string hca_list_;
  std::string folder_;
  std::map<std::string, RdmaPort> ports_;
  std::set<std::string> once_active_;
  std::set<std::string> unreadable_;  // counters' files
};

}  // namespace ddprun
