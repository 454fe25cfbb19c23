#include "agent/accelerators/amd/amd.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "agent/accelerators/amd/device_list.hpp"
#include "agent/accelerators/amd/topology.hpp"
#include "agent/accelerators/rdma_ports.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

RocmVariables inherited_rocm_variables() {
  return {environment_variable(rocr_list_name), environment_variable(hip_list_name),
          environment_variable(cuda_list_name)};
}

std::string first_line_of(const char* path) { return printable(trim(proc::read_file(path)), 64); }

// Containers on one machine differ in their host names, but not in this.
std::string kernel_instance(const std::string& host) {
  const std::string boot = first_line_of("/proc/sys/kernel/random/boot_id");
  return boot.empty() ? host : boot;
}

// The GPUs' health is not read, so no GPU has a `device`, and nothing is ever judged.
class Amd : public GpuVendor {
 public:
  // With no GPU to compute on, CUDA_VISIBLE_DEVICES alone is not taken to mean one of AMD's.
  Presence presence() const override {
    const AmdTopology topology = read_amd_topology();
    if (std::ranges::any_of(topology.gpus,
                            [](const AmdGpu& gpu) { return gpu.kind != AmdGpu::Kind::integrated; }))
      return Presence::gpus;
    const RocmVariables variables = inherited_rocm_variables();
    const bool is_meant = variables.rocr || variables.hip || !variables.cuda;
    return is_meant && (topology.has_hidden_gpus || !topology.gpus.empty()) ? Presence::traces
                                                                            : Presence::none;
  }

  const char* status_tool() const override { return "rocminfo"; }
  const char* visibility_variable() const override { return inherited_rocm_variables().deciding(); }
  const char* collectives_file() const override { return "rccl.conf"; }
  const char* reset_advice() const override {
    return "take the node out of service, and reset the GPU with amd-smi; dmesg there says more";
  }
  const char* driver_advice() const override {
    return "join the group that owns that file, usually render; a container needs --device "
           "/dev/kfd --device /dev/dri. To run without GPUs, give --device cpu";
  }
  const char* fabric_advice() const override { return "see amd-smi xgmi there"; }

  GpuInventory list(Duration /*patience*/) const override {
    const AmdTopology topology = read_amd_topology();
    const VisibleGpus visible = find_visible_amd_gpus(topology, {}, "", false);
    if (!visible.trouble.empty()) return {.problem = visible.trouble};
    GpuInventory inventory{.known = true};
    for (const VisibleGpu& gpu : visible.gpus) {
      inventory.gpus.push_back({.uuid = gpu.identity,
                                .pci_address = gpu.pci_address,
                                .model = topology.gpus.at(std::stoul(gpu.entry)).model});
    }
    // Only the driver that AMD packages has a version of its own.
    const std::string version = first_line_of("/sys/module/amdgpu/version");
    if (!inventory.gpus.empty()) {
      inventory.driver_version =
          "amdgpu " + (version.empty() ? first_line_of("/proc/sys/kernel/osrelease") : version);
    }
    return inventory;
  }

  VisibleGpus survey(const GpuSurvey& request) const override {
    VisibleGpus visible = find_visible_amd_gpus(read_amd_topology(), inherited_rocm_variables(),
                                                kernel_instance(request.host), request.insists);
    if (!visible.gpus.empty() || !visible.trouble.empty()) {
      if (const std::optional<std::string> why = request.why_withheld())
        return {.warnings = {*why}};
    }
    visible.listed_at = Clock::now();
    return visible;
  }

  bool fails_to_start(Duration /*patience*/) const override { return false; }

  Variables variables_for(const GpuPin& pin) const override {
    Variables variables = amd_worker_variables(pin.visible_devices, inherited_rocm_variables());
    variables[gpu_vendor_variable] = "amd";
    return variables;
  }

  Variables variables_for(const std::string& list, const VisibleGpus& all) const override {
    return amd_agent_variables(list, all.gpus);
  }

  // A second filter that only repeated the first must go on doing so.
  Variables variables_for_pool(const std::string& list) const override {
    const RocmVariables inherited = inherited_rocm_variables();
    Variables variables{{inherited.deciding(), list}};
    if (inherited.second_filter()) return variables;
    if (inherited.hip) variables[hip_list_name] = list;
    if (inherited.cuda) variables[cuda_list_name] = list;
    return variables;
  }

  std::vector<GpuFault> judge(const std::string& /*gpu*/, const GpuReading& /*reading*/,
                              const GpuReading& /*before*/, int /*usual_links*/) const override {
    return {};
  }
  std::optional<GpuFault> describe_error(const std::string& /*gpu*/, int /*code*/) const override {
    return std::nullopt;
  }
  bool is_contained(int /*code*/) const override { return false; }

  int run_reporter(const std::vector<std::string>& arguments) const override {
    if (arguments.empty()) return 1;
    RdmaPorts ports(arguments.front() == with_ports_word ? nccl_hca_list() : "^");
    for (char request = 0; read(STDIN_FILENO, &request, 1) == 1;) {
      std::fputs(("ports\n" + port_report(ports.look()) + "end\n").c_str(), stdout);
      std::fflush(stdout);
    }
    return 0;
  }
  std::optional<int> run_helper(std::string_view /*word*/) const override { return std::nullopt; }
};

}  // namespace

const GpuVendor& amd() {
  // Never destroyed, since threads that use it may outlive main.
  static const GpuVendor& vendor = *new Amd;
  return vendor;
}

}  // namespace ddprun
