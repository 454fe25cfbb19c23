#include "launcher/options/flags.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <numeric>
#include <vector>

#include <fmt/core.h>

#include "launcher/options/usage_error.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

using Line = CommandLine;

constexpr auto torchrun = Flag::Origin::torchrun;
constexpr auto ours = Flag::Origin::ddprun;
constexpr auto newer_torchrun = Flag::Origin::newer_torchrun;

constexpr auto newer = Flag::Origin::newer;

constexpr std::string_view meeting_group = "Meeting";
constexpr std::string_view program_group = "Program";
constexpr std::string_view devices_group = "Devices";
constexpr std::string_view failures_group = "Failures";
constexpr std::string_view output_group = "Output";
constexpr std::string_view no_effect_group = "No effect";

constexpr Target add_variable{
    .set = [](Line& line, Setting entry) { line.variables.push_back(std::move(entry.value)); },
    .is_at_once = true};

// Users cannot write it, but it travels to the nodes as the others do.
constexpr Flag check_flag{"", "check", into<&Line::is_check>};

constexpr auto flag_table = std::to_array<Flag>({
    {common_group, "nnodes", into<&Line::nodes>, "N", "number of nodes (1), or MIN:MAX to resize",
     torchrun},
    {common_group, "nproc-per-node", into<&Line::workers>, "N",
     "workers on this node (one per GPU), gpu, cpu or auto", torchrun},
    {common_group, "rdzv-endpoint", into<&Line::endpoint>, "HOST:PORT",
     "where the nodes meet (127.0.0.1:29500)", torchrun},
    {common_group, "node-rank", into<&Line::node_rank>, "N", "this node's place (chosen for it)",
     torchrun},
    {common_group, "hosts", into<&Line::hosts>, "A,B,...", "start every node from here, over ssh"},
    {common_group, "report", into<&Line::report>, "FILE", "write the verdict as JSON"},
    {common_group, "dry-run", into<&Line::dry_run>, "",
     "print the plan and its sources; start nothing"},
    {common_group, "help-all", into<&Line::help_all, at_once>, "", "describe every option"},

    {meeting_group, "hostfile", into<&Line::hostfile>, "FILE",
     "as --hosts, from a file such as mpirun reads"},
    {meeting_group, "sync", into<&Line::sync>, "",
     "with --hosts, carry the working directory to each", newer},
    {meeting_group, "detach", into<&Line::detach>, "", "print the job's id, and leave it running",
     newer},
    {meeting_group, "master-addr", into<&Line::master_address>, "HOST",
     "the endpoint's host, unless --rdzv-endpoint is given", torchrun},
    {meeting_group, "master-port", into<&Line::master_port>, "PORT",
     "the endpoint's port, and MASTER_PORT (29500)", torchrun},
    {meeting_group, "rdzv-backend", into<&Line::backend>, "static|c10d",
     "c10d lets the kernel pick MASTER_PORT (static)", torchrun},
    {meeting_group, "rdzv-id", into<&Line::job_id>, "ID",
     "the job's id, the same on every node (none)", torchrun},
    {meeting_group, "rdzv-conf", into<&Line::rendezvous_conf>, "KEY=VALUE,...",
     "torchrun's timeouts, and is_host", torchrun},
    {meeting_group, "standalone", into<&Line::standalone>, "",
     "one node, a free port and a random job id", torchrun},
    {meeting_group, "local-addr", into<&Line::local_address>, "HOST",
     "the address at which peers reach this node", torchrun},
    {meeting_group, "join-timeout", into<&Line::join_timeout>, "SECONDS",
     "wait this long for missing nodes (600)"},
    {meeting_group, "no-network-check", into<&Line::no_network_check>, "",
     "start even if a port or an interface looks wrong"},
    {meeting_group, "key-file", into<&Line::key_file>, "FILE",
     "admit only nodes with this key, and encrypt"},
    {meeting_group, "config", into<&Line::config>, "FILE",
     "names the daemons, their key and a rendezvous server"},
    {meeting_group, "store", into<&Line::store>, "agent|worker|open",
     "who hosts PyTorch's store (agent); open admits outsiders"},

    {program_group, "module", into<&Line::module>, "", "run PROGRAM as with python -m", torchrun,
     'm'},
    {program_group, "no-python", into<&Line::no_python>, "",
     "run PROGRAM itself, whatever its name", torchrun},
    {program_group, "run-path", into<&Line::run_path>, "",
     "run PROGRAM under Python, whatever its name", torchrun},
    {program_group, "env", add_variable, "NAME[=VALUE]",
     "set a variable on every node; may be repeated"},
    {program_group, "role", into<&Line::role>, "NAME", "the workers' ROLE_NAME (default)",
     torchrun},
    {program_group, "local-rank-arg", into<&Line::local_rank_flag>, "hyphen|underscore",
     "pass --local-rank=N or --local_rank=N first"},
    {program_group, "no-mpi", into<&Line::no_mpi>, "",
     "let each worker use MPI alone, not as one world"},
    {program_group, "no-python-hook", into<&Line::no_python_hook>, "",
     "add nothing to Python workers"},
    {program_group, "checkpoint-dir", into<&Line::checkpoint_dir>, "DIR",
     "keep snapshots of training state here, and resume", newer},

    {devices_group, "device", into<&Line::device>, "auto|cuda|cpu",
     "cuda insists on GPUs; cpu assigns none (auto)"},
    {devices_group, "gpu-visibility", into<&Line::gpu_visibility>, "all|own",
     "which GPUs each worker sees (all)"},
    {devices_group, "virtual-local-rank", into<&Line::virtual_local_rank>, "",
     "LOCAL_RANK=0 and --gpu-visibility own", torchrun},
    {devices_group, "numa-binding", into<&Line::numa_binding>, "node|socket|exclusive|core-complex",
     "keep each worker on CPUs near its GPU", torchrun},

    {failures_group, "max-restarts", into<&Line::max_restarts>, "N",
     "restart the whole job this often after failures (0)", torchrun},
    {failures_group, "no-restart-on", into<&Line::fatal_codes>, "CODES",
     "exit codes that end the job at once, as in 2,70-79"},
    {failures_group, "preload", into<&Line::preload>, "MODULES",
     "import these ahead of a restart (torch, if used), or off"},
    {failures_group, "health-command", into<&Line::health_command>, "COMMAND",
     "a node takes part only if this succeeds there", newer},
    {failures_group, "requeue", into<&Line::requeue>, "",
     "at Slurm's time limit, stop and queue the job again", newer},
    {failures_group, "node-timeout", into<&Line::node_timeout>, "SECONDS",
     "silence after which a node is lost (120)"},
    {failures_group, "shutdown-timeout", into<&Line::shutdown_timeout>, "SECONDS",
     "grace after a requested stop (30)", torchrun},
    {failures_group, "teardown-timeout", into<&Line::teardown_timeout>, "SECONDS",
     "grace after a failure (5)"},
    {failures_group, "stall-warn", into<&Line::stall_warn>, "SECONDS",
     "explain a wait that lasts this long (60), or off"},
    {failures_group, "stall-timeout", into<&Line::stall_timeout>, "SECONDS",
     "end the job for one that lasts this long (off)"},
    {failures_group, "pdb", into<&Line::post_mortem>, "",
     "debug the rank that failed, before teardown", newer},
    {failures_group, "debug-wait", into<&Line::debug_wait>, "SECONDS",
     "how long a breakpoint waits for a terminal (600)", newer},
    {failures_group, "signals-to-handle", into<&Line::stop_signals>, "SIGNALS",
     "signals that stop the job (TERM, INT, HUP, QUIT)", torchrun},

    {output_group, "label", into<&Line::label>, "auto|always|never",
     "put the rank before each line (auto: on a terminal)"},
    {output_group, "log-dir", into<&Line::log_dir>, "DIR", "where log and error files go",
     torchrun},
    {output_group, "redirects", into<&Line::redirects>, "STREAMS",
     "to files only: 1 stdout, 2 stderr, 3 both, or 0:1,1:3", torchrun, 'r'},
    {output_group, "tee", into<&Line::tee>, "STREAMS", "to files and the console, chosen likewise",
     torchrun, 't'},
    {output_group, "log-line-prefix-template", into<&Line::tee_label>, "TEXT",
     "the label of teed lines, as in '${hostname}:${rank} '", newer_torchrun},
    {output_group, "local-ranks-filter", into<&Line::shown_local_ranks>, "RANKS",
     "show only these local ranks", torchrun},
    {output_group, "duplicate-stdout-filters", into<&Line::stdout_filters>, "TEXTS",
     "copy teed lines with one of these to a file", torchrun},
    {output_group, "duplicate-stderr-filters", into<&Line::stderr_filters>, "TEXTS",
     "the same for stderr", torchrun},
    {output_group, "json", into<&Line::json>, "",
     "for ddprun check: print JSON instead of a table"},
    {output_group, "stdin-rank", into<&Line::stdin_rank>, "RANK",
     "the rank that gets stdin (0), or none"},

    {no_effect_group, "monitor-interval", into<&Line::monitor_interval>, "SECONDS",
     "ddprun does not poll", torchrun},
    {no_effect_group, "start-method", into<&Line::start_method>, "spawn|fork|forkserver",
     "workers are always fresh processes", torchrun},
    {no_effect_group, "exit-barrier-timeout", into<&Line::exit_barrier_timeout>, "SECONDS",
     "every node waits for the job's end", newer_torchrun},
    {no_effect_group, "logs-specs", into<&Line::logs_specs>, "default",
     "other values are Python plug-ins", torchrun},
    {no_effect_group, "event-log-handler", into<&Line::event_log_handler>, "null",
     "other values are Python plug-ins", torchrun},

    {"About", "help", into<&Line::help, at_once>, "", "show the common options", ours, 'h'},
    {"About", "version", into<&Line::version, at_once>, "", "show the version"},
    {"About", "print-completion", into<&Line::completion, at_once>, "bash|zsh",
     "print a shell's completion script", newer_torchrun},
});

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t at = 0; at < to.size(); ++at) {
      const std::size_t changed = diagonal + (letter == to[at] ? 0 : 1);
      diagonal = row[at + 1];
      row[at + 1] = std::min({changed, row[at] + 1, diagonal + 1});
    }
  }
  return row.back();
}

std::string suggestion_for(const std::string& name, std::span<const Flag> among) {
  if (name == "use-env") return "workers always get LOCAL_RANK in the environment, so drop it";
  // It may also be a mistyped abbreviation, which is a worse guess.
  const auto distance = [&](const Flag& flag) {
    const std::size_t to_whole = edit_distance(name, flag.name);
    return name.size() < 5
               ? to_whole
               : std::min(to_whole, edit_distance(name, flag.name.substr(0, name.size())) + 1);
  };
  const Flag& nearest = *std::ranges::min_element(among, {}, distance);
  if (distance(nearest) > std::max<std::size_t>(2, name.size() / 3)) return "see ddprun --help";
  return fmt::format("did you mean --{}?", nearest.name);
}

}  // namespace

std::vector<std::string> Flag::variables() const {
  if (name == "key-file") return {"DDPRUN_KEY_FILE"};
  if (name == "config") return {"DDPRUN_CONFIG"};
  if (origin == ours || origin == newer || name == "logs-specs" || name == "numa-binding" ||
      name == "print-completion")
    return {};
  std::string pet = "PET_";
  for (const char each : name) pet += each == '-' ? '_' : static_cast<char>(std::toupper(each));
  if (name == "shutdown-timeout") return {pet, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"};
  return {pet};
}

std::span<const Flag> all_flags() { return flag_table; }

std::vector<GivenOption> given_options(const JobSpec& spec) {
  const CommandLine line{spec};
  std::vector<GivenOption> given;
  const auto add = [&](const Flag& flag) {
    if (flag.target.text != nullptr && flag.target.text(line).is_given())
      given.push_back({&flag, flag.target.text(line).setting()});
  };
  std::ranges::for_each(flag_table, add);
  add(check_flag);
  std::ranges::sort(given, {}, [](const GivenOption& each) { return each.flag->name; });
  return given;
}

void set_option(CommandLine& line, std::string_view name, Setting setting) {
  (name == check_flag.name ? check_flag : find_flag(name)).target.set(line, std::move(setting));
}

const Flag& find_flag(std::string_view spelling, std::span<const Flag> among) {
  std::string name(spelling);
  std::ranges::replace(name, '_', '-');
  std::vector<const Flag*> matches;
  for (const Flag& flag : among) {
    if (flag.name == name) return flag;
    if (!name.empty() && flag.name.starts_with(name)) matches.push_back(&flag);
  }
  if (matches.empty())
    throw UsageError(fmt::format("unknown option --{}; {}", spelling, suggestion_for(name, among)));
  const Flag& oldest = **std::ranges::min_element(matches, {}, &Flag::origin);
  if (std::ranges::count(matches, oldest.origin, &Flag::origin) == 1) return oldest;

  std::vector<std::string> names;
  names.reserve(matches.size());
  for (const Flag* flag : matches) names.push_back(fmt::format("--{}", flag->name));
  throw UsageError(fmt::format("--{} is ambiguous; it could be {}", spelling, join(names, ", ")));
}

}  // namespace ddprun
