#include "rendezvous/coordinator/assignments.hpp"

#include <algorithm>
#include <map>

#include "rendezvous/coordinator/gpu_shares.hpp"
#include "rendezvous/net/address.hpp"

namespace ddprun {
namespace {

// The server's address as a remote node reached it, which is the one known to be routable.
struct ServerAddresses {
  std::string dialed = "127.0.0.1";  // differs from `own` behind NAT
  std::string own = "127.0.0.1";
};

ServerAddresses server_addresses(const std::vector<const JoiningNode*>& nodes) {
  auto caller = std::ranges::find_if_not(nodes, [](auto* node) { return is_beside_server(*node); });
  if (caller == nodes.end()) {
    caller = std::ranges::find_if(nodes, [](auto* node) { return !node->addresses.agent.empty(); });
  }
  if (caller == nodes.end()) return {};
  return {.dialed = (*caller)->join.contact.dialed_address, .own = (*caller)->addresses.server};
}

std::string machine_of(const JoiningNode& node) {
  return is_beside_server(node) ? std::string() : node.addresses.agent;
}

// For each node, the next one around the ring that is on another machine.
std::vector<std::optional<int>> find_neighbours(const std::vector<const JoiningNode*>& nodes) {
  const int count = static_cast<int>(nodes.size());
  const auto machine = [&](int node_rank) { return machine_of(*nodes[node_rank]); };
  std::vector<std::optional<int>> neighbours(count);
  for (int step = 2 * count - 1; step >= 0; --step) {
    const int node_rank = step % count;
    const int next = (step + 1) % count;
    neighbours[node_rank] = machine(next) == machine(node_rank) ? neighbours[next] : next;
  }
  return neighbours;
}

}  // namespace

bool is_beside_server(const JoiningNode& node) {
  return node.addresses.agent.empty() || net::is_loopback(node.addresses.agent) ||
         node.addresses.agent == node.addresses.server;
}

std::vector<protocol::Assignment> assign(const std::vector<const JoiningNode*>& nodes) {
  const ServerAddresses server = server_addresses(nodes);
  const auto address_of = [&](const JoiningNode& node, const std::string& beside_server) {
    if (!node.join.contact.advertised_address.empty()) return node.join.contact.advertised_address;
    return is_beside_server(node) ? beside_server : node.addresses.agent;
  };
  const int count = static_cast<int>(nodes.size());
  const auto peer = [&](int node_rank) {
    const JoiningNode& node = *nodes[node_rank];
    return protocol::Peer{node_rank, node.join.host, address_of(node, server.dialed),
                          node.join.contact.probe_port};
  };

  std::vector<const protocol::Join*> joins;
  std::optional<protocol::Peer> server_node;
  for (int node_rank = 0; node_rank < count; ++node_rank) {
    joins.push_back(&nodes[node_rank]->join);
    if (joins.back()->hosts_server) server_node = peer(node_rank);
  }
  const std::vector<NodeShare> shares = share_gpus(joins);
  const std::vector<std::optional<int>> neighbours = find_neighbours(nodes);

  std::vector<protocol::Assignment> assignments;
  std::map<std::string, int> role_sizes;
  std::map<std::string, int> nodes_on;
  std::vector<protocol::NodeRun> layout;
  int world_size = 0;
  for (int node_rank = 0; node_rank < count; ++node_rank) {
    const int workers = shares[node_rank].workers;
    int& role_size = role_sizes[joins[node_rank]->role];
    assignments.push_back({.node_rank = node_rank,
                           .node_count = count,
                           .first_rank = world_size,
                           .workers = workers,
                           .role_first_rank = role_size,
                           .master_address = peer(0).address,
                           .master_port = joins.front()->contact.store_port,
                           .store_secret = joins.front()->store_secret,
                           .own_address = address_of(*nodes[node_rank], server.own),
                           .gpu_share = shares[node_rank].gpus,
                           .server_node = server_node});
    if (const std::optional<int> neighbour = neighbours[node_rank]) {
      assignments.back().neighbour = peer(*neighbour);
      assignments.back().neighbour_addresses = joins[*neighbour]->contact.addresses;
    }
    if (layout.empty() || layout.back().workers != workers) layout.push_back({0, workers});
    ++layout.back().nodes;
    ++nodes_on[machine_of(*nodes[node_rank])];
    world_size += workers;
    role_size += workers;
  }
  for (protocol::Assignment& assignment : assignments) {
    assignment.world_size = world_size;
    assignment.layout = layout;
    assignment.shares_machine = nodes_on[machine_of(*nodes[assignment.node_rank])] > 1;
    assignment.role_world_size = role_sizes[joins[assignment.node_rank]->role];
  }
  return assignments;
}

}  // namespace ddprun
