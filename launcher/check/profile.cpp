#include "launcher/check/profile.hpp"

#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>

#include <fmt/core.h>

#include "agent/accelerators/gpu_health.hpp"
#include "agent/accelerators/vendor.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/resources.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/unique_fd.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/net/interfaces.hpp"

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

std::string describe_models(const GpuInventory& inventory) {
  std::vector<std::string> models;
  models.reserve(inventory.gpus.size());
  for (const Gpu& gpu : inventory.gpus) models.push_back(gpu.model.empty() ? "unknown" : gpu.model);
  return tally(models);
}

std::string describe_nvlinks(const GpuInventory& inventory) {
  std::vector<std::string> counts;
  for (const Gpu& gpu : inventory.gpus) {
    if (const int links = gpu.reading.working_links.value_or(0); links > 0)
      counts.push_back(counted(links, "link"));
  }
  return tally(counts);
}

Fault fault_of(const GpuFault& fault) {
  return {"its " + fault.text, fault.advice, fault.severity != Severity::notice};
}

std::vector<Fault> find_gpu_faults(const GpuInventory& inventory, const GpuInventory& before) {
  if (!inventory.problem.empty())
    return {{"its GPUs cannot be listed: " + inventory.problem, gpu_vendor().driver_advice()}};
  const std::string out_of_service =
      fmt::format("see dmesg and {} there, and take it out of service", gpu_vendor().status_tool());
  std::vector<Fault> faults;
  if (const std::string text = describe_unlisted(inventory); !text.empty())
    faults.push_back({text, out_of_service});
  for (std::size_t index = 0; index < inventory.gpus.size(); ++index) {
    const Gpu& gpu = inventory.gpus[index];
    if (gpu.uuid.empty()) {
      faults.push_back({fmt::format("its GPU {} does not answer", index), out_of_service});
      continue;
    }
    const auto earlier = std::ranges::find(before.gpus, gpu.uuid, &Gpu::uuid);
    const GpuReading last = earlier == before.gpus.end() ? GpuReading() : earlier->reading;
    const int links = std::max(usual_links(gpu, inventory), last.working_links.value_or(0));
    for (const GpuFault& fault :
         gpu_vendor().judge(std::to_string(index), gpu.reading, last, links))
      faults.push_back(fault_of(fault));
    if (const auto errors = static_cast<std::int64_t>(gpu.reading.ecc_errors.value_or(0));
        errors > 0) {
      faults.push_back(
          {fmt::format("its GPU {} has had {}", index, counted(errors, "uncorrectable ECC error")),
           out_of_service});
    }
  }
  return faults;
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

  RdmaPorts all;
  all.look();
  std::vector<std::string> ports;
  for (const auto& [name, port] : all.ports())
    ports.push_back(port.is_active() ? "RDMA " + port.rate : "RDMA down");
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

Profile Machine::profile() {
  const Resources resources = survey_resources();
  ports_ = RdmaPorts(nccl_hca_list());
  Profile profile{.host = net::host_name(),
                  .interfaces = describe_interfaces(),
                  .limits = describe_limits(resources),
                  .shared_memory = resources.shm.size == 0 ? "" : size_text(resources.shm.size),
                  .faults = find_faults(gpu_vendor().list(driver_patience))};
  profile.driver = inventory_.driver_version;
  profile.cuda = inventory_.cuda_version;
  profile.gpus = describe_models(inventory_);
  profile.nvlinks = describe_nvlinks(inventory_);
  profile.has_faulty_driver = !inventory_.problem.empty() ||
                              !describe_unlisted(inventory_).empty() ||
                              std::ranges::any_of(inventory_.gpus, &std::string::empty, &Gpu::uuid);
  for (const auto& [name, port] : ports_.ports()) {
    if (!port.is_active()) continue;
    ++profile.rdma_ports;
    if (port.link_layer == "InfiniBand") ++profile.infiniband_ports;
  }
  return profile;
}

// A driver that has failed once is not waited for again.
std::vector<Fault> Machine::look_again() {
  return find_faults(inventory_.known ? gpu_vendor().list(driver_patience) : inventory_);
}

std::vector<Fault> Machine::find_faults(GpuInventory inventory) {
  std::vector<Fault> faults = find_gpu_faults(inventory, inventory_);
  inventory_ = std::move(inventory);
  for (const GpuFault& fault : ports_.look()) faults.push_back(fault_of(fault));
  return faults;
}

}  // namespace ddprun::check
