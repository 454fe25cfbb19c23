#include "launcher/daemon/job_follower.hpp"

#include <utility>

#include <fmt/core.h>

#include "rendezvous/net/delivery.hpp"

namespace ddprun {

JobFollower::JobFollower(net::EventLoop& loop, Daemon daemon, service::Follow follow,
                         const std::optional<service::Start>& start, Handlers handlers)
    : loop_(loop),
      daemon_(std::move(daemon)),
      follow_(std::move(follow)),
      handlers_(std::move(handlers)),
      retry_(loop) {
  connect(start ? service::Message(*start) : follow_);
}

void JobFollower::connect(const service::Message& request) {
  link_.emplace(loop_, daemon_, request,
                DaemonLink::Handlers{[this](service::Message answer) { on_answer(answer); },
                                     [this](const std::string& reason) { on_broken(reason); }});
  if (is_held_) link_->send(launcher_link::Hold{true});
}

void JobFollower::tell_agent(const launcher_link::Message& message) {
  service::Forward forward{{launcher_link::encode(message)}};
  if (link_ && !is_away_) {
    link_->send(forward);
  } else {
    untold_.push_back(std::move(forward));
  }
}

void JobFollower::hold(bool is_held) {
  if (std::exchange(is_held_, is_held) != is_held && link_)
    link_->send(launcher_link::Hold{is_held});
}

void JobFollower::on_answer(service::Message& answer) {
  has_answered_ = true;
  if (link_ && std::exchange(is_away_, false)) {
    for (const service::Forward& forward : std::exchange(untold_, {})) link_->send(forward);
    say(fmt::format("{} is back", daemon_.title()));
  }
  if (const auto* const log = std::get_if<service::Log>(&answer)) {
    on_log(*log);
  } else if (const auto* const note = std::get_if<service::Note>(&answer)) {
    say(fmt::format("on {}, {}", daemon_.name(), note->text));
    if (note->is_gap)
      handlers_.on_message(MissingOutput{daemon_.name(), "the job's log", note->text});
  } else if (const auto* const done = std::get_if<service::Done>(&answer)) {
    end({done->refusal.empty() ? "" : daemon_.name() + " " + done->refusal, done->is_busy});
  } else {
    handlers_.on_message(launcher_link::Heartbeat{});
  }
}

void JobFollower::on_log(const service::Log& log) {
  follow_.position = log.position;
  protocol::FrameReader frames(launcher_link::max_frame_bytes);
  frames.feed(log.frames);
  net::deliver_messages(frames, lifetime_, launcher_link::decode, handlers_.on_message,
                        [this](const protocol::ProtocolError& error) {
                          say(fmt::format("a part of the log on {} cannot be read: {}",
                                          daemon_.name(), error.what()));
                        });
}

void JobFollower::on_broken(const std::string& reason) {
  if (!has_answered_ || !follow_.to_the_end) {
    end({fmt::format("cannot reach {}: {}", daemon_.title(), reason)});
    return;
  }
  if (!std::exchange(is_away_, true)) {
    say(fmt::format("lost {} ({}); the job goes on, and its output there will follow",
                    daemon_.title(), reason));
  }
  link_.reset();
  retry_.after(daemon_.login ? 2s : 200ms, [this] { connect(follow_); });
}

void JobFollower::say(const std::string& text) const {
  handlers_.on_message(launcher_link::Output{StandardStream::err, -1, "",
                                             fmt::format("ddprun: {}\n", printable(text))});
}

void JobFollower::end(const service::Done& done) {
  link_.reset();
  const auto on_end = handlers_.on_end;
  on_end(done);
}

}  // namespace ddprun
