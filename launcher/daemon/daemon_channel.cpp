#include "launcher/daemon/daemon_channel.hpp"

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <variant>

#include <fmt/core.h>

#include "launcher/system/account.hpp"
#include "rendezvous/net/delivery.hpp"

namespace ddprun {
namespace {

class DaemonChannel : public JobChannel {
 public:
  DaemonChannel(net::EventLoop& loop, std::vector<Daemon> daemons, service::Watch watch,
                Handlers handlers)
      : loop_(loop),
        daemons_(std::move(daemons)),
        watch_(std::move(watch)),
        handlers_(std::move(handlers)),
        timer_(loop) {
    timer_.after(0s, [this] { try_next(""); });
  }

  void ask(std::optional<int> rank, inspection::Request request) override {
    const service::Forward forward{{encode_ask(rank, std::move(request))}};
    if (!has_answered_) unanswered_.push_back(forward);
    if (link_) link_->send(forward);
  }

 private:
  void try_next(const std::string& problem) {
    if (problem_.empty()) problem_ = problem;
    if (has_answered_ || next_ == daemons_.size()) {
      const auto on_closed = handlers_.on_closed;
      on_closed(has_answered_ ? problem : std::string(problem_));
      return;
    }
    const Daemon& daemon = daemons_[next_++];
    link_.emplace(
        loop_, daemon, watch_,
        DaemonLink::Handlers{
            [this, &daemon](const service::Message& answer) { on_answer(daemon, answer); },
            [this, &daemon](const std::string& reason) {
              try_next(fmt::format("cannot reach {}: {}", daemon.title(), reason));
            }});
    for (const service::Forward& forward : unanswered_) link_->send(forward);
  }

  void on_answer(const Daemon& daemon, const service::Message& answer) {
    if (const auto* const done = std::get_if<service::Done>(&answer)) {
      try_next(done->refusal.empty() ? "" : daemon.name() + " " + done->refusal);
    } else if (const auto* const log = std::get_if<service::Log>(&answer)) {
      has_answered_ = true;
      frames_.feed(log->frames);
      net::deliver_messages(
          frames_, lifetime_, decode_answer, handlers_.on_answer,
          [this](const protocol::ProtocolError& error) { try_next(error.what()); });
    }
  }

  net::EventLoop& loop_;
  std::vector<Daemon> daemons_;
  service::Watch watch_;
  Handlers handlers_;
  std::size_t next_ = 0;
  std::string problem_;
  std::optional<DaemonLink> link_;
  std::vector<service::Forward> unanswered_;
  bool has_answered_ = false;
  protocol::FrameReader frames_{launcher_link::max_frame_bytes};
  net::Timer timer_;
  net::Lifetime lifetime_;
};

}  // namespace

JobChannel::Factory daemon_channel(const std::vector<Daemon>& daemons, const std::string& job_id,
                                   const std::string& run) {
  return [=](net::EventLoop& loop, JobChannel::Handlers handlers) {
    return std::make_unique<DaemonChannel>(
        loop, daemons, service::Watch{job_id, run, own_user_name()}, std::move(handlers));
  };
}

}  // namespace ddprun
