#include "agent/inspect/samples.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr std::size_t longest_function = 160;

// py-spy puts a frame for each ancestor process, and then one for the thread, below the program's.
bool names_thread(const SampledFrame& frame) {
  return frame.file.empty() && frame.function.starts_with("thread (");
}

void add_py_spy_sample(SampledThreads& threads, const std::vector<SampledFrame>& stack, int owner,
                       int pid, Duration at) {
  const auto thread = std::ranges::find_if(stack, names_thread);
  if (thread == stack.end()) return;
  std::vector<SampledFrame> frames(thread + 1, stack.end());
  if (!frames.empty() && contains(frames.front().file, "/_ddprun_hook/")) return;
  SampledThread& sampled =
      threads[owner == pid ? thread->function
                           : fmt::format("process {}, {}", owner, thread->function)];
  sampled.is_main = owner == pid && (thread->function.ends_with("MainThread") ||
                                     contains(thread->function, fmt::format("({})", pid)));
  if (sampled.samples.empty() || sampled.samples.back().stack != frames)
    sampled.samples.push_back({at, std::move(frames)});
}

bool is_library(const SampledFrame& frame) {
  return contains(frame.file, "-packages/") || contains(frame.file, "/lib/python") ||
         frame.file.starts_with("<frozen") || contains(frame.file, "/_ddprun_hook/") ||
         contains(frame.file, "/public/ddprun/");
}

bool is_collective(const SampledFrame& frame) {
  return (frame.file.ends_with("/distributed_c10d.py") && !frame.function.starts_with('_')) ||
         contains(frame.function, "ddprun::Communicator::") ||
         contains(frame.function, "ddprun::Work::");
}

std::string frame_name(const SampledFrame& frame) {
  const std::string file = frame.file.substr(frame.file.rfind('/') + 1);
  return printable(file.empty() ? frame.function : fmt::format("{} ({})", frame.function, file),
                   longest_function);
}

// The program's innermost function, and the library's that it called, past any decorators.
std::string place_in(const std::vector<SampledFrame>& stack) {
  const auto own = std::ranges::find_if_not(stack.rbegin(), stack.rend(), is_library);
  if (own == stack.rend()) return frame_name(stack.back());
  const auto called = std::ranges::find_if(own.base(), stack.end(), [](const SampledFrame& frame) {
    return !frame.function.starts_with('_') && !contains(frame.function, "wrapper");
  });
  return frame_name(*own) +
         (called == stack.end() ? "" : " > " + printable(called->function, longest_function));
}

std::vector<inspection::Place> places_of(const std::vector<StackSample>& samples) {
  constexpr std::size_t most = 50;
  std::map<std::string, Duration> times;
  for (std::size_t at = 0; at + 1 < samples.size(); ++at) {
    if (!samples[at].stack.empty())
      times[place_in(samples[at].stack)] += samples[at + 1].at - samples[at].at;
  }
  std::vector<inspection::Place> places;
  places.reserve(times.size());
  for (const auto& [name, time] : times) places.push_back({name, time});
  std::ranges::stable_sort(places, std::greater(), &inspection::Place::time);
  places.resize(std::min(places.size(), most));
  return places;
}

}  // namespace

// py-spy tells how each stack differs from the last with the same thread id. A forked child's
// thread has its parent's id, so the stacks are rebuilt by that id before they are sorted by
// process.
SampledThreads read_py_spy_trace(std::string_view text, int pid, Duration end) {
  SampledThreads threads;
  try {
    const auto events = nlohmann::json::parse(text).get<nlohmann::json::array_t>();
    const auto time_of = [](const nlohmann::json& event) {
      return event.at("ts").get<std::uint32_t>() * 1us;
    };
    const Duration shift = events.empty() ? Duration() : end - time_of(events.back());
    std::map<std::uint64_t, std::vector<SampledFrame>> stacks;
    for (auto event = events.begin(); event != events.end(); ++event) {
      std::vector<SampledFrame>& stack = stacks[event->at("tid").get<std::uint64_t>()];
      if (event->at("ph") == "B") {
        stack.push_back({event->at("name").get<std::string>(),
                         event->at("args").at("filename").get<std::string>()});
      } else if (!stack.empty()) {
        stack.pop_back();
      }
      const auto next = event + 1;
      if (next == events.end() || next->at("ts") != event->at("ts") ||
          next->at("tid") != event->at("tid"))
        add_py_spy_sample(threads, stack, event->at("pid").get<int>(), pid,
                          std::max<Duration>(time_of(*event) + shift, 0s));
    }
  } catch (const nlohmann::json::exception&) {
    return {};
  }
  for (auto& [name, thread] : threads) thread.samples.push_back({end});
  return threads;
}

inspection::Track track_of(const SampledThread& thread, std::size_t most_slices) {
  struct Run {
    const SampledFrame* frame = nullptr;
    Duration from{};
    Duration length{};
    std::size_t order = 0;
  };
  std::vector<Run> runs;
  std::vector<std::size_t> open;
  for (const StackSample& sample : thread.samples) {
    for (const std::size_t run : open) runs[run].length = sample.at - runs[run].from;
    const auto goes_on = [&](std::size_t run, const SampledFrame& frame) {
      return *runs[run].frame == frame;
    };
    open.erase(std::ranges::mismatch(open, sample.stack, goes_on).in1, open.end());
    while (open.size() < sample.stack.size()) {
      runs.push_back({&sample.stack[open.size()], sample.at, {}, runs.size()});
      open.push_back(runs.size() - 1);
    }
  }
  // A caller is at least as long as what it called, so this cuts from the inside.
  std::ranges::stable_sort(runs, std::greater(), &Run::length);
  runs.resize(std::min(runs.size(), most_slices));
  std::ranges::sort(runs, {}, &Run::order);

  // With this many names, the track still fits a frame.
  constexpr std::size_t most_functions = 1000;
  inspection::Track track;
  std::map<SampledFrame, int> indices;
  for (const Run& run : runs) {
    if (indices.size() == most_functions && !indices.contains(*run.frame)) continue;
    const auto [entry, is_new] = indices.try_emplace(*run.frame, static_cast<int>(indices.size()));
    if (is_new) track.functions.push_back({frame_name(*run.frame), is_collective(*run.frame)});
    track.slices.push_back({entry->second, run.from, run.length});
  }
  if (thread.is_main) track.places = places_of(thread.samples);
  return track;
}

}  // namespace ddprun
