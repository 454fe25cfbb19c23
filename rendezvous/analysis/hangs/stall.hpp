#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rendezvous/analysis/hangs/job_snapshot.hpp"

namespace ddprun {

// The diagnosis of a hang: which ranks wait, which are to blame, and the text for the user.
struct Stall {
  enum class Kind { absent, mismatch, transport, standstill, guess };

  // A guess is too little to end a job for.
  bool is_certain() const { return kind != Kind::guess; }

  // The culprits are at work, and may only be slow.
  bool is_busy() const;

  // The stall as a Cause, with the stacks of the ranks involved.
  Cause cause() const;

  Kind kind = Kind::absent;
  RankStates culprits;  // empty if no rank is more to blame than another
  RankStates waiters;
  Duration waited{};
  std::string headline;
  std::string advice;
  bool may_be_slow = false;     // nothing shows that the culprits will never come
  bool may_be_healthy = false;  // nor that they are even late
};

// Why ranks that have stood still for `threshold` are waiting, if any are. Groups advance
// separately, so ranks are compared within each. A rank that is itself waiting is never blamed
// while one that is not explains the wait.
std::optional<Stall> find_stall(const JobSnapshot& job, Duration threshold);

// Whom the ranks that gave up were waiting for, directly or through others.
std::optional<Stall> find_holdup(const JobSnapshot& job);

// Ranks of one group that entered different collectives, or passed different sizes.
std::optional<Stall> find_mismatch(const JobSnapshot& job);

// For a rank that died of a mismatch and cannot report its collective. Shows what the other ranks
// entered, and blames the dead rank if several of them all agree.
std::optional<Stall> find_lone_dissenter(const JobSnapshot& job, int rank);

// Ranks that gave init_process_group a wrong rank or size, or whose calls of new_group differ.
std::optional<Stall> find_set_up_mistake(const JobSnapshot& job);

// Ranks that wait in calls of MPI or JAX, which have no numbers to compare.
std::optional<Stall> find_native_wait(const JobSnapshot& job, Duration threshold);

// Those of the suspects that can have made these ranks time out.
std::vector<int> narrow_absent(const JobSnapshot& job, std::vector<int> suspects,
                               const std::vector<int>& timed_out);

}  // namespace ddprun
