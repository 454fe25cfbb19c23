#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "launcher/backends/transport.hpp"

namespace ddprun {

namespace controller {

struct Open {
  int node = 0;
};
struct GiveOrder {
  int node = 0;
  std::optional<launcher_link::Server> server;
  std::string predecessor;
};
struct Tell {
  int node = 0;
  launcher_link::Message message;
};
struct HangUp {
  int node = 0;
};
struct Say {
  std::string text;
};
struct Conclude {
  std::optional<Verdict> verdict;  // absent if the nodes printed it, or are still running
  int exit_code = 0;
};
using Action = std::variant<Open, GiveOrder, Tell, HangUp, Say, Conclude>;
using Actions = std::vector<Action>;

}  // namespace controller

// The launcher's state machine for a job that it starts on every node. Decides which nodes to
// connect to, start and stop, and which verdict to print; the nodes supervise the job among
// themselves. Does no I/O, and counts time in heartbeats.
class LaunchController {
 public:
  // Limits on concurrent logins. An sshd drops connections beyond the second, which therefore holds
  // for each host, and for all of them once a jump host has turned one away.
  static constexpr int most_opening = 256;
  static constexpr int most_at_one_server = 10;

  struct NodeList {
    std::vector<std::string> hosts;
    std::string launcher_host;
    bool needs_server = false;      // other nodes start after node 0 reports its server's address
    bool is_self_directed = false;  // one transport (srun) starts all nodes and takes no orders
    bool detaches = false;          // the launcher exits once the job runs on every node
    Duration node_timeout{};
    bool outlasts_silence = false;   // no node times out until the job is ending
    std::string how_to_recover;      // how to get a lost node's status and logs
    std::optional<int> least_nodes;  // for a job that can go on without a node
    bool reopens = false;            // keep trying to restart a lost node
  };

  explicit LaunchController(NodeList node_list)
      : node_list_(std::move(node_list)), nodes_(node_list_.hosts.size()) {}

  controller::Actions start();
  controller::Actions on_ready(int node);
  controller::Actions on_server(int node, launcher_link::Server server);
  void on_voting(int node, const launcher_link::Voting& voting);
  // An empty id means the node's present agent.
  controller::Actions on_seen_to_end(int node, const std::string& id);
  controller::Actions on_started(int node, int world_size);
  controller::Actions on_ended(int node, launcher_link::Ended ended);
  controller::Actions on_gone(int node, const Departure& departure);
  controller::Actions on_stop(int signal);
  // Sends the signal to one node, which is enough for it to reach every rank.
  controller::Actions on_user_signal(int signal);
  controller::Actions on_heartbeat();
  // This process has not run for that long.
  void note_pause(Duration pause);
  void note_life(int node) { nodes_.at(node).silent_beats = 0; }

  // The best verdict received from any node; null if there is none yet.
  const Verdict* nodes_verdict() const { return best_ ? &best_->verdict : nullptr; }
  bool has_failed() const { return !own_causes_.empty() || (best_ && !best_->verdict.succeeded()); }

 private:
  enum class Stage { unopened, opening, ready, ordered, ended, gone };

  struct Node {
    Stage stage = Stage::unopened;
    int silent_beats = 0;
    bool has_started = false;
    bool has_voted = false;  // its present agent has, or has had, a vote
    bool is_missed = false;
    int losses = 0;
    int refusals = 0;
    int reopen_at = 0;  // in beats
    std::string voter;  // the id of its latest agent that has had a vote
  };

  void leave(int node, const Departure& departure);
  bool can_do_without(int node) const;
  void do_without(int node, const std::string& why);
  void give_word(int node);
  void give_order(int node);
  void dismiss(int node);
  void say_what_is_missing(int node, const std::string& how);
  Duration silence_limit() const;
  void abort_all(const Cause& cause, bool unless_started = false);
  void say_who_is_missing();
  controller::Actions advance();
  Verdict final_verdict() const;

  NodeList node_list_;
  std::vector<Node> nodes_;
  controller::Actions actions_;
  std::optional<launcher_link::Server> server_;
  int server_node_ = 0;
  bool has_server_moved_ = false;
  protocol::Epoch electorate_;
  int opening_limit_ = most_opening;
  int beats_ = 0;
  std::optional<Duration> fatal_pause_;  // the nodes have given this launcher up meanwhile
  int paused_at_ = 0;                    // in beats
  int world_size_ = 0;
  int stop_signal_ = 0;
  int interrupts_ = 0;
  std::vector<Cause> own_causes_;
  std::optional<launcher_link::Ended> best_;
  std::optional<Verdict> drained_;  // of the last node that was drained
  std::optional<int> given_exit_code_;
  bool is_concluded_ = false;
};

}  // namespace ddprun
