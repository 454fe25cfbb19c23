#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "agent/observe/worker_socket.hpp"
#include "agent/process/process_handle.hpp"
#include "rendezvous/net/event_loop.hpp"
#include "rendezvous/net/sockets.hpp"
#include "rendezvous/protocol/inspection.hpp"
#include "rendezvous/protocol/worker_messages.hpp"

namespace ddprun {

// A process that has stopped in Python's debugger. It gets a pseudo-terminal, whose bytes go to and
// from whichever viewer is attached. Destroying this lets the process go on.
class PausedRank {
 public:
  // `on_over` is called when the process has gone on, and may destroy this.
  PausedRank(net::EventLoop& loop, std::unique_ptr<net::Stream> stream,
             protocol::Breakpoint breakpoint, EmitEvent emit, net::Callback on_over);

  const protocol::Breakpoint& breakpoint() const { return breakpoint_; }
  bool is_viewed_by(const inspection::Viewer& viewer) const { return viewer_ == viewer; }
  bool has_viewer() const { return viewer_.has_value(); }

  // Returns the reason for a failure, or nothing.
  std::string attach(const inspection::Viewer& viewer, inspection::Attach size,
                     const std::string& host);
  void type(std::string_view keys);
  void detach();
  // Has the debugger continue the program, which calls `on_over`.
  void give_up();

  // A post-mortem is not shown until the verdict names its rank.
  bool is_announced = false;
  bool has_given_up = false;
  TimePoint unattended_since = Clock::now();

 private:
  bool open_terminal();
  bool relay();
  void tell(inspection::Answer answer) const;

  net::EventLoop& loop_;
  std::unique_ptr<net::Stream> stream_;
  protocol::Breakpoint breakpoint_;
  ProcessHandle process_;
  EmitEvent emit_;
  net::Callback on_over_;
  std::optional<inspection::Viewer> viewer_;
  UniqueFd terminal_;
  UniqueFd processes_end_;  // held open, so that the terminal never reads as closed
  std::string screen_;      // its last bytes, for a viewer that attaches later
  std::optional<net::ReadWatch> watch_;
};

}  // namespace ddprun
