#include "agent/observe/debuggers.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "agent/observe/native_stacks.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/deadline.hpp"

namespace ddprun {
namespace {

// "ns::Type<int>::call(int) const" becomes "ns::Type::call". Whole signatures fill a screen.
std::string bare_name(const std::string& signature) {
  std::string name;
  int depth = 0;
  for (const char each : replaced(signature, "(anonymous namespace)::", "")) {
    if (each == '<' || each == '(') ++depth;
    if (depth == 0) name += each;
    if ((each == '>' || each == ')') && depth > 0) --depth;
  }
  return replaced(name.substr(0, name.find('@')), " const", "");
}

}  // namespace

std::vector<std::string> debug_main_thread(int pid, TimePoint deadline) {
  const std::string process = std::to_string(pid);
  if (proc::executable_name(pid).starts_with("python")) {
    return parse_py_spy(
        run_tool({"py-spy", "dump", "--nonblocking", "--full-filenames", "--pid", process},
                 deadline)
            .value_or(""));
  }
  const Duration patience = deadline - Clock::now();
  if (patience <= 0s) return {};
  const auto unwind = [pid] { return native_frames(NativeStacks(pid).of_main_thread()); };
  return net::within(patience, unwind).value_or(std::vector<std::string>());
}

// "Thread 12 (idle): "MainThread"", then "    step (train.py:88)" for each frame.
std::vector<std::string> parse_py_spy(std::string_view text) {
  std::vector<std::string> frames;
  for (const std::string& line : split(text, '\n')) {
    if (line.starts_with("Thread ") && contains(line, "\"MainThread\"")) frames.clear();
    const bool is_other_thread = line.starts_with("Thread ") && !frames.empty();
    if (is_other_thread && !contains(text.substr(text.find(line)), "\"MainThread\"")) break;
    const std::size_t open = line.find(" (");
    const std::size_t colon = line.rfind(':');
    if (!line.starts_with("    ") || !line.ends_with(')') || colon == std::string::npos ||
        open > colon) {
      continue;
    }
    frames.push_back(
        fmt::format("File \"{}\", line {}, in {}", line.substr(open + 2, colon - open - 2),
                    line.substr(colon + 1, line.size() - colon - 2), trim(line.substr(0, open))));
  }
  std::ranges::reverse(frames);
  return frames;
}

std::vector<std::string> native_frames(const std::vector<std::string>& names) {
  std::vector<std::string> frames;
  for (std::size_t depth = names.size(); depth > 0; --depth) {
    const std::string name = bare_name(names[depth - 1]);
    // The standard libraries' inner workings would crowd out the program's own frames.
    if (name.empty() || contains(name, "std::_") || name.starts_with("std::function")) continue;
    if (!frames.empty() && frames.back().starts_with("in __") && name.starts_with("__"))
      frames.pop_back();
    frames.push_back("in " + name);
    if (name == "main") break;
  }
  std::ranges::reverse(frames);
  return frames;
}

}  // namespace ddprun
