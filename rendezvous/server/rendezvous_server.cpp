#include "rendezvous/server/rendezvous_server.hpp"

#include <utility>

#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace ddprun {

RendezvousServer::RendezvousServer(net::EventLoop& loop, std::optional<JobRegistry> registry,
                                   RejectionLog& rejections, Handlers handlers)
    : loop_(loop),
      rejections_(rejections),
      handlers_(std::move(handlers)),
      registry_(std::move(registry)),
      wake_(loop) {}

void RendezvousServer::host(JobRegistry registry) {
  stop_hosting();
  registry_.emplace(std::move(registry));
}

void RendezvousServer::stop_hosting() {
  registry_.reset();
  links_.clear();
  wake_.cancel();
}

void RendezvousServer::serve(std::unique_ptr<net::Stream> stream, std::string_view first_bytes) {
  const LinkId id = next_id_++;
  stream->read({.on_data = [this, id](std::string_view bytes) { on_data(id, bytes); },
                .on_closed = [this, id](const std::string&) { drop(id); }});
  Link& link = links_[id];
  link.stream = std::move(stream);
  link.handshake = std::make_unique<net::Timer>(loop_);
  link.handshake->after(handshake_time,
                        [this, id] { drop_junk(id, "it never finished a message"); });
  on_data(id, first_bytes);
}

void RendezvousServer::when_done(net::Callback callback) {
  when_done_ = std::move(callback);
  step(coordinator::Leaving{});
}

void RendezvousServer::on_data(LinkId id, std::string_view bytes) {
  links_.at(id).frames.feed(bytes);
  // Each step may close the link.
  for (auto found = links_.find(id); found != links_.end(); found = links_.find(id)) {
    Link& link = found->second;
    coordinator::Received received{id,
                                   {link.stream->remote_address(), link.stream->local_address()}};
    try {
      const std::optional<std::string> payload = link.frames.next();
      if (!payload) return;
      received.envelope = protocol::decode_envelope(*payload);
    } catch (const protocol::VersionMismatch& mismatch) {
      // A version mismatch can fail the rendezvous, so another user's must not reach the job.
      if (mismatch.is_join() && !handlers_.identify(*link.stream, {}).refusal) {
        step(coordinator::ForeignJoin{id, "the node at " + received.addresses.agent,
                                      mismatch.theirs()});
      } else {
        drop_junk(id, mismatch.what());
      }
      return;
    } catch (const protocol::ProtocolError& error) {
      drop_junk(id, error.what());
      return;
    }
    if (link.handshake && turn_away(id, received)) return;
    link.handshake.reset();
    if (const auto* const join = std::get_if<protocol::Join>(&received.envelope.message))
      received.identity = handlers_.identify(*link.stream, *join);
    step(std::move(received));
  }
}

// Deals with a first message that is not for a job here.
bool RendezvousServer::turn_away(LinkId id, coordinator::Received& received) {
  const protocol::Message& message = received.envelope.message;
  if (const auto* const canvass = std::get_if<protocol::Canvass>(&message);
      canvass != nullptr && handlers_.on_canvass) {
    std::unique_ptr<net::Stream> caller = std::move(links_.extract(id).mapped().stream);
    step(received);
    handlers_.on_canvass(std::move(caller), *canvass);
    return true;
  }
  if (registry_) return false;
  const auto* const join = std::get_if<protocol::Join>(&message);
  // A herald calls again as soon as its call ends, so it is kept waiting.
  if (join != nullptr && join->is_herald) return true;
  const std::unique_ptr<net::Stream> visitor = std::move(links_.extract(id).mapped().stream);
  if (join == nullptr || join->is_searching || join->seeking_rival) return true;
  if (std::optional<protocol::Message> answer = handlers_.on_visitor(*visitor, *join)) {
    visitor->write(
        protocol::encode(protocol::Envelope{received.envelope.job_id, 0, std::move(*answer)}));
  }
  return true;
}

void RendezvousServer::drop_junk(LinkId id, const std::string& why) {
  rejections_.note(links_.at(id).stream->remote_address(), why);
  drop(id);
}

void RendezvousServer::drop(LinkId id) {
  links_.erase(id);
  step(coordinator::Closed{id});
}

void RendezvousServer::step(coordinator::Event event) {
  if (!registry_) {
    if (when_done_) std::exchange(when_done_, nullptr)();
    return;
  }
  const auto carry_out = Overloaded{
      [&](coordinator::Send& send) {
        const std::string bytes = protocol::encode(
            protocol::Envelope{send.job_id, send.attempt, std::move(send.message)});
        for (const LinkId id : send.links) {
          if (const auto link = links_.find(id); link != links_.end())
            link->second.stream->write(bytes);
        }
      },
      [&](coordinator::Close close) { links_.erase(close.link); },
      [&](const coordinator::Log& line) { handlers_.log(line.text); },
  };
  for (coordinator::Action& action : registry_->step(std::move(event), Clock::now())) {
    std::visit(carry_out, action);
  }
  if (const TimePoint wake = registry_->next_wake(); wake != wake_.deadline()) {
    wake_.at(wake, [this] { step(coordinator::Tick{}); });
  }
  if (when_done_ && registry_->may_leave()) std::exchange(when_done_, nullptr)();
}

}  // namespace ddprun
