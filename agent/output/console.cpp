#include "agent/output/console.hpp"

#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <span>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/address.hpp"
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

// A pipe may lead back to the terminal, as through `tee`, and a redraw would then erase its lines.
bool may_redraw(int fd, int other) {
  struct stat status{};
  const bool is_alone =
      is_same_file(fd, other) ||
      (fstat(other, &status) == 0 && !S_ISFIFO(status.st_mode) && !S_ISSOCK(status.st_mode));
  return isatty(fd) != 0 && is_alone && environment_variable("TERM") != "dumb";
}

LiveLines::Size size_of(const Destination& terminal) {
  winsize size{};
  ioctl(terminal.fd.get(), TIOCGWINSZ, &size);
  return {size.ws_row, size.ws_col};
}

}  // namespace

// A terminal that is not the controlling one has no foreground.
bool is_in_foreground(int fd) {
  const pid_t group = tcgetpgrp(fd);
  return isatty(fd) != 0 && (group <= 0 || group == getpgrp());
}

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
      writer(loop, std::move(handlers)),
      redraw(loop) {
  if (may_redraw(fd, fd == STDOUT_FILENO ? STDERR_FILENO : STDOUT_FILENO)) live.emplace();
}

Console::Console(net::EventLoop& loop) : display_(own_display()), logs_(loop, handlers()) {
  outlets_[0] = std::make_shared<Outlet>(loop, handlers(), STDOUT_FILENO, "stdout");
  outlets_[1] = display_.is_one_destination
                    ? outlets_[0]
                    : std::make_shared<Outlet>(loop, handlers(), STDERR_FILENO, "stderr");
  watch_disk_of(logs_);
}

void Console::expect(const OutputOptions& options) {
  const auto is_teed = [&](StandardStream stream) {
    return options.keeps_logs() && options.tee.by_local_rank.empty() && options.tee.has(0, stream);
  };
  for (const StandardStream stream : {StandardStream::out, StandardStream::err}) {
    const bool has_copy = outlets_[0] == outlets_[1]
                              ? is_teed(StandardStream::out) && is_teed(StandardStream::err)
                              : is_teed(stream);
    if (has_copy) outlet(stream).destination->copy = MissingOutput::Copy::in_logs;
  }
}

void Console::watch_disk_of(Writer& writer) {
  writer.on_stuck([this](const Destination& destination) {
    say_once(fmt::format("warning: {} has not answered for {}; up to {} of output waits for it",
                         destination.name, duration_text(timing::file_system),
                         size_text(Writer::backlog)));
  });
}

void Console::speak_to_launcher(const Display& display, const std::string& log_directory) {
  display_ = display;
  has_launcher_ = true;
  outlets_[1] = outlets_[0];
  if (log_directory.empty()) return;
  job_log_.emplace(log_directory, outlets_[0]->destination->copy);
  watch_disk_of(outlets_[0]->writer);
}

void Console::tell_launcher(const launcher_link::Message& message) {
  send_frames(launcher_link::encode(message), Writer::Author::ddprun);
}

void Console::send_frames(std::string_view frames, Writer::Author author) {
  Outlet& only = *outlets_[0];
  if (!job_log_) {
    only.writer.write(only.destination, frames, author);
  } else if (author == Writer::Author::worker && only.writer.overflows()) {
    note_blocked(job_log_->file());
  } else {
    job_log_->append(only.writer, frames, author);
  }
}

Writer::Handlers Console::handlers() {
  return {
      .on_room = [this] { on_room_(); },
      .on_error =
          [this](const Destination& destination, int error) {
            if (on_failed_write_) {
              on_failed_write_(error);
            } else {
              say_once(fmt::format("cannot write to {}: {}; the job goes on without that output",
                                   destination.name, error_text(error)));
            }
          },
      .on_loss =
          [this](const Destination& destination, int error) {
            // A reader such as `head` has had all that it wanted.
            if (error == EPIPE || error == ECONNRESET) return;
            note_missing({net::host_name(), destination.name, error_text(error), destination.copy});
          }};
}

// Avoids repeats: a full disk gives the same error for every log file.
void Console::say_once(const std::string& text) {
  if (said_.insert(text).second) say(text);
}

void Console::say(std::string_view text) {
  constexpr std::size_t longest = 2000;
  print(fmt::format("ddprun: {}\n", printable(text, longest)));
}

void Console::print(std::string_view lines) { show(StandardStream::err, ddprun_itself, "", lines); }

void Console::show(StandardStream stream, int rank, std::string_view label, std::string_view text) {
  Outlet& target = outlet(stream);
  const auto author = rank == ddprun_itself ? Writer::Author::ddprun : Writer::Author::worker;
  if (is_lent_) {
    waiting_.push_back({stream, rank, std::string(label), std::string(text)});
    waiting_bytes_ += text.size();
  } else if (!has_launcher_) {
    text = show_live(target, stream, rank, label, text);
    target.writer.write(target.destination, target.screen.compose(rank, label, text), author);
  } else if (!text.empty()) {
    send_frames(launcher_link::encode_output(stream, rank, label, text), author);
  }
}

// Returns what is left to be shown as it is.
std::string_view Console::show_live(Outlet& target, StandardStream stream, int rank,
                                    std::string_view label, std::string_view text) {
  if (!target.live || text.empty()) return text;
  LiveLines& live = *target.live;
  if (label == fmt::format("[{}] ", rank) && !target.screen.is_mid_line(rank) &&
      is_in_foreground(target.destination->fd.get())) {
    const std::size_t size = text.size();
    text = live.take(rank, static_cast<int>(stream), text, Clock::now());
    if (text.size() < size) target.writer.write(target.destination, target.screen.end_line());
  }
  if (!text.empty() || live.is_crowded())
    target.writer.write(target.destination, live.step_aside(size_of(*target.destination)),
                        Writer::Author::worker);
  if (text.empty() || (text.ends_with('\n') && live.has_bars())) redraw_soon(target);
  return text;
}

// Ranks that print the same at about the same time are then drawn once.
void Console::redraw_soon(Outlet& target) {
  if (target.redraw.is_set()) return;
  target.redraw.after(50ms, [this, &target] {
    if (!target.live || is_lent_ || !target.screen.is_at_line_start()) return;
    target.writer.write(target.destination, target.live->redraw(size_of(*target.destination)),
                        Writer::Author::worker);
  });
}

void Console::lend(bool is_lent) {
  is_lent_ = is_lent;
  if (is_lent) return;
  waiting_bytes_ = 0;
  for (const launcher_link::Output& each : std::exchange(waiting_, {}))
    show(each.stream, each.source, each.label, each.text);
  on_room_();
}

void Console::show_lent(std::string_view bytes) {
  Outlet& target = outlet(StandardStream::err);
  if (display_.err_is_terminal || isatty(STDIN_FILENO) == 0) {
    target.writer.write(target.destination, target.screen.compose(ddprun_itself - 1, "", bytes));
    return;
  }
  // As under `2>&1 | tee`, only stdin leads to the terminal.
  if (!keyboards_screen_)
    keyboards_screen_ = std::make_shared<Destination>(duplicate(STDIN_FILENO), "the terminal");
  target.writer.write(keyboards_screen_, bytes);
}

void Console::log(const std::shared_ptr<Destination>& file, std::string_view text) {
  if (logs_.overflows()) {
    note_blocked(*file);
  } else {
    logs_.write(file, text, Writer::Author::worker);
  }
}

Duration Console::blocked_for() const {
  return std::max(outlets_[0]->writer.blocked_for(), outlets_[1]->writer.blocked_for());
}

void Console::hold(bool is_held) {
  if (std::exchange(is_held_, is_held) && !is_held) on_room_();
}

void Console::note_missing(const MissingOutput& missing) {
  const std::vector<MissingOutput> before = missing_;
  add_missing(missing_, missing);
  if (missing_ != before) on_missing_(missing);
}

void Console::note_blocked(const Destination& destination) {
  say_once(
      fmt::format("some output was dropped, because writing to {} was blocked", destination.name));
  note_missing({net::host_name(), destination.name, "writing to it was blocked", destination.copy});
}

void Console::flush(bool is_patient, const net::Callback& done) {
  for (const auto& each : outlets_) {
    if (each->live)
      each->writer.write(each->destination, each->live->finish(size_of(*each->destination)),
                         Writer::Author::worker);
  }
  const std::array writers{&logs_, &outlets_[0]->writer, &outlets_[1]->writer};
  const auto waiting = std::make_shared<std::size_t>(outlets_[0] == outlets_[1] ? 2 : 3);
  for (Writer* const writer : std::span(writers).first(*waiting)) {
    writer->flush(is_patient ? Duration::max() : timing::blocked_reader, [=, this](bool complete) {
      if (!complete) {
        for (const auto& destination : writer->owed()) note_blocked(*destination);
      }
      if (--*waiting == 0) done();
    });
  }
}

void Console::lose_patience(Duration patience) {
  logs_.lose_patience(patience);
  for (const auto& each : outlets_) each->writer.lose_patience(patience);
}

}  // namespace ddprun
