#include "agent/inspect/profiler.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "rendezvous/base/text.hpp"
#include "rendezvous/net/background.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

std::pair<std::vector<inspection::Track>, std::string> take_tracks(const SamplingOrder& order,
                                                                   std::size_t most_slices) {
  constexpr std::size_t most_in_a_frame = 8000;
  const Sampling sampling = sample_process(order);
  std::vector<inspection::Track> tracks;
  for (const auto& [name, thread] : sampling.threads) {
    const std::size_t share = most_slices / 2 / (thread.is_main ? 1 : sampling.threads.size());
    inspection::Track track = track_of(thread, std::min(share, most_in_a_frame));
    track.name = printable(name);
    if (!track.slices.empty())
      tracks.insert(thread.is_main ? tracks.begin() : tracks.end(), std::move(track));
  }
  return {std::move(tracks), sampling.problem};
}

// DDP's collectives start in C++ and leave no Python frame, but PyTorch's recorder has them.
inspection::Track collectives_track(const protocol::RecentCollectives& recent, Duration told_at,
                                    std::size_t most) {
  inspection::Track track{.name = "collectives entered"};
  for (const protocol::RecentCollectives::Call& call : recent.calls) {
    if (call.age > told_at || track.slices.size() == most) continue;
    const std::string name = printable(call.name, 80);
    const auto index = std::ranges::find(track.functions, name, &inspection::Function::name) -
                       track.functions.begin();
    if (index == std::ssize(track.functions)) track.functions.push_back({name, true});
    track.slices.push_back({static_cast<int>(index), told_at - call.age});
  }
  return track;
}

}  // namespace

RankProfiler::RankProfiler(net::EventLoop& loop, Worker& worker, const SamplingOrder& order,
                           std::size_t most_slices, Done done)
    : worker_(worker),
      origin_(order.origin),
      most_slices_(most_slices),
      done_(std::move(done)),
      timer_(loop) {
  net::run_in_background(
      loop, lifetime_, std::bind_front(take_tracks, order, most_slices), [this](auto result) {
        std::tie(tracks_, problem_) = std::move(result);
        Registrant* const trainer = worker_.trainer();
        const bool can_recall = trainer != nullptr && trainer->stream && trainer->answers_questions;
        if (can_recall) {
          trainer->recent_collectives.reset();
          trainer->send(protocol::Recall{});
        }
        await_collectives(Clock::now() + (can_recall ? timing::survey : 0s));
      });
}

void RankProfiler::await_collectives(TimePoint deadline) {
  const Registrant* const trainer = worker_.trainer();
  if (trainer != nullptr && trainer->recent_collectives) {
    inspection::Track track = collectives_track(*trainer->recent_collectives,
                                                trainer->recalled_at - origin_, most_slices_ / 2);
    if (!track.slices.empty()) tracks_.push_back(std::move(track));
  } else if (Clock::now() < deadline) {
    timer_.after(10ms, [this, deadline] { await_collectives(deadline); });
    return;
  }
  for (inspection::Track& track : tracks_) track.rank = worker_.facts.rank;
  done_(std::move(tracks_), problem_);
}

}  // namespace ddprun
