#include "launcher/sites/slurm/slurm_tasks.hpp"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <stdexcept>
#include <thread>
#include <utility>

#include <fmt/core.h>

#include "agent/accelerators/vendor.hpp"
#include "rendezvous/base/blocked_signals.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/time.hpp"
#include "rendezvous/net/local_socket.hpp"

namespace ddprun {
namespace {

// Each task may first have to load modules or start a container.
constexpr Duration tasks_apart = 30s;

// Both ends are the same binary.
struct Loan {
  int local_task = 0;
  cpu_set_t cpus{};
  std::array<char, 4096> gpus{};
};

Loan own_loan(const SlurmStep& step) {
  Loan loan{.local_task = step.local_task};
  sched_getaffinity(0, sizeof(loan.cpus), &loan.cpus);
  environment_variable(gpu_vendor().visibility_variable())
      .value_or("")
      .copy(loan.gpus.data(), loan.gpus.size() - 1);
  return loan;
}

std::string meeting_name(const SlurmJob& job, const SlurmStep& step) {
  return fmt::format("ddprun-step-{}.{}-{}", job.id, step.id, step.node);
}

bool becomes_readable(const UniqueFd& socket, TimePoint deadline) {
  pollfd readable{.fd = socket.get(), .events = POLLIN};
  return poll(&readable, 1, static_cast<int>(std::max(deadline - Clock::now(), {}) / 1ms)) > 0;
}

void take_up(const std::map<int, Loan>& loans) {
  cpu_set_t cpus{};
  std::vector<std::string> lists;
  for (const auto& [task, loan] : loans) {
    CPU_OR(&cpus, &cpus, &loan.cpus);
    lists.emplace_back(loan.gpus.data(), strnlen(loan.gpus.data(), loan.gpus.size()));
  }
  sched_setaffinity(0, sizeof(cpus), &cpus);
  if (const auto gpus = pool_gpus(lists); !gpus.empty()) {
    for (const auto& [name, value] : gpu_vendor().variables_for_pool(join(gpus, ",")))
      setenv(name.c_str(), value.c_str(), 1);
  }
}

}  // namespace

void stand_by(const SlurmJob& job, const SlurmStep& step) {
  const TimePoint deadline = Clock::now() + tasks_apart;
  UniqueFd agent;
  while (!(agent = net::connect_local(meeting_name(job, step)))) {
    if (Clock::now() >= deadline) {
      throw std::runtime_error(fmt::format(
          "the first of this node's {} Slurm tasks did not run ddprun within {}; to run a job of "
          "its own in each task, add --standalone",
          step.tasks_here, duration_text(tasks_apart)));
    }
    std::this_thread::sleep_for(10ms);
  }
  // Slurm's signals are for the agent and the workers.
  block_all_signals();
  const Loan loan = own_loan(step);
  send(agent.get(), &loan, sizeof(loan), MSG_NOSIGNAL);
  pollfd closed{.fd = agent.get(), .events = POLLIN};
  poll(&closed, 1, -1);
}

std::vector<UniqueFd> gather_other_tasks(const SlurmJob& job, const SlurmStep& step) {
  const TimePoint deadline = Clock::now() + tasks_apart;
  const UniqueFd listener = net::listen_local(meeting_name(job, step));
  std::map<int, Loan> loans{{0, own_loan(step)}};
  std::vector<UniqueFd> tasks;
  bool is_explained = false;
  while (listener && std::ssize(loans) < step.tasks_here) {
    if (!becomes_readable(listener, is_explained ? deadline : Clock::now() + 2s)) {
      if (std::exchange(is_explained, true)) break;
      fmt::print(stderr, "ddprun: waiting up to {} for this node's other {} to run ddprun\n",
                 duration_text(tasks_apart),
                 counted(step.tasks_here - std::ssize(loans), "Slurm task"));
      continue;
    }
    UniqueFd task(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    Loan loan;
    if (net::is_own_user(task.get()) && becomes_readable(task, deadline) &&
        recv(task.get(), &loan, sizeof(loan), MSG_DONTWAIT) == sizeof(loan)) {
      loans.emplace(loan.local_task, loan);
      tasks.push_back(std::move(task));
    }
  }
  take_up(loans);
  return tasks;
}

}  // namespace ddprun
