#pragma once

// What agents and the rendezvous server say to each other; docs/protocol.md has the whole
// exchange. Every message may arrive twice, because both sides repeat their state after a
// reconnection. No message carries a command to run or the list of all nodes.

#include <algorithm>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/base/time.hpp"
#include "rendezvous/protocol/inspection.hpp"
#include "rendezvous/protocol/job_events.hpp"
#include "rendezvous/protocol/rank_snapshot.hpp"
#include "rendezvous/protocol/takeover_messages.hpp"
#include "rendezvous/protocol/verdict.hpp"
#include "rendezvous/protocol/worker_report.hpp"

namespace ddprun::protocol {

inline constexpr const char* no_job_id = "none";
inline constexpr int max_nodes = 1'000'000;
inline constexpr int max_workers_per_node = 1024;
inline constexpr std::size_t max_job_id_bytes = 256;
// This many nodes keep a job's history, so that it outlasts the loss of some.
inline constexpr int history_keepers = 8;
inline constexpr std::size_t max_addresses = 32;
inline constexpr std::size_t max_posting_key_bytes = 256;
inline constexpr std::size_t max_posting_hex_bytes = std::size_t{512} << 10;

struct NodeRange {
  int min = 1;
  int max = 1;

  bool operator==(const NodeRange&) const = default;
};

struct Timeouts {
  Duration join = 600s;
  Duration last_call = 30s;  // from the minimum number of nodes to the start
  Duration node = 120s;
  Duration shutdown = 30s;
  Duration teardown = 5s;
  std::optional<Duration> stall_warn = 60s;
  std::optional<Duration> stall;

  // How long a rank stands still before anyone looks at it; nothing if nobody ever does.
  std::optional<Duration> stall_threshold() const {
    return stall_warn && stall ? std::min(stall_warn, stall) : std::max(stall_warn, stall);
  }
  // A node that hears from no server for this long has given up, and takes no part in an election.
  Duration vote_lease() const { return node + join; }
};

struct RestartPolicy {
  int max_restarts = 0;
  std::vector<int> fatal_codes;  // --no-restart-on

  bool operator==(const RestartPolicy&) const = default;
};

inline bool may_restart(NodeRange nodes, const RestartPolicy& policy) {
  return nodes.min < nodes.max || policy.max_restarts > 0;
}

struct Peer {
  int node_rank = 0;
  std::string host;
  std::string address;
  int port = 0;
};

struct GpuShare {
  std::vector<int> positions;  // in this node's list; set only if other nodes see the same GPUs
  int workers_wanting = 0;     // on all nodes that see them; set only if there are too few
};

// Consecutive nodes with equally many workers.
struct NodeRun {
  int nodes = 0;
  int workers = 0;
};

struct Assignment {
  std::string run;  // tells this job from another that has the same id
  int attempt = 0;
  int restarts = 0;  // restarts counted against --max-restarts
  int node_rank = 0;
  int node_count = 1;
  int first_rank = 0;
  int workers = 1;
  int world_size = 1;
  int role_first_rank = 0;
  int role_world_size = 1;
  std::string master_address;
  int master_port = 0;
  std::string store_secret;  // with which this node's agent vouches for its workers at the store
  std::string own_address;   // this node as its peers reach it
  GpuShare gpu_share;
  std::optional<Peer> server_node;  // absent if the server stands alone
  std::optional<Peer> neighbour;    // the next node on another machine, to test the network against
  std::vector<std::string> neighbour_addresses;
  std::vector<NodeRun> layout;  // of the whole job, for MPI
  bool shares_machine = false;  // with another of the job's nodes
};

// From agents.

// How far a node has come in its job: enough for a standalone server to go on after a restart.
struct ResumeState {
  int attempt = 0;
  bool is_over = false;  // the server has ended that attempt
  int restarts = 0;
  Duration running_for{};
  Duration attempt_for{};
  std::optional<Assignment> held;  // these two only for a server that may not know them
  std::vector<PastAttempt> earlier;
};

// Proofs that a node without the job's key runs as the job's user. Each is empty if unavailable.
struct Proofs {
  std::string of_home;   // made with the secret in the user's home
  std::string of_munge;  // a credential of Slurm's authentication service
  std::string of_job;    // made with the roster's secret, by a node that has one
};

// How others can reach a node.
struct Contact {
  std::string dialed_address;          // the server as this agent reaches it
  std::string advertised_address;      // --local-addr
  std::vector<std::string> addresses;  // at which other machines might reach it
  int store_port = 0;                  // MASTER_PORT, should this become node 0
  int probe_port = 0;
  int vote_port = 0;  // zero if it has no part in a takeover
};

// What the user asked of the job. The server compares it with the other nodes'.
struct JobTerms {
  NodeRange nodes;
  std::string program;  // a digest of its command
  RestartPolicy policy;
  Timeouts timeouts;
  bool post_mortem = false;  // --pdb

  bool may_restart() const { return protocol::may_restart(nodes, policy); }
};

struct Join {
  // Who it is.
  std::string token;         // random and secret; tells a returning agent from a new one
  std::string id;            // random and public; names its sockets, and the run if it is node 0
  std::string store_secret;  // should this become node 0
  std::string vote_secret;   // for the roster; only from the node that hosts the server
  Proofs proofs;
  std::string host;
  Contact contact;

  // The part that it asks for.
  JobTerms terms;
  std::optional<int> node_rank;
  bool node_rank_is_hint = false;  // c10d flags: repeats are ignored instead of refused
  std::optional<int> workers;      // absent: one for each GPU
  std::vector<std::string> gpus;   // names that are equal exactly when the GPU is the same
  std::string role;
  std::optional<int> console_rank;  // its place among nodes whose output is merged

  // How far it has come.
  std::int64_t wall_clock = 0;  // as it was sent, in milliseconds since 1970
  Duration waited{};            // how much of the join timeout has been used
  bool hosts_server = false;
  bool seeking_rival = false;  // a node 0 that asks whether the endpoint leads to itself
  bool is_searching = false;   // the agent is trying several ports, so a wrong job id is no error
  bool is_herald = false;  // no request to join: this node serves a running job on its vote_port
  std::optional<Cause> fault;               // why this node cannot take part
  std::string run;                          // once it belongs to a job that has started
  std::optional<ResumeState> resume_state;  // unless it is a spare there
  std::string unfit;                        // as in Cleared
  std::string found_gone;  // the id of a voter on this machine, in answer to an Inquiry
};

// The node has passed its checks.
struct Ready {};

// Something that a node runs, for the server to compare with the other nodes'.
struct Software {
  std::string name;     // "PyTorch", "NCCL" or a script's
  std::string version;  // a script's is a checksum

  auto operator<=>(const Software&) const = default;
};

struct Alarm {
  bool settle = false;  // other ranks may be about to fail in the same way
};

struct Evidence {
  std::vector<WorkerReport> workers;
};

struct Fault {
  Cause cause;
};

// Ends the job, even if restarts are left.
struct Abort {
  Cause cause;
};

// The attempt's processes are gone from this node, which has opened new ports for the next.
struct Cleared {
  int store_port = 0;
  int probe_port = 0;
  std::string unfit;  // why it cannot run workers again
};

struct Finished {
  std::vector<int> ranks;            // all of this node's that have exited with 0
  std::vector<WorkerReport> logged;  // the errors that some of those printed last
};

// After a stop, once a node's workers are gone: how any of them failed meanwhile. When all nodes
// have told, the server sends the same back with all of it.
struct ShutdownFailures {
  std::vector<Cause> causes;
};

struct Stop {
  int signal = 0;
};

struct Lookup {
  int rank = 0;
  std::string key;

  auto operator<=>(const Lookup&) const = default;
};

struct Bye {};

// Reports ranks that make no progress. Repeated while there are any, then sent once with none.
struct Standstill {
  std::vector<int> ranks;  // that may be waiting, and have not moved for the stall threshold
};

struct NodeSnapshot {
  int round = 0;
  std::vector<std::string> addresses;  // this node's, since NCCL names processes by them
  std::vector<RankSnapshot> ranks;
  std::vector<NcclLag> lags;
  std::vector<StoreWait> store_waits;  // from the node that hosts the store
};

// Sent at intervals, and only while all of a node's ranks move.
struct Pace {
  Duration interval{};
  std::vector<Duration> waited;           // in collectives, by local rank
  std::vector<std::string> gpu_warnings;  // likewise
};

struct WantsStacks {};

// From the server.

struct Waiting {
  std::string status;
  std::string run;  // this and the rest only once the job has started
  std::optional<Peer> server_node;
  bool is_spare = false;
};

// Every node is ready.
struct Start {};

struct Gather {
  bool settle = false;
  Duration verdict_within{};
};

// An attempt is over, but the job is not. Answered by Cleared.
struct Restart {
  std::string run;
  int attempt = 0;
  int restarts = 0;
  Verdict verdict;  // without a cause, the job is growing
  std::string plan;
  bool is_late = false;  // the job has gone on without this node, whose workers get no grace
};

// Names the console lead, the node that prints job-wide messages where the nodes' output is merged.
// The server chooses, because any node may be lost.
struct ConsoleLead {
  bool is_yours = false;
};

struct Notice {
  JobEvent event;
};

struct Survey {  // answered by NodeSnapshot
  int round = 0;
  std::vector<int> debug_ranks;  // ranks to pause briefly for a debugger's stack trace
};

struct StackReport {
  std::vector<std::string> lines;
};

// In both directions.

struct Heartbeat {};

// A value for other ranks to start their collectives with, such as an NCCL id.
struct Posting {
  int rank = 0;
  std::string key;
  std::optional<std::string> value;  // in hex; absent if the rank exited without posting it
};

// From a node that leaves an elastic job. The server sends it back once the node may go.
struct Drain {
  int signal = 0;
};

// SIGUSR1 or SIGUSR2 for every rank, or SIGKILL to cut a stop short.
struct Relay {
  int signal = 0;
};

using Message =
    std::variant<Join, Alarm, Evidence, Fault, Finished, Stop, Lookup, Bye, Waiting, Assignment,
                 Gather, Notice, Verdict, Heartbeat, Posting, Relay, Ready, Start, Standstill,
                 NodeSnapshot, Pace, WantsStacks, Survey, StackReport, Abort, Cleared, Restart,
                 ConsoleLead, ShutdownFailures, Software, MissingOutput, inspection::Ask,
                 inspection::Tell, Roster, Recorded, Inquiry, Departed, Resigned, Referral, Canvass,
                 Ballot, Drain>;

// Whether a healthy job sends it again and again.
inline bool is_routine(const Message& message) {
  if (const auto* const notice = std::get_if<Notice>(&message))
    return std::holds_alternative<job_event::Usage>(notice->event);
  return std::holds_alternative<Inquiry>(message) || std::holds_alternative<Heartbeat>(message) ||
         std::holds_alternative<Pace>(message);
}

struct Envelope {
  std::string job_id;
  int attempt = 0;
  Message message;
};

}  // namespace ddprun::protocol
