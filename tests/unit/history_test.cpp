#include "agent/inspect/samples.hpp"
#include "catch.hpp"
#include "launcher/history/history_builder.hpp"
#include "launcher/render/event_text.hpp"
#include "rendezvous/analysis/time_account.hpp"

using namespace ddprun;

namespace {

std::vector<Duration> totals_of(const TimeAccount& account, Duration now) {
  using enum TimeUse;
  return {account.total(start_up, now), account.total(training, now), account.total(stall, now),
          account.total(recovery, now)};
}

}  // namespace

TEST_CASE("wall time divides into start-up, training, stalls and recovery") {
  TimeAccount account;
  account.note(0s, job_event::AttemptBegan{});
  account.note(10s, job_event::FirstStep{});
  account.note(100s, job_event::Stalled{.waited = 60s});
  account.note(110s, job_event::MovesAgain{});
  account.note(200s, job_event::AttemptEnded{});
  account.note(203s, job_event::AttemptBegan{.attempt = 1});
  account.note(215s, job_event::FirstStep{});
  CHECK(totals_of(account, 300s) == std::vector<Duration>{10s, 205s, 70s, 15s});
  CHECK(account.lost(300s) == 85s);
}

TEST_CASE("training since the snapshot that a job resumes from is lost, and only once") {
  TimeAccount account;
  account.note(0s, job_event::AttemptBegan{});
  account.note(10s, job_event::FirstStep{});
  account.note(90s, job_event::Stalled{.waited = 10s});
  account.note(90s, job_event::MovesAgain{});
  account.note(100s, job_event::AttemptEnded{});
  account.note(101s, job_event::AttemptBegan{.attempt = 1});
  account.note(102s, job_event::Resumed{});
  CHECK(account.total(TimeUse::redone, 102s) == 0s);
  account.note(105s, job_event::Resumed{.age = 35s});
  account.note(105s, job_event::Resumed{.age = 35s});
  account.note(110s, job_event::FirstStep{});
  CHECK(totals_of(account, 200s) == std::vector<Duration>{10s, 150s, 10s, 10s});
  CHECK(account.total(TimeUse::redone, 200s) == 20s);
  CHECK(account.lost(200s) == 40s);
}

TEST_CASE("a server that has taken over counts the steps that were undone before its time") {
  TimeAccount account;
  account.note(100s, job_event::AttemptEnded{});
  account.note(105s, job_event::Resumed{.age = 25s});
  CHECK(account.total(TimeUse::redone, 105s) == 20s);
}

TEST_CASE("a program that shows no steps trains for as long as it runs") {
  TimeAccount account;
  account.note(0s, job_event::AttemptBegan{});
  account.note(50s, job_event::AttemptEnded{});
  account.note(52s, job_event::AttemptBegan{.attempt = 1});
  CHECK(totals_of(account, 60s) == std::vector<Duration>{0s, 58s, 0s, 2s});
}

TEST_CASE("a long job's history stays bounded, and keeps its totals and peaks") {
  constexpr int attempts = 3000;
  HistoryBuilder builder({}, recorded_text);
  const TimePoint origin = Clock::now();
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const Duration at = attempt * 10s;
    const Verdict failure{.causes = {{.headline = "it broke", .evidence = {"a line"}}},
                          .elapsed = 9s};
    builder.note(job_event::AttemptBegan{.attempt = attempt, .at = at, .nodes = 1, .hosts = {"a"}},
                 origin + at);
    builder.note(job_event::Usage{.memory = attempt == 1234 ? 99U : 1U}, origin + at + 1s);
    builder.note(job_event::GpuWarning{0, "a", "it is hot"}, origin + at + 2s);
    builder.note(job_event::AttemptEnded{.attempt = attempt, .verdict = failure}, origin + at + 9s);
  }
  const JobHistory history = parse_history(history_text(builder.history())).value();
  CHECK(history.attempts.size() == HistoryBuilder::most_attempts);
  CHECK(history.attempts.front().number == 0);
  CHECK(history.attempts.back().number == attempts - 1);
  CHECK(std::ssize(history.notes) + history.dropped_notes == attempts);
  CHECK(history.notes.size() == HistoryBuilder::most_notes);
  CHECK(history.samples.size() <= HistoryBuilder::most_samples);
  CHECK(std::ranges::max(history.samples, {}, &JobHistory::Sample::memory).memory == 99);
  CHECK(history.time.lost(attempts * 10s) == attempts * 1s);
  CHECK(history_text(history).size() < 500'000);
}

TEST_CASE("a takeover comes before the attempt that the new server begins") {
  HistoryBuilder builder({}, recorded_text);
  const TimePoint origin = Clock::now();
  builder.note(job_event::AttemptBegan{.nodes = 1, .hosts = {"a"}}, origin);
  builder.note(job_event::ServerMoved{"a", "b", 1}, origin + 10s);
  builder.note(job_event::AttemptBegan{.attempt = 1, .at = 9990ms, .nodes = 1, .hosts = {"b"}},
               origin + 10s);
  const JobHistory history = parse_history(history_text(builder.history())).value();
  CHECK(history.notes.at(0).at < history.attempts.at(1).began);
}

TEST_CASE("equal frames of consecutive samples become one slice") {
  const SampledFrame outer{"main", "/w/train.py"};
  const SampledFrame load{"load", "/w/train.py"};
  const SampledFrame reduce{"all_reduce", "/site-packages/torch/distributed/distributed_c10d.py"};
  const SampledThread thread{
      true, {{0s, {outer, load}}, {1s, {outer, load}}, {3s, {outer, reduce}}, {4s, {}}}};
  const inspection::Track track = track_of(thread, 10);
  REQUIRE(track.slices.size() == 3);
  CHECK(track.slices[0].length == 4s);
  CHECK(track.slices[1].length == 3s);
  CHECK(track.slices[2].from == 3s);
  CHECK(track.functions.at(2).is_collective);
  CHECK(track.places.at(0).name == "load (train.py)");
  CHECK(track.places.at(1).name == "main (train.py) > all_reduce");
  CHECK(track_of(thread, 2).slices.back().length == 3s);
}
