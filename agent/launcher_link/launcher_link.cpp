#include "agent/launcher_link/launcher_link.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/overloaded.hpp"

namespace ddprun {

LauncherLink::LauncherLink(net::EventLoop& loop, Console& console,
                           const LauncherLinkOptions& options, Duration timeout, Handlers handlers)
    : console_(console),
      from_launcher_(options.from_launcher),
      reader_(options.unread),
      timeout_(std::max(timeout, 3 * launcher_link::heartbeat_interval)),
      handlers_(std::move(handlers)),
      stdin_(std::make_shared<Destination>(UniqueFd(options.to_workers_stdin), "stdin")),
      stdin_writer_(loop, {}),
      heartbeat_(loop) {
  console.speak_to_launcher(options.display, options.log_directory);
  if (from_launcher_ < 0) return;
  watch_.emplace(loop, from_launcher_, [this] { read_some(); });
  heartbeat_.after(0s, [this] {
    beat();
    take_messages();
  });
}

void LauncherLink::read_some() {
  std::array<char, 65536> buffer;
  const ssize_t size = read(from_launcher_, buffer.data(), buffer.size());
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (size <= 0) {
    break_off("it was closed");
    return;
  }
  silent_beats_ = 0;
  reader_.feed({buffer.data(), static_cast<std::size_t>(size)});
  take_messages();
}

void LauncherLink::obey(launcher_link::Message& message) {
  const auto carry_out = Overloaded{
      [&](launcher_link::Signal& request) { handlers_.on_signal(request.signal); },
      [&](launcher_link::Abort& abort) { handlers_.on_abort(std::move(abort)); },
      [&](launcher_link::Server& server) { handlers_.on_server_moved(server); },
      [&](launcher_link::Gone& word) { handlers_.on_word(std::move(word)); },
      [&](launcher_link::Input& input) { pass_on(input.bytes.text); },
      [&](launcher_link::Hold& hold) { console_.hold(hold.is_held); },
      [&](Display& display) {
        console_.follow(display);
        handlers_.on_signal(SIGWINCH);
      },
      [](auto&) {},
  };
  std::visit(carry_out, message);
}

void LauncherLink::take_messages() {
  const auto junk = reader_.take({}, [this](launcher_link::Message message) { obey(message); });
  if (junk) break_off(*junk);
}

// Requests more input only after the pipe has accepted this, so unread stdin never delays a signal.
void LauncherLink::pass_on(const std::string& input) {
  if (input.empty()) {
    stdin_.reset();
  } else if (stdin_) {
    stdin_writer_.write(stdin_, input);
    stdin_writer_.flush(Duration::max(), [this](bool) { ask_for_input(); });
  }
}

void LauncherLink::beat() {
  if (silent_beats_++ * launcher_link::heartbeat_interval >= timeout_) {
    break_off("it was silent for " + duration_text(timeout_));
    return;
  }
  if (!console_.is_full(StandardStream::out)) console_.tell_launcher(launcher_link::Heartbeat{});
  heartbeat_.after(launcher_link::heartbeat_interval, [this] { beat(); });
}

void LauncherLink::break_off(const std::string& how) {
  watch_.reset();
  heartbeat_.cancel();
  console_.hold(false);
  handlers_.on_broken(how);
}

}  // namespace ddprun
