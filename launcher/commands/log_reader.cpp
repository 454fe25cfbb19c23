#include "launcher/commands/log_reader.hpp"

#include <cerrno>
#include <list>

#include "agent/output/console.hpp"
#include "agent/viewer/debug_terminal.hpp"
#include "launcher/commands/printing.hpp"
#include "launcher/daemon/daemon_channel.hpp"
#include "launcher/daemon/job_follower.hpp"

namespace ddprun {
namespace {

class LogReader {
 public:
  LogReader(const std::vector<Daemon>& daemons, const service::Follow& follow,
            std::optional<int> rank, bool lends_terminal)
      : daemons_(daemons),
        job_id_(follow.job_id),
        lends_terminal_(lends_terminal),
        rank_(rank),
        open_(daemons.size()) {
    for (const Daemon& daemon : daemons) {
      followers_.emplace_back(
          loop_, daemon, follow, std::nullopt,
          JobFollower::Handlers{[this](const launcher_link::Message& message) { show(message); },
                                [this](const service::Done& done) { on_end(done.refusal); }});
    }
    console_.on_room([this] { hold(false); });
    console_.on_failed_write([this](int error) {
      // A reader such as `head` has had enough.
      is_whole_ = is_whole_ && error == EPIPE;
      if (error != EPIPE) remark("cannot write the log: " + error_text(error));
      loop_.stop();
    });
  }

  bool run() {
    loop_.run();
    return is_whole_;
  }

 private:
  void show(const launcher_link::Message& message) {
    if (const auto* const paused = std::get_if<launcher_link::Paused>(&message);
        paused != nullptr && lends_terminal_ && owns_terminal()) {
      if (!terminal_)
        terminal_.emplace(loop_, console_, daemon_channel(daemons_, job_id_, paused->run));
      terminal_->offer(paused->rank);
    }
    const auto* const output = std::get_if<launcher_link::Output>(&message);
    if (output == nullptr || (rank_ && output->source >= 0 && output->source != rank_)) return;
    console_.show(output->stream, output->source, output->label, output->text);
    if (console_.is_full(output->stream)) hold(true);
  }

  void hold(bool is_held) {
    for (JobFollower& follower : followers_) follower.hold(is_held);
  }

  void on_end(const std::string& problem) {
    is_whole_ = is_whole_ && problem.empty();
    if (!problem.empty()) console_.say(problem);
    if (--open_ > 0) return;
    terminal_.reset();
    console_.flush(true, [this] { loop_.stop(); });
  }

  net::EventLoop loop_;
  Console console_{loop_};
  const std::vector<Daemon>& daemons_;
  std::string job_id_;
  bool lends_terminal_;
  std::optional<DebugTerminal> terminal_;
  std::optional<int> rank_;
  std::list<JobFollower> followers_;
  std::size_t open_;
  bool is_whole_ = true;
};

}  // namespace

bool print_logs(const std::vector<Daemon>& daemons, const service::Follow& follow,
                std::optional<int> rank, bool lends_terminal) {
  return LogReader(daemons, follow, rank, lends_terminal).run();
}

}  // namespace ddprun
