#pragma once

#include <optional>
#include <string>

namespace ddprun::net {

struct PortHolder {
  int pid = 0;
  std::string name;
};

// The process that has this TCP port, if it is one that this user may look at. Reads all of /proc.
std::optional<PortHolder> find_port_holder(int port);

}  // namespace ddprun::net
