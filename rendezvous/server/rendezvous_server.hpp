#pragma once

#include <memory>
#include <string>
#include <unordered_map>

#include "rendezvous/coordinator/coordinator.hpp"
#include "rendezvous/protocol/framing.hpp"
#include "rendezvous/server/front_door.hpp"

namespace ddprun {

// Carries messages between agents' connections and one job's coordinator. It decides nothing.
class RendezvousServer {
 public:
  // A connection must have sent its first whole message by then.
  static constexpr Duration handshake_time = 30s;

  RendezvousServer(net::EventLoop& loop, std::string job_id, JunkLog& junk);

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
  void drop_junk(LinkId id, const std::string& why);
  void drop(LinkId id);
  void step(coordinator::Event event);

  net::EventLoop& loop_;
  JunkLog& junk_;
  Coordinator coordinator_;
  std::unordered_map<LinkId, Link> links_;
  LinkId next_id_ = 0;
  net::Timer wake_;
  net::Callback when_done_;
};

}  // namespace ddprun
