#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rendezvous/protocol/time.hpp"

namespace ddprun {

namespace exit_code {
inline constexpr int failure = 1;
inline constexpr int usage = 2;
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
  bool is_hardware = false;  // the node would do it again

  bool operator==(const Cause&) const = default;
};

// An attempt after which the job went on.
struct PastAttempt {
  int number = 0;
  Duration elapsed{};
  int nodes = 0;
  int ranks = 0;
  std::optional<Cause> cause;  // in brief; absent if it ended for the job to grow

  bool operator==(const PastAttempt&) const = default;
};

// How a job ended. It is worded once, so every node prints the same text.
struct Verdict {
  std::vector<Cause> causes;  // the root cause, then independent faults; empty on success
  std::string consequences;
  Duration elapsed{};
  int nodes = 0;  // zero if the job never started
  int ranks = 0;
  int attempts = 1;
  std::vector<PastAttempt> earlier;
  std::string why_final;  // for a job that might have been restarted

  bool succeeded() const { return causes.empty(); }
  bool stopped() const { return !succeeded() && causes.front().kind == CauseKind::stopped; }
  const char* outcome() const {
    if (stopped()) return "stopped";
    return succeeded() ? "succeeded" : "failed";
  }
  int exit_code() const { return succeeded() ? 0 : causes.front().exit_code; }

  bool operator==(const Verdict&) const = default;
};

}  // namespace ddprun
