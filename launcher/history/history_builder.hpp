#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "agent/core/agent.hpp"
#include "launcher/history/job_history.hpp"

namespace ddprun {

// Folds a job's events into its history, and keeps that bounded. Does no I/O and reads no clock.
class HistoryBuilder {
 public:
  static constexpr std::size_t most_attempts = 200;
  static constexpr std::size_t most_notes = 200;
  static constexpr std::size_t most_samples = 600;

  using Describe = std::function<std::vector<Remark>(const JobEvent&)>;

  HistoryBuilder(JobHistory heading, Describe describe)
      : history_(std::move(heading)), describe_(std::move(describe)) {}

  void note(const JobEvent& event, TimePoint now);
  void finish(const Verdict& verdict);
  const JobHistory& history() const { return history_; }

 private:
  void begin_attempt(const job_event::AttemptBegan& began);
  void end_attempt(int number, const Verdict& verdict, Duration at);
  void add_note(JobHistory::Note::Topic topic, std::optional<int> node_rank, const JobEvent& event);
  void add_sample(const job_event::Usage& usage);
  std::optional<int> host_of(std::optional<int> node_rank) const;

  JobHistory history_;
  Describe describe_;
  std::optional<TimePoint> origin_;  // when the job started
  std::map<std::string, int> host_indices_;
  std::vector<int> hosts_by_node_rank_;
  Duration sample_spacing_{};
};

}  // namespace ddprun
