#include "agent/process/tool.hpp"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>

#include "agent/process/spawn.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {

bool is_runnable(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

std::optional<std::string> find_on_path(const std::string& name,
                                        const std::optional<std::string>& path) {
  if (contains(name, "/")) return is_runnable(name) ? std::optional(name) : std::nullopt;
  for (const std::string& folder : split(path.value_or("/usr/local/bin:/usr/bin:/bin"), ':')) {
    std::string candidate = std::filesystem::path(folder.empty() ? "." : folder) / name;
    if (is_runnable(candidate)) return candidate;
  }
  return std::nullopt;
}

std::vector<std::string> environment_entries() {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return entries;
}

std::optional<std::string> read_until_closed(int fd, TimePoint deadline) {
  std::string text;
  std::array<char, 4096> buffer{};
  while (true) {
    pollfd readable{.fd = fd, .events = POLLIN};
    const int ready =
        poll(&readable, 1, static_cast<int>(std::max(deadline - Clock::now(), {}) / 1ms));
    if (ready < 0 && errno == EINTR) continue;
    if (ready <= 0) return std::nullopt;
    const ssize_t size = read(fd, buffer.data(), buffer.size());
    if (size <= 0) return text;
    text.append(buffer.data(), size);
  }
}

std::optional<std::string> run_tool(const std::vector<std::string>& words, TimePoint deadline) {
  const std::optional<std::string> path = find_on_path(words.front(), environment_variable("PATH"));
  auto [reader, writer] = open_pipe();
  if (!path || !reader) return std::nullopt;
  const UniqueFd nowhere = open_nowhere();
  const Spawned tool = spawn({*path, words, environment_entries()},
                             {nowhere.get(), writer.get(), nowhere.get()}, {});
  if (tool.error != 0) return std::nullopt;
  writer.reset();

  std::optional<std::string> text = read_until_closed(reader.get(), deadline);
  if (!text) kill(tool.pid, SIGKILL);
  int status = -1;
  waitpid(tool.pid, &status, text ? 0 : WNOHANG);
  return WIFEXITED(status) && WEXITSTATUS(status) == 0 ? text : std::nullopt;
}

}  // namespace ddprun
