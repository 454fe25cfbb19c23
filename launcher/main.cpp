#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <exception>

#include "launcher/cli/usage_error.hpp"
#include "launcher/commands/run.hpp"
#include "launcher/fan_out/node.hpp"
#include "launcher/fan_out/piped_transport.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {
namespace {

// A closed standard stream would hand its number to the next file that is opened.
void open_standard_streams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

int launch(const std::vector<std::string>& words) {
  const std::string first = words.empty() ? "" : words.front();
  if (first == node_word) return run_as_node();
  if (first != "--through-srun") return run_command(words, std::nullopt);

  // This is ddprun-srun.
  const auto divide = std::ranges::find(words, "--");
  if (divide == words.end()) {
    throw UsageError("write: ddprun-srun [srun options] -- [ddprun options] PROGRAM [ARGS...]");
  }
  return run_command({divide + 1, words.end()}, std::vector(words.begin() + 1, divide));
}

int complain(const std::exception& error, int code) {
  std::fputs(("ddprun: " + printable(error.what()) + "\n").c_str(), stderr);
  return code;
}

}  // namespace
}  // namespace ddprun

int main(int argc, char** argv) {
  ddprun::open_standard_streams();
  try {
    return ddprun::launch({argv + std::min(argc, 1), argv + argc});
  } catch (const ddprun::UsageError& error) {
    return ddprun::complain(error, ddprun::exit_code::usage);
  } catch (const std::exception& error) {
    return ddprun::complain(error, ddprun::exit_code::infrastructure);
  }
}
