#pragma once

#include <string>
#include <vector>

#include "rendezvous/stall/scene.hpp"

namespace ddprun {

// At most this many lines. The outer frames are the program's own, and the inner ones say what it
// does, so the middle goes.
std::vector<std::string> abridged(std::vector<std::string> stack, std::size_t most);

// What these ranks are doing, and where. Ranks that are alike share an entry; the culprits come
// first, and then the rarest. The commonest is always among the `most` that are shown.
std::vector<std::string> describe_stacks(const SeenRanks& ranks, const SeenRanks& culprits,
                                         std::size_t most);

}  // namespace ddprun
