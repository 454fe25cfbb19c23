#pragma once

#include <string>
#include <string_view>
#include <vector>

// Addresses are passed around as numeric text: "10.0.0.1" or "fd00::1", never with brackets.
namespace ddprun::net {

struct Endpoint {
  std::string host;  // a name or an address
  int port = 0;

  // "host:port", or "[address]:port" for IPv6.
  std::string text() const;
};

bool is_loopback(std::string_view address);

// Whether this machine owns the address.
bool is_local(const std::string& address);

struct Resolution {
  std::vector<std::string> addresses;
  std::string error;  // set if there are none
};

// May block for as long as DNS takes.
Resolution resolve(const std::string& host);

std::string host_name();

}  // namespace ddprun::net
