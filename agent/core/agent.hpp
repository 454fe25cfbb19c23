#pragma once

#include <functional>
#include <string>
#include <vector>

#include "agent/config/agent_config.hpp"
#include "agent/lifecycle/node_events.hpp"
#include "agent/output/final_output.hpp"

namespace ddprun {

// What decides where this node keeps the job's history.
struct Standing {
  int console_rank = 0;  // the current value of AgentConfig::console_rank
  int node_rank = 0;
  std::string log_directory;
};

// How the job ended, as this node saw it.
struct Ending {
  Verdict verdict;
  bool is_shared = false;  // false if this node reached the verdict without the server
  launcher_link::NodeStatus status;
  int console_rank = 0;  // the current value of AgentConfig::console_rank
};

// The files that a node writes and the text that it prints when the job ends.
struct Epilogue {
  Verdict verdict;
  std::vector<VerdictFile> files;
  std::function<std::string(const Verdict&)> text = [](const Verdict&) {
    return "";
  };  // for stderr
};

// Builds the Epilogue. Runs off the event loop, so it may block briefly.
using PlanEpilogue = std::function<Epilogue(const Ending&)>;

// A line of ddprun's own, and the lines that are indented below it.
struct Remark {
  std::string text;
  std::vector<std::string> details;
};

// An agent deals in facts. The launcher gives it the words for them.
struct Presenter {
  std::function<std::vector<Remark>(const JobEvent&)> describe;
  std::function<std::string(const NodeEvent&, const std::string& host)> describe_node;
  PlanEpilogue plan_epilogue;
};

// Keeps the job's history.
class Recorder {
 public:
  virtual ~Recorder() = default;

  virtual void note(const JobEvent& event) = 0;
  // Neither of these blocks.
  virtual void save(const Standing& standing) = 0;
  virtual void finish(const Standing& standing, const Verdict& verdict) = 0;
};

// Runs one node's part of a job, to the end. It takes over the process: its signals, its limits
// and its children. No other thread may exist yet. Throws std::system_error if it cannot start.
Verdict run_agent(const AgentConfig& config, const Presenter& presenter, Recorder& recorder);

}  // namespace ddprun
