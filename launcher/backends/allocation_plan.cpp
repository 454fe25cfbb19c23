#include "launcher/backends/allocation_plan.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <memory>

#include <fmt/core.h>

#include "agent/process/tool.hpp"
#include "launcher/backends/call_back.hpp"
#include "launcher/backends/fan_out_plan.hpp"
#include "launcher/backends/forwarded_variables.hpp"
#include "launcher/backends/login_transport.hpp"
#include "launcher/history/history_recorder.hpp"
#include "launcher/options/config_file.hpp"
#include "launcher/options/key_file.hpp"
#include "launcher/plan/rendezvous_plan.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/net/local_socket.hpp"
#include "rendezvous/net/tls.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

// A scheduler may give the job other GPUs on each node. Where it sets none, the list is the user's.
constexpr auto gpu_lists = std::to_array<std::string_view>(
    {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"});

void leave_nodes_their_own(const JobSpec& spec, const Allocation& allocation,
                           launcher_link::Order& order) {
  const auto name_in = [](const std::string& entry) { return entry.substr(0, entry.find('=')); };
  const auto is_among = [&](const auto& patterns, const Bytes& entry) {
    const std::string name = name_in(entry.text);
    const auto matches = [&](std::string_view pattern) {
      return pattern.ends_with('*') ? name.starts_with(pattern.substr(0, pattern.size() - 1))
                                    : name == pattern;
    };
    return std::ranges::any_of(patterns, matches) &&
           std::ranges::count(spec.variables, name, name_in) == 0;
  };
  std::erase_if(order.environment,
                [&](const Bytes& entry) { return is_among(allocation.own_variables, entry); });
  for (Bytes& entry : order.environment) {
    if (is_among(gpu_lists, entry)) entry.text.insert(0, unless_set_prefix);
  }
}

// All but each node's words.
ToolCall plan_tool_call(const Allocation& allocation) {
  const std::string& name = allocation.nodes.back().tool.front();
  const std::string folders =
      environment_variable("PATH").value_or("/usr/bin") + ":" + join(allocation.tool_folders, ":");
  const std::optional<std::string> path =
      find_on_path(name, allocation.tool_folders.empty() ? environment_variable("PATH") : folders);
  if (!path) {
    throw UsageError(fmt::format(
        "{} is not on PATH, so the job's other nodes cannot be started; add its folder, or use "
        "--standalone for this node alone",
        name));
  }
  net::load_tls();
  ToolCall call{.path = *path,
                .advice = allocation.advice,
                .busy_text = allocation.busy_text,
                .queued_mark = allocation.queued_mark};
  // The tools run side by side, and share this machine's processors.
  call.patience +=
      std::min<int>(static_cast<int>(allocation.nodes.size()), LaunchController::most_opening) *
      300ms;
  call.key_is_in_variable = allocation.key_goes_by == KeyRoute::variable;
  if (allocation.key_goes_by != KeyRoute::home) return call;
  call.secret_path = home_secret_path();
  call.secret =
      net::within(timing::file_system, std::bind_front(home_secret, call.secret_path)).value_or("");
  if (call.secret.empty()) {
    throw UsageError(fmt::format(
        "{} can pass no secret to the other nodes, and {} cannot be made, or is not yours alone; "
        "set XDG_STATE_HOME to a folder of yours that every node has",
        name, call.secret_path));
  }
  return call;
}

}  // namespace

bool take_from_allocation(JobSpec& spec, Allocation& allocation) {
  const std::size_t size = allocation.nodes.size();
  if (size == 1 && spec.nodes->max == 1) return false;
  if (!allocation.why_alone.empty() && spec.nodes->min > 1) throw UsageError(allocation.why_alone);
  const protocol::NodeRange nodes = count_nodes(spec, size, size, allocation.source);
  // The rest are spares.
  if (!spec.survives_losses()) allocation.nodes.resize(nodes.max);
  return nodes.max > 1;
}

FanOut plan_allocation(JobSpec& spec, const Allocation& allocation,
                       const Installation& installation) {
  spec.job_id.set_default({random_job_id(), "random"});
  std::vector<std::string> hosts;
  hosts.reserve(allocation.nodes.size());
  for (const Allocation::Node& node : allocation.nodes) hosts.push_back(node.host);
  FanOut plan = plan_nodes(spec, installation, std::move(hosts));
  plan.node_list.reopens = true;
  leave_nodes_their_own(spec, allocation, plan.order);
  if (spec.dry_run) return plan;

  ToolCall call = plan_tool_call(allocation);
  const NodeAddress here{.host = plan.run.agent.host};
  const auto shipments = std::make_shared<Shipments>(installation, std::nullopt);
  for (const Allocation::Node& node : allocation.nodes) {
    call.relayed_signals = node.relayed_signals;
    call.words = node.tool;
    call.words.push_back(installation.program);
    plan.nodes.push_back(
        {node.tool.empty() ? login_transport({here, shipments}) : call_back_transport(call),
         {{"node-rank", {std::to_string(plan.nodes.size())}, "its place"}}});
  }
  // Any one agent answers for the whole job.
  plan.daemons = {daemon_at(here, shipments)};
  plan.heading.emplace(heading_of(plan.run.agent)).addresses = {here};
  return plan;
}

UniqueFd claim_allocation(const Allocation& allocation) {
  const std::string name =
      fmt::format("ddprun-allocation-{}-{:x}", geteuid(), std::hash<std::string>()(allocation.id));
  UniqueFd claim = net::listen_local(name);
  if (!claim && net::connect_local(name)) {
    throw UsageError(
        "another ddprun already runs on all the nodes of this allocation; for jobs side by side "
        "on this node, give each --standalone");
  }
  return claim;
}

}  // namespace ddprun
