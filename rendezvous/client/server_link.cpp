#include "rendezvous/client/server_link.hpp"

namespace ddprun {

ServerLink::ServerLink(std::unique_ptr<net::Stream> stream, std::string job_id, Handlers handlers)
    : stream_(std::move(stream)), job_id_(std::move(job_id)), handlers_(std::move(handlers)) {
  stream_->read({.on_data = [this](std::string_view bytes) { on_data(bytes); },
                 .on_closed = handlers_.on_closed});
}

void ServerLink::send(protocol::Message message, int attempt) {
  stream_->write(protocol::encode(protocol::Envelope{job_id_, attempt, std::move(message)}));
}

void ServerLink::on_data(std::string_view bytes) {
  frames_.feed(bytes);
  const Handlers handlers = handlers_;
  for (const auto alive = lifetime_.watch(); !alive.expired();) {
    protocol::Envelope envelope;
    try {
      const std::optional<std::string> payload = frames_.next();
      if (!payload) return;
      envelope = protocol::decode_envelope(*payload);
    } catch (const protocol::ProtocolError& error) {
      handlers.on_junk(error);
      return;
    }
    handlers.on_message(std::move(envelope.message));
  }
}

}  // namespace ddprun
