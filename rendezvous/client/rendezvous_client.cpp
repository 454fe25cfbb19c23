#include "rendezvous/client/rendezvous_client.hpp"

#include <algorithm>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/client/node_check.hpp"
#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/net/background.hpp"
#include "rendezvous/net/interfaces.hpp"
#include "rendezvous/net/port_holder.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

using Hosting = RendezvousConfig::Hosting;

constexpr Duration dial_timeout = 3s;
constexpr Duration first_retry = 4ms;
constexpr Duration slowest_retry = 200ms;
// How long whatever holds the endpoint's port gets to answer as a rendezvous server. Another
// ddprun gets longer, because it may be tearing down the previous job.
constexpr Duration stranger_on_port = 2s;
constexpr Duration ddprun_on_port = 10s;
// The same, for one of several ports that the server may be on.
constexpr Duration stranger_on_spare_port = 1s;

Cause port_in_use(int port, const std::optional<net::PortHolder>& holder) {
  return rendezvous_cause(
      fmt::format(
          "port {} is already in use on {} by {}", port, net::host_name(),
          holder ? fmt::format("{} (pid {})", holder->name, holder->pid) : "another program"),
      "choose another port with --master-port or --rdzv-endpoint, or end that program");
}

}  // namespace

Cause port_cause(int port, const std::error_code& error) {
  if (error == std::errc::address_in_use) return port_in_use(port, net::find_port_holder(port));
  return rendezvous_cause(
      fmt::format("cannot listen on port {} on {}: {}", port, net::host_name(), error.message()),
      "choose a port above 1023 with --master-port or --rdzv-endpoint");
}

RendezvousClient::RendezvousClient(net::EventLoop& loop, RendezvousConfig plan,
                                   RejectionLog& rejections, Handlers handlers)
    : loop_(loop),
      plan_(std::move(plan)),
      rejections_(rejections),
      handlers_(std::move(handlers)),
      retry_(loop),
      jitter_(Clock::now().time_since_epoch().count()),
      port_check_(loop) {}

void RendezvousClient::open() {
  if (plan_.hosting == Hosting::alone) start_server();
  connect();
}

RendezvousServer& RendezvousClient::server() {
  if (!server_) {
    server_ = std::make_unique<RendezvousServer>(
        loop_, std::nullopt, rejections_,
        RendezvousServer::Handlers{std::bind_front(&RendezvousClient::identify, this),
                                   handlers_.on_notice,
                                   std::bind_front(&RendezvousClient::on_canvass, this),
                                   std::bind_front(&RendezvousClient::on_visitor, this)});
  }
  return *server_;
}

void RendezvousClient::admit_agents(PortMultiplexer& port) {
  port.admit_agents([this](std::unique_ptr<net::Stream> stream,
                           std::string_view bytes) { server().serve(std::move(stream), bytes); },
                    plan_.key);
}

// A job that began at this endpoint may be running on under another server, which will call.
void RendezvousClient::start_server() {
  const bool may_be_replacement = plan_.survives_server && (plan_.hosting == Hosting::always ||
                                                            plan_.hosting == Hosting::if_local);
  const TimePoint wary_until =
      may_be_replacement ? Clock::now() + timing::listen_for_job : TimePoint();
  node_check_.emplace(plan_);
  server().host(JobRegistry(Coordinator(plan_.job_id, false, wary_until)));
}

int RendezvousClient::server_port() const {
  const PortMultiplexer* const port = port_mux_ ? port_mux_.get() : vote_mux_.get();
  return hosts_server() && port != nullptr ? port->port() : 0;
}

void RendezvousClient::send(protocol::Message message, int attempt) {
  if (auto* const join = std::get_if<protocol::Join>(&message)) {
    join->is_searching = is_searching();
    if (!hosts_server()) join->proofs = make_proofs(plan_, *join);
    prepare_to_vote(*join);
    rival_join_ = *join;
    if (hosts_server() && plan_.survives_server) join->vote_secret = random_hex(32);
  }
  if (link_) link_->send(std::move(message), attempt);
}

void RendezvousClient::redial() { retry("no answer"); }

void RendezvousClient::close(const net::Callback& done) {
  lifetime_.renew();
  retry_.cancel();
  port_check_.cancel();
  dial_.reset();
  link_.reset();
  rival_link_.reset();
  calls_.clear();
  herald_.reset();
  if (server_) {
    server_->when_done(done);
  } else {
    done();
  }
}

void RendezvousClient::connect() {
  const bool is_amid_ports = ports_tried_ % (plan_.spare_ports.size() + 1) != 0;
  // The server that this agent was referred to is gone, so it waits for the next to call.
  if (port_mux_ && !hosts_server() && secret_.empty()) start_server();
  if (hosts_server()) {
    auto [near, far] = net::Stream::pair(loop_);
    server_->serve(std::move(far), {});
    attach(std::move(near), {});
  } else if (job_has_started_ || is_amid_ports) {
    host_or_dial();  // with the addresses that worked: a job never depends on DNS again
  } else if (plan_.hosting == Hosting::appointed) {
    while (!try_to_host() && ++ports_tried_ <= plan_.spare_ports.size()) try_next_port();
  } else if (plan_.hosting != Hosting::always || !try_to_host()) {
    resolve_then(&RendezvousClient::host_or_dial);
  }
}

void RendezvousClient::resolve_then(void (RendezvousClient::*next)()) {
  net::run_in_background(
      loop_, lifetime_, [host = plan_.endpoint.host] { return net::resolve(host); },
      [this, next](net::Resolution resolution) {
        resolution_ = std::move(resolution);
        std::vector<std::string>& found = resolution_.addresses;
        if (found.empty() || found.front() == plan_.endpoint.host) {
          found.insert(found.end(), plan_.other_addresses.begin(), plan_.other_addresses.end());
        }
        (this->*next)();
      });
}

void RendezvousClient::host_or_dial() {
  if (resolution_.addresses.empty()) {
    retry(fmt::format("cannot resolve {}: {}", plan_.endpoint.host, resolution_.error));
    return;
  }
  if (plan_.hosting == Hosting::if_local && !job_has_started_ &&
      net::names_this_machine(resolution_.addresses) && try_to_host()) {
    return;
  }
  waits_for_own_machine_ = plan_.hosting == Hosting::elsewhere && !job_has_started_ &&
                           !plan_.endpoint.is_loopback() && plan_.fixed_master_port &&
                           net::names_this_machine(resolution_.addresses);
  dial(resolution_.addresses, plan_.endpoint.port, true);
}

void RendezvousClient::dial(const std::vector<std::string>& addresses, int port, bool is_endpoint) {
  dial_ = std::make_unique<net::Dial>(
      loop_, addresses, port, dial_timeout,
      [this, port, is_endpoint](std::unique_ptr<net::Stream> stream, const std::string& error) {
        if (!stream) {
          retry(error + (waits_for_own_machine_
                             ? "; that address is this machine's, but this is not node rank 0"
                             : ""));
          return;
        }
        linked_to_ = {stream->remote_address(), port};
        if (is_endpoint) resolution_.addresses = {linked_to_.address};
        if (!plan_.key.empty()) stream->secure_as_client(plan_.key);
        if (is_searching())
          port_check_.after(stranger_on_spare_port, [this] { retry("no answer"); });
        attach(std::move(stream), linked_to_.address);
      });
}

// False if the port is taken, which is fine if a server took it.
bool RendezvousClient::try_to_host() {
  try {
    port_mux_ = std::make_unique<PortMultiplexer>(
        net::Listener::tcp(loop_, plan_.listen_address(), plan_.endpoint.port), rejections_);
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::address_in_use) {
      fail(port_cause(plan_.endpoint.port, error.code()));
      return true;
    }
    if (!port_taken_since_) {
      port_taken_since_ = Clock::now();
      port_check_.after(stranger_on_port, [this] { name_port_holder(); });
    }
    return false;
  }
  start_server();
  admit_agents(*port_mux_);
  if (plan_.hosting == Hosting::always) resolve_then(&RendezvousClient::consider_rival);
  connect();
  return true;
}

void RendezvousClient::attach(std::unique_ptr<net::Stream> stream,
                              const std::string& dialed_address) {
  link_ = std::make_unique<ServerLink>(
      std::move(stream), plan_.job_id,
      ServerLink::Handlers{
          .on_message = [this](protocol::Message message) { on_message(std::move(message)); },
          .on_closed = [this](const std::string& reason) { on_closed(reason); },
          .on_junk = [this](const protocol::ProtocolError& error) { on_junk(error); }});
  handlers_.on_connected(dialed_address);
}

void RendezvousClient::on_message(protocol::Message message) {
  if (keeps_to_itself(message)) return;
  retry_delay_ = 0s;
  port_taken_since_.reset();
  port_check_.cancel();
  const auto* const waiting = std::get_if<protocol::Waiting>(&message);
  job_has_started_ = job_has_started_ || std::holds_alternative<protocol::Assignment>(message) ||
                     std::holds_alternative<protocol::Restart>(message) ||
                     (waiting != nullptr && !waiting->run.empty());
  handlers_.on_message(std::move(message));
}

void RendezvousClient::on_closed(const std::string& reason) {
  if (reason != net::Stream::key_refused || job_has_started_ || is_searching()) {
    retry(reason);
    return;
  }
  fail(rendezvous_cause(
      fmt::format("what answers at {} does not have this node's key", plan_.endpoint.text()),
      "give every node and the server the same --key-file"));
}

void RendezvousClient::on_junk(const protocol::ProtocolError& error) {
  const auto* const mismatch = dynamic_cast<const protocol::VersionMismatch*>(&error);
  if (job_has_started_ || is_searching() || (port_taken_since_ && mismatch == nullptr)) {
    retry(error.what());
  } else if (mismatch != nullptr) {
    fail(different_version(mismatch->theirs(), protocol::version, net::host_name()));
  } else {
    fail(rendezvous_cause(
        fmt::format("what answers at {} is not a ddprun rendezvous server", plan_.endpoint.text()),
        "check the endpoint, and that no other program holds its port"));
  }
}

void RendezvousClient::try_next_port() {
  std::swap(plan_.endpoint.port, plan_.spare_ports.front());
  std::ranges::rotate(plan_.spare_ports, plan_.spare_ports.begin() + 1);
}

void RendezvousClient::retry(const std::string& reason) {
  const std::string& shown = is_searching() ? first_ports_reason_ : reason;
  if (is_searching()) {
    const std::size_t ports = plan_.spare_ports.size() + 1;
    if (ports_tried_ % ports == 0) first_ports_reason_ = reason;
    port_check_.cancel();
    try_next_port();
    if (++ports_tried_ % ports != 0) {
      retry_.after(0s, [this] { connect(); });
      if (std::exchange(link_, nullptr)) handlers_.on_disconnected(shown);
      return;
    }
  }
  link_.reset();
  if (!secret_.empty() && !hosts_server()) {
    dial_.reset();
    handlers_.on_disconnected(shown);
    return;
  }
  // Jitter keeps thousands of agents from returning in step.
  retry_.after(retry_delay_ * std::uniform_int_distribution(50, 150)(jitter_) / 100,
               [this] { connect(); });
  retry_delay_ = std::clamp(retry_delay_ * 2, first_retry, slowest_retry);
  handlers_.on_disconnected(shown);
}

void RendezvousClient::name_port_holder() {
  const int port = plan_.endpoint.port;
  net::run_in_background(
      loop_, lifetime_, [port] { return net::find_port_holder(port); },
      [this, port](const std::optional<net::PortHolder>& holder) {
        if (!port_taken_since_) return;
        const TimePoint deadline = *port_taken_since_ + ddprun_on_port;
        if (holder && holder->name == "ddprun" && Clock::now() < deadline) {
          port_check_.at(deadline, [this] { name_port_holder(); });
        } else {
          fail(port_in_use(port, holder));
        }
      });
}

void RendezvousClient::fail(Cause cause) {
  link_.reset();
  handlers_.on_fault(std::move(cause));
}

void RendezvousClient::consider_rival() {
  if (resolution_.addresses.empty() || net::names_this_machine(resolution_.addresses)) return;
  handlers_.on_notice(
      fmt::format("this is node rank 0, but {} is not one of its addresses; that works only if "
                  "NAT or a service forwards it here, or `ddprun rendezvous` runs there",
                  plan_.endpoint.host));
  seek_rival();
}

// Another node 0 answers with a verdict, and a standalone server with anything else.
void RendezvousClient::on_rivals_answer(protocol::Message message) {
  if (std::holds_alternative<Verdict>(message)) {
    handlers_.on_message(std::move(message));
    return;
  }
  rival_link_.reset();
  port_mux_.reset();
  stop_serving();
  plan_.hosting = Hosting::elsewhere;
  retry("a standalone server is there");
}

void RendezvousClient::seek_rival() {
  if (job_has_started_ || !rival_join_) return;
  rival_join_->seeking_rival = true;
  rival_join_->proofs = make_proofs(plan_, *rival_join_);
  const auto try_again = [this](const auto&...) {
    rival_link_.reset();
    retry_.after(2 * slowest_retry, [this] { seek_rival(); });
  };
  dial_ = std::make_unique<net::Dial>(
      loop_, resolution_.addresses, plan_.endpoint.port, dial_timeout,
      [this, try_again, join = *rival_join_](std::unique_ptr<net::Stream> stream,
                                             const std::string&) {
        if (!stream) {
          try_again();
          return;
        }
        if (!plan_.key.empty()) stream->secure_as_client(plan_.key);
        rival_link_ = std::make_unique<ServerLink>(
            std::move(stream), plan_.job_id,
            ServerLink::Handlers{
                [this](protocol::Message message) { on_rivals_answer(std::move(message)); },
                try_again, try_again});
        rival_link_->send(join);
      });
}

}  // namespace ddprun
