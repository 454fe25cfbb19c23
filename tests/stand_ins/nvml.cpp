// A stand-in for libnvidia-ml.so.1. STAND_IN_GPUS lists its GPUs between commas: a UUID, a UUID
// with "+MIG-id" for each instance, or "broken". The whole value may instead be "hang" or "crash".
//
// Files in the folder STAND_IN_GPU_STATE say what happens to a GPU: UUID.user.PID holds the bytes
// that a process has on it, UUID.ecc its uncorrected errors, and UUID.xid a code that is reported
// once. With UUID.lost, it has fallen off the bus.

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace {

enum Status {
  success = 0,
  uninitialised = 1,
  invalid = 2,
  not_found = 6,
  too_small = 7,
  timed_out = 10,
  lost = 15
};

struct Device {
  std::string uuid;
  std::vector<Device> instances;
};

std::vector<Device> gpus;
bool initialised = false;

Status pick(std::vector<Device>& devices, unsigned index, Device** device, Status otherwise) {
  if (!initialised) return uninitialised;
  if (index >= devices.size()) return otherwise;
  *device = &devices[index];
  return devices[index].uuid == "broken" ? lost : success;
}

Status give_text(const std::string& text, char* buffer, unsigned length) {
  if (length <= text.size()) return too_small;
  std::memcpy(buffer, text.c_str(), text.size() + 1);
  return success;
}

std::string variable_or(const char* name, const char* otherwise) {
  const char* const value = std::getenv(name);
  return value == nullptr ? otherwise : value;
}

std::filesystem::path state_file(const Device& device, const char* suffix) {
  return variable_or("STAND_IN_GPU_STATE", "/nowhere") + "/" + device.uuid + suffix;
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

using EventSet = std::vector<Device*>;
constexpr unsigned long long xid_event = 8;

}  // namespace

extern "C" {

Status nvmlInit_v2() {
  const char* const variable = std::getenv("STAND_IN_GPUS");
  std::istringstream list(variable == nullptr ? "" : variable);
  while (list.str() == "hang") pause();
  if (list.str() == "crash") std::raise(SIGKILL);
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

Status nvmlDeviceGetHandleByUUID(const char* uuid, Device** device) {
  for (unsigned index = 0; index < gpus.size(); ++index) {
    if (gpus[index].uuid == uuid) return pick(gpus, index, device, invalid);
  }
  return not_found;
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
  if (std::filesystem::exists(state_file(*device, ".lost"))) return lost;
  const bool is_uncorrected_since_load = kind == 1 && counter == 0;
  *count = is_uncorrected_since_load ? number_in(state_file(*device, ".ecc")) : 999;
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
}
