#pragma once

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "agent/process/cgroups.hpp"
#include "agent/process/keeper_channel.hpp"
#include "agent/process/process_handle.hpp"
#include "rendezvous/net/event_loop.hpp"

namespace ddprun {

// The agent's handle on the keeper, the process that spawns and reaps the workers. If either the
// agent or the keeper is killed, the other ends the workers.
class Keeper {
 public:
  struct Handlers {
    std::function<void(int worker, ProcessHandle)> on_spawned;
    std::function<void(int worker, int error)> on_not_spawned;
    std::function<void(int worker, int wait_status, TimePoint at)> on_exited;
    std::function<void(int signal)> on_signalled;
    std::function<void(int worker, const std::string& last_words)> on_standby_lost;
    std::function<void(int worker, const std::string& why)> on_standby_unfit;
    std::function<void(std::vector<std::string> survivors)> on_swept;
    std::function<void()> on_lost;
  };

  // Forks, so it must come before any thread or signal handler. The keeper removes the scratch
  // directory when it ends. Throws std::system_error.
  Keeper(const CgroupPath& cgroup, std::string scratch_directory);
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper();

  // Begins an attempt. Late packets about earlier attempts do not reach the new handlers.
  void attach(net::EventLoop& loop, Handlers handlers);

  void spawn(int worker, Command command, std::array<UniqueFd, 3> standard_streams);

  // Starts a --preload standby, which the worker's next `spawn` uses if it is ready by then.
  void stand_by(int worker, const Command& command);
  void dismiss_standbys();

  // For a file that the workers may leave. The sweep removes it, also if the agent is killed.
  void remove_in_sweep(const std::string& path);

  // Ends everything that the workers started. The last sweep ends the keeper too.
  void sweep(Duration linger, bool is_last);

  // Delivers the packets that have arrived, without waiting for the loop.
  void read_now();

  int pid() const { return pid_; }
  bool is_gone() const { return is_gone_; }

 private:
  struct Order {
    int worker = 0;
    Command command;
    std::array<UniqueFd, 3> standard_streams;
  };

  bool send(KeeperPacket packet, const std::vector<int>& fds = {}) const;
  void send_orders();
  void handle(ReceivedPacket& received);
  void sweep_in_its_place();

  std::string scratch_directory_;
  std::vector<int> inherited_children_;
  UniqueFd channel_;
  int pid_ = 0;
  net::EventLoop* loop_ = nullptr;
  Handlers handlers_;
  std::optional<net::ReadWatch> watch_;
  std::deque<Order> orders_;
  int attempt_ = 0;
  int unanswered_orders_ = 0;
  bool sweep_requested_ = false;
  int swept_attempt_ = 0;
  bool is_last_sweep_ = false;
  bool is_gone_ = false;
  std::vector<std::string> survivors_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
