#include "agent/viewer/job_channel.hpp"

#include <utility>
#include <variant>

#include "agent/launcher_link/control_socket.hpp"
#include "rendezvous/net/delivery.hpp"
#include "rendezvous/protocol/launcher_messages.hpp"

namespace ddprun {
namespace {

class LocalChannel : public JobChannel {
 public:
  LocalChannel(net::EventLoop& loop, const std::string& socket_name, Handlers handlers)
      : handlers_(std::move(handlers)),
        stream_(tell_agent(loop, socket_name, launcher_link::Heartbeat{})),
        timer_(loop) {
    const auto close = [this](const auto&...) {
      const auto on_closed = handlers_.on_closed;
      on_closed("");
    };
    if (!stream_) {
      timer_.after(0s, close);
      return;
    }
    stream_->read({[this, close](std::string_view bytes) {
                     frames_.feed(bytes);
                     net::deliver_messages(frames_, lifetime_, decode_answer, handlers_.on_answer,
                                           close);
                   },
                   close});
  }

  void ask(std::optional<int> rank, inspection::Request request) override {
    if (stream_) stream_->write(encode_ask(rank, std::move(request)));
  }

 private:
  Handlers handlers_;
  std::unique_ptr<net::Stream> stream_;
  protocol::FrameReader frames_{launcher_link::max_frame_bytes};
  net::Timer timer_;
  net::Lifetime lifetime_;
};

}  // namespace

JobChannel::Factory local_channel(const std::string& socket_name) {
  return [socket_name](net::EventLoop& loop, JobChannel::Handlers handlers) {
    return std::make_unique<LocalChannel>(loop, socket_name, std::move(handlers));
  };
}

std::string encode_ask(std::optional<int> rank, inspection::Request request) {
  return launcher_link::encode(
      launcher_link::Relayed::of(inspection::Ask{{}, rank, std::move(request)}));
}

inspection::Answer decode_answer(std::string_view payload) {
  const launcher_link::Message message = launcher_link::decode(payload);
  if (const auto* const relayed = std::get_if<launcher_link::Relayed>(&message)) {
    protocol::Message inner = relayed->open();
    if (auto* const tell = std::get_if<inspection::Tell>(&inner)) return std::move(tell->answer);
  }
  throw protocol::ProtocolError("it is no answer");
}

}  // namespace ddprun
