#include "agent/snapshots/buffer_pool.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include <fmt/core.h>

#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun::snapshots {
namespace {

// Sizes that differ a little from step to step share a buffer.
constexpr std::uint64_t granule = std::uint64_t{64} << 10;

std::uint64_t capacity_for(std::uint64_t size) { return (size / granule + 1) * granule; }

std::uint64_t less(std::uint64_t from, std::uint64_t amount) {
  return from - std::min(from, amount);
}

}  // namespace

Buffer::Buffer(std::uint64_t capacity)
    : file_(open_in_memory("ddprun-snapshot")), capacity_(capacity) {
  void* mapped = MAP_FAILED;
  if (file_ && ftruncate(file_.get(), static_cast<off_t>(capacity)) == 0)
    mapped = mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (mapped == MAP_FAILED)
    throw std::system_error(errno, std::generic_category(), "cannot make shared memory");
  data_ = static_cast<char*>(mapped);
  madvise(data_, capacity, MADV_DONTDUMP);
}

// Emptying it frees the memory even while workers have it mapped.
Buffer::~Buffer() {
  munmap(data_, capacity_);
  [[maybe_unused]] const int ignored = ftruncate(file_.get(), 0);
}

std::uint64_t Buffer::untouched() const {
  struct stat status{};
  fstat(file_.get(), &status);
  return less(capacity_, static_cast<std::uint64_t>(status.st_blocks) * 512);
}

BufferPointer BufferPool::reuse(std::uint64_t size, std::optional<int> rank) {
  Entry* best = nullptr;
  for (Entry& entry : entries_) {
    const std::uint64_t capacity = entry.buffer->capacity();
    const bool fits = capacity >= size && capacity <= size + size / 8 + 2 * granule;
    if (fits && entry.is_idle() && entry.rank.has_value() == rank.has_value() &&
        (best == nullptr || entry.rank == rank)) {
      best = &entry;
    }
  }
  if (best == nullptr) return nullptr;
  *best = {best->buffer, rank};
  return best->buffer;
}

std::uint64_t BufferPool::room() const {
  std::uint64_t left = memory_headroom(cgroups_);
  for (const Entry& entry : entries_) left = less(left, entry.buffer->untouched());
  return left;
}

std::vector<BufferPointer> BufferPool::take(const std::vector<std::uint64_t>& sizes,
                                            std::optional<int> rank, std::string& problem) {
  std::vector<BufferPointer> buffers;
  std::uint64_t needed = 0;
  for (const std::uint64_t size : sizes) {
    if (!buffers.emplace_back(reuse(size, rank))) needed += capacity_for(size);
  }
  if (needed == 0) return buffers;
  if (needed > room()) std::erase_if(entries_, [](const Entry& entry) { return entry.is_idle(); });
  if (const std::uint64_t left = room(); needed > left) {
    problem = fmt::format("it needs {} more memory, and {} can be spared", size_text(needed),
                          size_text(left));
    return {};
  }
  try {
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      if (buffers[index]) continue;
      buffers[index] = std::make_shared<Buffer>(capacity_for(sizes[index]));
      entries_.push_back({buffers[index], rank});
    }
  } catch (const std::system_error& error) {
    problem = error.what();
    return {};
  }
  return buffers;
}

void BufferPool::end_round() {
  for (Entry& entry : entries_) entry.idle_rounds = entry.is_idle() ? entry.idle_rounds + 1 : 0;
  std::erase_if(entries_, [](const Entry& entry) { return entry.idle_rounds > 3; });
}

}  // namespace ddprun::snapshots
