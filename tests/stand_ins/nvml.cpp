// A stand-in for libnvidia-ml.so.1. STAND_IN_GPUS lists its GPUs between commas: a UUID, a UUID
// with "+MIG-id" for each instance, "broken", or "withheld". The whole value may instead be "hang"
// or "crash".
//
// Files in the folder STAND_IN_GPU_STATE say what happens meanwhile:
//
//   wedged          every call that would reach the driver waits until the file is gone
//   status          the code with which NVML fails to start
//   UUID.lost       the GPU has fallen off the bus
//   UUID.user.PID   the bytes that a process has on it
//   UUID.xid        a code that is reported once
//   UUID.ecc        its uncorrected errors
//   UUID.action     its recovery action, which drivers before 570 do not tell
//   UUID.rows       whether a remapping is pending, and whether one has failed: "1 0"
//   UUID.links      the state of each NVLink: "1 1 2 0"
//   UUID.fabric     the state, status, health mask and summary of its fabric: "3 0 0 1"
//   UUID.clocks     the reasons for its clocks, in decimal
//
// Under the name libcuda.so.1 it also answers the two calls with which ddprun gets a second
// opinion. The files "cuda_status" and "cuda_count" hold their answers.

#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace {

enum Status : int {
  success = 0,
  uninitialised = 1,
  invalid = 2,
  not_supported = 3,
  no_permission = 4,
  not_found = 6,
  too_small = 7,
  timed_out = 10,
  lost = 15,
  wrong_version = 25
};

struct Device {
  std::string uuid;
  std::vector<Device> instances;
};

std::vector<Device> gpus;
bool initialised = false;

Status give_text(const std::string& text, char* buffer, unsigned length) {
  if (length <= text.size()) return too_small;
  std::memcpy(buffer, text.c_str(), text.size() + 1);
  return success;
}

std::string variable_or(const char* name, const char* otherwise) {
  const char* const value = std::getenv(name);
  return value == nullptr ? otherwise : value;
}

std::filesystem::path state_file(const std::string& name) {
  return variable_or("STAND_IN_GPU_STATE", "/nowhere") + "/" + name;
}

std::filesystem::path state_file(const Device& device, const char* suffix) {
  return state_file(device.uuid + suffix);
}

bool is_lost(const Device& device) {
  return device.uuid == "broken" || std::filesystem::exists(state_file(device, ".lost"));
}

bool is_driver_before(int version) {
  return std::stoi(variable_or("STAND_IN_DRIVER", "580")) < version;
}

void wait_while_wedged() {
  while (std::filesystem::exists(state_file("wedged")))
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

Status pick(std::vector<Device>& devices, unsigned index, Device** device, Status otherwise) {
  if (!initialised) return uninitialised;
  if (index >= devices.size()) return otherwise;
  if (devices[index].uuid == "withheld") return no_permission;
  *device = &devices[index];
  return is_lost(devices[index]) ? lost : success;
}

std::vector<unsigned> numbers_in(const std::filesystem::path& path) {
  std::ifstream file(path);
  return {std::istream_iterator<unsigned>(file), {}};
}

unsigned long long number_in(const std::filesystem::path& path) {
  unsigned long long number = 0;
  std::ifstream(path) >> number;
  return number;
}

struct ProcessInfo {
  unsigned pid;
  unsigned long long used_memory;
  unsigned gpu_instance;
  unsigned compute_instance;
};

struct EventData {
  Device* device;
  unsigned long long type;
  unsigned long long data;
  unsigned gpu_instance;
  unsigned compute_instance;
};

struct FieldValue {
  unsigned id;
  unsigned scope;
  long long timestamp;
  long long latency;
  int type;
  Status status;
  unsigned long long value;
};

Status read_field(const Device& device, FieldValue& field) {
  constexpr unsigned link_count = 91;
  constexpr unsigned link_state = 165;
  constexpr unsigned recovery_action = 230;
  const std::vector<unsigned> links = numbers_in(state_file(device, ".links"));
  if (field.id == recovery_action && !is_driver_before(570)) {
    field.value = number_in(state_file(device, ".action"));
  } else if (field.id == link_count && !links.empty()) {
    field.value = links.size();
  } else if (field.id == link_state && field.scope < links.size() && !is_driver_before(525)) {
    field.value = links[field.scope];
  } else {
    // A caller that ignores the status gets nonsense.
    field.value = 999;
    return not_supported;
  }
  return success;
}

struct FabricInfo {
  unsigned version;
  std::array<unsigned char, 16> cluster;
  unsigned status;
  unsigned clique;
  unsigned char state;
  unsigned health_mask;
  unsigned char health_summary;  // from version 3
};

using EventSet = std::vector<Device*>;
constexpr unsigned long long xid_event = 8;

}  // namespace

extern "C" {

Status nvmlInit_v2() {
  const char* const variable = std::getenv("STAND_IN_GPUS");
  std::istringstream list(variable == nullptr ? "" : variable);
  while (list.str() == "hang") pause();
  if (list.str() == "crash") std::raise(SIGKILL);
  wait_while_wedged();
  if (const auto status = number_in(state_file("status"))) return static_cast<Status>(status);
  if (initialised) return success;
  for (std::string entry; std::getline(list, entry, ',');) {
    std::istringstream parts(entry);
    Device& gpu = gpus.emplace_back();
    std::getline(parts, gpu.uuid, '+');
    for (std::string id; std::getline(parts, id, '+');) gpu.instances.push_back({id, {}});
  }
  initialised = true;
  return success;
}

Status nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpus.size();
  return initialised ? success : uninitialised;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Device** device) {
  return pick(gpus, index, device, invalid);
}

Status nvmlDeviceGetUUID(Device* device, char* uuid, unsigned length) {
  return give_text(device->uuid, uuid, length);
}

Status nvmlDeviceGetName(Device* /*device*/, char* name, unsigned length) {
  return give_text("Stand-in GPU", name, length);
}

Status nvmlSystemGetDriverVersion(char* version, unsigned length) {
  return give_text(variable_or("STAND_IN_DRIVER", "580.65.06"), version, length);
}

Status nvmlSystemGetCudaDriverVersion(int* version) {
  *version = 13000;
  return success;
}

Status nvmlDeviceGetTotalEccErrors(Device* device, int kind, int counter,
                                   unsigned long long* count) {
  wait_while_wedged();
  if (is_lost(*device)) return lost;
  const bool is_uncorrected_since_load = kind == 1 && counter == 0;
  *count = is_uncorrected_since_load ? number_in(state_file(*device, ".ecc")) : 999;
  return success;
}

Status nvmlDeviceGetUtilizationRates(Device* device, unsigned* rates) {
  if (is_lost(*device)) return lost;
  rates[0] = static_cast<unsigned>(number_in(state_file(*device, ".busy")));
  rates[1] = 0;
  return success;
}

Status nvmlDeviceGetMemoryInfo(Device* device, unsigned long long* bytes) {
  if (is_lost(*device)) return lost;
  bytes[0] = 80ULL << 30;
  bytes[2] = number_in(state_file(*device, ".used"));
  bytes[1] = bytes[0] - bytes[2];
  return success;
}

Status nvmlDeviceGetFieldValues(Device* device, int count, FieldValue* fields) {
  for (int at = 0; at < count; ++at)
    fields[at].status = is_lost(*device) ? lost : read_field(*device, fields[at]);
  return success;
}

Status nvmlDeviceGetNvLinkState(Device* device, unsigned link, unsigned* is_active) {
  const std::vector<unsigned> links = numbers_in(state_file(*device, ".links"));
  if (link >= links.size()) return not_supported;
  *is_active = links[link] == 1 ? 1 : 0;
  return success;
}

Status nvmlDeviceGetRemappedRows(Device* device, unsigned* corrected, unsigned* uncorrected,
                                 unsigned* is_pending, unsigned* has_failed) {
  const std::vector<unsigned> flags = numbers_in(state_file(*device, ".rows"));
  if (flags.size() != 2) return not_supported;
  *corrected = *uncorrected = 1;
  *is_pending = flags[0];
  *has_failed = flags[1];
  return success;
}

Status nvmlDeviceGetGpuFabricInfoV(Device* device, FabricInfo* info) {
  const bool is_version_3 = info->version == (3U << 24 | 40) && !is_driver_before(580);
  if (!is_version_3 && info->version != (2U << 24 | 36)) return wrong_version;
  const std::vector<unsigned> values = numbers_in(state_file(*device, ".fabric"));
  if (values.size() != 4) return not_supported;
  info->state = values[0];
  info->status = values[1];
  info->health_mask = values[2];
  if (is_version_3) info->health_summary = values[3];
  return success;
}

Status nvmlDeviceGetCurrentClocksEventReasons(Device* device, unsigned long long* reasons) {
  *reasons = number_in(state_file(*device, ".clocks"));
  return success;
}

Status nvmlDeviceGetComputeRunningProcesses_v2(Device* device, unsigned* count,
                                               ProcessInfo* infos) {
  const std::filesystem::path stem = state_file(*device, ".user");
  const unsigned room = *count;
  *count = 0;
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(stem.parent_path(), ignored)) {
    if (file.path().stem() != stem.filename() || ++*count > room) continue;
    const auto pid = static_cast<unsigned>(std::stoul(file.path().extension().string().substr(1)));
    infos[*count - 1] = {pid, number_in(file.path()), ~0U, ~0U};
  }
  return *count > room ? too_small : success;
}

Status nvmlEventSetCreate(EventSet** set) {
  static EventSet only;
  *set = &only;
  return success;
}

Status nvmlDeviceRegisterEvents(Device* device, unsigned long long types, EventSet* set) {
  if (types != xid_event && is_driver_before(570)) return not_supported;
  if ((types & xid_event) != 0) set->push_back(device);
  return success;
}

Status nvmlEventSetWait_v2(EventSet* set, EventData* event, unsigned milliseconds) {
  for (unsigned waited = 0; waited < milliseconds; waited += 5) {
    for (Device* device : *set) {
      *event = {device, xid_event, number_in(state_file(*device, ".xid")), ~0U, ~0U};
      if (event->data != 0 && std::filesystem::remove(state_file(*device, ".xid"))) return success;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return timed_out;
}

// GPU N is at 0000:1N:00.0.
Status nvmlDeviceGetPciInfo_v3(Device* device, unsigned* info) {
  constexpr int bus_word = 5;
  constexpr std::size_t info_bytes = 68;
  std::memset(info, 0, info_bytes);
  info[bus_word] = 0x10 + (device - gpus.data());
  return success;
}

Status nvmlDeviceGetMigMode(Device* device, unsigned* current, unsigned* pending) {
  *current = *pending = device->instances.empty() ? 0 : 1;
  return success;
}

Status nvmlDeviceGetMaxMigDeviceCount(Device* /*device*/, unsigned* count) {
  *count = 7;
  return success;
}

Status nvmlDeviceGetMigDeviceHandleByIndex(Device* device, unsigned index, Device** instance) {
  return pick(device->instances, index, instance, not_found);
}

// NOLINTBEGIN(readability-identifier-naming)
int cuInit(unsigned /*flags*/) { return static_cast<int>(number_in(state_file("cuda_status"))); }

int cuDeviceGetCount(int* count) {
  *count = static_cast<int>(number_in(state_file("cuda_count")));
  return 0;
}
// NOLINTEND(readability-identifier-naming)
}
