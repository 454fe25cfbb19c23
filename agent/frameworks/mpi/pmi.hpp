#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "agent/frameworks/mpi/rank_event.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace ddprun::mpi {

// Answers the PMI-1 requests of a node's ranks, which MPICH and its descendants make. Does no I/O.
class Pmi {
 public:
  struct Answer {
    std::string reply;  // whole lines
    std::optional<RankEvent> event;
    bool enters_barrier = false;  // barrier_reply is then owed
    bool is_garbled = false;
  };

  static constexpr std::string_view barrier_reply = "cmd=barrier_out rc=0\n";

  explicit Pmi(const protocol::Assignment& node);

  // `rank` belongs to the connection, and its first line sets it.
  Answer answer(std::optional<int>& rank, std::string_view line);

  // What this node's ranks have put since the last call, for `merge` on every node.
  std::string take_new_values();
  void merge(std::string_view values);

 private:
  using Fields = std::map<std::string, std::string>;

  Answer greet(std::optional<int>& rank, Fields& fields) const;
  Answer answer_about_values(Fields& fields);

  std::string name_;
  int first_rank_;
  int workers_;
  int world_size_;
  std::map<std::string, std::string> values_;
  std::string new_values_;
};

}  // namespace ddprun::mpi
