#include "agent/network/node_ports.hpp"

#include <system_error>

#include "rendezvous/client/meeting_point.hpp"

namespace ddprun {

NodePorts::NodePorts(net::EventLoop& loop, const AgentConfig& config, JunkLog& junk,
                     Complain complain)
    : loop_(loop), config_(config), junk_(junk), complain_(std::move(complain)) {
  renew();
}

void NodePorts::renew() {
  const MeetingPlan& meeting = config_.meeting;
  const bool is_alone = meeting.hosting == MeetingPlan::Hosting::alone;
  if (is_alone) {
    store_.reset();
    own_door_.reset();
  }
  retired_door_ = std::move(own_door_);
  const int master_port = is_alone && meeting.fixed_master_port ? meeting.endpoint.port : 0;
  const bool worker_hosts = config_.store == StoreHost::worker;
  try {
    if (worker_hosts)
      kept_for_worker_ = net::Listener::tcp(loop_, meeting.listen_address(), master_port);
    own_door_ = std::make_unique<FrontDoor>(
        net::Listener::tcp(loop_, meeting.listen_address(), worker_hosts ? 0 : master_port), junk_);
  } catch (const std::system_error& error) {
    fault_ = port_cause(master_port, error.code());
  }
}

FrontDoor* NodePorts::store_door(FrontDoor* endpoint_door) const {
  return endpoint_door != nullptr && config_.meeting.fixed_master_port ? endpoint_door
                                                                       : own_door_.get();
}

int NodePorts::store_port(FrontDoor* endpoint_door) const {
  if (kept_for_worker_) return kept_for_worker_->port();
  return fault_ ? 0 : store_door(endpoint_door)->port();
}

void NodePorts::begin_attempt(bool is_node_zero, FrontDoor* endpoint_door) {
  store_.reset();
  retired_door_.reset();
  if (!is_node_zero) return;
  if (config_.store == StoreHost::worker) {
    kept_for_worker_.reset();
  } else {
    store_.emplace(*store_door(endpoint_door), junk_, complain_);
  }
}

}  // namespace ddprun
