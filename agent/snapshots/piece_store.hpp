#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "agent/snapshots/buffer_pool.hpp"
#include "agent/snapshots/manifest.hpp"

namespace ddprun::snapshots {

// XXH3's 128 bits, in hex.
std::string digest_of(std::string_view bytes);

// Nothing writes to a part once it has a name, so any thread may read it.
struct Part {
  PartName name;
  BufferPointer buffer;

  std::string_view bytes() const { return {buffer->data(), name.size}; }
};

using PartPointer = std::shared_ptr<const Part>;

struct Piece {
  Manifest manifest;
  std::vector<PartPointer> parts;
  bool is_copy = false;  // of another node's rank
};

// The pieces that a node has in memory: its own ranks', and copies of other nodes'.
class PieceStore {
 public:
  explicit PieceStore(OwnCgroups cgroups) : pool_(std::move(cgroups)) {}

  // As BufferPool::take. When memory is short, what is older than `newest_whole` makes room.
  std::vector<BufferPointer> allocate(const std::vector<std::uint64_t>& sizes,
                                      std::optional<int> rank, std::string& problem);
  // Buffers for the parts of these pieces that are not here yet, and the parts that are.
  struct Gap {
    std::vector<Part> missing;
    std::vector<PartPointer> present;
    std::string problem;
  };
  Gap gap_for(const std::vector<Manifest>& manifests);

  // Adds the pieces, once the missing parts' buffers have their bytes. A part that has an equal
  // here by now gives its buffer back.
  void fill(Gap gap, const std::vector<Manifest>& manifests,
            const std::function<bool(int rank)>& is_own);

  const Piece* find(const Id& id, int rank) const;
  std::vector<Piece> pieces_of(const Id& id) const;
  std::vector<Holding> holdings() const;

  void drop_if(const std::function<bool(const Id&)>& is_unwanted);
  void drop(const Id& id, int rank);
  // Drops the later snapshots of this one's generation, and any piece of them that is still to
  // come.
  void close_after(const Id& id);
  void set_newest_whole(const Id& id) { newest_whole_ = id; }
  void end_round() { pool_.end_round(); }

 private:
  bool is_closed(const Id& id) const {
    return closed_after_ && id.generation == closed_after_->generation && id > *closed_after_;
  }

  BufferPool pool_;
  std::map<Id, std::map<int, Piece>> snapshots_;
  std::map<std::string, std::weak_ptr<const Part>> parts_;  // by digest
  Id newest_whole_;
  std::optional<Id> closed_after_;
};

}  // namespace ddprun::snapshots
