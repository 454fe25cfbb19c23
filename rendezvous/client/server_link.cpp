#include "rendezvous/client/server_link.hpp"

#include "rendezvous/net/delivery.hpp"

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
  const auto decode = [](std::string_view payload) {
    return protocol::decode_envelope(payload).message;
  };
  net::deliver_messages(frames_, lifetime_, decode, handlers_.on_message, handlers_.on_junk);
}

}  // namespace ddprun
