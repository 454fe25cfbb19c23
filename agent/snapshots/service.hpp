#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/snapshots/node_state.hpp"

namespace ddprun::snapshots {

class Session;

// Keeps a node's snapshots of training state through the job. Until a worker connects it is one
// listening socket, and in a job that can neither restart nor save, not even that.
class Service {
 public:
  Service(net::EventLoop& loop, const AgentConfig& config, const OwnCgroups& cgroups,
          const std::string& socket_name, Outlets outlets);
  ~Service();

  // For the workers' environment; empty if there is no socket.
  const std::string& address() const { return address_; }
  bool is_in_use() const { return session_ != nullptr; }

  // Call once the last attempt's processes are gone.
  void begin_attempt(const protocol::Assignment& assignment);
  void deliver(const protocol::Posting& posting);
  void note(const JobEvent& event);

  // Calls `signal_workers`: at once after a failure, and otherwise once they have saved.
  void end_attempt(const lifecycle::AskToEnd& request, net::Callback signal_workers);

  // Writes the newest snapshot to --checkpoint-dir, and calls back.
  void close(const Verdict& verdict, net::Callback done);
  // The user will not wait for that.
  void abandon();

 private:
  void accept();
  std::vector<std::vector<Piece>> last_snapshots() const;

  NodeState node_;
  std::string address_;
  UniqueFd listener_;
  std::optional<net::ReadWatch> watch_;
  std::optional<protocol::Assignment> assignment_;
  std::unique_ptr<Session> session_;
  bool was_used_ = false;
  net::Callback on_closed_;
  net::Timer slow_close_;
};

}  // namespace ddprun::snapshots
