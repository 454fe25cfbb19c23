#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "rendezvous/client/herald.hpp"
#include "rendezvous/client/node_check.hpp"
#include "rendezvous/client/peer_call.hpp"
#include "rendezvous/client/rendezvous_config.hpp"
#include "rendezvous/client/server_link.hpp"
#include "rendezvous/server/rendezvous_server.hpp"

namespace ddprun {

// Keeps an agent connected to its job's server: by becoming the server where the plan and the port
// allow it, and otherwise by dialling until someone answers. Once the server has sent a roster, the
// agent looks for a lost server itself, and says whom to follow.
class RendezvousClient {
 public:
  struct Handlers {
    std::function<void(const std::string& dialed_address)> on_connected;
    std::function<void(const std::string& reason)> on_disconnected;  // also after a failed dial
    std::function<void(protocol::Message)> on_message;
    std::function<void(Cause)> on_fault;  // trying again would not help
    Complain on_notice;
    std::function<void(const protocol::Canvass&)> on_canvass;  // must call `answer`
    // How a call ended. A voter is vacant if it was on this machine, and its port is free.
    std::function<void(const protocol::Voter&, std::optional<protocol::Ballot>, bool is_vacant)>
        on_answer;
  };

  RendezvousClient(net::EventLoop& loop, RendezvousConfig plan, RejectionLog& rejections,
                   Handlers handlers);

  void open();
  void send(protocol::Message message, int attempt);
  void redial();

  // For a takeover: in rendezvous_takeover.cpp.
  void call(const protocol::Voter& voter, protocol::Canvass canvass);
  void answer(protocol::Ballot ballot);
  void follow(const net::Endpoint& server);
  void take_over(const Inheritance& inheritance, protocol::Join join);
  void resign();
  // The launcher's news of a takeover, for an agent that has not joined yet.
  void move_endpoint(const std::vector<std::string>& addresses, int port);

  // Hangs up, and calls back when the embedded server, if there is one, is no longer needed.
  void close(const net::Callback& done);

  bool hosts_server() const { return server_ && server_->is_hosting(); }
  // Where other nodes reach the server, if this agent hosts it. Zero if none can.
  int server_port() const;

  // The endpoint's port, if this agent holds it.
  PortMultiplexer* port_mux() { return port_mux_.get(); }

 private:
  RendezvousServer& server();
  void admit_agents(PortMultiplexer& port);
  void start_server();
  void connect();
  void resolve_then(void (RendezvousClient::*next)());
  void host_or_dial();
  void dial(const std::vector<std::string>& addresses, int port, bool is_endpoint);
  bool try_to_host();
  void attach(std::unique_ptr<net::Stream> stream, const std::string& dialed_address);
  void on_message(protocol::Message message);
  void on_closed(const std::string& reason);
  void on_junk(const protocol::ProtocolError& error);
  void retry(const std::string& reason);
  void try_next_port();
  bool is_searching() const { return !plan_.spare_ports.empty() && !job_has_started_; }
  void name_port_holder();
  void fail(Cause cause);

  void consider_rival();
  void seek_rival();
  void on_rivals_answer(protocol::Message message);

  void prepare_to_vote(protocol::Join& join);
  UserCheck identify(const net::Stream& link, const protocol::Join& join);
  void on_canvass(std::unique_ptr<net::Stream> caller, const protocol::Canvass& canvass);
  std::optional<protocol::Message> on_visitor(const net::Stream& link, const protocol::Join& join);
  void look_for_replacement(const protocol::Voter& voter);
  bool keeps_to_itself(const protocol::Message& message);
  void stop_serving();

  net::EventLoop& loop_;
  RendezvousConfig plan_;
  RejectionLog& rejections_;
  Handlers handlers_;

  std::unique_ptr<RendezvousServer> server_;
  std::optional<NodeCheck> node_check_;
  std::unique_ptr<PortMultiplexer> port_mux_;
  std::unique_ptr<PortMultiplexer> vote_mux_;  // for an agent that does not hold the endpoint

  net::Resolution resolution_;
  std::unique_ptr<net::Dial> dial_;
  std::unique_ptr<ServerLink> link_;
  protocol::Referral linked_to_;
  net::Timer retry_;
  Duration retry_delay_{};
  std::minstd_rand jitter_;
  bool job_has_started_ = false;
  bool waits_for_own_machine_ = false;
  std::size_t ports_tried_ = 0;
  std::string first_ports_reason_;

  std::optional<TimePoint> port_taken_since_;
  net::Timer port_check_;

  std::optional<protocol::Join> rival_join_;
  std::unique_ptr<ServerLink> rival_link_;

  std::string own_id_;
  std::string own_host_;
  std::string own_program_;
  protocol::Voter last_server_;
  std::string found_gone_;
  std::string secret_;  // the roster's
  bool is_home_shared_ = false;
  bool was_elected_ = false;
  TimePoint next_look_up_;  // of the endpoint's name, while its server does not answer
  std::list<std::optional<PeerCall>> calls_;
  std::unique_ptr<net::Stream> caller_;  // while its canvass is being answered
  std::optional<Herald> herald_;
  net::Lifetime lifetime_;
};

// The verdict on a port that cannot be listened on. Reads /proc to name its holder.
Cause port_cause(int port, const std::error_code& error);

}  // namespace ddprun
