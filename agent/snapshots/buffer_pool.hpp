#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "agent/process/cgroups.hpp"
#include "rendezvous/base/unique_fd.hpp"

namespace ddprun::snapshots {

// Shared memory that has no name, so it goes with the agent and nothing is left behind.
class Buffer {
 public:
  // Throws std::system_error.
  explicit Buffer(std::uint64_t capacity);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  int descriptor() const { return file_.get(); }
  char* data() const { return data_; }
  std::uint64_t capacity() const { return capacity_; }
  // What the kernel has yet to charge for it.
  std::uint64_t untouched() const;

 private:
  UniqueFd file_;
  std::uint64_t capacity_;
  char* data_ = nullptr;
};

using BufferPointer = std::shared_ptr<Buffer>;

// Lends buffers, and lends them again once nobody holds them: fresh pages cost several times what
// the copy into them does.
class BufferPool {
 public:
  explicit BufferPool(OwnCgroups cgroups) : cgroups_(std::move(cgroups)) {}

  // One for each size, or none; then `problem` says why. A rank gets those that it has had, if it
  // can, and never the agent's own: it must map and pin each that is new to it.
  std::vector<BufferPointer> take(const std::vector<std::uint64_t>& sizes, std::optional<int> rank,
                                  std::string& problem);

  // Frees those that have been idle for a few snapshots.
  void end_round();

 private:
  struct Entry {
    BufferPointer buffer;
    std::optional<int> rank;
    int idle_rounds = 0;

    bool is_idle() const { return buffer.use_count() == 1; }
  };

  BufferPointer reuse(std::uint64_t size, std::optional<int> rank);
  std::uint64_t room() const;

  OwnCgroups cgroups_;
  std::vector<Entry> entries_;
};

}  // namespace ddprun::snapshots
