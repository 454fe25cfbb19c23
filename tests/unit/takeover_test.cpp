// Whole takeovers are the simulator's business. These are their single decisions.

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "agent/lifecycle/succession.hpp"
#include "catch.hpp"
#include "launcher/sites/slurm/slurm.hpp"
#include "rendezvous/coordinator/coordinator.hpp"
#include "rendezvous/coordinator/quorum.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace ddprun::test {
namespace {

// Each letter is a voter, and the first is the server.
protocol::Roster roster_of(const std::string& voters, const std::string& former = "") {
  protocol::Roster roster{.epoch = {0, 1}};
  for (const char id : voters) roster.voters.push_back({.id = {id}});
  for (const char id : former) roster.former.push_back({.id = {id}});
  roster.server = roster.voters.front();
  return roster;
}

Agrees backed_by(const std::string& ids) {
  return [ids](const std::string& id) { return ids.find(id) != std::string::npos; };
}

constexpr TimePoint server_closed{1h};

// A voter that has just lost its server.
Succession searching_voter(const std::string& id, const protocol::Roster& roster) {
  Succession voter(id, 1min);
  voter.on_heard(server_closed);
  voter.on_roster(roster, server_closed);
  voter.on_disconnected(server_closed);
  voter.advance(server_closed);
  return voter;
}

bool takes_over(Succession& voter, Duration after = 1s) {
  return std::ranges::any_of(voter.advance(server_closed + after), [](const auto& action) {
    return std::holds_alternative<lifecycle::TakeOver>(action);
  });
}

// Answers each question in a voter's first minute without a server, and counts them.
int questions_to_scheduler(Succession& voter) {
  int questions = 0;
  for (TimePoint time = server_closed; time < server_closed + 1min; time += 100ms) {
    for (const lifecycle::Action& action : voter.advance(time)) {
      const auto* const question = std::get_if<lifecycle::AskScheduler>(&action);
      if (question == nullptr) continue;
      ++questions;
      voter.on_scheduler({question->voter.id, false}, time);
    }
  }
  return questions;
}

// The rosters that a job's start sends, once for each receiver.
std::vector<protocol::Roster> rosters_at_start(int nodes, int max_restarts) {
  Coordinator server("job");
  std::vector<protocol::Roster> rosters;
  for (int node = 0; node < nodes; ++node) {
    const std::string name = std::to_string(1000 + node);
    const protocol::Join join{.token = name,
                              .id = name,
                              .host = name,
                              .contact = {.vote_port = 1},
                              .terms = {.nodes = {nodes, nodes}, .policy = {max_restarts}},
                              .hosts_server = node == 0};
    const coordinator::Received received{static_cast<LinkId>(node), {}, {"job", 0, join}};
    for (const coordinator::Action& action : server.step(received, server_closed)) {
      const auto* const send = std::get_if<coordinator::Send>(&action);
      if (const auto* const roster = send ? std::get_if<protocol::Roster>(&send->message) : nullptr)
        rosters.insert(rosters.end(), send->links.size(), *roster);
    }
  }
  return rosters;
}

}  // namespace

TEST_CASE("no way of splitting the voters lets a server go on and another be elected") {
  for (const auto& roster : {roster_of("ab"), roster_of("abc"), roster_of("abcd"),
                             roster_of("ade", "abc"), roster_of("abcde", "ab")}) {
    for (unsigned split = 0; split < 16; ++split) {
      std::string with_server = "a";
      std::string others;
      for (unsigned each = 0; each < 4; ++each)
        ((split >> each & 1U) != 0 ? with_server : others) += static_cast<char>('b' + each);
      CHECK(!(is_half(roster, {}, backed_by(with_server)) &&
              is_majority(roster, {}, backed_by(others))));
    }
  }
}

TEST_CASE("a voter that was seen to end does not count, and one found gone only breaks a tie") {
  CHECK(!is_majority(roster_of("ab"), {}, backed_by("b")));
  CHECK(is_majority(roster_of("ab"), {.vanished = {"a"}}, backed_by("b")));
  CHECK(!is_majority(roster_of("abc"), {.vanished = {"a", "b"}}, backed_by("c")));
  CHECK(is_majority(roster_of("abc"), {.ended = {"a", "b"}}, backed_by("c")));
}

TEST_CASE("a node that has missed a change of voters cannot act on the launcher's word") {
  for (const int changes : {0, 1}) {
    Succession voter = searching_voter("c", roster_of("abc"));
    CHECK(!takes_over(voter));
    for (const char* const id : {"a", "b"}) voter.on_word({id, {0, changes}});
    CHECK(takes_over(voter) == (changes == 0));
  }
}

TEST_CASE("a voter that has long been without a server has lost its vote") {
  for (const Duration after : {59s, 61s}) {
    Succession voter = searching_voter("b", roster_of("ab"));
    voter.on_word({"a", {}});
    CHECK(takes_over(voter, after) == (after < 1min));
  }
}

TEST_CASE("a scheduler's word breaks a tie, unless the server may have finished the job since") {
  for (const bool has_ended : {false, true}) {
    for (const Duration after : {29s, 31s}) {
      Succession voter = searching_voter("b", roster_of("ab"));
      voter.on_scheduler({"a", has_ended}, server_closed + after);
      CHECK(takes_over(voter, after) == (has_ended && after < 30s));
    }
  }
}

TEST_CASE("a scheduler is asked a few times, and only if its answer would decide") {
  Succession of_two = searching_voter("b", roster_of("ab"));
  CHECK(questions_to_scheduler(of_two) == 4);
  Succession of_three = searching_voter("b", roster_of("abc"));
  CHECK(questions_to_scheduler(of_three) == 0);
}

TEST_CASE("only a list of the right node's tasks shows that one has ended") {
  const SlurmJob job{.id = "7", .step = SlurmStep{.id = "0"}};
  const std::string heading = "gpu1\nPID      JOBID    STEPID   LOCALID GLOBALID\n";
  const std::string look = heading + "213      7        2        0       0       \n";
  CHECK(shows_task_ended(look, job, "gpu1"));
  CHECK(shows_task_ended(look + "150 7 0 - -\n152 7 0 1 1\n", job, "gpu1"));
  CHECK(!shows_task_ended(look + "151 7 0 0 0\n", job, "gpu1"));
  CHECK(!shows_task_ended(look + "151 7 0+1 0 0\n", job, "gpu1"));
  CHECK(!shows_task_ended(look, job, "gpu2"));
  CHECK(!shows_task_ended(heading, job, "gpu1"));
}

TEST_CASE("a voter votes once in a term, and only when it has lost the server itself") {
  using enum protocol::Canvass::Purpose;
  const protocol::Roster roster = roster_of("abcde");
  const TimePoint soon = server_closed + 1s;
  Succession linked("b", 1min);
  linked.on_heard(soon);
  linked.on_roster(roster, soon);
  CHECK(!linked.on_canvass({vote, "c", 1, roster.epoch}, soon).is_granted);
  CHECK(linked.on_roster(roster, soon));

  Succession voter = searching_voter("b", roster);
  CHECK(!voter.on_canvass({vote, "e", 1, {0, 0}}, soon).is_granted);
  CHECK(voter.on_canvass({vote, "c", 1, roster.epoch}, soon).is_granted);
  CHECK(!voter.on_canvass({vote, "d", 1, roster.epoch}, soon).is_granted);
  CHECK(!voter.on_roster(roster, soon));
}

TEST_CASE("a roster does not grow with the job, and a job that cannot restart has none") {
  CHECK(rosters_at_start(10, 0).empty());
  const std::vector<protocol::Roster> rosters = rosters_at_start(500, 1);
  REQUIRE(rosters.size() == 500);
  CHECK(rosters.back().voters.size() == protocol::most_voters);
  CHECK(protocol::encode(protocol::Envelope{"job", 0, rosters.back()}).size() < 1000);
}

}  // namespace ddprun::test
