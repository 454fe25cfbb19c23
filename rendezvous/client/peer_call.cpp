#include "rendezvous/client/peer_call.hpp"

#include <utility>

#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

PeerCall::PeerCall(net::EventLoop& loop, const RendezvousConfig& plan,
                   const std::vector<std::string>& addresses, int port, protocol::Message message,
                   Done done)
    : done_(std::move(done)), deadline_(loop) {
  const auto fail = [this](const auto&...) { finish(std::nullopt); };
  deadline_.after(timing::call, fail);
  dial_ = std::make_unique<net::Dial>(
      loop, addresses, port, timing::call,
      [this, &plan, fail, message = std::move(message)](std::unique_ptr<net::Stream> stream,
                                                        const std::string&) {
        if (!stream) {
          fail();
          return;
        }
        if (!plan.key.empty()) stream->secure_as_client(plan.key);
        link_ = std::make_unique<ServerLink>(
            std::move(stream), plan.job_id,
            ServerLink::Handlers{[this](protocol::Message answer) { finish(std::move(answer)); },
                                 fail, fail});
        link_->send(message);
      });
}

void PeerCall::finish(std::optional<protocol::Message> answer) {
  deadline_.cancel();
  dial_.reset();
  link_.reset();
  const Done done = std::move(done_);
  done(std::move(answer));
}

}  // namespace ddprun
