#include "rendezvous/stall/scene.hpp"

#include <algorithm>
#include <cstdint>
#include <set>

#include <fmt/core.h>

#include "rendezvous/verdict/wording.hpp"

namespace ddprun {

bool SeenRank::waits_in(const GroupProgress& group) const {
  if (group.unfinished == 0 || sighting.activity == Activity::exited) return false;
  return group.on_gpu || !sighting.position.call.empty() ||
         sighting.activity == Activity::waiting || sighting.activity == Activity::unknown;
}

bool SeenRank::waits() const {
  if (sighting.activity == Activity::exited) return false;
  return !sighting.position.call.empty() ||
         std::ranges::any_of(sighting.position.groups, [this](const GroupProgress& group) {
           return !group.is_guess && waits_in(group);
         });
}

std::string SeenRank::doing() const {
  if (!waits()) return sighting.doing;
  for (const GroupProgress& group : sighting.position.groups) {
    if (!group.is_guess && waits_in(group))
      return "waiting in " + collective_text(group, group.unfinished, group.size);
  }
  return "waiting in " + sighting.position.call;
}

Scene::Scene(const std::vector<NodeFile>& nodes) : nodes_(nodes) {
  for (const NodeFile& node : nodes) {
    const std::size_t first = ranks_.size();
    for (int local = 0; local < node.worker_count; ++local) {
      ranks_.push_back(
          {&node, {.rank = node.first_rank + local, .doing = "on a node that does not answer"}});
    }
    const auto& sightings = node.sightings;
    if (!sightings) continue;
    for (const Sighting& sighting : sightings->ranks) {
      const int local = sighting.rank - node.first_rank;
      if (local >= 0 && local < node.worker_count) ranks_[first + local].sighting = sighting;
    }
  }
  std::ranges::sort(ranks_, {}, &SeenRank::rank);

  std::map<std::tuple<int, int, std::string_view>, GroupMembers> by_identity;
  for (const SeenRank& seen : ranks_) {
    for (const GroupProgress& group : seen.sighting.position.groups)
      by_identity[{-group.size, group.first_rank, group.name}].push_back({&seen, &group});
  }
  for (auto& [identity, members] : by_identity) groups_.push_back(std::move(members));
}

const SeenRank* Scene::find(int rank) const {
  const auto found = std::ranges::lower_bound(ranks_, rank, {}, &SeenRank::rank);
  return found != ranks_.end() && found->rank() == rank ? &*found : nullptr;
}

std::vector<int> ranks_of(const SeenRanks& ranks) {
  std::vector<int> numbers;
  numbers.reserve(ranks.size());
  for (const SeenRank* seen : ranks) numbers.push_back(seen->rank());
  return numbers;
}

std::string place_of(const SeenRanks& ranks) {
  std::set<std::string_view> hosts;
  for (const SeenRank* seen : ranks) hosts.insert(seen->node->host);
  return fmt::format(
      "{} on {}", rank_list(ranks_of(ranks)),
      hosts.size() == 1 ? ranks.front()->node->host : counted(std::ssize(hosts), "host"));
}

std::string collective_text(const Collective& collective) {
  return collective.name + (collective.size.empty() ? "" : " (" + collective.size + ")");
}

std::string collective_text(const GroupProgress& group, std::int64_t number, int world_size) {
  const auto known = std::ranges::find(group.recent, number, &Collective::number);
  Collective collective = known == group.recent.end() ? Collective{.name = "collective"} : *known;
  collective.name += fmt::format(" #{}", number);
  return collective_text(collective) + (group.size == world_size ? "" : " of group " + group.name);
}

}  // namespace ddprun
