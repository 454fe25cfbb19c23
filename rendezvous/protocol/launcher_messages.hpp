#pragma once

// What a launcher and an agent that it started say to each other, on the agent's stdin and stdout.
// Unlike the rendezvous protocol this carries a command, so it runs only over what has already
// authenticated the user.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/display.hpp"
#include "rendezvous/protocol/framing.hpp"
#include "rendezvous/protocol/messages.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun::launcher_link {

// The agent's first bytes. A login script may have printed anything before them.
inline constexpr std::string_view greeting = "\nddprun: ready for orders\n";
inline constexpr Duration heartbeat_interval = 2s;
// An order holds arguments and environment in hex.
inline constexpr std::size_t max_frame_bytes = std::size_t{8} << 20;

struct Heartbeat {};

// From the launcher.

struct GivenSetting {
  std::string flag;
  Bytes value;
  std::string source;
};

// In an order, and again on its own when another node has taken over.
struct Server {
  int port = 0;
  std::vector<std::string> addresses;  // the likeliest first
};

struct Order {
  Bytes directory;
  Bytes called_from;  // the folder of the launcher's ddprun, whose Python is the default
  std::vector<GivenSetting> settings;
  std::vector<Bytes> program;
  std::vector<Bytes> environment;  // NAME=VALUE
  std::string secret;
  bool on_one_machine = false;
  std::optional<Server> server;  // absent for node 0, which answers with its own
  std::string reached_at;        // the node's address as the launcher reaches it, if known
  Display display;
  std::string predecessor;  // the id of the agent that this one replaces on its host
};

struct SyncedFile {
  Bytes path;         // relative
  std::string stamp;  // differs whenever the file does
};

// Comes before the order, for --sync. Answered by WantsFiles if any are missing, and then by
// Synced.
struct Sync {
  std::string project;  // a folder's name, the same for every launch from one directory
  std::string job;      // likewise, for this launch
  std::vector<SyncedFile> files;
};

// A part of the tar archive that WantsFiles asked for; empty at the end.
struct Archive {
  Bytes bytes;
};

// Comes instead of an order. After a Heartbeat in reply, the link speaks as to a daemon.
struct Serve {
  int slot = 0;  // tells apart the nodes of a job that are on one host
};

struct Signal {
  int signal = 0;
};

struct Input {
  Bytes bytes;  // empty at the end
};

// The launcher's reader is behind, or has caught up.
struct Hold {
  bool is_held = false;
};

// The job cannot go on.
struct Abort {
  Cause cause;
  bool unless_started = false;
  bool spares_stay = false;  // a spare counts as started
};

struct Query {  // answered by NodeStatus
  bool wants_picture = false;
};

// From the agent.

struct Started {
  int world_size = 0;  // zero from a spare, which has only joined
};

struct WantsInput {};

struct WantsFiles {
  std::vector<int> indices;
};

struct Synced {
  std::string folder;
  int inherited = 0;                   // files that earlier jobs wrote
  std::vector<std::string> linked;     // those of them that are hard links
  std::vector<std::string> rewritten;  // those that take the place of a launched file
  std::string problem;
};

struct RankStatus {
  int rank = 0;
  std::string gpu;
  int pid = 0;
  std::string state;
  std::string last_output;
};

// The last two are not an agent's own word, but what was found on asking it.
enum class NodeState { starting, running, ending, restarting, spare, not_answering, other_release };

struct NodeStatus {
  std::string job_id;
  std::string run;  // the same on all nodes, once they have met
  std::string host;
  int node_rank = 0;
  int nodes = 0;
  int world_size = 0;
  NodeState state = NodeState::starting;
  std::string command;
  std::int64_t began = 0;  // seconds since 1970, only to be shown
  std::vector<RankStatus> ranks;
  std::vector<std::string> picture;  // the whole job's stack report, if requested
};

struct Output {
  StandardStream stream = StandardStream::out;
  int source = 0;  // a rank, or -1 for ddprun's own lines
  std::string label;
  std::string text;
};

struct Ended {
  Verdict verdict;
  bool is_shared = false;   // the verdict came from the server, so every node has it
  bool is_drained = false;  // the node was asked to leave, and the job goes on without it
};

// A rank of this node has stopped in the debugger.
struct Paused {
  int rank = 0;
  std::string run;
};

// This agent is one of those that elect a server. Repeated whenever those change.
struct Voting {
  std::string id;
  protocol::Epoch electorate;
};

// In both directions.

// A voter's agent was seen to end: by the launcher's transport, or over ssh by the agent that
// replaces it. The launcher passes it on, with the newest electorate that it knows.
struct Gone {
  std::string id;  // a transport leaves it empty
  protocol::Epoch electorate;
};

// A message of the rendezvous protocol: a job's event, or an inspection's request or answer. No job
// log holds one.
struct Relayed {
  static Relayed of(protocol::Message message);
  // Throws ProtocolError.
  protocol::Message open() const;

  std::string payload;
};

using Message = std::variant<Heartbeat, Order, Signal, Input, Abort, Display, Server, WantsInput,
                             Ended, Output, Started, Query, NodeStatus, Hold, MissingOutput, Paused,
                             Relayed, Sync, Archive, Serve, WantsFiles, Synced, Voting, Gone>;

// Returns a whole frame.
std::string encode(const Message& message);
std::string encode_output(StandardStream stream, int source, std::string_view label,
                          std::string_view text);

// Takes a frame's payload. Throws ProtocolError.
Message decode(std::string_view payload);
bool is_output(std::string_view payload);

// Decodes the launcher link's byte stream into messages.
class Reader {
 public:
  void feed(std::string_view bytes) { frames_.feed(bytes); }
  // Throws ProtocolError.
  std::optional<Message> next();
  // As FrameReader::take.
  std::optional<std::string> take(std::string_view bytes, const auto& on_message) {
    return frames_.take(bytes, decode, on_message);
  }

 private:
  protocol::FrameReader frames_{max_frame_bytes};
};

}  // namespace ddprun::launcher_link
