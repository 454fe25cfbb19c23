#include "simulation/cluster.hpp"

#include <algorithm>
#include <csignal>
#include <deque>
#include <utility>

#include <fmt/core.h>

#include "agent/lifecycle/lifecycle.hpp"
#include "rendezvous/coordinator/coordinator.hpp"
#include "rendezvous/protocol/overloaded.hpp"
#include "simulation/fake_workers.hpp"

namespace ddprun::test {
namespace {

using namespace lifecycle;

constexpr Duration forever = Duration::max();
constexpr Duration longest_run = 20min;
const char* const job_id = "simulated";

// A stretch of true time in which something does not happen.
struct Gap {
  Duration from = forever;
  Duration until = forever;

  Duration postpone(Duration time) const { return time >= from && time < until ? until : time; }
};

struct Node {
  std::optional<Lifecycle> lifecycle;
  bool is_running = false;
  std::optional<LinkId> link;
  TimePoint wake = never;
  Gap unreachable;
  Gap starved;
};

// Like TCP: it keeps order, waits out a partition, and loses messages only by breaking.
struct Link {
  int node = 0;
  bool is_broken = false;
  bool is_open_at_server = true;
  Duration last_arrival{};
};

class Cluster {
 public:
  explicit Cluster(const Scenario& scenario)
      : scenario_(scenario),
        dice_(scenario.seed),
        workers_(scenario, timeline_, dice_,
                 [this](int node, Event event) { tell(node, timeline_.now(), std::move(event)); }),
        nodes_(scenario.nodes.size()),
        outcome_{.nodes = std::vector<NodeOutcome>(scenario.nodes.size())} {}

  Outcome run() {
    for (int node = 0; node < std::ssize(nodes_); ++node) {
      if (scenario_.fault == Fault::never_starts && is_culprits(node)) continue;
      ++running_;
      timeline_.at(scenario_.nodes[node].starts_at, [this, node] { start_agent(node); });
    }
    while (running_ > 0 && timeline_.now() < longest_run && timeline_.advance()) {
    }
    outcome_.ended = running_ == 0;
    outcome_.left_workers = workers_.any_alive();
    return outcome_;
  }

 private:
  bool is_culprits(int node) const { return scenario_.node_of(scenario_.culprit) == node; }
  TimePoint clock_of(int node) const { return scenario_.nodes[node].clock.read(timeline_.now()); }

  // Work for an agent's process waits while it is starved, and is dropped once it is gone.
  void on_agent(int node, Duration time, std::function<void()> work) {
    timeline_.at(time, [this, node, work = std::move(work)]() mutable {
      const Duration awake = nodes_[node].starved.postpone(timeline_.now());
      if (awake > timeline_.now()) {
        on_agent(node, awake, std::move(work));
      } else if (nodes_[node].is_running) {
        work();
      }
    });
  }

  void tell(int node, Duration time, Event event) {
    on_agent(node, time, [this, node, event = std::move(event)] { step_agent(node, event); });
  }

  void start_agent(int node) {
    const int count = static_cast<int>(nodes_.size());
    protocol::Join join{.token = fmt::format("token{}", node),
                        .host = fmt::format("gpu{}", node),
                        .nodes = {count, count},
                        .workers = scenario_.nodes[node].workers,
                        .timeouts = scenario_.timeouts};
    // Without node ranks, the order of host names has to give the same ones.
    if (scenario_.is_set_up_mistake() || scenario_.seed % 2 == 0) join.node_rank = node;
    if (is_culprits(node)) {
      if (scenario_.fault == Fault::repeated_node_rank) join.node_rank = 0;
      if (scenario_.fault == Fault::different_node_count) join.nodes = {count + 1, count + 1};
      if (scenario_.fault == Fault::missing_program) {
        join.fault = {
            .kind = CauseKind::spawn, .exit_code = exit_code::not_found, .host = join.host};
      }
    }
    nodes_[node].lifecycle.emplace(std::move(join), "the server", clock_of(node));
    nodes_[node].is_running = true;
    step_agent(node, Tick{});
    dial(node);
  }

  void exit_agent(int node) {
    nodes_[node].is_running = false;
    --running_;
    hang_up(node);
    for (LinkId id = 0; node == 0 && id < links_.size(); ++id) close_at_server(id);
  }

  void step_agent(int node, Event event) {
    Node& state = nodes_[node];
    const auto carry_out = Overloaded{
        [&](Send& send) { send_to_server(node, std::move(send.message)); },
        [&](Redial) { disconnect(node); },
        [&](Prepare& prepare) {
          outcome_.nodes[node].assignment = std::move(prepare.assignment);
          tell(node, timeline_.now() + dice_.between(0s, 3 * scenario_.longest_delay), Prepared{});
          if (node != 0 && dice_.one_in(20)) {
            timeline_.after(dice_.between(0s, 6 * scenario_.longest_delay),
                            [this, node] { reset(node); });
          }
        },
        [&](StartWorkers) { start_workers(node); },
        [&](Examine examine) { workers_.examine(node, examine.settle); },
        [&](const protocol::Survey& survey) {
          tell(node, timeline_.now() + 100ms, Observed{protocol::Sightings{.round = survey.round}});
        },
        [&](AskToEnd ask) { workers_.ask_to_end(node, ask.signal); },
        [&](Sweep) { workers_.sweep(node); },
        [&](Finish& finish) { finish_agent(node, std::move(finish.verdict)); },
        [](const auto&) {},
    };
    for (Action& action : state.lifecycle->step(std::move(event), clock_of(node))) {
      std::visit(carry_out, action);
    }
    const TimePoint wake = state.lifecycle->next_wake();
    if (std::exchange(state.wake, wake) == wake) return;
    on_agent(node, scenario_.nodes[node].clock.time_of(wake), [this, node, wake] {
      if (nodes_[node].wake != wake) return;
      nodes_[node].wake = never;
      step_agent(node, Tick{});
    });
  }

  void finish_agent(int node, Verdict verdict) {
    outcome_.nodes[node].verdict = std::move(verdict);
    if (node != 0) {
      exit_agent(node);
      return;
    }
    hang_up(0);
    on_agent(0, timeline_.now(), [this] { step_server(coordinator::Tick{}); });
  }

  void step_server(coordinator::Event event) {
    const auto carry_out = Overloaded{
        [&](const coordinator::Send& send) {
          for (const LinkId id : send.links) send_to_agent(id, send.message);
        },
        [&](coordinator::Close close) { close_at_server(close.link); },
    };
    for (coordinator::Action& action : server_.step(std::move(event), clock_of(0))) {
      std::visit(carry_out, action);
    }
    if (outcome_.nodes[0].verdict && (server_.is_done() || !server_.has_ended())) {
      exit_agent(0);
      return;
    }
    const TimePoint wake = server_.next_wake();
    if (std::exchange(server_wake_, wake) == wake) return;
    on_agent(0, scenario_.nodes[0].clock.time_of(wake), [this, wake] {
      if (server_wake_ != wake) return;
      server_wake_ = never;
      step_server(coordinator::Tick{});
    });
  }

  void start_workers(int node) {
    workers_.start(node);
    for (const Nuisance& nuisance : scenario_.nuisances) {
      if (nuisance.node == node) timeline_.after(nuisance.at, [&, this] { bother(nuisance); });
    }
    if (is_culprits(node)) timeline_.after(scenario_.fault_at, [this, node] { strike(node); });
  }

  void bother(const Nuisance& nuisance) {
    Node& node = nodes_[nuisance.node];
    const Gap gap{timeline_.now(), timeline_.now() + nuisance.length};
    if (nuisance.kind == Nuisance::Kind::blip) node.unreachable = gap;
    if (nuisance.kind == Nuisance::Kind::starvation) node.starved = gap;
    if (nuisance.kind == Nuisance::Kind::reset) reset(nuisance.node);
  }

  void reset(int node) {
    const std::optional<LinkId> link = std::exchange(nodes_[node].link, std::nullopt);
    if (!link) return;
    // The server may not hear of it before the agent is back.
    if (dice_.one_in(2)) transmit(*link, 0, [this, id = *link] { on_closed_by_agent(id); }, false);
    links_[*link].is_broken = true;
    disconnect(node);
  }

  void strike(int node) {
    if (scenario_.fault == Fault::operator_stop) tell(node, timeline_.now(), StopSignal{SIGTERM});
    if (scenario_.fault == Fault::agent_killed) {
      workers_.kill_with_agent(node);
      exit_agent(node);
    }
    if (scenario_.fault == Fault::cut_off) {
      nodes_[node].unreachable = {timeline_.now(), forever};
      timeline_.after(dice_.between(1s, 200s), [this] { workers_.time_out_collectives(-1); });
    }
  }

  Duration arrival_time(int node) {
    if (node == 0) return timeline_.now();
    const Duration time = timeline_.now() + dice_.between(0s, scenario_.longest_delay);
    return nodes_[0].unreachable.postpone(nodes_[node].unreachable.postpone(time));
  }

  void transmit(LinkId id, int receiver, std::function<void()> arrive, bool can_be_lost = true) {
    Link& link = links_[id];
    link.last_arrival = std::max(link.last_arrival, arrival_time(link.node));
    on_agent(receiver, link.last_arrival, [&link, can_be_lost, arrive = std::move(arrive)] {
      if (!link.is_broken || !can_be_lost) arrive();
    });
  }

  void dial(int node) {
    constexpr Duration dial_timeout = 3s;
    const Duration answered = arrival_time(node);
    const bool times_out = answered > timeline_.now() + dial_timeout;
    on_agent(node, times_out ? timeline_.now() + dial_timeout : answered, [=, this] {
      if (times_out || !nodes_[0].is_running) {
        step_agent(node, Disconnected{"no answer"});
        on_agent(node, timeline_.now() + dice_.between(100ms, 300ms), [=, this] { dial(node); });
        return;
      }
      nodes_[node].link = links_.size();
      links_.push_back({.node = node});
      step_agent(node, Connected{.dialed_address = "10.0.0.0", .hosts_server = node == 0});
    });
  }

  void disconnect(int node) {
    hang_up(node);
    tell(node, timeline_.now(), Disconnected{"the connection was closed"});
    on_agent(node, timeline_.now() + 4ms, [this, node] { dial(node); });
  }

  void hang_up(int node) {
    if (const std::optional<LinkId> id = std::exchange(nodes_[node].link, std::nullopt)) {
      transmit(*id, 0, [this, id = *id] { on_closed_by_agent(id); });
    }
  }

  void on_closed_by_agent(LinkId id) {
    if (std::exchange(links_[id].is_open_at_server, false)) step_server(coordinator::Closed{id});
  }

  void close_at_server(LinkId id) {
    if (!std::exchange(links_[id].is_open_at_server, false)) return;
    const int node = links_[id].node;
    transmit(id, node, [this, node, id] {
      if (nodes_[node].link == id) disconnect(node);
    });
  }

  void send_to_server(int node, protocol::Message message) {
    const std::optional<LinkId> link = nodes_[node].link;
    if (!link) return;
    if (!std::holds_alternative<protocol::Heartbeat>(message)) ++outcome_.nodes[node].messages_sent;
    transmit(*link, 0, [this, node, id = *link, message = std::move(message)] {
      if (!links_[id].is_open_at_server) return;
      const LinkAddresses remote{fmt::format("10.0.{}.{}", node / 256, node % 256), "10.0.0.0"};
      step_server(
          coordinator::Received{id, node == 0 ? LinkAddresses{} : remote, {job_id, 0, message}});
    });
  }

  void send_to_agent(LinkId id, const protocol::Message& message) {
    const int node = links_[id].node;
    if (!links_[id].is_open_at_server) return;
    transmit(id, node, [this, node, id, message] {
      if (nodes_[node].link == id) step_agent(node, Received{message});
    });
  }

  const Scenario& scenario_;
  Dice dice_;
  Timeline timeline_;
  FakeWorkers workers_;
  Coordinator server_{job_id};
  TimePoint server_wake_ = never;
  std::vector<Node> nodes_;
  std::deque<Link> links_;
  int running_ = 0;
  Outcome outcome_;
};

}  // namespace

Outcome simulate(const Scenario& scenario) { return Cluster(scenario).run(); }

}  // namespace ddprun::test
