#include "launcher/plan/site_plan.hpp"

#include <algorithm>
#include <cstdint>

#include <fmt/core.h>

#include "launcher/options/values.hpp"
#include "launcher/sites/slurm/slurm.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// No other node could find a port that the kernel picks.
bool asks_for_any_port(const JobSpec& spec) {
  const int port = spec.endpoint ? (*spec.endpoint).port : no_port;
  return port == 0 || (port == no_port && spec.master_port.setting().value == "0");
}

bool is_alone(const JobSpec& spec) {
  return spec.standalone || (spec.nodes && spec.nodes->max == 1) || asks_for_any_port(spec);
}

// As in --rdzv-endpoint localhost:0, which is how torchrun's users ask for one node.
bool meets_on_loopback(const JobSpec& spec) {
  if (spec.endpoint) return (*spec.endpoint).is_loopback();
  return spec.master_address && net::Endpoint{*spec.master_address}.is_loopback();
}

// Nodes that meet at the user's endpoint may come from several of the site's jobs, so the site's
// rank is only a wish there.
void meet_at_users_endpoint(JobSpec& spec, const SitePlace& place) {
  if (place.nodes) spec.nodes.set_default(*place.nodes);
  if (place.rank && !spec.node_rank && spec.nodes->max > 1) spec.wished_rank.set(*place.rank);
}

// FNV-1a, because nodes may have different standard libraries.
std::string command_digest(const std::vector<std::string>& program) {
  std::uint32_t hash = 2166136261;
  for (const unsigned char letter : join(program, "\n")) hash = (hash ^ letter) * 16777619;
  return fmt::format("{:08x}", hash);
}

// Returns the port. A scheduler's job may run many commands, which must not be merged. Only the id
// follows from the command: nodes that differ then still meet, and are told so.
int name_job_on_shared_hosts(JobSpec& spec, const Setting& sites_id) {
  const int port = derive_ports({.id = sites_id.value + *spec.job_id}, {}).front();
  spec.is_id_from_command = !spec.job_id;
  spec.job_id.set_default(
      {sites_id.value + (sites_id.value.empty() ? "" : "-") + command_digest(spec.program),
       sites_id.source + (sites_id.source.empty() ? "" : ", ") + "the command"});
  return port;
}

// The user's own is_host wins.
void host_the_server(JobSpec& spec) {
  if ((*spec.rendezvous_conf).is_host.has_value()) return;
  const Setting given = spec.rendezvous_conf.setting();
  spec.rendezvous_conf.set(trim(given.value).empty()
                               ? Setting{"is_host=1", spec.node_rank.setting().source}
                               : Setting{given.value + ",is_host=1", given.source});
}

void meet_at_first_host(JobSpec& spec, const SitePlace& place) {
  if (place.nodes) spec.nodes.set_default(*place.nodes);
  if (spec.nodes->max == 1) return;
  if (place.nodes && spec.nodes->min > read_node_range(*place.nodes).max) {
    throw UsageError(fmt::format("{} is {}, but {} is only {}; lower it or leave it out",
                                 spec.nodes.setting().source, spec.nodes.setting().value,
                                 place.nodes->source, place.nodes->value));
  }
  if (place.rank) spec.node_rank.set_default(*place.rank);
  spec.master_address.set(place.first_host());
  const int port = place.shares_hosts ? name_job_on_shared_hosts(spec, place.job_id) : 29500;
  spec.job_id.set_default(place.job_id);
  spec.master_port.set_default({std::to_string(port), spec.master_address.setting().source});
  // Ranks may then change at a restart, and nodes beyond the size are spares.
  if (!spec.survives_losses()) return;
  spec.backend.set_default({"c10d", "a job that may restart"});
  // The first node's name need not lead to it yet.
  if (spec.node_rank && *spec.node_rank == 0) host_the_server(spec);
}

void choose_sites_key(JobSpec& spec, const Site& site) {
  if (site.key_file && !spec.key_file) {
    if (const std::optional<Setting> file = site.key_file()) spec.key_file.set(*file);
  }
  spec.is_key_private =
      !site.private_folder.empty() && spec.key_file->starts_with(site.private_folder);
  const bool is_first = spec.node_rank ? *spec.node_rank == 0 : *spec.wished_rank == 0;
  if (!spec.key_file && !site.warning_without_key.empty() && spec.names_endpoint() && is_first)
    spec.notes.push_back(site.warning_without_key);
}

}  // namespace

void adopt_site(JobSpec& spec, const Site& site) {
  spec.site.set(site.name);
  spec.status_file = site.status_file;
  spec.meeting_advice = site.meeting_advice;
  spec.shares_threads =
      site.sets_nodes_threads && std::ranges::none_of(spec.variables, [](const std::string& entry) {
        return entry.substr(0, entry.find('=')) == "OMP_NUM_THREADS";
      });
  if (site.shutdown_timeout) spec.shutdown_timeout.set_default(*site.shutdown_timeout);
  spec.last_signal = site.last_signal;
  if (site.last_signal != 0 &&
      std::ranges::count(AgentConfig().stop_signals, site.last_signal) == 0) {
    spec.stop_signals.set_default(
        {AgentConfig().stop_signal_names + "," + signal_name(site.last_signal), site.name.source});
  }
}

std::vector<std::string> take_sites_place(JobSpec& spec, const Site& site) {
  if (is_alone(spec) || meets_on_loopback(spec)) return {};
  spec.is_replaced = site.replaces_nodes;
  const bool is_placed = spec.nodes && spec.node_rank && spec.names_endpoint();
  std::vector<std::string> variables;
  if (site.place && !is_placed) {
    const SitePlace place = site.place();
    (spec.names_endpoint() ? meet_at_users_endpoint : meet_at_first_host)(spec, place);
    if (spec.nodes->max > 1) variables = place.variables;
  }
  if (spec.nodes->max > 1) choose_sites_key(spec, site);
  return variables;
}

bool may_start_allocation(const JobSpec& spec, const Site& site) {
  return site.allocation && !is_alone(spec) && !spec.names_endpoint() && !spec.node_rank;
}

void advise_on_meeting(const RunPlan& plan, Verdict& verdict) {
  if (verdict.succeeded() || verdict.nodes > 0) return;
  Cause& cause = verdict.causes.front();
  const std::string text = cause.headline + join(cause.evidence, "\n");
  if (plan.is_id_from_command && contains(text, "came with job id")) {
    cause.advice =
        "the ids differ because the commands do; give the nodes of one job the same --rdzv-id, "
        "and jobs that run side by side one each, or --standalone";
  } else if (!plan.meeting_advice.empty() &&
             (contains(text, "cannot resolve") || contains(text, "nodes joined within"))) {
    cause.advice = plan.meeting_advice;
  }
}

}  // namespace ddprun
