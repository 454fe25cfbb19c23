// Indexed Jobs, JobSet and LeaderWorkerSet. Kubeflow gives each pod its place in PET_* variables.

#include <algorithm>
#include <sstream>

#include <fmt/core.h>

#include "launcher/options/values.hpp"
#include "launcher/sites/sites.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr const char* secret_folder = "/var/run/secrets/ddprun";

std::string first_label(const std::string& name) { return name.substr(0, name.find('.')); }

// The kubelet writes HOST.SUBDOMAIN.NAMESPACE.svc.DOMAIN into the hosts file of a pod that has a
// subdomain, so this needs no name server. Empty for any other pod.
std::string pods_domain(const Surroundings& here) {
  const std::string label = first_label(here.host);
  if (label != here.host) return here.host.substr(label.size());
  for (const std::string& line :
       split(here.file({"/etc/hosts", "Kubernetes"}).value_or(""), '\n')) {
    std::istringstream words(line.substr(0, line.find('#')));
    for (std::string word; words >> word;) {
      if (word.starts_with(label + ".") && contains(word, ".svc")) return word.substr(label.size());
    }
  }
  return {};
}

// The pods of an Indexed Job have the host names JOB-INDEX.
SitePlace place_in_indexed_job(const Surroundings& here, const Setting& index) {
  const std::string label = first_label(here.host);
  const bool is_named = label.ends_with("-" + index.value);
  const std::string job = is_named ? label.substr(0, label.size() - index.value.size() - 1) : "";
  const auto first_host = [here, index, job] {
    if (job.empty()) {
      throw UsageError(fmt::format(
          "this pod has index {}, but its host name is '{}', as with hostNetwork, so the first "
          "pod's name is unknown; give --rdzv-endpoint JOB-0.SERVICE",
          index.value, here.host));
    }
    const std::string domain = pods_domain(here);
    if (domain.empty()) {
      throw UsageError(
          fmt::format("this pod has no subdomain, so no name leads to {}-0; add a headless "
                      "Service for the Job's pods, and give its name as the pods' subdomain",
                      job));
    }
    return Setting{job + "-0" + domain, "the pod's name"};
  };
  return {.rank = index, .first_host = first_host, .job_id = {job, "the pod's name"}};
}

SitePlace place_in_leaders_group(const Surroundings& here, const Setting& leader) {
  return {.rank = here.need("LWS_WORKER_INDEX", leader),
          .nodes = here.need("LWS_GROUP_SIZE", leader),
          .first_host = [leader] { return leader; },
          .job_id = {first_label(leader.value), leader.source}};
}

// A Secret's volume also has entries of its own, which begin with dots. An optional Secret that
// does not exist has only those.
std::optional<Setting> mounted_key(const Surroundings& here) {
  std::vector<std::string> names = here.folder(secret_folder);
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  if (names.empty()) return std::nullopt;
  if (std::ranges::count(names, "key") == 0) {
    throw UsageError(fmt::format(
        "the Secret at {} has '{}', but no entry named 'key'; make it with: ddprun keygen job.key "
        "&& kubectl create secret generic NAME --from-file=key=job.key",
        secret_folder, std::ranges::min(names)));
  }
  return Setting{fmt::format("{}/key", secret_folder), "the pod's Secret"};
}

}  // namespace

std::optional<Site> find_kubernetes(const Surroundings& here) {
  Site site;
  if (const std::optional<Setting> leader = here.setting("LWS_LEADER_ADDRESS")) {
    site.name = {"Kubernetes, in a LeaderWorkerSet", leader->source};
    site.place = std::bind_front(place_in_leaders_group, here, *leader);
  } else if (const std::optional<Setting> index = here.setting("JOB_COMPLETION_INDEX")) {
    site.name = {"Kubernetes, in an Indexed Job", index->source};
    site.place = std::bind_front(place_in_indexed_job, here, *index);
  } else if (const std::optional<Setting> service = here.setting("KUBERNETES_SERVICE_HOST")) {
    site.name = {"Kubernetes", service->source};
  } else {
    return std::nullopt;
  }
  site.key_file = std::bind_front(mounted_key, here);
  site.warning_without_key = fmt::format(
      "warning: any pod that reaches this one can join the job before it starts; to prevent that, "
      "mount a Secret at {} whose entry 'key' is from ddprun keygen",
      secret_folder);
  site.private_folder = "/var/run/secrets/";
  // Of a pod's 30 s, the rest is for killing the workers and giving the verdict.
  site.shutdown_timeout = {"20", "Kubernetes"};
  site.status_file = {.path = "/dev/termination-log", .most_bytes = 4096};
  site.meeting_advice =
      "check that every pod is running, and that a headless Service with publishNotReadyAddresses "
      "selects them and is named as their subdomain";
  site.replaces_nodes = true;
  return site;
}

}  // namespace ddprun
