#include "launcher/plan/rendezvous_plan.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "launcher/options/values.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

using Hosting = RendezvousConfig::Hosting;

constexpr int static_port = 29500;
constexpr int c10d_port = 29400;

protocol::NodeRange node_range(const JobSpec& spec, bool is_static) {
  protocol::NodeRange nodes = *spec.nodes;
  if (spec.standalone && nodes.min > 1 && spec.nodes.is_from_flag())
    throw UsageError("--standalone means one node; drop it, or drop --nnodes");
  if (spec.standalone) return {};
  if (is_static && spec.node_rank) nodes.min = nodes.max;
  return nodes;
}

// Returns the sources of the settings that it used.
std::vector<std::string> choose_endpoint(const JobSpec& spec, bool is_static,
                                         net::Endpoint& endpoint) {
  const bool address_wins =
      spec.master_address &&
      (!spec.endpoint || (spec.master_address.is_from_flag() && !spec.endpoint.is_from_flag()));
  endpoint = {"127.0.0.1", no_port};
  std::vector<std::string> sources;
  if (address_wins) {
    endpoint.host = *spec.master_address;
    sources.push_back(spec.master_address.setting().source);
  } else if (spec.endpoint) {
    endpoint = *spec.endpoint;
    sources.push_back(spec.endpoint.setting().source);
  }
  if (endpoint.port != no_port) return sources;
  endpoint.port = is_static ? static_port : c10d_port;
  if (spec.master_port && (is_static || !spec.endpoint || address_wins)) {
    endpoint.port = *spec.master_port;
    sources.push_back(spec.master_port.setting().source);
  }
  return sources;
}

void apply_rendezvous_conf(const RendezvousConf& conf, bool is_static, AgentConfig& config) {
  protocol::Timeouts& timeouts = config.timeouts;
  timeouts.join = conf.join_timeout.value_or(timeouts.join);
  if (is_static && conf.static_timeout) timeouts.join = read_timeout(*conf.static_timeout);
  timeouts.last_call = conf.last_call.value_or(timeouts.last_call);
  // People raise these to survive a slow network. Nobody who does wants less than our default.
  timeouts.node = std::max(timeouts.node, conf.keep_alive);
  if (conf.is_host && config.rendezvous.hosting != Hosting::alone)
    config.rendezvous.hosting = *conf.is_host ? Hosting::always : Hosting::elsewhere;
  for (const std::string& source : conf.unknown)
    config.notes.push_back(source + " is unknown and has no effect");
}

void choose_node_rank(const JobSpec& spec, AgentConfig& config) {
  if (!spec.node_rank || spec.standalone) return;
  config.node_rank = *spec.node_rank;
  if (!config.node_rank_is_hint && config.node_rank >= config.nodes.max) {
    throw UsageError(fmt::format("{} is {}, but with --nnodes {} node ranks go from 0 to {}",
                                 spec.node_rank.setting().source, *spec.node_rank, config.nodes.max,
                                 config.nodes.max - 1));
  }
}

}  // namespace

void loosen_node_ranks(JobSpec& spec) {
  if (spec.survives_losses()) spec.backend.set({"c10d", "a job that may restart"});
}

std::string random_job_id() {
  const std::string hex = random_hex(16);
  return fmt::format("{}-{}-4{}-a{}-{}", hex.substr(0, 8), hex.substr(8, 4), hex.substr(13, 3),
                     hex.substr(17, 3), hex.substr(20));
}

std::string plan_rendezvous(const JobSpec& spec, AgentConfig& config) {
  const bool is_static = *spec.backend == RendezvousBackend::fixed_ranks && !spec.standalone;
  config.nodes = node_range(spec, is_static);
  config.node_rank_is_hint = !is_static;
  choose_node_rank(spec, config);
  config.advertised_address = *spec.local_address;

  RendezvousConfig& rendezvous = config.rendezvous;
  const std::vector<std::string> sources = choose_endpoint(spec, is_static, rendezvous.endpoint);
  const bool is_named = spec.names_endpoint();
  const bool has_port = spec.master_port || spec.endpoint;
  // No other node could find a port that the kernel picks.
  if (config.nodes.min == 1 && rendezvous.endpoint.port == 0) config.nodes.max = 1;
  if (config.nodes.max == 1) {
    rendezvous.fixed_master_port = is_static && has_port;
    config.advertised_address.clear();
  } else {
    if (rendezvous.endpoint.port == 0)
      throw UsageError("nodes cannot meet on port 0; name a port for them");
    rendezvous.hosting = Hosting::if_local;
    if (is_static && config.node_rank)
      rendezvous.hosting = config.node_rank == 0 ? Hosting::always : Hosting::elsewhere;
    rendezvous.fixed_master_port = is_static;
    rendezvous.survives_server = protocol::may_restart(config.nodes, spec.restart_policy());
    rendezvous.loopback_only = !is_named;
    if (!is_named) {
      config.notes.push_back(fmt::format(
          "meeting at {}, which only this machine can reach; to span machines, give every node "
          "--rdzv-endpoint HOST:PORT",
          rendezvous.endpoint.text()));
    }
  }

  if (spec.wished_rank && config.nodes.max > 1) {
    config.node_rank = *spec.wished_rank;
    config.node_rank_is_hint = true;
  }

  rendezvous.job_id = config.nodes.max == 1 && (spec.standalone || (is_static && !has_port))
                          ? random_job_id()
                          : protocol::no_job_id;
  if (spec.job_id) rendezvous.job_id = *spec.job_id;
  apply_rendezvous_conf(*spec.rendezvous_conf, is_static, config);
  return join(sources, ", ");
}

}  // namespace ddprun
