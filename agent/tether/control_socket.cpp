#include "agent/tether/control_socket.hpp"

#include <fmt/core.h>

#include "rendezvous/net/local_socket.hpp"

namespace ddprun {

std::string own_jobs_prefix() { return fmt::format("ddprun-job-{}-", geteuid()); }

ControlSocket::ControlSocket(std::unique_ptr<net::Listener> listener, Handlers handlers)
    : listener_(std::move(listener)), handlers_(std::move(handlers)) {
  listener_->accept([this](std::unique_ptr<net::Stream> stream) {
    if (!stream->peer_is_own_user()) return;
    const auto caller = callers_.insert(callers_.end(), {std::move(stream)});
    caller->stream->read(
        {.on_data = [this, caller](std::string_view bytes) { on_data(caller, bytes); },
         .on_closed = [this, caller](const std::string&) { callers_.erase(caller); }});
  });
}

void ControlSocket::on_data(std::list<Caller>::iterator caller, std::string_view bytes) {
  caller->reader.feed(bytes);
  try {
    while (std::optional<tether::Message> message = caller->reader.next()) {
      if (std::holds_alternative<tether::Query>(*message)) {
        caller->stream->write(tether::encode(handlers_.describe()));
      } else {
        handlers_.obey(*message);
      }
    }
  } catch (const protocol::ProtocolError&) {
    callers_.erase(caller);
  }
}

std::unique_ptr<net::Stream> tell_agent(net::EventLoop& loop, const std::string& socket_name,
                                        const tether::Message& message) {
  UniqueFd socket = net::connect_local(socket_name);
  if (!socket) return nullptr;
  std::unique_ptr<net::Stream> stream = net::Stream::adopt(loop, std::move(socket));
  stream->write(tether::encode(message));
  return stream;
}

}  // namespace ddprun
