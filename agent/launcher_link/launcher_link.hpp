#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "agent/output/console.hpp"
#include "rendezvous/protocol/launcher_messages.hpp"

namespace ddprun {

struct LauncherLinkOptions {
  int from_launcher = -1;
  launcher_link::Reader unread;  // bytes already read past the launcher's Order

  // A job started by a daemon uses these instead of `from_launcher`, so it can outlive the daemon.
  std::string log_directory;
  int control_socket = -1;

  std::string reached_at;
  int to_workers_stdin = -1;
  Display display;
};

// An agent's end of the link to the launcher that started it. Messages go out through the Console,
// so they stay in order with the workers' output.
class LauncherLink {
 public:
  struct Handlers {
    std::function<void(int signal)> on_signal;
    std::function<void(launcher_link::Abort)> on_abort;
    std::function<void(const std::string& how)> on_broken;
    std::function<void(const launcher_link::Server&)> on_server_moved;
    std::function<void(launcher_link::Gone)> on_word;
  };

  LauncherLink(net::EventLoop& loop, Console& console, const LauncherLinkOptions& options,
               Duration timeout, Handlers handlers);

  void obey(launcher_link::Message& message);

  // Asks the launcher to forward its stdin to this agent.
  void ask_for_input() { console_.tell_launcher(launcher_link::WantsInput{}); }

 private:
  void read_some();
  void take_messages();
  void pass_on(const std::string& input);
  void beat();
  void break_off(const std::string& how);

  Console& console_;
  int from_launcher_;
  launcher_link::Reader reader_;
  Duration timeout_;
  Handlers handlers_;
  std::shared_ptr<Destination> stdin_;
  Writer stdin_writer_;
  // Silence is counted in heartbeats, so time spent suspended does not count against the launcher.
  int silent_beats_ = 0;
  net::Timer heartbeat_;
  std::optional<net::ReadWatch> watch_;
};

}  // namespace ddprun
