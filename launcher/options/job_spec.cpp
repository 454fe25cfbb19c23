#include "launcher/options/job_spec.hpp"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "rendezvous/base/text.hpp"
#include "rendezvous/coordinator/admission.hpp"

namespace ddprun {
namespace {

constexpr Choices<bool, 10> truths{{{"1", true},
                                    {"true", true},
                                    {"t", true},
                                    {"yes", true},
                                    {"y", true},
                                    {"0", false},
                                    {"false", false},
                                    {"f", false},
                                    {"no", false},
                                    {"n", false}}};

std::string refuse_plug_in(const Setting& setting, std::string_view usual,
                           std::string_view instead) {
  if (setting.value == usual) return setting.value;
  throw UsageError(fmt::format("{} {} is a Python plug-in, which ddprun cannot load; use {}",
                               setting.source, setting.value, instead));
}

}  // namespace

WorkerCount read_worker_count(const Setting& setting) {
  if (setting.value == "gpu") return {WorkerCount::Kind::per_gpu};
  if (setting.value == "cpu") return {WorkerCount::Kind::per_cpu};
  if (setting.value == "auto") return {WorkerCount::Kind::automatic};
  if (setting.value == "xpu")
    throw UsageError(
        "ddprun counts only NVIDIA and AMD GPUs; give --nproc-per-node the number of XPUs");
  const int number = parse_number<int>(trim(setting.value)).value_or(0);
  if (number < 1 || number > protocol::max_workers_per_node) {
    reject(setting,
           fmt::format("a number from 1 to {}, gpu, cpu or auto", protocol::max_workers_per_node));
  }
  return {.number = number};
}

RendezvousConf read_rendezvous_conf(const Setting& setting) {
  constexpr auto without_effect = std::to_array<std::string_view>(
      {"close_timeout", "heartbeat_timeout", "read_timeout", "store_type", "rank"});
  RendezvousConf conf;
  Duration keep_alive_interval = 5s;
  int keep_alive_attempts = 3;
  for (const auto& [key, entry] : read_pairs(setting)) {
    if (key == "timeout") {
      conf.static_timeout = entry;
    } else if (key == "join_timeout") {
      conf.join_timeout = read_timeout(entry);
    } else if (key == "last_call_timeout") {
      conf.last_call = read_grace(entry);
    } else if (key == "keep_alive_interval") {
      keep_alive_interval = std::min<Duration>(read_timeout(entry), 24h);
    } else if (key == "keep_alive_max_attempt") {
      keep_alive_attempts = read_integer(entry, 1, 1000);
    } else if (key == "is_host") {
      conf.is_host = read_choice<truths>({lowercase(entry.value), entry.source});
    } else if (key == "store_type" && entry.value != "tcp") {
      throw UsageError(
          "ddprun's nodes meet over TCP; drop store_type, and give --rdzv-endpoint HOST:PORT");
    } else if (std::ranges::count(without_effect, key) == 0) {
      conf.unknown.push_back(entry.source);
    }
  }
  conf.keep_alive = keep_alive_interval * keep_alive_attempts;
  return conf;
}

RendezvousBackend read_backend(const Setting& setting) {
  if (!setting.value.starts_with("etcd")) return read_choice<backends>(setting);
  throw UsageError(fmt::format(
      "ddprun has its own rendezvous server and cannot use {}; use --rdzv-backend c10d, with one "
      "of the job's nodes as --rdzv-endpoint",
      setting.value));
}

net::Endpoint read_rendezvous_endpoint(const Setting& setting) {
  return read_endpoint(setting, no_port);
}

std::string read_job_id(const Setting& setting) {
  if (setting.value != printable(setting.value, protocol::max_job_id_bytes))
    reject(setting, fmt::format("printable text of at most {} bytes", protocol::max_job_id_bytes));
  return setting.value;
}

std::string read_role(const Setting& setting) {
  constexpr std::size_t longest = 256;
  if (setting.value != printable(setting.value, longest))
    reject(setting, "a short, printable name");
  return setting.value;
}

std::optional<int> read_stdin_rank(const Setting& setting) {
  const std::optional<int> rank = parse_number<int>(setting.value);
  if (rank < 0 && setting.value != "none") reject(setting, "a rank or none");
  return rank;
}

std::string read_logs_specs(const Setting& setting) {
  return refuse_plug_in(setting, "default", "--log-dir, --redirects and --tee");
}

std::string read_event_log_handler(const Setting& setting) {
  return refuse_plug_in(setting, "null", "--report FILE");
}

void JobSpec::narrow_nodes(protocol::NodeRange range) {
  nodes.set({node_range_text(range), nodes.setting().source});
}

bool JobSpec::survives_losses() const {
  if (is_check) return false;
  return nodes ? nodes->max > 1 && protocol::may_restart(*nodes, restart_policy())
               : *max_restarts > 0;
}

}  // namespace ddprun
