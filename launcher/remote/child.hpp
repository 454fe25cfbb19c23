#pragma once

#include <array>
#include <functional>
#include <optional>

#include "agent/process/process_handle.hpp"
#include "agent/process/spawn.hpp"
#include "rendezvous/base/unique_fd.hpp"
#include "rendezvous/net/event_loop.hpp"

namespace ddprun {

// A program that the launcher runs, out of reach of the terminal's signals.
class Child {
 public:
  // `on_exit` gets the exit code as a shell would show it, and may destroy the child. Throws
  // std::system_error.
  Child(net::EventLoop& loop, const Command& command, const std::array<int, 3>& standard_streams,
        int parent_death_signal, std::function<void(int code)> on_exit);

  int pid() const { return process_.pid(); }
  void send(int signal) const;

 private:
  void check();

  ProcessHandle process_;
  std::array<UniqueFd, 2> lifeline_;
  bool has_exited_ = false;
  std::function<void(int)> on_exit_;
  std::optional<net::ReadWatch> watch_;
  net::Timer poll_;  // for kernels without pidfds
};

}  // namespace ddprun
