#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/config/agent_config.hpp"
#include "agent/core/node_workspace.hpp"
#include "agent/core/time_limit.hpp"
#include "agent/inspect/node_inspector.hpp"
#include "agent/observe/failure_inspector.hpp"
#include "agent/observe/gpu_watch.hpp"
#include "agent/observe/mpi_watch.hpp"
#include "agent/observe/progress_watcher.hpp"
#include "agent/observe/worker_socket.hpp"
#include "agent/output/log_files.hpp"
#include "agent/process/keeper.hpp"
#include "agent/process/scratch_directory.hpp"
#include "agent/snapshots/service.hpp"
#include "agent/workers/broadcast_watch.hpp"
#include "agent/workers/graceful_stop.hpp"
#include "agent/workers/preloader.hpp"
#include "agent/workers/worker_command.hpp"

namespace ddprun {

// How this node's workers are to start, beyond what the configuration says.
struct NodePlan {
  protocol::Assignment assignment;
  std::vector<GpuPin> pins;            // one for each worker, or none
  std::vector<std::vector<int>> cpus;  // likewise
  Environment environment;
};

// This node's workers in one attempt. It carries out the lifecycle's actions on them and reports
// back in events.
class WorkerGroup {
 public:
  WorkerGroup(net::EventLoop& loop, Console& console, const AgentConfig& config,
              NodeWorkspace& workspace, HealthMonitor& health, snapshots::Service& snapshots,
              EmitEvent emit, std::function<void(int rank)> on_pause);

  // Creates the Worker records before `start`, so that this node can already report on them if
  // another node fails.
  void plan(NodePlan node_plan);
  const NodePlan& plan() const { return plan_; }
  const std::deque<Worker>& workers() const { return workers_; }
  void set_variables(const Environment& variables);
  void start();
  // On a spare: starts standbys for the workers that it would have by that plan.
  void warm_up(const NodePlan& guess);

  void deliver(const protocol::Posting& posting) {
    socket_.deliver(posting);
    snapshots_.deliver(posting);
    if (mpi_) mpi_->service().deliver(posting);
  }
  void examine(bool settle);
  void survey(protocol::Survey request, std::vector<StoreWait> store_waits);
  void answer(const inspection::Ask& ask);
  void note(const job_event::Debugging& event);
  bool has_rank(int rank) const;
  void forward(int signal);
  // Calls back unless the signal's sender, such as Slurm, also sent it to the workers.
  void unless_broadcast(int signal, net::Callback callback);
  void follow_window_size();
  void ask_to_end(lifecycle::AskToEnd request);
  void sweep(Duration linger, bool is_last);

  // Relays the workers' remaining output, and closes their log files.
  void finish_output();

 private:
  void on_logs_opened(LogFiles logs);
  void spawn_all();
  void serve_mpi();
  void catch_up();
  void report_when_logged(const lifecycle::WorkerFinished& finished, TimePoint deadline);
  Command command_for(Worker& worker);
  Command command_at(const NodePlan& plan, WorkerPlace place) const;
  bool wants_standbys() const;
  void begin_watching();
  void on_examined(std::vector<WorkerReport> reports);
  void on_gpus_refreshed();
  void on_not_spawned(int local_rank, int error);
  void on_exited(int local_rank, int wait_status, TimePoint at);
  void on_standby_lost(int local_rank, const std::string& last_words);
  void on_standby_unfit(int local_rank, const std::string& why);
  void on_exit_for_resize(const Worker& worker, int code);
  void on_keeper_lost();
  void wait_for_all_descendants();
  void stop_politely(int signal, bool after_failure);
  void fault(CauseKind kind, int code, const std::string& problem, std::string advice);

  net::EventLoop& loop_;
  Console& console_;
  const AgentConfig& config_;
  EmitEvent emit_;
  NodeWorkspace& workspace_;
  HealthMonitor& health_;
  snapshots::Service& snapshots_;
  Keeper& keeper_;
  NodePlan plan_;
  std::string scratch_prefix_;
  LogFiles logs_;
  std::list<net::Timer> logging_waits_;
  std::deque<Worker> workers_;
  Breakpoints breakpoints_;
  WorkerSocket socket_;
  std::optional<MpiWatch> mpi_;
  FailureInspector inspector_;
  std::optional<ProgressWatcher> watcher_;
  std::optional<GpuWatch> gpu_watch_;
  std::optional<NodeInspector> viewers_;
  // After a failure the workers and the GPUs are examined at once, and reported on together.
  enum class GpuLook { not_yet, under_way, done } gpu_look_ = GpuLook::not_yet;
  std::optional<std::vector<WorkerReport>> held_reports_;
  TimePoint held_since_;
  std::optional<Preloader> preloader_;
  std::optional<TimeLimit> time_limit_;
  std::optional<GracefulStop> graceful_stop_;
  int stop_signal_ = 0;
  std::set<int> killed_;  // ranks that were still there at the sweep
  BroadcastWatch broadcasts_;
  net::Timer descendants_poll_{loop_};
  bool has_said_cold_ = false;
  bool is_ending_ = false;
  bool is_resizing_ = false;
  bool is_sweeping_ = false;
  bool keeper_is_lost_ = false;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
