#include "agent/node_setup.hpp"

#include <numeric>

#include <fmt/core.h>

#include "agent/host/resources.hpp"
#include "agent/network/network_survey.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/verdict/causes.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

constexpr Duration nvml_timeout = 10s;

// FNV-1a. The interpreter's path may differ between nodes, and is left out.
std::string digest_of(const Program& program) {
  const std::string name = program.invocation.empty() ? "" : program.invocation.back();
  std::uint64_t digest = 0xcbf29ce484222325;
  for (const unsigned char byte : name + " " + join(program.arguments, " "))
    digest = (digest ^ byte) * 0x100000001b3;
  return fmt::format("{:x}", digest);
}

Cause gpu_shortage(const AgentConfig& config, const VisibleGpus& gpus,
                   const std::string& shortage) {
  return spawn_cause(exit_code::usage, config.host, fmt::format("{} has {}", config.host, shortage),
                     gpus.gpus.empty()
                         ? "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
                         : "lower --nproc-per-node, or use --device cpu");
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

VisibleGpus survey_gpus(const AgentConfig& config) {
  const CudaVariables variables{environment_variable("CUDA_VISIBLE_DEVICES"),
                                environment_variable("CUDA_DEVICE_ORDER")};
  if (config.device == DeviceChoice::cpu || variables.visible_devices == "")
    return {.inherited = true};
  return find_visible_gpus(list_gpus(nvml_timeout), variables, config.host);
}

protocol::Join make_join(const AgentConfig& config, const VisibleGpus& gpus) {
  protocol::Join join{.token = random_hex(16),
                      .host = config.host,
                      .nodes = config.nodes,
                      .node_rank = config.node_rank,
                      .node_rank_is_hint = config.node_rank_is_hint,
                      .workers = config.workers,
                      .role = config.role,
                      .program = digest_of(config.program),
                      .advertised_address = config.advertised_address,
                      .timeouts = config.timeouts,
                      .policy = config.policy,
                      .voice = config.may_restart() ? config.voice : std::nullopt,
                      .fault = config.fault};
  for (const VisibleGpu& gpu : gpus.gpus) join.gpus.push_back(printable(gpu.identity, 200));
  if (config.nodes.max > 1) join.addresses = outward_addresses();
  if (!join.workers && join.gpus.empty()) join.workers = config.workers_without_gpus;

  const Pinning alone = pin_workers(gpus, join.workers.value_or(1), {}, config.gpu_visibility);
  if (!join.fault && config.device == DeviceChoice::cuda && alone.pins.empty()) {
    join.fault = gpu_shortage(config, gpus, alone.shortage);
  }
  return join;
}

NodeSetup set_up_node(const AgentConfig& config, const VisibleGpus& gpus,
                      protocol::Assignment assignment) {
  NodeSetup setup;
  Pinning pinning =
      pin_workers(gpus, assignment.workers, assignment.gpu_share, config.gpu_visibility);
  if (pinning.pins.empty() && config.device == DeviceChoice::cuda) {
    setup.fault = gpu_shortage(config, gpus, pinning.shortage);
  } else if (pinning.pins.empty() && !gpus.gpus.empty()) {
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

tether::NodeStatus describe_node(const AgentConfig& config, const WorkerGroup& group) {
  const protocol::Assignment& node = group.plan().assignment;
  const bool has_met = !node.run.empty();
  tether::NodeStatus status{.job_id = config.meeting.job_id,
                            .run = node.run,
                            .host = config.host,
                            .node_rank = has_met ? node.node_rank : config.node_rank.value_or(0),
                            .nodes = has_met ? node.node_count : config.nodes.max,
                            .world_size = has_met ? node.world_size : 0,
                            .command = config.command_text};
  for (const Worker& worker : group.workers()) status.ranks.push_back(worker.status());
  return status;
}

std::string describe_start(const AgentConfig& config, const NodePlan& plan) {
  const protocol::Assignment& node = plan.assignment;
  std::vector<int> ranks(node.workers);
  std::iota(ranks.begin(), ranks.end(), node.first_rank);
  std::vector<std::string> gpus;
  gpus.reserve(plan.pins.size());
  for (const GpuPin& pin : plan.pins) gpus.push_back(pin.gpu.entry);
  const auto gloo = plan.environment.find(gloo_variable);
  const bool chose_interface = node.neighbour && gloo != plan.environment.end() &&
                               gloo->second != environment_variable(gloo_variable);
  const std::string pinning = gpus.empty() ? "with no GPU assigned" : "on GPU " + join(gpus, ",");
  const std::string master = net::Endpoint{node.master_address, node.master_port}.text() +
                             (chose_interface ? " via " + gloo->second : "");
  const std::string attempt = node.attempt == 0 ? "" : fmt::format("attempt {}: ", node.attempt);
  if (config.voice && node.node_count > 1) {
    return attempt + fmt::format("{} nodes start {} ranks; {} has {} {}; master is {}",
                                 node.node_count, node.world_size, config.host, rank_list(ranks),
                                 pinning, master);
  }
  return attempt + fmt::format("node {} of {} ({}) starts {} of {} {}; master is {}",
                               node.node_rank, node.node_count, config.host, rank_list(ranks),
                               node.world_size, pinning, master);
}

}  // namespace ddprun
