#include "rendezvous/coordinator/recovery.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/analysis/attempt_history.hpp"
#include "rendezvous/analysis/known_errors.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {
namespace {

constexpr Duration immediately = 10s;
constexpr Duration first_pause = 500ms;
constexpr Duration longest_pause = 60s;
constexpr std::size_t failures_remembered = 5;
constexpr int again_and_again = 3;
// A node lost during the network check looks like a firewall problem, so an elastic job retries
// this many such failures in a row without using its restart budget.
constexpr int free_false_starts = 3;

Duration pause_after(int streak) {
  constexpr int most_doublings = 10;
  if (streak < 2) return 0s;
  return std::min(longest_pause, first_pause * (1 << std::min(streak - 2, most_doublings)));
}

bool is_hopeless(const PastAttempt& before, PastAttempt now) {
  // Later than this, such an error may come from one rare batch.
  constexpr Duration start_up = 2min;
  const Duration elapsed = std::max(before.elapsed, now.elapsed);
  // The history's texts are cut short.
  std::vector<PastAttempt> alike;
  remember(alike, std::move(now));
  const std::optional<Cause>& cause = alike.front().cause;
  return before.cause && cause && before.cause->summary == cause->summary &&
         is_mistake_in_program(cause->summary, elapsed < start_up);
}

}  // namespace

Recovery::Decision Recovery::after_failure(int attempt, const Verdict& verdict,
                                           const Circumstances& circumstances) {
  if (!may_restart()) return {};
  if (std::string why = objection(attempt, verdict, circumstances.sheds_culprit); !why.empty())
    return {.text = std::move(why)};
  // If only one node of several had it, another node may do better.
  const bool may_be_of_node = verdict.nodes > 1 && !circumstances.culprit.empty();
  if (!may_be_of_node && !earlier_.empty() &&
      is_hopeless(earlier_.back(), in_brief(attempt, verdict)))
    return {.text = "the same error has come twice, and is of a kind that no restart mends"};

  // Node losses do not count towards the back-off, which would only delay the healthy nodes.
  streak_ = verdict.elapsed < immediately && !circumstances.lost_a_node ? streak_ + 1 : 0;
  false_starts_ = verdict.causes.front().kind == CauseKind::rendezvous ? false_starts_ + 1 : 0;
  const bool is_false_start = false_starts_ > 0 && false_starts_ <= free_false_starts;
  const bool is_resize = nodes_.min < nodes_.max && (circumstances.lost_a_node || is_false_start);
  const bool is_free = is_resize || circumstances.sheds_culprit;
  if (!is_free && is_spent()) {
    return {.text = restarts_ == 0 ? "only a change of nodes restarts a job without --max-restarts"
                                   : fmt::format("it has had its {} (--max-restarts)",
                                                 counted(restarts_, "restart"))};
  }

  remember(earlier_, in_brief(attempt, verdict));
  culprits_.push_back(circumstances.culprit);
  if (culprits_.size() > failures_remembered) culprits_.pop_front();
  const Duration pause = pause_after(streak_);
  std::string plan = is_free ? "restarting with the nodes that are left"
                             : fmt::format("restart {} of {}", ++restarts_, policy_.max_restarts);
  if (pause > 0s) {
    plan += fmt::format(", in {}, since {} attempts in a row failed at once", duration_text(pause),
                        streak_);
  }
  return {true, std::move(plan), pause};
}

std::string Recovery::objection(int attempt, const Verdict& verdict, bool sheds_culprit) const {
  for (const Cause& cause : verdict.causes) {
    if (sheds_culprit && cause.kind == CauseKind::spawn) continue;
    if (std::ranges::count(policy_.fatal_codes, cause.exit_code) > 0)
      return fmt::format("exit code {} is in --no-restart-on", cause.exit_code);
    if (cause.kind == CauseKind::spawn || (cause.kind == CauseKind::rendezvous && attempt == 0))
      return "another attempt would fail in the same way";
  }
  return {};
}

void Recovery::after_growth(int attempt, const Verdict& verdict) {
  remember(earlier_, in_brief(attempt, verdict));
}

void Recovery::learn(const protocol::ResumeState& resume_state) {
  restarts_ = std::max(restarts_, resume_state.restarts);
  for (const PastAttempt& attempt : resume_state.earlier) remember(earlier_, attempt);
}

std::string Recovery::suspicion_of(const std::vector<std::string>& names) const {
  const auto count = std::ranges::count_if(culprits_, [&](const std::string& culprit) {
    return std::ranges::count(names, culprit) > 0;
  });
  if (count < again_and_again) return {};
  return fmt::format("it was the culprit in {} of the last {} failures", count, culprits_.size());
}

}  // namespace ddprun
