#include "launcher/plan/site_plan.hpp"

#include <fmt/core.h>

#include "launcher/options/values.hpp"

namespace ddprun {
namespace {

bool is_alone(const JobSpec& spec) {
  return spec.standalone || (spec.nodes && spec.nodes->max == 1);
}

// Nodes that meet at the user's endpoint may come from several of the site's jobs, so the site's
// rank is only a wish there.
void meet_at_users_endpoint(JobSpec& spec, const SitePlace& place) {
  if (place.nodes) spec.nodes.set_default(*place.nodes);
  if (!spec.node_rank && spec.nodes->max > 1) spec.wished_rank.set(place.rank);
}

void meet_at_first_host(JobSpec& spec, const SitePlace& place) {
  if (place.nodes) spec.nodes.set_default(*place.nodes);
  if (spec.nodes->max == 1) return;
  if (place.nodes && spec.nodes->min > read_node_range(*place.nodes).max) {
    throw UsageError(fmt::format("{} is {}, but {} is only {}; lower it or leave it out",
                                 spec.nodes.setting().source, spec.nodes.setting().value,
                                 place.nodes->source, place.nodes->value));
  }
  spec.node_rank.set_default(place.rank);
  spec.master_address.set(place.first_host());
  spec.master_port.set_default({"29500", spec.master_address.setting().source});
  spec.job_id.set_default(place.job_id);
  // Ranks may then change at a restart, and nodes beyond the size are spares.
  if (spec.survives_losses()) spec.backend.set_default({"c10d", "a job that may restart"});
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
  if (site.shutdown_timeout) spec.shutdown_timeout.set_default(*site.shutdown_timeout);
}

void take_sites_place(JobSpec& spec, const Site& site) {
  if (is_alone(spec)) return;
  const bool is_placed = spec.nodes && spec.node_rank && spec.names_endpoint();
  if (site.place && !is_placed)
    (spec.names_endpoint() ? meet_at_users_endpoint : meet_at_first_host)(spec, site.place());
  if (spec.nodes->max > 1) choose_sites_key(spec, site);
}

}  // namespace ddprun
