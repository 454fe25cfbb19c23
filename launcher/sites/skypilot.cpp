#include <sstream>

#include "launcher/sites/sites.hpp"

namespace ddprun {
namespace {

SitePlace place_in_skypilot_task(const Surroundings& here, const Setting& rank) {
  const auto first_host = [here, rank] {
    Setting head = here.need("SKYPILOT_NODE_IPS", rank);
    std::istringstream(head.value) >> head.value;
    return head;
  };
  return {.rank = rank,
          .nodes = here.need("SKYPILOT_NUM_NODES", rank),
          .first_host = first_host,
          .job_id = here.setting("SKYPILOT_TASK_ID").value_or(Setting()),
          .shares_hosts = true};
}

}  // namespace

std::optional<Site> find_skypilot(const Surroundings& here) {
  const std::optional<Setting> rank = here.setting("SKYPILOT_NODE_RANK");
  if (!rank) return std::nullopt;
  // A pod of SkyPilot's outlives its tasks, and gives them only its Secret.
  const Site pod = find_kubernetes(here).value_or(Site());
  return Site{.name = {"SkyPilot", rank->source},
              .place = std::bind_front(place_in_skypilot_task, here, *rank),
              .key_file = pod.key_file,
              .private_folder = pod.private_folder};
}

}  // namespace ddprun
