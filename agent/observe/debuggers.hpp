#pragma once

// Gets stacks from outside, for processes that cannot report their own. Outermost frame
// first.

#include <string>
#include <string_view>
#include <vector>

#include "rendezvous/base/time.hpp"

namespace ddprun {

// From py-spy for Python and libdw for anything else; empty without those, or the right to use
// them. It blocks, until the deadline at most.
std::vector<std::string> debug_main_thread(int pid, TimePoint deadline);

std::vector<std::string> parse_py_spy(std::string_view text);

// The frames worth showing, of the names that NativeStacks gives.
std::vector<std::string> native_frames(const std::vector<std::string>& names);

}  // namespace ddprun
