#pragma once

// What happens to a job, as facts. The server sends most of them to every node, and a node adds the
// first two. launcher/render/event_text.cpp puts them into words.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/base/rank_set.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {
namespace job_event {

// As one node sees it.
struct AttemptStarted {
  int attempt = 0;
  int node_rank = 0;
  int nodes = 0;
  int world_size = 0;
  std::string host;
  RankSet ranks;
  std::vector<std::string> gpus;
  std::string master;     // "address:port"
  std::string interface;  // if ddprun chose it
  bool speaks_for_all = false;
};

// The job goes on. Without a cause, it is being resized.
struct AttemptEnded {
  int attempt = 0;
  Verdict verdict;
  std::string plan;
};

struct NodeSilent {
  int node_rank = 0;
  std::string host;
  Duration silence{};
  Duration limit{};
};

struct NodeAnswersAgain {
  int node_rank = 0;
  std::string host;
};

// Between attempts. The loss of a running node is an attempt's cause.
struct NodeLost {
  std::string host;
  std::string how;  // completes "it ..."
};

struct NodeRefused {
  Cause cause;
};

struct NodeSetAside {
  std::string host;
  std::string why;
};

// They did not come back to a standalone server after its restart.
struct NodesAbsent {
  RankSet nodes;
};

// Another node has taken over the embedded server.
struct ServerMoved {
  std::string from;
  std::string host;
  int port = 0;
};

struct NodeRankRepeated {
  int node_rank = 0;
};

struct SoftwareDiffers {
  std::string warning;  // as the verdict stores it
};

struct Stalled {
  Duration waited{};
  Cause cause;
  bool is_reminder = false;
};

// Ranks that are at work keep the others waiting.
struct BusyRanks {
  RankSet ranks;
  Duration waited{};
  Cause cause;
};

struct MovesAgain {
  Duration after{};
};

struct Straggler {
  int rank = 0;
  std::string host;
  Duration lost{};  // to the other ranks
  Duration watched{};
  std::string gpu_warning;
  int node_rank = 0;
};

// A source of evidence that should be there is not.
struct BlindSpot {
  RankSet ranks;
  std::string what;
};

struct RanksOutlast {
  RankSet finished;
  RankSet running;
  std::vector<std::string> stacks;
};

// Every rank exited with 0, after one had printed an error of its own.
struct ErrorSwallowed {
  int rank = 0;
  std::string error;
  RankSet others;  // that printed errors too
};

// A rank that has stopped in Python's debugger. Its node repeats this for as long as it lasts.
struct Debugging {
  // `wanted` is the server's request for a post-mortem.
  enum class State { wanted, waiting, attached, resumed, gave_up };

  State state = State::waiting;
  int rank = 0;
  std::string host;
  std::string place;
  bool is_post_mortem = false;
  std::optional<Duration> framework_timeout;  // after which ranks that wait for it give up
  Duration patience{};                        // for someone to attach
  bool is_reminder = false;

  bool holds_job() const { return state < State::resumed; }
};

// The rest are for the job's history, and are not printed.

struct AttemptBegan {
  int attempt = 0;
  std::string run;
  std::int64_t job_started_at = 0;  // as in Verdict
  Duration at{};                    // since then
  int nodes = 0;
  int ranks = 0;
  std::vector<std::string> hosts;  // by node rank; as many as fit a frame
};

struct FirstStep {};

// The attempt is about to end for a wait that has lasted this long.
struct StoodStill {
  Duration waited{};
};

// Each figure is the largest of any rank.
struct Usage {
  std::optional<Duration> step_time;
  std::uint64_t memory = 0;
  std::uint64_t gpu_memory = 0;
};

struct GpuWarning {
  int node_rank = 0;
  std::string host;
  std::string text;
};

// The attempt goes on from a snapshot of training state.
struct Resumed {
  enum class Source { memory, copy, disk };

  std::int64_t step = 0;
  Source source = Source::memory;  // the furthest that any rank's part came from
  std::int64_t reached = 0;        // by the attempt before
  // Since the job was last at this step; absent if none of its nodes saw that.
  std::optional<Duration> age;
};

}  // namespace job_event

using JobEvent = std::variant<
    job_event::AttemptStarted, job_event::AttemptEnded, job_event::NodeSilent,
    job_event::NodeAnswersAgain, job_event::NodeLost, job_event::NodeRefused,
    job_event::NodeSetAside, job_event::NodesAbsent, job_event::NodeRankRepeated,
    job_event::SoftwareDiffers, job_event::Stalled, job_event::BusyRanks, job_event::MovesAgain,
    job_event::Straggler, job_event::BlindSpot, job_event::RanksOutlast, job_event::ErrorSwallowed,
    job_event::Debugging, job_event::AttemptBegan, job_event::FirstStep, job_event::StoodStill,
    job_event::Usage, job_event::GpuWarning, job_event::ServerMoved, job_event::Resumed>;

}  // namespace ddprun
