#pragma once

#include <atomic>
#include <cstdint>

namespace ddprun::protocol {

// Shared by an agent and one rank, so that a step without a snapshot costs no system call.
struct SnapshotPage {
  static constexpr std::int64_t hold = -1;      // wait at the next commit, until `stop` changes
  static constexpr std::int64_t released = -2;  // the rank has been asked to end

  std::atomic<std::int64_t> step;  // the only one that the rank writes, before it reads `stop`
  // A snapshot is due whenever `step - base` is a multiple of `interval`.
  std::atomic<std::int64_t> base;
  std::atomic<std::int64_t> interval;
  std::atomic<std::int64_t> stop;  // 0, one of the above, or the step at which to save and wait
};

}  // namespace ddprun::protocol
