#include "agent/accelerators/nvidia/gpu_reporter.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include <fmt/core.h>

#include "agent/accelerators/nvidia/nvml.hpp"
#include "agent/accelerators/rdma_ports.hpp"
#include "agent/accelerators/vendor.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

class GpuReporter {
 public:
  GpuReporter(std::vector<std::string> names, bool with_ports) : names_(std::move(names)) {
    if (std::error_code ignored; with_ports && std::filesystem::exists(rdma_folder, ignored))
      ports_.emplace(nccl_hca_list());
    open();
  }

  // A program can raise thousands of Xids, which must not keep a round waiting.
  void relay_events() {
    constexpr int most_events = 256;
    constexpr unsigned patience_ms = 1;
    for (int count = 0; count < most_events && events_ != nullptr; ++count) {
      struct {
        Nvml::Device device;
        unsigned long long type, xid;
        unsigned gpu_instance, compute_instance;
      } event{};
      if (nvml_.call("nvmlEventSetWait_v2", events_, &event, patience_ms) != Nvml::success) return;
      if (event.type != xid_event) {
        tell("changed\n");
        continue;
      }
      for (const Followed& gpu : gpus_) {
        const bool is_anothers = gpu.instance != whole_gpu && event.gpu_instance != whole_gpu &&
                                 gpu.instance != event.gpu_instance;
        if (gpu.device == event.device && !is_anothers)
          tell(fmt::format("xid {} {}\n", gpu.place, event.xid));
      }
    }
  }

  void report_round() {
    if (!error_.empty()) open();
    std::string lines = error_.empty() ? "" : fmt::format("error {}\n", error_);
    for (const Followed& gpu : gpus_) {
      lines +=
          fmt::format("health {} {}\n", gpu.place, reading_text(nvml_.read_health(gpu.device)));
      if (gpu.device == nullptr || gpu.is_mig) continue;
      for (const GpuProcess& process : nvml_.processes(gpu.device))
        lines += fmt::format("user {} {}\n", gpu.place, process.pid);
    }
    // An Xid goes before the reading that shows its effects, and helps to judge them.
    relay_events();
    tell(lines + "ports\n");
    if (ports_) tell(port_report(ports_->look()));
    tell("end\n");
  }

 private:
  static constexpr unsigned long long xid_event = 0x8;
  static constexpr unsigned long long recovery_action_event = 0x8000;
  static constexpr unsigned whole_gpu = ~0U;

  struct Followed {
    std::size_t place = 0;
    Nvml::Device device = nullptr;  // null if it is lost
    bool is_mig = false;
    unsigned instance = whole_gpu;
  };

  void open() {
    if (std::ranges::all_of(names_, &std::string::empty)) return;
    unsigned count = 0;
    int status = nvml_.call("nvmlInit_v2");
    if (status == Nvml::success) status = nvml_.call("nvmlDeviceGetCount_v2", &count);
    error_ = status == Nvml::success ? "" : Nvml::failure_text(status);
    if (!error_.empty()) return;
    if (nvml_.call("nvmlEventSetCreate", &events_) != Nvml::success) events_ = nullptr;
    // Asking by UUID can fail for every GPU once any is lost.
    const std::vector<Nvml::Device> devices = nvml_.devices(count);
    for (std::size_t place = 0; place < names_.size(); ++place) {
      if (!names_[place].empty()) gpus_.push_back(find(place, devices));
    }
  }

  Followed find(std::size_t place, const std::vector<Nvml::Device>& devices) const {
    const std::vector<std::string> ids = split(names_[place], '+');
    const auto device = std::ranges::find_if(devices, [&](Nvml::Device each) {
      return each != nullptr && nvml_.uuid(each) == ids.front();
    });
    if (device == devices.end()) return {place};
    Followed gpu{place, *device, ids.size() > 1};
    for (Nvml::Device instance : nvml_.mig_instances(gpu.device)) {
      if (nvml_.uuid(instance) == ids.back())
        nvml_.call("nvmlDeviceGetGpuInstanceId", instance, &gpu.instance);
    }
    // A driver that lacks one kind of event refuses the whole request, so each has its own.
    if (events_ != nullptr && std::ranges::count(gpus_, gpu.device, &Followed::device) == 0) {
      for (const unsigned long long kind : {xid_event, recovery_action_event})
        nvml_.call("nvmlDeviceRegisterEvents", gpu.device, kind, events_);
    }
    return gpu;
  }

  // SIGPIPE ends this process once nobody listens.
  static void tell(const std::string& lines) {
    std::fputs(lines.c_str(), stdout);
    std::fflush(stdout);
  }

  std::vector<std::string> names_;
  Nvml nvml_;
  std::string error_;
  void* events_ = nullptr;
  std::vector<Followed> gpus_;
  std::optional<RdmaPorts> ports_;
};

}  // namespace

int run_gpu_reporter(const std::vector<std::string>& arguments) {
  // NVML's events have no descriptor, so they are fetched between waits for a request.
  constexpr int event_interval_ms = 200;
  if (arguments.empty()) return 1;
  GpuReporter reporter({arguments.begin() + 1, arguments.end()},
                       arguments.front() == with_ports_word);
  while (true) {
    pollfd request{.fd = STDIN_FILENO, .events = POLLIN};
    if (poll(&request, 1, event_interval_ms) <= 0) {
      reporter.relay_events();
    } else if (char byte = 0; read(STDIN_FILENO, &byte, 1) == 1) {
      reporter.report_round();
    } else {
      return 0;
    }
  }
}

}  // namespace ddprun
