#include "launcher/plan/run_plan.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "agent/frameworks/mpi/foreign_pmi.hpp"
#include "agent/process/resources.hpp"
#include "launcher/options/key_file.hpp"
#include "launcher/options/values.hpp"
#include "launcher/plan/check_options.hpp"
#include "launcher/plan/program.hpp"
#include "launcher/plan/rendezvous_plan.hpp"
#include "launcher/system/atomic_file.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

int usable_cpus() {
  return std::clamp(static_cast<int>(allowed_cpus().size()), 1, protocol::max_workers_per_node);
}

void plan_workers(const JobSpec& spec, AgentConfig& config) {
  spec.device.apply_to(config.device);
  spec.gpu_visibility.apply_to(config.gpu_visibility);
  spec.numa_binding.apply_to(config.numa_binding);
  if (spec.virtual_local_rank) {
    config.virtual_local_rank = true;
    config.gpu_visibility = GpuVisibility::own;
  }
  if (!spec.workers) return;
  switch (spec.workers->kind) {
    case WorkerCount::Kind::number: config.workers = spec.workers->number; break;
    case WorkerCount::Kind::per_cpu: config.workers = usable_cpus(); break;
    case WorkerCount::Kind::automatic: config.workers_without_gpus = usable_cpus(); break;
    case WorkerCount::Kind::per_gpu:
      if (config.device == DeviceChoice::cpu)
        throw UsageError("--device cpu leaves no GPUs to count; give --nproc-per-node a number");
      config.device = DeviceChoice::cuda;
  }
}

void plan_supervision(const JobSpec& spec, AgentConfig& config) {
  spec.join_timeout.apply_to(config.timeouts.join);
  spec.node_timeout.apply_to(config.timeouts.node);
  spec.stall_warn.apply_to(config.timeouts.stall_warn);
  spec.stall_timeout.apply_to(config.timeouts.stall);
  spec.shutdown_timeout.apply_to(config.timeouts.shutdown);
  spec.teardown_timeout.apply_to(config.timeouts.teardown);
  spec.stop_signals.apply_to(config.stop_signals);
  if (spec.stop_signals) config.stop_signal_names = spec.stop_signals.setting().value;
  config.policy = spec.restart_policy();
  config.post_mortem = static_cast<bool>(spec.post_mortem);
  spec.debug_wait.apply_to(config.debug_wait);
  if (spec.post_mortem && spec.no_python_hook)
    throw UsageError("--pdb works through the Python hook; drop --no-python-hook");
  config.checks_network = !spec.no_network_check;
  spec.health_command.apply_to(config.health_command);
  spec.checkpoint_dir.apply_to(config.checkpoint_dir);
  if (spec.checkpoint_dir && config.checkpoint_dir.empty())
    throw UsageError("--checkpoint-dir is empty; name a folder");
}

// With PyTorch's store TLS, PyTorch's own server must host the store, as only it is sure to match
// its clients.
void plan_store(const JobSpec& spec, const ReadVariable& read_variable, AgentConfig& config) {
  spec.store.apply_to(config.store);
  for (const char* name : {"CERT", "KEY", "CA", "PSK", "PSK_FILE"}) {
    const std::string variable = fmt::format("TORCH_TCPSTORE_TLS_{}", name);
    if (read_variable(variable.c_str()).value_or("").empty()) continue;
    if (spec.store && config.store != StoreHost::worker) {
      throw UsageError(fmt::format(
          "{} is set, and only PyTorch's own store speaks TLS; drop --store, or unset it",
          variable));
    }
    config.store = StoreHost::worker;
  }
}

OutputOptions plan_output(const JobSpec& spec, const ReadVariable& read_variable) {
  OutputOptions output;
  spec.label.apply_to(output.label);
  spec.log_dir.apply_to(output.log_dir);
  spec.redirects.apply_to(output.redirects);
  spec.tee.apply_to(output.tee);
  spec.stdout_filters.apply_to(output.stdout_filters);
  spec.stderr_filters.apply_to(output.stderr_filters);
  spec.stdin_rank.apply_to(output.stdin_rank);
  if (!spec.shown_local_ranks->empty()) output.shown_local_ranks = *spec.shown_local_ranks;
  std::string label = read_variable("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").value_or("");
  spec.tee_label.apply_to(label);
  if (!label.empty()) output.tee_label = label;
  return output;
}

void plan_program(const JobSpec& spec, const Installation& installation,
                  const ReadVariable& read_variable, AgentConfig& config) {
  config.command_text = printable(join(spec.program, " "));
  auto resolved = resolve_program(spec, installation, read_variable, config.host);
  if (auto* const program = std::get_if<Program>(&resolved)) {
    config.program = std::move(*program);
    const std::string& name = spec.program.front();
    if (config.program.invocation.size() > 1 && name.ends_with(".sh")) {
      config.notes.push_back(
          fmt::format("warning: {} is run by Python; a shell script needs chmod +x", name));
    }
  } else {
    config.fault = std::get<Cause>(resolved);
  }
  spec.local_rank_flag.apply_to(config.program.local_rank_flag);
  spec.role.apply_to(config.role);
  for (const std::string& entry : spec.variables)
    config.named_variables.insert(entry.substr(0, entry.find('=')));
  config.serves_mpi = !spec.no_mpi;
  if (const Program& program = config.program; config.serves_mpi && program.invocation.size() == 1)
    config.foreign_pmi = mpi::foreign_pmi_of_command(program.path, program.arguments);

  if (spec.no_python_hook) return;
  const std::filesystem::path hook = installation.libexec / "python";
  std::error_code ignored;
  if (std::filesystem::exists(hook / "sitecustomize.py", ignored) &&
      !contains(hook.native(), ":")) {
    config.python_hook_directory = hook;
  } else {
    config.notes.push_back(
        fmt::format("warning: the Python hook in {} is missing or cannot go on PYTHONPATH; "
                    "verdicts will go by stderr",
                    hook.native()));
  }
}

void plan_preload(const JobSpec& spec, AgentConfig& config) {
  // PyTorch's optimisers import the second on first use, which is as slow as the first.
  config.chose_preload = !spec.preload && config.may_restart() &&
                         config.program.invocation.size() > 1 &&
                         !config.python_hook_directory.empty();
  if (config.chose_preload) config.preload = "torch,torch._dynamo";
  if (!spec.preload || *spec.preload == "off") return;
  config.preload = *spec.preload;
  if (spec.no_python_hook)
    throw UsageError("--preload works through the Python hook; drop --no-python-hook");
  const bool is_python =
      config.program.invocation.size() > 1 ||
      std::filesystem::path(config.program.path).filename().native().starts_with("python");
  if (!is_python && !config.fault) {
    throw UsageError(
        fmt::format("--preload is for a Python script or -m MODULE, but '{}' is run as a program; "
                    "name the script itself, or give --run-path",
                    spec.program.front()));
  }
  if (!config.may_restart())
    config.notes.emplace_back(
        "warning: --preload has no effect without --max-restarts or --nnodes MIN:MAX");
}

// The agents' own test of the network would end the job at the first problem.
void plan_check(const JobSpec& spec, const Installation& installation, AgentConfig& config) {
  config.command_text = "ddprun check";
  config.program = {.path = installation.program,
                    .invocation = {"ddprun", check::participant_word},
                    .arguments = check::participant_arguments(
                        {installation.libexec / "probe", config.advertised_address,
                         config.timeouts.stall, static_cast<bool>(spec.json)})};
  config.timeouts.stall_warn = config.timeouts.stall = std::nullopt;
  config.checks_network = false;
  config.policy = {};
  config.nodes.min = config.nodes.max;
  config.output.stdin_rank.reset();
}

}  // namespace

void label_merged_output(OutputOptions& output) {
  if (output.label == LabelMode::automatic) output.label = LabelMode::always;
  if (output.tee_label == OutputOptions().tee_label) output.tee_label = "[${role_name}${rank}]:";
}

RunPlan plan_run(const JobSpec& spec, const Installation& installation,
                 const ReadVariable& read_variable) {
  RunPlan plan{.torch_error_file = read_variable("TORCHELASTIC_ERROR_FILE").value_or(""),
               .status_file = spec.status_file,
               .is_id_from_command = spec.is_id_from_command,
               .meeting_advice = spec.meeting_advice};
  AgentConfig& config = plan.agent;
  config.notes = spec.notes;
  config.is_replaced = config.rendezvous.hands_names_on = spec.is_replaced;
  config.shares_threads = spec.shares_threads;
  config.host = net::host_name();
  plan.endpoint_source = plan_rendezvous(spec, config);
  if (spec.key_file && config.nodes.max > 1)
    config.rendezvous.key = read_key_file(spec.key_file.setting(), spec.is_key_private);
  plan_workers(spec, config);
  plan_supervision(spec, config);
  plan_store(spec, read_variable, config);
  config.output = plan_output(spec, read_variable);
  if (spec.is_check) {
    plan_check(spec, installation, config);
    config.refuses_faulty_gpus = false;
  } else {
    plan_program(spec, installation, read_variable, config);
    plan_preload(spec, config);
  }

  if (spec.report) {
    plan.report_file = *spec.report;
    // Check the report's path now rather than after a week of training.
    const std::string problem =
        net::within(timing::blocked_output, std::bind_front(why_unwritable, plan.report_file))
            .value_or("");
    if (!problem.empty()) {
      throw UsageError(fmt::format("--report cannot write '{}': {}", plan.report_file, problem));
    }
  }
  return plan;
}

}  // namespace ddprun
