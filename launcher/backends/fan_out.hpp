#pragma once

#include <optional>
#include <vector>

#include "launcher/backends/launch_controller.hpp"
#include "launcher/daemon/daemon_link.hpp"
#include "launcher/history/job_history.hpp"
#include "launcher/plan/run_plan.hpp"

namespace ddprun {

// The plan for a job whose nodes are all started by this launcher.
struct FanOut {
  struct Node {
    Transport::Factory transport;
    std::vector<launcher_link::GivenSetting> settings;  // per-node overrides of `order`
  };

  RunPlan run;  // as this machine would run it; the report is written here
  LaunchController::NodeList node_list;
  std::vector<Node> nodes;
  launcher_link::Order order;
  std::vector<Daemon> daemons;        // through which the job can be inspected
  std::optional<JobHistory> heading;  // of its history, if this machine keeps one
  int last_signal = 0;                // the site's way to say SIGTERM
  bool may_try_again = false;         // if another job takes the GPUs first
  std::vector<std::string> notes;     // printed at start-up
};

// Starts the nodes, merges their output and prints one verdict. Returns the exit code, or nothing
// if it is to be tried again.
std::optional<int> run_fan_out(const FanOut& plan);

// Reports a job that ends before any node is started. Returns the exit code.
int give_verdict(const RunPlan& plan, const Verdict& verdict);

}  // namespace ddprun
