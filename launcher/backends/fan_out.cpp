#include "launcher/backends/fan_out.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <deque>
#include <thread>
#include <utility>

#include "agent/process/resources.hpp"
#include "agent/process/signals.hpp"
#include "agent/viewer/debug_terminal.hpp"
#include "launcher/daemon/daemon_channel.hpp"
#include "launcher/history/history_recorder.hpp"
#include "launcher/render/event_text.hpp"
#include "launcher/render/report_file.hpp"
#include "launcher/render/verdict_text.hpp"
#include "rendezvous/base/blocked_signals.hpp"
#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/base/trace.hpp"
#include "rendezvous/net/background.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

FinalOutput::Handlers final_output_handlers(net::EventLoop& loop, Console& console,
                                            int& exit_code) {
  return {[&](const Verdict& verdict) { console.print(verdict_text(verdict)); },
          [&](const Verdict& verdict) {
            exit_code = verdict.exit_code();
            loop.stop();
          }};
}

// Carries out the LaunchController's actions, and relays the streams.
class Launcher {
 public:
  explicit Launcher(const FanOut& plan)
      : plan_(plan),
        controller_(plan.node_list),
        transports_(plan.nodes.size()),
        signals_(loop_, signals_to_watch(plan.run.agent.stop_signals),
                 [this](int signal) { on_signal(signal); }) {
    if (plan.heading)
      history_.emplace(*plan.heading, recorded_text,
                       HistoryRecorder::Places{.in_home = true, .from_the_start = true});
    console_.expect(plan.run.agent.output);
    console_.on_room([this] {
      if (!console_.is_full(StandardStream::out) && !console_.is_full(StandardStream::err))
        hold_all(false);
    });
  }

  std::optional<int> run() {
    for (const std::string& note : plan_.notes) console_.say(note);
    if (history_) history_->save({});
    carry_out(controller_.start());
    beat_later();
    loop_.run();
    if (exit_code_) block_all_signals();
    if (history_ && verdict_) history_->finish({}, *verdict_);
    if (history_ && !history_->flush() && !verdict_)
      std::fputs(
          "ddprun: warning: the job's record cannot be written here, so look for the job on its "
          "hosts\n",
          stderr);
    return exit_code_;
  }

 private:
  void beat_later() {
    heartbeat_.after(launcher_link::heartbeat_interval, [this] {
      beat_later();
      note_pause();
      // A daemon keeps the rest of its log for as long as it is held.
      if (is_held_ && controller_.has_failed() &&
          ++blocked_beats_ * launcher_link::heartbeat_interval >= timing::blocked_reader &&
          console_.blocked_for() >= timing::blocked_reader) {
        give_up_output();
      }
      carry_out(controller_.on_heartbeat());
    });
  }

  // After a suspension, the nodes' last words may be handled before the heartbeat that is due.
  void note_pause() {
    const auto before = std::exchange(last_awake_, Clock::now());
    controller_.note_pause(last_awake_ - before);
  }

  void on_signal(int signal) {
    if (std::ranges::count(plan_.run.agent.stop_signals, signal) > 0) {
      if (final_output_) final_output_->hurry();
      console_.lose_patience(timing::blocked_output);
      if (!give_up_output_.is_set())
        give_up_output_.after(timing::blocked_output, [this] { give_up_output(); });
      carry_out(controller_.on_stop(signal == plan_.last_signal ? SIGTERM : signal));
    } else if (signal == SIGWINCH) {
      for (const auto& transport : transports_) {
        if (transport) transport->send(own_display());
      }
    } else {
      carry_out(controller_.on_user_signal(signal));
    }
  }

  void give_up_output() {
    console_.lose_patience(timing::blocked_output);
    drops_output_ = true;
    hold_all(false);
  }

  void on_message(int node, launcher_link::Message& message) {
    note_pause();
    controller_.note_life(node);
    std::visit(
        Overloaded{
            [&](const launcher_link::Output& output) { show(output); },
            [&](launcher_link::Server& server) {
              carry_out(controller_.on_server(node, std::move(server)));
            },
            [&](const launcher_link::Voting& voting) { controller_.on_voting(node, voting); },
            [&](const launcher_link::Gone& gone) {
              carry_out(controller_.on_seen_to_end(node, gone.id));
            },
            [&](launcher_link::Ended& ended) {
              carry_out(controller_.on_ended(node, std::move(ended)));
            },
            [&](launcher_link::Started started) {
              carry_out(controller_.on_started(node, started.world_size));
            },
            [&](const launcher_link::NodeStatus& status) { steps_job_id_ = status.job_id; },
            [&](const launcher_link::Relayed& relayed) { record(relayed.open()); },
            [&](const launcher_link::Paused& paused) { offer_terminal(paused); },
            [&](launcher_link::WantsInput) { feed(node); },
            [&](const MissingOutput& missing) { console_.note_missing(missing); },
            [](const auto&) {},
        },
        message);
  }

  void record(const protocol::Message& message) {
    const auto* const notice = std::get_if<protocol::Notice>(&message);
    if (notice == nullptr || !history_) return;
    history_->note(notice->event);
    history_->save({});
  }

  void offer_terminal(const launcher_link::Paused& paused) {
    if (plan_.node_list.detaches || final_output_ || !owns_terminal()) return;
    if (!terminal_)
      terminal_.emplace(
          loop_, console_,
          daemon_channel(plan_.daemons, plan_.run.agent.rendezvous.job_id, paused.run));
    terminal_->offer(paused.rank);
  }

  void show(const launcher_link::Output& output) {
    if (plan_.node_list.detaches && output.source >= 0) return;
    if (drops_output_ && console_.is_full(output.stream)) {
      console_.note_dropped(output.stream);
      return;
    }
    console_.show(output.stream, output.source, output.label, output.text);
    if (!drops_output_ && console_.is_full(output.stream)) hold_all(true);
  }

  // The links themselves stay open, so that a verdict gets past a reader that is stuck.
  void hold_all(bool is_held) {
    if (std::exchange(is_held_, is_held) == is_held) return;
    for (const auto& transport : transports_) {
      if (transport) transport->send(launcher_link::Hold{is_held});
    }
  }

  void feed(int node) {
    const auto read = [] {
      while (true) {
        if (auto bytes = read_stdin([] { return !RawKeyboard::is_taken(); }))
          return std::move(*bytes);
        std::this_thread::sleep_for(100ms);
      }
    };
    net::run_in_background(loop_, lifetime_, read, [this, node](std::string bytes) {
      if (transports_[node]) transports_[node]->send(launcher_link::Input{{std::move(bytes)}});
    });
  }

  void carry_out(controller::Actions actions) {
    for (controller::Action& action : actions) {
      if (is_tracing()) trace(action);
      std::visit([this](auto& each) { perform(each); }, action);
    }
  }

  void trace(const controller::Action& action) {
    std::string text = type_name(action);
    if (const auto* const tell = std::get_if<controller::Tell>(&action)) {
      if (std::holds_alternative<launcher_link::Heartbeat>(tell->message)) return;
      text += " " + type_name(tell->message);
    }
    const auto add_host = [&](const auto& each) {
      if constexpr (requires { each.node; }) text += " for " + plan_.node_list.hosts.at(each.node);
    };
    std::visit(add_host, action);
    console_.say(trace_line("launcher", text));
  }

  void perform(controller::Open open) {
    const int node = open.node;
    transports_[node] = plan_.nodes[node].transport(
        loop_,
        {.on_ready = [this, node] { carry_out(controller_.on_ready(node)); },
         .on_message = [this, node](launcher_link::Message message) { on_message(node, message); },
         .on_gone =
             [this, node](const Departure& how) {
               note_pause();
               carry_out(controller_.on_gone(node, how));
             }});
  }

  void perform(controller::GiveOrder& give) {
    launcher_link::Order order = plan_.order;
    const std::vector<launcher_link::GivenSetting>& own = plan_.nodes[give.node].settings;
    order.settings.insert(order.settings.end(), own.begin(), own.end());
    order.server = std::move(give.server);
    order.predecessor = std::move(give.predecessor);
    order.display = plan_.node_list.detaches ? Display{} : own_display();
    transports_[give.node]->send(order);
    if (is_held_) transports_[give.node]->send(launcher_link::Hold{true});
  }

  void perform(const controller::Tell& tell) { transports_[tell.node]->send(tell.message); }
  void perform(controller::HangUp hang_up) { transports_[hang_up.node].reset(); }
  void perform(const controller::Say& say) { console_.say(say.text); }

  void perform(const controller::Conclude& conclusion) {
    terminal_.reset();
    verdict_ = conclusion.verdict;
    if (verdict_ && verdict_->nodes > 0 && verdict_->started_at == 0)
      verdict_->started_at = wall_clock() - verdict_->elapsed / 1ms;
    const std::optional<Verdict>& reached = verdict_;
    if (plan_.may_try_again && reached && !reached->succeeded() &&
        reached->causes.front().is_node_busy) {
      console_.flush(false, [this] { loop_.stop(); });
      return;
    }
    exit_code_ = conclusion.exit_code;
    if (plan_.node_list.detaches && !conclusion.verdict) {
      console_.show(StandardStream::out, -1, "", plan_.run.agent.rendezvous.job_id + "\n");
    }
    if (!reached) {
      console_.flush(exit_code_ == 0, [this] { amend_nodes_verdict(); });
      return;
    }
    final_output_.emplace(loop_, console_, *reached, report_files(plan_.run), reached->succeeded(),
                          final_output_handlers(loop_, console_, *exit_code_));
  }

  // The nodes have printed their verdict and written the report, unaware of what was lost here.
  void amend_nodes_verdict() {
    if (console_.missing().empty() || plan_.node_list.detaches) {
      loop_.stop();
      return;
    }
    const Verdict* const given = controller_.nodes_verdict();
    RunPlan run = plan_.run;
    run.agent.rendezvous.job_id = steps_job_id_;
    const auto announce = [this](const Verdict&) {
      console_.print(missing_output_text(console_.missing()));
    };
    const auto on_done = [this](const Verdict& verdict) {
      if (exit_code_ == 0) exit_code_ = verdict.exit_code();
      loop_.stop();
    };
    final_output_.emplace(loop_, console_, given != nullptr ? *given : Verdict{},
                          given != nullptr ? report_files(run) : std::vector<VerdictFile>(), false,
                          FinalOutput::Handlers{announce, on_done});
  }

  const FanOut& plan_;
  net::EventLoop loop_;
  Console console_{loop_};
  LaunchController controller_;
  std::vector<std::unique_ptr<Transport>> transports_;
  net::SignalWatch signals_;
  net::Timer heartbeat_{loop_};
  Clock::time_point last_awake_ = Clock::now();
  net::Timer give_up_output_{loop_};
  std::string steps_job_id_;  // only Slurm's tasks know it
  bool is_held_ = false;
  bool drops_output_ = false;
  int blocked_beats_ = 0;  // since the job failed
  std::optional<FinalOutput> final_output_;
  std::optional<HistoryRecorder> history_;
  std::optional<DebugTerminal> terminal_;
  std::optional<Verdict> verdict_;
  std::optional<int> exit_code_;
  net::Lifetime lifetime_;
};

}  // namespace

std::optional<int> run_fan_out(const FanOut& plan) {
  raise_soft_limits();
  survive_failed_writes();
  std::ignore = std::signal(SIGCHLD, SIG_DFL);
  return Launcher(plan).run();
}

int give_verdict(const RunPlan& plan, const Verdict& verdict) {
  net::EventLoop loop;
  Console console(loop);
  int code = verdict.exit_code();
  const FinalOutput closing(loop, console, verdict, report_files(plan), false,
                            final_output_handlers(loop, console, code));
  loop.run();
  return code;
}

}  // namespace ddprun
