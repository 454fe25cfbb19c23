// A stand-in for libnvidia-ml.so.1. STAND_IN_GPUS lists its GPUs between commas: a UUID, a UUID
// with "+MIG-id" for each instance, or "broken". The whole value may instead be "hang" or "crash".

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum Status {
  success = 0,
  uninitialised = 1,
  invalid = 2,
  not_found = 6,
  too_small = 7,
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
  if (length <= device->uuid.size()) return too_small;
  std::memcpy(uuid, device->uuid.c_str(), device->uuid.size() + 1);
  return success;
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
