// The part of the CUDA runtime that ddprun calls. What could block for ever is left out, so a call
// of cudaStreamSynchronize does not link.

#include <cstring>
#include <deque>
#include <utility>

#include "machine.hpp"

using namespace stand_in;

struct CUevent_st {  // NOLINT(readability-identifier-naming)
  struct Mark {
    cudaStream_t stream = nullptr;
    bool was_asked = false;
    std::optional<std::chrono::steady_clock::time_point> reached_at;

    bool pursue() const {
      if (!reached_at) run(stream, [this] { return reached_at.has_value(); });
      return reached_at.has_value();
    }
  };

  int device = current_device();
  std::shared_ptr<Mark> mark;
};

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    default: return "unknown error";
  }
}

cudaError_t cudaSetDevice(int device) {
  if (uuid_of(device).empty()) return cudaErrorInvalidDevice;
  current_device() = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  std::string digits = uuid_of(device).substr(4);
  std::erase(digits, '-');
  for (std::size_t at = 0; at < sizeof(properties->uuid.bytes); ++at)
    properties->uuid.bytes[at] =
        static_cast<char>(std::stoi(digits.substr(2 * at, 2), nullptr, 16));
  std::string("Stand-in GPU").copy(properties->name, sizeof(properties->name));
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = has_fault("out-of-memory") ? nullptr : allocate(bytes);
  return *memory == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  require(collectives_in_flight() == 0, "cudaFree waits for a collective, with no deadline");
  release(memory);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  require_device_range(memory, bytes, "cudaMemsetAsync");
  enqueue(stream, "cudaMemsetAsync", [=] { return std::memset(memory, value, bytes) != nullptr; });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const bool is_upload = kind == cudaMemcpyHostToDevice;
  require(is_upload || kind == cudaMemcpyDeviceToHost, "cudaMemcpyAsync has an unexpected kind");
  require_device_range(is_upload ? to : from, bytes, "cudaMemcpyAsync");
  require(!is_device_memory(is_upload ? from : to),
          "cudaMemcpyAsync got a device pointer for a host one");
  require(stream->steps.empty(),
          "a copy of pageable memory waits for its stream, with no deadline");
  if (!is_upload) std::memset(to, 0xff, bytes);
  enqueue(stream, "cudaMemcpyAsync", [=] { return std::memcpy(to, from, bytes) != nullptr; });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// Streams are never freed, since their events may still point to them.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  static auto& streams = *new std::deque<CUstream_st>;
  require(flags == cudaStreamNonBlocking, "a stream synchronises with the default stream");
  *stream = &streams.emplace_back(CUstream_st{current_device()});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  stream->device = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (has_fault("illegal-address")) return cudaErrorIllegalAddress;
  if (stream->steps.empty()) return cudaSuccess;
  run(stream, [] { return false; });
  return cudaErrorNotReady;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  require(event->device == stream->device, "an event and its stream are on different devices");
  event->mark = std::make_shared<CUevent_st::Mark>(CUevent_st::Mark{stream});
  enqueue(stream, "cudaEventRecord", [mark = event->mark] {
    mark->reached_at = std::chrono::steady_clock::now();
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  require(event->mark != nullptr, "a stream waits for an event that was never recorded");
  enqueue(stream, "cudaStreamWaitEvent", [mark = event->mark] { return mark->pursue(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  require(event->mark != nullptr, "an event that was never recorded is queried");
  const bool was_asked = std::exchange(event->mark->was_asked, true);
  return was_asked && event->mark->pursue() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto began = start->mark->reached_at;
  const auto ended = end->mark->reached_at;
  if (!began || !ended) breach("an event's time is read before it has completed");
  *milliseconds = std::chrono::duration<float, std::milli>(*ended - *began).count();
  return cudaSuccess;
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
