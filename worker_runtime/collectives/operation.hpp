#pragma once

#include <string>
#include <string_view>

#include "ddprun/communicator.hpp"

namespace ddprun::runtime {

struct Operation {
  enum class Kind {
    all_reduce,
    broadcast,
    all_gather,
    reduce_scatter,
    all_to_all,
    barrier,
    transfer
  };
  static constexpr int nobody = -1;

  std::string_view name() const;

  // "100 x float32", if every rank must pass the same.
  std::string size_text() const;

  // Throws Error if the arguments make no sense.
  void check(int rank, int world_size) const;

  Kind kind = Kind::barrier;
  Buffer input;
  Buffer output;
  Reduction reduction = Reduction::sum;
  int source = nobody;  // a broadcast's root, or the sender of `output`
  int destination = nobody;
};

}  // namespace ddprun::runtime
