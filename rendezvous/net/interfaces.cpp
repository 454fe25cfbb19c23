#include "rendezvous/net/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <memory>

#include "rendezvous/net/address.hpp"

namespace ddprun::net {

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::string address = entry->ifa_addr == nullptr ? "" : numeric_text(*entry->ifa_addr);
    if (address.empty()) continue;
    interfaces.push_back(
        {entry->ifa_name, std::move(address), (entry->ifa_flags & IFF_RUNNING) != 0});
  }
  return interfaces;
}

bool is_container_network(std::string_view name) {
  constexpr std::array prefixes{"br-", "cni", "docker", "lxc", "lxd", "podman", "veth", "virbr"};
  return std::ranges::any_of(prefixes,
                             [&](const char* prefix) { return name.starts_with(prefix); });
}

bool names_this_machine(const std::vector<std::string>& addresses) {
  if (std::ranges::all_of(addresses, is_local)) return true;
  // Dynamic DNS may list a host's docker address too, and every other host has the same one.
  const std::vector<Interface> interfaces = list_interfaces();
  return std::ranges::any_of(addresses, [&](const std::string& address) {
    const auto owner = std::ranges::find(interfaces, address, &Interface::address);
    return is_local(address) && (owner == interfaces.end() || !is_container_network(owner->name));
  });
}

}  // namespace ddprun::net
