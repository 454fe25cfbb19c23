#include "agent/core/node_setup.hpp"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <numeric>

#include <boost/crc.hpp>
#include <fmt/core.h>

#include "agent/accelerators/vendor.hpp"
#include "agent/network/network_survey.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/resources.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// FNV-1a. The interpreter's path may differ between nodes, and is left out.
std::string digest_of(const Program& program) {
  const std::string name =
      program.invocation.empty()
          ? ""
          : std::filesystem::path(program.invocation.back()).lexically_normal().native();
  std::uint64_t digest = 0xcbf29ce484222325;
  for (const unsigned char byte : name + '\0' + join(program.arguments, {"\0", 1}))
    digest = (digest ^ byte) * 0x100000001b3;
  return fmt::format("{:x}", digest);
}

// Its name as the user wrote it, and its path. Both are empty if the program is no script.
std::pair<std::string, std::string> script_of(const Program& program) {
  if (program.invocation.size() == 3) return {program.invocation.back(), program.invocation.back()};
  if (program.invocation.size() != 1) return {};
  if (proc::read_file(program.path, 2).starts_with("#!"))
    return {program.invocation[0], program.path};
  const std::string runner = std::filesystem::path(program.path).filename();
  if (runner != "sh" && runner != "bash" && runner != "zsh" && !runner.starts_with("python"))
    return {};
  for (const std::string& argument : program.arguments) {
    if (!argument.starts_with('-')) return {argument, argument};
  }
  return {};
}

Cause gpu_shortage(const AgentConfig& config, const VisibleGpus& gpus,
                   const std::string& shortage) {
  return spawn_cause(exit_code::usage, config.host, fmt::format("{} has {}", config.host, shortage),
                     gpus.gpus.empty() ? fmt::format("check {} and {}, or use --device cpu",
                                                     gpu_vendor().status_tool(),
                                                     gpu_vendor().visibility_variable())
                                       : "lower --nproc-per-node, or use --device cpu");
}

// Why workers that got no GPU must not run without one.
std::optional<Cause> objection_to_cpus(const AgentConfig& config, const VisibleGpus& gpus,
                                       const std::string& shortage) {
  if (!gpus.trouble.empty() && config.refuses_faulty_gpus) {
    const std::string text = gpus.gpus.empty()
                                 ? gpus.trouble
                                 : fmt::format("{}, which leaves {}", gpus.trouble, shortage);
    return unfit_node_cause(config.host, {.text = text, .advice = gpu_vendor().driver_advice()});
  }
  if (config.device != DeviceChoice::cuda) return std::nullopt;
  return gpu_shortage(config, gpus, shortage);
}

void bind_to_cpus(NumaBinding binding, const VisibleGpus& gpus, NodeSetup& setup) {
  if (setup.plan.pins.empty()) {
    setup.notes.emplace_back("warning: --numa-binding has no effect, because no GPU is assigned");
    return;
  }
  const Topology topology = read_topology(allowed_cpus(), gpus.gpus);
  std::vector<std::string> unbound;
  for (const GpuPin& pin : setup.plan.pins) {
    setup.plan.cpus.push_back(cpus_near(pin.gpu, gpus.gpus, topology, binding));
    if (setup.plan.cpus.back().empty()) unbound.push_back(pin.gpu.entry);
  }
  if (!unbound.empty()) {
    setup.notes.push_back(fmt::format(
        "warning: --numa-binding leaves the workers on GPU {} unbound: the NUMA node is "
        "unknown, or ddprun may use too few of its CPUs",
        join(unbound, ",")));
  }
}

}  // namespace

VisibleGpus survey_gpus(const AgentConfig& config, const std::function<void()>& on_slow) {
  const GpuVendor& vendor = gpu_vendor();
  if (config.device == DeviceChoice::cpu ||
      asks_for_no_gpu(environment_variable(vendor.visibility_variable())))
    return {.inherited = true};
  const auto why_withheld = [&]() -> std::optional<std::string> {
    if (!config.slurm.withholds_gpus || !config.slurm.withholds_gpus()) return std::nullopt;
    return fmt::format(
        "Slurm gave this job none of the GPUs of {}, so none is assigned; ask for them with "
        "--gpus-per-node, or give --device cpu",
        config.host);
  };
  return vendor.survey({config.host, config.driver_patience(), config.refuses_faulty_gpus, on_slow,
                        why_withheld, config.device == DeviceChoice::cuda});
}

Cause unfit_node_cause(const std::string& host, const GpuFault& fault) {
  Cause cause = spawn_cause(exit_code::infrastructure, host,
                            fmt::format("on {}, {}", host, fault.text), fault.advice);
  cause.headline = fmt::format("{} cannot start its workers: {}", host, fault.text);
  cause.is_hardware = true;
  return cause;
}

bool is_sigterm_for_one_node(const AgentConfig& config) {
  const bool is_service = environment_variable("NOTIFY_SOCKET") ||
                          environment_variable("SYSTEMD_EXEC_PID") == std::to_string(getpid());
  return !config.slurm.signals_everyone && !is_service;
}

protocol::Join make_join(const AgentConfig& config, const VisibleGpus& gpus) {
  protocol::Join join{
      .token = random_hex(16),
      .id = random_hex(16),
      .store_secret = random_hex(16),
      .host = config.host,
      .contact = {.advertised_address = config.advertised_address},
      .terms = {config.nodes, digest_of(config.program), config.policy, config.timeouts},
      .node_rank = config.node_rank,
      .node_rank_is_hint = config.node_rank_is_hint,
      .workers = config.workers,
      .role = config.role,
      .console_rank = config.may_restart() ? config.console_rank : std::nullopt,
      .fault = config.fault};
  for (const VisibleGpu& gpu : gpus.gpus) join.gpus.push_back(printable(gpu.identity, 200));
  if (config.nodes.max > 1) join.contact.addresses = outward_addresses();
  if (!join.workers && join.gpus.empty()) join.workers = config.workers_without_gpus;

  const Pinning alone = pin_workers(gpus, join.workers.value_or(1), {}, config.gpu_visibility);
  std::optional<Cause> objection;
  if (alone.pins.empty()) objection = objection_to_cpus(config, gpus, alone.shortage);
  // Reporting a fault would end a job that may be able to run without this node. Joining as unfit
  // keeps a late node out of the job; any other node reports the fault once it is assigned ranks.
  if (objection && objection->is_hardware && config.may_restart() && config.nodes.max > 1) {
    join.unfit = objection->summary;
  } else if (!join.fault) {
    join.fault = std::move(objection);
  }
  // With fewer workers than GPUs, it is not yet known which of them the node will get.
  if (config.refuses_faulty_gpus &&
      join.workers.value_or(std::ssize(gpus.gpus)) == std::ssize(gpus.gpus)) {
    for (const VisibleGpu& gpu : gpus.gpus) {
      if (const std::optional<GpuFault> fault = lasting_obstacle(gpu)) join.unfit = fault->text;
    }
  }
  return join;
}

// The Python hook does the same for a script that is behind another wrapper or -m.
std::optional<protocol::Software> identify_script(const Program& program) {
  constexpr std::size_t largest = std::size_t{16} << 20;
  const auto [name, path] = script_of(program);
  const std::string text = proc::read_file(path, largest);
  if (text.empty()) return std::nullopt;
  boost::crc_32_type checksum;
  checksum.process_bytes(text.data(), text.size());
  return protocol::Software{name, fmt::format("checksum {:08x}", checksum.checksum())};
}

NodeSetup set_up_node(const AgentConfig& config, const VisibleGpus& gpus,
                      protocol::Assignment assignment) {
  NodeSetup setup;
  Pinning pinning =
      pin_workers(gpus, assignment.workers, assignment.gpu_share, config.gpu_visibility);
  if (pinning.pins.empty()) setup.fault = objection_to_cpus(config, gpus, pinning.shortage);
  if (pinning.pins.empty() && !setup.fault && !gpus.gpus.empty()) {
    setup.notes.push_back(
        fmt::format("warning: {} has {}, so no GPU is assigned", config.host, pinning.shortage));
  }
  setup.plan = {.assignment = std::move(assignment),
                .pins = std::move(pinning.pins),
                .environment = current_environment()};
  if (setup.fault) return setup;
  for (const std::string& warning : describe_holders(setup.plan.pins))
    setup.notes.push_back(fmt::format("warning: on {}, {}", config.host, warning));
  const protocol::Assignment& node = setup.plan.assignment;
  if (node.world_size > 1 &&
      std::ranges::any_of(setup.plan.pins, &VisibleGpu::is_mig, &GpuPin::gpu)) {
    setup.notes.push_back(fmt::format(
        "warning: the workers on {} get MIG instances, which NCCL does not support; use Gloo, or "
        "whole GPUs",
        config.host));
  }
  if (const int stdin_rank = config.output.stdin_rank.value_or(0);
      node.node_rank == 0 && node.world_size > 0 && stdin_rank >= node.world_size) {
    setup.notes.push_back(fmt::format("warning: no rank gets stdin: --stdin-rank is {}, of {}",
                                      stdin_rank, counted(node.world_size, "rank")));
  }
  if (config.numa_binding) bind_to_cpus(*config.numa_binding, gpus, setup);
  for (const std::string& shortage : shortages(survey_resources(), setup.plan.assignment.workers)) {
    setup.notes.push_back(fmt::format("warning: {} has {}", config.host, shortage));
  }
  return setup;
}

NodePlan plan_as_spare(const AgentConfig& config, const VisibleGpus& gpus) {
  const int workers = config.workers.value_or(
      gpus.gpus.empty() ? config.workers_without_gpus : static_cast<int>(gpus.gpus.size()));
  const int nodes = config.nodes.max;
  return set_up_node(config, gpus,
                     {.node_count = nodes, .workers = workers, .world_size = nodes * workers})
      .plan;
}

launcher_link::NodeStatus describe_node(const AgentConfig& config, const WorkerGroup& group) {
  const protocol::Assignment& node = group.plan().assignment;
  const bool has_met = !node.run.empty();
  launcher_link::NodeStatus status{
      .job_id = config.rendezvous.job_id,
      .run = node.run,
      .host = config.host,
      .node_rank = has_met ? node.node_rank : config.node_rank.value_or(0),
      .nodes = has_met ? node.node_count : config.nodes.max,
      .world_size = has_met ? node.world_size : 0,
      .command = config.command_text};
  for (const Worker& worker : group.workers()) status.ranks.push_back(worker.status());
  return status;
}

job_event::AttemptStarted describe_start(const AgentConfig& config, const NodePlan& plan) {
  const protocol::Assignment& node = plan.assignment;
  std::vector<int> ranks(node.workers);
  std::iota(ranks.begin(), ranks.end(), node.first_rank);
  std::vector<std::string> gpus;
  gpus.reserve(plan.pins.size());
  for (const GpuPin& pin : plan.pins) gpus.push_back(pin.gpu.entry);
  const auto gloo = plan.environment.find(gloo_variable);
  const bool chose_interface = node.neighbour && gloo != plan.environment.end() &&
                               gloo->second != environment_variable(gloo_variable);
  return {.attempt = node.attempt,
          .node_rank = node.node_rank,
          .nodes = node.node_count,
          .world_size = node.world_size,
          .host = config.host,
          .ranks = RankSet::of(ranks),
          .gpus = gpus,
          .master = net::Endpoint{node.master_address, node.master_port}.text(),
          .interface = chose_interface ? gloo->second : "",
          .speaks_for_all = config.console_rank && node.node_count > 1};
}

}  // namespace ddprun
