#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "agent/snapshots/messages.hpp"
#include "rendezvous/net/sockets.hpp"
#include "rendezvous/protocol/framing.hpp"

namespace ddprun::snapshots {

// A connection between two agents' snapshots. A handler may replace the handlers, or destroy it.
class PeerLink {
 public:
  struct Handlers {
    std::function<void(Message)> on_message;
    net::Callback on_closed;
    std::function<void(std::string_view)> on_bytes;  // if set, nothing is taken for a frame
  };

  explicit PeerLink(std::unique_ptr<net::Stream> stream);

  void read(Handlers handlers) { handlers_ = std::make_shared<Handlers>(std::move(handlers)); }
  void send(const Message& message);
  net::Stream& stream() { return *stream_; }
  // The peer has shown that it belongs to the job, and may send large messages.
  void trust() { allowance_.reset(); }

 private:
  void on_data(std::string_view bytes);
  void close();

  std::unique_ptr<net::Stream> stream_;
  protocol::FrameReader frames_{most_message_bytes};
  std::optional<std::size_t> allowance_ = 4096;
  std::shared_ptr<Handlers> handlers_;
  net::Lifetime lifetime_;
};

// What admits an agent to an attempt's snapshots.
struct Credentials {
  std::string secret;
  std::string key;  // the job's; with one, connections are encrypted
};

// Connects to another agent and greets it. Destroying it gives up.
class PeerCall {
 public:
  using Done = std::function<void(std::unique_ptr<PeerLink>)>;  // null if nobody answered

  PeerCall(net::EventLoop& loop, const net::Endpoint& endpoint, const Credentials& credentials,
           bool is_for_leader, const Done& done);

 private:
  std::optional<net::Dial> dial_;
  net::Lifetime lifetime_;
};

// Takes the calls of the attempt's other agents, and no others.
class PeerPort {
 public:
  using OnGreeted = std::function<void(std::unique_ptr<PeerLink>, bool is_for_leader)>;

  // Throws std::system_error.
  PeerPort(net::EventLoop& loop, const std::string& address, Credentials credentials,
           OnGreeted on_greeted);

  int port() const { return listener_->port(); }

 private:
  struct Caller {
    explicit Caller(net::EventLoop& loop) : deadline(loop) {}

    std::unique_ptr<PeerLink> link;
    net::Timer deadline;
  };

  void admit(std::unique_ptr<net::Stream> stream);

  net::EventLoop& loop_;
  Credentials credentials_;
  OnGreeted on_greeted_;
  std::unique_ptr<net::Listener> listener_;
  std::list<Caller> callers_;
};

}  // namespace ddprun::snapshots
