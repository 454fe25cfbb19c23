#include "agent/snapshots/leader_host.hpp"

#include "rendezvous/base/text.hpp"

namespace ddprun::snapshots {

// The tag's first digit is left to `as_last`.
LeaderHost::LeaderHost(int nodes, bool has_disk)
    : nodes_(nodes),
      leader_(nodes, random_hex(tag_bytes).replace(0, 1, "0"), has_disk, Clock::now()) {}

void LeaderHost::admit(std::unique_ptr<PeerLink> link) {
  Follower& follower = followers_.emplace_back(Follower{std::move(link)});
  follower.link->read({[this, &follower](const Message& message) { on_message(follower, message); },
                       [this, &follower] { on_message(follower, Disband{}); }});
}

void LeaderHost::on_message(Follower& follower, const Message& message) {
  const auto* const inventory = std::get_if<Inventory>(&message);
  if (inventory != nullptr && !follower.node && inventory->node_rank < nodes_ &&
      links_.emplace(inventory->node_rank, follower.link.get()).second) {
    follower.node = inventory->node_rank;
  }
  if (!follower.node) return;
  for (const Leader::Order& order : leader_.step(*follower.node, message, Clock::now())) {
    if (const auto link = links_.find(order.node); link != links_.end())
      link->second->send(order.message);
  }
}

}  // namespace ddprun::snapshots
