#include "agent/core/worker_group.hpp"

#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "agent/observe/diagnosis.hpp"
#include "agent/observe/stop_failures.hpp"
#include "agent/output/worker_output.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

// Whether the exit is a crash of this rank alone. Other exits may be about to hit other ranks too,
// or be consequences: an abort after a lost peer, or a scheduler's signal to the whole job.
bool is_isolated_crash(const ExitStatus& exit) {
  return exit.signal == SIGKILL || exit.signal == SIGSEGV || exit.signal == SIGBUS ||
         exit.signal == SIGILL || exit.signal == SIGFPE;
}

// Whether the error comes from a bad path or permissions, rather than a full or failing disk.
bool is_users_mistake(std::error_code error) {
  return std::ranges::count(
             std::array{EACCES, EPERM, EROFS, ENOENT, ENOTDIR, EEXIST, ELOOP, ENAMETOOLONG, EINVAL},
             error.value()) > 0;
}

}  // namespace

WorkerGroup::WorkerGroup(net::EventLoop& loop, Console& console, const AgentConfig& config,
                         NodeWorkspace& workspace, HealthMonitor& health,
                         snapshots::Service& snapshots, EmitEvent emit,
                         std::function<void(int rank)> on_pause)
    : loop_(loop),
      console_(console),
      config_(config),
      emit_(std::move(emit)),
      workspace_(workspace),
      health_(health),
      snapshots_(snapshots),
      keeper_(workspace.keeper),
      breakpoints_(loop, config.host, config.debug_wait, emit_, std::move(on_pause)),
      socket_(loop, workspace.socket_name, workers_, emit_,
              std::bind_front(&Breakpoints::add, &breakpoints_)),
      inspector_(loop, workers_, workspace.cgroups,
                 {.catch_up =
                      [this] {
                        keeper_.read_now();
                        catch_up();
                      },
                  .on_examined = [this](auto reports) { on_examined(std::move(reports)); },
                  .on_slow =
                      [this](const std::string& path) {
                        console_.say(fmt::format(
                            "warning: on {}, {} does not answer, so the verdict does without it",
                            config_.host, path));
                      }}),
      broadcasts_(loop, config.slurm.signals_everyone ? timing::scheduler_spread : 0s) {
  keeper_.attach(
      loop,
      {.on_spawned =
           [this](int local_rank, ProcessHandle process) {
             Worker& worker = workers_.at(local_rank);
             worker.facts.pid = process.pid();
             worker.process = std::move(process);
           },
       .on_not_spawned = [this](int local_rank, int error) { on_not_spawned(local_rank, error); },
       .on_exited = [this](int local_rank, int status,
                           TimePoint at) { on_exited(local_rank, status, at); },
       .on_signalled = [this](int signal) { broadcasts_.note_keepers_signal(signal); },
       .on_standby_lost = [this](int local_rank,
                                 auto& words) { on_standby_lost(local_rank, words); },
       .on_standby_unfit = [this](int local_rank, auto& why) { on_standby_unfit(local_rank, why); },
       .on_swept =
           [this](auto survivors) {
             emit_(lifecycle::Swept{
                 std::move(survivors),
                 stop_signal_ == 0 ? std::vector<Cause>()
                                   : failures_after_stop({plan_.assignment.node_rank, config_.host},
                                                         workers_, killed_, stop_signal_)});
           },
       .on_lost = [this] { on_keeper_lost(); }});
  console_.on_room([this] {
    for (const Worker& worker : workers_) {
      for (const auto& channel : worker.channels) channel->resume();
    }
  });
}

void WorkerGroup::plan(NodePlan node_plan) {
  plan_ = std::move(node_plan);
  snapshots_.begin_attempt(plan_.assignment);
  preloader_.reset();
  for (int local_rank = 0; local_rank < plan_.assignment.workers; ++local_rank) {
    workers_.emplace_back().facts = {
        .rank = plan_.assignment.first_rank + local_rank,
        .local_rank = local_rank,
        .gpu = plan_.pins.empty() ? "" : plan_.pins[local_rank].gpu.entry,
        .program = config_.program.path};
  }
}

void WorkerGroup::set_variables(const Environment& variables) {
  for (const auto& [name, value] : variables) plan_.environment[name] = value;
}

void WorkerGroup::start() {
  if (!workspace_.scratch.path().empty())
    scratch_prefix_ = fmt::format("{}/{}.", workspace_.scratch.path(), workspace_.attempts++);
  const LogRequest request{.job_id = config_.rendezvous.job_id,
                           .attempt = plan_.assignment.attempt,
                           .workers = plan_.assignment.workers,
                           .directory = workspace_.log_directory,
                           .scratch_prefix = scratch_prefix_};
  if (!config_.output.keeps_logs()) {
    logs_ = without_log_files(config_.output, request);
    spawn_all();
    return;
  }
  net::run_within(
      loop_, lifetime_, timing::file_system,
      std::bind_front(open_log_files, config_.output, request),
      [this, request](std::optional<LogFiles> logs) {
        const std::string& given = config_.output.log_dir;
        on_logs_opened(logs ? std::move(*logs)
                            : broken_log_files(config_.output, request,
                                               given.empty() ? "the temporary folder" : given,
                                               std::make_error_code(std::errc::timed_out)));
      });
}

void WorkerGroup::on_logs_opened(LogFiles logs) {
  logs_ = std::move(logs);
  if (is_ending_) return;
  const std::string obstacle = fmt::format("{}: {}", logs_.directory, logs_.error.message());
  if (!logs_.error) {
    if (std::exchange(workspace_.log_directory, logs_.directory) != logs_.directory)
      console_.say("logs are in " + logs_.directory +
                   (config_.console_rank ? " on " + config_.host : ""));
  } else if (plan_.assignment.attempt == 0 && is_users_mistake(logs_.error)) {
    fault(CauseKind::spawn, exit_code::usage, "cannot create its log files in " + obstacle,
          "give --log-dir a directory that can be written");
    return;
  } else {
    console_.say(
        fmt::format("warning: {} cannot create its log files in {}; the job goes on "
                    "without them, and shows their output here",
                    config_.host, obstacle));
  }
  spawn_all();
}

void WorkerGroup::catch_up() {
  socket_.catch_up();
  if (mpi_) mpi_->service().catch_up();
}

void WorkerGroup::serve_mpi() {
  if (!config_.serves_mpi || plan_.assignment.world_size == 1) return;
  const std::string& scratch = workspace_.scratch.path();
  mpi_.emplace(loop_, console_, workers_, plan_.assignment, config_.host,
               scratch.empty() ? "/tmp" : scratch, emit_,
               std::bind_front(&Keeper::remove_in_sweep, &keeper_));
}

void WorkerGroup::spawn_all() {
  begin_watching();
  try {
    serve_mpi();
  } catch (const std::system_error& error) {
    on_not_spawned(0, error.code().value());
    return;
  }
  if (mpi_ && config_.foreign_pmi) {
    mpi_->refuse(*config_.foreign_pmi);
    return;
  }

  std::map<int, Command> standbys;
  for (Worker& worker : workers_) {
    const int local_rank = worker.facts.local_rank;
    worker.is_ordered = true;
    Command command = command_for(worker);
    if (wants_standbys()) standbys[local_rank] = standby_command(command);
    try {
      WorkerStreams streams =
          open_worker_streams(loop_, console_, config_.output, logs_,
                              {worker.facts.rank, local_rank, config_.role, config_.host});
      worker.channels = std::move(streams.channels);
      if (struct stat input{}; fstat(streams.standard_streams[0].get(), &input) == 0)
        worker.stdin_inode = input.st_ino;
      keeper_.spawn(local_rank, std::move(command), std::move(streams.standard_streams));
    } catch (const std::system_error& error) {
      on_not_spawned(local_rank, error.code().value());
      return;
    }
  }
  if (!standbys.empty())
    preloader_.emplace(loop_, config_, workspace_.cgroups, keeper_, workers_, std::move(standbys));
}

void WorkerGroup::warm_up(const NodePlan& guess) {
  if (config_.preload.empty() || workspace_.scratch.path().empty() || !workers_.empty()) return;
  std::map<int, Command> standbys;
  for (int local_rank = 0; local_rank < guess.assignment.workers; ++local_rank)
    standbys[local_rank] = standby_command(command_at(guess, {.local_rank = local_rank}));
  preloader_.emplace(loop_, config_, workspace_.cgroups, keeper_, workers_, std::move(standbys));
}

Command WorkerGroup::command_for(Worker& worker) {
  const int local_rank = worker.facts.local_rank;
  worker.files.error_file = logs_.workers[local_rank].error_file;
  if (!scratch_prefix_.empty())
    worker.files.crash_file = fmt::format("{}{}.crash", scratch_prefix_, local_rank);
  return command_at(plan_, {.local_rank = local_rank,
                            .mpi_port = mpi_ ? mpi_->service().port() : 0,
                            .error_file = worker.files.error_file,
                            .crash_file = worker.files.crash_file});
}

Command WorkerGroup::command_at(const NodePlan& plan, WorkerPlace place) const {
  const int local_rank = place.local_rank;
  place.agent_socket = socket_.address();
  place.scratch_directory = workspace_.scratch.path();
  place.snapshot_socket = snapshots_.address();
  if (!config_.preload.empty() && !workspace_.scratch.path().empty())
    place.imports_file = fmt::format("{}/{}.imports", workspace_.scratch.path(), local_rank);
  if (!plan.pins.empty()) place.pin = plan.pins[local_rank];
  Command command = worker_command(config_, plan.assignment, place, plan.environment);
  if (!plan.cpus.empty()) command.cpus = plan.cpus[local_rank];
  return command;
}

bool WorkerGroup::wants_standbys() const {
  const protocol::RestartPolicy left{config_.policy.max_restarts - plan_.assignment.restarts};
  return !config_.preload.empty() && !scratch_prefix_.empty() && !workspace_.cannot_preload &&
         protocol::may_restart(config_.nodes, left);
}

void WorkerGroup::on_standby_lost(int local_rank, const std::string& last_words) {
  if (is_ending_ || workspace_.cannot_preload) return;
  workspace_.cannot_preload = !last_words.empty();
  if (config_.chose_preload) return;
  console_.say(
      last_words.empty()
          ? fmt::format("warning: the standby for local rank {} on {} died, so a restart "
                        "would start that worker cold",
                        local_rank, config_.host)
          : fmt::format("warning: --preload does not work on {}, so restarts will be cold: {}",
                        config_.host, printable(last_words)));
}

void WorkerGroup::on_standby_unfit(int local_rank, const std::string& why) {
  if (config_.chose_preload || std::exchange(has_said_cold_, true)) return;
  console_.say(fmt::format("rank {} on {} starts cold, because {}",
                           workers_.at(local_rank).facts.rank, config_.host, printable(why)));
}

void WorkerGroup::begin_watching() {
  inspector_.begin_watching();
  if (plan_.assignment.node_rank == 0 && config_.slurm.time_left) {
    const auto gains = [this] { return config_.slurm.requeues || snapshots_.is_in_use(); };
    time_limit_.emplace(loop_, config_, gains, [this](Cause cause) {
      emit_(lifecycle::Abandoned{std::move(cause), true});
    });
  }
  const std::optional<Duration> threshold = config_.timeouts.stall_threshold();
  watcher_.emplace(loop_, workers_, plan_.assignment, threshold, !plan_.pins.empty(),
                   plan_.environment, emit_, [this] { return breakpoints_.hold_job(); });
  viewers_.emplace(
      loop_, workers_, health_, breakpoints_,
      NodeInspector::Node{config_.host, plan_.assignment.node_count, plan_.assignment.world_size,
                          threshold.has_value(), scratch_prefix_},
      emit_);
  if (health_.is_idle()) return;
  // Listing a GPU's processes takes the driver's lock, so it is done less often than polling.
  const Duration interval = 5 * timing::progress_poll(threshold.value_or(1h));
  gpu_watch_.emplace(
      loop_, health_, workers_, plan_.pins, interval, [this](const std::string& text) {
        console_.say(fmt::format("warning: on {}, {}", config_.host, text));
        emit_(lifecycle::Observed{protocol::Notice{job_event::GpuWarning{.text = text}}});
        held_reports_.reset();
        emit_(lifecycle::WorkerChanged{});
      });
}

void WorkerGroup::examine(bool settle) {
  held_reports_.reset();
  inspector_.examine(settle);
  if (!gpu_watch_ || gpu_look_ != GpuLook::not_yet) return;
  gpu_look_ = GpuLook::under_way;
  gpu_watch_->refresh([this] { on_gpus_refreshed(); });
}

void WorkerGroup::on_examined(std::vector<WorkerReport> reports) {
  if (gpu_look_ == GpuLook::under_way) {
    held_reports_ = std::move(reports);
    held_since_ = Clock::now();
  } else {
    emit_(lifecycle::Examined{std::move(reports)});
  }
}

// The held reports are still current: a new GPU fault would have triggered another examination.
void WorkerGroup::on_gpus_refreshed() {
  gpu_look_ = GpuLook::done;
  std::optional<std::vector<WorkerReport>> reports = std::exchange(held_reports_, std::nullopt);
  if (!reports) return;
  for (WorkerReport& report : *reports) report.age += Clock::now() - held_since_;
  on_examined(std::move(*reports));
}

void WorkerGroup::survey(protocol::Survey request, std::vector<StoreWait> store_waits) {
  if (watcher_) {
    watcher_->survey(std::move(request), std::move(store_waits));
  } else {
    emit_(lifecycle::Observed{protocol::NodeSnapshot{.round = request.round}});
  }
}

void WorkerGroup::answer(const inspection::Ask& ask) {
  if (viewers_) {
    viewers_->answer(ask);
  } else {
    emit_(lifecycle::Observed{inspection::Tell{ask.viewer, inspection::Done{}}});
  }
}

bool WorkerGroup::has_rank(int rank) const {
  return std::ranges::count(workers_, rank, [](const Worker& each) { return each.facts.rank; }) > 0;
}

void WorkerGroup::note(const job_event::Debugging& event) {
  breakpoints_.note(event);
  if (event.state != job_event::Debugging::State::wanted || !has_rank(event.rank)) return;
  socket_.catch_up();
  breakpoints_.open_post_mortem(event.rank);
}

void WorkerGroup::on_not_spawned(int local_rank, int error) {
  workers_.at(local_rank).facts.spawn_error = error;
  emit_(lifecycle::WorkerFailed{.settle = true});
  if (graceful_stop_) graceful_stop_->check();
}

void WorkerGroup::on_exited(int local_rank, int wait_status, TimePoint at) {
  Worker& worker = workers_.at(local_rank);
  const ExitStatus exit{.code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
                        .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0,
                        .at = at};
  // Handle the worker's last messages before its exit, above all a value that other ranks wait for.
  catch_up();
  worker.facts.exit = exit;
  const Registrant* const trainer = worker.trainer();
  const bool has_error = trainer != nullptr && trainer->facts.error;

  if (is_ending_) {
    if (is_resizing_)
      on_exit_for_resize(worker,
                         exit.signal == 0 ? exit.code : exit_code::signal_base + exit.signal);
    if (graceful_stop_) graceful_stop_->check();
  } else if (!exit.is_success()) {
    emit_(lifecycle::WorkerFailed{.settle = has_error || !is_isolated_crash(exit)});
  } else if (const WorkerFacts facts = worker.collect_facts();
             hides_failure(facts) || (mpi_ && mpi_->on_finished(worker))) {
    emit_(lifecycle::WorkerFailed{.settle = true});
  } else {
    report_when_logged({facts.rank, logged_error(facts)}, Clock::now() + timing::longest_settling);
  }
}

// Delays the report until the rank's logs are written, so that every node's verdict can mention a
// failed write.
void WorkerGroup::report_when_logged(const lifecycle::WorkerFinished& finished,
                                     TimePoint deadline) {
  if (!config_.output.keeps_logs() || plan_.assignment.node_count == 1) {
    emit_(finished);
    return;
  }
  const bool is_due = console_.logs_are_written() || Clock::now() >= deadline;
  // A write error arrives through the event loop, so wait one more turn.
  logging_waits_.emplace_back(loop_).after(is_due ? 1ms : 10ms, [=, this] {
    if (is_due) {
      emit_(finished);
    } else {
      report_when_logged(finished, deadline);
    }
  });
}

// The worker may only have lost a peer that exited first, so this does not fail the job.
void WorkerGroup::on_exit_for_resize(const Worker& worker, int code) {
  if (code == 0 || code == exit_code::signal_base + SIGTERM) return;
  const std::string text = fmt::format("rank {} on {} ended with code {} as the job was resized",
                                       worker.facts.rank, config_.host, code);
  if (std::ranges::count(config_.policy.fatal_codes, code) == 0) {
    console_.say("warning: " + text + ", and may not have saved");
    return;
  }
  emit_(lifecycle::Abandoned{{.kind = CauseKind::exit,
                              .exit_code = code,
                              .rank = worker.facts.rank,
                              .host = config_.host,
                              .headline = text + ", which is in --no-restart-on",
                              .summary = text},
                             true});
}

// The kernel killed the workers along with the keeper, so no exits will be reported.
void WorkerGroup::on_keeper_lost() {
  keeper_is_lost_ = true;
  fault(CauseKind::node_lost, exit_code::infrastructure,
        fmt::format("lost its workers: their keeper process (pid {}) was killed", keeper_.pid()),
        "look for what killed it, such as the out-of-memory killer (dmesg)");
  if (graceful_stop_) emit_(lifecycle::WorkersGone{});
}

void WorkerGroup::fault(CauseKind kind, int code, const std::string& problem, std::string advice) {
  const std::string text = node_name(plan_.assignment.node_rank, config_.host) + " " + problem;
  emit_(lifecycle::Faulted{{.kind = kind,
                            .exit_code = code,
                            .node_rank = plan_.assignment.node_rank,
                            .host = config_.host,
                            .headline = text,
                            .summary = text,
                            .advice = std::move(advice)}});
}

}  // namespace ddprun
