#include "agent/core/agent.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "agent/core/attempt_checks.hpp"
#include "agent/core/job_announcer.hpp"
#include "agent/core/node_setup.hpp"
#include "agent/launcher_link/control_socket.hpp"
#include "agent/lifecycle/lifecycle.hpp"
#include "agent/lifecycle/step_text.hpp"
#include "agent/network/node_ports.hpp"
#include "agent/network/server_connection.hpp"
#include "agent/output/terminal_modes.hpp"
#include "agent/process/resources.hpp"
#include "agent/process/signals.hpp"
#include "agent/snapshots/service.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/blocked_signals.hpp"
#include "rendezvous/base/trace.hpp"
#include "rendezvous/client/rendezvous_client.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

using namespace lifecycle;
using launcher_link::NodeState;

// While a standalone server is away, nothing else says whether other nodes still need the store.
constexpr Duration store_for_others = 300s;

// There is no console yet. A launcher would take a line on stderr for an error.
void say_driver_is_slow(const AgentConfig& config) {
  if (config.launcher_link) return;
  std::fputs(
      fmt::format("ddprun: on {}, waiting for the GPU driver to answer\n", config.host).c_str(),
      stderr);
}

// Drives the Lifecycle state machine: feeds it events from sockets, signals and workers, and
// carries out its actions.
class Agent {
 public:
  Agent(const AgentConfig& config, Presenter presenter, Recorder& recorder)
      : config_(config),
        presenter_(std::move(presenter)),
        gpus_(survey_gpus(config, [&] { say_driver_is_slow(config); })),
        join_(make_join(config, gpus_)),
        announcer_(loop_, console_, config, presenter_, recorder,
                   [this] {
                     return Standing{.node_rank = node_rank_,
                                     .log_directory = workspace_.log_directory};
                   }),
        workspace_(join_.id),
        server_(loop_, config, console_, rejections_, ports_,
                std::bind_front(&Agent::handle, this)),
        ports_(loop_, config, rejections_, sayer()),
        lifecycle_(completed_join(), server_name(config), Clock::now(),
                   config.slurm.signals_everyone ? timing::scheduler_spread : 0s),
        signals_(loop_, signals_to_watch(config.stop_signals),
                 [this](int signal) { on_own_signal(signal); }) {
    open_worker_group();
    console_.expect(config.output);
    console_.on_missing([this](const MissingOutput& missing) {
      if (launcher_) console_.tell_launcher(missing);
      handle(Observed{missing});
    });
    if (config.launcher_link) {
      launcher_.emplace(loop_, console_, *config.launcher_link, config.timeouts.node,
                        launcher_handlers());
    }
  }

  Verdict run() {
    // Done after forking the keeper, so that it and the workers do not inherit the ignored signals.
    survive_failed_writes();
    for (const std::string& note : config_.notes) announcer_.say(note, Say::Topic::job);
    for (const std::string& warning : gpus_.warnings) console_.say("warning: " + warning);
    for (const std::string& warning : workspace_.warnings) console_.say("warning: " + warning);
    announcer_.set_status("meeting the other nodes");
    handle(Tick{});
    rendezvous_.open();
    loop_.run();

    // From here on a signal must not replace the job's exit code.
    block_all_signals();
    if (verdict_ && !is_drained_) announcer_.finish(*verdict_);
    return verdict_.value_or(Verdict{});
  }

 private:
  Complain sayer() {
    return [this](const std::string& text) { console_.say(text); };
  }

  void open_worker_group() {
    workers_.reset();
    workers_ = std::make_unique<WorkerGroup>(
        loop_, console_, config_, workspace_, health_, snapshots_,
        [this](Event event) { handle(std::move(event)); },
        [this](int rank) {
          announcer_.offer_terminal({rank, lifecycle_.run()}, workers_->has_rank(rank),
                                    own_jobs_prefix() + join_.id);
        });
  }

  // Prints each note once per job, since every attempt would repeat it.
  void say_once(const std::vector<std::string>& notes) {
    for (const std::string& note : notes) {
      if (notes_said_.insert(note).second) console_.say(note);
    }
  }

  protocol::Join completed_join() {
    join_.terms.post_mortem = config_.post_mortem;
    join_.contact.probe_port = ports_.probe_port();
    if (!join_.fault) join_.fault = ports_.fault();
    return join_;
  }

  LauncherLink::Handlers launcher_handlers() {
    return {.on_signal = [this](int signal) { on_signal(signal); },
            .on_abort =
                [this](launcher_link::Abort request) {
                  if (!request.unless_started || (state_ == NodeState::starting &&
                                                  !(request.spares_stay && lifecycle_.is_spare())))
                    abort(std::move(request.cause), true);
                },
            .on_broken =
                [this](const std::string& how) {
                  console_.lose_patience(0s);
                  abort(lost_launcher_cause(config_.node_rank.value_or(0), config_.host, how),
                        false);
                },
            .on_server_moved =
                [this](const launcher_link::Server& server) {
                  rendezvous_.move_endpoint(server.addresses, server.port);
                },
            .on_word =
                [this](const launcher_link::Gone& word) {
                  handle(SeenToEnd{word.id, word.electorate});
                }};
  }

  std::unique_ptr<net::Listener> open_control_socket() {
    const int given = config_.launcher_link ? config_.launcher_link->control_socket : -1;
    return given >= 0 ? net::Listener::adopt(loop_, UniqueFd(given))
                      : net::Listener::local(loop_, own_jobs_prefix() + join_.id);
  }

  launcher_link::NodeStatus status() const {
    launcher_link::NodeStatus status = describe_node(config_, *workers_);
    status.run = lifecycle_.run();
    status.state = lifecycle_.is_spare() ? NodeState::spare : state_;
    status.began = began_;
    return status;
  }

  void ask_for_stacks() {
    if (state_ == NodeState::running) {
      handle(Observed{protocol::WantsStacks{}});
    } else {
      control_.show({"there are no stacks: no workers run just now"});
    }
  }

  void pass_on(inspection::Ask ask) {
    if (state_ == NodeState::running) {
      handle(Observed{std::move(ask)});
    } else {
      control_.tell({ask.viewer, inspection::Expect{}});
    }
  }

  void obey(launcher_link::Message& message) {
    if (launcher_) {
      launcher_->obey(message);
    } else if (const auto* const request = std::get_if<launcher_link::Signal>(&message)) {
      on_signal(request->signal);
    }
  }

  void abort(Cause cause, bool ends_job) {
    // The launcher sees to the nodes that an embedded server would otherwise wait to tell.
    if (verdict_ && verdict_->nodes == 0) on_server_done();
    handle(Abandoned{std::move(cause), ends_job});
  }

  bool is_stop(int signal) const { return std::ranges::count(config_.stop_signals, signal) > 0; }

  void on_own_signal(int signal) {
    if (is_stop(signal)) console_.lose_patience(timing::blocked_output);
    if (is_stop(signal) && final_output_) final_output_->hurry();
    if (signal == SIGWINCH && !launcher_) console_.follow(own_display());
    if (config_.slurm.signals_everyone && !is_stop(signal) && signal != SIGWINCH) {
      workers_->unless_broadcast(signal, [this, signal] { on_signal(signal); });
    } else if (signal == SIGTERM && is_sigterm_for_node_) {
      handle(StopSignal{signal, true, config_.is_replaced});
    } else {
      on_signal(signal);
    }
  }

  void on_signal(int signal) {
    // `ddprun stop` always stops the job, whatever --signals-to-handle says.
    if (is_stop(signal) || signal == SIGTERM) {
      if (verdict_ && signal == SIGINT) on_server_done();
      if (signal == SIGINT) snapshots_.abandon();
      handle(StopSignal{signal});
    } else if (signal == SIGWINCH) {
      workers_->follow_window_size();
    } else {
      handle(UserSignal{signal});
    }
  }

  std::vector<Action> step(Event event) {
    if (!is_tracing()) return lifecycle_.step(std::move(event), Clock::now());
    const std::string cause = cause_text(event);
    std::vector<Action> actions = lifecycle_.step(std::move(event), Clock::now());
    const std::string text = step_text(cause, actions, lifecycle_.current_phase());
    if (!text.empty()) console_.say(trace_line("agent on " + config_.host, text));
    return actions;
  }

  // Carrying out an action can raise events; they wait their turn.
  void handle(Event event) {
    pending_.push_back(std::move(event));
    if (std::exchange(is_handling_, true)) return;
    for (; !pending_.empty(); pending_.pop_front()) {
      for (Action& action : step(std::move(pending_.front()))) {
        std::visit([this](auto& each) { carry_out(each); }, action);
      }
    }
    is_handling_ = false;
    if (lifecycle_.is_spare() && !verdict_ && !std::exchange(was_spare_, true)) {
      if (launcher_) console_.tell_launcher(launcher_link::Started{});
      if (!config_.preload.empty()) workers_->warm_up(plan_as_spare(config_, gpus_));
    }
    if (const TimePoint wake = lifecycle_.next_wake(); wake != wake_.deadline()) {
      wake_.at(wake, [this] { handle(Tick{}); });
    }
  }

  template <class Any>
    requires requires(ServerConnection server, Any action) { server.carry_out(action); }
  void carry_out(Any& action) {
    server_.carry_out(action);
  }
  void carry_out(const inspection::Ask& ask) { workers_->answer(ask); }
  void carry_out(const inspection::Tell& tell) { control_.tell(tell); }
  void carry_out(const Deliver& deliver) { workers_->deliver(deliver.posting); }
  void carry_out(ForwardSignal forward) { workers_->forward(forward.signal); }
  void carry_out(Examine examine) { workers_->examine(examine.settle); }

  void carry_out(protocol::Survey& survey) {
    workers_->survey(std::move(survey), ports_.store_waits());
  }
  void carry_out(const protocol::StackReport& picture) { control_.show(picture.lines); }

  void carry_out(const Print& print) {
    if (announcer_.console_rank() == 0) console_.show(StandardStream::out, -1, "", print.text);
  }

  void carry_out(AskToEnd ask) {
    state_ = NodeState::ending;
    control_.show({"there are no stacks: the job is ending"});
    control_.end_attempt();
    announcer_.take_terminal_back();
    workers_->ask_to_end(ask);
    if (!ask.after_failure && !ask.is_for_resize && config_.slurm.grace_left) {
      // Query Slurm late, so that a large job that checkpoints in time puts no load on slurmctld.
      grace_check_.after(config_.timeouts.shutdown / 2, [this] {
        net::run_in_background(loop_, lifetime_, config_.slurm.grace_left,
                               [this](Duration left) { handle(Reprieved{left}); });
      });
    }
  }
  void carry_out(Sweep sweep) {
    checks_.reset();
    workers_->sweep(sweep.linger, sweep.is_last);
  }

  // Deferred, because the caller is the WorkerGroup that is about to be replaced.
  void carry_out(Renew /*renew*/) {
    renewal_.after(0s, [this] {
      state_ = NodeState::restarting;
      workers_->finish_output();
      open_worker_group();
      health_.rest();
      ports_.renew();
      Renewed renewed{ports_.store_port(rendezvous_.port_mux()), ports_.probe_port(), unfit_};
      if (const std::optional<Cause>& fault = ports_.fault()) renewed.unfit = fault->summary;
      if (workspace_.keeper.is_gone()) renewed.unfit = "its keeper process was killed";
      handle(std::move(renewed));
    });
  }

  void carry_out(protocol::ConsoleLead lead) { announcer_.follow(lead); }
  void carry_out(const Say& say) {
    announcer_.say(presenter_.describe_node(say.event, config_.host), say.topic);
  }

  void carry_out(const protocol::Notice& notice) {
    announcer_.tell(notice.event);
    snapshots_.note(notice.event);
    if (const auto* const debugging = std::get_if<job_event::Debugging>(&notice.event))
      workers_->note(*debugging);
  }

  void carry_out(const Prepare& prepare) {
    node_rank_ = prepare.assignment.node_rank;
    ports_.begin_attempt(prepare.assignment, rendezvous_.port_mux());
    NodeSetup setup = set_up_node(config_, gpus_, prepare.assignment);
    const bool has_gpus = !setup.plan.pins.empty();
    health_.follow(config_.refuses_faulty_gpus ? setup.plan.pins : std::vector<GpuPin>(),
                   config_.refuses_faulty_gpus && has_gpus && prepare.assignment.node_count > 1);
    say_once(setup.notes);
    workers_->plan(std::move(setup.plan));
    if (setup.fault) {
      refuse_attempt(std::move(*setup.fault));
      return;
    }
    const bool is_first = !std::exchange(has_checked_, true);
    checks_.emplace(loop_, config_, prepare.assignment, health_,
                    AttemptChecks::Gpus{has_gpus, is_first ? gpus_.listed_at : TimePoint()},
                    checks_handlers());
  }

  AttemptChecks::Handlers checks_handlers() {
    return {.on_waiting = sayer(),
            .on_notes = [this](const std::vector<std::string>& notes) { say_once(notes); },
            .on_variables = [this](const Environment& set) { workers_->set_variables(set); },
            .on_script = [this](protocol::Software script) { handle(Observed{std::move(script)}); },
            .on_fault = [this](Cause cause) { refuse_attempt(std::move(cause)); },
            .on_passed = [this] { handle(Prepared{}); }};
  }

  void refuse_attempt(Cause cause) {
    if (cause.is_hardware) {
      cause.node_rank = workers_->plan().assignment.node_rank;
      unfit_ = cause.summary;
    }
    handle(Faulted{std::move(cause)});
  }

  void carry_out(StartWorkers /*start*/) {
    carry_out(protocol::Notice{describe_start(config_, workers_->plan())});
    const protocol::Assignment& node = workers_->plan().assignment;
    const std::optional<int> reader = config_.output.stdin_rank;
    state_ = NodeState::running;
    if (launcher_) console_.tell_launcher(launcher_link::Started{node.world_size});
    if (launcher_ && reader >= node.first_rank && reader < node.first_rank + node.workers &&
        !std::exchange(reads_input_, true)) {
      launcher_->ask_for_input();
    }
    ports_.vouch_for_workers(node);
    workers_->start();
  }

  // The verdict comes after the workers' last lines. Meanwhile an embedded server stays for as
  // long as other nodes need it.
  void carry_out(Finish& finish) {
    if (finish.verdict.nodes > 0 && finish.verdict.started_at == 0)
      finish.verdict.started_at = wall_clock() - finish.verdict.elapsed / 1ms;
    announcer_.take_terminal_back();
    verdict_ = finish.verdict;
    is_drained_ = finish.is_drained;
    checks_.reset();
    renewal_.cancel();
    workers_->finish_output();
    const bool others_may_run = finish.verdict.succeeded() && !finish.is_shared;
    rendezvous_.close([this, until = Clock::now() + (others_may_run ? store_for_others : 0s)] {
      leave_store(until);
    });
    snapshots_.close(finish.verdict, [this, finish] { plan_epilogue(finish); });
  }

  void plan_epilogue(const Finish& finish) {
    net::run_in_background(
        loop_, lifetime_,
        std::bind_front(presenter_.plan_epilogue, Ending{finish.verdict, finish.is_shared, status(),
                                                         announcer_.console_rank()}),
        [this, is_shared = finish.is_shared](Epilogue epilogue) {
          close(std::move(epilogue), is_shared);
        });
  }

  void close(Epilogue epilogue, bool is_shared) {
    const auto announce = [this, is_shared, text = epilogue.text](const Verdict& verdict) {
      if (launcher_) console_.tell_launcher(launcher_link::Ended{verdict, is_shared, is_drained_});
      console_.print(text(verdict));
    };
    const auto on_done = [this](const Verdict& verdict) {
      verdict_ = verdict;
      on_output_done();
    };
    final_output_.emplace(loop_, console_, epilogue.verdict, std::move(epilogue.files),
                          launcher_ || epilogue.verdict.succeeded(),
                          FinalOutput::Handlers{announce, on_done});
  }

  void leave_store(TimePoint deadline) {
    if (ports_.store_is_in_use() && Clock::now() < deadline) {
      store_check_.after(100ms, [this, deadline] { leave_store(deadline); });
    } else {
      on_server_done();
    }
  }

  void on_server_done() {
    server_is_done_ = true;
    if (output_is_done_) loop_.stop();
  }

  void on_output_done() {
    output_is_done_ = true;
    if (server_is_done_) loop_.stop();
  }

  const AgentConfig& config_;
  bool is_sigterm_for_node_ = is_sigterm_for_one_node(config_);
  Presenter presenter_;
  VisibleGpus gpus_;
  protocol::Join join_;
  net::EventLoop loop_;
  Console console_{loop_};
  JobAnnouncer announcer_;
  RejectionLog rejections_{sayer()};
  NodeWorkspace workspace_;
  HealthMonitor health_{loop_};
  snapshots::Service snapshots_{loop_,
                                config_,
                                workspace_.cgroups,
                                workspace_.socket_name,
                                {[this](Event event) { handle(std::move(event)); },
                                 std::bind_front(&JobAnnouncer::say, &announcer_)}};
  std::unique_ptr<WorkerGroup> workers_;
  ServerConnection server_;
  RendezvousClient& rendezvous_ = server_.client();
  NodePorts ports_;
  std::optional<AttemptChecks> checks_;
  bool has_checked_ = false;
  std::string unfit_;  // why this node's hardware can take no further attempt
  Lifecycle lifecycle_;
  net::SignalWatch signals_;
  std::optional<LauncherLink> launcher_;
  ControlSocket control_{
      loop_,
      open_control_socket(),
      {[this] { return status(); }, [this](auto& message) { obey(message); },
       [this] { ask_for_stacks(); }, [this](auto ask) { pass_on(std::move(ask)); }}};
  std::time_t began_ = std::time(nullptr);
  NodeState state_ = NodeState::starting;
  int node_rank_ = 0;  // in the latest attempt
  bool reads_input_ = false;
  bool was_spare_ = false;
  std::set<std::string> notes_said_;
  net::Timer renewal_{loop_};
  net::Timer store_check_{loop_};
  net::Timer grace_check_{loop_};
  net::Timer wake_{loop_};
  std::deque<Event> pending_;
  bool is_handling_ = false;
  std::optional<Verdict> verdict_;
  bool is_drained_ = false;  // the verdict is this node's alone, and the job goes on
  std::optional<FinalOutput> final_output_;
  bool server_is_done_ = false;
  bool output_is_done_ = false;
  net::Lifetime lifetime_;
};

}  // namespace

Verdict run_agent(const AgentConfig& config, const Presenter& presenter, Recorder& recorder) {
  raise_soft_limits();
  const TerminalModes terminal;
  Verdict verdict = Agent(config, presenter, recorder).run();
  if (!verdict.succeeded()) terminal.restore();
  return verdict;
}

}  // namespace ddprun
