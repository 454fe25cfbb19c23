#pragma once

#include <array>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "agent/output/job_log.hpp"
#include "agent/output/lines.hpp"
#include "agent/output/live_lines.hpp"
#include "agent/output/output_options.hpp"
#include "agent/output/writer.hpp"
#include "rendezvous/protocol/launcher_messages.hpp"

namespace ddprun {

// This process's stdout and stderr, as they are now.
Display own_display();

// Whether this is a terminal that no other job of the shell has.
bool is_in_foreground(int fd);

// Writes to ddprun's stdout and stderr and to the log files. No call blocks.
class Console {
 public:
  explicit Console(net::EventLoop& loop);

  // Switches to sending all output as launcher link messages: to the job log in `log_directory`, or
  // to stdout if that is empty.
  void speak_to_launcher(const Display& display, const std::string& log_directory);

  // Records which streams --tee also copies to log files, for reports of lost output.
  void expect(const OutputOptions& options);

  void tell_launcher(const launcher_link::Message& message);
  void follow(const Display& display) { display_ = display; }
  const Display& display() const { return display_; }

  // Prints one of ddprun's own messages.
  void say(std::string_view text);
  // Whole lines for stderr, as they are.
  void print(std::string_view lines);

  void show(StandardStream stream, int rank, std::string_view label, std::string_view text);
  void log(const std::shared_ptr<Destination>& file, std::string_view text);
  void close_log(const std::shared_ptr<Destination>& file) { logs_.close(file); }

  // While the terminal is lent to a debugger, all other output waits.
  void lend(bool is_lent);
  void show_lent(std::string_view bytes);

  bool is_terminal(StandardStream stream) const {
    return stream == StandardStream::out ? display_.out_is_terminal : display_.err_is_terminal;
  }
  bool has_one_destination() const { return display_.is_one_destination; }

  bool is_full(StandardStream stream) const {
    return outlet(stream).writer.is_full() || waiting_bytes_ > Writer::capacity;
  }
  bool logs_are_full() const { return logs_.is_full(); }
  bool logs_are_written() const { return logs_.is_empty(); }
  Duration blocked_for() const;

  // Backpressure from the launcher: while held, the workers' output stays in their pipes.
  void hold(bool is_held);
  bool is_held() const { return is_held_; }

  // The workers' output that could not be written, here or on nodes that have told of it.
  const std::vector<MissingOutput>& missing() const { return missing_; }
  void note_missing(const MissingOutput& missing);
  void note_dropped(StandardStream stream) { note_blocked(*outlet(stream).destination); }
  void on_missing(std::function<void(const MissingOutput&)> callback) {
    on_missing_ = std::move(callback);
  }

  // Replaces the default handling of a failed write, which is to warn and continue.
  void on_failed_write(std::function<void(int error)> callback) {
    on_failed_write_ = std::move(callback);
  }
  void on_room(net::Callback callback) { on_room_ = std::move(callback); }

  // Calls back when all output is written or abandoned. With `is_patient`, a blocked reader is
  // waited for without a time limit.
  void flush(bool is_patient, const net::Callback& done);
  void lose_patience(Duration patience);

 private:
  struct Outlet {
    Outlet(net::EventLoop& loop, Writer::Handlers handlers, int fd, std::string name);

    std::shared_ptr<Destination> destination;
    Writer writer;
    Screen screen;
    std::optional<LiveLines> live;  // on a terminal that nothing else writes to
    net::Timer redraw;
  };

  Writer::Handlers handlers();
  std::string_view show_live(Outlet& target, StandardStream stream, int rank,
                             std::string_view label, std::string_view text);
  void redraw_soon(Outlet& target);
  void send_frames(std::string_view frames, Writer::Author author);
  Outlet& outlet(StandardStream stream) const {
    return *outlets_.at(static_cast<std::size_t>(stream));
  }
  void note_blocked(const Destination& destination);
  void say_once(const std::string& text);
  void watch_disk_of(Writer& writer);

  Display display_;
  bool has_launcher_ = false;
  std::optional<JobLog> job_log_;
  net::Callback on_room_ = [] {};
  std::function<void(int)> on_failed_write_;
  std::array<std::shared_ptr<Outlet>, 2> outlets_;  // shared if both go to the same file
  Writer logs_;
  bool is_held_ = false;
  bool is_lent_ = false;
  std::vector<launcher_link::Output> waiting_;  // for the terminal to come back
  std::shared_ptr<Destination> keyboards_screen_;
  std::size_t waiting_bytes_ = 0;
  std::vector<MissingOutput> missing_;
  std::function<void(const MissingOutput&)> on_missing_ = [](auto&) {};
  std::set<std::string> said_;
};

}  // namespace ddprun
