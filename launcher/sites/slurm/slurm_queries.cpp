#include "launcher/sites/slurm/slurm_queries.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <ranges>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "agent/process/tool.hpp"
#include "agent/process/training_process.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/unique_fd.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace ddprun {
namespace {

constexpr Duration tool_timeout = 3s;

int parent_of(int pid) { return proc::stat_of(pid).value_or(proc::Stat{}).parent; }

std::string title_of(int pid) { return proc::read_file(fmt::format("/proc/{}/cmdline", pid)); }

// As with `srun --pty bash -c ...`, where every task runs the same line and nobody types.
bool is_run_by_script(int task) {
  for (int pid = getppid(); pid > 1; pid = parent_of(pid)) {
    const std::vector<std::string> words = split(title_of(pid), '\0');
    const bool has_operand = std::ranges::any_of(words | std::views::drop(1), [](auto& word) {
      return !word.empty() && !word.starts_with('-');
    });
    const bool is_given_command = std::ranges::count(words, "-c") > 0;
    if (is_shell(pid) && !has_operand) return false;
    if (pid == task) return is_shell(pid) && is_given_command;
  }
  return false;
}

// Stdin does not tell of the terminal, since it may be a pipe.
Ancestry trace_ancestry(const std::string& job_id) {
  const int task = find_slurm_task();
  // "slurmstepd: [12.batch]", which may be cut short.
  return {.in_batch_script =
              task != 0 && contains(title_of(parent_of(task)), fmt::format("[{}.b", job_id)),
          .is_tasks_command = task == getpid() || is_run_by_script(task),
          .has_terminal = isatty(STDIN_FILENO) != 0 ||
                          UniqueFd(open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC)) ||
                          proc::descriptor_target(task, STDIN_FILENO).starts_with("/dev/pts/")};
}

// The second of Slurm's two SIGTERMs can hit the tool too.
std::optional<std::string> describe_job(const std::string& id) {
  const std::vector<std::string> command{"scontrol", "--oneliner", "show", "job", id};
  const TimePoint deadline = Clock::now() + tool_timeout;
  const std::optional<std::string> answer = run_tool(command, deadline);
  return answer ? answer : run_tool(command, deadline);
}

std::string guess_why_slurm_ends() {
  // Slurm sets this from 23.02, and looks at time limits twice a minute.
  const auto end =
      parse_number<std::time_t>(environment_variable("SLURM_JOB_END_TIME").value_or(""));
  return end && std::time(nullptr) >= *end ? "it reached its time limit" : "";
}

}  // namespace

std::optional<SlurmJob> find_slurm_job() {
  const std::optional<std::string> id = environment_variable("SLURM_JOB_ID");
  return id ? read_slurm_job(environment_variable, trace_ancestry(*id)) : std::nullopt;
}

int find_slurm_task(int pid) {
  for (int parent = 0; (parent = parent_of(pid)) > 1; pid = parent) {
    if (title_of(parent).starts_with("slurmstepd")) return pid;
  }
  return 0;
}

std::string find_munge_socket() {
  const std::string path = environment_variable("SLURM_CONF").value_or("/etc/slurm/slurm.conf");
  return munge_socket_in(
      net::within(tool_timeout, [path] { return proc::read_file(path); }).value_or(""));
}

Duration slurm_grace_left(const SlurmJob& job) {
  // slurmctld is busy while it preempts, and the workers still have half of their grace period.
  const Duration patience = protocol::Timeouts().shutdown / 2;
  const std::optional<std::string> description =
      run_tool({"env", "SLURM_TIME_FORMAT=%s", "scontrol", "--oneliner", "show", "job", job.id},
               Clock::now() + patience);
  return grace_left(description.value_or(""), std::time(nullptr));
}

std::optional<Duration> slurm_time_left(const SlurmJob& job) {
  const std::optional<std::string> description =
      run_tool({"env", "SLURM_TIME_FORMAT=%s", "scontrol", "--oneliner", "show", "job", job.id},
               Clock::now() + tool_timeout);
  const auto end = parse_number<std::uint32_t>(
      description ? scontrol_field(*description, "EndTime")
                  : environment_variable("SLURM_JOB_END_TIME").value_or(""));
  if (!end) return std::nullopt;
  return std::max<std::int64_t>(*end - std::time(nullptr), 0) * 1s;
}

// Any other stop names the node that was signalled.
Verdict requeued_if_out_of_time(Verdict verdict, const SlurmJob& job) {
  if (!verdict.stopped() || verdict.causes.front().host) return verdict;
  const bool is_queued =
      run_tool({"scontrol", "requeue", job.id}, Clock::now() + 5 * tool_timeout).has_value();
  verdict.causes.front().advice =
      is_queued ? fmt::format("Slurm job {} is queued again; `scancel {}` ends it", job.id, job.id)
                : fmt::format("`scontrol requeue {}` failed; it needs `sbatch --requeue`", job.id);
  return verdict;
}

bool slurm_manages_gpus(const std::string& node) {
  const std::optional<std::string> description =
      run_tool({"scontrol", "--oneliner", "show", "node", node}, Clock::now() + tool_timeout);
  return contains("," + scontrol_field(description.value_or(""), "Gres"), ",gpu:");
}

// Only a node's own slurmd knows its tasks, so a small step asks there. The sockets show an agent
// that is no task of this step, or has outlived its wrapper.
bool has_slurm_task_ended(const SlurmJob& job, const std::string& host, const std::string& id) {
  if (!job.step) return false;
  std::vector<std::string> command{"env"};
  // srun would take this step's layout for its own.
  for (const std::string& entry : environment_entries()) {
    const std::string name = entry.substr(0, entry.find('='));
    const bool finds_cluster = name.starts_with("SLURM_CONF") || name == "SLURM_JWT";
    if ((name.starts_with("SLURM_") || name.starts_with("SRUN_")) && !finds_cluster)
      command.insert(command.end(), {"-u", name});
  }
  const bool is_slurms_name = std::ranges::count(job.step->hosts, host) > 0;
  const std::string node = is_slurms_name ? host : host.substr(0, host.find('.'));
  command.insert(command.end(),
                 {"srun", "--jobid=" + job.id, "--nodelist=" + node, "--nodes=1", "--ntasks=1",
                  "--overlap", "--mem=0", "--gres=none", "--mpi=none", "--input=none", "--chdir=/",
                  "--immediate=10", "--job-name=ddprun-look", "sh", "-c",
                  R"(uname -n && scontrol listpids "$0" && cat /proc/net/unix)", job.id});
  const std::optional<std::string> listing = run_tool(command, Clock::now() + 5 * tool_timeout);
  return listing && shows_task_ended(*listing, job, host) && !contains(*listing, id);
}

Verdict with_slurms_reason(Verdict verdict, const SlurmJob& job) {
  if (verdict.exit_code() != exit_code::signal_base + SIGTERM || !verdict.stopped()) return verdict;
  Cause& cause = verdict.causes.front();
  if (!cause.host) return verdict;
  const std::optional<std::string> description = describe_job(job.id);
  const std::string why = description ? why_slurm_ends(job, *description) : guess_why_slurm_ends();
  if (!why.empty()) {
    cause.headline = cause.summary = fmt::format("Slurm ended job {}: {}", job.id, why);
    cause.node_rank.reset();
    cause.host.reset();
  } else if (!description) {
    cause.advice = fmt::format(
        "Slurm sends that for scancel, the time limit and preemption; `sacct -j {}` says which",
        job.id);
  }
  return verdict;
}

bool signal_step_of(int srun_pid, const std::optional<SlurmJob>& job, int signal) {
  std::vector<std::string> query{"scontrol", "--oneliner", "show", "step"};
  if (job) query.push_back(job->id);
  const std::string host = net::host_name();
  for (const std::string& line :
       split(run_tool(query, Clock::now() + tool_timeout).value_or(""), '\n')) {
    const std::string owner = scontrol_field(line, "SrunHost:Pid");
    const bool is_ours =
        owner.ends_with(fmt::format(":{}", srun_pid)) &&
        owner.substr(0, owner.find_first_of(".:")) == host.substr(0, host.find('.'));
    if (!is_ours) continue;
    const std::string step = scontrol_field(line, "StepId");
    const std::string job_id = step.substr(0, step.find('.'));
    if (scontrol_field(describe_job(job_id).value_or(""), "JobState") == "COMPLETING") return true;
    return run_tool({"scancel", fmt::format("--signal={}", signal), step},
                    Clock::now() + tool_timeout)
        .has_value();
  }
  return false;
}

}  // namespace ddprun
