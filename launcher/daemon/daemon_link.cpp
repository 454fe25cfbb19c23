#include "launcher/daemon/daemon_link.hpp"

#include <cstdio>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "launcher/options/config_file.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/net/background.hpp"
#include "rendezvous/net/delivery.hpp"

namespace ddprun {
namespace {

constexpr Duration connect_timeout = 3s;
constexpr Duration answer_timeout = 15s;

}  // namespace

std::string Daemon::name() const {
  if (in_process) return net::host_name();
  if (login) return login->node.host;
  return endpoint.port == daemon_port ? endpoint.host : endpoint.text();
}

JobService::Setup own_service(const std::string& program, int slot) {
  return {JobStore(own_state_directory() + (slot == 0 ? "" : fmt::format("/node-{}", slot))),
          {program},
          slot == 0};
}

Daemon daemon_at(const NodeAddress& node, const std::shared_ptr<Shipments>& shipments) {
  if (node.way == NodeAddress::Way::local)
    return {.in_process = own_service(shipments->installation().program, node.slot)};
  return {.login = LoginPlan{node, shipments}};
}

DaemonLink::DaemonLink(net::EventLoop& loop, const Daemon& daemon, const service::Message& request,
                       Handlers handlers)
    : loop_(loop),
      daemon_(daemon),
      handlers_(std::move(handlers)),
      unsent_(service::encode(request)),
      first_answer_(loop),
      heartbeat_(loop) {
  if (daemon.login) {
    log_in(*daemon.login);
    return;
  }
  first_answer_.after(answer_timeout,
                      [this] { fail("no answer within " + duration_text(answer_timeout)); });
  if (daemon.in_process) {
    auto [near, far] = net::Stream::pair(loop);
    service_.emplace(loop, *daemon.in_process).serve(std::move(far), {});
    attach(std::move(near));
  } else {
    net::run_in_background(
        loop, lifetime_, [host = daemon.endpoint.host] { return net::resolve(host); },
        [this](const net::Resolution& resolution) { dial(resolution); });
  }
}

void DaemonLink::log_in(const LoginPlan& plan) {
  const auto on_data = [this](std::string_view bytes) {
    if (!std::exchange(is_served_, true)) {
      if (login_) login_->write(std::exchange(unsent_, {}));
      beat();
    }
    this->on_data(bytes);
  };
  const auto on_ready = [this, slot = plan.node.slot] {
    if (login_) login_->write(launcher_link::encode(launcher_link::Serve{slot}));
    first_answer_.after(answer_timeout,
                        [this] { fail("no answer within " + duration_text(answer_timeout)); });
  };
  login_.emplace(
      loop_, plan,
      Login::Handlers{on_ready, on_data,
                      [](const std::string& lines) { std::fputs(lines.c_str(), stderr); },
                      [this](const Departure& gone) {
                        fail(gone.how + (gone.advice.empty() ? "" : "; " + gone.advice));
                      }});
}

void DaemonLink::dial(const net::Resolution& resolution) {
  if (resolution.addresses.empty()) {
    fail(resolution.error);
    return;
  }
  dial_ = std::make_unique<net::Dial>(
      loop_, resolution.addresses, daemon_.endpoint.port, connect_timeout,
      [this](std::unique_ptr<net::Stream> stream, const std::string& error) {
        if (stream) {
          stream->secure_as_client(daemon_.key);
          attach(std::move(stream));
        } else {
          fail(error);
        }
      });
}

void DaemonLink::attach(std::unique_ptr<net::Stream> stream) {
  stream_ = std::move(stream);
  stream_->read({.on_data = [this](std::string_view bytes) { on_data(bytes); },
                 .on_closed = [this](const std::string& reason) { fail(reason); }});
  stream_->write(std::exchange(unsent_, {}));
  heartbeat_.after(launcher_link::heartbeat_interval, [this] { beat(); });
}

void DaemonLink::send(const service::Message& message) {
  if (stream_) {
    stream_->write(service::encode(message));
  } else if (login_ && is_served_) {
    login_->write(service::encode(message));
  } else {
    unsent_ += service::encode(message);
  }
}

void DaemonLink::on_data(std::string_view bytes) {
  first_answer_.cancel();
  frames_.feed(bytes);
  net::deliver_messages(frames_, lifetime_, service::decode, handlers_.on_answer,
                        [this](const protocol::ProtocolError& error) {
                          fail(fmt::format("it is no daemon of this release: {}", error.what()));
                        });
}

void DaemonLink::beat() {
  send(launcher_link::Heartbeat{});
  heartbeat_.after(launcher_link::heartbeat_interval, [this] { beat(); });
}

void DaemonLink::fail(const std::string& reason) const {
  const auto on_broken = handlers_.on_broken;
  on_broken(reason);
}

std::vector<DaemonAnswers> ask_daemons(
    const std::vector<Daemon>& daemons, const service::Message& request, Duration timeout,
    const std::function<bool(const std::vector<DaemonAnswers>&)>& suffices) {
  net::EventLoop loop;
  std::vector<DaemonAnswers> answers(daemons.size());
  std::map<std::size_t, DaemonLink> links;
  const auto close = [&](std::size_t index, const std::string& problem) {
    answers[index].problem = problem;
    answers[index].is_over = true;
    links.erase(index);
    if (links.empty() || (suffices && suffices(answers))) loop.stop();
  };
  const auto give_up = [&](std::size_t index, const std::string& reason) {
    close(index, fmt::format("cannot reach {}: {}", daemons[index].title(), reason));
  };
  for (std::size_t index = 0; index < daemons.size(); ++index) {
    const auto on_answer = [&, index](service::Message message) {
      if (const auto* const done = std::get_if<service::Done>(&message)) {
        close(index, done->refusal.empty() ? "" : daemons[index].name() + " " + done->refusal);
      } else {
        answers[index].messages.push_back(std::move(message));
      }
    };
    links.try_emplace(index, loop, daemons[index], request,
                      DaemonLink::Handlers{on_answer, [&, index](const std::string& reason) {
                                             give_up(index, reason);
                                           }});
  }
  for (const Daemon& daemon : daemons)
    timeout = std::max(timeout, daemon.login ? daemon.login->patience : 0s);
  net::Timer deadline(loop);
  deadline.after(timeout, [&] {
    while (!links.empty())
      give_up(links.begin()->first, "no answer within " + duration_text(timeout));
  });
  if (!links.empty()) loop.run();
  return answers;
}

}  // namespace ddprun
