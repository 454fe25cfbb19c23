#include "agent/process/proc_fs.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <memory>

#include <fmt/core.h>

#include "rendezvous/base/text.hpp"
#include "rendezvous/base/unique_fd.hpp"

namespace ddprun::proc {
namespace {

std::vector<int> numbered_entries(const std::string& path) {
  std::vector<int> numbers;
  const std::unique_ptr<DIR, int (*)(DIR*)> directory(opendir(path.c_str()), closedir);
  if (!directory) return numbers;
  while (const dirent* entry = readdir(directory.get())) {
    if (const auto number = parse_number<int>(entry->d_name)) numbers.push_back(*number);
  }
  return numbers;
}

std::string link_target(const std::string& path) {
  std::array<char, 4096> target{};
  const ssize_t size = readlink(path.c_str(), target.data(), target.size());
  return {target.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
}

}  // namespace

std::string read_file(const std::string& path, std::size_t max_bytes) {
  std::string text;
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  std::array<char, 4096> buffer{};
  while (file && text.size() < max_bytes) {
    const ssize_t size = read(file.get(), buffer.data(), buffer.size());
    if (size <= 0) break;
    text.append(buffer.data(), size);
  }
  return text;
}

std::optional<std::uint64_t> find_number(std::string_view text, std::string_view key, int base) {
  for (std::size_t at = text.find(key); at != std::string_view::npos; at = text.find(key, at + 1)) {
    if (at > 0 && text[at - 1] != '\n') continue;
    const std::string_view rest = text.substr(at + key.size());
    const std::string value(trim(rest.substr(0, rest.find('\n'))));
    std::uint64_t number = 0;
    if (std::from_chars(value.data(), value.data() + value.size(), number, base).ec ==
        std::errc{}) {
      return number;
    }
  }
  return std::nullopt;
}

std::optional<Stat> parse_stat(std::string_view text) {
  // The name may hold spaces and parentheses, so fields count from the last ')'. See proc(5).
  const std::size_t open = text.find('(');
  const std::size_t close = text.rfind(')');
  if (close == std::string_view::npos || open > close) return std::nullopt;
  const std::vector<std::string> fields = split(trim(text.substr(close + 1)), ' ');
  const auto field = [&](std::size_t number) -> std::uint64_t {
    return number - 3 < fields.size() ? parse_number<std::uint64_t>(fields[number - 3]).value_or(0)
                                      : 0;
  };
  if (fields.empty() || fields.front().empty()) return std::nullopt;

  constexpr std::uint64_t exiting_flag = 0x4;
  return Stat{.name = printable(text.substr(open + 1, close - open - 1)),
              .state = fields.front().front(),
              .parent = static_cast<int>(field(4)),
              .start_time = field(22),
              .cpu_ticks = field(14) + field(15) + field(16) + field(17),
              .exiting = (field(9) & exiting_flag) != 0,
              .exit_signal = static_cast<int>(field(52) & 0x7f)};
}

std::optional<Stat> stat_of(int pid) {
  return parse_stat(read_file(fmt::format("/proc/{}/stat", pid)));
}

Signals signals_of(int pid) {
  const std::string status = read_file(fmt::format("/proc/{}/status", pid));
  const auto mask = [&](std::string_view key) { return find_number(status, key, 16).value_or(0); };
  return {.ignored = mask("SigIgn:"),
          .caught = mask("SigCgt:"),
          .hides_handlers = !status.empty() && !contains(status, "SigCgt:"),
          .kill_pending = ((mask("SigPnd:") | mask("ShdPnd:")) >> (SIGKILL - 1) & 1U) != 0,
          .dumping_core = mask("CoreDumping:") != 0};
}

bool is_busy(int pid) {
  return std::ranges::any_of(threads_of(pid), [pid](int thread) {
    const char state = state_of(pid, thread);
    return state == 'R' || state == 'D';
  });
}

std::vector<int> threads_of(int pid) { return numbered_entries(fmt::format("/proc/{}/task", pid)); }

char state_of(int pid, int thread) {
  return parse_stat(read_file(fmt::format("/proc/{}/task/{}/stat", pid, thread)))
      .value_or(Stat{})
      .state;
}

std::vector<int> running_threads(int pid) {
  std::vector<int> threads = threads_of(pid);
  std::erase_if(threads, [pid](int thread) { return state_of(pid, thread) != 'R'; });
  return threads;
}

std::string executable_name(int pid) {
  const std::string path = link_target(fmt::format("/proc/{}/exe", pid));
  return path.substr(path.rfind('/') + 1);
}

std::vector<int> descriptors_of(int pid) {
  return numbered_entries(fmt::format("/proc/{}/fd", pid));
}

std::string descriptor_target(int pid, int fd) {
  return link_target(fmt::format("/proc/{}/fd/{}", pid, fd));
}

bool reads_from_pipe(int pid) { return descriptor_target(pid, STDIN_FILENO).starts_with("pipe:"); }

std::vector<int> children_of(int pid) {
  std::vector<int> children;
  static const bool kernel_lists_children = access("/proc/thread-self/children", R_OK) == 0;
  if (!kernel_lists_children) {
    for (const int other : numbered_entries("/proc")) {
      if (const auto stat = stat_of(other); stat && stat->parent == pid) children.push_back(other);
    }
    return children;
  }
  for (const int thread : threads_of(pid)) {
    const std::string list = read_file(fmt::format("/proc/{}/task/{}/children", pid, thread));
    for (const std::string& word : split(list, ' ')) {
      if (const auto child = parse_number<int>(word)) children.push_back(*child);
    }
  }
  return children;
}

std::vector<int> family_of(int pid) {
  constexpr std::size_t most = 256;
  std::vector<int> family{pid};
  for (std::size_t at = 0; at < family.size() && family.size() < most; ++at) {
    for (const int child : children_of(family[at])) family.push_back(child);
  }
  return family;
}

}  // namespace ddprun::proc
