// Hang detection across a simulated cluster: production lifecycles, coordinator and HangDetector,
// with ranks that wait in one all-reduce for a rank that is late or never comes.

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "catch.hpp"
#include "launcher/render/event_text.hpp"
#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/timing.hpp"
#include "seeds.hpp"
#include "simulation/wiring.hpp"

namespace ddprun::test {
namespace {

class HangingJob {
 public:
  static constexpr Duration stall_warn = 60s;
  static constexpr Duration stall_timeout = 300s;
  static constexpr Duration hangs_at = 30s;
  static constexpr int workers = 2;

  HangingJob(int seed, Duration lasts)
      : dice_(seed),
        node_count_(dice_.between(1, 12)),
        culprit_(dice_.below(workers * node_count_)),
        moves_at_(hangs_at + lasts),
        wiring_(layout(), timeline_, dice_,
                [this](int node, lifecycle::Action& action) { perform(node, action); }) {}

  void run() {
    for (int node = 0; node < node_count_; ++node) {
      wiring_.start_agent(
          node, {.token = fmt::format("token{}", node),
                 .host = fmt::format("gpu{}", node),
                 .terms = {.nodes = {node_count_, node_count_},
                           .timeouts = {.stall_warn = stall_warn, .stall = stall_timeout}},
                 .node_rank = node,
                 .workers = workers});
      if (node != 0 && dice_.one_in(2)) {
        timeline_.at(hangs_at + dice_.between(stall_warn, stall_timeout + 2s),
                     [this, node] { wiring_.reset(node); });
      }
    }
    while (wiring_.running() > 0 && timeline_.now() < 2h && timeline_.advance()) {
    }
    REQUIRE(std::ssize(verdicts) == node_count_);
  }

  int culprit() const { return culprit_; }

  int lost_round = 0;  // the survey to which the last node's answer is lost
  std::vector<Verdict> verdicts;
  std::vector<std::string> said;  // on node 0
  Duration ended_at{};

 private:
  Wiring::Layout layout() {
    Wiring::Layout layout{.longest_delay = dice_.pick<Duration>({200us, 60ms})};
    for (int node = 0; node < node_count_; ++node)
      layout.clocks.push_back({dice_.between(1h, 1000h), dice_.between(200, 100'000)});
    return layout;
  }

  bool is_hanging() const { return timeline_.now() >= hangs_at && timeline_.now() < moves_at_; }

  // As a ProgressWatcher does.
  void poll(int node, bool was_standing) {
    const bool is_standing = is_hanging() && timeline_.now() >= hangs_at + stall_warn;
    protocol::Standstill standstill;
    for (int rank = workers * node; rank < workers * (node + 1); ++rank) {
      if (is_standing && rank != culprit_) standstill.ranks.push_back(rank);
      if (timeline_.now() >= moves_at_ + 10s)
        wiring_.tell(node, 0s, lifecycle::WorkerFinished{rank});
    }
    if (is_standing || was_standing) wiring_.tell(node, 0s, lifecycle::Observed{standstill});
    if (timeline_.now() < moves_at_ + 10s)
      timeline_.after(timing::progress_poll(stall_warn), [=, this] { poll(node, is_standing); });
  }

  RankSnapshot snapshot_of(int rank) const {
    const bool waits = is_hanging() && rank != culprit_;
    const GroupProgress world{.name = "0",
                              .size = workers * node_count_,
                              .entered = waits ? 18 : 17,
                              .unfinished = waits ? 18 : 0};
    return {.rank = rank,
            .pid = 100 + rank,
            .activity = waits ? Activity::waiting : Activity::sleeping,
            .still_for = is_hanging() ? timeline_.now() - hangs_at : 0s,
            .has_answered = true,
            .position = {waits ? "all_reduce" : "", false, {world}, {"in train"}}};
  }

  // Nodes look at different moments, so the job may move on between two answers.
  void answer_survey(int node, int round) {
    timeline_.after(dice_.between(100ms, timing::position), [=, this] {
      protocol::NodeSnapshot snapshot{.round = round};
      for (int local_rank = 0; local_rank < workers; ++local_rank)
        snapshot.ranks.push_back(snapshot_of(workers * node + local_rank));
      wiring_.tell(node, 0s, lifecycle::Observed{std::move(snapshot)});
    });
  }

  void perform(int node, lifecycle::Action& action) {
    const auto answer = [&](lifecycle::Event event) { wiring_.tell(node, 1ms, std::move(event)); };
    const auto carry_out = Overloaded{
        [&](const lifecycle::Prepare&) { answer(lifecycle::Prepared{}); },
        [&](lifecycle::StartWorkers) { poll(node, false); },
        [&](const protocol::Survey& survey) {
          if (survey.round != lost_round || node != node_count_ - 1)
            answer_survey(node, survey.round);
        },
        [&](lifecycle::AskToEnd) { answer(lifecycle::WorkersGone{}); },
        [&](lifecycle::Sweep) { answer(lifecycle::Swept{}); },
        [&](const protocol::Notice& notice) {
          for (const Remark& remark : event_text(notice.event)) {
            if (node == 0) said.push_back(remark.text);
          }
        },
        [&](const lifecycle::Finish& finish) {
          verdicts.push_back(finish.verdict);
          ended_at = timeline_.now();
        },
        [](const auto&) {},
    };
    std::visit(carry_out, action);
  }

  Dice dice_;
  int node_count_;
  int culprit_;
  Duration moves_at_;
  Timeline timeline_;
  Wiring wiring_;
};

}  // namespace

TEST_CASE("a rank that never comes is named on every node, and no other") {
  for (const int seed : seeds(100)) {
    CAPTURE(seed);
    HangingJob job(seed, 1h);
    job.run();
    CAPTURE(job.said);
    for (const Verdict& verdict : job.verdicts) {
      REQUIRE(verdict.exit_code() == exit_code::stall);
      REQUIRE(verdict.causes.front().ranks == std::to_string(job.culprit()));
    }
    REQUIRE(job.ended_at >= HangingJob::hangs_at + HangingJob::stall_timeout);
    REQUIRE(job.ended_at < HangingJob::hangs_at + HangingJob::stall_timeout + 30s);
  }
}

TEST_CASE("a node is not blamed for one answer that was lost") {
  for (const int seed : seeds(30)) {
    CAPTURE(seed);
    HangingJob job(seed, 1h);
    job.lost_round = 1 + seed % 6;
    job.run();
    CAPTURE(job.said);
    for (const Verdict& verdict : job.verdicts)
      REQUIRE(verdict.causes.front().ranks == std::to_string(job.culprit()));
  }
}

TEST_CASE("a rank that comes before the timeout ends no job, and only it is ever named") {
  for (const int seed : seeds(100)) {
    CAPTURE(seed);
    const Duration lasts = Dice(seed).between(55s, HangingJob::stall_timeout);
    HangingJob job(seed, lasts);
    job.run();
    CAPTURE(job.said);
    REQUIRE(std::ranges::all_of(job.verdicts, &Verdict::succeeded));
    bool was_told = false;
    for (const std::string& line : job.said) {
      if (!contains(line, "stalled for")) continue;
      was_told = true;
      REQUIRE(contains(line, fmt::format(": rank {} on", job.culprit())));
    }
    if (lasts > HangingJob::stall_warn + 30s) REQUIRE(was_told);
  }
}

}  // namespace ddprun::test
