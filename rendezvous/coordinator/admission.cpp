#include "rendezvous/coordinator/admission.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "rendezvous/protocol/text.hpp"
#include "rendezvous/verdict/causes.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

constexpr std::size_t longest_name = 256;

Cause refusal(const std::string& host, std::string problem, std::string advice) {
  Cause cause = rendezvous_cause(std::move(problem), std::move(advice));
  cause.host = host;
  return cause;
}

bool is_impossible(const protocol::Assignment& held, int most_nodes) {
  return held.run.empty() || held.run.size() > longest_name || held.node_count > most_nodes ||
         held.node_rank >= held.node_count || held.workers < 1 ||
         held.workers > protocol::max_workers_per_node ||
         held.first_rank > held.world_size - held.workers;
}

}  // namespace

bool is_malformed(const protocol::Join& join) {
  const auto too_long = [](const std::string& name) { return name.size() > longest_name; };
  const int workers = join.workers.value_or(1);
  return join.token.empty() || join.host.empty() || too_long(join.token) || too_long(join.host) ||
         too_long(join.role) || too_long(join.dialed_address) ||
         too_long(join.advertised_address) || join.nodes.min < 1 ||
         join.nodes.max < join.nodes.min || join.nodes.max > protocol::max_nodes ||
         (!join.node_rank_is_hint && join.node_rank.value_or(0) >= join.nodes.min) || workers < 1 ||
         workers > protocol::max_workers_per_node ||
         std::ssize(join.gpus) > protocol::max_workers_per_node ||
         std::ranges::any_of(join.gpus, too_long) ||
         join.addresses.size() > protocol::max_addresses ||
         std::ranges::any_of(join.addresses, too_long) ||
         (join.held && is_impossible(*join.held, join.nodes.max));
}

std::string node_range_text(protocol::NodeRange nodes) {
  return nodes.min == nodes.max ? std::to_string(nodes.max)
                                : fmt::format("{}:{}", nodes.min, nodes.max);
}

Cause different_node_count(const protocol::Join& present, const protocol::Join& arriving) {
  return refusal(
      arriving.host,
      fmt::format("the nodes disagree on --nnodes: {} says {}, but {} says {}", present.host,
                  node_range_text(present.nodes), arriving.host, node_range_text(arriving.nodes)),
      "give every node the same --nnodes");
}

Cause repeated_node_rank(const protocol::Join& present, const protocol::Join& arriving) {
  Cause cause =
      refusal(arriving.host,
              fmt::format("node rank {} is claimed twice, by {} and by {}",
                          arriving.node_rank.value_or(0), present.host, arriving.host),
              "give each node its own --node-rank, or leave the flag out; in a Slurm batch script, "
              "$SLURM_NODEID is 0 unless it is expanded inside srun");
  cause.node_rank = arriving.node_rank;
  return cause;
}

Cause different_job_id(const std::string& job_id, const std::string& other_id,
                       const protocol::Join& arriving) {
  return refusal(arriving.host,
                 fmt::format("{} came with job id '{}', but the job on this port has job id '{}'",
                             arriving.host, printable(other_id, longest_name), job_id),
                 "give all nodes of a job the same --rdzv-id, and each job its own port");
}

Cause different_version(int server_version, int agent_version, const std::string& agent_host) {
  return refusal(agent_host,
                 fmt::format("{} speaks protocol version {}, but the server speaks version {}",
                             agent_host, agent_version, server_version),
                 "install the same release of ddprun on every node");
}

Cause job_is_full(int node_count, const protocol::Join& arriving) {
  return refusal(arriving.host,
                 fmt::format("{} is one node too many: the job on this port already has its {}",
                             arriving.host, counted(node_count, "node")),
                 "raise --nnodes on every node; if this is another job, give it its own port");
}

Cause job_went_on_without(const protocol::Join& returning) {
  Cause cause =
      refusal(returning.host,
              fmt::format("the server no longer knows the job that {} was running", returning.host),
              "the node that hosted it was restarted; start the job again");
  cause.kind = CauseKind::node_lost;
  cause.host = std::nullopt;
  return cause;
}

}  // namespace ddprun
