#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "agent/frameworks/mpi/pmix_server.hpp"
#include "agent/frameworks/mpi/rank_event.hpp"
#include "agent/process/process_handle.hpp"
#include "rendezvous/net/sockets.hpp"

namespace ddprun::mpi {

// Starts the PMIx server, passes the ranks' connections on to it, and hears what it says. Ranks
// connect to the agent, so that the server need not exist until one does.
class PmixLink {
 public:
  struct Handlers {
    std::function<void(const RankEvent&)> on_event;
    std::function<void(std::string bytes)> on_fence;
    std::function<void(int rank, const std::string& bytes)> on_addresses;
    std::function<void(int rank)> on_get;
  };

  // `suspects` are the processes of which one has connected.
  PmixLink(net::EventLoop& loop, PmixServerOptions options, const std::vector<int>& suspects,
           Handlers handlers);
  PmixLink(const PmixLink&) = delete;
  PmixLink& operator=(const PmixLink&) = delete;
  ~PmixLink();

  void pass_on(std::unique_ptr<net::Stream> rank, std::string_view received);
  void end_fence(const std::string& bytes);
  void give_addresses(int rank, const std::string& hex);
  void catch_up();

 private:
  struct Tunnel {
    std::unique_ptr<net::Stream> rank;
    std::string unsent;
    std::unique_ptr<net::Dial> dial;
    std::unique_ptr<net::Stream> server;
  };

  void on_line(const std::string& line);
  void connect(Tunnel& tunnel);
  void fail(const std::string& why);

  net::EventLoop& loop_;
  Handlers handlers_;
  int first_rank_;
  ProcessHandle server_;
  std::unique_ptr<net::Stream> control_;
  std::string unread_;
  int port_ = 0;
  bool has_failed_ = false;
  std::list<Tunnel> tunnels_;
};

}  // namespace ddprun::mpi
