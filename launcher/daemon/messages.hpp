#pragma once

// What a daemon and its clients say to each other. A connection carries one request, and its
// answers end with Done.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "agent/accelerators/visible_gpus.hpp"
#include "rendezvous/protocol/launcher_messages.hpp"

namespace ddprun::service {

struct GpuRequest {
  std::optional<int> count;  // absent: all that are free
  bool wants_none = false;
  bool is_unmanaged = false;  // as over ssh: the job sees what the node has, and holds none
  bool insists = false;       // even on a node that has none
  std::optional<std::string> allowed;  // the user's CUDA_VISIBLE_DEVICES

  bool wants_gpus() const { return !wants_none && !is_unmanaged && !asks_for_no_gpu(allowed); }
};

struct GpuSlot {
  std::string entry;
  std::string identity;
  std::string holder;  // a job's id, or empty
  std::string fault;   // why no job may have it, or empty
};

// One node's part of a job, as it is stored.
struct Record {
  launcher_link::NodeStatus status;
  std::string user;               // as claimed by the client
  std::vector<std::string> gpus;  // identities
  std::string control_socket;
  std::string launch;  // same on all nodes; distinguishes jobs that share an id
  std::optional<Duration> launcher_timeout;  // only if it is to end with its launcher
  std::optional<launcher_link::Ended> ended;

  const std::string& identity() const { return launch.empty() ? status.run : launch; }
  bool never_started() const { return ended && ended->verdict.nodes == 0; }
};

// From clients.

struct Survey {};  // answered by Offer

struct List {                             // answered by Job and Note
  std::string job_id;                     // a full id, a prefix, or an id with a suffix
  std::optional<std::string> picture_of;  // the identity of the one job whose stacks are wanted
  bool with_history = false;
};

struct Follow {  // answered by Log and Note
  std::string job_id;
  std::int64_t position = 0;
  bool to_the_end = false;  // of the job, and not only of its log
  // What becomes of the job when this client goes away.
  enum class Bond { none, until_started, for_life } bond = Bond::none;
};

struct Start {  // and then as Follow
  Follow follow;
  std::string user;
  std::string command;
  int node_rank = 0;
  int nodes = 1;
  GpuRequest gpus;
  std::string launch;
  Duration launcher_timeout{};
  launcher_link::Order order;
};

struct Stop {
  std::string job_id;
  std::string launch;
};

// Connects to an agent of a running job, to inspect it. Answered by Logs, with the agent's frames.
struct Watch {
  std::string job_id;
  std::string run;
  std::string user;  // as claimed by the client
};

// For the agent of the job that is being followed or watched.
struct Forward {
  Bytes frame;
};

// From the daemon.

struct Offer {
  std::vector<GpuSlot> gpus;
  std::string trouble;      // why GPUs that should be there are not
  bool is_pending = false;  // the driver has yet to answer, so only Start can tell
};

struct Job {
  Record record;
  bool is_running = false;
  bool has_log = true;
  std::string history;  // the text of its file, if that was asked for
};

struct Log {
  std::int64_t position = 0;  // after these frames
  std::string frames;
};

struct Note {
  std::string text;
  bool is_gap = false;  // in the log that is being followed
};

struct Done {
  std::string refusal;   // empty if all went well
  bool is_busy = false;  // another job holds the GPUs that were asked for
};

using Message = std::variant<launcher_link::Heartbeat, Survey, List, Follow, Start, Stop, Forward,
                             Offer, Job, Log, Note, Done, launcher_link::Hold, Watch>;

inline constexpr std::size_t max_frame_bytes = launcher_link::max_frame_bytes + 4096;

// Returns a whole frame.
std::string encode(const Message& message);
// Takes a frame's payload. Throws ProtocolError.
Message decode(std::string_view payload);

std::string record_text(const Record& record);
// Throws ProtocolError.
Record parse_record(std::string_view text);

}  // namespace ddprun::service
