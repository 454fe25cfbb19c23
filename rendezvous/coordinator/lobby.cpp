#include "rendezvous/coordinator/lobby.hpp"

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/verdict/causes.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

std::optional<int> claim_of(const protocol::Join& join) {
  return join.node_rank_is_hint ? std::nullopt : join.node_rank;
}

bool comes_first(const Applicant* left, const Applicant* right) {
  if (left->join.hosts_server != right->join.hosts_server) return left->join.hosts_server;
  return natural_less(left->join.host, right->join.host);
}

}  // namespace

std::optional<Cause> Lobby::objection(const protocol::Join& arriving) const {
  if (present_.empty()) return std::nullopt;
  if (arriving.nodes != nodes_)
    return different_node_count(present_.begin()->second->join, arriving);
  if (const auto rival = claims_.find(claim_of(arriving).value_or(-1)); rival != claims_.end()) {
    return repeated_node_rank(rival->second->join, arriving);
  }
  return std::nullopt;
}

void Lobby::add(const Applicant& applicant) {
  nodes_ = applicant.join.nodes;
  present_[applicant.join.token] = &applicant;
  if (const auto claim = claim_of(applicant.join)) claims_[*claim] = &applicant;
}

void Lobby::remove(const Applicant& applicant) {
  present_.erase(applicant.join.token);
  if (const auto claim = claim_of(applicant.join)) claims_.erase(*claim);
}

std::string Lobby::status() const {
  return fmt::format("{} of {} nodes joined; waiting for {}", present_.size(), nodes_.max, whom());
}

// Ranks are named only when it is settled which ones are missing.
std::string Lobby::whom() const {
  std::set<int> taken;
  for (const auto& [token, applicant] : present_) {
    const protocol::Join& join = applicant->join;
    taken.insert(join.node_rank.value_or(join.hosts_server ? 0 : -1));
  }
  if (taken.size() < present_.size() || taken.contains(-1) ||
      taken.lower_bound(nodes_.max) != taken.end()) {
    return counted(nodes_.max - std::ssize(present_), "more node");
  }
  std::vector<int> missing;
  for (int rank = 0; rank < nodes_.max; ++rank) {
    if (!taken.contains(rank)) missing.push_back(rank);
  }
  return rank_list(missing, "node rank");
}

Cause Lobby::timeout_cause(Duration waited) const {
  constexpr std::size_t most_hosts = 12;
  Cause cause = rendezvous_cause(
      fmt::format("only {} of {} nodes joined within {}; missing: {}", present_.size(), nodes_.min,
                  duration_text(waited), whom()),
      "start ddprun on every node (under Slurm, through srun) with the same endpoint, and check "
      "that they can reach it; --join-timeout waits longer");
  std::vector<std::string> hosts;
  hosts.reserve(present_.size());
  for (const auto& [token, applicant] : present_) hosts.push_back(applicant->join.host);
  std::ranges::sort(hosts, natural_less);
  if (hosts.size() > most_hosts) {
    hosts.resize(most_hosts);
    hosts.emplace_back("...");
  }
  cause.evidence.push_back("joined: " + join(hosts, ", "));
  return cause;
}

Lobby::Order Lobby::order() const {
  Order order{.nodes = std::vector<const Applicant*>(present_.size())};
  std::set<int> seen;
  for (const auto& [token, applicant] : present_) {
    const std::optional<int> rank = applicant->join.node_rank;
    if (rank && !seen.insert(*rank).second) {
      order.note = fmt::format("--node-rank {} is repeated, so it is ignored, as c10d does", *rank);
    }
  }

  std::vector<const Applicant*> unplaced;
  for (const auto& [token, applicant] : present_) {
    const auto rank = order.note.empty() ? applicant->join.node_rank : claim_of(applicant->join);
    if (rank && *rank < std::ssize(order.nodes)) {
      order.nodes[*rank] = applicant;
    } else {
      unplaced.push_back(applicant);
    }
  }
  std::ranges::stable_sort(unplaced, comes_first);
  auto next = unplaced.begin();
  for (const Applicant*& place : order.nodes) {
    if (place == nullptr) place = *next++;
  }
  return order;
}

}  // namespace ddprun
