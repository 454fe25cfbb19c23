#include "launcher/commands/run.hpp"

#include <algorithm>
#include <csignal>

#include <fmt/core.h>

#include "agent/process/signals.hpp"
#include "agent/process/tool.hpp"
#include "launcher/backends/allocation_plan.hpp"
#include "launcher/backends/daemon_plan.hpp"
#include "launcher/backends/fan_out_plan.hpp"
#include "launcher/backends/forwarded_variables.hpp"
#include "launcher/commands/printing.hpp"
#include "launcher/commands/run_here.hpp"
#include "launcher/options/subcommands.hpp"
#include "launcher/options/usage_error.hpp"
#include "launcher/options/values.hpp"
#include "launcher/plan/rendezvous_plan.hpp"
#include "launcher/plan/site_plan.hpp"
#include "launcher/plan/slurm_plan.hpp"
#include "launcher/render/dry_run.hpp"
#include "launcher/render/help.hpp"
#include "launcher/render/manual.hpp"
#include "launcher/sites/sites.hpp"
#include "launcher/sites/slurm/slurm_processes.hpp"
#include "launcher/sites/slurm/slurm_queries.hpp"
#include "rendezvous/analysis/causes.hpp"

namespace ddprun {
namespace {

// A container on a job's only node has no srun, and no need of it.
bool can_do_without_srun(const JobSpec& spec, const SlurmJob& job) {
  nodes_for_srun(spec, job);  // refuses more nodes than there are
  return job.nodes == 1 && job.parts == 1 && job.is_on_node &&
         (job.is_shell_in_step || !find_on_path("srun", environment_variable("PATH")));
}

int run_through_srun(const JobSpec& spec, const std::vector<std::string>& words,
                     const std::optional<std::vector<std::string>>& srun_options,
                     const std::optional<SlurmJob>& slurm, const Installation& installation) {
  if (!srun_options && slurm && slurm->parts > 1) {
    throw UsageError(
        fmt::format("this Slurm job has {} parts; start it as: srun --het-group=0-{} ddprun ...",
                    slurm->parts, slurm->parts - 1));
  }
  std::vector<std::string> options = srun_options.value_or(std::vector<std::string>());
  if (spec.survives_losses()) options.insert(options.begin(), "--no-kill");
  const SrunCall call =
      plan_srun(slurm, nodes_for_srun(spec, slurm), options, environment_variable);
  if (!call.warning.empty()) remark("warning: " + call.warning);
  const FanOut plan = plan_through_srun(spec, installation, slurm, call, words);
  if (spec.dry_run) {
    return print(
        fmt::format("ddprun: would run: {}\n", shell_words(srun_words(call, installation, words))));
  }
  // Where this fails, the step's tasks still get Slurm's signal themselves.
  if (slurm) hear_slurms_stop(*slurm);
  return run_fan_out(plan).value_or(exit_code::infrastructure);
}

std::vector<std::string> describe_nodes(const FanOut& plan) {
  std::vector<std::string> nodes = plan.node_list.hosts;
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    for (const launcher_link::GivenSetting& own : plan.nodes[node].settings) {
      if (own.flag != "node-rank") nodes[node] += fmt::format(" --{} {}", own.flag, own.value.text);
    }
  }
  return nodes;
}

std::optional<int> fan_out(const JobSpec& spec, const FanOut& plan) {
  if (!spec.dry_run) return run_fan_out(plan);
  const std::string source =
      spec.names_hosts() ? (spec.hosts ? spec.hosts : spec.hostfile).setting().source : "daemons";
  return print(dry_run_of_hosts(spec, plan.run, describe_nodes(plan), source));
}

// Nothing if the job is this node alone.
std::optional<int> run_on_allocation(JobSpec& spec, const Site& site,
                                     const Installation& installation) {
  Allocation allocation = site.allocation();
  if (!allocation.warning.empty()) spec.notes.push_back(allocation.warning);
  if (allocation.nodes.empty() || !take_from_allocation(spec, allocation)) return std::nullopt;
  const FanOut plan = plan_allocation(spec, allocation, installation);
  if (!spec.dry_run) {
    const UniqueFd claim = claim_allocation(allocation);
    return run_fan_out(plan).value_or(exit_code::infrastructure);
  }
  std::vector<std::string> nodes;
  nodes.reserve(allocation.nodes.size());
  for (const Allocation::Node& node : allocation.nodes)
    nodes.push_back(node.host + (node.tool.empty() ? "" : ", by " + shell_words(node.tool)));
  return print(dry_run_of_hosts(spec, plan.run, nodes, allocation.source));
}

void take_place(JobSpec& spec, const Site& site) {
  for (const std::string& entry : take_sites_place(spec, site)) {
    if (!environment_variable(entry.substr(0, entry.find('=')).c_str())) apply_variables({entry});
  }
}

int run_through_daemons(const JobSpec& spec, const SiteConfig& config,
                        const Installation& installation, bool detaches) {
  try {
    // Every lost race for GPUs was won by another job, so competing launchers cannot retry for
    // ever.
    for (int races = 1;; ++races) {
      constexpr int most_races = 16;
      JobSpec attempt = spec;
      FanOut plan = plan_daemons(attempt, config, installation, detaches);
      plan.may_try_again = races < most_races;
      if (const std::optional<int> code = fan_out(attempt, plan)) return *code;
    }
  } catch (const NoNodes& shortage) {
    Cause cause = spawn_cause(exit_code::infrastructure, std::nullopt, shortage.what());
    cause.evidence = shortage.reasons;
    return give_verdict(plan_run(spec, installation, environment_variable), {.causes = {cause}});
  }
}

// This process is one node, unless the config has daemons to start them all.
int run_as_one_node(JobSpec& spec, const std::optional<SlurmJob>& slurm,
                    const Installation& installation) {
  // A job of one node has no use for the config, and should not fail for it.
  const bool may_use_config =
      spec.nodes->max > 1 && !spec.standalone && (!slurm || spec.names_endpoint());
  if (may_use_config || spec.config.is_from_flag()) {
    const SiteConfig config = load_config(spec);
    if (may_use_config && !config.daemons.empty() && !spec.names_endpoint() && !spec.node_rank) {
      return run_through_daemons(spec, config, installation, false);
    }
    if (may_use_config) meet_at_sites_server(spec, config);
  }
  return run_here(spec, slurm, installation);
}

// From here on a check is a job like any other.
void settle_check(CommandLine& line) {
  if (line.subcommand->name != "check") {
    if (line.json) throw UsageError("--json is for ddprun check; a job takes --report FILE");
    return;
  }
  if (!line.program.empty()) {
    throw UsageError(
        "ddprun check takes a job's options, but no program; to start one of that name, write: "
        "ddprun run check");
  }
  if (line.detach) throw UsageError("ddprun check prints its result here; drop --detach");
  line.program = {"check"};
  line.is_check.set({"1", "ddprun check"});
}

// Returns whether --detach means what `submit` does: the config's daemons start the job.
bool settle_detaching(JobSpec& spec, bool is_under_slurm, const std::optional<Site>& site) {
  if (!spec.detach || spec.names_hosts()) return false;
  if (is_under_slurm) throw UsageError("under Slurm, use sbatch instead of --detach");
  if (spec.nodes->max > 1) return true;
  if (site && (site->is_batch_job || (site->allocation && !site->allocation().nodes.empty()))) {
    throw UsageError(fmt::format(
        "with --detach, the workers would outlive the scheduler's job ({}); drop it, and submit a "
        "script that runs ddprun",
        site->name.value));
  }
  spec.standalone = {};
  spec.hosts.set({"localhost", "--detach"});
  return false;
}

// Returns the text, if the user has asked for one instead of a job.
std::optional<std::string> information_for(const CommandLine& line) {
  if (line.help_all) return full_help();
  if (line.help) return line.subcommand->name == "run" ? short_help() : help_of(*line.subcommand);
  if (line.version) return "ddprun " DDPRUN_VERSION "\n";
  if (line.completion)
    return *line.completion == Shell::bash ? bash_completion() : zsh_completion();
  return std::nullopt;
}

}  // namespace

int run_command(CommandLine line, const std::vector<std::string>& words,
                const std::optional<std::vector<std::string>>& srun_options) {
  if (const std::optional<std::string> text = information_for(line)) return print(*text);
  // This is how Flux announces a time limit. It would end ddprun with no grace and no verdict.
  take_as_sigterm(SIGALRM);
  settle_check(line);
  JobSpec& spec = line;
  apply_variables(spec.variables);
  const Installation installation = find_installation();

  const std::optional<Site> site = srun_options ? std::nullopt : find_site(own_surroundings());
  const std::optional<SlurmJob> slurm = find_slurm_job();
  const bool submits =
      line.subcommand->name == "submit" || settle_detaching(spec, slurm || srun_options, site);
  if (spec.sync && (submits || !spec.names_hosts()))
    throw UsageError("--sync carries files over ssh; give --hosts, and --detach instead of submit");
  if (srun_options && (submits || spec.names_hosts())) {
    throw UsageError("Slurm chooses the hosts; give srun --nodelist, or use sbatch to detach");
  }
  if (spec.requeue && (!slurm || submits || spec.names_hosts()))
    throw UsageError("--requeue is for a job that sbatch has started, without --hosts");
  if (submits) return run_through_daemons(spec, load_config(spec), installation, true);
  if (site) adopt_site(spec, *site);
  if (spec.names_hosts()) {
    if (slurm && slurm->step && (slurm->step->hosts.size() > 1 || slurm->step->tasks_here > 1)) {
      throw UsageError(
          "under srun, each task would start the whole job; drop --hosts, or drop srun");
    }
    return fan_out(spec, plan_hosts(spec, installation)).value_or(exit_code::infrastructure);
  }

  if (srun_options || (slurm && needs_srun(spec, *slurm) && !can_do_without_srun(spec, *slurm))) {
    return run_through_srun(spec, words, srun_options, slurm, installation);
  }
  if (site && may_start_allocation(spec, *site)) {
    if (const std::optional<int> code = run_on_allocation(spec, *site, installation)) return *code;
  }
  if (site) take_place(spec, *site);
  return run_as_one_node(spec, slurm, installation);
}

}  // namespace ddprun
