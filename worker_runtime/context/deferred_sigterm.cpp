#include "worker_runtime/context/deferred_sigterm.hpp"

#include <semaphore.h>
#include <unistd.h>

#include <csignal>
#include <thread>
#include <tuple>

#include "rendezvous/base/blocked_signals.hpp"
#include "rendezvous/base/time.hpp"

namespace ddprun::runtime {
namespace {

// If the agent has not begun a stop by then, the signal was for this process alone.
constexpr Duration agents_turn = 5s;

sem_t sigterms;
pid_t deferring_process = 0;

void end_by_sigterm() {
  std::ignore = std::signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

// A forked child inherits the handler, but not the thread.
void note_sigterm(int /*signal*/) {
  if (getpid() == deferring_process) {
    sem_post(&sigterms);
  } else {
    end_by_sigterm();
  }
}

}  // namespace

void defer_sigterm(const protocol::SnapshotPage& page) {
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler != SIG_DFL) return;
  sem_init(&sigterms, 0, 0);
  deferring_process = getpid();
  action.sa_handler = note_sigterm;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);

  const BlockedSignals inherited_by_the_thread;
  std::thread([&page] {
    TEMP_FAILURE_RETRY(sem_wait(&sigterms));
    const TimePoint deadline = Clock::now() + agents_turn;
    while (page.stop != protocol::SnapshotPage::released &&
           (page.stop != 0 || Clock::now() < deadline)) {
      std::this_thread::sleep_for(2ms);
    }
    end_by_sigterm();
  }).detach();
}

}  // namespace ddprun::runtime
