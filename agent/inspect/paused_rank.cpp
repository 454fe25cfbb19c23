#include "agent/inspect/paused_rank.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace ddprun {

PausedRank::PausedRank(net::EventLoop& loop, std::unique_ptr<net::Stream> stream,
                       protocol::Breakpoint breakpoint, EmitEvent emit, net::Callback on_over)
    : loop_(loop),
      stream_(std::move(stream)),
      breakpoint_(std::move(breakpoint)),
      process_(ProcessHandle::open(breakpoint_.pid)),
      emit_(std::move(emit)),
      on_over_(std::move(on_over)) {
  stream_->read({[](std::string_view) {},
                 [this](const std::string&) {
                   while (relay()) {
                   }
                   detach();
                   const net::Callback over = on_over_;
                   over();
                 }});
}

bool PausedRank::open_terminal() {
  constexpr int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  std::array<char, 64> name{};
  UniqueFd terminal(posix_openpt(flags | O_NONBLOCK));
  if (!terminal || unlockpt(terminal.get()) != 0 ||
      ptsname_r(terminal.get(), name.data(), name.size()) != 0)
    return false;
  processes_end_.reset(open(name.data(), flags));
  terminal_ = std::move(terminal);
  watch_.emplace(loop_, terminal_.get(), [this] { relay(); });
  stream_->write(protocol::encode(protocol::WorkerMessage(protocol::Terminal{name.data()})));
  return true;
}

std::string PausedRank::attach(const inspection::Viewer& viewer, inspection::Attach size,
                               const std::string& host) {
  if (!terminal_ && !open_terminal()) return "cannot open a terminal: " + error_text(errno);
  const winsize window{.ws_row = static_cast<unsigned short>(size.rows),
                       .ws_col = static_cast<unsigned short>(size.columns)};
  ioctl(terminal_.get(), TIOCSWINSZ, &window);
  viewer_ = viewer;
  tell(inspection::Attached{host});
  if (!screen_.empty()) tell(inspection::Screen{{screen_}});
  return {};
}

bool PausedRank::relay() {
  constexpr std::size_t kept = 2048;
  std::array<char, 16384> buffer{};
  const ssize_t size = read(terminal_.get(), buffer.data(), buffer.size());
  if (size <= 0) return false;
  tell(inspection::Screen{{std::string(buffer.data(), size)}});
  screen_.append(buffer.data(), size);
  if (screen_.size() > kept) screen_.erase(0, screen_.find('\n', screen_.size() - kept) + 1);
  if (screen_.size() > kept) screen_.clear();
  return true;
}

// The terminal is not the process's controlling one, so Ctrl-C sends no signal by itself.
void PausedRank::type(std::string_view keys) {
  std::ignore = write(terminal_.get(), keys.data(), keys.size());
  if (contains(keys, "\x03") && breakpoint_.takes_interrupt) process_.send(SIGINT);
}

void PausedRank::detach() {
  tell(inspection::Done{});
  viewer_.reset();
  unattended_since = Clock::now();
}

// Ctrl-U erases whatever was left on the line.
void PausedRank::give_up() {
  has_given_up = true;
  if (terminal_) {
    type(
        "\x15"
        "continue\n");
  } else {
    stream_->write(protocol::encode(protocol::WorkerMessage(protocol::Terminal{})));
  }
}

void PausedRank::tell(inspection::Answer answer) const {
  if (viewer_) emit_(lifecycle::Observed{inspection::Tell{*viewer_, std::move(answer)}});
}

}  // namespace ddprun
