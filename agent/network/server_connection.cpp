#include "agent/network/server_connection.hpp"

#include <optional>
#include <utility>
#include <variant>

#include "agent/network/network_survey.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {

std::string server_name(const AgentConfig& config) {
  const bool is_node_zero = config.node_rank && !config.node_rank_is_hint && *config.node_rank != 0;
  return (is_node_zero ? "node rank 0 at " : "the rendezvous server at ") +
         config.rendezvous.endpoint.text();
}

ServerConnection::ServerConnection(net::EventLoop& loop, const AgentConfig& config,
                                   Console& console, RejectionLog& rejections,
                                   const NodePorts& ports, Emit emit)
    : loop_(loop),
      config_(config),
      console_(console),
      ports_(ports),
      emit_(std::move(emit)),
      client_(loop, config.rendezvous, rejections, handlers()) {}

RendezvousClient::Handlers ServerConnection::handlers() {
  return {
      .on_connected =
          [this](const std::string& dialed) {
            if (config_.console_rank == 0 && own_id_.empty()) tell_launcher_of_server();
            emit_(lifecycle::Connected{dialed, client_.hosts_server(),
                                       ports_.store_port(client_.port_mux())});
          },
      .on_disconnected = [this](const std::string& why) { emit_(lifecycle::Disconnected{why}); },
      .on_message = [this](protocol::Message each) { emit_(lifecycle::Received{std::move(each)}); },
      .on_fault = [this](Cause cause) { emit_(lifecycle::Faulted{std::move(cause)}); },
      .on_notice = [this](const std::string& text) { console_.say(text); },
      .on_canvass = [this](const protocol::Canvass& each) { emit_(lifecycle::Canvassed{each}); },
      .on_answer =
          [this](const protocol::Voter& voter, std::optional<protocol::Ballot> ballot,
                 bool is_vacant) {
            emit_(lifecycle::Answered{voter, std::move(ballot), is_vacant});
          }};
}

void ServerConnection::tell_launcher_of_server() {
  if (!config_.launcher_link || client_.server_port() == 0) return;
  console_.tell_launcher(launcher_link::Server{
      client_.server_port(), addresses_to_try(config_.launcher_link->reached_at)});
}

void ServerConnection::carry_out(lifecycle::Send& send) {
  if (auto* const join = std::get_if<protocol::Join>(&send.message)) {
    join->wall_clock = wall_clock();
    own_id_ = join->id;
  }
  client_.send(std::move(send.message), send.attempt);
}

void ServerConnection::carry_out(const lifecycle::TakeOver& takeover) {
  client_.take_over(takeover.inheritance, takeover.join);
  tell_launcher_of_server();
}

void ServerConnection::carry_out(lifecycle::Voting voting) {
  if (config_.launcher_link)
    console_.tell_launcher(launcher_link::Voting{own_id_, voting.electorate});
}

void ServerConnection::carry_out(const lifecycle::AskScheduler& question) {
  if (!config_.rendezvous.has_task_ended) return;
  const protocol::Voter& voter = question.voter;
  net::run_in_background(loop_, lifetime_,
                         std::bind_front(config_.rendezvous.has_task_ended, voter.host, voter.id),
                         [this, id = voter.id](bool has_ended) {
                           emit_(lifecycle::SchedulerAnswered{id, has_ended});
                         });
}

}  // namespace ddprun
