#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>
#include <variant>
#include <vector>

#include "rendezvous/analysis/hangs/stall.hpp"

namespace ddprun {

// Detects hangs in a running job: decides when to request rank snapshots (a survey), and whether to
// warn or end the job. Does no I/O and reads no clock.
class HangDetector {
 public:
  struct Send {
    std::vector<int> nodes;  // empty: all
    protocol::Message message;
  };
  struct EndJob {
    Cause cause;
    Duration waited{};
  };
  using Action = std::variant<Send, EndJob>;

  HangDetector(std::vector<NodeEvidence> nodes, const protocol::Timeouts& timeouts);

  // Where nodes were given different limits, the shortest holds.
  void on_standstill(int node_rank, const std::vector<int>& ranks,
                     const protocol::Timeouts& timeouts, TimePoint now);
  void on_snapshots(int node_rank, protocol::NodeSnapshot snapshots);
  void on_wants_stacks(int node_rank) { next_viewers_.insert(node_rank); }
  // These ranks still run, long after the others have finished.
  void on_outlasting(std::set<int> ranks) { next_outlasting_ = std::move(ranks); }

  std::vector<Action> step(TimePoint now);
  TimePoint next_wake() const { return awaited_.empty() ? next_survey_ : round_deadline_; }

 private:
  // A stall that has been reported.
  struct Episode {
    TimePoint began;
    TimePoint next_report;
    std::string headline;
    std::set<int> witnesses;  // ranks in the stall that have not moved since
  };

  void announce(JobEvent event) {
    actions_.emplace_back(Send{.message = protocol::Notice{std::move(event)}});
  }
  void survey_all(TimePoint now);
  void open_round(std::vector<int> nodes, std::vector<int> debug_ranks, TimePoint now);
  void close_round(TimePoint now);
  bool is_due(const Stall& stall, TimePoint now) const;
  bool ends_job(const Stall& stall) const;
  bool ask_debuggers(const RankStates& ranks, TimePoint now);
  void report(const Stall& stall, TimePoint now);
  void tell_of_blind_spots(const JobSnapshot& job);
  void show_stacks(const JobSnapshot& job);
  void show_outlasting(const JobSnapshot& job, const RankStates& running);
  void plan_survey(const JobSnapshot& job, const std::optional<Stall>& stall, TimePoint now);
  Duration threshold() const { return timeouts_.stall_threshold().value_or(1h); }

  std::vector<NodeEvidence> nodes_;
  // Ranks answer at different moments, so a job that moves on meanwhile can show a stall that never
  // was. These snapshots count only if the next survey finds ranks still waiting.
  std::optional<std::vector<NodeEvidence>> unconfirmed_;
  int repeats_ = 0;  // of surveys that a node missed
  protocol::Timeouts timeouts_;
  std::map<int, std::vector<int>> standing_;  // by node rank
  std::optional<Episode> episode_;
  std::vector<Action> actions_;

  int round_ = 0;
  bool is_surveying_ = false;
  bool has_asked_debuggers_ = false;
  bool has_told_of_blind_spots_ = false;
  std::set<int> known_as_busy_;
  std::set<int> awaited_;
  TimePoint round_deadline_ = never;
  TimePoint earliest_survey_;
  TimePoint next_survey_ = never;
  std::set<int> viewers_;
  std::set<int> next_viewers_;
  std::set<int> outlasting_;
  std::set<int> next_outlasting_;
};

}  // namespace ddprun
