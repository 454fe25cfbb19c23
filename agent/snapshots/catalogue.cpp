#include "agent/snapshots/catalogue.hpp"

#include <algorithm>
#include <ranges>

#include <fmt/core.h>

#include "rendezvous/base/formatting.hpp"

namespace ddprun::snapshots {

void Catalogue::add(const Inventory& inventory) {
  for (const Holding& holding : inventory.holdings) {
    Snapshot& snapshot = snapshots_[holding.id];
    snapshot.world_size = std::max(snapshot.world_size, holding.world_size);
    snapshot.is_sealed = snapshot.is_sealed || holding.is_sealed;
    (holding.is_on_disk ? snapshot.on_disk : snapshot.in_memory)[inventory.node_rank] =
        holding.ranks;
  }
  distrusted_ = std::max(distrusted_, inventory.distrusted);
  if (!inventory.disk_problem.empty())
    disk_problem_ = fmt::format("on {}, {}", inventory.host, inventory.disk_problem);
}

std::optional<int> Catalogue::Snapshot::holder(const std::map<int, RankSet>& among, int rank,
                                               int preferred) const {
  const auto failed = struck.find(rank);
  const auto has_it = [&](const auto& entry) {
    return (failed == struck.end() || !failed->second.contains(entry.first)) &&
           std::ranges::any_of(entry.second.ranges, [&](RankSet::Range range) {
             return range.first <= rank && rank <= range.last;
           });
  };
  auto found = among.find(preferred);
  if (found == among.end() || !has_it(*found)) found = std::ranges::find_if(among, has_it);
  return found == among.end() ? std::nullopt : std::optional(found->first);
}

std::vector<int> Catalogue::Snapshot::missing() const {
  // At each rank, how many more ranges have begun than ended.
  std::map<int, int> changes;
  for (const auto* const place : {&in_memory, &on_disk}) {
    for (const RankSet& ranks : *place | std::views::values) {
      for (const RankSet::Range range : ranks.ranges) {
        ++changes[range.first];
        --changes[range.last + 1];
      }
    }
  }
  std::vector<int> ranks;
  int holders = 0;
  for (int rank = 0; rank < world_size; ++rank) {
    if (const auto change = changes.find(rank); change != changes.end()) holders += change->second;
    if (holders == 0 ||
        (struck.contains(rank) && !holder(in_memory, rank, 0) && !holder(on_disk, rank, 0))) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

Catalogue::Choice Catalogue::choose() const {
  Choice choice;
  for (const auto& [id, snapshot] : snapshots_ | std::views::reverse) {
    if (snapshot.world_size == 0 || !snapshot.missing().empty()) continue;
    if (choice.id && id.step >= choice.id->step) continue;
    choice = {id, snapshot.world_size, choice.id.has_value()};
    if (!distrusted_ || id.step < *distrusted_) break;
  }
  return choice;
}

std::optional<Catalogue::Place> Catalogue::locate(const Id& id, int rank, int node) const {
  const Snapshot& snapshot = snapshots_.at(id);
  if (const auto holder = snapshot.holder(snapshot.in_memory, rank, node)) return Place{*holder};
  if (const auto holder = snapshot.holder(snapshot.on_disk, rank, node))
    return Place{*holder, true};
  return std::nullopt;
}

std::string Catalogue::objection_to_fresh_start() const {
  for (const auto& [id, snapshot] : snapshots_ | std::views::reverse) {
    if (!snapshot.is_sealed) continue;
    const std::vector<int> missing = snapshot.missing();
    return fmt::format("no node has {} of the snapshot of step {}",
                       missing.empty() ? "a readable piece" : rank_list(missing), id.step);
  }
  return disk_problem_;
}

}  // namespace ddprun::snapshots
