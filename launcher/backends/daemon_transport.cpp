#include "launcher/backends/daemon_transport.hpp"

#include "launcher/daemon/job_follower.hpp"
#include "rendezvous/analysis/causes.hpp"

namespace ddprun {
namespace {

class DaemonTransport : public Transport {
 public:
  DaemonTransport(net::EventLoop& loop, Daemon daemon, service::Start start, Handlers handlers)
      : loop_(loop),
        daemon_(std::move(daemon)),
        start_(std::move(start)),
        handlers_(std::move(handlers)),
        ready_(loop) {
    ready_.after(0s, handlers_.on_ready);
  }

  void send(const launcher_link::Message& message) override {
    if (const auto* const order = std::get_if<launcher_link::Order>(&message)) {
      start_.order = *order;
      follower_.emplace(loop_, daemon_, start_.follow, start_,
                        JobFollower::Handlers{handlers_.on_message,
                                              [this](const service::Done& done) { on_end(done); }});
    } else if (const auto* const hold = std::get_if<launcher_link::Hold>(&message)) {
      if (follower_) follower_->hold(hold->is_held);
    } else if (follower_ && !std::holds_alternative<launcher_link::Heartbeat>(message)) {
      follower_->tell_agent(message);
    }
  }

 private:
  void on_end(const service::Done& done) {
    const Handlers handlers = handlers_;
    if (!done.refusal.empty()) {
      Cause cause = spawn_cause(exit_code::infrastructure, daemon_.name(), done.refusal,
                                done.is_busy ? "wait for that job, or ask for fewer GPUs" : "");
      cause.is_node_busy = done.is_busy;
      handlers.on_message(launcher_link::Ended{{.causes = {cause}}});
    } else {
      handlers.on_message(launcher_link::Gone{});
    }
    handlers.on_gone(
        {"its agent died", "look in the journal and in dmesg there for what killed it"});
  }

  net::EventLoop& loop_;
  Daemon daemon_;
  service::Start start_;
  Handlers handlers_;
  net::Timer ready_;
  std::optional<JobFollower> follower_;
};

}  // namespace

Transport::Factory daemon_transport(const Daemon& daemon, const service::Start& start) {
  return [daemon, start](net::EventLoop& loop, Transport::Handlers handlers) {
    return std::make_unique<DaemonTransport>(loop, daemon, start, std::move(handlers));
  };
}

}  // namespace ddprun
