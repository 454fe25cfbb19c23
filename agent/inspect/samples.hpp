#pragma once

// From stack samples to a profile's tracks. Nothing here does I/O.

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "rendezvous/base/time.hpp"
#include "rendezvous/protocol/inspection.hpp"

namespace ddprun {

struct SampledFrame {
  std::string function;
  std::string file;  // empty in native code

  auto operator<=>(const SampledFrame&) const = default;
};

// A thread's stack, outermost frame first, from this time until its next sample.
struct StackSample {
  Duration at{};
  std::vector<SampledFrame> stack;
};

struct SampledThread {
  bool is_main = false;
  std::vector<StackSample> samples;  // the last has an empty stack
};

// By a name for people.
using SampledThreads = std::map<std::string, SampledThread>;

// Reads the Chrome trace that py-spy wrote for process `pid`. py-spy's clock starts at an unknown
// time, so the trace is moved to finish at `end`. Empty if the text is no such trace.
SampledThreads read_py_spy_trace(std::string_view text, int pid, Duration end);

// Joins equal frames of consecutive samples into slices, and keeps the longest of those.
inspection::Track track_of(const SampledThread& thread, std::size_t most_slices);

}  // namespace ddprun
