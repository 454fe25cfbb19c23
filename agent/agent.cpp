#include "agent/agent.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <tuple>

#include "agent/host/resources.hpp"
#include "agent/lifecycle/lifecycle.hpp"
#include "agent/network/network_check.hpp"
#include "agent/network/node_ports.hpp"
#include "agent/node_setup.hpp"
#include "agent/output/terminal_modes.hpp"
#include "rendezvous/client/meeting_point.hpp"

namespace ddprun {
namespace {

using namespace lifecycle;

// How long a blocked stdout or stderr can keep ddprun from exiting after a failure or a signal.
// After a success it waits for its reader, as any program does.
constexpr Duration blocked_output = 2s;

bool is_ignored(int signal) {
  struct sigaction current{};
  return sigaction(signal, nullptr, &current) == 0 && current.sa_handler == SIG_IGN;
}

// Signals that ddprun was started ignoring stay ignored, as under nohup.
std::vector<int> signals_to_watch(const AgentConfig& config) {
  std::vector<int> signals = config.stop_signals;
  for (const int signal : {SIGUSR1, SIGUSR2, SIGWINCH}) {
    if (std::ranges::count(signals, signal) == 0) signals.push_back(signal);
  }
  std::erase_if(signals, is_ignored);
  return signals;
}

std::string server_name(const AgentConfig& config) {
  const bool is_node_zero = config.node_rank && !config.node_rank_is_hint && *config.node_rank != 0;
  return (is_node_zero ? "node rank 0 at " : "the rendezvous server at ") +
         config.meeting.endpoint.text();
}

// Connects the lifecycle to the world: it turns what happens into events and carries out actions.
class Agent {
 public:
  Agent(const AgentConfig& config, Epilogue epilogue)
      : config_(config),
        epilogue_(std::move(epilogue)),
        gpus_(survey_gpus(config)),
        join_(make_join(config, gpus_)),
        workers_(loop_, console_, config, join_.token,
                 [this](Event event) { handle(std::move(event)); }),
        meeting_(loop_, config.meeting, junk_, meeting_handlers()),
        ports_(loop_, config, junk_, sayer()),
        lifecycle_(completed_join(), server_name(config), Clock::now()),
        signals_(loop_, signals_to_watch(config), [this](int signal) { on_signal(signal); }) {}

  Verdict run() {
    // Only now, so that the keeper and the workers have not inherited it.
    for (const int signal : {SIGPIPE, SIGXFSZ}) std::ignore = std::signal(signal, SIG_IGN);
    for (const std::string& note : config_.notes) console_.say(note);
    for (const std::string& warning : gpus_.warnings) console_.say("warning: " + warning);
    handle(Tick{});
    meeting_.open();
    loop_.run();

    // From here on a signal must not replace the job's exit code.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    return verdict_.value_or(Verdict{});
  }

 private:
  Complain sayer() {
    return [this](const std::string& text) { console_.say(text); };
  }

  protocol::Join completed_join() {
    join_.probe_port = ports_.probe_port();
    if (!join_.fault) join_.fault = ports_.fault();
    return join_;
  }

  MeetingPoint::Handlers meeting_handlers() {
    return {
        .on_connected =
            [this](const std::string& dialed) {
              handle(
                  Connected{dialed, meeting_.hosts_server(), ports_.store_port(meeting_.door())});
            },
        .on_disconnected = [this](const std::string& reason) { handle(Disconnected{reason}); },
        .on_message = [this](protocol::Message message) { handle(Received{std::move(message)}); },
        .on_fault = [this](Cause cause) { handle(Faulted{std::move(cause)}); },
        .on_notice = sayer()};
  }

  void on_signal(int signal) {
    if (std::ranges::count(config_.stop_signals, signal) > 0) {
      console_.lose_patience(blocked_output);
      if (verdict_ && signal == SIGINT) on_server_done();
      handle(StopSignal{signal});
    } else if (signal == SIGWINCH) {
      workers_.follow_window_size();
    } else {
      handle(UserSignal{signal});
    }
  }

  // Carrying out an action can raise events; they wait their turn.
  void handle(Event event) {
    pending_.push_back(std::move(event));
    if (std::exchange(is_handling_, true)) return;
    for (; !pending_.empty(); pending_.pop_front()) {
      for (Action& action : lifecycle_.step(std::move(pending_.front()), Clock::now())) {
        std::visit([this](auto& each) { carry_out(each); }, action);
      }
    }
    is_handling_ = false;
    if (const TimePoint wake = lifecycle_.next_wake(); wake != wake_.deadline()) {
      wake_.at(wake, [this] { handle(Tick{}); });
    }
  }

  void carry_out(Send& send) { meeting_.send(std::move(send.message)); }
  void carry_out(Redial /*redial*/) { meeting_.redial(); }
  void carry_out(const Deliver& deliver) { workers_.deliver(deliver.posting); }
  void carry_out(ForwardSignal forward) { workers_.forward(forward.signal); }
  void carry_out(Examine examine) { workers_.examine(examine.settle); }
  void carry_out(AskToEnd ask) { workers_.ask_to_end(ask.signal, ask.after_failure); }
  void carry_out(Sweep sweep) { workers_.sweep(sweep.linger); }
  void carry_out(const Say& say) { console_.say(say.text); }

  void carry_out(const Prepare& prepare) {
    if (prepare.assignment.node_rank == 0) ports_.become_node_zero(meeting_.door());
    NodeSetup setup = set_up_node(config_, gpus_, prepare.assignment);
    const bool has_gpus = !setup.plan.pins.empty();
    for (const std::string& note : setup.notes) console_.say(note);
    workers_.plan(std::move(setup.plan));
    if (setup.fault) {
      handle(Faulted{std::move(*setup.fault)});
      return;
    }
    network_check_.emplace(loop_, config_, prepare.assignment, has_gpus,
                           [this](NetworkCheck::Result result) { on_checked(std::move(result)); });
  }

  void on_checked(NetworkCheck::Result result) {
    for (const std::string& note : result.notes) console_.say(note);
    workers_.set_variables(result.variables);
    handle(result.fault ? Event(Faulted{std::move(*result.fault)}) : Prepared{});
  }

  void carry_out(StartWorkers /*start*/) {
    console_.say(describe_start(config_, workers_.plan()));
    workers_.start();
  }

  // The verdict comes after the workers' last lines. Meanwhile an embedded server stays for as
  // long as other nodes need it.
  void carry_out(const Finish& finish) {
    verdict_ = finish.verdict;
    network_check_.reset();
    workers_.finish_output();
    meeting_.close([this] { on_server_done(); });
    const Duration patience = finish.verdict.succeeded() ? Duration::max() : blocked_output;
    net::run_in_background(
        loop_, lifetime_,
        [epilogue = epilogue_, verdict = finish.verdict] { return epilogue(verdict); },
        [this, patience](const std::string& block) {
          console_.flush(patience, [this, patience, block] {
            console_.print(block);
            console_.flush(patience, [this] { on_output_done(); });
          });
        });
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
  Epilogue epilogue_;
  VisibleGpus gpus_;
  protocol::Join join_;
  net::EventLoop loop_;
  Console console_{loop_};
  JunkLog junk_{sayer()};
  WorkerGroup workers_;
  MeetingPoint meeting_;
  NodePorts ports_;
  std::optional<NetworkCheck> network_check_;
  Lifecycle lifecycle_;
  net::SignalWatch signals_;
  net::Timer wake_{loop_};
  std::deque<Event> pending_;
  bool is_handling_ = false;
  std::optional<Verdict> verdict_;
  bool server_is_done_ = false;
  bool output_is_done_ = false;
  net::Lifetime lifetime_;
};

// A closed standard stream would hand its number to the next file that is opened.
void open_standard_streams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

}  // namespace

Verdict run_agent(const AgentConfig& config, const Epilogue& epilogue) {
  open_standard_streams();
  raise_soft_limits();
  const TerminalModes terminal;
  Verdict verdict = Agent(config, epilogue).run();
  if (!verdict.succeeded()) terminal.restore();
  return verdict;
}

}  // namespace ddprun
