#include "agent/devices/inventory.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <optional>

#include <fmt/core.h>

#include "agent/process/tool.hpp"
#include "rendezvous/protocol/descriptors.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/protocol/unique_fd.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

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

std::string describe_gpu(const Nvml& nvml, Nvml::Device gpu) {
  unsigned long long errors = 0;
  nvml.count_ecc_errors(gpu, errors);
  std::string lines =
      fmt::format("gpu {}\npci {}\nmodel {}\necc {}\n", nvml.uuid(gpu), nvml.pci_address(gpu),
                  nvml.text("nvmlDeviceGetName", gpu), errors);
  for (const GpuProcess& process : nvml.processes(gpu))
    lines += fmt::format("holder {} {}\n", process.pid, process.bytes);
  return lines + describe_mig_instances(nvml, gpu);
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

  std::string lines = fmt::format("driver {}\n", nvml.text("nvmlSystemGetDriverVersion"));
  if (int cuda = 0; nvml.call("nvmlSystemGetCudaDriverVersion", &cuda) == Nvml::success)
    lines += fmt::format("cuda {}.{}\n", cuda / 1000, cuda % 1000 / 10);
  for (unsigned index = 0; index < count; ++index) {
    Nvml::Device gpu = nullptr;
    const bool reached = nvml.call("nvmlDeviceGetHandleByIndex_v2", index, &gpu) == Nvml::success;
    lines += reached ? describe_gpu(nvml, gpu) : "gpu \n";
  }
  return lines + "end\n";
}

void parse_detail(const std::string& line, const std::string& value, Gpu& gpu) {
  if (line.starts_with("pci ")) gpu.pci_address = value;
  if (line.starts_with("model ")) gpu.model = value;
  if (line.starts_with("ecc ")) gpu.ecc_errors = parse_number<std::uint64_t>(value).value_or(0);
  if (line.starts_with("mig ")) gpu.mig_instances.push_back(value);
  if (line.starts_with("holder ")) {
    const std::vector<std::string> words = split(value, ' ');
    gpu.holders.push_back({parse_number<int>(words.front()).value_or(0),
                           parse_number<std::uint64_t>(words.back()).value_or(0)});
  }
}

GpuInventory parse_description(const std::string& text) {
  GpuInventory inventory;
  for (const std::string& line : split(text, '\n')) {
    const std::string value = printable(line.substr(line.find(' ') + 1));
    if (line == "absent") return {};
    if (line.starts_with("error ")) return {.problem = value};
    if (line.starts_with("gpu ")) inventory.gpus.push_back({value});
    if (line.starts_with("driver ")) inventory.driver_version = value;
    if (line.starts_with("cuda ")) inventory.cuda_version = value;
    if (!inventory.gpus.empty() && !value.empty()) parse_detail(line, value, inventory.gpus.back());
    inventory.known = inventory.known || line == "end";
  }
  return inventory.known ? inventory : GpuInventory{.problem = "NVML crashed"};
}

}  // namespace

GpuInventory list_gpus(Duration timeout) {
  auto [reader, writer] = open_pipe();
  if (!reader) return {.problem = error_text(errno)};

  const pid_t child = fork();
  if (child < 0) return {.problem = error_text(errno)};
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // If it gets stuck, it must not keep a pipe to ddprun's output open.
    const UniqueFd nowhere = open_nowhere();
    for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) dup2(nowhere.get(), fd);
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
