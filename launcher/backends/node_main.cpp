#include "launcher/backends/node_main.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "agent/core/agent.hpp"
#include "agent/launcher_link/control_socket.hpp"
#include "agent/workers/worker_command.hpp"
#include "launcher/backends/forwarded_variables.hpp"
#include "launcher/backends/run_node.hpp"
#include "launcher/daemon/daemon_link.hpp"
#include "launcher/daemon/isolation.hpp"
#include "launcher/daemon/job_store.hpp"
#include "launcher/daemon/stdio_service.hpp"
#include "launcher/options/config_file.hpp"
#include "launcher/options/flags.hpp"
#include "launcher/options/usage_error.hpp"
#include "launcher/plan/rendezvous_plan.hpp"
#include "launcher/plan/run_plan.hpp"
#include "launcher/remote/synced_folder.hpp"
#include "launcher/render/report_file.hpp"
#include "launcher/sites/sites.hpp"
#include "launcher/system/account.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/net/local_socket.hpp"
#include "rendezvous/net/tls.hpp"

namespace ddprun {
namespace {

void write_to_launcher(std::string_view bytes) {
  std::fwrite(bytes.data(), 1, bytes.size(), stdout);
  std::fflush(stdout);
}

// Skips heartbeats. Nothing if the launcher goes away first.
std::optional<launcher_link::Message> await_message(launcher_link::Reader& reader) {
  const int longest_silence = static_cast<int>(protocol::Timeouts().node / 1ms);
  std::array<char, 65536> buffer;
  while (true) {
    while (std::optional<launcher_link::Message> message = reader.next()) {
      if (!std::holds_alternative<launcher_link::Heartbeat>(*message)) return message;
    }
    pollfd readable{.fd = STDIN_FILENO, .events = POLLIN};
    if (poll(&readable, 1, longest_silence) <= 0) return std::nullopt;
    const ssize_t size = read(STDIN_FILENO, buffer.data(), buffer.size());
    if (size <= 0) return std::nullopt;
    reader.feed({buffer.data(), static_cast<std::size_t>(size)});
  }
}

// Makes the job's folder, and enters it. Says whether that worked.
bool enter_synced_folder(const launcher_link::Sync& sync, launcher_link::Reader& reader) {
  const auto fetch = [&](const std::vector<int>& indices) {
    write_to_launcher(launcher_link::encode(launcher_link::WantsFiles{indices}));
    std::string archive;
    while (const std::optional<launcher_link::Message> message = await_message(reader)) {
      const std::string& piece = std::get<launcher_link::Archive>(*message).bytes.text;
      if (piece.empty()) return archive;
      archive += piece;
    }
    throw std::runtime_error("the launcher has gone");
  };
  launcher_link::Synced synced;
  try {
    synced = make_synced_folder(sync_directory(), sync, fetch);
    std::filesystem::current_path(synced.folder);
  } catch (const std::exception& error) {
    synced.problem = error.what();
  }
  write_to_launcher(launcher_link::encode(synced));
  return synced.problem.empty();
}

// The host's own programs stay within reach, behind those on the launcher's PATH.
std::string joined_path(std::string launchers, const std::string& own) {
  for (const std::string& folder : split(own, ':')) {
    if (std::ranges::count(split(launchers, ':'), folder) == 0) launchers += ":" + folder;
  }
  return launchers;
}

void take_on_surroundings(const launcher_link::Order& order) {
  const char* const directory = order.directory.text.c_str();
  if (chdir(directory) != 0) {
    const int error = errno;
    const std::string fix =
        error == EACCES
            ? fmt::format("open it to the account {}, which runs the job", own_user_name())
            : "create it there, start from one that every node has, or over ssh give --sync";
    throw std::runtime_error(fmt::format("cannot enter the working directory {}: {}; {}", directory,
                                         error_text(error), fix));
  }
  Environment variables = current_environment();
  const std::string own_path = variables["PATH"];
  variables["PWD"] =
      order.directory.text == "." ? std::filesystem::current_path().native() : directory;
  for (const Bytes& entry : order.environment) {
    const std::size_t equals = entry.text.find('=');
    const std::string name = entry.text.substr(0, equals);
    if (name.starts_with(unless_set_prefix)) {
      variables.try_emplace(name.substr(unless_set_prefix.size()), entry.text.substr(equals + 1));
    } else {
      variables[name] = entry.text.substr(equals + 1);
    }
  }
  if (order.directory.text == ".") {
    hold_synced_folder();
    variables["PATH"] = joined_path(variables["PATH"], own_path);
    // `python -m ddprun` names its own Python, which this host need not have.
    const auto python = variables.find("PYTHON_EXEC");
    if (python != variables.end() && python->second.starts_with(order.called_from.text + "/") &&
        access(python->second.c_str(), X_OK) != 0)
      variables.erase(python);
  }
  // setenv would search the whole list for each of them.
  static std::vector<char*>& entries = *new std::vector<char*>;
  for (const auto& [name, value] : variables)
    entries.push_back(strdup((name + "=").append(value).c_str()));
  entries.push_back(nullptr);
  environ = entries.data();
}

RunPlan plan_order(const launcher_link::Order& order, Installation installation) {
  if (access(order.called_from.text.c_str(), F_OK) == 0)
    installation.called_from = order.called_from.text;
  CommandLine spec;
  for (const launcher_link::GivenSetting& given : order.settings)
    set_option(spec, given.flag, {given.value.text, given.source});
  for (const Bytes& word : order.program) spec.program.push_back(word.text);
  const bool chooses_endpoint = !spec.names_endpoint();
  const bool names_port = spec.master_port.is_given();
  spec.master_address.set_default({"127.0.0.1", "the launcher"});
  loosen_node_ranks(spec);
  spec.shares_threads = is_pbs_count_for_node(own_surroundings()) &&
                        std::ranges::none_of(order.environment, [](const Bytes& entry) {
                          return entry.text.starts_with("OMP_NUM_THREADS=");
                        });

  RunPlan plan = plan_run(spec, installation, environment_variable);
  AgentConfig& config = plan.agent;
  config.console_rank = config.node_rank;
  if (config.nodes.max == 1) return plan;

  label_merged_output(config.output);
  if (!order.secret.empty()) net::load_tls();
  RendezvousConfig& rendezvous = config.rendezvous;
  rendezvous.key = order.secret;
  if (!chooses_endpoint) return plan;
  rendezvous.is_endpoint_lasting = false;
  rendezvous.loopback_only = order.on_one_machine;
  rendezvous.fixed_master_port = names_port;
  rendezvous.hosting =
      order.server ? RendezvousConfig::Hosting::elsewhere : RendezvousConfig::Hosting::appointed;
  if (!names_port) rendezvous.endpoint.port = order.server ? order.server->port : 0;
  if (order.server && !order.on_one_machine) {
    rendezvous.endpoint.host = order.server->addresses.at(0);
    rendezvous.other_addresses.assign(order.server->addresses.begin() + 1,
                                      order.server->addresses.end());
  }
  return plan;
}

// Moves the launcher link off stdin, and replaces stdin with a pipe for the forwarded input.
LauncherLinkOptions rearrange_stdin(launcher_link::Reader unread, const Display& display) {
  UniqueFd from_launcher = duplicate(STDIN_FILENO);
  auto [reader, writer] = open_pipe();
  if (!from_launcher || !reader)
    throw std::system_error(errno, std::generic_category(), "cannot create a pipe");
  dup2(reader.get(), STDIN_FILENO);
  return {.from_launcher = from_launcher.release(),
          .unread = std::move(unread),
          .to_workers_stdin = writer.release(),
          .display = display};
}

// The address that ssh came in by is the one that the user named.
std::string address_in_ssh() {
  const std::vector<std::string> ends =
      split(environment_variable("SSH_CONNECTION").value_or(""), ' ');
  return ends.size() == 4 ? ends[2] : "";
}

launcher_link::Ended failure_to_start(const std::exception& error) {
  const bool is_usage = dynamic_cast<const UsageError*>(&error) != nullptr;
  const std::string problem = fmt::format("on {}, {}", net::host_name(), error.what());
  const int code = is_usage ? exit_code::usage : exit_code::infrastructure;
  return {{.causes = {spawn_cause(code, net::host_name(), problem)}}};
}

// Returns the reason for a failure, or nothing.
std::string record_ending(const std::string& job_directory, service::Record record,
                          const launcher_link::Ended& ended) {
  record.ended = ended;
  return save_record(job_directory, record);
}

}  // namespace

int run_as_node() {
  const Installation installation = find_installation();
  write_to_launcher(launcher_link::greeting);
  launcher_link::Reader reader;
  try {
    std::optional<launcher_link::Message> message = await_message(reader);
    if (const auto* const sync = message ? std::get_if<launcher_link::Sync>(&*message) : nullptr)
      message = enter_synced_folder(*sync, reader) ? await_message(reader) : std::nullopt;
    if (!message) return exit_code::infrastructure;
    if (const auto* const serve = std::get_if<launcher_link::Serve>(&*message)) {
      write_to_launcher(launcher_link::encode(launcher_link::Heartbeat{}));
      serve_on_stdio(own_service(installation.program, serve->slot));
      return 0;
    }
    const auto* const order = std::get_if<launcher_link::Order>(&*message);
    if (order == nullptr) return exit_code::infrastructure;
    // An agent holds the name of its control socket for as long as it lives.
    if (!order->predecessor.empty() && net::listen_local(own_jobs_prefix() + order->predecessor))
      write_to_launcher(launcher_link::encode(launcher_link::Gone{order->predecessor}));
    take_on_surroundings(*order);
    AgentConfig config = plan_order(*order, installation).agent;
    config.launcher_link.emplace(rearrange_stdin(std::move(reader), order->display)).reached_at =
        address_in_ssh();
    return run_node(config, heading_of(config), {},
                    [](const Ending& ending) { return Epilogue{ending.verdict}; });
  } catch (const std::exception& error) {
    const launcher_link::Ended ended = failure_to_start(error);
    write_to_launcher(launcher_link::encode(ended));
    return ended.verdict.exit_code();
  }
}

int run_as_job(const std::string& job_directory, const std::string& shared_key) {
  const Installation installation = find_installation();
  const service::Record record = load_record(job_directory);
  try {
    if (!shared_key.empty()) isolate_job(shared_key);
    launcher_link::Reader reader;
    const launcher_link::Message message =
        await_message(reader).value_or(launcher_link::Heartbeat{});
    const auto* const order = std::get_if<launcher_link::Order>(&message);
    if (order == nullptr) throw std::runtime_error("the daemon gave no order");
    take_on_surroundings(*order);
    RunPlan plan = plan_order(*order, installation);
    LauncherLinkOptions& options =
        plan.agent.launcher_link.emplace(rearrange_stdin({}, order->display));
    close(std::exchange(options.from_launcher, -1));
    options.log_directory = job_directory;
    options.control_socket = duplicate(STDOUT_FILENO).release();
    options.reached_at = order->reached_at.empty() ? address_in_ssh() : order->reached_at;
    dup2(STDERR_FILENO, STDOUT_FILENO);
    const auto conclude = [=](const Ending& ending) {
      service::Record last = record;
      last.status = ending.status;
      Epilogue epilogue{ending.verdict, report_files(plan)};
      epilogue.files.push_back({job_directory, [=](const Verdict& verdict, bool /*is_draft*/) {
                                  return record_ending(job_directory, last,
                                                       {verdict, ending.is_shared});
                                }});
      return epilogue;
    };
    JobHistory heading = heading_of(plan.agent);
    heading.launch = record.launch;
    heading.user = record.user;
    return run_node(plan.agent, std::move(heading), {.job_directory = job_directory}, conclude);
  } catch (const std::exception& error) {
    const launcher_link::Ended ended = failure_to_start(error);
    record_ending(job_directory, record, ended);
    return ended.verdict.exit_code();
  }
}

}  // namespace ddprun
