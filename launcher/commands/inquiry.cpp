#include "launcher/commands/inquiry.hpp"

#include <variant>

#include <fmt/core.h>

#include "launcher/commands/printing.hpp"
#include "launcher/daemon/daemon_channel.hpp"
#include "launcher/options/usage_error.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/overloaded.hpp"

namespace ddprun {

JobChannel::Factory channel_to(JobFinder& finder, const JobView& job) {
  if (job.verdict)
    throw UsageError(fmt::format("job {0} has ended: it {1}; see ddprun status {0}", job.id,
                                 job.verdict->outcome()));
  if (job.is_only_history)
    throw UsageError(
        fmt::format("no agent of job {0} can be reached from here; see ddprun status {0}", job.id));
  return daemon_channel(finder.holders_of(job), job.first().job_id, job.first().run);
}

void Inquiry::ask(std::optional<int> rank, inspection::Request request, Duration patience,
                  Done done) {
  done_ = std::move(done);
  result_ = {};
  expected_.reset();
  answered_ = 0;
  const auto on_closed = [this](const std::string& problem) {
    result_.is_closed = true;
    if (!problem.empty()) result_.problems.push_back(problem);
    channel_.reset();
    finish();
  };
  if (!channel_)
    channel_ = open_channel_(loop_, {std::bind_front(&Inquiry::on_answer, this), on_closed});
  channel_->ask(rank, std::move(request));
  // Late answers would be taken for the next request's, so that gets a new channel.
  deadline_.after(patience, [this] {
    result_.problems.push_back(expected_
                                   ? counted(*expected_ - answered_, "node") + " did not answer"
                                   : "the job's rendezvous server did not answer");
    channel_.reset();
    finish();
  });
}

void Inquiry::on_answer(inspection::Answer answer) {
  const auto take = Overloaded{
      [&](inspection::Expect expect) { expected_ = expect.nodes; },
      [&](const inspection::Figures& figures) {
        result_.ranks.insert(result_.ranks.end(), figures.ranks.begin(), figures.ranks.end());
      },
      [&](inspection::Track& track) { result_.tracks.push_back(std::move(track)); },
      [&](const inspection::Done& done) {
        ++answered_;
        if (!done.problem.empty() && result_.problems.empty())
          result_.problems.push_back(done.problem);
      },
      [](const auto&) {},
  };
  std::visit(take, answer);
  if (expected_ && answered_ >= *expected_) finish();
}

void Inquiry::finish() {
  deadline_.cancel();
  Result result = std::exchange(result_, {});
  sort_slowest_first(result.ranks);
  if (const Done done = std::exchange(done_, nullptr)) done(result);
}

Inquiry::Result inquire(const JobChannel::Factory& open_channel, std::optional<int> rank,
                        inspection::Request request, Duration patience) {
  net::EventLoop loop;
  Inquiry inquiry(loop, open_channel);
  Inquiry::Result found;
  inquiry.ask(rank, std::move(request), patience, [&](const Inquiry::Result& result) {
    found = result;
    loop.stop();
  });
  loop.run();
  if (found.ranks.empty())
    throw std::runtime_error(found.problems.empty() ? "the job has no workers just now"
                                                    : found.problems.front());
  for (const std::string& problem : found.problems) remark(problem);
  return found;
}

}  // namespace ddprun
