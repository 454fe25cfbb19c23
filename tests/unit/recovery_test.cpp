#include "rendezvous/coordinator/recovery.hpp"

#include "catch.hpp"
#include "launcher/render/verdict_text.hpp"
#include "rendezvous/analysis/attempt_history.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace ddprun::test {
namespace {

Verdict failure_after(Duration elapsed, CauseKind kind = CauseKind::exit) {
  return {.causes = {{.kind = kind}}, .elapsed = elapsed, .nodes = 2};
}

}  // namespace

TEST_CASE("an error that no restart mends ends the job the second time") {
  const auto goes_on = [](const std::string& summary, Duration elapsed, const char* culprit = "") {
    Recovery recovery({.policy = {10}});
    Verdict verdict = failure_after(elapsed, CauseKind::exception);
    verdict.causes.front().summary = summary;
    CHECK(recovery.after_failure(0, verdict, {.culprit = culprit}).goes_on);
    return recovery.after_failure(1, verdict, {.culprit = culprit}).goes_on;
  };
  CHECK(!goes_on("SyntaxError: invalid syntax " + std::string(300, 'x'), 1h));
  CHECK(!goes_on("exited with code 2: t.py: error: unrecognized arguments: --lr", 3s));
  CHECK(!goes_on("ModuleNotFoundError: No module named 'apex'", 3s));
  CHECK(goes_on("ModuleNotFoundError: No module named 'apex'", 3s, "one node"));
  CHECK(goes_on("TypeError: 'NoneType' object is not subscriptable", 1h));
  CHECK(goes_on("ImportError: a.so: cannot read file data: Input/output error", 3s));
  CHECK(goes_on("OSError: [Errno 116] Stale file handle", 3s));
  CHECK(goes_on("RuntimeError: CUDA error: unspecified launch failure", 3s));
}

TEST_CASE("the pause doubles up to a minute, and a long attempt ends it") {
  Recovery recovery({.policy = {100}});
  std::vector<Duration> pauses;
  pauses.reserve(20);
  for (int attempt = 0; attempt < 20; ++attempt)
    pauses.push_back(
        recovery.after_failure(attempt, failure_after(1s, static_cast<CauseKind>(attempt % 2)), {})
            .pause);
  CHECK(std::tuple(pauses[0], pauses[1], pauses[2], pauses[19]) == std::tuple(0s, 500ms, 1s, 60s));
  CHECK(recovery.after_failure(20, failure_after(1min), {}).pause == 0s);
  CHECK(recovery.after_failure(21, failure_after(1s), {}).pause == 0s);
}

TEST_CASE("a blocked network ends a first attempt, and an elastic job's fourth in a row") {
  const Verdict blocked = failure_after(40s, CauseKind::rendezvous);
  Recovery recovery({.nodes = {1, 4}});
  CHECK(!recovery.after_failure(0, blocked, {}).goes_on);
  for (const int attempt : {1, 2, 3}) CHECK(recovery.after_failure(attempt, blocked, {}).goes_on);
  CHECK(!recovery.after_failure(4, blocked, {}).goes_on);
}

TEST_CASE("a culprit is forgiven as other failures push its own out of mind") {
  Recovery recovery({.policy = {100}});
  int attempt = 0;
  for (const char* culprit : {"a", "b", "a", "a", "c"})
    recovery.after_failure(attempt++, failure_after(1h), {.culprit = culprit});
  CHECK(!recovery.suspicion_of({"a"}).empty());
  CHECK(recovery.suspicion_of({"b"}).empty());
  recovery.after_failure(attempt, failure_after(1h), {});
  CHECK(recovery.suspicion_of({"a"}).empty());
}

TEST_CASE("any history fits a frame and a screen, and keeps its first and latest attempts") {
  const std::string worst(5000, '"');
  Verdict verdict{.causes = {{.host = worst,
                              .ranks = worst,
                              .headline = worst,
                              .summary = worst,
                              .evidence = std::vector(50, worst)}},
                  .nodes = 2};
  std::vector<PastAttempt> history;
  for (int attempt = 0; attempt < 1000; ++attempt) remember(history, in_brief(attempt, verdict));
  CHECK(std::pair(history.front().number, history.back().number) == std::pair(0, 999));
  verdict = {.nodes = 2, .attempts = 1001, .earlier = history};
  CHECK(protocol::encode(protocol::Envelope{.message = verdict}).size() < 700'000);
  CHECK(std::ranges::count(verdict_text(verdict), '\n') == 12);
}

}  // namespace ddprun::test
