#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rendezvous/base/unique_fd.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/net/event_loop.hpp"

namespace ddprun::net {

// A connected TCP or Unix socket. Destroying it closes it.
class Stream {
 public:
  // A peer that leaves more than this unread is cut off.
  static constexpr std::size_t max_unsent_bytes = std::size_t{64} << 20;

  struct Handlers {
    std::function<void(std::string_view bytes)> on_data;
    std::function<void(const std::string& reason)> on_closed;  // at most once, and last
  };

  struct State;
  explicit Stream(std::shared_ptr<State> state) : state_(std::move(state)) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // The two ends of a new connection. These throw std::system_error.
  static std::pair<std::unique_ptr<Stream>, std::unique_ptr<Stream>> pair(EventLoop& loop);
  static std::pair<std::unique_ptr<Stream>, UniqueFd> to_descriptor(EventLoop& loop);

  // Takes over a connected Unix socket.
  static std::unique_ptr<Stream> adopt(EventLoop& loop, UniqueFd socket);

  // The reason given to `on_closed` when the peer speaks, but does not hold the same key.
  static constexpr std::string_view key_refused = "it does not have the same key";

  // From here on everything is encrypted. `received` is what a server has already read; the
  // handlers may be called for it.
  void secure_as_client(const std::string& key);
  void secure_as_server(const std::string& key, std::string_view received);

  // May be called again, also from a handler, to hand the stream to another reader.
  void read(Handlers handlers);

  // Delivers what has already arrived, without waiting for the loop.
  void read_now();

  // Pauses or resumes reading. While the stream is held, the peer's writes eventually block.
  void hold(bool is_held);

  // Never blocks and never calls a handler.
  void write(std::string_view bytes);
  // Calls back, once and not from within this call, when the kernel has taken all that was written.
  void when_sent(Callback callback);

  // Empty for a Unix socket.
  std::string local_address() const;
  std::string remote_address() const;
  const Endpoint& local_end() const;
  const Endpoint& remote_end() const;

  // Who holds the other end of a TCP connection, if that is on this machine and the kernel tells.
  std::optional<uid_t> local_peers_user() const;
  bool kernel_tells_users() const;
  // Root counts too, and so does anyone on loopback where the kernel does not tell.
  bool is_own_user_on_this_machine() const;

  std::optional<ucred> peer_credentials() const;
  bool peer_is_own_user() const;

 private:
  std::shared_ptr<State> state_;
};

using StreamHandler = std::function<void(std::unique_ptr<Stream>)>;

// A listening TCP or Unix socket. The factories throw std::system_error.
class Listener {
 public:
  // An empty address means all of this machine's, in both families. Port 0 lets the kernel choose.
  static std::unique_ptr<Listener> tcp(EventLoop& loop, const std::string& address, int port);

  // A name in Linux's abstract namespace, which needs no file and no clean-up.
  static std::unique_ptr<Listener> local(EventLoop& loop, const std::string& name);

  // Takes over a listening Unix socket.
  static std::unique_ptr<Listener> adopt(EventLoop& loop, UniqueFd socket);

  struct State;
  explicit Listener(std::unique_ptr<State> state);
  ~Listener();

  void accept(StreamHandler handler);
  // Called the first time that connections must wait for want of descriptors.
  void on_shortage(Callback callback);

  // Accepts and counts the connections that are already waiting, without waiting for the loop.
  int accept_now();

  int port() const;

 private:
  void arm();
  void take_turn(int unheard);

  std::unique_ptr<State> state_;
  Lifetime lifetime_;
};

// Connects to the first of several addresses that answers. Destroying it gives up.
class Dial {
 public:
  // The stream is null if no address answered.
  using Done = std::function<void(std::unique_ptr<Stream> stream, const std::string& error)>;

  Dial(EventLoop& loop, const std::vector<std::string>& addresses, int port, Duration timeout,
       Done done);
  ~Dial();

 private:
  struct Attempt;

  void start(Attempt& attempt);
  void finish(std::unique_ptr<Stream> stream);

  std::vector<std::unique_ptr<Attempt>> attempts_;
  std::size_t failures_ = 0;
  std::string error_;
  Done done_;
  Timer deadline_;
  Lifetime lifetime_;
};

}  // namespace ddprun::net
