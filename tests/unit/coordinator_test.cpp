// Whole jobs are the simulator's business. These are the coordinator's single decisions.

#include "rendezvous/coordinator/coordinator.hpp"

#include <csignal>

#include "catch.hpp"
#include "rendezvous/coordinator/assignments.hpp"
#include "rendezvous/coordinator/gpu_shares.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace ddprun::test {
namespace {

using namespace protocol;

Join join_of(int node, int nodes) {
  const std::string name = "gpu" + std::to_string(node);
  return {.token = name,
          .id = name,
          .host = name,
          .terms = {{nodes, nodes}},
          .node_rank = node,
          .workers = 2};
}

class Server {
 public:
  explicit Server(int nodes) {
    for (int node = 0; node < nodes; ++node) hear(node, join_of(node, nodes));
  }

  void hear(LinkId link, Message message, int attempt = 0) {
    actions_ = coordinator_.step(
        coordinator::Received{link, {"10.0.0.2", "10.0.0.1"}, {"job", attempt, std::move(message)}},
        now_);
  }

  void pass(Duration time) { now_ += time; }

  // What the last step sent of this type, once for each receiver.
  template <class Body>
  std::vector<Body> sent() const {
    std::vector<Body> bodies;
    for (const coordinator::Action& action : actions_) {
      const auto* const send = std::get_if<coordinator::Send>(&action);
      const Body* const body = send == nullptr ? nullptr : std::get_if<Body>(&send->message);
      if (body != nullptr) bodies.insert(bodies.end(), send->links.size(), *body);
    }
    return bodies;
  }

 private:
  Coordinator coordinator_{"job"};
  TimePoint now_{1h};
  std::vector<coordinator::Action> actions_;
};

std::vector<Assignment> assignments_of(const std::vector<JoiningNode>& joiners) {
  std::vector<const JoiningNode*> nodes;
  nodes.reserve(joiners.size());
  for (const JoiningNode& joiner : joiners) nodes.push_back(&joiner);
  return assign(nodes);
}

}  // namespace

TEST_CASE("an assignment does not grow with the job") {
  const auto size_with = [](int nodes) {
    return encode(Envelope{"job", 0, Server(nodes).sent<Assignment>().back()}).size();
  };
  // Only its numbers get more digits.
  CHECK(size_with(1000) < size_with(2) + 23);
}

TEST_CASE("messages of another attempt are dropped") {
  Server server(2);
  server.hear(1, Alarm{}, 7);
  CHECK(server.sent<Gather>().empty());
  server.hear(1, Alarm{});
  CHECK(server.sent<Gather>().size() == 2);
}

TEST_CASE("an agent that redials gets its assignment again") {
  Server server(2);
  Join again = join_of(1, 2);
  again.run = "gpu0";
  again.resume_state.emplace();
  server.hear(9, again);
  CHECK(server.sent<Assignment>().at(0).first_rank == 2);
  again.token = "of an earlier job";
  server.hear(10, again);
  CHECK(server.sent<Verdict>().at(0).exit_code() == 125);
}

TEST_CASE("a signal that every node got is relayed once, and a repeated one again") {
  Server server(3);
  server.hear(0, Relay{SIGUSR1});
  CHECK(server.sent<Relay>().size() == 3);
  server.hear(1, Relay{SIGUSR1});
  CHECK(server.sent<Relay>().empty());
  server.hear(0, Relay{SIGUSR1});
  CHECK(server.sent<Relay>().size() == 3);
  server.pass(2s);
  server.hear(2, Relay{SIGUSR1});
  CHECK(server.sent<Relay>().size() == 3);
  server.hear(2, Relay{SIGSEGV});
  CHECK(server.sent<Relay>().empty());
}

TEST_CASE("postings beyond the limit end the job, and say why") {
  Server server(2);
  const std::string largest(max_posting_hex_bytes, 'a');
  std::size_t posted = 0;
  for (; server.sent<Verdict>().empty() && posted <= KeyValueStore::max_bytes;
       posted += largest.size())
    server.hear(0, Posting{0, std::to_string(posted), largest});
  CHECK(posted == KeyValueStore::max_bytes);
  CHECK(server.sent<Verdict>().at(0).causes.at(0).summary ==
        "the workers exchanged over 256 MiB of start-up data");
}

TEST_CASE("a wait for a posting ends with the posting, or with its rank") {
  Server server(2);
  server.hear(1, Lookup{0, "id"});
  server.hear(1, Lookup{1, "id"});
  CHECK(server.sent<Posting>().empty());
  server.hear(0, Posting{0, "id", "ab"});
  CHECK(server.sent<Posting>().at(0).value == "ab");
  server.hear(0, Finished{{1}});
  CHECK(!server.sent<Posting>().at(0).value);
}

TEST_CASE("the master address is node 0's as its peers reach it") {
  JoiningNode remote{join_of(1, 2), {"10.0.0.2", "10.0.0.1"}};
  remote.join.contact.dialed_address = "10.0.0.1";
  for (const LinkAddresses& own : {LinkAddresses{}, LinkAddresses{"127.0.0.1", "127.0.1.1"}}) {
    CHECK(assignments_of({{join_of(0, 2), own}, remote}).at(1).master_address == "10.0.0.1");
  }
  CHECK(assignments_of({remote, {join_of(0, 2), {}}}).at(1).master_address == "10.0.0.2");

  // Behind NAT, peers dial one address and the node owns another.
  remote.join.contact.dialed_address = "192.0.2.1";
  const Assignment first = assignments_of({{join_of(0, 2), {}}, remote}).at(0);
  CHECK(first.master_address == "192.0.2.1");
  CHECK(first.own_address == "10.0.0.1");
}

TEST_CASE("each node tests the network against the next one on another machine") {
  const auto neighbours = [](const std::vector<std::string>& addresses) {
    std::vector<JoiningNode> nodes;
    nodes.reserve(addresses.size());
    for (const std::string& address : addresses) nodes.push_back({{}, {address, "10.0.0.1"}});
    std::vector<int> found;
    for (const Assignment& node : assignments_of(nodes)) {
      found.push_back(node.neighbour ? node.neighbour->node_rank : -1);
    }
    return found;
  };
  CHECK(neighbours({"", "127.0.0.1", "10.0.0.1"}) == std::vector{-1, -1, -1});
  CHECK(neighbours({"", "10.0.0.2", "10.0.0.2", "10.0.0.1"}) == std::vector{1, 3, 3, 1});
}

TEST_CASE("roles count their own ranks") {
  std::vector<JoiningNode> nodes{{join_of(0, 3)}, {join_of(1, 3)}, {join_of(2, 3)}};
  nodes[1].join.role = "reader";
  nodes[2].join.workers = 5;
  const Assignment last = assignments_of(nodes).back();
  CHECK(std::tuple(last.first_rank, last.world_size) == std::tuple(4, 9));
  CHECK(std::tuple(last.role_first_rank, last.role_world_size) == std::tuple(2, 7));
}

TEST_CASE("nodes with overlapping GPU lists get disjoint GPUs, or none at all") {
  Join wide{.workers = 2, .gpus = {"a", "b", "c"}};
  const Join narrow{.workers = 1, .gpus = {"a"}};
  std::vector<NodeShare> shares = share_gpus({&wide, &narrow});
  CHECK(shares[0].gpus.positions == std::vector{1, 2});
  CHECK(shares[1].gpus.positions == std::vector{0});

  wide.workers = 3;
  shares = share_gpus({&wide, &narrow});
  CHECK(shares[1].gpus.positions.empty());
  CHECK(shares[1].gpus.workers_wanting == 4);
}

TEST_CASE("a large job's answers get the time that it takes to read them") {
  const auto is_decided_after_a_second = [](int nodes) {
    const TimePoint opened(1h);
    std::vector<NodeEvidence> files(nodes);
    FailureCollector collector(std::move(files), 5s, opened);
    collector.record_evidence(0, {{.finding = Finding::crashed, .exit_code = 139}}, opened);
    return collector.decide(opened + 1s).has_value();
  };
  CHECK(is_decided_after_a_second(10));
  CHECK_FALSE(is_decided_after_a_second(10'000));
}

TEST_CASE("a weak cause waits for a rank that has not said whether it is unwinding") {
  const TimePoint opened(1h);
  FailureCollector collector(std::vector<NodeEvidence>(2), 100ms, opened);
  const auto tell = [&](Finding first) {
    collector.record_evidence(0,
                              {{.rank = 0, .finding = first, .alive = false},
                               {.rank = 1, .finding = Finding::lost_peer, .alive = false}},
                              opened);
  };
  tell(Finding::finished);
  collector.record_evidence(1, {{.rank = 2, .is_yet_to_answer = true}}, opened);
  CHECK_FALSE(collector.decide(opened + 1s));
  const auto blamed_after = [&](Duration wait) {
    return collector.decide(opened + wait).value().causes.at(0).rank;
  };

  SECTION("it is") {
    collector.record_evidence(1, {{.rank = 2, .finding = Finding::unwinding}}, opened + 1s);
    CHECK(blamed_after(1100ms) == 2);
  }
  SECTION("it is not") {
    collector.record_evidence(1, {{.rank = 2}}, opened + 1s);
    CHECK(blamed_after(1100ms) == 0);
  }
  SECTION("it never says") { CHECK(blamed_after(2100ms) == 0); }
  SECTION("a stronger cause turns up") {
    tell(Finding::exited);
    CHECK(blamed_after(1100ms) == 0);
  }
}

}  // namespace ddprun::test
