// The CUDA runtime's devices and memory. The fault old-driver fails as a driver does that is older
// than the toolkit.

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <set>

#include "machine.hpp"

using namespace stand_in;

namespace {

constexpr std::size_t total_memory = std::size_t{80} << 30;

std::set<int>& devices_with_context() {
  static auto& devices = *new std::set<int>;
  return devices;
}

// By their ends.
std::map<const char*, const char*>& pinned_blocks() {
  static auto& blocks = *new std::map<const char*, const char*>;
  return blocks;
}

bool is_pinned(const void* pointer) {
  const auto block = pinned_blocks().upper_bound(static_cast<const char*>(pointer));
  return block != pinned_blocks().end() && block->second <= pointer;
}

void copy_strictly(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                   cudaStream_t stream) {
  const bool is_upload = kind == cudaMemcpyHostToDevice;
  require(is_upload || kind == cudaMemcpyDeviceToHost, "cudaMemcpyAsync has an unexpected kind");
  require_device_range(is_upload ? to : from, bytes, "cudaMemcpyAsync");
  require(!is_device_memory(is_upload ? from : to),
          "cudaMemcpyAsync got a device pointer for a host one");
  require(stream->steps.empty() || is_pinned(is_upload ? from : to),
          "a copy of pageable memory waits for its stream, with no deadline");
  if (!is_upload) std::memset(to, 0xff, bytes);
  enqueue(stream, "cudaMemcpyAsync", [=] { return std::memcpy(to, from, bytes) != nullptr; });
}

// Pageable memory is read at once, and written before the call returns.
void copy_leniently(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  const auto is_pageable = [](const void* at) { return !is_device_memory(at) && !is_pinned(at); };
  if (is_pageable(from)) {
    const std::string staged(static_cast<const char*>(from), bytes);
    enqueue(stream, "a copy", [=] { return staged.copy(static_cast<char*>(to), bytes) == bytes; });
  } else {
    enqueue(stream, "a copy", [=] { return std::memmove(to, from, bytes) != nullptr; });
  }
  if (is_pageable(to)) synchronize(resolve(stream), "a copy");
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  if (void* const real = dlsym(RTLD_NEXT, "cudaGetErrorString"))
    return reinterpret_cast<decltype(&cudaGetErrorString)>(real)(error);
  switch (error) {
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    default: return "unknown error";
  }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = has_fault("old-driver") ? CUDART_VERSION - 1000 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return has_fault("old-driver") ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  const Call call;
  if (has_fault("old-driver")) return cudaErrorInsufficientDriver;
  if (!devices_with_context().contains(device) && uuid_of(device).empty())
    return cudaErrorInvalidDevice;
  current_device() = device;
  devices_with_context().insert(device);
  return cudaSuccess;
}

// The driver's, but only the runtime knows.
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  const Call call;
  *flags = 0;
  *is_active = static_cast<int>(devices_with_context().count(device));
  return 0;
}

// An H100's.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.totalGlobalMem = total_memory,
                 .sharedMemPerBlock = 48 << 10,
                 .warpSize = 32,
                 .maxThreadsPerBlock = 1024,
                 .maxThreadsDim = {1024, 1024, 64},
                 .maxGridSize = {INT32_MAX, 65535, 65535},
                 .major = 9,
                 .multiProcessorCount = 132,
                 .maxThreadsPerMultiProcessor = 2048};
  std::string digits = uuid_of(device).substr(4);
  std::erase(digits, '-');
  for (std::size_t at = 0; at < sizeof(properties->uuid.bytes); ++at)
    properties->uuid.bytes[at] =
        static_cast<char>(std::stoi(digits.substr(2 * at, 2), nullptr, 16));
  std::string("Stand-in GPU").copy(properties->name, sizeof(properties->name));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*device*/) {
  *value = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int room, int device) {
  std::snprintf(text, room, "0000:%02x:00.0", 0x10 + device);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = total_memory;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const Call call;
  devices_with_context().insert(current_device());
  *memory = has_fault("out-of-memory") ? nullptr : allocate(bytes);
  return *memory == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  const Call call;
  if (memory == nullptr) return cudaSuccess;
  require_if_strict(collectives_in_flight() == 0,
                    "cudaFree waits for a collective, with no deadline");
  if (!is_strict()) synchronize(nullptr, "cudaFree");
  release(memory);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  const Call call;
  char* const block = new char[bytes + 1];
  pinned_blocks()[block + bytes] = block;
  *memory = block;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* /*memory*/) { return cudaSuccess; }

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  const Call call;
  require(!is_pinned(memory), "cudaHostRegister got memory that is pinned already");
  pinned_blocks()[static_cast<char*>(memory) + bytes] = static_cast<char*>(memory);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  const Call call;
  require(std::erase_if(pinned_blocks(),
                        [=](const auto& block) { return block.second == memory; }) == 1,
          "cudaHostUnregister got memory that is not pinned");
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Call call;
  *attributes = {.type = cudaMemoryTypeUnregistered, .device = current_device()};
  if (is_pinned(pointer)) attributes->type = cudaMemoryTypeHost;
  if (is_device_memory(pointer)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  const Call call;
  require_device_range(memory, bytes, "cudaMemsetAsync");
  enqueue(stream, "cudaMemsetAsync", [=] { return std::memset(memory, value, bytes) != nullptr; });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Call call;
  if (is_strict()) {
    copy_strictly(to, from, bytes, kind, stream);
  } else {
    copy_leniently(to, from, bytes, stream);
  }
  return cudaSuccess;
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
