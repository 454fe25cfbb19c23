// The calls of an election, the herald, and what a launcher or a scheduler tells its nodes.

#include <memory>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/protocol/timing.hpp"
#include "simulation/wiring.hpp"

namespace ddprun::test {

std::string Wiring::address_of(int node) {
  return fmt::format("10.0.{}.{}", node / 256, node % 256);
}

int Wiring::node_at(const std::string& address) {
  return std::stoi(address.substr(address.rfind('.') + 1));
}

LinkAddresses Wiring::addresses_of(int node, int server) {
  return node == server ? LinkAddresses{} : LinkAddresses{address_of(node), address_of(server)};
}

void Wiring::call(int node, const lifecycle::Call& request) {
  const int callee = node_at(request.voter.address);
  const auto is_over = std::make_shared<bool>(false);
  const auto end = [=, this, life = nodes_[node].life](
                       Duration time, const std::optional<protocol::Ballot>& ballot) {
    if (nodes_[node].life != life) return;
    on_process(node, time, [=, this] {
      if (!std::exchange(*is_over, true))
        step_agent(node, lifecycle::Answered{request.voter, ballot, callee == node});
    });
  };
  end(timeline_.now() + timing::call, std::nullopt);
  const Duration arrival = arrival_time(node, callee);
  if (arrival > timeline_.now() + timing::call) return;
  timeline_.at(arrival, [=, this] {
    // Only the first node's agents all have the same port.
    const bool has_port = nodes_[callee].id == request.voter.id ||
                          (callee == server_ && !layout_.has_launcher && callee != node);
    if (!nodes_[callee].is_running || !has_port) {
      end(arrival_time(node, callee), std::nullopt);
      return;
    }
    on_process(callee, timeline_.now(), [=, this] {
      end(arrival_time(node, callee), canvass(callee, node, request.canvass));
    });
  });
}

std::optional<protocol::Ballot> Wiring::canvass(int callee, int caller,
                                                const protocol::Canvass& message) {
  if (hosts_server(callee)) {
    step_server(callee, coordinator::Received{
                            calls_link, addresses_of(caller, callee), {job_id, 0, message}});
  }
  Node& state = nodes_[callee];
  if (!state.is_running) return std::nullopt;
  // This stands for the signature, which only nodes with the same roster's secret can check.
  if (!state.has_roster || state.lifecycle->run() != nodes_[caller].lifecycle->run())
    return protocol::Ballot{.from = state.id};
  step_agent(callee, lifecycle::Canvassed{message});
  return std::exchange(state.answer, std::nullopt);
}

void Wiring::take_over(int node, const lifecycle::TakeOver& takeover) {
  host(node, JobRegistry(Coordinator(job_id, takeover.inheritance, takeover.join, clock_of(node))));
  latest_server_ = node;
  dial(node, node);
  if (node == server_ || layout_.has_launcher) return;
  protocol::Join join = takeover.join;
  join.token = "herald";
  join.is_herald = true;
  herald(node, join);
}

void Wiring::herald(int node, const protocol::Join& join) {
  const Duration arrival = arrival_time(node, server_);
  if (nodes_[server_].is_running && arrival < timeline_.now() + timing::call) {
    on_process(server_, arrival, [=, this] {
      if (!hosts_server(server_)) return;
      step_server(server_, coordinator::Received{
                               calls_link, addresses_of(node, server_), {job_id, 0, join}});
    });
  }
  on_process(node, timeline_.now() + timing::search,
             [=, this, registries = nodes_[node].registries] {
               if (nodes_[node].registries == registries && !nodes_[node].has_finished)
                 herald(node, join);
             });
}

// The launcher has a network of its own, so its word also reaches nodes that are cut off.
void Wiring::give_word(int node) {
  if (has_verdict_) return;
  for (int each = 0; each < std::ssize(nodes_); ++each) {
    if (nodes_[each].is_running) {
      tell(each, dice_.between(0s, layout_.longest_delay),
           lifecycle::SeenToEnd{nodes_[node].id, electorate_});
    }
  }
}

// Like a launcher, it reaches across a partition. At times it cannot tell.
void Wiring::ask_scheduler(int node, const protocol::Voter& voter) {
  if (!layout_.has_scheduler) return;
  on_process(node, timeline_.now() + dice_.between(0s, dice_.pick({1s, 15s})), [=, this] {
    const Node& asked = nodes_[node_at(voter.address)];
    const bool has_ended = !asked.is_running || asked.id != voter.id;
    step_agent(node, lifecycle::SchedulerAnswered{voter.id, has_ended && !dice_.one_in(4)});
  });
}

}  // namespace ddprun::test
