#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <map>

#include "agent/accelerators/vendor.hpp"
#include "agent/frameworks/mpi/pmix_server.hpp"
#include "agent/process/init.hpp"
#include "launcher/backends/call_back.hpp"
#include "launcher/backends/node_main.hpp"
#include "launcher/backends/srun_link.hpp"
#include "launcher/check/participant.hpp"
#include "launcher/commands/inspect.hpp"
#include "launcher/commands/jobs.hpp"
#include "launcher/commands/printing.hpp"
#include "launcher/commands/run.hpp"
#include "launcher/commands/top.hpp"
#include "launcher/daemon/job_starter.hpp"
#include "launcher/options/key_file.hpp"
#include "launcher/options/parser.hpp"
#include "launcher/options/subcommands.hpp"
#include "launcher/options/usage_error.hpp"
#include "launcher/remote/build_id.hpp"
#include "launcher/remote/login_command.hpp"
#include "launcher/render/help.hpp"
#include "launcher/render/status_file.hpp"
#include "launcher/servers/servers.hpp"
#include "launcher/sites/sites.hpp"
#include "rendezvous/analysis/known_errors.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {
namespace {

// A closed standard stream would hand its number to the next file that is opened.
void open_standard_streams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

int run_as_srun_wrapper(const std::vector<std::string>& words) {
  const auto divide = std::ranges::find(words, "--");
  const std::string usage = "ddprun-srun [srun options] -- [ddprun options] PROGRAM [ARGS...]";
  if (words.size() == 2 && (words.back() == "--help" || words.back() == "-h")) {
    return print(
        "Usage: " + usage +
        "\n\nStarts one ddprun on each node through srun, inside or outside an allocation.\n");
  }
  if (divide == words.end()) throw UsageError("write: " + usage);
  const std::vector<std::string> own(divide + 1, words.end());
  const CommandLine line = parse_command_line(own, environment_variable);
  if (!line.subcommand->starts_job())
    throw UsageError("ddprun-srun only starts jobs; use ddprun itself");
  return run_command(line, own, std::vector(words.begin() + 1, divide));
}

int keygen_command(const CommandLine& line) {
  write_new_key(line.operand);
  return 0;
}

int help_command(const CommandLine& line) {
  if (line.operand.empty()) return print(short_help());
  const Subcommand* const subcommand = find_subcommand(line.operand);
  if (subcommand == nullptr)
    throw UsageError("there is no command '" + line.operand + "'; ddprun help lists them");
  return print(subcommand->name == "run" ? full_help() : help_of(*subcommand));
}

int launch(const std::vector<std::string>& words) {
  // These are for ddprun's own use.
  const std::string first = words.empty() ? "" : words.front();
  if (first == node_word) return run_as_node();
  if (first == call_back_word) return run_call_back({words.begin() + 1, words.end()});
  if (first == build_id_word) return print(build_id() + "\n");
  if (first == "--job-ids") return print_job_ids();
  if (first == job_word && words.size() == 3) return run_as_job(words[1], words[2]);
  if (first == hex_words_word) return launch(words_from_hex(words));
  if (const std::optional<int> code = gpu_vendor().run_helper(first)) return *code;
  if (first == gpu_reporter_word)
    return gpu_vendor().run_reporter({words.begin() + 1, words.end()});
  if (first == check::participant_word)
    return check::run_participant({words.begin() + 1, words.end()});
  if (first == mpi::pmix_server_word) return mpi::run_pmix_server({words.begin() + 1, words.end()});
  if (first == "--through-srun") return run_as_srun_wrapper(words);

  const CommandLine line = parse_command_line(words, environment_variable);
  const std::string_view name = line.subcommand->name;
  if (line.subcommand->starts_job()) return run_command(line, words, std::nullopt);
  if (line.help) return print(help_of(*line.subcommand));
  const std::map<std::string_view, int (*)(const CommandLine&)> commands{
      {"ps", ps_command},
      {"status", status_command},
      {"logs", logs_command},
      {"attach", attach_command},
      {"top", top_command},
      {"timeline", timeline_command},
      {"profile", profile_command},
      {"debug", debug_command},
      {"stop", stop_command},
      {"daemon", daemon_command},
      {"rendezvous", rendezvous_command},
      {"keygen", keygen_command},
      {"help", help_command}};
  return commands.at(name)(line);
}

// A job that never began still has an outcome for its site to show.
void tell_site(const std::exception& error, const std::vector<std::string>& words) {
  const Subcommand* const named = words.empty() ? nullptr : find_subcommand(words.front());
  if (named != nullptr && !named->starts_job()) return;
  const std::optional<Site> site = find_site(own_surroundings());
  if (site && site->status_file)
    write_status(*site->status_file, "ddprun: " + printable(error.what()) + "\n");
}

int complain(const std::exception& error, int code, const std::vector<std::string>& words) {
  remark(error.what());
  tell_site(error, words);
  const ErrorText* const known = classify_error_text(error.what());
  if (known != nullptr && code != exit_code::usage) remark("advice: " + std::string(known->advice));
  return code;
}

}  // namespace
}  // namespace ddprun

int main(int argc, char** argv) {
  ddprun::open_standard_streams();
  ddprun::step_aside_from_pid_1();
  const std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  try {
    return ddprun::launch(words);
  } catch (const ddprun::UsageError& error) {
    return ddprun::complain(error, ddprun::exit_code::usage, words);
  } catch (const std::exception& error) {
    return ddprun::complain(error, ddprun::exit_code::infrastructure, words);
  }
}
