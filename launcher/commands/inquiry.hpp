#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "agent/viewer/job_channel.hpp"
#include "launcher/commands/job_finder.hpp"
#include "launcher/render/figures_view.hpp"

namespace ddprun {

// A channel to a job that runs. Throws UsageError if it does not.
JobChannel::Factory channel_to(JobFinder& finder, const JobView& job);

// Puts requests to a running job, one at a time, and gathers its nodes' answers.
class Inquiry {
 public:
  struct Result {
    JobFigures ranks;  // the slowest first
    std::vector<inspection::Track> tracks;
    std::vector<std::string> problems;
    bool is_closed = false;  // the job has ended, or cannot be reached
  };

  using Done = std::function<void(const Result&)>;

  Inquiry(net::EventLoop& loop, JobChannel::Factory open_channel)
      : loop_(loop), open_channel_(std::move(open_channel)), deadline_(loop) {}

  void ask(std::optional<int> rank, inspection::Request request, Duration patience, Done done);

 private:
  void on_answer(inspection::Answer answer);
  void finish();

  net::EventLoop& loop_;
  JobChannel::Factory open_channel_;
  std::unique_ptr<JobChannel> channel_;
  Done done_;
  Result result_;
  std::optional<int> expected_;
  int answered_ = 0;
  net::Timer deadline_;
};

// The same for one request. It blocks, prints the problems, and throws std::runtime_error if no
// rank answered.
Inquiry::Result inquire(const JobChannel::Factory& open_channel, std::optional<int> rank,
                        inspection::Request request, Duration patience);

}  // namespace ddprun
