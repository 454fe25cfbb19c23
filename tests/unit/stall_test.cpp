#include <algorithm>
#include <cstdint>
#include <utility>

#include "catch.hpp"
#include "dice.hpp"
#include "launcher/render/event_text.hpp"
#include "rendezvous/analysis/hangs/stragglers.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/coordinator/hang_detector.hpp"

namespace ddprun::test {
namespace {

// Nodes of four ranks, all of which wait in all_reduce #18.
struct Jammed {
  explicit Jammed(int node_count) {
    const GroupProgress world{.name = "0",
                              .size = 4 * node_count,
                              .entered = 18,
                              .unfinished = 18,
                              .recent = {{17, "all_reduce", "5"}, {18, "all_reduce", "5"}}};
    for (int node = 0; node < node_count; ++node) {
      nodes.push_back({node, "gpu" + std::to_string(node), 4 * node, 4});
      protocol::NodeSnapshot& seen = nodes.back().snapshots.emplace();
      for (int rank = 4 * node; rank < 4 * node + 4; ++rank) {
        seen.ranks.push_back({.rank = rank,
                              .pid = 100 + rank,
                              .activity = Activity::waiting,
                              .still_for = 60s,
                              .has_answered = true,
                              .position = {"all_reduce", false, {world}, {"in train"}}});
      }
    }
  }

  protocol::NodeSnapshot& of_node(int node) {
    std::optional<protocol::NodeSnapshot>& seen = nodes.at(node).snapshots;
    return seen ? *seen : seen.emplace();
  }
  RankSnapshot& operator[](int rank) { return of_node(rank / 4).ranks.at(rank % 4); }
  GroupProgress& world_of(int rank) { return (*this)[rank].position.groups.front(); }

  void fall_behind(int rank) {
    RankSnapshot& snapshot = (*this)[rank];
    snapshot.activity = Activity::sleeping;
    snapshot.doing = "sleeping";
    snapshot.position.call = "";
    snapshot.position.stack = {"in load"};
    world_of(rank).entered = 17;
    world_of(rank).unfinished = 0;
    world_of(rank).recent.pop_back();
  }

  void wait_in_pair(int rank, int first_rank, std::int64_t entered = 1) {
    (*this)[rank].position.call = entered > 0 ? "broadcast" : "";
    (*this)[rank].position.groups.push_back({"pair", first_rank, 2, entered, entered});
  }

  Cause cause() const {
    const JobSnapshot job(nodes);
    const std::optional<Stall> stall = find_stall(job, 60s);
    return stall ? stall->cause() : Cause{.summary = "none"};
  }

  std::vector<NodeEvidence> nodes;
};

// Runs a detector whose nodes answer at once, and notes when it speaks.
struct DetectorRun {
  explicit DetectorRun(const protocol::Timeouts& its_timeouts) : timeouts(its_timeouts) {
    job.fall_behind(2);
    detector.on_standstill(0, {0, 1, 3}, timeouts, now);
  }

  void until(Duration age) {
    for (; now <= began + age && !ending; now = std::max(now, detector.next_wake())) {
      for (const HangDetector::Action& action : detector.step(now)) take(action);
      if (detector.next_wake() > began + age && !has_answered) break;
      if (std::exchange(has_answered, false)) {
        for (const HangDetector::Action& action : detector.step(now)) take(action);
      }
    }
  }

  // With the snapshots as they are. The detector must have nothing else to say.
  void answer_survey() {
    const std::vector<HangDetector::Action> actions = detector.step(now);
    REQUIRE(actions.size() == 1);
    const protocol::Message& message = std::get<HangDetector::Send>(actions.front()).message;
    job.of_node(0).round = std::get<protocol::Survey>(message).round;
    detector.on_snapshots(0, job.of_node(0));
  }

  void take(const HangDetector::Action& action) {
    if (const auto* const end = std::get_if<HangDetector::EndJob>(&action)) {
      ending = now - began;
      CHECK(end->cause.rank == 2);
      return;
    }
    const protocol::Message& message = std::get<HangDetector::Send>(action).message;
    if (const auto* const notice = std::get_if<protocol::Notice>(&message))
      said.push_back(split(event_text(notice->event).front().text, ':').front());
    if (const auto* const survey = std::get_if<protocol::Survey>(&message)) {
      for (RankSnapshot& rank : job.of_node(0).ranks) rank.still_for = now - began;
      job.of_node(0).round = survey->round;
      detector.on_snapshots(0, job.of_node(0));
      has_answered = true;
    }
  }

  protocol::Timeouts timeouts;
  Jammed job{1};
  HangDetector detector{job.nodes, timeouts};
  TimePoint began{1h};
  TimePoint now = began + timeouts.stall_threshold().value_or(0s);
  bool has_answered = false;
  std::vector<std::string> said;
  std::optional<Duration> ending;
};

}  // namespace

TEST_CASE("the rank that skips a new_group is named, whichever others get past that call") {
  for (int ahead = 0; ahead < 8; ++ahead) {
    Jammed job(1);
    for (int rank = 0; rank < 4; ++rank) {
      Position& position = job[rank].position;
      position.call = "new_group";
      position.groups.front().unfinished = 0;
      position.recent_groups = {rank == 3 ? "all" : "some", "[]"};
      if ((ahead >> rank & 1) != 0)
        position.recent_groups.insert(position.recent_groups.begin(), "all");
      position.groups_made = static_cast<int>(position.recent_groups.size());
      position.new_group = position.recent_groups.front();
    }
    CHECK(job.cause().ranks == "3");
  }
}

TEST_CASE("a thousand ranks read as a few lines, with the odd one first") {
  Jammed job(250);
  job.fall_behind(617);
  const Cause cause = job.cause();
  CHECK(cause.rank == 617);
  CHECK(cause.evidence ==
        std::vector<std::string>{
            "rank 617 (gpu154, pid 717) is sleeping:", "  in load",
            "ranks 0-616,618-999 are waiting in all_reduce #18 (5):", "  in train"});

  for (int rank = 0; rank < 1000; rank += 2) job[rank].position.stack = {std::to_string(rank)};
  CHECK(job.cause().evidence.size() == 9);
}

TEST_CASE("a rank that ends while it is looked at is not said to be still running") {
  for (const bool has_ended : {false, true}) {
    Jammed job(1);
    for (int rank = 0; rank < (has_ended ? 4 : 3); ++rank)
      job[rank] = {.rank = rank, .activity = Activity::exited};
    HangDetector detector(job.nodes, {});
    detector.on_outlasting({3});
    REQUIRE(detector.step({}).size() == 1);
    job.of_node(0).round = 1;
    detector.on_snapshots(0, job.of_node(0));
    CHECK(detector.step({}).size() == (has_ended ? 0 : 1));
  }
}

TEST_CASE("whichever ranks are behind, stopped or unheard, only they are named") {
  Dice dice(7);
  for (int round = 0; round < 200; ++round) {
    Jammed job(dice.between(1, 5));
    const int culprit = dice.below(4 * static_cast<int>(job.nodes.size()));
    job.fall_behind(culprit);
    if (dice.one_in(2))
      job[culprit] = {
          .rank = culprit,
          .activity = dice.pick({Activity::stopped, Activity::computing, Activity::exited})};
    const Cause cause = job.cause();
    CHECK(cause.ranks == std::to_string(culprit));
    CHECK_FALSE(contains(cause.summary, "initialisation"));
  }
  Jammed job(2);
  job.nodes[1].snapshots.reset();
  CHECK(job.cause().ranks == "4-7");
}

TEST_CASE("a collective that the last rank has only just entered is no stall") {
  Jammed job(1);
  CHECK(contains(job.cause().summary, "have all entered all_reduce #18"));
  job[3].still_for = 1s;
  CHECK(job.cause().summary == "none");
}

TEST_CASE("a rank that computes beside an unfinished collective is not waiting, except on a GPU") {
  Jammed job(1);
  job.fall_behind(0);
  for (const int rank : {1, 2, 3}) {
    job[rank].activity = Activity::computing;
    job[rank].position.call = "";
  }
  CHECK(job.cause().summary == "none");
  job.world_of(1).on_gpu = true;
  CHECK(job.cause().rank == 0);
}

TEST_CASE("different sizes are a mismatch, and an even split blames nobody") {
  Jammed job(1);
  job.world_of(3).recent.back().size = "6";
  CHECK(job.cause().summary ==
        "the ranks disagree on collective #18: rank 3 on gpu0 entered all_reduce (6), but ranks "
        "0-2 entered all_reduce (5)");
  for (const int rank : {0, 1, 2, 3})
    job.world_of(rank).recent = {{18, "all_reduce", rank < 2 ? "5" : "6"}};
  CHECK(job.cause().kind == CauseKind::mismatch);
  CHECK_FALSE(job.cause().rank);
}

TEST_CASE("ranks that wait for each other in different groups") {
  Jammed job(1);
  job.fall_behind(3);
  job.wait_in_pair(3, 2);
  job[2].position.groups.push_back({"pair", 2, 2});
  CHECK(job.cause().kind == CauseKind::mismatch);
  CHECK(job.cause().rank == 3);

  // If its partner is free, the partner is the cause.
  job.fall_behind(2);
  CHECK(job.cause().kind == CauseKind::stall);
  CHECK(job.cause().ranks == "2");
}

TEST_CASE("after a timeout, ranks that are still waiting are not blamed") {
  Jammed job(2);
  job.fall_behind(5);
  job[0].activity = Activity::exited;
  CHECK(narrow_absent(JobSnapshot(job.nodes), {1, 2, 3, 4, 5, 6, 7}, {0}) == std::vector{5});
}

TEST_CASE("a stall is reported at once, then less and less often, and then its end") {
  DetectorRun run({});
  run.until(1h);
  run.detector.on_standstill(0, {1}, run.timeouts, run.began + 1h);
  CHECK(run.detector.step(run.began + 1h).empty());
  run.detector.on_standstill(0, {}, run.timeouts, run.began + 1h);
  run.take(run.detector.step(run.began + 1h).at(0));
  CHECK(run.said == std::vector<std::string>{"stalled for 1m 00s", "still stalled for 3m 00s",
                                             "still stalled for 9m 00s",
                                             "still stalled for 27m 00s",
                                             "the job moves again after 1h 00m"});
  CHECK(run.detector.next_wake() == never);
}

TEST_CASE("the stall timeout holds, whatever the warning's limit") {
  for (const std::optional<Duration> warn : {std::optional<Duration>(), {60s}, {1h}}) {
    DetectorRun run({.stall_warn = warn, .stall = 100s});
    run.until(1h);
    CHECK(run.ending == 100s);
    CHECK(run.said.size() == (warn == 60s ? 1U : 0U));
  }
}

TEST_CASE("a job that moves on between two ranks' answers is neither blamed nor ended") {
  DetectorRun run({.stall = 60s});
  run.job.world_of(2).entered = 18;
  run.job[2].still_for = 0s;
  REQUIRE(contains(run.job.cause().summary, "it does not finish"));
  run.answer_survey();

  for (RankSnapshot& rank : run.job.of_node(0).ranks) rank.still_for = 0s;
  run.answer_survey();
  CHECK(run.detector.step(run.now).empty());
}

TEST_CASE("a stall that is found too young is looked at again when it comes of age") {
  DetectorRun run({});
  for (RankSnapshot& rank : run.job.of_node(0).ranks) rank.still_for = 50s;
  run.answer_survey();
  CHECK(run.detector.step(run.now).empty());
  CHECK(run.detector.next_wake() == run.now + 10s);
}

TEST_CASE("a straggler is named once, and chance names nobody") {
  for (const bool has_straggler : {false, true}) {
    const Jammed job(8);
    Stragglers stragglers(job.nodes);
    Dice dice(3);
    std::vector<std::string> warnings;
    for (int report = 0; report < 8 * 300; ++report) {
      protocol::Pace pace{100s, std::vector<Duration>(4)};
      for (int sample = 0; sample < 4 * 50; ++sample) {
        const bool is_straggler = has_straggler && report % 8 == 2 && sample % 4 == 1;
        pace.waited[sample % 4] += dice.one_in(is_straggler ? 10 : 2) ? 2s : 0s;
      }
      if (const auto warning = stragglers.on_pace(report % 8, pace))
        warnings.push_back(event_text(*warning).front().text);
    }
    REQUIRE(warnings.size() == (has_straggler ? 1U : 0U));
    CHECK(
        (!has_straggler || contains(warnings.front(), "rank 9 on gpu2 is persistently the last")));
  }
}

}  // namespace ddprun::test
