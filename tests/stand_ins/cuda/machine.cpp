#include "machine.hpp"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <utility>

namespace stand_in {
namespace {

constexpr std::size_t arena_bytes = std::size_t{1} << 30;
constexpr std::size_t alignment = 256;

std::vector<std::string> list_in(const char* variable) {
  const char* const value = std::getenv(variable);
  std::istringstream text(value == nullptr ? "" : value);
  std::vector<std::string> entries;
  for (std::string entry; std::getline(text, entry, ',');) entries.push_back(entry);
  return entries;
}

// Addresses are never used twice, and there is a gap after each allocation, for ASan to guard.
struct Arena {
  struct Allocation {
    std::size_t bytes = 0;
    int device = 0;
  };

  char* base = static_cast<char*>(
      mmap(nullptr, arena_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::size_t used = alignment;
  std::map<const char*, Allocation, std::greater<>> allocations;
  int openers = 0;
};

Arena& arena() {
  static Arena& only = *new Arena;
  return only;
}

class OpenMemory {
 public:
  OpenMemory() {
    if (arena().openers++ == 0) mprotect(arena().base, arena_bytes, PROT_READ | PROT_WRITE);
  }
  OpenMemory(const OpenMemory&) = delete;
  OpenMemory& operator=(const OpenMemory&) = delete;
  ~OpenMemory() {
    if (--arena().openers == 0) mprotect(arena().base, arena_bytes, PROT_NONE);
  }
};

}  // namespace

void breach(const std::string& rule) {
  std::fprintf(stderr, "stand-in: breach: %s\n", rule.c_str());
  std::_Exit(99);
}

void require(bool holds, const std::string& rule) {
  if (!holds) breach(rule);
}

bool has_fault(const std::string& name) {
  return std::ranges::count(list_in("STAND_IN_FAULT"), name) > 0;
}

int& current_device() {
  static thread_local int device = 0;
  return device;
}

int& collectives_in_flight() {
  static int count = 0;
  return count;
}

std::string uuid_of(int device) {
  const std::vector<std::string> all = list_in("STAND_IN_GPUS");
  const std::vector<std::string> visible =
      std::getenv("CUDA_VISIBLE_DEVICES") == nullptr ? all : list_in("CUDA_VISIBLE_DEVICES");
  if (device < 0 || device >= std::ssize(visible)) return {};
  return visible[device].starts_with("GPU-") ? visible[device]
                                             : all.at(std::stoul(visible[device]));
}

void* allocate(std::size_t bytes) {
  const std::size_t taken = (bytes / alignment + 2) * alignment;
  if (bytes > arena_bytes || taken > arena_bytes - arena().used) return nullptr;
  char* const memory = arena().base + std::exchange(arena().used, arena().used + taken);
  arena().allocations[memory] = {bytes, current_device()};
  const OpenMemory open;
  std::memset(memory, 0xff, bytes);
  ASAN_POISON_MEMORY_REGION(memory + bytes, taken - bytes);
  return memory;
}

void release(void* memory) {
  const auto allocation = arena().allocations.extract(static_cast<char*>(memory));
  require(!allocation.empty(), "cudaFree of something that is not allocated");
  ASAN_POISON_MEMORY_REGION(memory, allocation.mapped().bytes);
}

bool is_device_memory(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) -
             reinterpret_cast<std::uintptr_t>(arena().base) <
         arena_bytes;
}

void require_device_range(const void* pointer, std::size_t bytes, const std::string& what) {
  if (bytes == 0) return;
  require(is_device_memory(pointer), what + " got a host pointer for a device one");
  const auto* const first = static_cast<const char*>(pointer);
  const auto holder = arena().allocations.lower_bound(first);
  require(
      holder != arena().allocations.end() && first + bytes <= holder->first + holder->second.bytes,
      what + " reaches outside its allocation");
  require(holder->second.device == current_device(), what + " got another device's memory");
}

void enqueue(cudaStream_t stream, const std::string& what, std::function<bool()> step) {
  require(stream != nullptr, what + " uses the default stream");
  require(stream->device == current_device(), what + " was called with the wrong current device");
  require(!stream->has_unsettled_call,
          what + " came before NCCL's last call was polled to its end");
  stream->steps.push_back(std::move(step));
}

void run(cudaStream_t stream, const std::function<bool()>& is_enough) {
  if (stream->steps.empty()) return;
  const OpenMemory open;
  while (!stream->steps.empty() && !is_enough() && stream->steps.front()())
    stream->steps.pop_front();
}

}  // namespace stand_in
