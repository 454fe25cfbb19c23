#include "agent/process/signals.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <tuple>

namespace ddprun {

std::vector<int> signals_to_watch(std::vector<int> stop_signals) {
  for (const int signal : {SIGUSR1, SIGUSR2, SIGWINCH}) {
    if (std::ranges::count(stop_signals, signal) == 0) stop_signals.push_back(signal);
  }
  std::erase_if(stop_signals, [](int signal) {
    struct sigaction current{};
    return sigaction(signal, nullptr, &current) == 0 && current.sa_handler == SIG_IGN;
  });
  return stop_signals;
}

void take_as_sigterm(int signal) {
  struct sigaction action{};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) return;
  action.sa_handler = [](int) { kill(getpid(), SIGTERM); };
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
}

void survive_failed_writes() {
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::ignore = std::signal(signal, SIG_IGN);
}

}  // namespace ddprun
