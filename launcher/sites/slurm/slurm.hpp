#pragma once

// What Slurm's variables say, and what follows from them. Nothing here does I/O.

#include <optional>
#include <string>
#include <vector>

#include "launcher/options/command_line.hpp"
#include "rendezvous/base/time.hpp"

namespace ddprun {

// The job step, if ddprun is one of the tasks that an srun started.
struct SlurmStep {
  std::string id;
  std::vector<std::string> hosts;
  int node = 0;
  int local_task = 0;
  int tasks_here = 1;
  int gpus_here = 0;
  std::string srun_address;
};

// The Slurm allocation that ddprun runs in.
struct SlurmJob {
  std::string id;
  int nodes = 1;
  int restarts = 0;
  int parts = 1;            // of a heterogeneous job, only one of which the variables describe
  bool is_on_node = false;  // as a batch script is, and salloc's shell is not
  bool is_shell_in_step = false;  // srun --pty bash
  std::optional<SlurmStep> step;
};

// How this process was started. Needed because processes that are not tasks can inherit a step's
// variables.
struct Ancestry {
  bool in_batch_script = false;
  bool is_tasks_command = false;  // srun runs this process, itself or through `sh -c`
  bool has_terminal = false;
};

// Throws UsageError.
std::optional<SlurmJob> read_slurm_job(const ReadVariable& read_variable, const Ancestry& ancestry);

// Ports that every node of the step derives alike, below the kernel's usual ephemeral range.
std::vector<int> derive_ports(const SlurmJob& job, const SlurmStep& step);

// Joins the tasks' values of CUDA_VISIBLE_DEVICES, without repeats.
std::vector<std::string> pool_gpus(const std::vector<std::string>& lists);

// Why Slurm is ending the job, from the fields of `scontrol show job`; empty if it is not.
std::string why_slurm_ends(const SlurmJob& job, std::string_view description);

// From the same fields, with times in seconds since 1970.
Duration grace_left(std::string_view description, std::int64_t now);

// From what `uname -n` and `scontrol listpids` printed in another step of the job: whether that was
// on the host, and this step's first task there is gone.
bool shows_task_ended(std::string_view listing, const SlurmJob& job, const std::string& host);

// From the text of slurm.conf; empty if it names none.
std::string munge_socket_in(std::string_view configuration);

// The value of NAME in scontrol's "NAME=value NAME=value".
std::string scontrol_field(std::string_view description, std::string_view name);

}  // namespace ddprun
