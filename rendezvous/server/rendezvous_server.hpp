#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "rendezvous/coordinator/job_registry.hpp"
#include "rendezvous/protocol/framing.hpp"
#include "rendezvous/server/port_multiplexer.hpp"

namespace ddprun {

// Carries messages between agents' connections and a JobRegistry. It decides nothing.
class RendezvousServer {
 public:
  // A connection must have sent its first whole message by then.
  static constexpr Duration handshake_time = 30s;

  struct Handlers {
    std::function<UserCheck(const net::Stream&, const protocol::Join&)> identify;
    Complain log;
    // These two are for an agent that takes part in elections.
    std::function<void(std::unique_ptr<net::Stream>, const protocol::Canvass&)> on_canvass;
    std::function<std::optional<protocol::Message>(const net::Stream&, const protocol::Join&)>
        on_visitor;
  };

  // Without a registry, it only tells nodes where the job's server is.
  RendezvousServer(net::EventLoop& loop, std::optional<JobRegistry> registry,
                   RejectionLog& rejections, Handlers handlers);

  std::size_t job_count() const { return registry_ ? registry_->job_count() : 0; }
  std::size_t link_count() const { return links_.size(); }

  bool is_hosting() const { return registry_.has_value(); }
  void host(JobRegistry registry);
  // Hangs up on every node.
  void stop_hosting();

  void serve(std::unique_ptr<net::Stream> stream, std::string_view first_bytes);

  // Calls back once the other nodes no longer need this server: at once if the job has not ended,
  // since they then wait for another one.
  void when_done(net::Callback callback);

 private:
  struct Link {
    std::unique_ptr<net::Stream> stream;
    protocol::FrameReader frames;
    std::unique_ptr<net::Timer> handshake;
  };

  void on_data(LinkId id, std::string_view bytes);
  bool turn_away(LinkId id, coordinator::Received& received);
  void drop_junk(LinkId id, const std::string& why);
  void drop(LinkId id);
  void step(coordinator::Event event);

  net::EventLoop& loop_;
  RejectionLog& rejections_;
  Handlers handlers_;
  std::optional<JobRegistry> registry_;
  std::unordered_map<LinkId, Link> links_;
  LinkId next_id_ = 0;
  net::Timer wake_;
  net::Callback when_done_;
};

}  // namespace ddprun
