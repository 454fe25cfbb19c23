#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "agent/snapshots/leader.hpp"
#include "agent/snapshots/peer_link.hpp"

namespace ddprun::snapshots {

// Connects the Leader to the nodes' links.
class LeaderHost {
 public:
  LeaderHost(int nodes, bool has_disk);

  void admit(std::unique_ptr<PeerLink> link);
  const Leader& leader() const { return leader_; }

 private:
  struct Follower {
    std::unique_ptr<PeerLink> link;
    std::optional<int> node;
  };

  void on_message(Follower& follower, const Message& message);

  int nodes_;
  Leader leader_;
  std::list<Follower> followers_;
  std::map<int, PeerLink*> links_;  // by node
};

}  // namespace ddprun::snapshots
