#pragma once

#include <functional>
#include <list>
#include <optional>
#include <string>
#include <string_view>

#include "agent/config/agent_config.hpp"
#include "agent/core/agent.hpp"
#include "agent/core/service_manager.hpp"
#include "agent/lifecycle/events.hpp"
#include "agent/output/console.hpp"
#include "agent/viewer/debug_terminal.hpp"

namespace ddprun {

// Takes a job's events to the people and files that this node serves: its console, systemd, its
// launcher and the job's history.
class JobAnnouncer {
 public:
  // `locate` gives this node's Standing but for its console rank.
  JobAnnouncer(net::EventLoop& loop, Console& console, const AgentConfig& config,
               const Presenter& presenter, Recorder& recorder, std::function<Standing()> locate);

  void set_status(std::string_view status) { systemd_.set_status(status); }
  void say(const std::string& text, lifecycle::Say::Topic topic);
  void tell(const JobEvent& event);
  // Offers a terminal to a rank that has stopped in the debugger.
  void offer_terminal(const launcher_link::Paused& paused, bool is_here,
                      const std::string& control_socket);
  void take_terminal_back();
  void follow(protocol::ConsoleLead lead);
  void finish(const Verdict& verdict) { recorder_.finish(standing(), verdict); }

  int console_rank() const { return console_rank_; }

 private:
  Standing standing() const;

  net::EventLoop& loop_;
  Console& console_;
  const AgentConfig& config_;
  const Presenter& presenter_;
  Recorder& recorder_;
  std::function<Standing()> locate_;
  ServiceManager systemd_;
  int console_rank_;
  net::Timer save_;
  std::optional<DebugTerminal> terminal_;
  std::list<net::Timer> offers_;
};

}  // namespace ddprun
