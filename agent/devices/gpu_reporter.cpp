#include "agent/devices/gpu_reporter.hpp"

#include <algorithm>
#include <cstdio>
#include <thread>

#include <fmt/core.h>

#include "agent/devices/nvml.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/protocol/time.hpp"

namespace ddprun {
namespace {

class GpuReporter {
 public:
  bool open(const std::vector<std::string>& uuids) {
    constexpr unsigned long long xid_events = 0x8;
    if (!nvml_ || nvml_.call("nvmlInit_v2") != Nvml::success) return false;
    nvml_.call("nvmlEventSetCreate", &events_);
    for (const std::string& uuid : uuids) {
      Followed& gpu = gpus_.emplace_back();
      if (nvml_.call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &gpu.device) != Nvml::success)
        return false;
      nvml_.count_ecc_errors(gpu.device, gpu.ecc_errors);
      if (events_ != nullptr)
        nvml_.call("nvmlDeviceRegisterEvents", gpu.device, xid_events, events_);
    }
    return true;
  }

  void relay_events(TimePoint until) {
    while (Clock::now() < until) {
      struct {
        Nvml::Device device;
        unsigned long long type, xid;
        unsigned gpu_instance, compute_instance;
      } event{};
      const auto patience = static_cast<unsigned>((until - Clock::now()) / 1ms + 1);
      const int status = events_ == nullptr
                             ? Nvml::not_supported
                             : nvml_.call("nvmlEventSetWait_v2", events_, &event, patience);
      if (status == Nvml::success) {
        const auto gpu = std::ranges::find(gpus_, event.device, &Followed::device);
        tell(fmt::format("xid {} {}\n", gpu - gpus_.begin(), event.xid));
      } else if (status != Nvml::timed_out) {
        std::this_thread::sleep_until(until);
      }
    }
  }

  void report_round() {
    std::string lines;
    for (std::size_t place = 0; place < gpus_.size(); ++place) {
      Followed& gpu = gpus_[place];
      const unsigned long long before = gpu.ecc_errors;
      if (nvml_.count_ecc_errors(gpu.device, gpu.ecc_errors) == Nvml::gpu_is_lost)
        lines += fmt::format("lost {}\n", place);
      if (gpu.ecc_errors > before)
        lines += fmt::format("ecc {} {}\n", place, gpu.ecc_errors - before);
      for (const GpuProcess& process : nvml_.processes(gpu.device))
        lines += fmt::format("user {} {}\n", place, process.pid);
    }
    tell(lines + "end\n");
  }

 private:
  struct Followed {
    Nvml::Device device = nullptr;
    unsigned long long ecc_errors = 0;
  };

  // SIGPIPE ends this process once nobody listens.
  static void tell(const std::string& lines) {
    std::fputs(lines.c_str(), stdout);
    std::fflush(stdout);
  }

  Nvml nvml_;
  void* events_ = nullptr;
  std::vector<Followed> gpus_;
};

}  // namespace

int run_gpu_reporter(const std::vector<std::string>& arguments) {
  GpuReporter reporter;
  const auto interval = parse_number<int>(arguments.empty() ? "" : arguments.front());
  if (!interval || !reporter.open({arguments.begin() + 1, arguments.end()})) return 1;
  while (true) {
    reporter.relay_events(Clock::now() + std::chrono::milliseconds(*interval));
    reporter.report_round();
  }
}

}  // namespace ddprun
