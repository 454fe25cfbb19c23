#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ddprun::net {

// One address of an interface. Gloo and NCCL both use an interface's first.
struct Interface {
  std::string name;
  std::string address;
  bool is_running = true;
};

// In the kernel's order, with all IPv4 addresses before IPv6.
std::vector<Interface> list_interfaces();

// Whether the name is one that container and VM tools give to networks that end at this machine.
bool is_container_network(std::string_view name);

// Whether this machine is the one that a name with these addresses stands for.
bool names_this_machine(const std::vector<std::string>& addresses);

}  // namespace ddprun::net
