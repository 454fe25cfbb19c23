#pragma once

// What goes into an agent's lifecycle, and what comes out.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "agent/lifecycle/node_events.hpp"
#include "rendezvous/coordinator/quorum.hpp"
#include "rendezvous/protocol/worker_messages.hpp"

namespace ddprun::lifecycle {

struct Connected {
  std::string dialed_address;
  bool hosts_server = false;
  int store_port = 0;
};
struct Disconnected {
  std::string reason;
};
struct Received {
  protocol::Message message;
};
struct Faulted {  // the agent itself cannot go on
  Cause cause;
};
struct Abandoned {  // the launcher is gone or has aborted; this node joins no further attempt
  Cause cause;
  bool ends_job = false;
};
struct Prepared {};
struct StopSignal {
  int signal = 0;
  bool is_for_this_node = false;  // an elastic job then goes on without it
  bool is_replaced = false;       // and a job of a fixed size waits for the node that follows it
};
struct Reprieved {  // the scheduler that stops the job gives it this much longer
  Duration left{};
};
struct UserSignal {
  int signal = 0;
};
struct WorkerFailed {
  bool settle = false;
};
struct WorkerFinished {
  int rank = 0;
  std::optional<WorkerReport> logged;  // the error that it printed last
};
struct WorkerChanged {};  // something that an examination would now see differently
struct Examined {
  std::vector<WorkerReport> workers;
};
struct WorkersGone {};
struct Swept {
  std::vector<std::string> survivors;
  std::vector<Cause> failures;  // workers that failed after a stop request
};
struct Renewed {
  int store_port = 0;
  int probe_port = 0;
  std::string unfit;  // why no more workers can be started
};
struct Observed {  // a message to forward to the server while the workers are supervised
  protocol::Message message;
};
struct Canvassed {  // by a node of this job; answered by a Ballot
  protocol::Canvass canvass;
};
struct Answered {  // how a Call ended
  protocol::Voter voter;
  std::optional<protocol::Ballot> ballot;
  bool is_vacant = false;  // the voter was on this machine, and its port is free
};
struct SeenToEnd {  // the launcher's word about a voter
  std::string id;
  protocol::Epoch electorate;  // the newest that the launcher knows
};
struct SchedulerAnswered {
  std::string id;
  bool has_ended = false;  // also false if the scheduler could not tell
};
struct Tick {};

// Postings, lookups and conclusions are those of this node's workers.
using Event =
    std::variant<Connected, Disconnected, Received, Faulted, Abandoned, Prepared, StopSignal,
                 Reprieved, UserSignal, WorkerFailed, WorkerFinished, WorkerChanged, Examined,
                 WorkersGone, Swept, Renewed, Observed, Tick, protocol::Posting, protocol::Lookup,
                 protocol::Conclusion, Canvassed, Answered, SeenToEnd, SchedulerAnswered>;

struct Send {
  protocol::Message message;
  int attempt = 0;
};
struct Redial {};  // with a roster, a node then dials only whom it is told to Follow
struct Call {      // answered by Answered
  protocol::Voter voter;
  protocol::Canvass canvass;
};
struct AskScheduler {  // whether its task has ended; answered by SchedulerAnswered, if there is one
  protocol::Voter voter;
};
struct Follow {  // join the server there, and give up any that this node hosts
  std::string address;
  int port = 0;
};
struct TakeOver {  // host the job's server, and join it
  Inheritance inheritance;
  protocol::Join join;
};
struct Resign {};  // stop hosting it; answered by Disconnected
struct Voting {    // for the launcher
  protocol::Epoch electorate;
};
struct Prepare {  // answered by Prepared or Faulted
  protocol::Assignment assignment;
};
struct StartWorkers {};
struct Deliver {
  protocol::Posting posting;
};
struct ForwardSignal {
  int signal = 0;
};
struct Examine {  // answered by Examined
  bool settle = false;
};
struct AskToEnd {  // answered by WorkersGone
  int signal = 0;
  bool after_failure = false;
  bool is_for_resize = false;
};
struct Sweep {        // answered by Swept
  Duration linger{};  // how long leftover processes get to exit by themselves
  bool is_last = true;
};
struct Renew {};  // open new ports for another attempt; answered by Renewed
struct Say {      // how the node stands; what happens to the job is a Notice
  enum class Topic {
    node,
    job,     // every node hears the same from the server
    server,  // every node that misses the server would say the same
  };

  NodeEvent event;
  Topic topic = Topic::node;
};
struct Print {  // on stdout, once for all nodes that share it
  std::string text;
};
struct Finish {
  Verdict verdict;
  bool is_shared = false;   // the verdict came from the server
  bool is_drained = false;  // the job goes on without this node
};

using Action =
    std::variant<Send, Redial, Prepare, StartWorkers, Deliver, ForwardSignal, Examine, AskToEnd,
                 Sweep, Renew, Say, Print, Finish, protocol::ConsoleLead, protocol::Survey,
                 protocol::StackReport, protocol::Notice, inspection::Ask, inspection::Tell, Call,
                 Follow, TakeOver, Resign, Voting, protocol::Ballot, AskScheduler>;

}  // namespace ddprun::lifecycle
