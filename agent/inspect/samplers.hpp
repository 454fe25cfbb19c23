#pragma once

#include <string>

#include "agent/inspect/samples.hpp"

namespace ddprun {

struct SamplingOrder {
  int pid = 0;
  TimePoint origin;  // from which the samples' times count
  Duration length{};
  std::string scratch_file;
};

struct Sampling {
  SampledThreads threads;
  std::string problem;
};

// Samples a Python program and its children with py-spy, and any other with libdw. It blocks.
Sampling sample_process(const SamplingOrder& order);

}  // namespace ddprun
