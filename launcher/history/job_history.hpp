#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rendezvous/analysis/time_account.hpp"
#include "rendezvous/base/rank_set.hpp"
#include "rendezvous/base/time.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

// How to reach a node that this machine started, or on which Slurm runs a job.
struct NodeAddress {
  enum class Way { local, ssh, srun };

  Way way = Way::local;
  std::string host;
  std::string user;
  std::optional<int> port;
  int slot = 0;  // as in launcher_link::Serve
  std::string slurm_job;

  auto operator<=>(const NodeAddress&) const = default;
};

// What has happened to one job. Its times count from `started_at`.
struct JobHistory {
  struct Resume {
    Duration at{};
    std::string text;
    bool is_timed = false;  // the training that it undid is in the account of time
  };

  struct Attempt {
    int number = 0;
    Duration began{};
    std::optional<Duration> ended;
    int nodes = 0;
    int ranks = 0;
    RankSet hosts;  // indices into the job's
    std::optional<Cause> cause;
    std::optional<int> culprit;  // the index of the cause's host
    std::optional<Resume> resume;
  };

  struct Note {
    enum class Topic { other, stall, straggler, gpu, node };

    Duration at{};
    Topic topic = Topic::other;
    std::string text;
    std::vector<std::string> details;
    std::optional<int> host;  // an index
  };

  struct Sample {
    Duration at{};
    std::optional<Duration> step_time;
    std::uint64_t memory = 0;
    std::uint64_t gpu_memory = 0;
  };

  // What tells this job from others with its id, as service::Record has it.
  const std::string& identity() const { return launch.empty() ? run : launch; }

  std::string job_id;
  std::string run;
  std::string launch;
  std::string command;
  std::string user;
  std::int64_t started_at = 0;  // in milliseconds since 1970
  Duration known_until{};

  // The process that keeps this history.
  std::string host;
  int pid = 0;
  std::uint64_t pid_started = 0;
  bool is_detached = false;  // the nodes keep it instead
  std::vector<NodeAddress> addresses;

  std::vector<std::string> hosts;  // a host that has several nodes is numbered
  std::vector<Attempt> attempts;
  std::vector<Note> notes;
  int dropped_notes = 0;
  std::vector<Sample> samples;
  TimeAccount time;
  std::optional<Verdict> verdict;
};

std::string history_text(const JobHistory& history);
// Nothing if the text is damaged, or of a later version.
std::optional<JobHistory> parse_history(std::string_view text);

}  // namespace ddprun
