#include "rendezvous/coordinator/admission.hpp"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr std::size_t longest_name = 256;

Cause refusal(const std::string& host, std::string problem, std::string advice) {
  Cause cause = rendezvous_cause(std::move(problem), std::move(advice));
  cause.host = host;
  return cause;
}

bool is_impossible(const protocol::ResumeState& resume_state, int most_nodes) {
  constexpr int most_attempts = 1'000'000'000;
  if (resume_state.attempt > most_attempts || resume_state.restarts > resume_state.attempt + 1)
    return true;
  if (!resume_state.held) return false;
  const protocol::Assignment& held = *resume_state.held;
  return held.node_count > most_nodes || held.node_rank >= held.node_count || held.workers < 1 ||
         held.workers > protocol::max_workers_per_node ||
         held.first_rank > held.world_size - held.workers;
}

}  // namespace

bool is_malformed(const protocol::Join& join) {
  const auto too_long = [](const std::string& name) { return name.size() > longest_name; };
  constexpr std::size_t most_codes = 255;
  constexpr int highest_port = 65535;
  const int workers = join.workers.value_or(1);
  return join.token.empty() || join.host.empty() || too_long(join.token) || too_long(join.host) ||
         join.id.empty() || too_long(join.id) || too_long(join.store_secret) ||
         too_long(join.vote_secret) || join.contact.vote_port > highest_port ||
         too_long(join.role) || too_long(join.contact.dialed_address) ||
         too_long(join.contact.advertised_address) || join.terms.nodes.min < 1 ||
         join.terms.nodes.max < join.terms.nodes.min ||
         join.terms.nodes.max > protocol::max_nodes ||
         (!join.node_rank_is_hint && join.node_rank.value_or(0) >= join.terms.nodes.min) ||
         workers < 1 || workers > protocol::max_workers_per_node ||
         std::ssize(join.gpus) > protocol::max_workers_per_node ||
         std::ranges::any_of(join.gpus, too_long) ||
         join.contact.addresses.size() > protocol::max_addresses ||
         std::ranges::any_of(join.contact.addresses, too_long) || too_long(join.run) ||
         too_long(join.terms.program) || join.terms.policy.fatal_codes.size() > most_codes ||
         (join.resume_state &&
          (join.run.empty() || is_impossible(*join.resume_state, join.terms.nodes.max)));
}

std::string node_range_text(protocol::NodeRange nodes) {
  return nodes.min == nodes.max ? std::to_string(nodes.max)
                                : fmt::format("{}:{}", nodes.min, nodes.max);
}

std::optional<Cause> different_settings(const protocol::Join& present,
                                        const protocol::Join& arriving) {
  if (present.terms.nodes == arriving.terms.nodes && present.terms.policy == arriving.terms.policy)
    return std::nullopt;
  const auto settings_of = [](const protocol::JobTerms& node) {
    const std::vector<int>& codes = node.policy.fatal_codes;
    return std::array<std::pair<std::string_view, std::string>, 3>{
        {{"--nnodes", node_range_text(node.nodes)},
         {"--max-restarts", std::to_string(node.policy.max_restarts)},
         {"--no-restart-on", codes.empty() ? "nothing" : number_ranges(codes)}}};
  };
  const auto first = settings_of(present.terms);
  const auto second = settings_of(arriving.terms);
  const auto [ours, theirs] = std::mismatch(first.begin(), first.end() - 1, second.begin());
  return refusal(arriving.host,
                 fmt::format("the nodes disagree on {}: {} says {}, but {} says {}", ours->first,
                             present.host, ours->second, arriving.host, theirs->second),
                 fmt::format("give every node the same {}", ours->first));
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

Cause different_program(const protocol::Join& arriving) {
  return refusal(
      arriving.host,
      fmt::format("{} came with another command than the job on this port runs", arriving.host),
      "give another job its own port; if nodes of one job are meant to differ, give it an "
      "--rdzv-id");
}

Cause different_user(const protocol::Join& arriving) {
  return refusal(
      arriving.host,
      fmt::format("{} runs as another user than the job on this port", arriving.host),
      "give another job its own port; if nodes of one job run as different users, give them the "
      "same --key-file");
}

Cause outside_of_step(const protocol::Join& arriving) {
  return refusal(
      arriving.host,
      fmt::format("{} is not a node of the Slurm job on this port, and cannot show that it runs as "
                  "that job's user",
                  arriving.host),
      "give another job its own port; to join from outside, give every node the same --key-file");
}

Cause lacks_home_secret(const protocol::Join& arriving) {
  return refusal(
      arriving.host,
      fmt::format("{} lacks the secret that the nodes of the job on this port share",
                  arriving.host),
      "give another job its own port; to join this one, copy ~/.local/state/ddprun/secret from one "
      "of its nodes");
}

Cause unproven_program(const protocol::Join& arriving) {
  Cause cause = different_program(arriving);
  cause.advice =
      "give another job its own port; if nodes of one job are meant to differ, give it an "
      "--rdzv-id and a --key-file";
  return cause;
}

Cause job_is_full(int node_count, const protocol::Join& arriving) {
  return refusal(arriving.host,
                 fmt::format("{} is one node too many: the job on this port already has its {}",
                             arriving.host, counted(node_count, "node")),
                 "raise --nnodes on every node; if this is another job, give it its own port");
}

Cause job_runs_elsewhere(const protocol::Join& herald) {
  return rendezvous_cause(
      fmt::format("an earlier job with this command and endpoint still runs, with its server on "
                  "{}, and could not be reached when this one began",
                  printable(herald.host)),
      "start ddprun again to join it; a separate job needs its own --rdzv-id or endpoint");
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
