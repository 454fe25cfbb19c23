// usage: runtime_faults FAULT RANK
// A worker on the runtime whose one rank goes wrong in the given way.

#include <unistd.h>

#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "worker_runtime/context/context.hpp"

int main(int argc, char** argv) {
  using namespace ddprun;
  const std::vector<std::string> arguments(argv, argv + argc);
  return runtime::run_worker([&](runtime::Context& context) {
    const std::string fault = context.rank() == std::stoi(arguments.at(2)) ? arguments.at(1) : "";
    if (fault == "skip-start") return;
    runtime::Backend& backend = context.connect(arguments.at(1) == "hang" ? 2s : 60s);
    const runtime::DeviceArray<float> values(*backend.device, 1000);
    for (int step = 0;; ++step) {
      backend.communicator->all_reduce_sum(values.data(), values.size());
      if (step < 5) continue;
      if (fault == "throw") throw std::out_of_range("no batch 17");
      if (fault == "throw-in-thread")
        std::thread([] { throw std::logic_error("loader broke"); }).join();
      if (fault == "return") return;
      if (fault == "hang") pause();
    }
  });
}
