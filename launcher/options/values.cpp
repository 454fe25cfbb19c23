#include "launcher/options/values.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <set>

#include <fmt/core.h>

#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

std::optional<int> integer_within(std::string_view text, int least, int most) {
  const std::optional<int> number = parse_number<int>(trim(text));
  return number >= least && number <= most ? number : std::nullopt;
}

bool is_address(int family, const std::string& text) {
  in6_addr parsed{};
  return inet_pton(family, text.substr(0, text.find('%')).c_str(), &parsed) == 1;
}

std::optional<std::string> host_in(std::string_view text) {
  const bool is_bracketed = text.starts_with('[') && text.ends_with(']');
  const std::string host(is_bracketed ? text.substr(1, text.size() - 2) : text);
  if (is_bracketed || contains(host, ":"))
    return is_address(AF_INET6, host) ? std::optional(host) : std::nullopt;

  constexpr std::size_t longest_name = 253;
  const bool looks_numeric = host.find_first_not_of("0123456789.") == std::string::npos;
  const bool is_name =
      host.size() <= longest_name && std::ranges::all_of(host, [](unsigned char letter) {
        return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_';
      });
  const bool is_valid = looks_numeric ? is_address(AF_INET, host) : is_name;
  return is_valid ? std::optional(host) : std::nullopt;
}

// from_chars would have every launch load libm, for nothing else.
std::optional<double> parse_decimal(std::string_view given) {
  const std::string text = lowercase(given);
  char* end = nullptr;
  errno = 0;
  const double number = std::strtod(text.c_str(), &end);
  if (text.empty() || errno != 0 || end != text.c_str() + text.size() || contains(text, "x"))
    return std::nullopt;
  return number;
}

// "90", "90s", "10m", "2h" or "1d".
std::optional<double> parse_seconds(std::string_view text) {
  constexpr std::array<double, 4> factors{1, 60, 3600, 86400};
  text = trim(text);
  const std::size_t unit =
      text.empty() ? std::string_view::npos : std::string_view("smhd").find(text.back());
  if (unit == std::string_view::npos) return parse_decimal(text);
  const std::optional<double> number = parse_decimal(trim(text.substr(0, text.size() - 1)));
  return number ? std::optional(*number * factors.at(unit)) : std::nullopt;
}

Duration read_seconds(const Setting& setting, bool may_be_zero) {
  // Anything longer means "no limit", and must not overflow a clock.
  constexpr double ten_years = 10 * 365 * 86400.0;
  const std::optional<double> seconds = parse_seconds(setting.value);
  const bool is_valid = seconds > 0 || (may_be_zero && seconds == 0);
  if (!seconds || !is_valid) {
    reject(setting, may_be_zero ? "a number of seconds, or like 10m or 2h"
                                : "a number of seconds above 0, or like 10m or 2h");
  }
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::min(*seconds, ten_years)));
}

}  // namespace

void reject(const Setting& setting, std::string_view expected) {
  throw UsageError(fmt::format("{} must be {}, not '{}'", setting.source, expected, setting.value));
}

int read_integer(const Setting& setting, int least, int most) {
  if (const auto number = integer_within(setting.value, least, most)) return *number;
  reject(setting, fmt::format("a whole number from {} to {}", least, most));
}

Duration read_timeout(const Setting& setting) { return read_seconds(setting, false); }

Duration read_grace(const Setting& setting) { return read_seconds(setting, true); }

std::optional<Duration> read_limit(const Setting& setting) {
  if (setting.value == "off" || parse_seconds(setting.value) == 0) return std::nullopt;
  if (!(parse_seconds(setting.value) > 0))
    reject(setting, "a time like 10m or 2h, a number of seconds, or off");
  return read_timeout(setting);
}

void Switch::set(Setting setting) {
  const std::optional<int> number = parse_number<int>(setting.value);
  if (!number) reject(setting, "0 or 1");
  is_on_ = *number != 0;
  keep(std::move(setting));
}

protocol::NodeRange read_node_range(const Setting& setting) {
  const std::size_t colon = setting.value.find(':');
  const auto least = integer_within(setting.value.substr(0, colon), 1, protocol::max_nodes);
  const auto most = integer_within(setting.value.substr(colon + 1), 1, protocol::max_nodes);
  if (!least || !most || *most < *least) {
    reject(setting, fmt::format("a number of nodes from 1 to {}, or MIN:MAX", protocol::max_nodes));
  }
  return {*least, *most};
}

std::string read_host(const Setting& setting) {
  if (const auto host = host_in(trim(setting.value))) return *host;
  reject(setting, "a host name or an IP address, without a port");
}

net::Endpoint read_endpoint(const Setting& setting, int default_port) {
  const std::string_view text = trim(setting.value);
  if (const auto host = host_in(text)) return {*host, default_port};
  const std::size_t colon = text.rfind(':');
  const auto host = host_in(text.substr(0, colon));
  const auto port = integer_within(text.substr(colon + 1), 0, highest_port);
  if (!host || !port) reject(setting, "HOST, HOST:PORT or [IPV6]:PORT, with a port up to 65535");
  return {*host, *port};
}

StreamSelection read_streams(const Setting& setting) {
  if (const auto mask = integer_within(setting.value, 0, 3)) return {.every_rank = *mask};
  StreamSelection selection;
  for (const std::string& entry : split(setting.value, ',')) {
    const std::size_t colon = entry.find(':');
    const auto local_rank =
        integer_within(entry.substr(0, colon), 0, protocol::max_workers_per_node);
    const auto mask = integer_within(entry.substr(colon + 1), 0, 3);
    if (colon == std::string::npos || !local_rank || !mask) {
      reject(setting, "1 (stdout), 2 (stderr), 3 (both), 0, or LOCAL_RANK:STREAMS as in 0:1,1:3");
    }
    selection.by_local_rank[*local_rank] = *mask;
  }
  return selection;
}

std::set<int> read_local_ranks(const Setting& setting) {
  std::set<int> numbers;
  for (const std::string& entry : split(setting.value, ',')) {
    const auto number = integer_within(entry, 0, protocol::max_workers_per_node);
    if (!number) reject(setting, "local ranks between commas, as in 0,1");
    numbers.insert(*number);
  }
  return numbers;
}

std::vector<int> read_exit_codes(const Setting& setting) {
  constexpr int highest = 255;
  std::set<int> codes;
  for (const std::string& entry : split(setting.value, ',')) {
    const std::size_t dash = entry.find('-');
    const auto first = integer_within(entry.substr(0, dash), 1, highest);
    const auto last = integer_within(entry.substr(dash + 1), first.value_or(1), highest);
    if (!first || !last) reject(setting, "exit codes from 1 to 255, as in 2,70-79");
    for (int code = *first; code <= *last; ++code) codes.insert(code);
  }
  return {codes.begin(), codes.end()};
}

std::string read_modules(const Setting& setting) {
  std::vector<std::string> names;
  for (const std::string& entry : split(setting.value, ',')) {
    const std::string& name = names.emplace_back(trim(entry));
    if (name.empty() || name.starts_with('.') || name.ends_with(".py") ||
        name.find_first_of(" /") != std::string::npos) {
      reject(setting, "Python modules between commas, as in torch,transformers");
    }
  }
  return join(names, ",");
}

std::vector<int> read_signals(const Setting& setting) {
  constexpr std::array uncatchable{SIGKILL, SIGSTOP, SIGCHLD, SIGSEGV,
                                   SIGBUS,  SIGILL,  SIGFPE,  SIGPIPE};
  std::vector<int> signals;
  for (const std::string& entry : split(setting.value, ',')) {
    const std::optional<int> signal = signal_number(trim(entry));
    if (!signal || std::ranges::count(uncatchable, *signal) > 0) {
      reject(setting, "signals that can ask for a stop, between commas, as in SIGTERM,SIGUSR1");
    }
    signals.push_back(*signal);
  }
  return signals;
}

std::vector<std::string> read_texts(const Setting& setting) {
  std::vector<std::string> texts(1);
  for (std::string_view rest = setting.value; !rest.empty(); rest.remove_prefix(1)) {
    const bool is_escaped = rest.starts_with(",,");
    if (is_escaped) rest.remove_prefix(1);
    if (rest.front() == ',' && !is_escaped) {
      texts.emplace_back();
    } else {
      texts.back() += rest.front();
    }
  }
  std::erase(texts, "");
  return texts;
}

std::map<std::string, Setting> read_pairs(const Setting& setting) {
  std::map<std::string, Setting> pairs;
  for (const std::string& entry : split(trim(setting.value), ',')) {
    const std::size_t equals = entry.find('=');
    const std::string key(trim(entry.substr(0, equals)));
    if (equals == std::string::npos || key.empty())
      reject(setting, "KEY=VALUE pairs between commas");
    pairs[key] = {std::string(trim(entry.substr(equals + 1))),
                  fmt::format("{} {}", setting.source, key)};
  }
  return pairs;
}

}  // namespace ddprun
