#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/snapshots/messages.hpp"

namespace ddprun::snapshots {

// Which node has which pieces, from their inventories.
class Catalogue {
 public:
  struct Place {
    int node = 0;
    bool is_on_disk = false;
  };
  struct Choice {
    std::optional<Id> id;
    int world_size = 0;
    bool gave_way = false;
  };

  void add(const Inventory& inventory);
  // That node could not deliver the piece.
  void strike(const Id& id, int rank, int node) { snapshots_[id].struck[rank].insert(node); }

  // The newest snapshot that has every rank's piece somewhere, unless that is distrusted.
  Choice choose() const;
  // The best source for a node: its own memory, another's, its own disk, another's.
  std::optional<Place> locate(const Id& id, int rank, int node) const;

  int last_generation() const {
    return snapshots_.empty() ? 0 : snapshots_.rbegin()->first.generation;
  }
  // Empty unless a disk has, or may have, a snapshot that starting from nothing would lose.
  std::string objection_to_fresh_start() const;

 private:
  struct Snapshot {
    int world_size = 0;
    bool is_sealed = false;
    std::map<int, RankSet> in_memory;  // by node
    std::map<int, RankSet> on_disk;
    std::map<int, std::set<int>> struck;  // by rank

    std::optional<int> holder(const std::map<int, RankSet>& among, int rank, int preferred) const;
    std::vector<int> missing() const;
  };

  std::map<Id, Snapshot> snapshots_;
  std::optional<std::int64_t> distrusted_;
  std::string disk_problem_;
};

}  // namespace ddprun::snapshots
