#pragma once

// What `ddprun ps` and `status` show. Nothing here does I/O.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "launcher/daemon/messages.hpp"

namespace ddprun {

struct JobView {
  std::string id;  // with a suffix, if it has none of its own or another running job has it too
  std::vector<service::Job> nodes;   // those that were found, by node rank
  std::optional<Verdict> verdict;    // once none of them runs
  std::vector<std::string> picture;  // for --stacks

  const launcher_link::NodeStatus& first() const { return nodes.front().record.status; }
  const std::string& identity() const { return nodes.front().record.identity(); }
  bool has_node_that_is(launcher_link::NodeState state) const;
  std::string state() const;
};

// Oldest first.
std::vector<JobView> group_jobs(std::vector<service::Job> parts);

// `now` is in seconds since 1970.
std::string jobs_table(const std::vector<JobView>& jobs, std::int64_t now);
std::string status_text(const JobView& job, std::int64_t now);
// For an ended job, the --report document.
std::string status_json(const JobView& job, std::int64_t now);
std::string jobs_json(const std::vector<JobView>& jobs, std::int64_t now);

}  // namespace ddprun
