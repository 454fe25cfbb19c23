#include "launcher/check/profile.hpp"

#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <set>

#include <fmt/core.h>

#include "agent/devices/inventory.hpp"
#include "agent/host/resources.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/net/interfaces.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/protocol/unique_fd.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun::check {
namespace {

// "2 x A, 1 x B".
std::string tally(const std::vector<std::string>& names) {
  std::map<std::string, int> counts;
  for (const std::string& name : names) ++counts[name];
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [name, count] : counts) parts.push_back(fmt::format("{} x {}", count, name));
  return join(parts, ", ");
}

void add_gpus(Profile& profile) {
  const GpuInventory inventory = list_gpus(10s);
  profile.driver = inventory.driver_version;
  profile.cuda = inventory.cuda_version;
  if (!inventory.problem.empty())
    profile.faults.push_back("its GPUs cannot be listed: " + inventory.problem);
  std::vector<std::string> models;
  for (const Gpu& gpu : inventory.gpus) {
    if (gpu.uuid.empty()) {
      profile.faults.push_back(fmt::format("its GPU {} does not answer", models.size()));
    } else if (gpu.ecc_errors > 0) {
      profile.faults.push_back(fmt::format(
          "its GPU {} has had {}", models.size(),
          counted(static_cast<std::int64_t>(gpu.ecc_errors), "uncorrectable ECC error")));
    }
    models.push_back(gpu.model.empty() ? "unknown" : gpu.model);
  }
  profile.gpus = tally(models);
}

std::string describe_interface(const std::string& name) {
  std::string text = name;
  const std::string speed = proc::read_file(fmt::format("/sys/class/net/{}/speed", name));
  if (const auto megabits = parse_number<int>(trim(speed)); megabits > 0)
    text += fmt::format(" {:g} Gbit/s", megabits.value_or(0) / 1000.0);
  ifreq request{};
  name.copy(request.ifr_name, sizeof(request.ifr_name) - 1);
  const UniqueFd any_socket(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (ioctl(any_socket.get(), SIOCGIFMTU, &request) == 0)
    text += fmt::format(" mtu {}", request.ifr_mtu);
  return text;
}

std::string describe_interfaces() {
  std::set<std::string> names;
  for (const net::Interface& interface : net::list_interfaces()) {
    if (interface.is_running && !net::is_loopback(interface.address) &&
        !net::is_link_local(interface.address) && !net::is_container_network(interface.name)) {
      names.insert(interface.name);
    }
  }
  std::vector<std::string> parts;
  std::ranges::transform(names, std::back_inserter(parts), describe_interface);

  std::vector<std::string> ports;
  std::error_code ignored;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", ignored)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", ignored)) {
      const bool is_up = contains(proc::read_file(port.path() / "state"), "ACTIVE");
      ports.push_back(is_up ? "RDMA " + std::string(trim(proc::read_file(port.path() / "rate")))
                            : "RDMA down");
    }
  }
  if (!ports.empty()) parts.push_back(tally(ports));
  return join(parts, ", ");
}

std::string describe_limits(const Resources& resources) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return fmt::format(
      "{}, {} files, {} locked", counted(resources.cpus, "CPU"), files.rlim_cur,
      resources.locked_memory_limit ? size_text(*resources.locked_memory_limit) : "any amount");
}

}  // namespace

Profile profile_machine() {
  const Resources resources = survey_resources();
  Profile profile{.host = net::host_name(),
                  .interfaces = describe_interfaces(),
                  .limits = describe_limits(resources),
                  .shared_memory = resources.shm.size == 0 ? "" : size_text(resources.shm.size)};
  add_gpus(profile);
  return profile;
}

}  // namespace ddprun::check
