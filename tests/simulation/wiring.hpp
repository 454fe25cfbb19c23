#pragma once

#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/lifecycle/lifecycle.hpp"
#include "dice.hpp"
#include "rendezvous/coordinator/job_registry.hpp"
#include "simulation/timeline.hpp"

namespace ddprun::test {

inline constexpr Duration forever = Duration::max();
inline constexpr const char* job_id = "simulated";

// Production lifecycles and production JobRegistries, and the network between them.
class Wiring {
 public:
  struct Layout {
    std::vector<SkewedClock> clocks;  // by node
    Duration longest_delay{};         // of a message
    bool stands_alone = false;        // the server, which is otherwise on node 0
    bool has_takeovers = false;       // agents have a vote, as those of a job that may restart do
    bool has_launcher = false;   // which sees agents end, and tells new ones where the server is
    bool has_scheduler = false;  // which says on request whether an agent has ended
  };

  // Gets every action but those on the link. Sees a TakeOver before it is carried out.
  using Perform = std::function<void(int node, lifecycle::Action&)>;

  Wiring(Layout layout, Timeline& timeline, Dice& dice, Perform perform);

  // Also for a node whose agent has exited.
  void start_agent(int node, protocol::Join join);
  void kill_agent(int node);
  bool is_running(int node) const { return nodes_[node].is_running; }
  bool hosts_server(int node) const { return nodes_[node].registry.has_value(); }
  int running() const { return running_; }
  void tell(int node, Duration delay, lifecycle::Event event);

  // The connection breaks, and what is in flight is lost.
  void reset(int node);
  // Nothing gets through for a while.
  void cut(int node, Duration length);
  // Nothing gets through between these nodes and the rest for a while.
  void partition(std::set<int> side, Duration length);
  // The agent does not run for a while.
  void starve(int node, Duration length);
  // A server that stands alone is killed, and comes back knowing nothing.
  void restart_server(Duration away);

  // Apart from heartbeats.
  int messages_sent(int node) const { return nodes_[node].messages_sent; }

 private:
  // Stands for the connection of any call.
  static constexpr LinkId calls_link = std::numeric_limits<LinkId>::max();

  // A stretch of true time in which something does not happen.
  struct Gap {
    Duration from = forever;
    Duration until = forever;

    Duration postpone(Duration time) const { return time >= from && time < until ? until : time; }
  };

  struct Node {
    std::optional<Lifecycle> lifecycle;
    bool is_running = false;
    bool has_finished = false;
    int life = 0;
    int store_port = 0;
    std::optional<LinkId> link;
    TimePoint wake = never;
    Gap unreachable;
    Gap starved;
    int messages_sent = 0;

    std::string id;
    bool has_roster = false;
    protocol::Voter last_server;
    int dials = 0;  // a dial is dropped once there is a later one
    std::optional<JobRegistry> registry;
    int registries = 0;
    TimePoint server_wake = never;
    std::optional<protocol::Ballot> answer;
  };

  struct Partition {
    std::set<int> side;
    Gap gap;
  };

  // Like TCP: it keeps order, waits out a partition, and loses messages only by breaking.
  struct Link {
    int node = 0;
    int server = 0;
    bool is_broken = false;
    bool is_open_at_server = true;
    Duration last_arrival{};
  };

  Gap gap_of(Duration length) const;
  TimePoint clock_of(int node) const { return layout_.clocks[node].read(timeline_.now()); }
  void on_process(int node, Duration time, std::function<void()> work);
  void start_server();
  void host(int node, JobRegistry registry);
  void stop_hosting(int node);
  void end_process(int node);
  void step_agent(int node, lifecycle::Event event);
  void carry_out(int node, lifecycle::Action& action);
  void finish_agent(int node);
  void step_server(int node, coordinator::Event event);

  Duration arrival_time(int node, int other);
  void transmit(LinkId id, int receiver, std::function<void()> arrive, bool can_be_lost = true);
  void redial(int node, Duration delay);
  void dial(int node, int server);
  void disconnect(int node);
  void hang_up(int node);
  void on_closed_by_agent(LinkId id);
  void close_at_server(LinkId id);
  void send_to_server(int node, lifecycle::Send send);
  void send_to_agent(LinkId id, const protocol::Message& message);
  void receive(LinkId id, const lifecycle::Send& send);

  // For takeovers: in wiring_takeover.cpp.
  static std::string address_of(int node);
  static int node_at(const std::string& address);
  static LinkAddresses addresses_of(int node, int server);
  void call(int node, const lifecycle::Call& request);
  std::optional<protocol::Ballot> canvass(int callee, int caller, const protocol::Canvass& message);
  void take_over(int node, const lifecycle::TakeOver& takeover);
  void herald(int node, const protocol::Join& join);
  void give_word(int node);
  void ask_scheduler(int node, const protocol::Voter& voter);

  Layout layout_;
  Timeline& timeline_;
  Dice& dice_;
  Perform perform_;
  int server_;                  // the node at the endpoint, or one past the last
  int latest_server_;           // as the launcher knows it
  protocol::Epoch electorate_;  // likewise
  bool has_verdict_ = false;    // likewise
  std::vector<Partition> partitions_;
  std::deque<Node> nodes_;
  std::deque<Link> links_;
  int running_ = 0;
};

}  // namespace ddprun::test
