// usage: runtime_faults FAULT RANK [TIMEOUT_SECONDS]
// A worker on the runtime whose one rank goes wrong in the given way. RANK may be "all".

#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "ddprun/ddprun.hpp"

using namespace std::chrono_literals;

namespace {

// For a debugger to name.
[[gnu::noinline]] void spin_for(std::chrono::nanoseconds time) {
  const auto end = std::chrono::steady_clock::now() + time;
  while (std::chrono::steady_clock::now() < end) {
  }
}

[[gnu::noinline]] void go_wrong(const std::string& fault, ddprun::Context& context) {
  if (fault == "throw") throw std::out_of_range("no batch 17");
  if (fault == "throw-in-thread")
    std::thread([] { throw std::logic_error("loader broke"); }).join();
  if (fault == "hang") pause();
  if (fault == "spin") spin_for(600s);
  if (fault == "fifo") std::ifstream("fifo").get();
  if (fault == "mismatch") context.communicator().barrier().wait();
  if (fault == "slow") std::this_thread::sleep_for(30ms);
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv, argv + argc);
  return ddprun::run_worker([&](ddprun::Context& context) {
    const bool is_chosen =
        arguments.at(2) == "all" || arguments.at(2) == std::to_string(context.rank());
    const std::string fault = is_chosen ? arguments.at(1) : "";
    if (fault == "skip-start") return;
    if (fault == "late-start") pause();
    context.connect(std::chrono::seconds(argc > 3 ? std::stoi(arguments[3]) : 120));
    const ddprun::DeviceArray<float> values(context.device(), 1000);
    for (int step = 0;; ++step) {
      context.communicator().all_reduce(values).wait();
      if (step < 5) continue;
      if (step == 5) std::printf("ready %d %d\n", context.rank(), getpid());
      std::fflush(stdout);
      if (fault == "return") return;
      if (fault == "compute") {
        spin_for(3s);
        context.communicator().barrier().wait();
        return;
      }
      if (step == 5 || fault == "slow") go_wrong(fault, context);
    }
  });
}
