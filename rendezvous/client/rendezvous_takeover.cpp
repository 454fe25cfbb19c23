// The part of a RendezvousClient that carries an election's messages, and serves after winning one.

#include <algorithm>
#include <system_error>
#include <utility>

#include "rendezvous/client/node_check.hpp"
#include "rendezvous/client/rendezvous_client.hpp"
#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/net/background.hpp"
#include "rendezvous/net/tls.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

template <class Signed>
std::string signature_of(const std::string& secret, Signed message) {
  message.signature.clear();
  return net::sign(secret, protocol::encode(protocol::Envelope{.message = std::move(message)}));
}

// Compares HMACs of both values, to prevent a timing attack.
bool is_same_signature(const std::string& secret, const std::string& one,
                       const std::string& other) {
  return net::sign(secret, one) == net::sign(secret, other);
}

template <class Signed>
bool is_signed(const std::string& secret, const Signed& message) {
  return !secret.empty() &&
         is_same_signature(secret, message.signature, signature_of(secret, message));
}

std::string members_proof(const std::string& secret, const protocol::Join& join) {
  return net::sign(secret, "ddprun member " + join.token);
}

// A firewall can feign a refused connection, but not that a port of this machine is free.
bool is_vacant(net::EventLoop& loop, const protocol::Voter& voter) {
  try {
    return net::is_local(voter.address) && net::Listener::tcp(loop, voter.address, voter.port);
  } catch (const std::system_error&) {
    return false;
  }
}

}  // namespace

// Without OpenSSL or a port, the node only has no vote.
void RendezvousClient::prepare_to_vote(protocol::Join& join) {
  own_id_ = join.id;
  own_host_ = join.host;
  own_program_ = join.terms.program;
  if (!plan_.survives_server) return;
  join.found_gone = found_gone_;
  try {
    net::load_tls();
    if (!port_mux_ && !vote_mux_) {
      vote_mux_ = std::make_unique<PortMultiplexer>(
          net::Listener::tcp(loop_, plan_.listen_address(), 0), rejections_);
      admit_agents(*vote_mux_);
    }
  } catch (const std::runtime_error&) {
    return;
  }
  join.contact.vote_port = (port_mux_ ? port_mux_ : vote_mux_)->port();
  if (!secret_.empty()) join.proofs.of_job = members_proof(secret_, join);
}

UserCheck RendezvousClient::identify(const net::Stream& link, const protocol::Join& join) {
  if (!node_check_) node_check_.emplace(plan_);
  UserCheck check = (*node_check_)(link, join);
  if (!was_elected_ || (check.is_proven && !check.refusal)) return check;
  if (is_same_signature(secret_, join.proofs.of_job, members_proof(secret_, join)))
    return {.is_proven = false, .is_member = true};
  // Every place in the Slurm step was taken under the old server.
  if (plan_.step_size > 0 && !check.refusal) check.refusal = outside_of_step(join);
  return check;
}

void RendezvousClient::call(const protocol::Voter& voter, protocol::Canvass canvass) {
  canvass.signature = signature_of(secret_, canvass);
  const auto place = calls_.emplace(calls_.end());
  place->emplace(loop_, plan_, std::vector{voter.address}, voter.port, std::move(canvass),
                 [this, place, voter](std::optional<protocol::Message> answer) {
                   calls_.erase(place);
                   auto* const ballot = answer ? std::get_if<protocol::Ballot>(&*answer) : nullptr;
                   if (ballot == nullptr) {
                     look_for_replacement(voter);
                     // An address that floats, or that every node holds for a service, is local
                     // here too. A server asks only nodes that it sees at the voter's address.
                     const bool is_here = link_ || voter.host == own_host_;
                     handlers_.on_answer(voter, std::nullopt, is_here && is_vacant(loop_, voter));
                   } else if (is_signed(secret_, *ballot)) {
                     handlers_.on_answer(voter, std::move(*ballot), false);
                   } else {
                     handlers_.on_answer(voter, protocol::Ballot{.from = ballot->from}, false);
                   }
                 });
}

// A server whose name now leads elsewhere counts as one whose address a replacement has taken.
void RendezvousClient::look_for_replacement(const protocol::Voter& voter) {
  if (!plan_.hands_names_on || link_ || voter.id != last_server_.id ||
      Clock::now() < next_look_up_ || std::ranges::count(resolution_.addresses, voter.address) == 0)
    return;
  next_look_up_ = Clock::now() + timing::call;
  net::run_in_background(
      loop_, lifetime_, [host = plan_.endpoint.host] { return net::resolve(host); },
      [this, voter](const net::Resolution& found) {
        if (link_ || found.addresses.empty() ||
            std::ranges::count(found.addresses, voter.address) > 0)
          return;
        handlers_.on_answer(voter, protocol::Ballot{.from = "a replacement"}, false);
      });
}

// Whoever is not of this job learns only which agent has the port.
void RendezvousClient::on_canvass(std::unique_ptr<net::Stream> caller,
                                  const protocol::Canvass& canvass) {
  caller_ = std::move(caller);
  if (is_signed(secret_, canvass)) {
    handlers_.on_canvass(canvass);
  } else if (!own_id_.empty()) {
    answer({.from = own_id_});
  }
  caller_.reset();
}

void RendezvousClient::answer(protocol::Ballot ballot) {
  if (!caller_) return;
  if (!ballot.to.empty()) ballot.signature = signature_of(secret_, ballot);
  caller_->write(protocol::encode(protocol::Envelope{plan_.job_id, 0, std::move(ballot)}));
}

// Answers a node that would join, while this agent hosts no server. If there is none at all, the
// node may be the server's replacement, and able to tell that the server has ended.
std::optional<protocol::Message> RendezvousClient::on_visitor(const net::Stream& link,
                                                              const protocol::Join& join) {
  if (secret_.empty()) return std::nullopt;
  if (link_) return linked_to_;
  const bool has_its_name = plan_.hands_names_on && join.host == last_server_.host;
  if (link.remote_address() != last_server_.address && !has_its_name) return std::nullopt;
  if (join.found_gone != last_server_.id && !has_its_name) return protocol::Inquiry{last_server_};
  const UserCheck check = identify(link, join);
  if (!check.refusal &&
      (check.is_proven || (!is_home_shared_ && join.terms.program == own_program_)))
    handlers_.on_answer(last_server_, protocol::Ballot{.from = join.id}, false);
  return std::nullopt;
}

// Takes from a message what the client needs. True if the agent need not see it.
bool RendezvousClient::keeps_to_itself(const protocol::Message& message) {
  if (!plan_.survives_server) return false;
  if (const auto* const roster = std::get_if<protocol::Roster>(&message)) {
    secret_ = roster->secret;
    last_server_ = roster->server;
    is_home_shared_ = roster->progress.is_home_shared;
  }
  // A standalone server is never taken over.
  if (const auto* const assignment = std::get_if<protocol::Assignment>(&message);
      assignment != nullptr && !assignment->server_node) {
    plan_.survives_server = false;
    vote_mux_.reset();
  }
  const auto* const inquiry = std::get_if<protocol::Inquiry>(&message);
  if (inquiry == nullptr || !secret_.empty()) return false;
  if (is_vacant(loop_, inquiry->voter)) found_gone_ = inquiry->voter.id;
  return true;
}

void RendezvousClient::follow(const net::Endpoint& server) {
  stop_serving();
  lifetime_.renew();
  retry_.cancel();
  port_check_.cancel();
  rival_link_.reset();
  link_.reset();
  dial({server.host}, server.port, false);
}

void RendezvousClient::move_endpoint(const std::vector<std::string>& addresses, int port) {
  if (!secret_.empty() || addresses.empty() || hosts_server()) return;
  plan_.hosting = RendezvousConfig::Hosting::elsewhere;
  plan_.endpoint = {plan_.loopback_only ? plan_.listen_address() : addresses.front(), port};
  if (!plan_.loopback_only) plan_.other_addresses.assign(addresses.begin() + 1, addresses.end());
  plan_.is_endpoint_lasting = false;
  resolution_.addresses = plan_.loopback_only ? std::vector{plan_.endpoint.host} : addresses;
  lifetime_.renew();
  dial_.reset();
  retry("the server has moved");
}

void RendezvousClient::take_over(const Inheritance& inheritance, protocol::Join join) {
  was_elected_ = true;
  retry_.cancel();
  dial_.reset();
  join.wall_clock = wall_clock();
  prepare_to_vote(join);
  server().host(JobRegistry(Coordinator(plan_.job_id, inheritance, join, Clock::now())));
  if (!port_mux_ && plan_.is_endpoint_lasting && plan_.spare_ports.empty())
    herald_.emplace(loop_, plan_, resolution_.addresses, join);
  connect();
}

void RendezvousClient::resign() {
  stop_serving();
  retry("it has resigned");
}

void RendezvousClient::stop_serving() {
  herald_.reset();
  if (server_) server_->stop_hosting();
}

}  // namespace ddprun
