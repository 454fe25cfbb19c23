#include "launcher/backends/daemon_plan.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "agent/accelerators/vendor.hpp"
#include "launcher/backends/daemon_transport.hpp"
#include "launcher/backends/fan_out_plan.hpp"
#include "launcher/daemon/gpu_grant.hpp"
#include "launcher/options/key_file.hpp"
#include "launcher/options/values.hpp"
#include "launcher/system/account.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {
namespace {

service::GpuRequest gpu_request(const JobSpec& spec, const AgentConfig& config) {
  return {.count = config.workers,
          .wants_none = config.device == DeviceChoice::cpu ||
                        spec.workers->kind == WorkerCount::Kind::per_cpu,
          .insists = config.device == DeviceChoice::cuda,
          .allowed = environment_variable(gpu_vendor().visibility_variable())};
}

// Why that daemon cannot take the job; empty if it can.
std::string objection_of(const Daemon& daemon, const DaemonAnswers& answers,
                         const service::GpuRequest& request) {
  for (const service::Message& message : answers.messages) {
    if (const auto* const offer = std::get_if<service::Offer>(&message)) {
      const std::string refusal = offer->is_pending ? "" : grant_gpus(*offer, request).refusal;
      return refusal.empty() ? "" : daemon.name() + " " + refusal;
    }
  }
  return answers.problem.empty() ? daemon.name() + " made no offer" : answers.problem;
}

// A daemon that is skipped for not answering gets a note; a busy one does not.
std::vector<Daemon> choose_daemons(const std::vector<Daemon>& daemons, protocol::NodeRange nodes,
                                   const service::GpuRequest& request,
                                   std::vector<std::string>& notes) {
  constexpr Duration survey_time = 4s;
  std::vector<Daemon> chosen;
  std::vector<std::string> reasons;
  const auto suffices = [&](const std::vector<DaemonAnswers>& answers) {
    for (std::vector<std::string>* texts : {&reasons, &notes}) texts->clear();
    chosen.clear();
    for (std::size_t at = 0;
         at < daemons.size() && answers[at].is_over && std::ssize(chosen) < nodes.max; ++at) {
      if (!answers[at].problem.empty()) notes.push_back(answers[at].problem);
      if (std::string objection = objection_of(daemons[at], answers[at], request);
          objection.empty()) {
        chosen.push_back(daemons[at]);
      } else {
        reasons.push_back(std::move(objection));
      }
    }
    return std::ssize(chosen) == nodes.max;
  };
  suffices(ask_daemons(daemons, service::Survey{}, survey_time, suffices));
  if (std::ssize(chosen) >= nodes.min) return chosen;
  throw NoNodes(fmt::format("it needs {}, but {} can take it", counted(nodes.min, "node"),
                            chosen.empty() ? "none" : fmt::format("only {}", chosen.size())),
                reasons);
}

}  // namespace

std::vector<Daemon> find_daemons(const ClusterOptions& options, const SiteConfig& config,
                                 const Installation& installation) {
  if (options.hostfile) throw UsageError("a host file is for ssh; name daemons with --hosts");
  const std::vector<net::Endpoint> endpoints =
      options.hosts ? read_daemons(options.hosts.setting()) : config.daemons;
  if (endpoints.empty() && options.hosts) throw UsageError("--hosts: no host is named");
  if (endpoints.empty()) {
    return {{.in_process = own_service(installation.program)}};
  }
  if (!config.key_file)
    throw UsageError("daemons need their key; give --key-file, or \"key_file\" in the config");
  const std::string key = read_key_file(*config.key_file);
  std::vector<Daemon> daemons;
  daemons.reserve(endpoints.size());
  for (const net::Endpoint& endpoint : endpoints) daemons.push_back({endpoint, key});
  return daemons;
}

FanOut plan_daemons(JobSpec& spec, const SiteConfig& config, const Installation& installation,
                    bool detaches) {
  std::vector<Daemon> daemons = find_daemons(spec, config, installation);
  if (daemons.front().in_process && spec.nodes->min > 1) {
    throw UsageError(fmt::format(
        "{} is {}, but no daemons are known; name them with --hosts, or as \"daemons\" in a config",
        spec.nodes.setting().source, spec.nodes.setting().value));
  }
  const protocol::NodeRange nodes =
      spec.hosts ? count_nodes(spec, daemons.size(), daemons.size(), "--hosts")
                 : count_nodes(spec, daemons.size(), 1, "the config");
  name_recorded_job(spec, detaches);
  if (nodes.max > 1) meet_at_sites_server(spec, config);

  const service::GpuRequest gpus =
      gpu_request(spec, plan_run(spec, installation, environment_variable).agent);
  std::vector<std::string> notes;
  // Spares hold their GPUs, so only daemons that the user has named become spares.
  const bool keeps_spares = spec.hosts && spec.survives_losses() && nodes.max > 1;
  const int most = keeps_spares ? static_cast<int>(daemons.size()) : nodes.max;
  if (!spec.dry_run) daemons = choose_daemons(daemons, {nodes.min, most}, gpus, notes);
  daemons.resize(std::min<std::size_t>(daemons.size(), most));
  spec.narrow_nodes({nodes.min, std::min(nodes.max, static_cast<int>(daemons.size()))});

  std::vector<std::string> names;
  names.reserve(daemons.size());
  for (const Daemon& daemon : daemons) names.push_back(daemon.name());
  FanOut plan = plan_nodes(spec, installation, names);
  plan.order.on_one_machine =
      std::ranges::all_of(daemons, [](const Daemon& each) { return each.endpoint.is_loopback(); });
  plan.notes = std::move(notes);
  if (!detaches)
    plan.notes.push_back(fmt::format("job {} runs on {}", *spec.job_id, join(names, ", ")));
  for (std::size_t node = 0; node < daemons.size(); ++node)
    plan.nodes.push_back({.settings = {{"node-rank", {std::to_string(node)}, "its place"}}});
  plan.daemons = daemons;
  start_through(daemons, gpus, detaches, plan);
  return plan;
}

}  // namespace ddprun
