#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "launcher/daemon/job_service.hpp"
#include "launcher/remote/login.hpp"
#include "rendezvous/net/address.hpp"

namespace ddprun {

// How to reach one daemon.
struct Daemon {
  net::Endpoint endpoint;
  std::string key;
  // Without a daemon, the same service runs in this process, on the user's own state directory.
  std::optional<JobService::Setup> in_process;
  // Or it runs on a node for as long as a login to that lasts.
  std::optional<LoginPlan> login;

  std::string name() const;
  // "the daemon at gpu01", or only the host for a login.
  std::string title() const { return (login ? "" : "the daemon at ") + name(); }
};

// The service for a node that was started from this machine.
Daemon daemon_at(const NodeAddress& node, const std::shared_ptr<Shipments>& shipments);

// The service that finds this user's jobs on this machine. `slot` is as in launcher_link::Serve.
JobService::Setup own_service(const std::string& program, int slot = 0);

// One request to a daemon. Destroying it hangs up.
class DaemonLink {
 public:
  // None is called from the constructor, and either may destroy the link.
  struct Handlers {
    std::function<void(service::Message)> on_answer;
    std::function<void(const std::string& reason)> on_broken;
  };

  DaemonLink(net::EventLoop& loop, const Daemon& daemon, const service::Message& request,
             Handlers handlers);

  void send(const service::Message& message);

 private:
  void dial(const net::Resolution& resolution);
  void log_in(const LoginPlan& plan);
  void attach(std::unique_ptr<net::Stream> stream);
  void on_data(std::string_view bytes);
  void beat();
  void fail(const std::string& reason) const;

  net::EventLoop& loop_;
  const Daemon& daemon_;
  Handlers handlers_;
  std::string unsent_;
  std::optional<JobService> service_;
  std::unique_ptr<net::Dial> dial_;
  std::unique_ptr<net::Stream> stream_;
  std::optional<Login> login_;
  bool is_served_ = false;  // the login has come to speak as a daemon
  protocol::FrameReader frames_{service::max_frame_bytes};
  net::Timer first_answer_;
  net::Timer heartbeat_;
  net::Lifetime lifetime_;
};

struct DaemonAnswers {
  std::vector<service::Message> messages;
  std::string problem;  // a sentence that names the daemon; empty if it answered in full
  bool is_over = false;
};

// Asks all at once, and blocks until each has answered or had its time, or until `suffices`.
std::vector<DaemonAnswers> ask_daemons(
    const std::vector<Daemon>& daemons, const service::Message& request, Duration timeout = 10s,
    const std::function<bool(const std::vector<DaemonAnswers>&)>& suffices = nullptr);

}  // namespace ddprun
