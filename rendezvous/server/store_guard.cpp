#include "rendezvous/server/store_guard.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/framing.hpp"

namespace ddprun {
namespace {

constexpr std::size_t longest_greeting = 512;

std::optional<std::set<net::Endpoint>> read_sockets(const std::string& line) {
  if (line == "*") return std::nullopt;
  std::set<net::Endpoint> sockets;
  const std::vector<std::string> words = split(line, ' ');
  for (std::size_t at = 0; at + 1 < words.size(); at += 2)
    sockets.insert({words[at], parse_number<int>(words[at + 1]).value_or(0)});
  return sockets;
}

}  // namespace

StoreGuard::StoreGuard(net::EventLoop& loop, std::string secret, int nodes,
                       RejectionLog& rejections, PortMultiplexer::Entrance admit)
    : loop_(loop),
      secret_(std::move(secret)),
      nodes_(nodes),
      rejections_(rejections),
      admit_(std::move(admit)) {}

void StoreGuard::check(std::unique_ptr<net::Stream> stream, std::string_view first_bytes) {
  if (stream->is_own_user_on_this_machine()) {
    admit_(std::move(stream), first_bytes);
    return;
  }
  const Id id = next_id_++;
  const std::string address = stream->remote_address();
  stream->hold(true);
  stream->read(
      {.on_data = [this, id](std::string_view bytes) { clients_.at(id).first_bytes += bytes; },
       .on_closed = [this, id](const std::string&) { clients_.erase(id); }});
  Client& client = clients_.try_emplace(id, loop_).first->second;
  client.stream = std::move(stream);
  client.first_bytes = first_bytes;
  client.deadline.after(patience, [this, id] { refuse(id); });
  for (auto each = by_address_.lower_bound({address, 0});
       each != by_address_.end() && each->first == address; ++each) {
    ask(each->second, id);
  }
  go_on(id);
  if (clients_.size() > PortMultiplexer::max_silent_connections + nodes_ * 16)
    refuse(clients_.begin()->first);
}

void StoreGuard::add_agent(std::unique_ptr<net::Stream> stream, std::string_view first_bytes) {
  // An agent's greeting is small and sent in one piece, so no stranger gets to keep a link here.
  if (!contains(first_bytes.substr(0, longest_greeting), "\n")) return;
  const Id id = next_id_++;
  stream->read({.on_data = [this, id](std::string_view bytes) { on_data(id, bytes); },
                .on_closed = [this, id](const std::string&) { drop_agent(id); }});
  agents_[id].stream = std::move(stream);
  on_data(id, first_bytes);
}

void StoreGuard::on_data(Id agent_id, std::string_view bytes) {
  Agent& agent = agents_.at(agent_id);
  agent.unread += bytes;
  for (std::size_t end = 0; (end = agent.unread.find('\n')) != std::string::npos;) {
    const std::string line = agent.unread.substr(0, end);
    agent.unread.erase(0, end + 1);
    if (agent.is_known) {
      on_answer(agent_id, read_sockets(line));
    } else if (!on_greeting(agent_id, line)) {
      drop_agent(agent_id);
      return;
    }
  }
  if (agent.unread.size() > protocol::max_frame_bytes) drop_agent(agent_id);
}

bool StoreGuard::on_greeting(Id agent_id, const std::string& line) {
  const std::vector<std::string> words = split(line, ' ');
  if (words.size() != 2 || words[0] != greeting + secret_) return false;
  Agent& agent = agents_.at(agent_id);
  const std::string address = agent.stream->remote_address();
  agent.is_known = true;
  agent.is_behind_nat = words[1] != address;
  by_address_.emplace(address, agent_id);
  for (const auto& [id, client] : clients_) {
    if (client.asks_everyone || client.stream->remote_address() == address) ask(agent_id, id);
  }
  return true;
}

void StoreGuard::ask(Id agent_id, Id client_id) {
  Agent& agent = agents_.at(agent_id);
  clients_.at(client_id).awaited.insert(agent_id);
  if (agent.asked_about.empty()) {
    agent.asked_about = {client_id};
    agent.stream->write("?");
  } else {
    agent.to_ask_about.insert(client_id);
  }
}

void StoreGuard::on_answer(Id agent_id, const Sockets& sockets) {
  Agent& agent = agents_.at(agent_id);
  const std::set<Id> answered =
      std::exchange(agent.asked_about, std::exchange(agent.to_ask_about, {}));
  if (!agent.asked_about.empty()) agent.stream->write("?");
  if (sockets) std::erase_if(agent.used, [&](auto& socket) { return !sockets->contains(socket); });

  for (const Id id : answered) {
    const auto found = clients_.find(id);
    if (found == clients_.end()) continue;
    Client& client = found->second;
    if (vouches(agent, sockets, client.stream->remote_end())) {
      std::unique_ptr<net::Stream> stream = std::move(client.stream);
      const std::string first_bytes = std::move(client.first_bytes);
      clients_.erase(found);
      stream->hold(false);
      admit_(std::move(stream), first_bytes);
    } else {
      client.awaited.erase(agent_id);
      go_on(id);
    }
  }
}

// NAT may change a socket's port as well as its address, and then only their number is known.
bool StoreGuard::vouches(Agent& agent, const Sockets& sockets, const net::Endpoint& client) {
  const bool is_at_its_address = client.host == agent.stream->remote_address();
  if (!sockets) return is_at_its_address;
  if (!agent.is_behind_nat) return sockets->contains(client);
  const auto is_free = [&](const net::Endpoint& socket) { return !agent.used.contains(socket); };
  auto match = std::ranges::find_if(*sockets, [&](const net::Endpoint& each) {
    return is_free(each) && each.port == client.port;
  });
  if (match == sockets->end() && is_at_its_address) match = std::ranges::find_if(*sockets, is_free);
  return match != sockets->end() && agent.used.insert(*match).second;
}

// A node with several addresses may reach the store from another than its agent did.
void StoreGuard::go_on(Id client_id) {
  Client& client = clients_.at(client_id);
  if (!client.awaited.empty()) return;
  if (!std::exchange(client.asks_everyone, true)) {
    for (const auto& [address, agent_id] : by_address_) ask(agent_id, client_id);
  }
  if (client.awaited.empty() && by_address_.size() >= nodes_) refuse(client_id);
}

// Clients waiting on this agent keep waiting, until it reconnects or their deadline passes.
void StoreGuard::drop_agent(Id agent_id) {
  by_address_.erase({agents_.at(agent_id).stream->remote_address(), agent_id});
  agents_.erase(agent_id);
  for (auto& [id, client] : clients_) client.awaited.erase(agent_id);
}

void StoreGuard::refuse(Id client_id) {
  rejections_.note(
      clients_.at(client_id).stream->remote_address(),
      "the store serves only this job's user on its nodes; --store open lets others in");
  clients_.erase(client_id);
}

}  // namespace ddprun
