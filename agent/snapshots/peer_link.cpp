#include "agent/snapshots/peer_link.hpp"

#include <utility>

#include "rendezvous/net/background.hpp"
#include "rendezvous/net/delivery.hpp"

namespace ddprun::snapshots {
namespace {

constexpr Duration greeting_time = 10s;

}  // namespace

PeerLink::PeerLink(std::unique_ptr<net::Stream> stream) : stream_(std::move(stream)) {
  stream_->read({.on_data = [this](std::string_view bytes) { on_data(bytes); },
                 .on_closed = [this](const std::string&) { close(); }});
}

void PeerLink::send(const Message& message) {
  stream_->write(protocol::frame(encode(message), most_message_bytes));
}

void PeerLink::close() {
  if (const auto last = std::exchange(handlers_, nullptr)) last->on_closed();
}

void PeerLink::on_data(std::string_view bytes) {
  if (!handlers_) return;
  if (const auto current = handlers_; current->on_bytes) {
    current->on_bytes(bytes);
    return;
  }
  const auto alive = lifetime_.watch();
  frames_.feed(bytes);
  net::deliver_messages(
      frames_, lifetime_, decode,
      [this](Message message) {
        if (const auto current = handlers_) current->on_message(std::move(message));
      },
      [this](const protocol::ProtocolError&) { close(); });
  if (alive.expired() || !allowance_) return;
  if (bytes.size() > *allowance_) {
    close();
  } else {
    *allowance_ -= bytes.size();
  }
}

PeerCall::PeerCall(net::EventLoop& loop, const net::Endpoint& endpoint,
                   const Credentials& credentials, bool is_for_leader, const Done& done) {
  const auto greet = [=](std::unique_ptr<net::Stream> stream, const std::string&) {
    std::unique_ptr<PeerLink> link;
    if (stream) {
      link = std::make_unique<PeerLink>(std::move(stream));
      if (!credentials.key.empty()) link->stream().secure_as_client(credentials.key);
      link->trust();
      link->send(Greeting{credentials.secret, is_for_leader});
    }
    done(std::move(link));
  };
  net::run_in_background(loop, lifetime_, std::bind_front(net::resolve, endpoint.host),
                         [=, this, &loop](const net::Resolution& found) {
                           if (found.addresses.empty()) {
                             done(nullptr);
                           } else {
                             dial_.emplace(loop, found.addresses, endpoint.port, greeting_time,
                                           greet);
                           }
                         });
}

PeerPort::PeerPort(net::EventLoop& loop, const std::string& address, Credentials credentials,
                   OnGreeted on_greeted)
    : loop_(loop),
      credentials_(std::move(credentials)),
      on_greeted_(std::move(on_greeted)),
      listener_(net::Listener::tcp(loop, address, 0)) {
  listener_->accept([this](std::unique_ptr<net::Stream> stream) { admit(std::move(stream)); });
}

void PeerPort::admit(std::unique_ptr<net::Stream> stream) {
  const auto caller = callers_.emplace(callers_.end(), loop_);
  const auto dismiss = [this, caller] { callers_.erase(caller); };
  caller->deadline.after(greeting_time, dismiss);
  caller->link = std::make_unique<PeerLink>(std::move(stream));
  caller->link->read({[this, caller](const Message& message) {
                        std::unique_ptr<PeerLink> link = std::move(caller->link);
                        callers_.erase(caller);
                        const auto* const greeting = std::get_if<Greeting>(&message);
                        if (greeting == nullptr || greeting->secret != credentials_.secret) return;
                        link->trust();
                        on_greeted_(std::move(link), greeting->is_for_leader);
                      },
                      dismiss});
  if (!credentials_.key.empty()) caller->link->stream().secure_as_server(credentials_.key, "");
}

}  // namespace ddprun::snapshots
