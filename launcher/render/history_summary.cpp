#include "launcher/render/history_summary.hpp"

#include <algorithm>
#include <chrono>
#include <map>

#include <fmt/core.h>

#include "launcher/render/clock_text.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

bool has_timed_resume(const JobHistory::Attempt& attempt) {
  return attempt.resume && attempt.resume->is_timed;
}

}  // namespace

std::string share_text(Duration part, Duration whole) {
  const double share = std::chrono::duration<double>(part) / std::max<Duration>(whole, 1ns);
  return fmt::format("{} ({:.0f}%)", part > 0s ? duration_text(part) : "0s", 100 * share);
}

bool knows_of(const JobHistory& history, TimeUse use) {
  return use != TimeUse::redone || std::ranges::any_of(history.attempts, has_timed_resume);
}

std::string hosts_text(const JobHistory& history, const JobHistory::Attempt& attempt) {
  constexpr std::size_t most = 4;
  std::vector<std::string> names;
  for (const RankSet::Range& range : attempt.hosts.ranges) {
    for (int host = range.first;
         host <= range.last && host < std::ssize(history.hosts) && names.size() < most; ++host)
      names.push_back(history.hosts[host]);
  }
  const auto others = attempt.nodes - std::ssize(names);
  return join(names, ", ") + (others > 0 ? fmt::format(" and {} more", others) : "");
}

std::string ending_text(const JobHistory& history, const JobHistory::Attempt& attempt,
                        bool is_running) {
  const bool is_last = &attempt == &history.attempts.back();
  if (!attempt.ended) return is_last && is_running ? "running" : "how it ended is not known";
  if (!attempt.cause)
    return is_last && history.verdict && history.verdict->succeeded()
               ? "succeeded"
               : "ended for a change of nodes";
  const Cause& cause = *attempt.cause;
  return cause.headline + (cause.kind == CauseKind::exception ? ": " + cause.summary : "");
}

std::vector<std::string> unknowns_of(const JobHistory& history, bool is_running) {
  std::vector<std::string> unknowns;
  if (!history.verdict && !is_running) {
    unknowns.push_back(
        fmt::format("what happened after {}, when ddprun on {} last wrote this record; it was "
                    "killed, or runs where it cannot be reached from here",
                    local_time_text(history.started_at + history.known_until / 1ms), history.host));
  }
  if (history.attempts.empty()) return unknowns;
  if (!history.time.has_seen_steps)
    unknowns.emplace_back(
        "how much of the training time was the program's own start-up, since no optimiser step was "
        "seen");
  if (!std::all_of(history.attempts.begin() + 1, history.attempts.end(), has_timed_resume))
    unknowns.emplace_back(
        "how much training was done twice, from the last checkpoint to a failure");
  if (history.attempts.front().number > 0)
    unknowns.emplace_back("the first attempts, before the node that kept this record took part");
  return unknowns;
}

std::string history_summary(const JobHistory& history, Duration length, bool is_running) {
  const auto clock_at = [&](Duration at) { return local_time_text(history.started_at + at / 1ms); };
  std::multimap<Duration, std::string> lines;
  for (const JobHistory::Attempt& attempt : history.attempts) {
    lines.emplace(attempt.began,
                  fmt::format("attempt {} began on {} ({})", attempt.number,
                              hosts_text(history, attempt), counted(attempt.ranks, "rank")));
    if (attempt.resume) {
      lines.emplace(std::min(attempt.resume->at, attempt.ended.value_or(length)),
                    fmt::format("attempt {} {}", attempt.number, attempt.resume->text));
    }
    if (!attempt.ended) continue;
    lines.emplace(*attempt.ended, fmt::format("attempt {} ended after {}: {}", attempt.number,
                                              duration_text(*attempt.ended - attempt.began),
                                              ending_text(history, attempt, is_running)));
  }
  for (const JobHistory::Note& note : history.notes)
    lines.emplace(std::min(note.at, length - 1ns), note.text);

  std::string text =
      lines.empty() ? ""
                    : fmt::format("history, in {}:\n", local_time_text(history.started_at, "%Z"));
  for (const auto& [at, line] : lines)
    text += fmt::format("  {}  {}\n", clock_at(at), printable(line, 2 * max_line_bytes));
  const auto dropped = history.attempts.empty()
                           ? 0
                           : history.attempts.back().number - history.attempts.front().number + 1 -
                                 std::ssize(history.attempts);
  if (dropped > 0 || history.dropped_notes > 0)
    text += fmt::format("  {} and {} are no longer in the record\n", counted(dropped, "attempt"),
                        counted(history.dropped_notes, "warning"));
  if (!history.attempts.empty()) {
    std::vector<std::string> shares;
    shares.reserve(time_use_words.size());
    for (const auto& [use, word] : time_use_words) {
      if (!knows_of(history, use)) continue;
      shares.push_back(
          fmt::format("{} {}", word, share_text(history.time.total(use, length), length)));
    }
    text += fmt::format("time: {}\n", join(shares, ", "));
  }
  for (const std::string& unknown : unknowns_of(history, is_running))
    text += fmt::format("not known: {}\n", printable(unknown));
  return text;
}

}  // namespace ddprun
