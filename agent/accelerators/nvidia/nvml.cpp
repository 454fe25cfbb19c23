#include "agent/accelerators/nvidia/nvml.hpp"

#include <algorithm>
#include <array>

#include <fmt/core.h>

namespace ddprun {
namespace {

// nvmlFieldValue_t.
struct NvmlField {
  unsigned id = 0;
  unsigned scope = 0;
  long long timestamp = 0;
  long long latency = 0;
  int type = 0;
  int status = Nvml::not_supported;
  alignas(8) unsigned value = 0;  // the first member of a union, and all that these fields use
};
static_assert(sizeof(NvmlField) == 40);

void read_fields(const Nvml& nvml, Nvml::Device device, std::vector<NvmlField>& fields) {
  const int status =
      nvml.call("nvmlDeviceGetFieldValues", device, static_cast<int>(fields.size()), fields.data());
  if (status == Nvml::success) return;
  for (NvmlField& field : fields) field.status = status;
}

// The older call cannot tell a link that sleeps from one that is down, so it comes second.
std::optional<int> count_working_links(const Nvml& nvml, Nvml::Device device, unsigned count) {
  constexpr unsigned link_state_field = 165;
  constexpr unsigned most_links = 64;
  constexpr unsigned inactive = 0;
  std::vector<NvmlField> links(std::min(count, most_links));
  for (unsigned link = 0; link < links.size(); ++link) links[link] = {link_state_field, link};
  read_fields(nvml, device, links);
  int working = 0;
  for (NvmlField& link : links) {
    if (link.status != Nvml::success)
      link.status = nvml.call("nvmlDeviceGetNvLinkState", device, link.scope, &link.value);
    if (link.status == Nvml::success) {
      working += link.value == inactive ? 0 : 1;
    } else if (link.status != Nvml::not_supported) {
      return std::nullopt;
    }
  }
  return working;
}

// nvmlGpuFabricInfo_v3_t. Version 2 lacks the last member, and the first call's record has only
// those from `cluster` to `state`.
struct NvmlFabric {
  unsigned version = 0;
  std::array<unsigned char, 16> cluster{};
  int status = 0;
  unsigned clique = 0;
  unsigned char state = 0;
  unsigned health_mask = 0;
  unsigned char health_summary = 0;
};
static_assert(sizeof(NvmlFabric) == 40);

FabricReading read_fabric(const Nvml& nvml, Nvml::Device device) {
  constexpr unsigned version_3 = 3U << 24 | 40;
  constexpr unsigned version_2 = 2U << 24 | 36;
  NvmlFabric info;
  const auto ask = [&](unsigned version) {
    info = {version};
    return nvml.call("nvmlDeviceGetGpuFabricInfoV", device, &info) == Nvml::success;
  };
  if (!ask(version_3) && !ask(version_2) &&
      nvml.call("nvmlDeviceGetGpuFabricInfo", device, info.cluster.data()) != Nvml::success) {
    return {};
  }
  constexpr int unsupported = 0;
  constexpr int completed = 3;
  if (info.state == unsupported) return {};
  if (info.state != completed) return {FabricReading::State::joining};
  if (info.status == Nvml::not_supported) return {};
  if (info.status != Nvml::success) return {FabricReading::State::failed};

  // Each flag of the mask has two bits, of which the value 1 means that it holds.
  const auto holds = [&](int shift) { return (info.health_mask >> shift & 3) == 1; };
  constexpr int degraded_bandwidth = 0;
  constexpr int unhealthy_route = 4;
  constexpr int summary_unhealthy = 2;
  constexpr int summary_limited = 3;
  return {.state = FabricReading::State::joined,
          .is_unhealthy = info.health_summary == summary_unhealthy || holds(unhealthy_route),
          .is_limited = info.health_summary == summary_limited || holds(degraded_bandwidth)};
}

}  // namespace

std::string Nvml::failure_text(int status) {
  const char* meaning = "";
  switch (status) {
    case no_permission: meaning = ": this user may not open the GPUs' device files"; break;
    case driver_not_loaded: meaning = ": the driver is not loaded"; break;
    case gpu_is_lost: meaning = ": a GPU has fallen off the bus"; break;
    case reset_required: meaning = ": a GPU needs a reset"; break;
    case 18: meaning = ": its version differs from that of the loaded driver"; break;
    case no_gpu_found: meaning = ": it finds no GPU"; break;
    default: break;
  }
  return fmt::format("NVML failed with code {}{}", status, meaning);
}

std::string Nvml::pci_address(Device device) const {
  struct {
    std::array<char, 16> legacy_id;
    unsigned domain, bus, slot, device_id, subsystem_id;
    std::array<char, 32> id;
  } info{};
  if (call("nvmlDeviceGetPciInfo_v3", device, &info) != success) return {};
  return fmt::format("{:04x}:{:02x}:{:02x}.0", info.domain, info.bus, info.slot);
}

std::vector<GpuProcess> Nvml::processes(Device device) const {
  struct Info {
    unsigned pid;
    unsigned long long used_memory;
    unsigned gpu_instance, compute_instance;
  };
  constexpr unsigned long long not_available = ~0ULL;
  std::array<Info, 256> infos{};
  auto count = static_cast<unsigned>(infos.size());
  std::vector<GpuProcess> found;
  if (call("nvmlDeviceGetComputeRunningProcesses_v2", device, &count, infos.data()) != success)
    return found;
  for (unsigned at = 0; at < count && at < infos.size(); ++at) {
    found.push_back({static_cast<int>(infos[at].pid),
                     infos[at].used_memory == not_available ? 0 : infos[at].used_memory});
  }
  return found;
}

GpuReading Nvml::read_health(Device device) const {
  if (device == nullptr) return {.is_lost = true};
  GpuReading reading;
  constexpr int uncorrected_errors = 1;
  constexpr int volatile_counter = 0;
  unsigned long long errors = 0;
  const int ecc_status =
      call("nvmlDeviceGetTotalEccErrors", device, uncorrected_errors, volatile_counter, &errors);
  if (ecc_status == success) reading.ecc_errors = errors;

  constexpr unsigned recovery_action_field = 230;
  constexpr unsigned link_count_field = 91;
  std::vector<NvmlField> fields{{recovery_action_field}, {link_count_field}};
  read_fields(*this, device, fields);
  const NvmlField& action = fields.front();
  const NvmlField& links = fields.back();
  if (ecc_status == gpu_is_lost || action.status == gpu_is_lost) return {.is_lost = true};
  constexpr int reset_action = 1;
  if (action.status == success) {
    reading.recovery_action = static_cast<int>(action.value);
  } else if (ecc_status == reset_required || action.status == reset_required) {
    reading.recovery_action = reset_action;
  }
  if (links.status == success && links.value > 0)
    reading.working_links = count_working_links(*this, device, links.value);

  if (unsigned corrected = 0, uncorrected = 0, pending = 0, failed = 0;
      call("nvmlDeviceGetRemappedRows", device, &corrected, &uncorrected, &pending, &failed) ==
      success) {
    reading.remapping_is_pending = pending != 0;
    reading.remapping_has_failed = failed != 0;
  }
  reading.fabric = read_fabric(*this, device);
  // Of kernels, and of memory traffic.
  if (std::array<unsigned, 2> rates{};
      call("nvmlDeviceGetUtilizationRates", device, rates.data()) == success)
    reading.busy_percent = static_cast<int>(rates.front());
  // Total, free and used.
  if (std::array<unsigned long long, 3> bytes{};
      call("nvmlDeviceGetMemoryInfo", device, bytes.data()) == success)
    reading.used_memory = bytes.back();
  if (unsigned long long reasons = 0;
      call("nvmlDeviceGetCurrentClocksEventReasons", device, &reasons) == success ||
      call("nvmlDeviceGetCurrentClocksThrottleReasons", device, &reasons) == success) {
    reading.clock_reasons = reasons;
  }
  return reading;
}

std::vector<Nvml::Device> Nvml::devices(unsigned count) const {
  std::vector<Device> found;
  for (unsigned index = 0; index < count; ++index) {
    Device device = nullptr;
    const int status = call("nvmlDeviceGetHandleByIndex_v2", index, &device);
    if (status != no_permission) found.push_back(status == success ? device : nullptr);
  }
  return found;
}

std::vector<Nvml::Device> Nvml::mig_instances(Device device) const {
  unsigned enabled = 0;
  unsigned pending = 0;
  unsigned slots = 0;
  if (call("nvmlDeviceGetMigMode", device, &enabled, &pending) != success || enabled == 0 ||
      call("nvmlDeviceGetMaxMigDeviceCount", device, &slots) != success) {
    return {};
  }
  std::vector<Device> found;
  for (unsigned slot = 0; slot < slots; ++slot) {
    Device instance = nullptr;
    if (call("nvmlDeviceGetMigDeviceHandleByIndex", device, slot, &instance) == success)
      found.push_back(instance);
  }
  return found;
}

}  // namespace ddprun
