#include "launcher/plan/slurm_plan.hpp"

#include <algorithm>
#include <cstdint>

#include <fmt/core.h>

#include "agent/accelerators/vendor.hpp"
#include "launcher/options/values.hpp"
#include "launcher/plan/rendezvous_plan.hpp"
#include "launcher/sites/slurm/slurm_queries.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

std::string too_many_nodes(const JobSpec& spec, std::string_view what, int nodes) {
  const Setting& asked = spec.nodes.setting();
  return fmt::format("{} is {}, but {} has only {}", asked.source, asked.value, what,
                     counted(nodes, "node"));
}

void check_against_allocation(const JobSpec& spec, const SlurmJob& job) {
  if (job.parts > 1 || spec.nodes->min <= job.nodes) return;
  throw UsageError(fmt::format(
      "{}; lower it or ask Slurm for more{}",
      too_many_nodes(spec, "Slurm job " + job.id, job.nodes),
      spec.names_endpoint() ? " (to meet nodes outside that job, unset SLURM_JOB_ID)" : ""));
}

void refuse_layout(AgentConfig& config, const std::string& problem, std::string advice) {
  config.fault = spawn_cause(exit_code::usage, config.host, problem, std::move(advice));
}

bool tells_of_gpus(const ReadVariable& read_variable) {
  return read_variable(gpu_vendor().visibility_variable()) || read_variable("SLURM_JOB_GPUS") ||
         read_variable("SLURM_STEP_GPUS") ||
         read_variable("SLURM_GPUS_ON_NODE").value_or("0") != "0";
}

void check_gpus(AgentConfig& config, const SlurmStep& step, const ReadVariable& read_variable) {
  const std::optional<std::string> list = read_variable(gpu_vendor().visibility_variable());
  const auto visible = std::ssize(pool_gpus({list.value_or("")}));
  if (config.device == DeviceChoice::cpu || visible == 0) return;
  const auto allocated = std::max<std::int64_t>(step.gpus_here, visible);
  const std::int64_t wanted = config.workers.value_or(allocated);
  if (wanted > allocated) {
    refuse_layout(config,
                  fmt::format("{} workers were asked for, but Slurm gave {} only {}", wanted,
                              config.host, counted(allocated, "GPU")),
                  "lower --nproc-per-node, ask Slurm for more, or use --device cpu");
  } else if (wanted > visible && step.tasks_here > 1) {
    refuse_layout(
        config,
        fmt::format("Slurm hides each task's GPUs from the other tasks, so no process on {} "
                    "can use all {}",
                    config.host, allocated),
        read_variable("SLURM_NTASKS_PER_GPU")
            ? "leave srun out"
            : fmt::format("use one task a node: srun --ntasks={} --ntasks-per-node=1 "
                          "--gpus-per-node={} ddprun ...; or leave srun out",
                          step.hosts.size(), allocated));
  }
}

RunPlan plan_with_slurms_endpoint(JobSpec& spec, const SlurmJob& job, const SlurmStep& step,
                                  int nodes, const Installation& installation,
                                  const ReadVariable& read_variable) {
  const std::vector<int> ports = derive_ports(job, step);
  const bool names_port = spec.master_port.is_given();
  spec.node_rank.set({std::to_string(step.node), "SLURM_NODEID"});
  if (nodes > 1) {
    spec.master_address.set({step.hosts.front(), "SLURM_STEP_NODELIST"});
    spec.master_port.set_default({std::to_string(ports.front()), "SLURM_STEP_ID"});
  }
  RunPlan plan = plan_run(spec, installation, read_variable);
  RendezvousConfig& rendezvous = plan.agent.rendezvous;
  if (nodes == 1) return plan;
  rendezvous.hosting =
      step.node == 0 ? RendezvousConfig::Hosting::appointed : RendezvousConfig::Hosting::elsewhere;
  rendezvous.fixed_master_port = names_port;
  if (!names_port) rendezvous.spare_ports.assign(ports.begin() + 1, ports.end());
  // Slurm's names need not be in DNS. A batch script, and so its srun, runs on the first node.
  if (!step.srun_address.empty() && !net::is_loopback(step.srun_address)) {
    rendezvous.other_addresses = {step.srun_address};
  }
  return plan;
}

std::optional<RunPlan> plan_in_step(JobSpec& spec, const SlurmJob& job, const SlurmStep& step,
                                    const Installation& installation,
                                    const ReadVariable& read_variable) {
  const int size = static_cast<int>(step.hosts.size());
  spec.nodes.set_default({std::to_string(size), "SLURM_STEP_NODELIST"});
  const protocol::NodeRange asked = *spec.nodes;

  if (spec.names_endpoint()) {
    RunPlan plan = plan_run(spec, installation, read_variable);
    AgentConfig& config = plan.agent;
    if (asked.max >= size) config.console_rank = step.node;
    if (asked.max == size) config.rendezvous.step_size = size;
    if (asked.max == size && !config.node_rank) {
      config.node_rank = step.node;
      config.node_rank_is_hint = true;
    }
    return plan;
  }

  const int nodes = std::min(asked.max, size);
  const bool keeps_spares = nodes > 1 && spec.survives_losses();
  if (step.node >= nodes && !keeps_spares) return std::nullopt;
  // Reported through the rendezvous, so the error appears once and no task exits before it is
  // shown.
  const std::string excess = asked.min > size ? too_many_nodes(spec, "this Slurm step", size) : "";
  spec.narrow_nodes({keeps_spares ? std::min(asked.min, nodes) : nodes, nodes});
  loosen_node_ranks(spec);
  spec.job_id.set_default({fmt::format("{}.{}", job.id, step.id), "SLURM_STEP_ID"});
  RunPlan plan = plan_with_slurms_endpoint(spec, job, step, nodes, installation, read_variable);
  plan.agent.console_rank = step.node;
  plan.agent.rendezvous.step_size = size;
  if (!excess.empty())
    refuse_layout(plan.agent, excess, "lower it or leave it out, or ask Slurm for more");
  if (nodes < size && !keeps_spares) {
    plan.agent.notes.push_back(fmt::format(
        "the job takes {} of the step's {} nodes, and the others stand idle", nodes, size));
  }
  return plan;
}

}  // namespace

bool needs_srun(const JobSpec& spec, const SlurmJob& job) {
  return !job.step && !spec.names_endpoint() && !spec.standalone &&
         (!spec.nodes || spec.nodes->max > 1);
}

std::optional<protocol::NodeRange> nodes_for_srun(const JobSpec& spec,
                                                  const std::optional<SlurmJob>& job) {
  if (job) check_against_allocation(spec, *job);
  if (!spec.nodes) return std::nullopt;
  if (!job) return *spec.nodes;
  // Those beyond the maximum are spares.
  const int nodes = spec.survives_losses() ? job->nodes : std::min(spec.nodes->max, job->nodes);
  return protocol::NodeRange{nodes, nodes};
}

std::optional<RunPlan> plan_under_slurm(JobSpec& spec, const SlurmJob& job,
                                        const Installation& installation,
                                        const ReadVariable& read_variable) {
  const bool joins_step = job.step && !spec.standalone;
  std::optional<RunPlan> plan =
      joins_step ? plan_in_step(spec, job, *job.step, installation, read_variable)
                 : plan_run(spec, installation, read_variable);
  if (!plan) return plan;
  AgentConfig& config = plan->agent;
  config.slurm = {.signals_everyone = job.is_on_node || job.step, .describes_workers = joins_step};
  if (job.is_on_node && !tells_of_gpus(read_variable)) {
    config.slurm.withholds_gpus = [node = read_variable("SLURMD_NODENAME").value_or("")] {
      return slurm_manages_gpus(node);
    };
  }
  if (!spec.shutdown_timeout) config.slurm.grace_left = std::bind_front(slurm_grace_left, job);
  if (joins_step) config.rendezvous.has_task_ended = std::bind_front(has_slurm_task_ended, job);
  config.slurm.requeues = static_cast<bool>(spec.requeue);
  if (spec.requeue || spec.checkpoint_dir)
    config.slurm.time_left = std::bind_front(slurm_time_left, job);
  if (job.step && config.may_restart() && read_variable("SLURM_OOM_KILL_STEP") == "1") {
    config.notes.emplace_back(
        "warning: Slurm will end this whole step if a worker runs out of memory, with no restart; "
        "give srun --oom-kill-step=0, or leave srun out");
  }
  if (config.console_rank && config.nodes.max > 1) label_merged_output(config.output);
  if (job.step) {
    check_gpus(config, *job.step, read_variable);
  } else if (job.is_on_node) {
    check_gpus(config, {}, read_variable);
  } else {
    config.notes.push_back(fmt::format(
        "warning: {} is not a node of Slurm job {}; put srun before ddprun to run there",
        config.host, job.id));
  }

  if (config.nodes.min > 1 && spec.names_endpoint() && !config.rendezvous.endpoint.is_loopback()) {
    check_against_allocation(spec, job);
    if (!job.step) {
      config.notes.emplace_back(
          "this is not a task of srun, so it starts only this node; put srun before ddprun, or "
          "leave the endpoint out");
    }
  }
  return plan;
}

}  // namespace ddprun
