#include "agent/output/console.hpp"

#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include <fmt/core.h>

#include "rendezvous/protocol/descriptors.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

constexpr int ddprun_itself = -1;

bool is_same_file(int one, int other) {
  struct stat first{};
  struct stat second{};
  return fstat(one, &first) == 0 && fstat(other, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

}  // namespace

Display own_display() {
  winsize size{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0) ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
  return {.out_is_terminal = isatty(STDOUT_FILENO) != 0,
          .err_is_terminal = isatty(STDERR_FILENO) != 0,
          .is_one_destination = is_same_file(STDOUT_FILENO, STDERR_FILENO),
          .rows = size.ws_row,
          .columns = size.ws_col};
}

Console::Outlet::Outlet(net::EventLoop& loop, Writer::Handlers handlers, int fd, std::string name)
    : destination(std::make_shared<Destination>(duplicate(fd), std::move(name))),
      writer(loop, std::move(handlers)) {}

Console::Console(net::EventLoop& loop) : display_(own_display()), logs_(loop, handlers()) {
  outlets_[0] = std::make_shared<Outlet>(loop, handlers(), STDOUT_FILENO, "stdout");
  outlets_[1] = display_.is_one_destination
                    ? outlets_[0]
                    : std::make_shared<Outlet>(loop, handlers(), STDERR_FILENO, "stderr");
}

void Console::speak_to_launcher(const Display& display, const std::string& log_directory) {
  display_ = display;
  is_tethered_ = true;
  outlets_[1] = outlets_[0];
  if (!log_directory.empty()) job_log_.emplace(log_directory);
}

void Console::tell_launcher(const tether::Message& message) {
  send_frames(tether::encode(message));
}

void Console::send_frames(std::string_view frames) {
  Outlet& only = *outlets_[0];
  if (job_log_) {
    job_log_->append(only.writer, frames);
  } else {
    only.writer.write(only.destination, frames);
  }
}

Writer::Handlers Console::handlers() {
  return {.on_room = [this] { on_room_(); },
          .on_error =
              [this](const std::string& name, int error) {
                if (on_failed_write_) {
                  on_failed_write_(error);
                  return;
                }
                // A full disk breaks every log file, and is said once.
                const bool is_log = name != "stdout" && name != "stderr";
                if (is_log && std::exchange(logs_have_failed_, true)) return;
                say(fmt::format("cannot write to {}: {}; the job goes on without that output", name,
                                error_text(error)));
              }};
}

void Console::say(std::string_view text) {
  constexpr std::size_t longest = 2000;
  print(fmt::format("ddprun: {}\n", printable(text, longest)));
}

void Console::print(std::string_view lines) { show(StandardStream::err, ddprun_itself, "", lines); }

void Console::show(StandardStream stream, int rank, std::string_view label, std::string_view text) {
  Outlet& target = outlet(stream);
  if (!is_tethered_) {
    target.writer.write(target.destination, target.screen.compose(rank, label, text));
  } else if (!text.empty()) {
    send_frames(tether::encode_output(stream, rank, label, text));
  }
}

void Console::flush(Duration patience, const net::Callback& done) {
  logs_.flush(patience, [=, this](bool logged) {
    note_unwritten(logged, "the log files");
    outlet(StandardStream::out).writer.flush(patience, [=, this](bool shown) {
      note_unwritten(shown, "stdout");
      outlet(StandardStream::err).writer.flush(patience, [done](bool) { done(); });
    });
  });
}

void Console::finish(const std::string& block, bool is_patient, const net::Callback& done) {
  const Duration patience = is_patient ? Duration::max() : timing::blocked_output;
  flush(patience, [=, this] {
    print(block);
    flush(patience, done);
  });
}

void Console::note_unwritten(bool complete, std::string_view where) {
  if (complete || std::exchange(noted_unwritten_, true)) return;
  say(fmt::format("some output was dropped, because writing to {} was blocked", where));
}

void Console::lose_patience(Duration patience) {
  logs_.lose_patience(patience);
  for (const auto& each : outlets_) each->writer.lose_patience(patience);
}

}  // namespace ddprun
