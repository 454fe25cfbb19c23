#pragma once

#include <optional>
#include <vector>

#include "rendezvous/analysis/hangs/stragglers.hpp"
#include "rendezvous/coordinator/hang_detector.hpp"
#include "rendezvous/coordinator/job_state.hpp"

namespace ddprun::coordinator {

// What is known of an attempt's nodes before any has sent evidence.
std::vector<NodeEvidence> node_evidence(const std::vector<Member*>& nodes);

// Connects a running attempt's nodes to its detectors of hangs and stragglers. Those hold something
// for every node, so they are made only when a node first has something for them.
class ProgressMonitor {
 public:
  // `nodes` are by node rank, and must outlive the monitor.
  ProgressMonitor(JobState& job, const std::vector<Member*>& nodes) : job_(job), nodes_(nodes) {}

  void on_message(const Member& member, protocol::Message& message);
  void on_first_finished_rank(const Member& member);
  // Forgets what it knows, after a failure or when a node's place has changed hands.
  void reset();

  void check_deadlines();
  // Returns the cause, if a hang ends the attempt.
  std::optional<Cause> advance();
  TimePoint next_wake() const { return detector_ ? detector_->next_wake() : never; }

 private:
  HangDetector& detector_for(const Member& member);

  JobState& job_;
  const std::vector<Member*>& nodes_;
  std::optional<HangDetector> detector_;
  std::optional<Stragglers> stragglers_;
  TimePoint outlasting_notice_ = never;  // when ranks that outlast the finished ones are shown
};

}  // namespace ddprun::coordinator
