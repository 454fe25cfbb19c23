#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/protocol/messages.hpp"

namespace ddprun::mpi {

// Gives every node the bytes of all nodes, through the rendezvous server's postings. The first node
// collects them, so the messages grow in step with the nodes. Does no I/O.
class Allgather {
 public:
  struct Step {
    std::vector<protocol::Posting> postings;
    std::vector<protocol::Lookup> lookups;
    std::optional<std::string> result;
    std::optional<int> exited_rank;  // its node will never take part
  };

  // `bounds` is as from rank_bounds.
  Allgather(std::string name, const std::vector<int>& bounds, int own_first_rank);

  // The previous round must have its result.
  Step begin(std::string bytes);
  Step take(const protocol::Posting& posting);

 private:
  struct Part {
    int chunks = 0;
    std::string bytes;
  };

  std::string key(int chunk) const;
  void post(const std::string& bytes, Step& step) const;
  void conclude_if_whole(Step& step);

  std::string name_;
  std::vector<int> first_ranks_;
  int own_;
  int round_ = 0;
  std::map<int, Part> awaited_;
  std::string gathered_;
};

}  // namespace ddprun::mpi
