#include "agent/accelerators/nvidia/listing.hpp"

#include <glob.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <span>
#include <tuple>

#include <fmt/core.h>

#include "agent/accelerators/nvidia/nvml.hpp"
#include "agent/accelerators/stuck_child.hpp"
#include "agent/process/spawn.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace ddprun {
namespace {

std::string describe_gpu(const Nvml& nvml, Nvml::Device gpu) {
  std::string lines =
      fmt::format("gpu {}\npci {}\nmodel {}\nhealth {}\n", nvml.uuid(gpu), nvml.pci_address(gpu),
                  nvml.text("nvmlDeviceGetName", gpu), reading_text(nvml.read_health(gpu)));
  for (const GpuProcess& process : nvml.processes(gpu))
    lines += fmt::format("holder {} {}\n", process.pid, process.bytes);
  for (Nvml::Device instance : nvml.mig_instances(gpu))
    lines += fmt::format("mig {}\n", nvml.uuid(instance));
  return lines;
}

void* load_cuda() { return dlopen("libcuda.so.1", RTLD_LAZY); }

// Lines for each GPU and MIG instance, then "end"; or "none", without the driver's libraries; or
// "absent WHY"; or "error WHY".
std::string describe_gpus() {
  const Nvml nvml;
  if (!nvml) return load_cuda() == nullptr ? "none\n" : "absent libnvidia-ml.so.1 is missing\n";
  unsigned count = 0;
  int status = nvml.call("nvmlInit_v2");
  if (status == Nvml::success) status = nvml.call("nvmlDeviceGetCount_v2", &count);
  if (status != Nvml::success) {
    const bool is_absent = status == Nvml::driver_not_loaded || status == Nvml::no_gpu_found;
    return fmt::format("{} {}\n", is_absent ? "absent" : "error", Nvml::failure_text(status));
  }

  std::string lines = fmt::format("driver {}\n", nvml.text("nvmlSystemGetDriverVersion"));
  if (int cuda = 0; nvml.call("nvmlSystemGetCudaDriverVersion", &cuda) == Nvml::success)
    lines += fmt::format("cuda {}.{}\n", cuda / 1000, cuda % 1000 / 10);
  for (Nvml::Device gpu : nvml.devices(count))
    lines += gpu != nullptr ? describe_gpu(nvml, gpu) : "gpu \n";
  return lines + "end\n";
}

// "absent", or "cuda STATUS COUNT".
std::string describe_cuda() {
  void* const library = load_cuda();
  if (library == nullptr) return "absent\n";
  const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(library, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(dlsym(library, "cuDeviceGetCount"));
  if (start == nullptr || get_count == nullptr) return "absent\n";
  int count = 0;
  int status = start(0);
  if (status == 0) status = get_count(&count);
  return fmt::format("cuda {} {}\n", status, count);
}

// The driver's own clean-up at exit can block too.
[[noreturn]] void print_and_exit(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  _exit(std::fflush(stdout) == 0 ? 0 : 1);
}

void parse_detail(const std::string& line, const std::string& value, Gpu& gpu) {
  if (line.starts_with("pci ")) gpu.pci_address = value;
  if (line.starts_with("model ")) gpu.model = value;
  if (line.starts_with("health ")) gpu.reading = parse_reading(value);
  if (line.starts_with("mig ")) gpu.mig_instances.push_back(value);
  if (line.starts_with("holder ")) {
    const std::vector<std::string> words = split(value, ' ');
    gpu.holders.push_back({parse_number<int>(words.front()).value_or(0),
                           parse_number<std::uint64_t>(words.back()).value_or(0)});
  }
}

GpuInventory parse_description(const std::string& text, int device_files) {
  GpuInventory inventory{.device_files = device_files};
  for (const std::string& line : split(text, '\n')) {
    const std::string value = printable(line.substr(line.find(' ') + 1));
    if (line == "none") return {};
    if (line.starts_with("absent ")) {
      if (device_files == 0) return {};
      return {.problem = fmt::format("/dev has {}, but {}", counted(device_files, "GPU"), value)};
    }
    if (line.starts_with("error ")) return {.problem = value};
    if (line.starts_with("gpu ")) inventory.gpus.push_back({value});
    if (line.starts_with("driver ")) inventory.driver_version = value;
    if (line.starts_with("cuda ")) inventory.cuda_version = value;
    if (!inventory.gpus.empty() && !value.empty()) parse_detail(line, value, inventory.gpus.back());
    inventory.known = inventory.known || line == "end";
  }
  return inventory.known ? inventory : GpuInventory{.problem = "NVML crashed", .is_silent = true};
}

struct DeviceFiles {
  int allowed = 0;
  int withheld = 0;
};

// A cgroup that withholds a GPU, as a scheduler's does, gives EPERM. A file's mode gives EACCES,
// which is a mistake and not an allocation.
DeviceFiles count_device_files() {
  constexpr std::string_view stem = "/dev/nvidia";
  DeviceFiles files;
  glob_t found{};
  glob("/dev/nvidia*", GLOB_NOSORT, nullptr, &found);
  for (const char* path : std::span(found.gl_pathv, found.gl_pathc)) {
    if (!parse_number<unsigned>(std::string_view(path).substr(stem.size()))) continue;
    const bool is_withheld = access(path, R_OK | W_OK) != 0 && errno == EPERM;
    ++(is_withheld ? files.withheld : files.allowed);
  }
  globfree(&found);
  return files;
}

struct ChildAnswer {
  std::string text;
  std::string problem;  // completes "NVML ..."
};

ChildAnswer ask_child(const char* word, Duration timeout, const std::function<void()>& on_slow) {
  constexpr Duration slow = 3s;
  const TimePoint deadline = Clock::now() + timeout;
  auto [reader, writer] = open_pipe();
  if (!reader) return {.problem = "cannot be asked: " + error_text(errno)};
  // If it gets stuck, it must not keep a pipe to ddprun's output open.
  const UniqueFd nowhere = open_nowhere();
  const Spawned child = spawn({"/proc/self/exe", {"ddprun", word}, environment_entries()},
                              {nowhere.get(), writer.get(), nowhere.get()}, {});
  if (child.error != 0) return {.problem = "cannot be asked: " + error_text(child.error)};
  writer.reset();

  pollfd answer{.fd = reader.get(), .events = POLLIN};
  if (on_slow && timeout > slow && poll(&answer, 1, slow / 1ms) == 0) on_slow();
  if (std::optional<std::string> text = read_until_closed(reader.get(), deadline)) {
    waitpid(child.pid, nullptr, 0);
    return {std::move(*text)};
  }
  end_stuck_child(ProcessHandle::open(child.pid));
  return {.problem = "did not answer within " + duration_text(timeout)};
}

}  // namespace

// Running ddprun a second time is a tenth of a launch, which a machine without the driver is
// spared. This loads nothing: glibc looks for the file, and gives an error only if there is none.
bool lacks_nvidia_libraries() {
  return std::ranges::all_of(std::array{"libnvidia-ml.so.1", "libcuda.so.1"}, [](const char* name) {
    return dlopen(name, RTLD_LAZY | RTLD_NOLOAD) == nullptr && dlerror() != nullptr;
  });
}

GpuInventory list_gpus(Duration timeout, const std::function<void()>& on_slow) {
  const DeviceFiles files = count_device_files();
  if (files.allowed == 0 && files.withheld > 0) return {.known = true};
  if (files.allowed == 0 && lacks_nvidia_libraries()) return {};
  const ChildAnswer answer = ask_child(list_gpus_word, timeout, on_slow);
  if (!answer.problem.empty()) return {.problem = "NVML " + answer.problem, .is_silent = true};
  return parse_description(answer.text, files.allowed);
}

std::optional<CudaCount> count_cuda_gpus(Duration timeout) {
  const ChildAnswer answer = ask_child(count_gpus_word, timeout, {});
  if (!answer.problem.empty()) return CudaCount{.problem = "CUDA " + answer.problem};
  for (const std::string& line : split(answer.text, '\n')) {
    if (line == "absent") return std::nullopt;
    const std::vector<std::string> words = split(line, ' ');
    if (words.size() != 3 || words[0] != "cuda") continue;
    if (words[1] != "0") return CudaCount{.problem = "CUDA failed with error " + words[1]};
    const int count = parse_number<int>(words[2]).value_or(0);
    if (count <= 0) return CudaCount{.problem = "CUDA finds no GPU"};
    return CudaCount{std::min(count, protocol::max_workers_per_node)};
  }
  return CudaCount{.problem = "CUDA crashed"};
}

std::string describe_missing_uvm(const GpuInventory& inventory, Duration timeout) {
  const auto can_open = [] { return access("/dev/nvidia-uvm", R_OK | W_OK) == 0; };
  if (inventory.device_files == 0 || can_open()) return {};
  const std::optional<CudaCount> cuda = count_cuda_gpus(timeout);
  if (!cuda || cuda->gpus > 0 || can_open()) return {};
  return cuda->problem + " without /dev/nvidia-uvm, which nvidia-modprobe -u -c 0 makes as root";
}

int print_gpu_list() { print_and_exit(describe_gpus()); }
int print_cuda_count() { print_and_exit(describe_cuda()); }

}  // namespace ddprun
