#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "agent/snapshots/manifest.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun::snapshots {

// Decides which whole snapshots stay in memory: the newest, and an earlier one for when the newest
// keeps leading to the same failure.
class Retention {
 public:
  void on_resume(const std::optional<Id>& id);
  void on_whole(const Id& id, TimePoint now);
  // An attempt that had come to that step has ended, of this cause if it failed.
  void on_end(const std::optional<Cause>& cause, std::int64_t step);

  const std::optional<Id>& newest() const { return newest_; }
  bool keeps(const Id& id) const { return id == newest_ || id == earlier_; }
  // The next attempt should resume from before this step.
  std::optional<std::int64_t> distrusted() const { return distrusted_; }

 private:
  struct Failure {
    std::string summary;
    std::int64_t step = 0;

    bool operator==(const Failure&) const = default;
  };

  std::optional<Id> newest_;
  std::optional<Id> earlier_;
  TimePoint earlier_since_;
  std::optional<std::int64_t> resumed_from_;
  std::optional<Failure> failure_;
  std::optional<Failure> gave_way_for_;  // going back is tried once for each failure
  std::optional<std::int64_t> distrusted_;
};

}  // namespace ddprun::snapshots
