#include "launcher/options/subcommands.hpp"

#include <algorithm>
#include <iterator>

namespace ddprun {
namespace {

namespace shared {
constexpr Flag help{
    "", "help", into<&CommandLine::help, at_once>, "", "show these options", Flag::Origin::ddprun,
    'h'};
constexpr Flag hosts{"", "hosts", into<&CommandLine::hosts>, "HOST[:PORT],...",
                     "the daemons to ask (those in the config)"};
constexpr Flag key{"", "key-file", into<&CommandLine::key_file>, "FILE",
                   "the cluster's key (that in the config)"};
constexpr Flag config{"", "config", into<&CommandLine::config>, "FILE",
                      "instead of /etc/ddprun/config.json and the user's"};
constexpr Flag json{"", "json", into<&CommandLine::json>, "", "print JSON"};
constexpr Flag metrics{"", "metrics", into<&CommandLine::metrics>, "ADDR:PORT",
                       "serve /metrics and /healthz there (off)"};
constexpr Flag output{"",
                      "output",
                      into<&CommandLine::output>,
                      "FILE",
                      "where (a name made from the job's id)",
                      Flag::Origin::ddprun,
                      'o'};
}  // namespace shared

std::vector<Subcommand> job_commands() {
  using namespace shared;
  return {
      {"run", "PROGRAM [ARGS...]", "run a job; the word may be left out"},
      {"check", "", "test the nodes, their network and an all-reduce; takes a job's options"},
      {"submit", "PROGRAM [ARGS...]", "start a job through the daemons, print its id and detach"},
      {"ps",
       "",
       "list jobs",
       {{"", "all", into<&CommandLine::all>, "", "add past jobs, and when each began"},
        json,
        hosts,
        key,
        config,
        help}},
      {"status",
       "JOB",
       "show a job's ranks, history and verdict; JOB may be last",
       {{"", "watch", into<&CommandLine::watch>, "", "keep showing it until the job ends"},
        {"", "stacks", into<&CommandLine::stacks>, "",
         "add what each rank is doing and where, and explain any stall"},
        json,
        hosts,
        key,
        config,
        help}},
      {"logs",
       "JOB",
       "print a job's output",
       {{"", "follow", into<&CommandLine::follow>, "", "go on until the job ends",
         Flag::Origin::ddprun, 'f'},
        {"", "rank", into<&CommandLine::rank>, "N", "only this rank's"},
        hosts,
        key,
        config,
        help}},
      {"attach",
       "JOB",
       "follow a job's output from its start, and exit with its code",
       {hosts, key, config, help}},
      {"top",
       "[JOB]",
       "show each rank's pace, waiting, CPU, memory and GPU, live",
       {json, metrics, hosts, key, config, help}},
      {"timeline",
       "JOB",
       "write a job's history as one HTML page",
       {output, hosts, key, config, help}},
      {"profile",
       "[JOB]",
       "sample a running job's ranks into a Perfetto trace",
       {{"", "seconds", into<&CommandLine::seconds>, "SECONDS", "for how long (5)"},
        {"", "rank", into<&CommandLine::rank>, "N", "only this rank"},
        output,
        hosts,
        key,
        config,
        help}},
      {"debug",
       "[JOB]",
       "attach to a rank that has stopped in the debugger",
       {{"", "rank", into<&CommandLine::rank>, "N", "which (the lowest that has)"},
        hosts,
        key,
        config,
        help}},
      {"stop", "JOB", "ask a job to stop, and wait until it has", {hosts, key, config, help}},
  };
}

std::vector<Subcommand> other_commands() {
  using namespace shared;
  return {
      {"daemon",
       "",
       "start jobs on this node for whoever holds the key",
       {{"", "listen", into<&CommandLine::listen>, "ADDR:PORT",
         "where (every address, port 29600)"},
        key,
        {"", "state-dir", into<&CommandLine::state_dir>, "DIR",
         "for job records and logs (under ~/.local/state)"},
        metrics,
        config,
        help}},
      {"rendezvous",
       "",
       "be the meeting point of any number of jobs",
       {{"", "listen", into<&CommandLine::listen>, "ADDR:PORT",
         "where (127.0.0.1:29400); any other needs a key"},
        {"", "key-file", into<&CommandLine::key_file>, "FILE", "admit only nodes with this key"},
        metrics,
        help}},
      {"keygen", "FILE", "write a new key", {help}},
      {"help", "[COMMAND]", "describe ddprun, or one of these commands", {help}},
  };
}

}  // namespace

std::span<const Subcommand> all_subcommands() {
  static const std::vector<Subcommand> subcommands = [] {
    std::vector<Subcommand> all = job_commands();
    std::ranges::move(other_commands(), std::back_inserter(all));
    return all;
  }();
  return subcommands;
}

const Subcommand* find_subcommand(std::string_view word) {
  const auto found = std::ranges::find(all_subcommands(), word, &Subcommand::name);
  return found == all_subcommands().end() ? nullptr : &*found;
}

}  // namespace ddprun
