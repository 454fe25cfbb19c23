#pragma once

// Asking the machine and Slurm's tools. Each call may block for a few seconds, and copes without
// the tools, which containers lack.

#include <unistd.h>

#include <optional>

#include "launcher/sites/slurm/slurm.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

// The Slurm job that this process is in, if any. Throws UsageError.
std::optional<SlurmJob> find_slurm_job();

// The task or batch script that the process is or descends from; 0 if that cannot be seen.
int find_slurm_task(int pid = getpid());

// The path of this cluster's MUNGE socket; empty for the default.
std::string find_munge_socket();

// What is left of the GraceTime of a job that is being preempted; zero for any other.
// A day if Slurm hides the job's end, which leaves that deadline to Slurm.
Duration slurm_grace_left(const SlurmJob& job);

// How long the job has until its time limit; nothing if it has none.
std::optional<Duration> slurm_time_left(const SlurmJob& job);

// Has Slurm run the job again, if ddprun stopped it ahead of its time limit. Says so in the
// verdict.
Verdict requeued_if_out_of_time(Verdict verdict, const SlurmJob& job);

// Whether Slurm hands out this node's GPUs, so that a job has only those that it was given.
bool slurm_manages_gpus(const std::string& node);

// Whether Slurm shows that this step's task on the host has ended, and with it the agent with that
// id. A node that does not answer shows nothing.
bool has_slurm_task_ended(const SlurmJob& job, const std::string& host, const std::string& id);

// Rewords a stop that was Slurm's doing.
Verdict with_slurms_reason(Verdict verdict, const SlurmJob& job);

// Has Slurm send the signal to the step of this srun process, unless Slurm is already ending the
// job. False if there is no such step yet.
bool signal_step_of(int srun_pid, const std::optional<SlurmJob>& job, int signal);

}  // namespace ddprun
