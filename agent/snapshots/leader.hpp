#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "agent/snapshots/catalogue.hpp"
#include "agent/snapshots/messages.hpp"
#include "rendezvous/base/time.hpp"

namespace ddprun::snapshots {

// Whether two ranks have certainly not committed equally often. One count that disagrees may be the
// program's way, as with ranks that have different work, so it takes all of them.
bool are_out_of_step(const Counted& first, const Counted& second);

// Decides for all nodes of one attempt: which snapshot they resume from and who sends its pieces,
// when a new one is whole, when it goes to disk, and at which step to stop. It runs in node 0's
// agent, does no I/O and reads no clock.
class Leader {
 public:
  struct Order {
    int node = 0;
    Message message;
  };

  Leader(int nodes, std::string tag, bool has_disk, TimePoint now);

  // A node's first message is its Inventory, and its loss is a Disband.
  std::vector<Order> step(int node, const Message& message, TimePoint now);

  // The nodes that have not sent their inventories.
  std::vector<int> absent() const;

 private:
  struct Node {
    bool is_present = false;
    Inventory inventory;
    std::int64_t holds = 0;
    std::int64_t interval = 1;
  };

  void on(int node, const Inventory& inventory);
  void on(int node, Need need);
  void on(int node, const Sent& sent);
  void on(int node, const Counted& counted);
  void on(int node, Holds holds);
  void on(int node, Floor floor);
  void on(int node, const Saved& saved);
  void on(int node, Reached reached);
  void on(int node, Disband disband);

  void gather();
  bool fetch(int node, int rank);
  void begin();
  std::optional<net::Endpoint> buddy_of(int node) const;
  void tell_all(const Message& message);
  int size() const { return static_cast<int>(nodes_.size()); }

  std::vector<Node> nodes_;
  bool has_disk_;
  TimePoint began_;
  TimePoint now_;
  std::vector<Order> orders_;

  int inventories_ = 0;
  Catalogue catalogue_;
  std::map<Id, TimePoint> visited_at_;
  Begin begin_;
  bool has_begun_ = false;
  std::set<std::pair<int, int>> on_their_way_;  // to which node, and which rank's piece

  std::int64_t floor_ = 0;
  int holders_ = 0;               // of the step at the floor
  std::vector<Counted> counted_;  // the first of each step that may still become whole
  bool is_unequal_ = false;

  struct Saving {
    Id id;
    TimePoint since;
    int answers = 0;
    bool has_failed = false;
  };
  std::optional<Saving> saving_;
  TimePoint next_save_;

  bool is_disbanded_ = false;
  int stopping_ = 0;
  std::int64_t furthest_ = 0;
};

}  // namespace ddprun::snapshots
