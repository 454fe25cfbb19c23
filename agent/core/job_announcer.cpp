#include "agent/core/job_announcer.hpp"

#include <utility>

#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

JobAnnouncer::JobAnnouncer(net::EventLoop& loop, Console& console, const AgentConfig& config,
                           const Presenter& presenter, Recorder& recorder,
                           std::function<Standing()> locate)
    : loop_(loop),
      console_(console),
      config_(config),
      presenter_(presenter),
      recorder_(recorder),
      locate_(std::move(locate)),
      systemd_(loop),
      console_rank_(config.console_rank.value_or(0)),
      save_(loop) {}

void JobAnnouncer::follow(protocol::ConsoleLead lead) {
  constexpr int silent = 2;
  const int otherwise = config_.console_rank == 1 ? 1 : silent;
  if (config_.console_rank) console_rank_ = lead.is_yours ? 0 : otherwise;
}

// Console rank 0 usually hosts the server and so never loses contact with it. Rank 1 therefore
// also prints messages about the server.
void JobAnnouncer::say(const std::string& text, lifecycle::Say::Topic topic) {
  systemd_.set_status(text);
  const int last_speaker = topic == lifecycle::Say::Topic::server ? 1 : 0;
  if (topic == lifecycle::Say::Topic::node || console_rank_ <= last_speaker) console_.say(text);
}

void JobAnnouncer::tell(const JobEvent& event) {
  for (const Remark& remark : presenter_.describe(event)) {
    say(remark.text, lifecycle::Say::Topic::job);
    for (const std::string& line : remark.details) {
      if (console_rank_ == 0) console_.print("    " + printable(line, 2 * max_line_bytes) + "\n");
    }
  }
  if (console_rank_ == 0 && config_.launcher_link && config_.launcher_link->log_directory.empty())
    console_.tell_launcher(launcher_link::Relayed::of(protocol::Notice{event}));
  recorder_.note(event);
  // A job that is over at once writes its history only then.
  if (!save_.is_set()) save_.after(timing::quiet_wait, [this] { recorder_.save(standing()); });
}

// Where nodes have terminals of their own, the rank's own node comes first.
void JobAnnouncer::offer_terminal(const launcher_link::Paused& paused, bool is_here,
                                  const std::string& control_socket) {
  if (config_.launcher_link) {
    if (console_rank_ == 0) console_.tell_launcher(paused);
  } else if (owns_terminal() || (config_.console_rank == 0 && has_waiting_pipe())) {
    if (!terminal_) terminal_.emplace(loop_, console_, local_channel(control_socket));
    if (!owns_terminal()) terminal_->work_by_lines(config_.debug_wait);
    offers_.remove_if([](const net::Timer& offer) { return !offer.is_set(); });
    offers_.emplace_back(loop_).after(is_here ? 0s : 1s, [this, rank = paused.rank] {
      if (terminal_) terminal_->offer(rank);
    });
  }
}

void JobAnnouncer::take_terminal_back() {
  offers_.clear();
  terminal_.reset();
}

Standing JobAnnouncer::standing() const {
  Standing now = locate_();
  now.console_rank = console_rank_;
  return now;
}

}  // namespace ddprun
