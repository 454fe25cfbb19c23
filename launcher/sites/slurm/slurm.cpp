#include "launcher/sites/slurm/slurm.hpp"

#include <algorithm>
#include <cstdint>

#include <fmt/core.h>

#include "launcher/options/host_list.hpp"
#include "launcher/options/values.hpp"
#include "launcher/sites/slurm/slurm_variables.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

SlurmStep read_step(const SlurmVariables& slurm) {
  SlurmStep step{.id = slurm.text("STEP_ID"),
                 .node = slurm.number("NODEID", 0),
                 .local_task = slurm.number("LOCALID", 0),
                 .gpus_here = slurm.number("GPUS_ON_NODE", 0),
                 .srun_address = slurm.text("LAUNCH_NODE_IPADDR")};
  try {
    step.hosts = expand_host_list(slurm.text("STEP_NODELIST"));
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("cannot read SLURM_STEP_NODELIST: {}", error.what()));
  }
  if (step.node >= std::ssize(step.hosts)) {
    throw UsageError(fmt::format("SLURM_NODEID is {}, but SLURM_STEP_NODELIST has only {} hosts",
                                 step.node, step.hosts.size()));
  }
  const std::vector<int> tasks = expand_counts(slurm.text("STEP_TASKS_PER_NODE"));
  if (step.node < std::ssize(tasks)) step.tasks_here = tasks[step.node];
  return step;
}

}  // namespace

std::optional<SlurmJob> read_slurm_job(const ReadVariable& read_variable,
                                       const Ancestry& ancestry) {
  const SlurmVariables slurm(read_variable);
  // An ssh session that pam_slurm_adopt put into a job has the id alone.
  const bool has_nodes = slurm.has("JOB_NUM_NODES") || slurm.has("NNODES") ||
                         slurm.has("HET_SIZE") || slurm.has("STEP_NODELIST");
  if (!slurm.has("JOB_ID") || !has_nodes) return std::nullopt;

  SlurmJob job{.id = printable(slurm.text("JOB_ID"), 64),
               .nodes = slurm.number("JOB_NUM_NODES", slurm.number("NNODES", 1)),
               .restarts = slurm.number("RESTART_COUNT", 0),
               .parts = slurm.number("HET_SIZE", 1),
               .is_on_node = read_variable("SLURMD_NODENAME").has_value()};
  // Numbers that do not fit are those of special steps, such as salloc's interactive one.
  const bool has_step = parse_number<int>(slurm.text("STEP_ID")) >= 0 &&
                        slurm.has("STEP_NODELIST") && !ancestry.in_batch_script;
  job.is_shell_in_step =
      has_step && slurm.has("PTY_PORT") && ancestry.has_terminal && !ancestry.is_tasks_command;
  if (has_step && !job.is_shell_in_step) {
    job.step = read_step(slurm);
    job.nodes = std::max(job.nodes, static_cast<int>(job.step->hosts.size()));
  }
  return job;
}

std::vector<int> derive_ports(const SlurmJob& job, const SlurmStep& step) {
  // Clear of 29400 and 29500. The stride is prime, so the ports differ.
  constexpr std::uint32_t lowest = 20000;
  constexpr std::uint32_t range = 9000;
  constexpr std::uint32_t stride = 1009;
  constexpr std::uint32_t count = 8;
  std::uint32_t hash = 2166136261;  // FNV-1a, because nodes may have different standard libraries
  for (const unsigned char letter : fmt::format("{}.{}", job.id, step.id)) {
    hash = (hash ^ letter) * 16777619;
  }
  std::vector<int> ports(count);
  for (std::uint32_t at = 0; at < count; ++at) {
    ports[at] = static_cast<int>(lowest + (hash % range + at * stride) % range);
  }
  return ports;
}

std::vector<std::string> pool_gpus(const std::vector<std::string>& lists) {
  std::vector<std::string> pool;
  for (const std::string& entry : split(join(lists, ","), ',')) {
    const bool is_gpu = !entry.empty() && entry != "NoDevFiles" && entry != "-1";
    if (is_gpu && std::ranges::count(pool, entry) == 0) pool.push_back(entry);
  }
  return pool;
}

std::string scontrol_field(std::string_view description, std::string_view name) {
  const std::string key = fmt::format("{}=", name);
  for (const std::string& word : split(replaced(description, "\n", " "), ' ')) {
    if (word.starts_with(key)) return word.substr(key.size());
  }
  return {};
}

Duration grace_left(std::string_view description, std::int64_t now) {
  const auto time = [&](std::string_view name) {
    return parse_number<std::uint32_t>(scontrol_field(description, name));
  };
  // A flag such as SIGNALING can stand in place of RUNNING. A job that has ended is past its
  // EndTime.
  const std::string state = scontrol_field(description, "JobState");
  if (!time("PreemptTime") || state == "COMPLETING" || state == "PENDING") return 0s;
  // scontrol hides the end of a job with no time limit until it has passed. Slurm still enforces
  // it.
  if (scontrol_field(description, "EndTime") == "Unknown") return 24h;
  return std::max<std::int64_t>(time("EndTime").value_or(0) - now, 0) * 1s;
}

// The step that asks must be listed itself, or the list proves nothing.
bool shows_task_ended(std::string_view listing, const SlurmJob& job, const std::string& host) {
  const std::vector<std::string> lines = split(listing, '\n');
  if (!job.step || std::ranges::count(lines, host) == 0) return false;
  bool lists_tasks = false;
  for (const std::string& line : lines) {
    // PID JOBID STEPID LOCALID GLOBALID
    std::vector<std::string> fields = split(line, ' ');
    std::erase(fields, "");
    if (fields.size() != 5 || fields[1] != job.id || fields[3] != "0") continue;
    if (fields[2].substr(0, fields[2].find('+')) == job.step->id) return false;
    lists_tasks = true;
  }
  return lists_tasks;
}

std::string munge_socket_in(std::string_view configuration) {
  constexpr std::string_view key = "authinfo=";
  constexpr std::string_view option = "socket=";
  for (const std::string& whole : split(configuration, '\n')) {
    const std::string_view line = trim(std::string_view(whole).substr(0, whole.find('#')));
    if (!lowercase(line).starts_with(key)) continue;
    for (const std::string& each : split(replaced(line.substr(key.size()), "\"", ""), ',')) {
      if (each.starts_with(option)) return each.substr(option.size());
      if (each.starts_with('/')) return each;
    }
  }
  return {};
}

std::string why_slurm_ends(const SlurmJob& job, std::string_view description) {
  const auto field = [&](std::string_view name) { return scontrol_field(description, name); };
  const std::string state = field("JobState");
  if (state == "TIMEOUT" || field("Reason") == "TimeLimit") return "it reached its time limit";
  if (state == "PREEMPTED" || (!field("PreemptTime").empty() && field("PreemptTime") != "None")) {
    return "it was preempted";
  }
  if (parse_number<int>(field("Restarts")) > job.restarts) return "it was requeued";
  if (state == "NODE_FAIL" || field("Reason") == "NodeDown") return "a node failed";
  return state == "COMPLETING" || state == "CANCELLED" ? "it was cancelled (scancel)" : "";
}

}  // namespace ddprun
