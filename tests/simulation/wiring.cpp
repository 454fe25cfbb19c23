#include "simulation/wiring.hpp"

#include <algorithm>
#include <utility>

#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::test {

using namespace lifecycle;

Wiring::Wiring(Layout layout, Timeline& timeline, Dice& dice, Perform perform)
    : layout_(std::move(layout)),
      timeline_(timeline),
      dice_(dice),
      perform_(std::move(perform)),
      server_(layout_.stands_alone ? static_cast<int>(layout_.clocks.size()) : 0),
      latest_server_(server_) {
  if (layout_.stands_alone) layout_.clocks.push_back({77h});
  nodes_.resize(layout_.clocks.size());
  if (layout_.stands_alone) start_server();
}

void Wiring::start_server() {
  nodes_[server_].is_running = true;
  const TimePoint wary_until =
      layout_.has_takeovers ? clock_of(server_) + timing::listen_for_job : TimePoint();
  host(server_, layout_.stands_alone ? JobRegistry(JobRegistry::Observer([](auto&&...) {}))
                                     : JobRegistry(Coordinator(job_id, false, wary_until)));
}

void Wiring::host(int node, JobRegistry registry) {
  stop_hosting(node);
  nodes_[node].registry.emplace(std::move(registry));
}

void Wiring::stop_hosting(int node) {
  nodes_[node].registry.reset();
  ++nodes_[node].registries;
  nodes_[node].server_wake = never;
  if (node != server_ && !layout_.has_takeovers) return;
  for (LinkId id = 0; id < links_.size(); ++id) {
    if (links_[id].server == node) close_at_server(id);
  }
}

void Wiring::start_agent(int node, protocol::Join join) {
  Node& state = nodes_[node];
  // A launcher's replacement for the first node is told to join the others.
  const bool is_founder = node == server_ && (!layout_.has_launcher || state.id.empty());
  state.id = join.id = "id of " + join.token;
  if (layout_.has_takeovers) join.contact.vote_port = 1;
  state.has_roster = false;
  state.lifecycle.emplace(std::move(join), "the server", clock_of(node));
  state.is_running = true;
  state.has_finished = false;
  state.wake = never;
  ++running_;
  if (is_founder) start_server();
  step_agent(node, Tick{});
  redial(node, 0s);
}

void Wiring::kill_agent(int node) {
  --running_;
  end_process(node);
  if (layout_.has_launcher) give_word(node);
}

void Wiring::end_process(int node) {
  hang_up(node);
  nodes_[node].is_running = false;
  ++nodes_[node].life;
  stop_hosting(node);
}

void Wiring::restart_server(Duration away) {
  if (!nodes_[server_].is_running) return;
  end_process(server_);
  timeline_.after(away, [this] { start_server(); });
}

Wiring::Gap Wiring::gap_of(Duration length) const {
  return {timeline_.now(), length == forever ? forever : timeline_.now() + length};
}

void Wiring::cut(int node, Duration length) { nodes_[node].unreachable = gap_of(length); }

void Wiring::partition(std::set<int> side, Duration length) {
  partitions_.push_back({std::move(side), gap_of(length)});
}

void Wiring::starve(int node, Duration length) { nodes_[node].starved = gap_of(length); }

void Wiring::reset(int node) {
  const std::optional<LinkId> link = std::exchange(nodes_[node].link, std::nullopt);
  if (!link) return;
  // The server may not hear of it before the agent is back.
  if (dice_.one_in(2))
    transmit(*link, links_[*link].server, [this, id = *link] { on_closed_by_agent(id); }, false);
  links_[*link].is_broken = true;
  disconnect(node);
}

// Work for a process waits while it is starved, and is dropped once it is gone.
void Wiring::on_process(int node, Duration time, std::function<void()> work) {
  timeline_.at(time, [this, node, life = nodes_[node].life, work = std::move(work)]() mutable {
    if (life != nodes_[node].life || !nodes_[node].is_running) return;
    const Duration awake = nodes_[node].starved.postpone(timeline_.now());
    if (awake > timeline_.now()) {
      on_process(node, awake, std::move(work));
    } else {
      work();
    }
  });
}

void Wiring::tell(int node, Duration delay, Event event) {
  on_process(node, timeline_.now() + delay,
             [this, node, event = std::move(event)] { step_agent(node, event); });
}

void Wiring::step_agent(int node, Event event) {
  Node& state = nodes_[node];
  for (Action& action : state.lifecycle->step(std::move(event), clock_of(node)))
    carry_out(node, action);
  const TimePoint wake = state.lifecycle->next_wake();
  if (std::exchange(state.wake, wake) == wake) return;
  on_process(node, layout_.clocks[node].time_of(wake), [this, node, wake] {
    if (nodes_[node].wake != wake) return;
    nodes_[node].wake = never;
    step_agent(node, Tick{});
  });
}

void Wiring::carry_out(int node, Action& action) {
  const auto take = Overloaded{
      [&](Send& send) {
        if (auto* const cleared = std::get_if<protocol::Cleared>(&send.message))
          nodes_[node].store_port = cleared->store_port;
        send_to_server(node, std::move(send));
      },
      [&](Redial) { disconnect(node); },
      [&](Call& request) { call(node, request); },
      [&](AskScheduler& question) { ask_scheduler(node, question.voter); },
      [&](protocol::Ballot& ballot) { nodes_[node].answer = std::move(ballot); },
      [&](Voting voting) { electorate_ = std::max(electorate_, voting.electorate); },
      [&](Follow& follow) {
        hang_up(node);
        stop_hosting(node);
        dial(node, node_at(follow.address));
      },
      [&](TakeOver& takeover) {
        perform_(node, action);
        take_over(node, takeover);
      },
      [&](Resign) {
        hang_up(node);
        stop_hosting(node);
        disconnect(node);
      },
      [&](Finish& finish) {
        has_verdict_ = has_verdict_ || (finish.is_shared && finish.verdict.nodes > 0);
        perform_(node, action);
        finish_agent(node);
      },
      [&](auto&) { perform_(node, action); },
  };
  std::visit(take, action);
}

void Wiring::finish_agent(int node) {
  nodes_[node].has_finished = true;
  if (!hosts_server(node)) {
    kill_agent(node);
    return;
  }
  hang_up(node);
  on_process(node, timeline_.now(), [this, node] { step_server(node, coordinator::Leaving{}); });
}

void Wiring::step_server(int node, coordinator::Event event) {
  Node& state = nodes_[node];
  if (!state.registry) {
    if (state.has_finished) kill_agent(node);
    return;
  }
  const auto take = Overloaded{
      [&](const coordinator::Send& send) {
        for (const LinkId id : send.links) send_to_agent(id, send.message);
      },
      [&](coordinator::Close close) { close_at_server(close.link); },
      [](const coordinator::Log&) {},
  };
  for (coordinator::Action& action : state.registry->step(std::move(event), clock_of(node))) {
    std::visit(take, action);
  }
  if (state.has_finished && state.registry->may_leave()) {
    kill_agent(node);
    return;
  }
  const TimePoint wake = state.registry->next_wake();
  if (std::exchange(state.server_wake, wake) == wake) return;
  on_process(node, layout_.clocks[node].time_of(wake), [this, node, wake] {
    if (nodes_[node].server_wake != wake) return;
    nodes_[node].server_wake = never;
    step_server(node, coordinator::Tick{});
  });
}

Duration Wiring::arrival_time(int node, int other) {
  if (node == other) return timeline_.now();
  Duration time = timeline_.now() + dice_.between(0s, layout_.longest_delay);
  time = nodes_[other].unreachable.postpone(nodes_[node].unreachable.postpone(time));
  for (const Partition& each : partitions_) {
    if (each.side.contains(node) != each.side.contains(other)) time = each.gap.postpone(time);
  }
  return time;
}

void Wiring::transmit(LinkId id, int receiver, std::function<void()> arrive, bool can_be_lost) {
  Link& link = links_[id];
  link.last_arrival = std::max(link.last_arrival, arrival_time(link.node, link.server));
  on_process(receiver, link.last_arrival, [&link, can_be_lost, arrive = std::move(arrive)] {
    if (!link.is_broken || !can_be_lost) arrive();
  });
}

// An agent with a roster dials only when its lifecycle says whom.
void Wiring::redial(int node, Duration delay) {
  const int dials = ++nodes_[node].dials;
  if (nodes_[node].has_roster && !hosts_server(node)) return;
  on_process(node, timeline_.now() + delay, [=, this] {
    if (nodes_[node].dials != dials || nodes_[node].has_finished) return;
    if (node == server_ && !hosts_server(node) && !layout_.has_launcher) start_server();
    const int endpoint = layout_.has_launcher ? latest_server_ : server_;
    dial(node, hosts_server(node) ? node : endpoint);
  });
}

void Wiring::dial(int node, int server) {
  constexpr Duration dial_timeout = 3s;
  const int dials = ++nodes_[node].dials;
  const Duration answered = arrival_time(node, server);
  const bool times_out = answered > timeline_.now() + dial_timeout;
  on_process(node, times_out ? timeline_.now() + dial_timeout : answered, [=, this] {
    if (nodes_[node].has_finished || nodes_[node].dials != dials) return;
    if (times_out || !nodes_[server].is_running || (node == server && !hosts_server(node))) {
      redial(node, dice_.between(100ms, 300ms));
      step_agent(node, Disconnected{"no answer"});
      return;
    }
    nodes_[node].link = links_.size();
    links_.push_back({.node = node, .server = server});
    step_agent(node, Connected{.dialed_address = node == server ? "" : address_of(server),
                               .hosts_server = node == server,
                               .store_port = nodes_[node].store_port});
  });
}

void Wiring::disconnect(int node) {
  hang_up(node);
  tell(node, 0s, Disconnected{"the connection was closed"});
  redial(node, dice_.between(4ms, 100ms));
}

void Wiring::hang_up(int node) {
  if (const std::optional<LinkId> id = std::exchange(nodes_[node].link, std::nullopt)) {
    transmit(*id, links_[*id].server, [this, id = *id] { on_closed_by_agent(id); });
  }
}

void Wiring::on_closed_by_agent(LinkId id) {
  if (std::exchange(links_[id].is_open_at_server, false))
    step_server(links_[id].server, coordinator::Closed{id});
}

void Wiring::close_at_server(LinkId id) {
  if (id == calls_link || !std::exchange(links_[id].is_open_at_server, false)) return;
  const int node = links_[id].node;
  transmit(id, node, [this, node, id] {
    if (nodes_[node].link == id) disconnect(node);
  });
}

void Wiring::send_to_server(int node, Send send) {
  const std::optional<LinkId> link = nodes_[node].link;
  if (!link) return;
  if (!std::holds_alternative<protocol::Heartbeat>(send.message)) ++nodes_[node].messages_sent;
  transmit(*link, links_[*link].server,
           [this, id = *link, send = std::move(send)] { receive(id, send); });
}

void Wiring::receive(LinkId id, const Send& send) {
  const Link& link = links_[id];
  if (!link.is_open_at_server) return;
  if (hosts_server(link.server)) {
    step_server(link.server, coordinator::Received{id,
                                                   addresses_of(link.node, link.server),
                                                   {job_id, send.attempt, send.message}});
    return;
  }
  const Node& callee = nodes_[link.server];
  if (callee.link && callee.has_roster)
    send_to_agent(id, protocol::Referral{address_of(links_[*callee.link].server), 1});
  close_at_server(id);
  const std::string& visitor = nodes_[link.node].id;
  if (!callee.link && callee.has_roster && callee.last_server.address == address_of(link.node) &&
      callee.last_server.id != visitor)
    tell(link.server, 0s, Answered{callee.last_server, protocol::Ballot{.from = visitor}});
}

void Wiring::send_to_agent(LinkId id, const protocol::Message& message) {
  if (id == calls_link || !links_[id].is_open_at_server) return;
  const int node = links_[id].node;
  transmit(id, node, [this, node, id, message] {
    if (nodes_[node].link != id) return;
    if (const auto* const roster = std::get_if<protocol::Roster>(&message)) {
      nodes_[node].has_roster = true;
      nodes_[node].last_server = roster->server;
    }
    step_agent(node, Received{message});
  });
}

}  // namespace ddprun::test
