#include "launcher/remote/filter.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <optional>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "agent/process/spawn.hpp"
#include "agent/process/tool.hpp"
#include "launcher/system/atomic_file.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {

std::string run_filter(const std::vector<std::string>& words, std::string_view input) {
  constexpr Duration patience = 10min;
  const std::optional<std::string> path = find_on_path(words.front(), environment_variable("PATH"));
  if (!path) throw std::runtime_error(words.front() + " is not on PATH; install it");
  const UniqueFd given = open_in_memory("ddprun-input");
  const UniqueFd errors = open_in_memory("ddprun-errors");
  auto [reader, writer] = open_pipe();
  if (!write_all(given, input) || !errors || !reader)
    throw std::system_error(errno, std::generic_category(), "cannot run " + *path);
  lseek(given.get(), 0, SEEK_SET);
  const Spawned tool =
      spawn({*path, words, environment_entries()}, {given.get(), writer.get(), errors.get()}, {});
  if (tool.error != 0)
    throw std::system_error(tool.error, std::generic_category(), "cannot run " + *path);
  writer.reset();

  std::optional<std::string> output = read_until_closed(reader.get(), Clock::now() + patience);
  if (!output) kill(tool.pid, SIGKILL);
  int status = -1;
  waitpid(tool.pid, &status, 0);
  if (output && status == 0) return std::move(*output);
  lseek(errors.get(), 0, SEEK_SET);
  const std::string words_of_tool = read_until_closed(errors.get(), Clock::now() + 1s).value_or("");
  throw std::runtime_error(fmt::format("{} failed: {}", words.front(),
                                       printable(replaced(trim(words_of_tool), "\n", "; "))));
}

}  // namespace ddprun
