#include "launcher/backends/fan_out_plan.hpp"

#include <algorithm>
#include <map>
#include <memory>

#include <fmt/core.h>

#include "agent/process/tool.hpp"
#include "launcher/backends/daemon_transport.hpp"
#include "launcher/backends/forwarded_variables.hpp"
#include "launcher/backends/login_transport.hpp"
#include "launcher/backends/srun_link.hpp"
#include "launcher/backends/srun_transport.hpp"
#include "launcher/history/history_recorder.hpp"
#include "launcher/options/flags.hpp"
#include "launcher/options/host_file.hpp"
#include "launcher/options/user_file.hpp"
#include "launcher/options/values.hpp"
#include "launcher/plan/rendezvous_plan.hpp"
#include "launcher/remote/sync_source.hpp"
#include "launcher/system/account.hpp"
#include "launcher/system/working_directory.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {
namespace {

std::vector<Host> read_hosts(const JobSpec& spec) {
  if (spec.hosts && spec.hostfile) throw UsageError("give --hosts or --hostfile, not both");
  if (spec.hostfile) return read_host_file(read_user_file(spec.hostfile.setting()), *spec.hostfile);
  try {
    return read_host_list(*spec.hosts);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("--hosts: {}", error.what()));
  }
}

// With --sync, a path into the working directory must lead into the job's copy of it.
std::string within_copy(const std::string& path, const std::string& directory) {
  if (path == directory) return ".";
  return path.starts_with(directory + "/") ? "." + path.substr(directory.size()) : path;
}

void run_in_copy(launcher_link::Order& order) {
  const std::string directory = std::exchange(order.directory.text, ".");
  if (!order.program.empty())
    order.program.front().text = within_copy(order.program.front().text, directory);
  constexpr std::string_view name = "PYTHONPATH=";
  for (Bytes& entry : order.environment) {
    if (!entry.text.starts_with(name)) continue;
    std::vector<std::string> paths = split(entry.text.substr(name.size()), ':');
    for (std::string& path : paths) path = within_copy(path, directory);
    entry.text = std::string(name) + join(paths, ":");
  }
}

std::vector<NodeAddress> addresses_of(const std::vector<Host>& hosts, bool has_slots) {
  std::vector<NodeAddress> addresses;
  std::map<std::string, int> repeats;
  addresses.reserve(hosts.size());
  for (const Host& host : hosts) {
    addresses.push_back({host.is_this_machine() ? NodeAddress::Way::local : NodeAddress::Way::ssh,
                         host.name, host.user, host.port, has_slots ? repeats[host.name]++ : 0});
  }
  return addresses;
}

launcher_link::Order make_order(JobSpec spec, const Installation& installation) {
  constexpr std::size_t secret_bytes = 32;
  launcher_link::Order order{.directory = {working_directory()},
                             .called_from = {installation.called_from},
                             .secret = random_hex(secret_bytes)};
  // These name files on this machine.
  spec.report = spec.key_file = spec.config = {};
  const bool syncs = static_cast<bool>(spec.sync);
  spec.sync = spec.detach = {};
  for (const auto& [flag, setting] : given_options(spec))
    order.settings.push_back({std::string(flag->name), {setting.value}, setting.source});
  // Their values travel with the environment.
  for (const std::string& entry : spec.variables)
    order.settings.push_back({"env", {entry.substr(0, entry.find('='))}, "--env"});
  for (const std::string& word : spec.program) order.program.push_back({word});
  for (std::string& entry : travelling_variables(spec.variables))
    order.environment.push_back({std::move(entry)});
  if (syncs) run_in_copy(order);
  // A check needs no file of the user's.
  if (spec.is_check && spec.names_hosts()) order.directory = {"/"};
  // The order is sent in hex, and needs room for each node's own settings.
  constexpr std::size_t most_bytes = launcher_link::max_frame_bytes / 2 - (std::size_t{256} << 10);
  std::size_t bytes = 0;
  for (const std::vector<Bytes>* texts : {&order.environment, &order.program}) {
    for (const Bytes& each : *texts) bytes += each.text.size() + 2;
  }
  if (bytes > most_bytes) {
    throw UsageError(fmt::format(
        "the environment and the arguments take {}, but only {} can be sent to other nodes; unset "
        "the largest variables, or put their contents in a file",
        size_text(bytes), size_text(most_bytes)));
  }
  return order;
}

std::vector<launcher_link::GivenSetting> settings_of(const Host& host, int node_rank,
                                                     const JobSpec& spec) {
  std::vector<launcher_link::GivenSetting> settings{
      {"node-rank", {std::to_string(node_rank)}, "its place"}};
  if (host.slots && !spec.workers) {
    if (host.may_mean_port) {
      throw UsageError(fmt::format(
          "{0}:{1} could be a port or a number of workers; in a host file write '{0} port={1}' or "
          "'{0} slots={1}'",
          host.name, *host.slots));
    }
    settings.push_back({"nproc-per-node", {std::to_string(*host.slots)}, "slots"});
  }
  if (!host.address.empty()) settings.push_back({"local-addr", {host.address}, "ifhn"});
  return settings;
}

}  // namespace

protocol::NodeRange count_nodes(JobSpec& spec, std::size_t named, std::size_t by_default,
                                const std::string& source) {
  if (by_default == 1 && !spec.nodes) spec.standalone = {};
  const auto drop = [](auto& option) {
    if (option.is_from_flag()) {
      throw UsageError(fmt::format("{} is for one node, but ddprun starts them all here; drop it",
                                   option.setting().source));
    }
    option = {};
  };
  drop(spec.node_rank);
  drop(spec.standalone);
  drop(spec.local_address);
  spec.nodes.set_default({std::to_string(by_default), source});
  const Setting& nodes = spec.nodes.setting();
  protocol::NodeRange asked = *spec.nodes;
  if (std::cmp_greater(asked.min, named)) {
    throw UsageError(fmt::format("{} is {}, but {} names only {}", nodes.source, nodes.value,
                                 source, counted(static_cast<int>(named), "host")));
  }
  asked.max = std::min(asked.max, static_cast<int>(named));
  if (spec.is_check) asked.min = asked.max;
  spec.narrow_nodes(asked);
  return asked;
}

// An external rendezvous server would not know a secret generated for this job.
FanOut plan_nodes(const JobSpec& spec, const Installation& installation,
                  std::vector<std::string> hosts) {
  FanOut plan{.run = plan_run(spec, installation, environment_variable),
              .order = make_order(spec, installation),
              .last_signal = spec.last_signal};
  const RendezvousConfig& rendezvous = plan.run.agent.rendezvous;
  if (spec.names_endpoint() && (!rendezvous.key.empty() || rendezvous.endpoint.is_loopback()))
    plan.order.secret = rendezvous.key;
  // Node 0 would otherwise host the server, whoever owns the endpoint.
  if (spec.names_endpoint() && hosts.size() > 1 &&
      (rendezvous.endpoint.host != hosts.front() || spec.survives_losses())) {
    plan.order.settings.push_back({"rdzv-backend", {"c10d"}, "the launcher"});
    plan.order.settings.push_back(
        {"rdzv-endpoint", {rendezvous.endpoint.text()}, "--rdzv-endpoint"});
  }
  plan.node_list = {.hosts = std::move(hosts),
                    .launcher_host = plan.run.agent.host,
                    .node_timeout = plan.run.agent.timeouts.node};
  if (spec.survives_losses()) plan.node_list.least_nodes = plan.run.agent.nodes.min;
  plan.node_list.needs_server = plan.node_list.hosts.size() > 1 && !spec.names_endpoint();
  return plan;
}

void name_recorded_job(JobSpec& spec, bool detaches) {
  spec.job_id.set_default({random_hex(4), "random"});
  const std::string& id = spec.job_id.setting().value;
  if (!is_job_name(id) || id == protocol::no_job_id)
    reject(spec.job_id.setting(), "a name of at most 64 letters, digits, dots and dashes");
  if (detaches) spec.stdin_rank.set({"none", "submit"});
}

std::string start_through(const std::vector<Daemon>& daemons, const service::GpuRequest& gpus,
                          bool detaches, FanOut& plan) {
  const std::string& id = plan.run.agent.rendezvous.job_id;
  plan.node_list.detaches = detaches;
  plan.node_list.outlasts_silence = true;
  plan.node_list.how_to_recover =
      fmt::format("`ddprun status {0}` and `ddprun logs {0}` will have the rest", id);
  using Bond = service::Follow::Bond;
  const service::Follow follow{
      .job_id = id, .to_the_end = true, .bond = detaches ? Bond::until_started : Bond::for_life};
  service::Start start{.follow = follow,
                       .user = own_user_name(),
                       .command = plan.run.agent.command_text,
                       .nodes = static_cast<int>(daemons.size()),
                       .gpus = gpus,
                       .launch = random_hex(8),
                       .launcher_timeout = plan.node_list.node_timeout};
  for (const Daemon& daemon : daemons) {
    plan.nodes.at(start.node_rank).transport = daemon_transport(daemon, start);
    ++start.node_rank;
  }
  // A detached launcher will have exited, so the first node writes the report.
  if (detaches && !plan.run.report_file.empty())
    plan.nodes.front().settings.push_back({"report", {plan.run.report_file}, "--report"});
  return start.launch;
}

FanOut plan_hosts(JobSpec& spec, const Installation& installation) {
  std::vector<Host> hosts = read_hosts(spec);
  const protocol::NodeRange nodes =
      count_nodes(spec, hosts.size(), hosts.size(), spec.hosts ? "--hosts" : "--hostfile");
  // The rest are spares.
  if (!spec.survives_losses()) hosts.resize(nodes.max);
  if (spec.detach) name_recorded_job(spec, true);
  spec.job_id.set_default({random_job_id(), "random"});

  std::vector<std::string> names;
  names.reserve(hosts.size());
  for (const Host& host : hosts) names.push_back(host.name);
  FanOut plan = plan_nodes(spec, installation, names);
  plan.node_list.reopens = !spec.detach;
  plan.order.on_one_machine = std::ranges::all_of(hosts, &Host::is_this_machine);
  const bool is_one_host = std::ranges::count(names, names.front()) == std::ssize(names);
  if (spec.names_endpoint() && plan.run.agent.rendezvous.endpoint.is_loopback() && !is_one_host) {
    throw UsageError(
        "the hosts cannot meet on loopback; leave the endpoint out, and ddprun will choose one");
  }

  JobHistory heading = heading_of(plan.run.agent);
  heading.addresses = addresses_of(hosts, static_cast<bool>(spec.detach));
  const auto shipments = std::make_shared<Shipments>(
      installation, spec.sync ? std::optional(list_working_directory(plan.order.program.at(0).text))
                              : std::nullopt);
  const auto only_ddprun = std::make_shared<Shipments>(installation, std::nullopt);
  std::vector<Daemon> logins;
  for (const NodeAddress& node : heading.addresses) {
    // Logins that run side by side share this machine's processors.
    LoginPlan login{node, shipments};
    login.patience +=
        std::min<int>(static_cast<int>(hosts.size()), LaunchController::most_opening) / 10 * 3s;
    const int node_rank = static_cast<int>(plan.nodes.size());
    plan.nodes.push_back({login_transport(login), settings_of(hosts[node_rank], node_rank, spec)});
    plan.daemons.push_back(daemon_at(node, only_ddprun));
    logins.push_back({.login = login});
  }
  if (spec.detach) {
    heading.is_detached = true;
    heading.launch = start_through(logins, {.is_unmanaged = true}, true, plan);
  }
  plan.heading = std::move(heading);
  return plan;
}

std::vector<std::string> srun_words(const SrunCall& call, const Installation& installation,
                                    const std::vector<std::string>& words) {
  std::vector<std::string> command{"srun"};
  command.insert(command.end(), call.options.begin(), call.options.end());
  command.push_back(installation.program);
  for (std::string& word : words_for_tasks(words)) command.push_back(std::move(word));
  return command;
}

FanOut plan_through_srun(const JobSpec& spec, const Installation& installation,
                         const std::optional<SlurmJob>& job, const SrunCall& call,
                         const std::vector<std::string>& words) {
  FanOut plan{.run = plan_run(spec, installation, environment_variable)};
  const std::optional<std::string> srun = find_on_path("srun", environment_variable("PATH"));
  if (!srun) {
    throw UsageError(
        "srun is not on PATH, so the job's other nodes cannot be started; put srun before the "
        "container that runs ddprun, or use --standalone for this node alone");
  }
  Command command{*srun, srun_words(call, installation, words), environment_entries()};
  std::erase_if(command.environment, [&](const std::string& entry) {
    return std::ranges::count(call.unset, entry.substr(0, entry.find('='))) > 0;
  });
  command.environment.insert(command.environment.end(), call.set.begin(), call.set.end());
  plan.node_list = {
      .hosts = {"srun"}, .launcher_host = plan.run.agent.host, .is_self_directed = true};
  plan.nodes = {{srun_transport(command, job)}};
  return plan;
}

}  // namespace ddprun
