#pragma once

#include <memory>
#include <string>
#include <vector>

#include "agent/watch/ras_reply.hpp"
#include "agent/workers/worker_command.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/net/sockets.hpp"

namespace ddprun {

// Asks NCCL itself, for programs that tell nothing. One node's query covers the whole job.
class RasWatch {
 public:
  // Gives the workers an address of their own, unless they have one: all of a user's jobs would
  // otherwise share one port.
  RasWatch(net::EventLoop& loop, Environment& environment);

  // Does nothing while the last query is out.
  void query();
  // Queries, and calls back when there is a reply or none is coming soon.
  void refresh(net::Callback done);
  void forget() { lags_.clear(); }

  // Those that two queries found unchanged, the oldest first.
  std::vector<NcclLag> lags() const;

 private:
  void on_connected(std::unique_ptr<net::Stream> stream);
  void on_closed();
  void compare(NcclLags found);
  void end_refresh();

  net::EventLoop& loop_;
  UniqueFd reserved_port_;
  net::Endpoint endpoint_;
  bool is_asking_ = false;
  std::unique_ptr<net::Dial> dial_;
  std::unique_ptr<net::Stream> stream_;
  net::Timer deadline_;
  net::Callback on_refreshed_;
  net::Timer refresh_deadline_;
  std::string reply_;
  NcclLags lags_;
  TimePoint last_reply_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
