#include "launcher/history/history_builder.hpp"

#include <algorithm>
#include <variant>

#include <fmt/core.h>

#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {

void HistoryBuilder::note(const JobEvent& event, TimePoint now) {
  using enum JobHistory::Note::Topic;
  if (const auto* const began = std::get_if<job_event::AttemptBegan>(&event))
    origin_ = now - began->at;
  if (!origin_) return;
  Duration at = history_.known_until = std::max(history_.known_until, now - *origin_);
  const auto take = Overloaded{
      [&](const job_event::AttemptBegan& began) { begin_attempt(began); },
      [&](const job_event::AttemptEnded& end) {
        // It is told once the workers are gone, which is later than the server ended it.
        if (!history_.attempts.empty())
          at = std::min(at, history_.attempts.back().began + end.verdict.elapsed);
        end_attempt(end.attempt, end.verdict, at);
      },
      [&](const job_event::AttemptStarted&) {},
      [&](const job_event::Resumed& resume) {
        for (const Remark& remark : describe_(event))
          history_.attempts.back().resume = {at, remark.text, resume.age.has_value()};
      },
      [&](const job_event::Usage& usage) { add_sample(usage); },
      [&](const job_event::Stalled& stalled) {
        if (!stalled.is_reminder) add_note(stall, stalled.cause.node_rank, event);
      },
      [&](const job_event::MovesAgain&) { add_note(stall, {}, event); },
      [&](const job_event::Straggler& slow) { add_note(straggler, slow.node_rank, event); },
      [&](const job_event::GpuWarning& warning) { add_note(gpu, warning.node_rank, event); },
      [&](const job_event::NodeSilent& silent) { add_note(node, silent.node_rank, event); },
      [&](const auto&) { add_note(other, {}, event); },
  };
  std::visit(take, event);
  history_.time.note(at, event);
}

void HistoryBuilder::finish(const Verdict& verdict) {
  history_.verdict = verdict;
  if (verdict.started_at != 0) history_.started_at = verdict.started_at;
  history_.known_until = verdict.elapsed;
  end_attempt(verdict.attempts - 1, verdict, verdict.elapsed);
}

void HistoryBuilder::begin_attempt(const job_event::AttemptBegan& began) {
  constexpr std::size_t most_hosts = 20'000;
  constexpr std::size_t with_evidence = 20;
  history_.run = began.run;
  history_.started_at = began.job_started_at;
  // A server that has taken over has a clock of its own, which can be a little behind.
  for (JobHistory::Note& note : history_.notes) note.at = std::min(note.at, began.at - 1ms);
  hosts_by_node_rank_.clear();
  std::map<std::string, int> repeats;
  for (const std::string& host : began.hosts) {
    const int repeat = ++repeats[host];
    const std::string name = printable(repeat == 1 ? host : fmt::format("{}#{}", host, repeat), 80);
    if (history_.hosts.size() == most_hosts && !host_indices_.contains(name)) break;
    const auto [entry, is_new] =
        host_indices_.try_emplace(name, static_cast<int>(history_.hosts.size()));
    if (is_new) history_.hosts.push_back(name);
    hosts_by_node_rank_.push_back(entry->second);
  }
  std::vector<JobHistory::Attempt>& attempts = history_.attempts;
  attempts.push_back(
      {began.attempt, began.at, {}, began.nodes, began.ranks, RankSet::of(hosts_by_node_rank_)});
  if (attempts.size() > most_attempts) attempts.erase(attempts.begin() + 1);
  if (attempts.size() <= with_evidence + 1) return;
  if (std::optional<Cause>& old = attempts[attempts.size() - with_evidence - 1].cause)
    old->evidence.clear();
}

void HistoryBuilder::end_attempt(int number, const Verdict& verdict, Duration at) {
  if (history_.attempts.empty()) return;
  JobHistory::Attempt& attempt = history_.attempts.back();
  if (attempt.ended || attempt.number != number) return;
  attempt.ended = std::max(at, attempt.began);
  if (verdict.succeeded()) return;
  attempt.cause = verdict.causes.front();
  if (!verdict.stopped()) attempt.culprit = host_of(verdict.causes.front().node_rank);
}

void HistoryBuilder::add_note(JobHistory::Note::Topic topic, std::optional<int> node_rank,
                              const JobEvent& event) {
  constexpr std::size_t most_details = 12;
  std::vector<Remark> remarks = describe_(event);
  if (remarks.empty()) return;
  std::vector<std::string>& details = remarks.front().details;
  details.resize(std::min(details.size(), most_details));
  for (std::string& line : details) line = printable(line);
  std::vector<JobHistory::Note>& notes = history_.notes;
  notes.push_back({history_.known_until, topic, printable(remarks.front().text), std::move(details),
                   host_of(node_rank)});
  if (notes.size() <= most_notes) return;
  // The first ones often show how the trouble began.
  notes.erase(notes.begin() + most_notes / 4);
  ++history_.dropped_notes;
}

// A long job's samples are merged so that they stay evenly spread, and keep their peaks.
void HistoryBuilder::add_sample(const job_event::Usage& usage) {
  const auto add = [this](const JobHistory::Sample& sample) {
    std::vector<JobHistory::Sample>& samples = history_.samples;
    if (samples.empty() || sample.at - samples.back().at >= sample_spacing_) {
      samples.push_back(sample);
      return;
    }
    JobHistory::Sample& last = samples.back();
    last = {last.at, std::max(last.step_time, sample.step_time),
            std::max(last.memory, sample.memory), std::max(last.gpu_memory, sample.gpu_memory)};
  };
  add({history_.known_until, usage.step_time, usage.memory, usage.gpu_memory});
  if (history_.samples.size() <= most_samples) return;
  sample_spacing_ = 2 * history_.known_until / static_cast<int>(most_samples);
  std::ranges::for_each(std::exchange(history_.samples, {}), add);
}

std::optional<int> HistoryBuilder::host_of(std::optional<int> node_rank) const {
  if (!node_rank || *node_rank >= std::ssize(hosts_by_node_rank_)) return std::nullopt;
  return hosts_by_node_rank_[*node_rank];
}

}  // namespace ddprun
