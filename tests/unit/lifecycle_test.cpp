#include "agent/lifecycle/lifecycle.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include "catch.hpp"
#include "launcher/render/node_event_text.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::test {
namespace {

namespace lc = lifecycle;

// Node 1 of 2, with two workers, whose server is embedded in node 0.
struct ScriptedNode {
  explicit ScriptedNode(int max_restarts = 0, Duration alarm_delay = {})
      : agent({.token = "t", .host = "gpu02", .terms = {.nodes = {2, 2}, .policy = {max_restarts}}},
              "the server", now, alarm_delay) {
    on(lc::Connected{});
  }

  ScriptedNode& on(lc::Event event) {
    actions = agent.step(std::move(event), now);
    return *this;
  }
  ScriptedNode& hear(protocol::Message message) { return on(lc::Received{std::move(message)}); }

  // Keeps the actions of all that time. A server that answers does so at every step.
  ScriptedNode& pass(Duration time, bool server_answers = true) {
    std::vector<lc::Action> all;
    for (const TimePoint end = now + time; agent.next_wake() <= end || now < end;) {
      now = std::clamp(agent.next_wake(), now, end);
      server_answers ? hear(protocol::Heartbeat{}) : on(lc::Tick{});
      all.insert(all.end(), actions.begin(), actions.end());
    }
    actions = std::move(all);
    return *this;
  }

  ScriptedNode& assign(int attempt = 0) {
    return hear(protocol::Assignment{.run = "run",
                                     .attempt = attempt,
                                     .node_rank = 1,
                                     .node_count = 2,
                                     .first_rank = 2,
                                     .workers = 2,
                                     .world_size = 4,
                                     .server_node = protocol::Peer{0, "gpu01"}});
  }
  ScriptedNode& start() { return assign().on(lc::Prepared{}).hear(protocol::Start{}); }

  template <class Action>
  std::vector<Action> did() const {
    std::vector<Action> found;
    for (const lc::Action& action : actions) {
      if (const auto* const each = std::get_if<Action>(&action)) found.push_back(*each);
    }
    return found;
  }
  template <class Message>
  std::vector<Message> sent() const {
    std::vector<Message> found;
    for (const lc::Send& send : did<lc::Send>()) {
      if (const auto* const each = std::get_if<Message>(&send.message)) found.push_back(*each);
    }
    return found;
  }
  bool said(std::string_view part) const {
    return std::ranges::any_of(did<lc::Say>(), [&](const lc::Say& say) {
      return contains(node_event_text(say.event, "host"), part);
    });
  }
  template <class Phase>
  bool is_in() const {
    return std::holds_alternative<Phase>(agent.current_phase());
  }
  Cause final_cause() const { return did<lc::Finish>().at(0).verdict.causes.at(0); }

  TimePoint now{1h};
  Lifecycle agent;
  std::vector<lc::Action> actions;
};

Verdict crash_verdict() { return {{{CauseKind::signal, 139, 0}}, "", 1s, 2, 4}; }
Verdict stop_verdict() { return {{{CauseKind::stopped, 128 + SIGINT}}, "", 1s, 2, 4}; }

}  // namespace

TEST_CASE("workers start only once this node and all others are ready") {
  ScriptedNode node;
  CHECK(node.sent<protocol::Join>().size() == 1);
  CHECK(node.assign().did<lc::Prepare>().size() == 1);
  CHECK(node.assign().did<lc::Prepare>().empty());
  CHECK(node.hear(protocol::Start{}).did<lc::StartWorkers>().empty());
  CHECK(node.on(lc::Prepared{}).sent<protocol::Ready>().size() == 1);
  CHECK(node.hear(protocol::Start{}).did<lc::StartWorkers>().size() == 1);
  CHECK(node.hear(protocol::Start{}).did<lc::StartWorkers>().empty());
}

TEST_CASE("an order to start that comes late is asked for again") {
  ScriptedNode node;
  node.assign().on(lc::Prepared{}).pass(3s).hear(protocol::Start{});
  CHECK(node.did<lc::StartWorkers>().empty());
  CHECK(node.sent<protocol::Ready>().size() == 1);
}

TEST_CASE("no worker is signalled between a failure and its verdict") {
  ScriptedNode node;
  node.start().on(lc::WorkerFailed{});
  CHECK(node.sent<protocol::Alarm>().size() == 1);
  CHECK(node.did<lc::Examine>().size() == 1);
  node.hear(protocol::Gather{.verdict_within = 5s});
  CHECK(node.on(lc::Examined{}).sent<protocol::Evidence>().size() == 1);
  CHECK(node.pass(5s).did<lc::AskToEnd>().empty());
  CHECK(node.hear(crash_verdict()).did<lc::AskToEnd>().at(0).signal == SIGTERM);
  CHECK(node.on(lc::WorkersGone{}).did<lc::Sweep>().at(0).is_last);
  CHECK(node.on(lc::Swept{}).did<lc::Finish>().at(0).verdict == crash_verdict());
  CHECK(node.agent.next_wake() == never);
}

TEST_CASE("a death that a scheduler's signal explains raises no alarm") {
  ScriptedNode node(0, 300ms);
  CHECK(node.start().on(lc::WorkerFailed{.settle = true}).sent<protocol::Alarm>().empty());
  SECTION("if that signal comes") {
    node.on(lc::StopSignal{SIGTERM}).hear(stop_verdict());
    CHECK(node.pass(1s).sent<protocol::Alarm>().empty());
  }
  SECTION("unless it does not") { CHECK(node.pass(300ms).sent<protocol::Alarm>().size() == 1); }
}

TEST_CASE("workers are killed when their grace is over, and a silent keeper is given up") {
  ScriptedNode node;
  node.start().hear(crash_verdict());
  CHECK(node.pass(4900ms).did<lc::Sweep>().empty());
  CHECK(node.pass(100ms).said("did not end within 5s (--teardown-timeout)"));
  CHECK(node.is_in<lc::phase::Sweeping>());
  CHECK(node.pass(7s).said("the keeper process does not answer"));
  CHECK(node.final_cause().exit_code == 139);
}

TEST_CASE("a scheduler's grace comes on top of the usual one") {
  ScriptedNode node;
  node.start().hear(stop_verdict()).pass(15s).on(lc::Reprieved{100s});
  CHECK(node.pass(129s).did<lc::Sweep>().empty());
  CHECK(node.pass(1s).did<lc::Sweep>().size() == 1);
}

TEST_CASE("a second Ctrl-C kills, but not its echo or a second SIGTERM") {
  ScriptedNode node;
  node.start().on(lc::StopSignal{SIGINT}).hear(stop_verdict());
  CHECK(node.on(lc::StopSignal{SIGINT}).did<lc::Sweep>().empty());
  CHECK(node.pass(1s).on(lc::StopSignal{SIGTERM}).did<lc::Sweep>().empty());
  CHECK(node.on(lc::StopSignal{SIGINT}).did<lc::Sweep>().size() == 1);
  CHECK(node.sent<protocol::Relay>().at(0).signal == SIGKILL);
}

TEST_CASE("after a stop the verdict waits for the other nodes' failed saves") {
  ScriptedNode node;
  node.start().hear(stop_verdict()).on(lc::WorkersGone{}).on(lc::Swept{});
  CHECK(node.is_in<lc::phase::Reporting>());
  node.hear(protocol::ShutdownFailures{{{CauseKind::exit, 7}}});
  CHECK(node.did<lc::Finish>().at(0).verdict.causes.at(1).exit_code == 7);
}

TEST_CASE("a new connection is told all that the last one may have lost") {
  ScriptedNode node;
  node.start().on(protocol::Lookup{0, "id"}).on(lc::WorkerFinished{2}).on(lc::WorkerFailed{});
  node.on(lc::Examined{{{.rank = 3}}}).on(lc::Disconnected{"reset"}).pass(100ms, false);
  node.on(lc::Connected{});
  CHECK(node.sent<protocol::Join>().at(0).run == "run");
  CHECK(node.sent<protocol::Lookup>().at(0).key == "id");
  CHECK(node.sent<protocol::Alarm>().size() == 1);
  CHECK(node.sent<protocol::Evidence>().at(0).workers.at(0).age == 100ms);
  CHECK(node.sent<protocol::Finished>().at(0).ranks == std::vector{2});
}

TEST_CASE("without its server a node blames the server's node, alone") {
  ScriptedNode node;
  node.start().on(lc::Disconnected{"closed"}).pass(2s, false);
  CHECK(node.is_in<lc::phase::Ending>());
  node.on(lc::WorkersGone{}).on(lc::Swept{});
  CHECK((node.final_cause().kind == CauseKind::node_lost && node.final_cause().host == "gpu01"));
  CHECK(!node.did<lc::Finish>().at(0).is_shared);
}

TEST_CASE("time in which the agent did not run is not the server's silence") {
  ScriptedNode node;
  node.start().now += 10min;
  CHECK(node.on(lc::Tick{}).is_in<lc::phase::Supervising>());
  CHECK(node.pass(120s, false).did<lc::AskToEnd>().size() == 1);
}

TEST_CASE("a restart is announced after the workers' last lines, and uses new ports") {
  ScriptedNode node(1);
  node.start().hear(protocol::Restart{"run", 0, 1, crash_verdict(), "restart 1 of 1"});
  CHECK(node.did<protocol::Notice>().empty());
  CHECK(!node.on(lc::WorkersGone{}).did<lc::Sweep>().at(0).is_last);
  CHECK(node.on(lc::Swept{}).did<lc::Renew>().size() == 1);
  const JobEvent event = node.on(lc::Renewed{4711}).did<protocol::Notice>().at(0).event;
  CHECK(!std::get<job_event::AttemptEnded>(event).verdict.succeeded());
  CHECK(node.sent<protocol::Cleared>().at(0).store_port == 4711);
  CHECK(node.assign(0).did<lc::Prepare>().empty());
  CHECK(node.assign(1).did<lc::Prepare>().size() == 1);
}

TEST_CASE("workers that the job has left behind get no grace") {
  ScriptedNode node(1);
  node.start().hear(protocol::Restart{.run = "run", .is_late = true});
  CHECK(node.did<lc::AskToEnd>().empty());
  CHECK(node.did<lc::Sweep>().at(0).linger == 0s);
}

TEST_CASE("a server that never answers ends the wait with the reason") {
  ScriptedNode node;
  node.on(lc::Disconnected{"connection refused"}).pass(600s, false);
  CHECK(node.final_cause().summary ==
        "could not reach the server within 10m 00s: connection refused");
}

}  // namespace ddprun::test
