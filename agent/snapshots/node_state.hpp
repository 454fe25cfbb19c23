#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "agent/config/agent_config.hpp"
#include "agent/lifecycle/events.hpp"
#include "agent/snapshots/disk_worker.hpp"
#include "agent/snapshots/piece_store.hpp"
#include "agent/snapshots/retention.hpp"

namespace ddprun::snapshots {

struct Outlets {
  std::function<void(lifecycle::Event)> emit;
  std::function<void(const std::string&, lifecycle::Say::Topic)> say;
};

// What a node keeps of its snapshots from one attempt to the next.
struct NodeState {
  NodeState(net::EventLoop& event_loop, const AgentConfig& agent_config, const OwnCgroups& cgroups,
            Outlets node_outlets)
      : loop(event_loop), config(agent_config), outlets(std::move(node_outlets)), store(cgroups) {
    if (!config.checkpoint_dir.empty()) disk.emplace(loop, config.checkpoint_dir);
  }

  void tell_job(const std::string& text) const { outlets.say(text, lifecycle::Say::Topic::job); }

  // Once for each kind, since every snapshot would repeat it.
  void warn(const std::string& kind, const std::string& text) {
    if (warned_of.insert(kind).second)
      outlets.say("warning: on " + config.host + ", " + text, lifecycle::Say::Topic::node);
  }

  net::EventLoop& loop;
  const AgentConfig& config;
  Outlets outlets;
  PieceStore store;
  std::optional<DiskWorker> disk;
  Retention retention;
  std::int64_t interval = 1;
  std::int64_t reached = 0;            // by the last attempt
  std::map<Id, TimePoint> visited_at;  // as in Visit
  bool is_refused = false;             // what the store has is not this program's
  std::set<std::string> warned_of;
};

}  // namespace ddprun::snapshots
