#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/accelerators/gpu_history.hpp"
#include "agent/process/process_handle.hpp"
#include "rendezvous/net/sockets.hpp"

namespace ddprun {

// Reads the health of a node's assigned GPUs and its RDMA ports, through a child process. It lasts
// from one attempt to the next, so that a restart does not wait for the driver to start again.
class HealthMonitor {
 public:
  struct Finding {
    std::optional<std::size_t> local_rank;  // absent if it concerns every rank of the node
    GpuFault fault;
  };
  using Pids = std::vector<std::vector<int>>;  // the processes with memory on each GPU

  // Called for each event, and in each round for each condition that holds.
  using Listener = std::function<void(const Finding&)>;

  explicit HealthMonitor(net::EventLoop& loop) : loop_(loop), rest_(loop) {}
  HealthMonitor(const HealthMonitor&) = delete;
  HealthMonitor& operator=(const HealthMonitor&) = delete;
  ~HealthMonitor() { close(); }

  // Chooses what to read. A GPU that the driver has not named for certain is left out.
  void follow(const std::vector<GpuPin>& pins, bool with_ports);
  bool has_gpus() const;
  bool has_ports() const { return with_ports_; }
  bool is_idle() const { return !has_gpus() && !with_ports_; }

  // Releases the GPUs unless `follow` is called soon, because an open GPU cannot be reset.
  void rest();

  void listen(Listener listener) { listener_ = std::move(listener); }

  // Calls back after a fresh round of readings. Never calls back if the driver hangs.
  void look(net::Callback done);

  // Whether the round that is under way waits for the GPU driver, and not for a network adapter.
  bool awaits_driver() const { return is_looking() && has_gpus() && !is_at_ports_; }

  // As of the last round, or else of the GPUs' listing.
  std::vector<Finding> conditions() const;
  bool is_joining_fabric() const;
  const Pids& pids() const { return pids_; }
  GpuReading reading_of(std::size_t local_rank) const {
    const auto found = readings_.find(local_rank);
    return found == readings_.end() ? GpuReading() : found->second;
  }

 private:
  bool is_looking() const { return !waiters_.empty(); }
  void open();
  void close();
  void ask();
  void on_data(std::string_view bytes);
  void on_line(const std::string& line);
  void on_closed();
  void end_round();

  net::EventLoop& loop_;
  Listener listener_;
  std::vector<std::string> names_;  // by local rank, as the child takes them
  bool with_ports_ = false;
  std::map<std::string, GpuHistory> histories_;  // by name
  std::vector<GpuFault> node_faults_;
  Pids pids_;
  std::map<std::size_t, GpuReading> readings_;  // by local rank

  ProcessHandle reporter_;
  std::unique_ptr<net::Stream> stream_;
  std::string unread_;
  int deaths_ = 0;  // reporter exits since the last complete round

  std::vector<net::Callback> waiters_;       // for the round that is under way
  std::vector<net::Callback> next_waiters_;  // for the next round
  std::vector<GpuFault> new_node_faults_;
  Pids new_pids_;
  bool is_at_ports_ = false;
  net::Timer rest_;
};

}  // namespace ddprun
