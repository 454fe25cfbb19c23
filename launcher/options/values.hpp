#pragma once

// Reading the values of settings. Each function throws a UsageError that names the setting's
// source and what it takes.

#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "agent/output/output_options.hpp"
#include "launcher/options/option.hpp"
#include "launcher/options/usage_error.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace ddprun {

inline constexpr int highest_port = 65535;

[[noreturn]] void reject(const Setting& setting, std::string_view expected);

int read_integer(const Setting& setting, int least, int most);

template <int Most = std::numeric_limits<int>::max()>
int read_number(const Setting& setting) {
  return read_integer(setting, 0, Most);
}

// In seconds, or with a unit as in "10m". A grace may be zero, and a limit may be off.
Duration read_timeout(const Setting& setting);
Duration read_grace(const Setting& setting);
std::optional<Duration> read_limit(const Setting& setting);

inline std::string read_text(const Setting& setting) { return setting.value; }

protocol::NodeRange read_node_range(const Setting& setting);

// A name or an address; IPv6 may be in brackets, which are taken off.
std::string read_host(const Setting& setting);

// HOST, HOST:PORT or [IPV6]:PORT.
net::Endpoint read_endpoint(const Setting& setting, int default_port);

StreamSelection read_streams(const Setting& setting);
std::set<int> read_local_ranks(const Setting& setting);
// Sorted, from codes and ranges between commas.
std::vector<int> read_exit_codes(const Setting& setting);
// Names of Python modules between commas.
std::string read_modules(const Setting& setting);
std::vector<int> read_signals(const Setting& setting);

// Texts between commas, in which ",," stands for a comma.
std::vector<std::string> read_texts(const Setting& setting);

// KEY=VALUE pairs between commas.
std::map<std::string, Setting> read_pairs(const Setting& setting);

}  // namespace ddprun
