#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/coordinator/applicant.hpp"

namespace ddprun {

// The nodes that wait for a job to start. It refers to applicants and does not own them.
class Lobby {
 public:
  // What stands against this node, if anything.
  std::optional<Cause> objection(const protocol::Join& arriving) const;
  void add(const Applicant& applicant);
  void remove(const Applicant& applicant);

  bool is_full() const { return !present_.empty() && std::ssize(present_) == nodes_.max; }
  bool has_minimum() const { return !present_.empty() && std::ssize(present_) >= nodes_.min; }

  // "1 of 2 nodes joined; waiting for node rank 1".
  std::string status() const;
  Cause timeout_cause(Duration waited) const;

  struct Order {
    std::vector<const Applicant*> nodes;  // by node rank
    std::string note;
  };

  // Node ranks where given; then the server's node; then natural order of host names.
  Order order() const;

 private:
  std::string whom() const;

  protocol::NodeRange nodes_;
  std::map<std::string, const Applicant*> present_;  // by token
  std::map<int, const Applicant*> claims_;           // binding node ranks
};

}  // namespace ddprun
