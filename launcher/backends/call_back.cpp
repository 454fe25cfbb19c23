#include "launcher/backends/call_back.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "agent/network/network_survey.hpp"
#include "agent/output/lines.hpp"
#include "agent/process/signals.hpp"
#include "agent/process/tool.hpp"
#include "launcher/options/key_file.hpp"
#include "launcher/options/values.hpp"
#include "launcher/remote/child.hpp"
#include "launcher/remote/login_command.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/delivery.hpp"
#include "rendezvous/net/sockets.hpp"
#include "rendezvous/net/tls.hpp"

namespace ddprun {
namespace {

constexpr std::size_t call_key_bytes = 32;
constexpr const char* key_variable = "DDPRUN_CALL_KEY";

std::string key_for_call(const std::string& secret, const std::string& nonce) {
  return net::sign(secret, "ddprun call " + nonce);
}

class CallBackTransport : public Transport {
 public:
  CallBackTransport(net::EventLoop& loop, ToolCall call, Handlers handlers)
      : call_(std::move(call)), handlers_(std::move(handlers)), deadline_(loop) {
    try {
      start(loop);
      deadline_.after(call_.patience, [this] {
        leave({fmt::format("{} brought no answer within {}", call_.words.front(),
                           duration_text(call_.patience)),
               call_.advice});
      });
    } catch (const std::system_error& error) {
      deadline_.after(0s, [this, how = std::string(error.what())] { leave({how}); });
    }
  }

  // A task that has called needs the time to end its workers.
  ~CallBackTransport() override {
    if (!tool_ || is_ready_) return;
    tool_->send(SIGKILL);
    cancel_queued_job();
  }

  void send(const launcher_link::Message& message) override {
    if (link_) link_->write(launcher_link::encode(message));
  }

 private:
  // The job outlives the tool. Nothing waits for this, as a stop leaves too little time.
  void cancel_queued_job() {
    if (call_.queued_mark.empty()) return;
    tools_streams_->read_now();
    const Command cancel{call_.path, cancelling_words(call_, first_errors_), environment_entries()};
    if (cancel.arguments.empty()) return;
    const UniqueFd nowhere = open_nowhere();
    spawn(cancel, {nowhere.get(), nowhere.get(), nowhere.get()}, {.parent_death_signal = 0});
  }

  void start(net::EventLoop& loop) {
    listener_ = net::Listener::tcp(loop, "", 0);
    listener_->accept(std::bind_front(&CallBackTransport::on_caller, this));
    std::vector<std::string> addresses = outward_addresses();
    if (addresses.empty()) addresses = {"127.0.0.1"};
    Command command{call_.path, call_.words, environment_entries()};
    std::vector<std::string>& words = command.arguments;
    words.insert(words.end(), {std::string(call_back_word), join(addresses, ","),
                               std::to_string(listener_->port())});
    key_ = random_hex(call_key_bytes);
    if (!call_.secret_path.empty()) {
      words.insert(words.end(), {call_.secret_path, random_hex(16)});
      key_ = key_for_call(call_.secret, words.back());
    }
    if (call_.key_is_in_variable)
      command.environment.push_back(fmt::format("{}={}", key_variable, key_));
    words.emplace_back("relay");
    for (const int signal : call_.relayed_signals) words.back() += "," + signal_name(signal);
    UniqueFd streams;
    std::tie(tools_streams_, streams) = net::Stream::to_descriptor(loop);
    const UniqueFd nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
    tool_.emplace(loop, command, std::array{streams.get(), nowhere.get(), streams.get()}, 0,
                  [this](int code) { on_tools_exit(code); });
    if (call_.secret_path.empty() && !call_.key_is_in_variable) tools_streams_->write(key_ + "\n");
    tools_streams_->read(
        {[this](std::string_view bytes) { on_errors(bytes); }, [](const std::string&) {}});
  }

  // Whoever else connects fails the handshake, or is pushed out by later callers.
  void on_caller(std::unique_ptr<net::Stream> stream) {
    constexpr std::size_t most_callers = 16;
    if (callers_.size() == most_callers) callers_.pop_front();
    const auto caller = callers_.insert(callers_.end(), std::move(stream));
    (*caller)->read({[this, caller](std::string_view bytes) { adopt(std::move(*caller), bytes); },
                     [this, caller](const std::string&) { callers_.erase(caller); }});
    (*caller)->secure_as_server(key_, {});
  }

  void adopt(std::unique_ptr<net::Stream> caller, std::string_view bytes) {
    link_ = std::move(caller);
    callers_.clear();
    listener_.reset();
    link_->read({[this](std::string_view more) { on_data(more); },
                 [this](const std::string&) { on_closed(); }});
    on_data(bytes);
  }

  void on_data(std::string_view bytes) {
    const auto other_release = [this](const std::string& how) {
      leave({how, "install the same release of ddprun on every node"});
    };
    if (is_ready_) {
      frames_.feed(bytes);
      net::deliver_messages(
          frames_, lifetime_, launcher_link::decode, handlers_.on_message,
          [other_release](const protocol::ProtocolError& error) { other_release(error.what()); });
      return;
    }
    greeting_ += bytes;
    if (!launcher_link::greeting.starts_with(greeting_)) {
      other_release("its ddprun is of another release");
    } else if (greeting_ == launcher_link::greeting) {
      is_ready_ = true;
      deadline_.cancel();
      std::exchange(handlers_.on_ready, nullptr)();
    }
  }

  void on_errors(std::string_view bytes) {
    constexpr std::size_t enough = 4096;
    if (first_errors_.size() < enough) first_errors_ += bytes;
    last_words_.feed(bytes, Clock::now());
    if (is_ready_)
      handlers_.on_message(launcher_link::Output{StandardStream::err, -1, "", std::string(bytes)});
  }

  // The scheduler lets no other task have the node until its tool has seen this one end.
  void on_closed() {
    is_closed_ = true;
    deadline_.after(has_tool_exited_ ? 0s : 2s, [this] { leave({"it was closed"}); });
  }

  void on_tools_exit(int code) {
    has_tool_exited_ = true;
    if (!is_ready_) {
      leave_for_tools_failure(code);
    } else if (is_closed_) {
      leave({"it was closed"});
    }
  }

  void leave_for_tools_failure(int code) {
    tools_streams_->read_now();
    std::vector<std::string> lines = last_words_.lines();
    std::erase_if(lines, [this](const std::string& line) {
      return !call_.queued_mark.empty() && line.starts_with(call_.queued_mark);
    });
    const std::string& name = call_.words.front();
    const Departure departure{
        .how = lines.empty() ? fmt::format("{} exited with code {} before ddprun had started there",
                                           name, code)
                             : fmt::format("{}: {}", name, lines.back()),
        .advice = call_.advice,
        .was_turned_away = !call_.busy_text.empty() && contains(join(lines, " "), call_.busy_text)};
    deadline_.after(departure.was_turned_away ? 2s : 0s, [this, departure] { leave(departure); });
  }

  void leave(Departure departure) {
    deadline_.cancel();
    if (const auto on_gone = std::exchange(handlers_.on_gone, nullptr))
      on_gone(std::move(departure));
  }

  ToolCall call_;
  Handlers handlers_;
  std::string key_;
  std::unique_ptr<net::Listener> listener_;
  std::list<std::unique_ptr<net::Stream>> callers_;
  std::unique_ptr<net::Stream> link_;
  std::unique_ptr<net::Stream> tools_streams_;  // its stdin and stderr
  std::optional<Child> tool_;
  std::string greeting_;
  bool is_ready_ = false;
  bool is_closed_ = false;
  bool has_tool_exited_ = false;
  protocol::FrameReader frames_{launcher_link::max_frame_bytes};
  std::string first_errors_;
  Tail last_words_;
  net::Timer deadline_;
  net::Lifetime lifetime_;
};

// The agent has a session of its own, so it can still end its workers when a scheduler has killed
// this task's process group.
class Caller {
 public:
  Caller(const std::vector<std::string>& addresses, int port, std::string key,
         const std::vector<std::string>& relayed)
      : key_(std::move(key)),
        // Those that are not relayed come through the launcher, and must not end this task.
        signals_(loop_, {SIGTERM, SIGINT, SIGHUP, SIGALRM, SIGUSR1, SIGUSR2},
                 [this, relayed](int signal) {
                   if (agent_ && std::ranges::count(relayed, signal_name(signal)) > 0)
                     agent_->send(signal);
                 }),
        dial_(loop_, addresses, port, 20s, std::bind_front(&Caller::on_dialled, this)) {}

  // Returns why the launcher could not be reached, or nothing.
  std::string run() {
    loop_.run();
    return problem_;
  }

 private:
  void on_dialled(std::unique_ptr<net::Stream> stream, const std::string& error) {
    if (!stream) {
      problem_ = error;
      loop_.stop();
      return;
    }
    launcher_ = std::move(stream);
    launcher_->secure_as_client(key_);
    UniqueFd link;
    std::tie(node_, link) = net::Stream::to_descriptor(loop_);
    agent_.emplace(loop_, login_command({}, find_installation()).command,
                   std::array{link.get(), link.get(), STDERR_FILENO}, 0, [this](int) {
                     has_agent_exited_ = true;
                     finish();
                   });
    launcher_->read({[this](std::string_view bytes) { pass(bytes, launcher_, node_); },
                     [this](const std::string& reason) {
                       if (reason == net::Stream::key_refused) problem_ = reason;
                       launcher_.reset();
                       node_.reset();
                       finish();
                     }});
    node_->read({[this](std::string_view bytes) { pass(bytes, node_, launcher_); },
                 [this](const std::string&) {
                   node_.reset();
                   if (launcher_) launcher_->hold(false);
                   finish();
                 }});
  }

  using Link = std::unique_ptr<net::Stream>;

  static void pass(std::string_view bytes, const Link& from, const Link& to) {
    if (!to) return;
    to->write(bytes);
    from->hold(true);
    to->when_sent([&from] {
      if (from) from->hold(false);
    });
  }

  void finish() {
    if (!has_agent_exited_ || node_) return;
    if (launcher_) {
      launcher_->when_sent([this] { loop_.stop(); });
    } else {
      loop_.stop();
    }
  }

  std::string key_;
  net::EventLoop loop_;
  net::SignalWatch signals_;
  net::Dial dial_;
  Link launcher_;
  Link node_;
  std::optional<Child> agent_;
  bool has_agent_exited_ = false;
  std::string problem_;
};

}  // namespace

std::vector<std::string> cancelling_words(const ToolCall& call, std::string_view errors) {
  if (call.queued_mark.empty()) return {};
  // Half an id may be another job's.
  for (const std::string& line : split(errors.substr(0, errors.rfind('\n') + 1), '\n')) {
    if (!line.starts_with(call.queued_mark)) continue;
    const std::string id = line.substr(call.queued_mark.size());
    if (!id.empty() && !id.starts_with('-')) return {call.words.front(), "cancel", id};
  }
  return {};
}

Transport::Factory call_back_transport(const ToolCall& call) {
  return [call](net::EventLoop& loop, Transport::Handlers handlers) {
    return std::make_unique<CallBackTransport>(loop, call, std::move(handlers));
  };
}

int run_call_back(const std::vector<std::string>& words) {
  if (words.size() != 3 && words.size() != 5)
    throw UsageError(fmt::format("{} is for ddprun's own use", call_back_word));
  net::load_tls();
  std::string key;
  if (words.size() == 5) {
    key = key_for_call(read_key_file({words[2], "a node that shares your home"}), words[3]);
  } else if (std::optional<std::string> given = environment_variable(key_variable)) {
    key = std::move(*given);
    unsetenv(key_variable);
  } else {
    key.resize(2 * call_key_bytes);
    if (std::fread(key.data(), 1, key.size(), stdin) != key.size())
      throw std::runtime_error("the scheduler did not pass on the launcher's input or variables");
  }
  survive_failed_writes();
  std::ignore = std::signal(SIGCHLD, SIG_DFL);
  const int port = read_number<highest_port>({words[1], "the port"});
  const std::string problem =
      Caller(split(words[0], ','), port, key, split(words.back(), ',')).run();
  if (!problem.empty()) {
    throw std::runtime_error(fmt::format("{} cannot reach the launcher on port {} of {}: {}",
                                         net::host_name(), port, words[0], problem));
  }
  // The verdict has gone to the launcher. A task that fails makes some schedulers end the job.
  return 0;
}

}  // namespace ddprun
