#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rendezvous/stall/scene.hpp"

namespace ddprun {

struct Stall {
  enum class Kind { absent, mismatch, transport, idle };

  // Where no collective can be seen, idleness is too little to end a job for.
  bool is_certain() const { return kind != Kind::idle; }

  // With the stacks of all who are concerned.
  Cause cause() const;

  Kind kind = Kind::absent;
  SeenRanks culprits;  // empty if no rank is more to blame than another
  SeenRanks waiters;
  Duration waited{};
  std::string headline;
  std::string advice;
};

// Why ranks that have stood still for `threshold` are waiting, if any are. Groups advance
// separately, so ranks are compared within each. A rank that is itself waiting is never blamed
// while one that is not explains the wait.
std::optional<Stall> find_stall(const Scene& scene, Duration threshold);

// Ranks of one group that entered different collectives, or passed different sizes.
std::optional<Stall> find_mismatch(const Scene& scene);

// Those of the suspects that can have made these ranks time out.
std::vector<int> narrow_absent(const Scene& scene, std::vector<int> suspects,
                               const std::vector<int>& timed_out);

}  // namespace ddprun
