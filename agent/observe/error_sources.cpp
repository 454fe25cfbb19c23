#include "agent/observe/error_sources.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <span>

#include <nlohmann/json.hpp>

#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr std::string_view traceback_header = "Traceback (most recent call last):";
// How many lines, such as warnings at exit, may follow an error that still counts as the final one.
constexpr std::size_t most_trailing_lines = 12;
constexpr std::size_t most_message_lines = 6;

// PyTorch puts "[rank3]: " before each line of a traceback.
std::string_view without_rank_prefix(std::string_view line) {
  const std::size_t end = line.find("]:");
  if (!line.starts_with("[rank") || end == std::string_view::npos) return line;
  line.remove_prefix(end + 2);
  return line.substr(line.starts_with(' ') ? 1 : 0);
}

bool links_exceptions(std::string_view line) {
  return line.starts_with("During handling of the above exception") ||
         line.starts_with("The above exception was the direct cause");
}

struct Traceback {
  std::vector<std::string> frames;
  std::vector<std::string> message;  // and whatever was printed after it
  bool follows_another = false;
};

std::vector<Traceback> split_tracebacks(const std::vector<std::string>& lines) {
  std::vector<Traceback> tracebacks;
  bool is_linked = false;
  bool is_ignored = false;
  std::string_view previous;
  for (const std::string& raw : lines) {
    const std::string_view line = without_rank_prefix(raw);
    if (trim(line).empty()) continue;
    if (line.ends_with(traceback_header)) {
      // Those of other threads and of destructors do not end the program.
      if (!is_linked) is_ignored = previous.starts_with("Exception i");
      if (!is_ignored) tracebacks.push_back({.follows_another = is_linked});
    } else if (!tracebacks.empty() && !is_ignored && !links_exceptions(line)) {
      Traceback& current = tracebacks.back();
      const bool is_frame = current.message.empty() && line.starts_with(' ');
      (is_frame ? current.frames : current.message).emplace_back(line);
    }
    is_linked = links_exceptions(line);
    previous = line;
  }
  return tracebacks;
}

}  // namespace

std::optional<protocol::WorkerError> final_traceback(const std::vector<std::string>& lines) {
  std::vector<Traceback> tracebacks = split_tracebacks(lines);
  if (tracebacks.empty()) return std::nullopt;
  Traceback& last = tracebacks.back();
  if (last.message.empty() || last.message.size() > most_message_lines + most_trailing_lines) {
    return std::nullopt;
  }
  last.message.resize(std::min(last.message.size(), most_message_lines));

  protocol::WorkerError error{.summary = join(last.message, "\n"), .lines = last.frames};
  error.lines.insert(error.lines.end(), last.message.begin(), last.message.end());
  for (std::size_t at = tracebacks.size() - 1; at > 0 && tracebacks[at].follows_another; --at) {
    error.earlier.insert(error.earlier.begin(), join(tracebacks[at - 1].message, "\n"));
  }
  return error;
}

std::optional<protocol::WorkerError> final_cpp_exception(const std::vector<std::string>& lines) {
  constexpr std::string_view announcement = "terminate called after throwing an instance of ";
  constexpr std::string_view what = "what():";
  for (std::size_t at = lines.size(); at-- > 0;) {
    const std::size_t found = lines[at].find(announcement);
    if (found == std::string::npos) continue;
    std::string type = lines[at].substr(found + announcement.size());
    std::erase(type, '\'');
    std::vector<std::string> message;
    for (const std::string& line :
         std::span(lines).subspan(at + 1) | std::views::take(most_message_lines)) {
      if (line.starts_with("Fatal Python error") || line.starts_with("frame #")) break;
      message.push_back(line);
    }
    if (!message.empty() && trim(message.front()).starts_with(what)) {
      message.front() = type + ": " + std::string(trim(trim(message.front()).substr(what.size())));
    } else {
      message = {type};
    }
    return protocol::WorkerError{.summary = join(message, "\n"), .lines = message};
  }
  return std::nullopt;
}

std::optional<protocol::WorkerError> traceback_before_abort(std::vector<std::string> lines) {
  if (lines.empty() || lines.back() != "terminate called without an active exception")
    return std::nullopt;
  lines.pop_back();
  return final_traceback(lines);
}

std::optional<protocol::WorkerError> watchdogs_error(const std::vector<std::string>& lines) {
  const auto is_watchdogs = [](std::string_view line) {
    constexpr std::array<std::string_view, 5> signs{
        "Watchdog caught collective operation timeout", "raised the following async exception",
        "Operation timed out after", "Aborting process on rank", "dump before aborting"};
    return std::ranges::any_of(signs, [&](auto sign) { return contains(line, sign); });
  };
  const auto first = std::ranges::find_if(lines, is_watchdogs);
  if (first == lines.end()) return std::nullopt;
  // NCCL's own account of an error follows on the next lines.
  std::vector<std::string> message;
  for (const std::string& line :
       std::span(first, lines.end()) | std::views::take(most_message_lines)) {
    if (line.starts_with("frame #") || (!message.empty() && line.starts_with('['))) break;
    // A line of PyTorch's log begins with the rank, the time and a source location.
    const std::size_t place = line.find(".cpp:");
    const std::size_t end = place == std::string::npos ? place : line.find("] ", place);
    message.push_back(message.empty() && end != std::string::npos ? line.substr(end + 2) : line);
  }
  return protocol::WorkerError{.summary = join(message, "\n"), .lines = message};
}

std::optional<protocol::WorkerError> parse_error_file(std::string_view json) {
  const auto document = nlohmann::json::parse(json, nullptr, false);
  const auto text_at = [&](const char* path) {
    const nlohmann::json::json_pointer pointer(path);
    const bool found =
        document.is_object() && document.contains(pointer) && document[pointer].is_string();
    return found ? document[pointer].get<std::string>() : std::string();
  };
  const std::string message = text_at("/message") + text_at("/message/message");
  if (message.empty()) return std::nullopt;
  protocol::WorkerError error =
      final_traceback(split(text_at("/message/extraInfo/py_callstack"), '\n'))
          .value_or(protocol::WorkerError{.lines = split(message, '\n')});
  error.summary = message;
  return error;
}

std::vector<std::string> crashed_thread_frames(const std::vector<std::string>& lines) {
  std::vector<std::string> frames;
  bool is_inside = false;
  for (const std::string& line : lines) {
    if (line.starts_with("Current thread 0x") ||
        line.starts_with("Stack (most recent call first)")) {
      frames.clear();
      is_inside = true;
    } else if (is_inside && line.starts_with("  ")) {
      frames.push_back(line);
    } else {
      is_inside = false;
    }
  }
  std::ranges::reverse(frames);
  return frames;
}

std::optional<protocol::WorkerError> fatal_mpi_error(const std::vector<std::string>& lines) {
  const auto first = std::ranges::find_if(lines, [](const std::string& line) {
    return contains(line, "Fatal error in ") || contains(line, "*** An error occurred in ");
  });
  if (first == lines.end()) return std::nullopt;
  // The rest of MPICH's line, or the line of Open MPI's that names the error, is the same on
  // every rank that has it.
  const std::size_t begins = std::min(first->find("Fatal error in "), first->find("An error"));
  std::string summary = replaced(first->substr(begins), ", error stack:", "");
  const auto named =
      std::find_if(first, lines.end(), [](auto& line) { return contains(line, "*** MPI_ERR_"); });
  if (named != lines.end()) summary += ": " + named->substr(named->find("MPI_ERR_"));
  // Only the first line is shown, and all are classified.
  const std::vector<std::string> all(first, lines.end());
  return protocol::WorkerError{.summary = summary + "\n" + join(all, " "), .lines = all};
}

std::optional<protocol::WorkerError> fatal_jax_error(const std::vector<std::string>& lines) {
  constexpr std::string_view words = "JAX distributed service detected fatal errors";
  const auto first = std::ranges::find_if(lines, [&](auto& line) { return contains(line, words); });
  if (first == lines.end()) return std::nullopt;
  const std::vector<std::string> all(first, lines.end());
  return protocol::WorkerError{.summary = std::string(words) + "\n" + join(all, " "), .lines = all};
}

}  // namespace ddprun
