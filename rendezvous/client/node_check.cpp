#include "rendezvous/client/node_check.hpp"

#include <unistd.h>

#include <fmt/core.h>

#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/net/munge.hpp"
#include "rendezvous/net/tls.hpp"

namespace ddprun {
namespace {

// A node that searches several ports sends its proofs to whoever listens on each. Signing the port
// too stops that listener from replaying them to the real server.
std::string claim_text(const RendezvousConfig& plan, const protocol::Join& join) {
  if (join.is_herald) return fmt::format("ddprun server at {}", join.contact.vote_port);
  return fmt::format("ddprun node {} at {}", join.token,
                     plan.spare_ports.empty() ? 0 : plan.endpoint.port);
}

std::string home_proof(const RendezvousConfig& plan, const protocol::Join& join) {
  try {
    return plan.home_secret.empty() ? "" : net::sign(plan.home_secret, claim_text(plan, join));
  } catch (const net::TlsError&) {
    return {};
  }
}

}  // namespace

protocol::Proofs make_proofs(const RendezvousConfig& plan, const protocol::Join& join) {
  return {home_proof(plan, join),
          plan.munge_socket ? net::munge_sign(*plan.munge_socket, claim_text(plan, join)) : ""};
}

NodeCheck::NodeCheck(RendezvousConfig plan)
    : plan_(std::move(plan)),
      slurm_vouches_(plan_.step_size > 0 && !make_proofs(plan_, {}).of_munge.empty()) {}

UserCheck NodeCheck::operator()(const net::Stream& link, const protocol::Join& join) {
  if (!plan_.key.empty() || link.remote_address().empty()) return {};
  const std::optional<uid_t> user = link.local_peers_user();
  if (user == geteuid() || has_proof(join)) {
    takes_free_place(join);
    return {};
  }
  // A socket that is closed already has no owner.
  if (user || (net::is_loopback(link.remote_address()) && link.kernel_tells_users()))
    return {.refusal = different_user(join)};
  if (plan_.step_size > 0 && (slurm_vouches_ || !takes_free_place(join)))
    return {.refusal = outside_of_step(join)};
  return {.is_proven = false};
}

bool NodeCheck::has_proof(const protocol::Join& join) const {
  // Compare HMACs of both values, to prevent a timing attack.
  const std::string expected = home_proof(plan_, join);
  if (!expected.empty() &&
      net::sign(plan_.home_secret, expected) == net::sign(plan_.home_secret, join.proofs.of_home))
    return true;
  return plan_.munge_socket &&
         net::munge_confirms(*plan_.munge_socket, join.proofs.of_munge, claim_text(plan_, join));
}

// A job that cannot restart takes no latecomers anyway, and its nodes do not name their places.
bool NodeCheck::takes_free_place(const protocol::Join& join) {
  if (!join.console_rank) return !join.terms.may_restart();
  return *join.console_rank < plan_.step_size &&
         places_.try_emplace(*join.console_rank, join.token).first->second == join.token;
}

}  // namespace ddprun
