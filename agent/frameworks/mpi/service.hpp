#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/frameworks/mpi/allgather.hpp"
#include "agent/frameworks/mpi/pmi.hpp"
#include "agent/frameworks/mpi/pmix_link.hpp"
#include "agent/lifecycle/events.hpp"

namespace ddprun::mpi {

// What MPI libraries need of a launcher, for one node in one attempt. PMI-1 and PMIx share one
// loopback port, and nothing more is set up until a rank connects.
class Service {
 public:
  struct Node {
    protocol::Assignment assignment;
    std::string host;
    std::string directory;
    std::function<std::vector<int>()> processes;  // the workers and their descendants
    std::function<void(const RankEvent&)> on_event;
    std::function<void(const std::string& path)> on_leftover;  // in case the agent is killed
    std::function<void(lifecycle::Event)> emit;
  };

  // Throws std::system_error.
  Service(net::EventLoop& loop, Node node);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

  int port() const { return port_; }
  void deliver(const protocol::Posting& posting);
  // Processes pending messages now, without waiting for the event loop.
  void catch_up();

 private:
  struct Client {
    std::unique_ptr<net::Stream> stream;
    std::string unread;
    std::optional<int> rank;
    bool is_in_barrier = false;
    bool has_finalized = false;
  };

  void on_data(Client& client, std::string_view bytes);
  void pass_to_pmix(Client& client, std::string_view bytes);
  void tell(Client& client, const RankEvent& event);
  void enter_barrier(Client& client);
  void begin_exchange(std::string bytes, std::function<void(const std::string&)> done);
  void carry_out(Allgather::Step step);

  struct Exchange {
    std::string bytes;
    std::function<void(const std::string&)> done;
  };

  net::EventLoop& loop_;
  Node node_;
  std::unique_ptr<net::Listener> listener_;
  int port_ = listener_->port();
  std::list<Client> clients_;
  std::optional<Allgather> allgather_;
  std::deque<Exchange> exchanges_;  // the first is under way
  std::optional<Pmi> pmi_;
  std::vector<std::string> leftovers_;
  std::optional<PmixLink> pmix_;
};

}  // namespace ddprun::mpi
