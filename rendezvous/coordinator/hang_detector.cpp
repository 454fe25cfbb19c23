#include "rendezvous/coordinator/hang_detector.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/analysis/hangs/stacks.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

// A stack report that the user asked for shows waits this long, even below the stall threshold.
constexpr Duration stack_report_threshold = 2s;

constexpr int most_repeated_surveys = 3;

bool has_answer_that_is_not_in(const std::vector<NodeEvidence>& earlier,
                               const std::vector<NodeEvidence>& later) {
  return !std::ranges::equal(earlier, later, [](const NodeEvidence& then, const NodeEvidence& now) {
    return then.snapshots || !now.snapshots;
  });
}

void shorten(std::optional<Duration>& limit, const std::optional<Duration>& other) {
  if (other) limit = std::min(limit.value_or(*other), *other);
}

}  // namespace

HangDetector::HangDetector(std::vector<NodeEvidence> nodes, const protocol::Timeouts& timeouts)
    : nodes_(std::move(nodes)), timeouts_(timeouts) {}

void HangDetector::on_standstill(int node_rank, const std::vector<int>& ranks,
                                 const protocol::Timeouts& timeouts, TimePoint now) {
  shorten(timeouts_.stall_warn, timeouts.stall_warn);
  shorten(timeouts_.stall, timeouts.stall);
  const std::vector<int> before = std::exchange(standing_[node_rank], ranks);
  if (ranks.empty()) standing_.erase(node_rank);

  if (episode_) {
    for (const int rank : before) {
      if (std::ranges::count(ranks, rank) == 0) episode_->witnesses.erase(rank);
    }
    if (!episode_->witnesses.empty()) return;
    announce(job_event::MovesAgain{now - episode_->began});
    episode_.reset();
    next_survey_ = now + threshold();
  }
  const bool has_new_rank =
      std::ranges::any_of(ranks, [&](int rank) { return std::ranges::count(before, rank) == 0; });
  if (has_new_rank) next_survey_ = std::min(next_survey_, std::max(now, earliest_survey_));
  if (standing_.empty()) next_survey_ = never;
}

void HangDetector::on_snapshots(int node_rank, protocol::NodeSnapshot snapshots) {
  if (snapshots.round == round_ && awaited_.erase(node_rank) > 0)
    nodes_.at(node_rank).snapshots = std::move(snapshots);
}

std::vector<HangDetector::Action> HangDetector::step(TimePoint now) {
  if (is_surveying_ && (awaited_.empty() || now >= round_deadline_)) close_round(now);
  const bool is_wanted = !next_viewers_.empty() || !next_outlasting_.empty();
  if (!is_surveying_ && (now >= next_survey_ || is_wanted)) {
    viewers_ = std::exchange(next_viewers_, {});
    outlasting_ = std::exchange(next_outlasting_, {});
    has_asked_debuggers_ = false;
    survey_all(now);
  }
  return std::exchange(actions_, {});
}

void HangDetector::survey_all(TimePoint now) {
  for (NodeEvidence& node : nodes_) node.snapshots.reset();
  open_round({}, {}, now);
}

void HangDetector::open_round(std::vector<int> nodes, std::vector<int> debug_ranks, TimePoint now) {
  is_surveying_ = true;
  round_deadline_ = now + timing::survey + (debug_ranks.empty() ? 0s : timing::debugger);
  awaited_ = {nodes.begin(), nodes.end()};
  for (const NodeEvidence& node : nodes_) {
    if (nodes.empty() && node.worker_count > 0) awaited_.insert(node.node_rank);
  }
  actions_.emplace_back(Send{std::move(nodes), protocol::Survey{++round_, std::move(debug_ranks)}});
}

void HangDetector::close_round(TimePoint now) {
  is_surveying_ = false;
  awaited_.clear();
  std::optional<std::vector<NodeEvidence>> earlier = std::exchange(unconfirmed_, std::nullopt);
  // A node that only missed a survey, as when its connection was reset, is not to be blamed for it.
  if (earlier && has_answer_that_is_not_in(*earlier, nodes_) && ++repeats_ <= most_repeated_surveys)
    earlier.reset();
  const bool is_confirmed = earlier && find_stall(JobSnapshot(nodes_), threshold());
  if (is_confirmed) nodes_ = std::move(*earlier);
  const JobSnapshot job(nodes_);
  const std::optional<Stall> stall =
      standing_.empty() ? std::nullopt : find_stall(job, threshold());

  const bool is_news =
      stall && is_due(*stall, now) && (!episode_ || episode_->headline != stall->headline);
  const bool would_blame = stall && (is_news || ends_job(*stall));
  RankStates wanted = would_blame ? stall->culprits : RankStates();
  const RankStates running = job.those([&](const RankState& seen) {
    return outlasting_.contains(seen.rank()) && seen.snapshot.activity != Activity::exited;
  });
  wanted.insert(wanted.end(), running.begin(), running.end());
  if (!viewers_.empty()) {
    for (const bool waits : {false, true}) {
      const RankStates more =
          job.those([&](const RankState& seen) { return seen.waits() == waits; });
      wanted.insert(wanted.end(), more.begin(), more.end());
    }
  }
  if (!std::exchange(has_asked_debuggers_, true) && ask_debuggers(wanted, now)) return;

  tell_of_blind_spots(job);
  if (!viewers_.empty()) show_stacks(job);
  if (!running.empty()) show_outlasting(job, running);
  viewers_.clear();
  outlasting_.clear();
  if (would_blame && !is_confirmed) {
    unconfirmed_ = nodes_;
    survey_all(now);
    return;
  }
  repeats_ = 0;
  if (stall && ends_job(*stall)) {
    Cause cause = stall->cause();
    cause.headline +=
        fmt::format("; nothing has moved for {} (--stall-timeout)", duration_text(stall->waited));
    actions_.emplace_back(EndJob{std::move(cause), stall->waited});
  } else if (stall && is_due(*stall, now)) {
    report(*stall, now);
  }
  plan_survey(job, stall, now);
}

bool HangDetector::is_due(const Stall& stall, TimePoint now) const {
  if (stall.is_busy() && known_as_busy_.contains(stall.culprits.front()->rank())) return false;
  return timeouts_.stall_warn && stall.waited >= *timeouts_.stall_warn &&
         (!episode_ || now >= episode_->next_report);
}

bool HangDetector::ends_job(const Stall& stall) const {
  return stall.is_certain() && timeouts_.stall && stall.waited >= *timeouts_.stall;
}

// Requests debugger stacks for ranks that reported none. A debugger pauses its process, so only a
// few ranks are chosen. Returns whether any were.
bool HangDetector::ask_debuggers(const RankStates& ranks, TimePoint now) {
  constexpr std::size_t most = 4;
  std::set<int> nodes;
  std::set<int> chosen;
  for (const RankState* seen : ranks) {
    const RankSnapshot& snapshot = seen->snapshot;
    if (chosen.size() == most || !snapshot.position.stack.empty() || snapshot.pid == 0 ||
        snapshot.activity == Activity::exited) {
      continue;
    }
    nodes.insert(seen->node->node_rank);
    chosen.insert(seen->rank());
  }
  if (!chosen.empty())
    open_round({nodes.begin(), nodes.end()}, {chosen.begin(), chosen.end()}, now);
  return !chosen.empty();
}

void HangDetector::report(const Stall& stall, TimePoint now) {
  Cause cause = stall.cause();
  make_printable(cause);
  // Report a busy rank only once: an evaluation on one rank recurs every epoch.
  if (stall.is_busy()) {
    for (const RankState* seen : stall.culprits) known_as_busy_.insert(seen->rank());
    announce(job_event::BusyRanks{RankSet::of(ranks_of(stall.culprits)), stall.waited,
                                  std::move(cause)});
    return;
  }
  const bool is_reminder = episode_ && episode_->headline == stall.headline;
  announce(job_event::Stalled{stall.waited, std::move(cause), is_reminder});

  // Only the ranks in this stall show when it ends; unrelated ranks may stay idle for ever.
  std::set<int> standing;
  for (const auto& [node, ranks] : standing_) standing.insert(ranks.begin(), ranks.end());
  std::set<int> witnesses;
  for (const RankStates* party : {&stall.waiters, &stall.culprits}) {
    for (const RankState* seen : *party) {
      if (standing.contains(seen->rank())) witnesses.insert(seen->rank());
    }
  }
  episode_ = {.began = episode_ ? episode_->began : now - stall.waited,
              .next_report = now + 2 * stall.waited,
              .headline = stall.headline,
              .witnesses = witnesses.empty() ? standing : witnesses};
}

void HangDetector::tell_of_blind_spots(const JobSnapshot& job) {
  const RankStates blind =
      job.those([](const RankState& seen) { return !seen.snapshot.position.blind_spot.empty(); });
  if (blind.empty() || std::exchange(has_told_of_blind_spots_, true)) return;
  announce(job_event::BlindSpot{RankSet::of(ranks_of(blind)),
                                printable(blind.front()->snapshot.position.blind_spot)});
}

void HangDetector::show_stacks(const JobSnapshot& job) {
  constexpr std::size_t most_stacks = 12;
  const std::optional<Stall> stall = find_stall(job, std::min(threshold(), stack_report_threshold));
  protocol::StackReport picture{
      {stall ? fmt::format("{} for {}: {}", stall->is_busy() ? "held up" : "stalled",
                           duration_text(stall->waited), stall->headline)
             : "no stall can be seen"}};
  for (const std::string& line :
       describe_stacks(job.those([](const RankState&) { return true; }),
                       stall ? stall->culprits : RankStates(), most_stacks, true)) {
    picture.lines.push_back("    " + line);
  }
  if (stall && !stall->advice.empty()) picture.lines.push_back("advice: " + stall->advice);
  for (std::string& line : picture.lines) line = printable(line, 2 * max_line_bytes);
  actions_.emplace_back(Send{{viewers_.begin(), viewers_.end()}, std::move(picture)});
}

void HangDetector::show_outlasting(const JobSnapshot& job, const RankStates& running) {
  constexpr std::size_t most_stacks = 4;
  const RankStates finished =
      job.those([&](const RankState& seen) { return !outlasting_.contains(seen.rank()); });
  std::vector<std::string> stacks = describe_stacks(running, {}, most_stacks);
  for (std::string& line : stacks) line = printable(line, 2 * max_line_bytes);
  announce(job_event::RanksOutlast{RankSet::of(ranks_of(finished)), RankSet::of(ranks_of(running)),
                                   std::move(stacks)});
}

void HangDetector::plan_survey(const JobSnapshot& job, const std::optional<Stall>& stall,
                               TimePoint now) {
  earliest_survey_ = now + threshold() / 8;
  next_survey_ = standing_.empty() ? never : now + threshold();
  if (!stall) {
    // NCCL's count can be younger than the standstill that led to the survey.
    const std::optional<Stall> young =
        standing_.empty() ? std::nullopt : find_stall(job, threshold() / 2);
    if (young && young->waited < threshold())
      next_survey_ = std::max(earliest_survey_, now + threshold() - young->waited);
    return;
  }
  next_survey_ = episode_ ? episode_->next_report : never;
  if (episode_ && stall->is_busy()) next_survey_ = now + threshold();
  if (!episode_ && timeouts_.stall_warn) {
    const Duration left = *timeouts_.stall_warn - stall->waited;
    next_survey_ = now + (left > 0s ? left : threshold());
  }
  if (timeouts_.stall) {
    const Duration left = *timeouts_.stall - stall->waited;
    next_survey_ = std::min(next_survey_, now + (left > 0s ? left : *timeouts_.stall));
  }
}

}  // namespace ddprun
