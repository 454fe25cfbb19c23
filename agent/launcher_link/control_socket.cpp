#include "agent/launcher_link/control_socket.hpp"

#include <utility>

#include <fmt/core.h>

#include "rendezvous/net/local_socket.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

std::string own_jobs_prefix() { return fmt::format("ddprun-job-{}-", geteuid()); }

ControlSocket::ControlSocket(net::EventLoop& loop, std::unique_ptr<net::Listener> listener,
                             Handlers handlers)
    : listener_(std::move(listener)), handlers_(std::move(handlers)), stacks_deadline_(loop) {
  listener_->accept([this](std::unique_ptr<net::Stream> stream) {
    if (!stream->peer_is_own_user()) return;
    const auto caller = callers_.insert(callers_.end(), {std::move(stream)});
    caller->stream->read(
        {.on_data = [this, caller](std::string_view bytes) { on_data(caller, bytes); },
         .on_closed = [this, caller](const std::string&) { hang_up(caller); }});
  });
}

void ControlSocket::on_data(std::list<Caller>::iterator caller, std::string_view bytes) {
  const auto answer = [&](launcher_link::Message message) {
    const auto* const query = std::get_if<launcher_link::Query>(&message);
    if (const auto* const relayed = std::get_if<launcher_link::Relayed>(&message)) {
      on_ask(*caller, relayed->open());
    } else if (query == nullptr) {
      handlers_.obey(message);
    } else if (!query->wants_picture) {
      caller->stream->write(launcher_link::encode(handlers_.describe()));
    } else {
      caller->awaits_stacks = true;
      stacks_deadline_.after(timing::picture, [this] {
        show({"there are no stacks: the rendezvous server did not collect them"});
      });
      handlers_.ask_for_stacks();
    }
  };
  if (caller->reader.take(bytes, answer)) hang_up(caller);
}

void ControlSocket::on_ask(Caller& caller, protocol::Message message) {
  auto* const ask = std::get_if<inspection::Ask>(&message);
  if (ask == nullptr) return;
  if (caller.viewer == 0) caller.viewer = ++viewers_;
  if (std::holds_alternative<inspection::Attach>(ask->request)) caller.debugged_rank = ask->rank;
  ask->viewer = {.caller = caller.viewer};
  handlers_.ask(std::move(*ask));
}

void ControlSocket::hang_up(std::list<Caller>::iterator caller) {
  const inspection::Ask leave{
      {.caller = caller->viewer}, caller->debugged_rank, inspection::Leave{}};
  callers_.erase(caller);
  if (leave.rank) handlers_.ask(leave);
}

void ControlSocket::tell(const inspection::Tell& tell) {
  for (const Caller& caller : callers_) {
    if (caller.viewer != 0 && caller.viewer == tell.viewer.caller)
      caller.stream->write(launcher_link::encode(launcher_link::Relayed::of(tell)));
  }
}

void ControlSocket::end_attempt() {
  for (const Caller& caller : callers_) tell({{.caller = caller.viewer}, inspection::Expect{}});
}

void ControlSocket::show(const std::vector<std::string>& picture) {
  stacks_deadline_.cancel();
  for (Caller& caller : callers_) {
    if (!std::exchange(caller.awaits_stacks, false)) continue;
    launcher_link::NodeStatus status = handlers_.describe();
    status.picture = picture;
    caller.stream->write(launcher_link::encode(status));
  }
}

std::unique_ptr<net::Stream> tell_agent(net::EventLoop& loop, const std::string& socket_name,
                                        const launcher_link::Message& message) {
  UniqueFd socket = net::connect_local(socket_name);
  if (!socket) return nullptr;
  std::unique_ptr<net::Stream> stream = net::Stream::adopt(loop, std::move(socket));
  stream->write(launcher_link::encode(message));
  return stream;
}

}  // namespace ddprun
