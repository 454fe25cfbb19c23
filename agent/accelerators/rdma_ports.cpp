#include "agent/accelerators/rdma_ports.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include <fmt/core.h>

#include "agent/accelerators/nccl_settings.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// Counters of discards, waits and retries are left out: congestion and a peer's exit raise them.
constexpr std::array link_counters{"link_downed", "link_error_recovery", "symbol_error",
                                   "port_rcv_errors", "local_link_integrity_errors"};

constexpr const char* cable_or_switch =
    "see ibstat there, and check that port's cable and its switch";

// "4: ACTIVE" gives "ACTIVE".
std::string read_word(const std::string& path) {
  const std::string text = proc::read_file(path);
  return printable(trim(text.substr(text.find(':') + 1)), 64);
}

GpuFault port_fault(const RdmaPort& port, const std::string& what, Severity severity,
                    const char* advice = cable_or_switch) {
  const char* const kind = port.link_layer == "InfiniBand" ? "InfiniBand" : "RDMA";
  return {.text = fmt::format("{} port {} {}", kind, port.name, what),
          .advice = advice,
          .severity = severity};
}

// Many machines have ports that were never cabled, or that are switched off, and NCCL passes over
// any that is not active. So only one that was seen to go down is a defect.
std::optional<GpuFault> judge_state(const RdmaPort& port, bool was_active) {
  if (port.is_active() || port.state.empty()) return std::nullopt;
  if (was_active) return port_fault(port, "has gone down", Severity::defect);
  if (port.state == "INIT" || port.state == "ARMED") {
    return port_fault(port, "has a link, but is not active", Severity::notice,
                      "see that a subnet manager runs on its fabric");
  }
  const auto drops = port.errors.find("link_downed");
  if (drops == port.errors.end() || drops->second == 0 || port.physical_state == "Disabled")
    return std::nullopt;
  return port_fault(port, "has had a link, but is down", Severity::notice);
}

}  // namespace

bool is_selected(const std::string& port, std::string_view hca_list) {
  const bool excludes = hca_list.starts_with('^');
  hca_list.remove_prefix(excludes ? 1 : 0);
  const bool is_exact = hca_list.starts_with('=');
  std::vector<std::string> entries = split(hca_list.substr(is_exact ? 1 : 0), ',');
  std::erase(entries, "");
  const std::vector<std::string> own = split(port, ':');
  const auto matches = [&](const std::string& entry) {
    const std::vector<std::string> wanted = split(entry, ':');
    return (is_exact ? own.front() == wanted.front() : own.front().starts_with(wanted.front())) &&
           (wanted.size() < 2 || wanted[1].empty() || wanted[1] == own.back());
  };
  return (entries.empty() || std::ranges::any_of(entries, matches)) != excludes;
}

std::string nccl_hca_list() {
  const bool is_off = parse_number<int>(find_nccl_setting("NCCL_IB_DISABLE").value) > 0 ||
                      lowercase(find_nccl_setting("NCCL_NET").value) == "socket";
  return is_off ? "^" : find_nccl_setting("NCCL_IB_HCA").value;
}

std::string port_report(const std::vector<GpuFault>& faults) {
  std::string lines;
  for (const GpuFault& fault : faults) {
    lines += fmt::format("port {}\t{}\t{}\n", static_cast<int>(fault.severity), fault.text,
                         fault.advice);
  }
  return lines;
}

RdmaPort RdmaPorts::read_port(std::string name, const std::string& path) {
  RdmaPort port{std::move(name), read_word(path + "/state"), read_word(path + "/phys_state"),
                read_word(path + "/link_layer"), read_word(path + "/rate")};
  for (const char* const counter : link_counters) {
    const std::string file = fmt::format("{}/counters/{}", path, counter);
    if (unreadable_.contains(file)) continue;
    // On some adapters, each read that fails adds a line to the kernel's log.
    const std::string text = proc::read_file(file);
    if (text.empty()) unreadable_.insert(file);
    if (const auto total = parse_number<std::uint64_t>(trim(text))) port.errors[counter] = *total;
  }
  return port;
}

std::vector<GpuFault> RdmaPorts::look() {
  std::map<std::string, RdmaPort> before = std::exchange(ports_, {});
  std::error_code ignored;
  for (const auto& device : std::filesystem::directory_iterator(folder_, ignored)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", ignored)) {
      const std::string name = printable(
          fmt::format("{}:{}", device.path().filename().native(), port.path().filename().native()));
      if (is_selected(name, hca_list_)) ports_[name] = read_port(name, port.path());
    }
  }
  // An adapter that has failed may vanish altogether.
  for (const std::string& name : once_active_)
    ports_.try_emplace(name, RdmaPort{name, "DOWN", "", before[name].link_layer});

  std::vector<GpuFault> found;
  for (const auto& [name, port] : ports_) {
    if (port.is_active()) once_active_.insert(name);
    if (std::optional<GpuFault> fault = judge_state(port, once_active_.contains(name))) {
      found.push_back(std::move(*fault));
      continue;
    }
    for (const auto& [counter, total] : before[name].errors) {
      const auto now = port.errors.find(counter);
      if (!port.is_active() || now == port.errors.end() || now->second <= total) continue;
      // A healthy link has the odd symbol error.
      found.push_back(port_fault(port, "has a growing count of " + counter,
                                 counter == "symbol_error" ? Severity::notice : Severity::defect));
    }
  }
  return found;
}

}  // namespace ddprun
