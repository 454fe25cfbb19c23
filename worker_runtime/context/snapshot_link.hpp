#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rendezvous/base/unique_fd.hpp"
#include "rendezvous/protocol/snapshot_page.hpp"
#include "worker_runtime/kernels/kernels.hpp"

namespace ddprun::runtime {

// A rank's connection to its agent's snapshots; agent/snapshots/messages.hpp has the messages.
// Everything throws Error.
class SnapshotLink {
 public:
  struct Start {
    std::optional<std::int64_t> step;
    int world_size = 0;
  };
  // Each is this rank's to use until its next message. Equal parts have the same address.
  using Parts = std::vector<std::span<char>>;

  // Waits until the job's nodes have agreed on a snapshot to resume from.
  SnapshotLink(const std::string& address, int rank, ComputeDevice& device);
  SnapshotLink(const SnapshotLink&) = delete;
  SnapshotLink& operator=(const SnapshotLink&) = delete;
  ~SnapshotLink();

  const Start& start() const { return start_; }
  protocol::SnapshotPage& page() const { return *page_; }

  Parts read(int rank);
  // None if this step is to be left out. By `collectives` the agents tell that ranks commit alike.
  Parts reserve(std::int64_t step, const std::vector<std::uint64_t>& sizes,
                std::int64_t collectives, bool is_last);
  void commit(std::int64_t interval);
  void decline(const std::string& why);
  void refuse(const std::string& why);
  // Waits until the agent has stored what was committed.
  void finish();
  // A GPU may still be writing to the parts.
  void leak_parts() { mappings_.clear(); }

 private:
  struct Mapping {
    UniqueFd file;
    std::span<char> memory;
  };

  void send(const std::string& payload);
  std::string receive(std::vector<UniqueFd>& files);
  Parts receive_parts();
  void unmap(const Mapping& mapping);

  ComputeDevice& device_;
  UniqueFd socket_;
  Start start_;
  protocol::SnapshotPage* page_ = nullptr;  // never unmapped, since a thread may watch it
  std::map<ino_t, Mapping> mappings_;
};

}  // namespace ddprun::runtime
