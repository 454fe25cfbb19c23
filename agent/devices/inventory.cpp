#include "agent/devices/inventory.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <optional>

#include <fmt/core.h>

#include "agent/process/tool.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/protocol/unique_fd.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

// The few NVML calls that are needed are declared here, because not every toolkit ships nvml.h.
class Nvml {
 public:
  using Device = struct NvmlDevice*;
  static constexpr int success = 0;
  static constexpr int not_supported = 3;
  static constexpr int driver_not_loaded = 9;

  explicit operator bool() const { return library_ != nullptr; }

  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    return function == nullptr ? not_supported : function(arguments...);
  }

  std::string uuid(Device device) const {
    std::array<char, 96> text{};
    const auto room = static_cast<unsigned>(text.size() - 1);
    return call("nvmlDeviceGetUUID", device, text.data(), room) == success ? text.data() : "";
  }

  std::string pci_address(Device device) const {
    struct {
      std::array<char, 16> legacy_id;
      unsigned domain, bus, slot, device_id, subsystem_id;
      std::array<char, 32> id;
    } info{};
    if (call("nvmlDeviceGetPciInfo_v3", device, &info) != success) return {};
    return fmt::format("{:04x}:{:02x}:{:02x}.0", info.domain, info.bus, info.slot);
  }

 private:
  void* library_ = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
};

std::string describe_mig_instances(const Nvml& nvml, Nvml::Device gpu) {
  unsigned enabled = 0;
  unsigned pending = 0;
  unsigned slots = 0;
  if (nvml.call("nvmlDeviceGetMigMode", gpu, &enabled, &pending) != Nvml::success || enabled == 0 ||
      nvml.call("nvmlDeviceGetMaxMigDeviceCount", gpu, &slots) != Nvml::success) {
    return {};
  }
  std::string lines;
  for (unsigned slot = 0; slot < slots; ++slot) {
    Nvml::Device instance = nullptr;
    if (nvml.call("nvmlDeviceGetMigDeviceHandleByIndex", gpu, slot, &instance) == Nvml::success) {
      lines += fmt::format("mig {}\n", nvml.uuid(instance));
    }
  }
  return lines;
}

// Lines for each GPU and MIG instance, then "end"; or "absent"; or "error TEXT".
std::string describe_gpus() {
  const Nvml nvml;
  if (!nvml) return "absent\n";
  unsigned count = 0;
  int status = nvml.call("nvmlInit_v2");
  if (status == Nvml::success) status = nvml.call("nvmlDeviceGetCount_v2", &count);
  if (status == Nvml::driver_not_loaded) return "absent\n";
  if (status != Nvml::success) return fmt::format("error NVML failed with code {}\n", status);

  std::string lines;
  for (unsigned index = 0; index < count; ++index) {
    Nvml::Device gpu = nullptr;
    const bool reached = nvml.call("nvmlDeviceGetHandleByIndex_v2", index, &gpu) == Nvml::success;
    lines += reached ? fmt::format("gpu {}\npci {}\n{}", nvml.uuid(gpu), nvml.pci_address(gpu),
                                   describe_mig_instances(nvml, gpu))
                     : "gpu \n";
  }
  return lines + "end\n";
}

GpuInventory parse_description(const std::string& text) {
  GpuInventory inventory;
  for (const std::string& line : split(text, '\n')) {
    const std::string value = printable(line.substr(line.find(' ') + 1));
    if (line == "absent") return {};
    if (line.starts_with("error ")) return {.problem = value};
    if (line.starts_with("gpu ")) inventory.gpus.push_back({value});
    if (line.starts_with("pci ") && !inventory.gpus.empty())
      inventory.gpus.back().pci_address = value;
    if (line.starts_with("mig ") && !inventory.gpus.empty() && !value.empty()) {
      inventory.gpus.back().mig_instances.push_back(value);
    }
    inventory.known = inventory.known || line == "end";
  }
  return inventory.known ? inventory : GpuInventory{.problem = "NVML crashed"};
}

}  // namespace

GpuInventory list_gpus(Duration timeout) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return {.problem = error_text(errno)};
  const UniqueFd reader(ends[0]);
  UniqueFd writer(ends[1]);

  const pid_t child = fork();
  if (child < 0) return {.problem = error_text(errno)};
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // If it gets stuck, it must not keep a pipe to ddprun's output open.
    if (const int nowhere = open("/dev/null", O_RDWR); nowhere >= 0) {
      for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) dup2(nowhere, fd);
    }
    const std::string text = describe_gpus();
    _exit(write(writer.get(), text.data(), text.size()) < 0 ? 1 : 0);
  }
  writer.reset();

  const std::optional<std::string> text = read_until_closed(reader.get(), Clock::now() + timeout);
  if (!text) kill(child, SIGKILL);
  // One that is stuck in the driver cannot be reaped, and is not waited for.
  waitpid(child, nullptr, text ? 0 : WNOHANG);
  if (!text) return {.problem = "NVML did not answer within " + duration_text(timeout)};
  return parse_description(*text);
}

}  // namespace ddprun
