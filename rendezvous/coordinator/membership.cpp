#include "rendezvous/coordinator/membership.hpp"

#include <utility>

#include "rendezvous/base/ensure.hpp"

namespace ddprun {

Member& Membership::add(JoiningNode node, LinkId link, TimePoint now) {
  const auto [entry, is_new] = by_token_.try_emplace(node.join.token);
  ensure(is_new, "a node is admitted once");
  Member& member = entry->second;
  static_cast<JoiningNode&>(member) = std::move(node);
  member.arrival = arrivals_++;
  member.joined_at = now;
  ++present_;
  attach(member, link, now);
  return member;
}

void Membership::remove(Member& member) {
  ensure(!member.link, "no link leads to a member that is removed");
  mark_gone(member);
  set_clearing(member, nullptr);
  by_token_.erase(by_token_.find(member.join.token));
}

Member* Membership::find(const std::string& token) {
  const auto found = by_token_.find(token);
  return found == by_token_.end() ? nullptr : &found->second;
}

Member* Membership::find(LinkId link) {
  const auto found = by_link_.find(link);
  return found == by_link_.end() ? nullptr : found->second;
}

void Membership::attach(Member& member, LinkId link, TimePoint now) {
  ensure(!member.link && !by_link_.contains(link), "links and members go in pairs");
  ++revision_;
  by_link_[link] = &member;
  member.link = link;
  member.last_heard = now;
}

void Membership::detach(Member& member) {
  ++revision_;
  if (const std::optional<LinkId> link = std::exchange(member.link, std::nullopt))
    by_link_.erase(*link);
}

void Membership::mark_gone(Member& member) {
  ++revision_;
  if (!std::exchange(member.gone, true)) --present_;
}

void Membership::set_clearing(Member& member, std::shared_ptr<const protocol::Restart> order) {
  clearing_ += (order ? 1 : 0) - (member.clearing ? 1 : 0);
  member.clearing = std::move(order);
}

}  // namespace ddprun
