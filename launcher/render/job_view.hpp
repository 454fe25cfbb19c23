#pragma once

// What `ddprun ps` and `status` show. Nothing here does I/O.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "launcher/daemon/messages.hpp"
#include "launcher/history/job_history.hpp"

namespace ddprun {

struct JobView {
  std::string id;  // with a suffix, if it has none of its own or another running job has it too
  std::vector<service::Job> nodes;   // those that were found, by node rank
  std::optional<Verdict> verdict;    // once none of them runs
  std::vector<std::string> picture;  // for --stacks
  std::optional<JobHistory> history;
  bool is_only_history = false;  // no node of it was found
  bool is_end_unknown = false;   // it has no verdict, and is not seen to run

  bool has_ended() const { return verdict || is_end_unknown; }
  // In milliseconds since 1970.
  std::int64_t started_at() const { return history ? history->started_at : 1000 * first().began; }
  // Up to `now`, for one that runs.
  Duration run_time(std::int64_t now) const;

  // Of the first node that knows the job's size, which one that was lost may not.
  const launcher_link::NodeStatus& first() const;
  const std::string& identity() const { return nodes.front().record.identity(); }
  bool has_node_that_is(launcher_link::NodeState state) const;
  std::string state() const;
};

// Oldest first.
std::vector<JobView> group_jobs(std::vector<service::Job> parts);

// For a job of which no node was found.
JobView view_of(JobHistory history, bool is_running);

// `now` is in milliseconds since 1970.
std::string jobs_table(const std::vector<JobView>& jobs, std::int64_t now, bool with_starts);
std::string status_text(const JobView& job, std::int64_t now);
// For an ended job, the --report document.
std::string status_json(const JobView& job, std::int64_t now);
std::string jobs_json(const std::vector<JobView>& jobs, std::int64_t now);

}  // namespace ddprun
