#include "rendezvous/net/sockets.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include <boost/asio/basic_socket_acceptor.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/post.hpp>

#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/net/local_socket.hpp"
#include "rendezvous/net/socket_table.hpp"
#include "rendezvous/net/tls.hpp"

namespace ddprun::net {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Protocol = asio::generic::stream_protocol;
using Socket = Protocol::socket;
using Acceptor = asio::basic_socket_acceptor<Protocol>;

std::optional<asio::ip::tcp::endpoint> as_tcp(const Protocol::endpoint& endpoint) {
  const int family = endpoint.protocol().family();
  if (family != AF_INET && family != AF_INET6) return std::nullopt;
  asio::ip::tcp::endpoint tcp;
  std::memcpy(tcp.data(), endpoint.data(), std::min(endpoint.size(), tcp.capacity()));
  return tcp;
}

Endpoint end_of(const Protocol::endpoint& endpoint) {
  const auto tcp = as_tcp(endpoint);
  if (!tcp) return {};
  asio::ip::address address = tcp->address();
  if (address.is_v6() && address.to_v6().is_v4_mapped())
    address = asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6());
  return {address.to_string(), tcp->port()};
}

Protocol::endpoint tcp_endpoint(const std::string& address, int port, error_code& error) {
  return asio::ip::tcp::endpoint(asio::ip::make_address(address, error),
                                 static_cast<asio::ip::port_type>(port));
}

}  // namespace

// Pending operations share the state, so that it outlives a Stream that a handler destroys.
struct Stream::State : std::enable_shared_from_this<State> {
  explicit State(Socket connected) : socket(std::move(connected)) {
    error_code ignored;
    socket.non_blocking(true, ignored);
    socket.set_option(asio::ip::tcp::no_delay(true), ignored);
    local_end = end_of(socket.local_endpoint(ignored));
    remote_end = end_of(socket.remote_endpoint(ignored));
  }

  void await_data() {
    if (!handlers || is_held || std::exchange(awaiting_data, true)) return;
    socket.async_wait(Socket::wait_read, [self = shared_from_this()](error_code) {
      self->awaiting_data = false;
      if (!self->is_held) self->read_once();
      self->await_data();
    });
  }

  // All streams share one buffer on the stack, so an idle connection costs almost no memory.
  bool read_once() {
    if (!handlers) return false;
    std::array<char, 65536> buffer;
    error_code error;
    const std::size_t size = socket.read_some(asio::buffer(buffer), error);
    if (error == asio::error::would_block) return false;
    if (error) {
      close(error == asio::error::eof ? "the connection was closed" : error.message());
    } else {
      deliver({buffer.data(), size});
    }
    return !error;
  }

  void deliver(std::string_view bytes) {
    std::optional<std::string> plain;
    if (tls) {
      try {
        plain = tls->decrypt(bytes);
      } catch (const TlsError&) {
        plain.reset();
      }
      send(tls->take_outgoing());
      if (!plain) {
        close(std::string(tls->is_established() ? "what it sent was damaged" : key_refused));
        return;
      }
      bytes = *plain;
    }
    if (const std::shared_ptr<Handlers> current = handlers; !bytes.empty()) current->on_data(bytes);
  }

  void close(const std::string& reason) { std::exchange(handlers, nullptr)->on_closed(reason); }

  void send(std::string_view bytes) {
    if (unsent.size() + bytes.size() > max_unsent_bytes) {
      error_code ignored;
      socket.shutdown(Socket::shutdown_both, ignored);
      return;
    }
    unsent.append(bytes);
    if (!awaiting_room) flush();
  }

  void flush() {
    error_code error;
    std::size_t sent = 0;
    while (sent < unsent.size() && !error) {
      sent += socket.write_some(asio::buffer(unsent) + sent, error);
    }
    // After any other error the reader finds the connection closed, once it has read the rest.
    awaiting_room = error == asio::error::would_block;
    unsent.erase(0, awaiting_room ? sent : unsent.size());
    if (awaiting_room) {
      socket.async_wait(Socket::wait_write,
                        [self = shared_from_this()](error_code) { self->flush(); });
    } else if (on_sent) {
      asio::post(socket.get_executor(), [self = shared_from_this()] {
        if (self->on_sent && !self->awaiting_room) std::exchange(self->on_sent, nullptr)();
      });
    }
  }

  Socket socket;
  Endpoint local_end;
  Endpoint remote_end;
  std::shared_ptr<Handlers> handlers;
  std::string unsent;
  bool awaiting_room = false;
  bool awaiting_data = false;
  bool is_held = false;
  Callback on_sent;
  std::unique_ptr<TlsSession> tls;
};

Stream::~Stream() {
  state_->handlers.reset();
  state_->on_sent = nullptr;
  // Closing with unread bytes would send a reset, which can overtake what was last written.
  std::array<char, 4096> discarded{};
  error_code error;
  for (int reads = 0; reads < 16 && !error; ++reads) {
    state_->socket.read_some(asio::buffer(discarded), error);
  }
  state_->socket.close(error);
}

std::pair<std::unique_ptr<Stream>, UniqueFd> Stream::to_descriptor(EventLoop& loop) {
  auto [near, far] = open_socket_pair(SOCK_STREAM);
  if (!near) throw std::system_error(errno, std::generic_category(), "cannot create a socket pair");
  return {adopt(loop, std::move(near)), std::move(far)};
}

std::pair<std::unique_ptr<Stream>, std::unique_ptr<Stream>> Stream::pair(EventLoop& loop) {
  auto [near, far] = to_descriptor(loop);
  return {std::move(near), adopt(loop, std::move(far))};
}

std::unique_ptr<Stream> Stream::adopt(EventLoop& loop, UniqueFd socket) {
  return std::make_unique<Stream>(
      std::make_shared<State>(Socket(loop.context(), Protocol(AF_UNIX, 0), socket.release())));
}

void Stream::secure_as_client(const std::string& key) {
  state_->tls = std::make_unique<TlsSession>(key, TlsSession::Role::client);
  state_->send(state_->tls->take_outgoing());
}

void Stream::secure_as_server(const std::string& key, std::string_view received) {
  const std::shared_ptr<State> state = state_;
  state->tls = std::make_unique<TlsSession>(key, TlsSession::Role::server);
  state->deliver(received);
}

void Stream::read(Handlers handlers) {
  state_->handlers = std::make_shared<Handlers>(std::move(handlers));
  state_->await_data();
}

void Stream::hold(bool is_held) {
  state_->is_held = is_held;
  state_->await_data();
}

void Stream::read_now() {
  constexpr int most_reads = 32;  // a peer that never stops sending must not hold the loop
  const std::shared_ptr<State> state = state_;
  for (int reads = 0; reads < most_reads && state->read_once();) ++reads;
}

void Stream::write(std::string_view bytes) {
  if (state_->tls) state_->tls->encrypt(bytes);
  state_->send(state_->tls ? std::string_view(state_->tls->take_outgoing()) : bytes);
}

void Stream::when_sent(Callback callback) {
  state_->on_sent = std::move(callback);
  if (!state_->awaiting_room) state_->flush();
}

std::string Stream::local_address() const { return state_->local_end.host; }

std::string Stream::remote_address() const { return state_->remote_end.host; }

const Endpoint& Stream::local_end() const { return state_->local_end; }

const Endpoint& Stream::remote_end() const { return state_->remote_end; }

std::optional<uid_t> Stream::local_peers_user() const {
  return socket_owner(remote_end(), local_end());
}

// The kernel's error is the same for a socket that it lacks and for a question that it cannot
// answer.
bool Stream::is_own_user_on_this_machine() const {
  if (const std::optional<uid_t> user = local_peers_user()) return user == geteuid() || user == 0;
  return is_loopback(remote_address()) && !kernel_tells_users();
}

bool Stream::kernel_tells_users() const {
  return socket_owner(local_end(), remote_end()).has_value();
}

std::optional<ucred> Stream::peer_credentials() const {
  ucred credentials{};
  socklen_t size = sizeof(credentials);
  const int fd = state_->socket.native_handle();
  if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) return std::nullopt;
  return credentials;
}

bool Stream::peer_is_own_user() const { return is_own_user(state_->socket.native_handle()); }

struct Listener::State {
  explicit State(EventLoop& loop) : acceptor(loop.context()), retry(loop) {}

  error_code listen(const Protocol::endpoint& endpoint) {
    error_code error;
    acceptor.close(error);
    acceptor.open(endpoint.protocol(), error);
    if (error) return error;
    error_code ignored;
    acceptor.non_blocking(true, ignored);
    acceptor.set_option(Acceptor::reuse_address(true), ignored);
    acceptor.set_option(asio::ip::v6_only(false), ignored);
    acceptor.bind(endpoint, error);
    // The kernel lowers the backlog to net.core.somaxconn.
    if (!error) acceptor.listen(std::numeric_limits<int>::max(), error);
    return error;
  }

  Acceptor acceptor;
  StreamHandler handler;
  Callback on_shortage;
  Timer retry;
};

Listener::Listener(std::unique_ptr<State> state) : state_(std::move(state)) {}

Listener::~Listener() = default;

std::unique_ptr<Listener> Listener::tcp(EventLoop& loop, const std::string& address, int port) {
  auto state = std::make_unique<State>(loop);
  const auto listen_on = [&](const std::string& text) {
    error_code error;
    const Protocol::endpoint endpoint = tcp_endpoint(text, port, error);
    return error ? error : state->listen(endpoint);
  };
  error_code error = listen_on(address.empty() ? "::" : address);
  if (address.empty() && error && error != asio::error::address_in_use)
    error = listen_on("0.0.0.0");
  if (error) throw std::system_error(error.value(), std::generic_category(), "cannot listen");
  return std::make_unique<Listener>(std::move(state));
}

std::unique_ptr<Listener> Listener::local(EventLoop& loop, const std::string& name) {
  UniqueFd socket = listen_local(name);
  if (!socket) throw std::system_error(errno, std::generic_category(), "cannot open a Unix socket");
  return adopt(loop, std::move(socket));
}

std::unique_ptr<Listener> Listener::adopt(EventLoop& loop, UniqueFd socket) {
  auto state = std::make_unique<State>(loop);
  state->acceptor.assign(Protocol(AF_UNIX, 0), socket.release());
  state->acceptor.non_blocking(true);
  return std::make_unique<Listener>(std::move(state));
}

void Listener::accept(StreamHandler handler) {
  const bool was_accepting = state_->handler != nullptr;
  state_->handler = std::move(handler);
  if (!was_accepting) arm();
}

void Listener::on_shortage(Callback callback) { state_->on_shortage = std::move(callback); }

void Listener::arm() {
  state_->acceptor.async_wait(Acceptor::wait_read,
                              lifetime_.guard([this](error_code) { take_turn(0); }));
}

// Keeps accepting during a burst of connections. The loop serves sockets in the order they became
// ready, so the listener would wait behind the whole burst while the kernel's backlog overflows.
// Posted work skips that queue: it runs after every 128 sockets.
void Listener::take_turn(int unheard) {
  constexpr int heard_between_turns = 64;
  unheard += accept_now() - heard_between_turns;
  if (state_->retry.is_set()) return;
  if (unheard > 0) {
    asio::post(state_->acceptor.get_executor(),
               lifetime_.guard([this, unheard] { take_turn(unheard); }));
  } else {
    arm();
  }
}

int Listener::accept_now() {
  // The kernel's usual backlog. A connection that finds it full is retried only a second later.
  constexpr int batch = 4096;
  error_code error;
  int accepted = 0;
  for (; accepted < batch; ++accepted) {
    Socket socket = state_->acceptor.accept(error);
    if (error) break;
    state_->handler(std::make_unique<Stream>(std::make_shared<Stream::State>(std::move(socket))));
  }
  // Out of descriptors, the socket stays readable; waiting on it would spin.
  if (error && error != asio::error::would_block) state_->retry.after(100ms, [this] { arm(); });
  if (error == asio::error::no_descriptors && state_->on_shortage)
    std::exchange(state_->on_shortage, nullptr)();
  return accepted;
}

int Listener::port() const {
  const auto endpoint = as_tcp(state_->acceptor.local_endpoint());
  return endpoint ? endpoint->port() : 0;
}

struct Dial::Attempt {
  Attempt(EventLoop& loop, std::string to_address, int to_port)
      : socket(loop.context()), delay(loop), address(std::move(to_address)), port(to_port) {}

  Socket socket;
  Timer delay;
  std::string address;
  int port;
};

Dial::Dial(EventLoop& loop, const std::vector<std::string>& addresses, int port, Duration timeout,
           Done done)
    : done_(std::move(done)), deadline_(loop) {
  // Later addresses start a little later, so the preferred one wins unless it is dead.
  constexpr Duration head_start = 50ms;
  for (const std::string& address : addresses) {
    Attempt& attempt = *attempts_.emplace_back(std::make_unique<Attempt>(loop, address, port));
    attempt.delay.after(head_start * (attempts_.size() - 1), [this, &attempt] { start(attempt); });
  }
  deadline_.after(timeout, [this] {
    if (error_.empty()) error_ = "no answer";
    finish(nullptr);
  });
}

Dial::~Dial() = default;

void Dial::start(Attempt& attempt) {
  error_code ignored;
  const Protocol::endpoint endpoint = tcp_endpoint(attempt.address, attempt.port, ignored);
  attempt.socket.async_connect(endpoint, lifetime_.guard([this, &attempt](error_code error) {
    // Dialling a free local port in the ephemeral range can connect a socket to itself.
    error_code unused;
    if (!error && attempt.socket.local_endpoint(unused) == attempt.socket.remote_endpoint(unused)) {
      error = asio::error::connection_refused;
    }
    if (!error) {
      finish(std::make_unique<Stream>(std::make_shared<Stream::State>(std::move(attempt.socket))));
      return;
    }
    error_ = error.message();
    if (++failures_ == attempts_.size()) finish(nullptr);
  }));
}

void Dial::finish(std::unique_ptr<Stream> stream) {
  lifetime_.renew();
  deadline_.cancel();
  attempts_.clear();
  const Done done = std::move(done_);
  done(std::move(stream), std::string(error_));
}

}  // namespace ddprun::net
