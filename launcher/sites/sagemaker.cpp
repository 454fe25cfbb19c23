// SageMaker's training jobs. Only images with its training toolkit have the SM_* variables.

#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "launcher/options/usage_error.hpp"
#include "launcher/options/user_file.hpp"
#include "launcher/sites/sites.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/framing.hpp"

namespace ddprun {
namespace {

constexpr const char* resource_file = "/opt/ml/input/config/resourceconfig.json";

struct Resources {
  std::string source;
  std::vector<std::string> hosts;
  std::string own_host;
  std::string interface;
};

nlohmann::json parse_shallow(const std::string& text, const std::string& source) {
  return nlohmann::json::parse(text, [&](int depth, auto, const auto&) {
    if (depth > protocol::max_json_depth) throw UsageError(source + " is nested too deeply");
    return true;
  });
}

// A cluster of several kinds of instance has a group for each, which do different work.
Resources resources_in_file(const std::string& bytes) {
  const nlohmann::json all = parse_shallow(as_plain_lines(bytes, resource_file), resource_file);
  Resources resources{"resourceconfig.json", all.at("hosts"), all.at("current_host"),
                      all.value("network_interface_name", "")};
  for (const nlohmann::json& group : all.value("instance_groups", nlohmann::json::array())) {
    std::vector<std::string> hosts = group.at("hosts");
    // Only the whole cluster's list is promised to be sorted.
    std::ranges::sort(hosts);
    if (std::ranges::count(hosts, resources.own_host) > 0) resources.hosts = std::move(hosts);
  }
  return resources;
}

Resources read_resources(const Surroundings& here, const Setting& because) {
  const std::optional<std::string> bytes = here.file({resource_file, "SageMaker"});
  try {
    if (bytes) return resources_in_file(*bytes);
    return {"SM_HOSTS", parse_shallow(here.need("SM_HOSTS", because).value, "SM_HOSTS"),
            here.need("SM_CURRENT_HOST", because).value,
            here.variable("SM_NETWORK_INTERFACE_NAME").value_or("")};
  } catch (const nlohmann::json::exception& error) {
    // "[json.exception.out_of_range.403] key 'hosts' not found"
    const std::string_view what = error.what();
    throw UsageError(
        fmt::format("{} is not as SageMaker writes it: {}; --standalone runs this node alone",
                    bytes ? resource_file : "SM_HOSTS", what.substr(what.find(' ') + 1)));
  }
}

SitePlace place_in_training_job(const Surroundings& here, const Setting& because) {
  const Resources resources = read_resources(here, because);
  const std::vector<std::string>& hosts = resources.hosts;
  const auto own = std::ranges::find(hosts, resources.own_host);
  if (own == hosts.end()) {
    throw UsageError(fmt::format("this node is '{}', which is not among the hosts in {}",
                                 printable(resources.own_host, 100), resources.source));
  }
  SitePlace place{
      .rank = Setting{std::to_string(own - hosts.begin()), resources.source},
      .nodes = Setting{std::to_string(hosts.size()), resources.source},
      .first_host = [first = Setting{hosts.front(), resources.source}] { return first; },
      .job_id = here.setting("TRAINING_JOB_NAME").value_or(Setting())};
  if (!resources.interface.empty()) {
    place.variables = {"GLOO_SOCKET_IFNAME=" + resources.interface,
                       "NCCL_SOCKET_IFNAME=" + resources.interface};
  }
  return place;
}

}  // namespace

std::optional<Site> find_sagemaker(const Surroundings& here) {
  std::optional<Setting> sign = here.setting("SM_HOSTS");
  if (!sign && std::ranges::count(here.folder("/opt/ml/input/config"), "resourceconfig.json") > 0)
    sign = {resource_file, "resourceconfig.json"};
  if (!sign) return std::nullopt;
  // SIGKILL comes 120 s after SIGTERM.
  return Site{.name = {"SageMaker", sign->source},
              .place = std::bind_front(place_in_training_job, here, *sign),
              .shutdown_timeout = Setting{"100", "SageMaker"},
              .status_file = StatusFile{
                  .path = "/opt/ml/output/failure", .most_bytes = 1024, .is_failure_file = true}};
}

}  // namespace ddprun
