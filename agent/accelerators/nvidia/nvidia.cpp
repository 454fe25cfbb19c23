#include "agent/accelerators/nvidia/nvidia.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "agent/accelerators/nvidia/device_list.hpp"
#include "agent/accelerators/nvidia/faults.hpp"
#include "agent/accelerators/nvidia/gpu_reporter.hpp"
#include "agent/accelerators/nvidia/listing.hpp"
#include "agent/accelerators/nvidia/xids.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr const char* order_variable = "CUDA_DEVICE_ORDER";

class Nvidia : public GpuVendor {
 public:
  // On a machine without a screen, the device files may appear only when a library first asks.
  Presence presence() const override {
    if (access("/dev/nvidiactl", F_OK) == 0) return Presence::gpus;
    if (lacks_nvidia_libraries()) return Presence::none;
    return access("/sys/module/nvidia", F_OK) == 0 ? Presence::gpus : Presence::libraries;
  }

  const char* status_tool() const override { return "nvidia-smi"; }
  const char* visibility_variable() const override { return "CUDA_VISIBLE_DEVICES"; }
  const char* collectives_file() const override { return "nccl.conf"; }
  const char* reset_advice() const override { return ddprun::reset_advice; }
  const char* driver_advice() const override {
    return "see nvidia-smi and dmesg there; a driver that was upgraded needs a reboot. To run "
           "without GPUs, give --device cpu";
  }
  const char* fabric_advice() const override { return fabric_manager_advice; }

  GpuInventory list(Duration patience) const override { return list_gpus(patience); }

  VisibleGpus survey(const GpuSurvey& request) const override {
    // An inherited list says which GPUs to use, so a job can start without NVML.
    constexpr Duration patience_with_list = 10s;
    const CudaVariables variables{environment_variable(visibility_variable()),
                                  environment_variable(order_variable)};
    const Duration patience = request.patience;
    const bool has_list = variables.visible_devices.has_value();
    GpuInventory inventory =
        list_gpus(has_list ? std::min(patience, patience_with_list) : patience, request.on_slow);
    const bool has_problem = !inventory.problem.empty();
    if (has_problem || !inventory.gpus.empty() || inventory.device_files > 0) {
      if (const std::optional<std::string> why = request.why_withheld())
        return {.warnings = {*why}};
    }
    // A driver that has kept NVML waiting for all that time would do the same to CUDA.
    if (has_problem && (has_list || !inventory.is_silent))
      inventory.cuda = count_cuda_gpus(patience);
    VisibleGpus visible = find_visible_gpus(inventory, variables, request.host);
    if (request.refuses_faulty_gpus && !visible.gpus.empty()) {
      if (std::string why = describe_missing_uvm(inventory, patience); !why.empty())
        visible = {.trouble = std::move(why)};
    }
    visible.listed_at = Clock::now();
    return visible;
  }

  bool fails_to_start(Duration patience) const override {
    const std::optional<CudaCount> cuda = count_cuda_gpus(patience);
    return cuda && cuda->gpus == 0;
  }

  Variables variables_for(const GpuPin& pin) const override {
    Variables variables{{visibility_variable(), pin.visible_devices},
                        {gpu_vendor_variable, "nvidia"}};
    if (pin.sets_pci_order) variables[order_variable] = "PCI_BUS_ID";
    return variables;
  }

  // Where there are only indices, they must mean to the other agent what they mean here.
  Variables variables_for(const std::string& list, const VisibleGpus& all) const override {
    Variables variables{{visibility_variable(), list}};
    const std::string own_order = environment_variable(order_variable).value_or("FASTEST_FIRST");
    if (!list.empty()) variables[order_variable] = all.inherited ? own_order : "PCI_BUS_ID";
    return variables;
  }

  Variables variables_for_pool(const std::string& list) const override {
    return {{visibility_variable(), list}};
  }

  std::vector<GpuFault> judge(const std::string& gpu, const GpuReading& reading,
                              const GpuReading& before, int usual_links) const override {
    return judge_gpu(gpu, reading, before, usual_links);
  }
  std::optional<GpuFault> describe_error(const std::string& gpu, int code) const override {
    return describe_xid(gpu, code);
  }
  bool is_contained(int code) const override { return code == contained_ecc_xid; }

  int run_reporter(const std::vector<std::string>& arguments) const override {
    return run_gpu_reporter(arguments);
  }
  std::optional<int> run_helper(std::string_view word) const override {
    if (word == list_gpus_word) return print_gpu_list();
    if (word == count_gpus_word) return print_cuda_count();
    return std::nullopt;
  }
};

}  // namespace

const GpuVendor& nvidia() {
  // Never destroyed, since threads that use it may outlive main.
  static const GpuVendor& vendor = *new Nvidia;
  return vendor;
}

}  // namespace ddprun
