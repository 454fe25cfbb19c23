#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/base/time.hpp"

namespace ddprun {

namespace exit_code {
inline constexpr int failure = 1;
inline constexpr int usage = 2;
inline constexpr int output_lost = 123;
inline constexpr int stall = 124;
inline constexpr int infrastructure = 125;
inline constexpr int cannot_run = 126;
inline constexpr int not_found = 127;
inline constexpr int signal_base = 128;
}  // namespace exit_code

// These names are public: they are the `kind` of a --report document.
enum class CauseKind {
  exception,
  exit,
  signal,
  oom,
  early_exit,
  stall,
  mismatch,
  node_lost,
  rendezvous,
  spawn,
  stopped,
  undetermined,
};

// One reason why a job or an attempt ended, with its evidence and advice.
struct Cause {
  CauseKind kind = CauseKind::undetermined;
  int exit_code = exit_code::failure;
  std::optional<int> rank;
  std::optional<int> node_rank;
  std::optional<std::string> host;
  std::string ranks;     // every rank that failed in this way, as in "0-3,6"
  std::string headline;  // who did what
  std::string summary;   // the error in one line
  std::vector<std::string> evidence;
  std::string advice;
  bool is_hardware = false;     // a hardware fault, which would recur on that node
  bool is_on_one_node = false;  // all of `ranks` are on one node; not sent over the wire
  bool is_node_busy = false;    // another job took its GPUs first; not sent either

  bool operator==(const Cause&) const = default;
};

// An attempt after which the job went on.
struct PastAttempt {
  int number = 0;
  Duration elapsed{};
  int nodes = 0;
  int ranks = 0;
  std::optional<Cause> cause;  // in brief; absent if it ended for a change of nodes

  bool operator==(const PastAttempt&) const = default;
};

// Workers' output, or a report, that could not be written to one place.
struct MissingOutput {
  enum class Copy { none, on_console, in_logs };  // where --tee sent the same bytes

  std::string host;
  std::string place;  // "stdout", "stderr" or a path
  std::string why;
  Copy copy = Copy::none;

  bool operator==(const MissingOutput&) const = default;
};

// Keeps one entry for each place, and a bounded number.
inline void add_missing(std::vector<MissingOutput>& all, const MissingOutput& missing) {
  constexpr std::size_t most = 16;
  const auto known = std::ranges::find_if(all, [&](const MissingOutput& each) {
    return each.host == missing.host && each.place == missing.place;
  });
  if (known == all.end() && all.size() < most) {
    all.push_back(missing);
  } else if (missing.copy == MissingOutput::Copy::none) {
    (known == all.end() ? all.back() : *known) = missing;
  }
}

// How a job ended. It is worded once, so every node prints the same text.
struct Verdict {
  std::vector<Cause> causes;  // the root cause, then independent faults; empty on success
  std::string consequences;
  Duration elapsed{};
  int nodes = 0;  // zero if the job never started
  int ranks = 0;
  int attempts = 1;
  std::vector<PastAttempt> earlier;
  std::string why_final;              // for a job that might have been restarted
  std::vector<std::string> warnings;  // how the nodes' software differs
  std::vector<MissingOutput> missing;
  std::int64_t started_at = 0;  // in milliseconds since 1970; zero if it never started
  Duration lost{};              // to stalls and recovery

  // Whether something reached none of the places that the user asked for.
  bool lost_output() const {
    using enum MissingOutput::Copy;
    const auto has = [this](MissingOutput::Copy copy) {
      return std::ranges::count(missing, copy, &MissingOutput::copy) > 0;
    };
    return has(none) || (has(on_console) && has(in_logs));
  }
  bool succeeded() const { return causes.empty(); }
  bool stopped() const { return !succeeded() && causes.front().kind == CauseKind::stopped; }
  const char* outcome() const {
    if (stopped()) return "stopped";
    return succeeded() ? "succeeded" : "failed";
  }
  int exit_code() const {
    if (!succeeded()) return causes.front().exit_code;
    return lost_output() ? exit_code::output_lost : 0;
  }

  bool operator==(const Verdict&) const = default;
};

}  // namespace ddprun
