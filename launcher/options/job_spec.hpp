#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/options/choices.hpp"
#include "launcher/options/option.hpp"
#include "launcher/options/values.hpp"

namespace ddprun {

struct WorkerCount {
  enum class Kind { number, per_gpu, per_cpu, automatic } kind = Kind::number;
  int number = 0;
};

// torchrun's --rdzv-conf.
struct RendezvousConf {
  std::optional<Setting> static_timeout;  // `join_timeout` to the static back end; c10d ignores it
  std::optional<Duration> join_timeout;
  std::optional<Duration> last_call;
  Duration keep_alive{};  // the silence that its keep-alive settings allow
  std::optional<bool> is_host;
  std::vector<std::string> unknown;  // the sources of keys that mean nothing
};

inline constexpr int no_port = -1;

// These read one option each, and throw UsageError.
WorkerCount read_worker_count(const Setting& setting);
RendezvousConf read_rendezvous_conf(const Setting& setting);
RendezvousBackend read_backend(const Setting& setting);
net::Endpoint read_rendezvous_endpoint(const Setting& setting);  // whose port may be `no_port`
std::string read_job_id(const Setting& setting);
std::string read_role(const Setting& setting);
std::optional<int> read_stdin_rank(const Setting& setting);
std::string read_logs_specs(const Setting& setting);
std::string read_event_log_handler(const Setting& setting);

using TextOption = Option<read_text>;

// Where the cluster's nodes and key are. Commands that start no job take these too.
struct ClusterOptions {
  TextOption hosts;  // ssh and daemons read it differently
  TextOption hostfile;
  TextOption key_file;
  TextOption config;

  bool names_hosts() const { return hosts || hostfile; }
};

// A file whose text a site shows as the job's outcome.
struct StatusFile {
  std::string path;
  std::size_t most_bytes = 0;
  bool is_failure_file = false;  // it is made only for a failure; any other is there already
};

// A job as the user asked for it. Its options check their own values, and launcher/plan checks how
// they go together. The site, the config and a launcher of other nodes fill in what is left open.
struct JobSpec : ClusterOptions {
  Option<read_node_range> nodes;
  Option<read_worker_count> workers;
  LazyOption<read_number<protocol::max_nodes>> node_rank;
  LazyOption<read_rendezvous_endpoint> endpoint;
  LazyOption<read_host> master_address;
  LazyOption<read_number<highest_port>> master_port;
  LazyOption<read_backend> backend;
  LazyOption<read_job_id> job_id;
  LazyOption<read_rendezvous_conf> rendezvous_conf;
  LazyOption<read_host> local_address;
  Option<read_timeout> join_timeout;
  Option<read_choice<store_hosts>> store;
  Switch standalone;
  Switch no_network_check;
  Switch no_mpi;
  Switch sync;
  Switch detach;

  std::vector<std::string> program;    // PROGRAM and its arguments
  std::vector<std::string> variables;  // every --env
  Switch module;
  Switch no_python;
  Switch run_path;
  Switch no_python_hook;
  Option<read_role> role;
  Option<read_choice<local_rank_flags>> local_rank_flag;

  Option<read_choice<devices>> device;
  Option<read_choice<gpu_visibilities>> gpu_visibility;
  Option<read_choice<numa_bindings>> numa_binding;
  Switch virtual_local_rank;

  Option<read_number<>> max_restarts;
  LazyOption<read_exit_codes> fatal_codes;
  LazyOption<read_modules> preload;
  TextOption checkpoint_dir;
  TextOption health_command;
  Switch requeue;
  Option<read_timeout> node_timeout;
  Option<read_grace> shutdown_timeout;
  Option<read_grace> teardown_timeout;
  Option<read_limit> stall_warn;
  Option<read_limit> stall_timeout;
  Option<read_signals> stop_signals;
  Switch post_mortem;
  Option<read_timeout> debug_wait;

  TextOption report;
  TextOption log_dir;
  TextOption tee_label;
  Option<read_choice<label_modes>> label;
  Option<read_streams> redirects;
  Option<read_streams> tee;
  Option<read_local_ranks> shown_local_ranks;
  Option<read_texts> stdout_filters;
  Option<read_texts> stderr_filters;
  Option<read_stdin_rank> stdin_rank;

  Switch dry_run;
  Switch is_check;  // no flag sets it
  Switch json;

  // Only a site sets these.
  TextOption site;
  LazyOption<read_number<protocol::max_nodes>> wished_rank;  // granted unless another node has it
  bool is_key_private = false;                               // even if its mode lets everyone read
  bool is_replaced = false;                                  // these two are as in AgentConfig
  bool shares_threads = false;
  bool is_id_from_command = false;
  int last_signal = 0;  // its way to say SIGTERM
  std::optional<StatusFile> status_file;
  std::string meeting_advice;
  std::vector<std::string> notes;  // printed at start-up

  // These change nothing, but a wrong value or a plug-in should not pass in silence.
  Option<read_grace> monitor_interval;
  Option<read_grace> exit_barrier_timeout;
  Option<read_choice<start_methods>> start_method;
  Option<read_logs_specs> logs_specs;
  Option<read_event_log_handler> event_log_handler;

  bool names_endpoint() const { return master_address || endpoint; }
  protocol::RestartPolicy restart_policy() const { return {*max_restarts, *fatal_codes}; }

  // Whether the job has several nodes, and can go on when one is lost.
  bool survives_losses() const;

  // To the nodes that there are. The source stays.
  void narrow_nodes(protocol::NodeRange range);
};

}  // namespace ddprun
