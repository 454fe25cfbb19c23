#pragma once

#include <memory>
#include <string>

#include "agent/config/agent_config.hpp"
#include "launcher/history/history_builder.hpp"

namespace ddprun {

// The start of the history of a job that this process runs or launches.
JobHistory heading_of(const AgentConfig& config);

// Writes a job's history from a thread, so that no disk holds the job up.
class HistoryRecorder : public Recorder {
 public:
  // Where copies go.
  struct Places {
    bool in_home = false;
    bool only_as_lead = false;  // the nodes share a console, and probably a home
    bool in_log_directory = false;
    std::string job_directory;
    bool from_the_start = false;  // it says where the nodes are, even before they have met
  };

  HistoryRecorder(JobHistory heading, HistoryBuilder::Describe describe, Places places);

  void note(const JobEvent& event) override { builder_.note(event, Clock::now()); }
  void save(const Standing& standing) override;
  void finish(const Standing& standing, const Verdict& verdict) override;
  // Waits briefly for what has been saved to be written, and says whether it was.
  bool flush();

 private:
  struct Queue;

  HistoryBuilder builder_;
  Places places_;
  std::string home_path_;
  std::shared_ptr<Queue> queue_;
};

}  // namespace ddprun
