#pragma once

#include <algorithm>
#include <csignal>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/accelerators/cpu_binding.hpp"
#include "agent/accelerators/pinning.hpp"
#include "agent/launcher_link/launcher_link.hpp"
#include "agent/output/output_options.hpp"
#include "rendezvous/client/rendezvous_config.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace ddprun {

// The program that each worker runs.
struct Program {
  std::string path;                     // what is executed
  std::vector<std::string> invocation;  // argv[0], and an interpreter's arguments up to the script
  std::string local_rank_flag;          // as torch.distributed.launch passes it, if asked for
  std::vector<std::string> arguments;   // the user's, with their placeholders
};

enum class StoreHost { agent, worker, open };  // open: the agent, for any client

// How the agent's behaviour changes under Slurm.
struct SlurmRole {
  bool signals_everyone = false;   // a signal to ddprun may have gone to the workers too
  bool describes_workers = false;  // SLURM_PROCID and its like are to be each worker's own
  // Set if no environment variable mentions a GPU. Asks Slurm whether the job was allocated none,
  // as opposed to running on a cluster that does not schedule GPUs.
  std::function<bool()> withholds_gpus;
  // Asks how long Slurm lets a job that it has preempted run on. Unset with --shutdown-timeout.
  std::function<Duration()> grace_left;
  // Asks how long the job has until its time limit; nothing if it has none.
  std::function<std::optional<Duration>()> time_left;
  bool requeues = false;  // the launcher has Slurm run the job again after that limit
};

// Everything that one node's agent is told. The launcher has resolved and checked it all.
struct AgentConfig {
  std::string host;
  RendezvousConfig rendezvous;
  protocol::NodeRange nodes;
  std::optional<int> node_rank;
  bool node_rank_is_hint = false;
  std::string advertised_address;
  protocol::Timeouts timeouts;
  StoreHost store = StoreHost::agent;
  bool checks_network = true;
  bool serves_mpi = true;
  std::optional<std::string> foreign_pmi;  // a library that would keep the program from our MPI

  std::optional<int> workers;  // absent: one for each GPU
  int workers_without_gpus = 1;
  DeviceChoice device = DeviceChoice::automatic;
  GpuVisibility gpu_visibility = GpuVisibility::all;
  bool virtual_local_rank = false;
  std::optional<NumaBinding> numa_binding;
  bool refuses_faulty_gpus = true;  // `ddprun check` reports on them instead

  Program program;
  std::set<std::string> named_variables;  // by --env
  std::string command_text;               // as it is shown
  std::string role = "default";
  protocol::RestartPolicy policy;
  std::string preload;         // Python modules between commas
  bool chose_preload = false;  // ddprun did, so it says nothing when workers start cold
  std::string checkpoint_dir;
  std::string health_command;
  bool post_mortem = false;
  Duration debug_wait = 10min;
  std::string python_hook_directory;  // empty: no hook
  std::vector<int> stop_signals{SIGTERM, SIGINT, SIGHUP, SIGQUIT};
  std::string stop_signal_names = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
  OutputOptions output;
  // This node's index among the nodes whose output is merged. Only console rank 0 prints job-wide
  // messages, so that they appear once.
  std::optional<int> console_rank;
  std::optional<LauncherLinkOptions> launcher_link;
  SlurmRole slurm;
  bool is_replaced = false;     // the site starts another node in place of one that it ends
  bool shares_threads = false;  // OMP_NUM_THREADS is the site's figure for the whole node

  std::vector<std::string> notes;  // printed at start-up
  std::optional<Cause> fault;      // why this node cannot run; sent to the other nodes

  bool may_restart() const { return protocol::may_restart(nodes, policy); }

  // A driver that wakes many GPUs can take half a minute.
  Duration driver_patience() const { return std::clamp<Duration>(timeouts.join, 10s, 60s); }
};

}  // namespace ddprun
