#include "launcher/render/event_text.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

using Remarks = std::vector<Remark>;

Remarks advised(Remark remark, const std::string& advice) {
  Remarks remarks{std::move(remark)};
  if (!advice.empty()) remarks.push_back({"advice: " + advice});
  return remarks;
}

Remarks remarks_on(const job_event::AttemptStarted& start) {
  const std::string attempt = start.attempt == 0 ? "" : fmt::format("attempt {}: ", start.attempt);
  const std::string who =
      start.speaks_for_all
          ? fmt::format("{} nodes start {} ranks; {} has {}", start.nodes, start.world_size,
                        start.host, rank_list(start.ranks))
          : fmt::format("node {} of {} ({}) starts {} of {}", start.node_rank, start.nodes,
                        start.host, rank_list(start.ranks), start.world_size);
  return {
      {fmt::format("{}{} {}; master is {}{}", attempt, who,
                   start.gpus.empty() ? "with no GPU assigned" : "on GPU " + join(start.gpus, ","),
                   start.master, start.interface.empty() ? "" : " via " + start.interface)}};
}

Remarks remarks_on(const job_event::AttemptEnded& end) {
  constexpr std::ptrdiff_t most_lines = 12;
  const Verdict& verdict = end.verdict;
  Remarks remarks;
  if (!verdict.succeeded()) {
    remarks.push_back({fmt::format("attempt {} failed after {} ({}, {})", end.attempt,
                                   duration_text(verdict.elapsed), counted(verdict.nodes, "node"),
                                   counted(verdict.ranks, "rank"))});
  }
  std::string_view title = "root cause";
  for (const Cause& cause : verdict.causes) {
    const std::ptrdiff_t shown = std::min(std::ssize(cause.evidence), most_lines);
    remarks.push_back({fmt::format("{}: {}", std::exchange(title, "also"), cause.headline),
                       {cause.evidence.end() - shown, cause.evidence.end()}});
  }
  remarks.push_back({end.plan});
  return remarks;
}

Remarks remarks_on(const job_event::NodeSilent& node) {
  return {{fmt::format("{} has been silent for {}; it counts as lost after {} (--node-timeout)",
                       node_name(node.node_rank, node.host), duration_text(node.silence),
                       duration_text(node.limit))}};
}

Remarks remarks_on(const job_event::NodeAnswersAgain& node) {
  return {{node_name(node.node_rank, node.host) + " answers again"}};
}

Remarks remarks_on(const job_event::NodeLost& node) {
  return {{node.host + " was lost: it " + node.how}};
}

Remarks remarks_on(const job_event::NodeRefused& node) {
  return {{"refused a node: " + node.cause.summary}};
}

Remarks remarks_on(const job_event::NodeSetAside& node) {
  return {{node.host + " is set aside: " + node.why}};
}

Remarks remarks_on(const job_event::NodesAbsent& absent) {
  return {
      {rank_list(absent.nodes, "node") +
       " did not come back to the rendezvous server, so the verdict will cover only the others"}};
}

Remarks remarks_on(const job_event::ServerMoved& server) {
  return {{fmt::format("{0} has taken over the rendezvous server from {1}, on port {2}",
                       server.host, server.from, server.port)}};
}

Remarks remarks_on(const job_event::NodeRankRepeated& repeat) {
  return {{fmt::format("--node-rank {} is repeated, so it is ignored, as c10d does",
                       repeat.node_rank)}};
}

Remarks remarks_on(const job_event::SoftwareDiffers& software) {
  return {{"warning: " + software.warning}};
}

Remarks remarks_on(const job_event::Stalled& stall) {
  const std::string text =
      fmt::format("stalled for {}: {}", duration_text(stall.waited), stall.cause.headline);
  if (stall.is_reminder) return {{"still " + text}};
  return advised({text, stall.cause.evidence}, stall.cause.advice);
}

Remarks remarks_on(const job_event::BusyRanks& busy) {
  return advised(
      {fmt::format("{} {} kept others waiting for {} while busy, which is said only once: {}",
                   rank_list(busy.ranks), busy.ranks.size == 1 ? "has" : "have",
                   duration_text(busy.waited), busy.cause.headline),
       busy.cause.evidence},
      "if that is as it should be, put it inside `with ddprun.phase(NAME):`");
}

Remarks remarks_on(const job_event::MovesAgain& moves) {
  return {{"the job moves again after " + duration_text(moves.after)}};
}

Remarks remarks_on(const job_event::Straggler& slow) {
  const double share =
      std::chrono::duration<double>(slow.lost) / std::max<Duration>(slow.watched, 1ms);
  return {{fmt::format(
      "warning: rank {} on {} is persistently the last to arrive; the others waited for it for "
      "about {} of the last {} ({}%){}",
      slow.rank, slow.host, duration_text(slow.lost), duration_text(slow.watched),
      static_cast<std::int64_t>(100 * share),
      slow.gpu_warning.empty() ? "" : "; " + slow.gpu_warning)}};
}

Remarks remarks_on(const job_event::BlindSpot& spot) {
  return {{fmt::format("warning: in {}, {}", rank_list(spot.ranks), spot.what)}};
}

Remarks remarks_on(const job_event::RanksOutlast& ranks) {
  return advised({fmt::format("{} finished, but {} {} still running", rank_list(ranks.finished),
                              rank_list(ranks.running), ranks.running.size == 1 ? "is" : "are"),
                  ranks.stacks},
                 "a rank that waits for a finished one waits until its own timeout");
}

Remarks remarks_on(const job_event::ErrorSwallowed& swallowed) {
  return advised(
      {fmt::format("warning: every rank exited with 0, but rank {} ended on an error{}: {}",
                   swallowed.rank,
                   swallowed.others.size == 0 ? "" : ", as did " + rank_list(swallowed.others),
                   swallowed.error)},
      "a program that catches every exception, or a wrapper around it, must still exit with a code "
      "other than 0");
}

Remarks remarks_on(const job_event::Debugging& rank) {
  using enum job_event::Debugging::State;
  const std::string who = fmt::format("rank {} on {}", rank.rank, rank.host);
  if (rank.is_reminder || rank.state == wanted || rank.state == attached) return {};
  if (rank.state == resumed) return {{who + " has left the debugger"}};
  if (rank.state == gave_up && rank.place.empty())
    return {{fmt::format(
        "there is no post-mortem, since {} has not stopped at an uncaught Python exception", who)}};
  if (rank.state == gave_up) {
    return {{fmt::format("nobody attached to {} within {} (--debug-wait), so it goes on{}", who,
                         duration_text(rank.patience),
                         rank.is_post_mortem ? "" : ", and its node skips further breakpoints")}};
  }
  Remarks remarks{
      {fmt::format("{} {} at {}; stall timers are held", who,
                   rank.is_post_mortem ? "waits for a post-mortem" : "has stopped in the debugger",
                   rank.place),
       {fmt::format("unless a terminal takes it now, `ddprun debug --rank {}` attaches; it "
                    "waits for {}",
                    rank.rank, duration_text(rank.patience))}}};
  if (rank.framework_timeout && !rank.is_post_mortem) {
    remarks.push_back(
        {fmt::format("warning: PyTorch's own timeout cannot be held, so ranks that wait for it "
                     "fail after {}; give init_process_group a longer one",
                     duration_text(*rank.framework_timeout))});
  }
  return remarks;
}

// These are only for the history.
Remarks remarks_on(const job_event::AttemptBegan& /*event*/) { return {}; }
Remarks remarks_on(const job_event::FirstStep& /*event*/) { return {}; }
Remarks remarks_on(const job_event::StoodStill& /*event*/) { return {}; }
Remarks remarks_on(const job_event::Usage& /*event*/) { return {}; }
Remarks remarks_on(const job_event::GpuWarning& /*event*/) { return {}; }
Remarks remarks_on(const job_event::Resumed& /*event*/) { return {}; }

std::string resume_text(const job_event::Resumed& resume) {
  constexpr std::array sources{"each node's own memory", "a copy on another node", "disk"};
  const std::string again = resume.reached > resume.step
                                ? fmt::format("; training had come to step {}", resume.reached)
                                : "";
  return fmt::format("resumed at step {}, from {}{}", resume.step,
                     sources.at(static_cast<std::size_t>(resume.source)), again);
}

}  // namespace

std::vector<Remark> recorded_text(const JobEvent& event) {
  if (const auto* const resume = std::get_if<job_event::Resumed>(&event))
    return {{resume_text(*resume)}};
  const auto* const warning = std::get_if<job_event::GpuWarning>(&event);
  return warning != nullptr
             ? Remarks{{fmt::format("warning: on {}, {}", warning->host, warning->text)}}
             : event_text(event);
}

std::vector<Remark> event_text(const JobEvent& event) {
  return std::visit([](const auto& each) { return remarks_on(each); }, event);
}

}  // namespace ddprun
