#include "agent/snapshots/leader.hpp"

#include <algorithm>
#include <functional>

#include <fmt/core.h>

namespace ddprun::snapshots {
namespace {

// Losing every node costs a tenth of the attempt or five minutes, and the disk mostly rests.
Duration pause_between_saves(Duration running_for, Duration last_save) {
  return std::max(std::clamp<Duration>(running_for / 10, 5s, 5min), 10 * last_save);
}

}  // namespace

bool are_out_of_step(const Counted& first, const Counted& second) {
  if (first.is_last && second.is_last && first.step != second.step) return true;
  // What a program does between its last commit and its end counts too.
  if (first.is_last != second.is_last || first.counts.empty()) return false;
  const auto is_ahead = [](const Counted& one, const Counted& other) {
    return one.step <= other.step && std::ranges::equal(one.counts, other.counts, std::greater());
  };
  return is_ahead(first, second) || is_ahead(second, first);
}

Leader::Leader(int nodes, std::string tag, bool has_disk, TimePoint now)
    : nodes_(nodes), has_disk_(has_disk), began_(now), now_(now), next_save_(now) {
  begin_.generation.tag = std::move(tag);
}

std::vector<Leader::Order> Leader::step(int node, const Message& message, TimePoint now) {
  now_ = now;
  std::visit(
      [&](const auto& each) {
        if constexpr (requires { on(node, each); }) on(node, each);
      },
      message);
  return std::exchange(orders_, {});
}

std::vector<int> Leader::absent() const {
  std::vector<int> ranks;
  for (int node = 0; node < size(); ++node) {
    if (!nodes_[node].is_present) ranks.push_back(node);
  }
  return ranks;
}

void Leader::tell_all(const Message& message) {
  for (int node = 0; node < size(); ++node) orders_.push_back({node, message});
}

void Leader::on(int node, const Inventory& inventory) {
  if (std::exchange(nodes_[node].is_present, true)) return;
  nodes_[node].inventory = inventory;
  begin_.interval = std::max(begin_.interval, inventory.interval);
  begin_.reached = std::max(begin_.reached, inventory.reached);
  for (const Visit& visit : inventory.visits) visited_at_[visit.id] = now_ - visit.age;
  catalogue_.add(inventory);
  if (++inventories_ == size()) gather();
}

// Brings each rank's piece of the best snapshot to its node, before any rank is told to resume.
void Leader::gather() {
  on_their_way_.clear();
  const Catalogue::Choice choice = catalogue_.choose();
  begin_.resumed = choice.id;
  begin_.world_size = choice.world_size;
  begin_.gave_way = choice.gave_way;
  begin_.source = Begin::Source::memory;
  for (int node = 0; choice.id && node < size(); ++node) {
    const Inventory& place = nodes_[node].inventory;
    for (int rank = place.first_rank; rank < place.first_rank + place.workers; ++rank)
      fetch(node, rank % choice.world_size);
  }
  if (on_their_way_.empty()) begin();
}

// False if the piece is there already, or nowhere.
bool Leader::fetch(int node, int rank) {
  if (!begin_.resumed) return false;
  if (on_their_way_.contains({node, rank})) return true;
  const std::optional<Catalogue::Place> place = catalogue_.locate(*begin_.resumed, rank, node);
  if (!place || (place->node == node && !place->is_on_disk)) return false;
  begin_.source =
      std::max(begin_.source, place->is_on_disk ? Begin::Source::disk : Begin::Source::copy);
  on_their_way_.insert({node, rank});
  orders_.push_back(
      {place->node, SendPiece{*begin_.resumed, rank, node, nodes_[node].inventory.endpoint}});
  return true;
}

void Leader::on(int node, Need need) {
  if (has_begun_ && !fetch(node, need.rank)) orders_.push_back({node, Arrived{need.rank}});
}

void Leader::on(int node, const Sent& sent) {
  if (sent.id != begin_.resumed || on_their_way_.erase({sent.to, sent.rank}) == 0) return;
  if (!sent.problem.empty()) {
    catalogue_.strike(sent.id, sent.rank, node);
    if (fetch(sent.to, sent.rank)) return;
    begin_.damage = fmt::format("the snapshot of step {} cannot be used: on {}, {}", sent.id.step,
                                nodes_[node].inventory.host, sent.problem);
  }
  if (has_begun_) {
    orders_.push_back({sent.to, Arrived{sent.rank}});
  } else if (!sent.problem.empty()) {
    gather();
  } else if (on_their_way_.empty()) {
    begin();
  }
}

void Leader::begin() {
  has_begun_ = true;
  begin_.generation.generation = catalogue_.last_generation() + 1;
  begin_.generation.step = begin_.resumed ? begin_.resumed->step : 0;
  floor_ = begin_.generation.step + 1;
  if (const auto visit = visited_at_.find(begin_.resumed.value_or(Id{}));
      visit != visited_at_.end())
    begin_.age = now_ - visit->second;
  // Starting afresh would in time replace what is on disk.
  if (!begin_.resumed) {
    begin_.lost_some = catalogue_.last_generation() > 0;
    begin_.refusal = begin_.damage.empty() ? catalogue_.objection_to_fresh_start() : begin_.damage;
  }
  for (int node = 0; node < size(); ++node) {
    begin_.buddy = buddy_of(node);
    orders_.push_back({node, begin_});
  }
}

// The next node, or a near one that is on another machine.
std::optional<net::Endpoint> Leader::buddy_of(int node) const {
  constexpr int furthest_neighbour = 16;
  if (size() == 1) return std::nullopt;
  for (int distance = 1; distance < std::min(size(), furthest_neighbour); ++distance) {
    const Inventory& other = nodes_[(node + distance) % size()].inventory;
    if (other.host != nodes_[node].inventory.host) return other.endpoint;
  }
  return nodes_[(node + 1) % size()].inventory.endpoint;
}

void Leader::on(int /*node*/, Floor floor) {
  if (floor.step <= floor_) return;
  floor_ = floor.step;
  holders_ = 0;
  tell_all(floor);
}

// A node sends this before it holds the step, so a snapshot that mixes steps is never safe.
void Leader::on(int /*node*/, const Counted& counted) {
  if (is_unequal_) return;
  std::erase_if(counted_, [&](const Counted& each) { return !each.is_last && each.step < floor_; });
  bool is_new = true;
  for (const Counted& each : counted_) {
    if (are_out_of_step(each, counted)) {
      is_unequal_ = true;
      const char* const form = each.is_last && each.step != counted.step
                                   ? "rank {} finished at commit {}, and rank {} at commit {}"
                                   : "rank {}'s commit {} and rank {}'s commit {} came at other "
                                     "points of training than their numbers say";
      tell_all(Unequal{
          fmt::format(fmt::runtime(form), each.rank, each.step, counted.rank, counted.step)});
      return;
    }
    is_new = is_new && (each.step != counted.step || each.is_last != counted.is_last);
  }
  if (is_new) counted_.push_back(counted);
}

void Leader::on(int node, Holds holds) {
  if (!has_begun_ || is_unequal_ || holds.step < floor_ || holds.step == nodes_[node].holds) return;
  // Nodes wait with the step that they hold, so those that hold an earlier one must hear of this.
  if (holders_ > 0) on(node, Floor{holds.step});
  floor_ = nodes_[node].holds = holds.step;
  nodes_[node].interval = holds.interval;
  if (++holders_ < size()) return;

  Safe safe{.step = holds.step,
            .interval = std::ranges::max(nodes_, {}, &Node::interval).interval,
            .goes_to_disk = has_disk_ && !saving_ && stopping_ == 0 && now_ >= next_save_};
  if (safe.goes_to_disk)
    saving_ = {{begin_.generation.generation, safe.step, begin_.generation.tag}, now_};
  floor_ = safe.step + 1;
  holders_ = 0;
  tell_all(safe);
}

void Leader::on(int /*node*/, const Saved& saved) {
  if (!saving_ || saving_->id != saved.id) return;
  saving_->has_failed = saving_->has_failed || saved.has_failed;
  if (++saving_->answers < size()) return;
  const Saving done = *saving_;
  saving_.reset();
  if (!done.has_failed) tell_all(Sealed{saved.id});
  next_save_ = now_ + pause_between_saves(now_ - began_, now_ - done.since);
}

void Leader::on(int /*node*/, Reached reached) {
  furthest_ = std::max(furthest_, reached.step);
  if (++stopping_ < size()) return;
  if (furthest_ > begin_.generation.step) {
    tell_all(StopAt{furthest_ + 1});
  } else {
    tell_all(Disband{});
  }
}

void Leader::on(int /*node*/, Disband disband) {
  if (!std::exchange(is_disbanded_, true)) tell_all(disband);
}

}  // namespace ddprun::snapshots
