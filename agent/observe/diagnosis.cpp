#include "agent/observe/diagnosis.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <map>

#include <fmt/core.h>

#include "agent/observe/error_sources.hpp"
#include "agent/observe/mpi_failures.hpp"
#include "rendezvous/analysis/known_errors.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

using protocol::Blame;
using protocol::WorkerError;
using Lines = std::vector<std::string>;

// Text explains an exit only if the exit came soon after it; otherwise the rank went on. An
// error that ends a program by its nature gets longer, for a slow shutdown.
constexpr Duration recent_remark = 2s;
constexpr Duration recent_error = 30s;
// PyTorch's watchdog pauses for up to a minute between its report and the abort.
constexpr Duration longest_dump = 90s;

Lines last(const Lines& lines, std::size_t count) {
  return {lines.end() - static_cast<std::ptrdiff_t>(std::min(count, lines.size())), lines.end()};
}

Lines joined(Lines first, const Lines& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Keeps both ends of a long traceback: the user's code is at one and the error at the other.
Lines excerpt(Lines lines) {
  constexpr std::size_t head = 6;
  constexpr std::size_t foot = 14;
  for (std::string& line : lines) line = printable(line);
  std::erase_if(lines, [](const std::string& line) {
    return line.find_first_not_of(" ^~") == std::string::npos;
  });
  if (lines.size() <= head + foot + 1) return lines;
  const Lines end = last(lines, foot);
  lines.resize(head);
  lines.emplace_back("  ...");
  return joined(lines, end);
}

// Nothing unless the error text suggests that the worker was a victim rather than the cause.
std::optional<Finding> finding_for(const ErrorText* row) {
  switch (row == nullptr ? TextClass::cause : row->meaning) {
    case TextClass::mismatch: return Finding::mismatched;
    case TextClass::timed_out: return Finding::timed_out;
    case TextClass::lost_peer: return Finding::lost_peer;
    case TextClass::ambiguous: return Finding::ambiguous;
    case TextClass::cause:
    case TextClass::noise: break;
  }
  return std::nullopt;
}

std::optional<Finding> finding_for(Blame blame) {
  switch (blame) {
    case Blame::lost_peer: return Finding::lost_peer;
    case Blame::timed_out: return Finding::timed_out;
    case Blame::mismatch: return Finding::mismatched;
    case Blame::own_fault:
    case Blame::unknown: break;
  }
  return std::nullopt;
}

bool is_victim(std::optional<Finding> finding) {
  return finding == Finding::lost_peer || finding == Finding::timed_out;
}

// A wrapper that survived its program's error, and then failed in a way of its own.
bool failed_for_itself(const WorkerFacts& worker) {
  constexpr Duration at_once = 500ms;
  if (!worker.exit || worker.exit->is_success() || !worker.trainer || !worker.trainer->error)
    return false;
  const TrainerFacts& trainer = *worker.trainer;
  const bool passed_it_on =
      worker.exit->code == trainer.error->exit_code ||
      (worker.exit->signal == 0 &&
       worker.exit->at - trainer.ended_at.value_or(worker.exit->at) < at_once);
  return trainer.pid != worker.pid && trainer.ended_at && !passed_it_on;
}

class Diagnosis {
 public:
  Diagnosis(const WorkerFacts& worker, const NodeFacts& node, TimePoint now)
      : worker_(worker),
        node_(node),
        end_(worker.exit ? worker.exit->at : now),
        when_(end_),
        report_{.rank = worker.rank,
                .local_rank = worker.local_rank,
                .pid = worker.pid,
                .gpu = printable(worker.gpu, 80),
                .alive = !worker.exit && worker.spawn_error == 0} {
    // If the wrapper kept running long after its last program, that program does not explain its
    // exit.
    if (worker.trainer &&
        (hides_failure(worker) || (end_ - worker.trainer->ended_at.value_or(end_) < recent_error &&
                                   !failed_for_itself(worker)))) {
      trainer_ = *worker.trainer;
      report_.pid = trainer_.pid;
    }
    const bool has_told_of_abort =
        worker.mpi.failure && worker.mpi.failure->kind == MpiFailure::Kind::aborted;
    if (worker.spawn_error != 0) {
      not_started();
    } else if (trainer_.error) {
      reported_error(*trainer_.error);
    } else if (const auto abort = printed_mpi_abort(worker, end_); abort && !has_told_of_abort) {
      failed_in_mpi(*abort);
      report_.mpi_peers_exit_code = static_cast<std::uint8_t>(abort->number);
    } else if (worker.mpi.failure) {
      failed_in_mpi(*worker.mpi.failure);
    } else if (worker.exit) {
      ended(*worker.exit);
    } else {
      still_there();
    }
    report_.may_yet_fail = report_.alive && trainer_.answers_questions && !trainer_.error &&
                           !trainer_.left_at && !trainer_.ended_at && !worker.mpi.failure &&
                           worker.state == ProcessState::running;
    add_gpu_faults();
    report_.age = now - when_;
    report_.summary = printable(report_.summary);
    report_.advice = printable(report_.advice);
    report_.evidence = excerpt(std::move(report_.evidence));
  }

  WorkerReport take() && { return std::move(report_); }

 private:
  void set(Finding finding, std::string predicate) {
    report_.finding = finding;
    report_.summary = predicate;
    report_.predicate = std::move(predicate);
  }

  void not_started() {
    const int error = worker_.spawn_error;
    set(Finding::not_started, "could not be started");
    report_.exit_code = exit_code::cannot_run;
    report_.summary = fmt::format("cannot run {}: {}", worker_.program, error_text(error));
    report_.evidence = {report_.summary};
    if (error == ENOEXEC)
      report_.advice = "a script needs a #! line; a binary must suit this machine";
    if (error == ENOENT)
      report_.advice =
          "the interpreter that its #! line names is missing, or the line ends in CRLF";
    if (error == EAGAIN) report_.advice = "raise the limit on processes (ulimit -u)";
    if (error == EMFILE) report_.advice = "raise the hard limit on open files (ulimit -Hn)";
  }

  void reported_error(const WorkerError& error) {
    when_ = trainer_.error_at;
    if (error.is_on_stderr) {
      const std::optional<WorkerError> printed = watchdogs_error(recent(worker_.err, longest_dump));
      from_error(printed && error.blame != Blame::timed_out ? *printed : error, Finding::raised,
                 "was failed by PyTorch's watchdog");
      if (printed) report_.summary = printed->lines.front();
    } else if (error.is_exit && worker_.mpi.stage != MpiFacts::Stage::unused) {
      from_error(error, Finding::exited, fmt::format("exited with code {}", error.exit_code));
    } else if (error.is_exit) {
      from_error(
          error, Finding::exited,
          fmt::format("exited with code {}, but for a thread that it waits for", error.exit_code));
    } else {
      from_error(error, Finding::raised, "raised an exception");
    }
    const bool is_wrapped = trainer_.pid != worker_.pid;
    if (is_wrapped && worker_.exit && worker_.exit->code != 0) {
      report_.exit_code = worker_.exit->code;
      // The wrapper may have failed for a reason of its own, with the same code.
      const TimePoint written = std::max(worker_.out.last_written, worker_.err.last_written);
      if (written > trainer_.ended_at.value_or(written) + 100ms) add_last_line_unless_shown();
    } else if (hides_failure(worker_)) {
      report_.evidence.emplace_back("its wrapper exited with code 0 all the same");
    } else if (is_wrapped && trainer_.ended_at && report_.finding == Finding::raised) {
      // Its wrapper may mean to carry on, so this is a fault only if nothing better turns up.
      report_.finding = Finding::unwinding;
    }
  }

  void failed_in_mpi(const MpiFailure& failure) {
    when_ = failure.at;
    describe_mpi_failure(failure, report_);
    if (failure.kind == MpiFailure::Kind::aborted && read_mpi_error(failure.text)) return;
    if (report_.finding == Finding::exited) report_.evidence = last_lines();
  }

  // MPI's own errors end in an abort, or in a plain exit.
  bool read_mpi_error(const std::string& message) {
    const Lines told = split(worker_.mpi.complaint + "\n" + message, '\n');
    std::optional<WorkerError> error = fatal_mpi_error(recent(worker_.err, recent_remark));
    if (!error) error = fatal_mpi_error(told);
    if (!error) return false;
    error->exit_code = report_.exit_code;
    from_error(*error, Finding::exited, "was ended by an MPI error");
    return true;
  }

  // In a chain of exceptions, the first shows whether this rank was the cause or a victim.
  void from_error(const WorkerError& error, Finding if_own, std::string predicate) {
    const ErrorText* row = classify_error_text(error.summary);
    std::optional<Finding> finding =
        error.blame == Blame::unknown ? finding_for(row) : finding_for(error.blame);
    std::string summary = error.summary;
    report_.evidence = error.lines;
    if (!error.earlier.empty()) {
      const ErrorText* const first_row = classify_error_text(error.earlier.front());
      if (is_victim(finding_for(first_row)) || is_victim(finding)) {
        row = first_row;
        summary = error.earlier.front();
        finding =
            finding_for(first_row).value_or(first_row != nullptr ? if_own : Finding::handling);
        report_.evidence = joined({summary, "and then:"}, error.lines);
      }
    }
    set(finding.value_or(if_own), std::move(predicate));
    report_.summary = summary.substr(0, summary.find('\n'));
    report_.exit_code = error.exit_code;
    report_.advice = error.advice.empty() && row != nullptr ? row->advice : error.advice;
    report_.is_hardware = row != nullptr && row->is_hardware;
    if (node_.oom_kill && contains(summary, "is killed by signal: Killed"))
      out_of_memory(*node_.oom_kill);
  }

  void ended(const ExitStatus& exit) {
    const TimePoint program_end = std::min(exit.at, trainer_.left_at.value_or(exit.at));
    if (const int signal = fatal_signal(exit); signal != 0) {
      killed(signal, exit.signal == 0);
      return;
    }
    when_ = program_end;
    if (exit.code == 0) {
      set(Finding::finished, "had exited with code 0");
      report_.evidence = last(last_lines(), 3);
      return;
    }
    // If the hook saw Python exit normally, the program chose its exit code, and a printed
    // traceback does not explain it.
    std::optional<WorkerError> error = worker_.recorded_error;
    if (!error && exit.code == 1 && !trainer_.left_at)
      error = final_traceback(recent(worker_.err, recent_error));
    const std::optional<WorkerError>& handled = trainer_.answer.in_flight;
    if (error) {
      from_error(*error, Finding::raised, "raised an exception");
    } else if (handled && handled->is_exit && handled->exit_code == exit.code) {
      from_error(*handled, Finding::exited,
                 fmt::format("exited with code {} on an exception", exit.code));
      add_last_line_unless_shown();
    } else if (worker_.mpi.stage != MpiFacts::Stage::joined || !read_mpi_error("")) {
      set(Finding::exited, fmt::format("exited with code {}", exit.code));
      // Libraries' threads complain of lost peers while Python shuts down.
      const bool chose_code = trainer_.left_at && trainer_.pid == worker_.pid;
      read_last_words(chose_code ? trainer_.err_when_left : worker_.err, program_end);
    }
    report_.exit_code = exit.code;
  }

  void add_last_line_unless_shown() {
    for (const std::string& line : last(last_lines(), 1)) {
      if (std::ranges::count(report_.evidence, line) == 0) report_.evidence.push_back(line);
    }
  }

  // A shell exits with 128 + the signal that killed its program.
  int fatal_signal(const ExitStatus& exit) const {
    constexpr std::array passed_on{SIGKILL, SIGSEGV, SIGABRT, SIGBUS, SIGILL, SIGFPE, SIGTERM};
    const int signal = exit.code - exit_code::signal_base;
    const bool may_be_shell = trainer_.pid != worker_.pid && !trainer_.left_at;
    return may_be_shell && std::ranges::count(passed_on, signal) > 0 ? signal : exit.signal;
  }

  void killed(int signal, bool by_its_shell) {
    when_ = std::min(when_, trainer_.ended_at.value_or(when_));
    set(Finding::crashed, "was killed by " + signal_name(signal));
    if (by_its_shell)
      report_.predicate += fmt::format(" (exit code {})", exit_code::signal_base + signal);
    report_.evidence = last(last_lines(), 5);

    // A program can also crash on a communicator that the watchdog is taking away.
    if (signal == SIGABRT ||
        (signal == SIGSEGV && watchdogs_error(recent(worker_.err, longest_dump)))) {
      aborted();
    } else if (signal == SIGKILL && node_.oom_kill) {
      out_of_memory(*node_.oom_kill);
    } else if (signal == SIGKILL) {
      report_.advice =
          "no out-of-memory kill was counted, so a person or a program sent the signal";
    } else if (signal == SIGBUS) {
      bus_error();
    } else if (signal == SIGUSR1 || signal == SIGUSR2) {
      report_.advice =
          "a scheduler sends its warning to every process: handle it in the program, and trap it "
          "or use exec in a shell wrapper";
    } else if (signal == SIGPIPE) {
      report_.finding = Finding::ambiguous;
    }
    report_.signal = signal;
    report_.exit_code = exit_code::signal_base + signal;
    add_python_stack();
  }

  void aborted() {
    const Lines lines = recent(worker_.err, recent_error);
    std::optional<WorkerError> error = final_cpp_exception(lines);
    // Several watchdogs write over each other as they end the process.
    if (!error || classify_error_text(error->summary) == nullptr) {
      if (auto printed = watchdogs_error(recent(worker_.err, longest_dump)))
        error = std::move(printed);
    }
    if (!error) error = fatal_jax_error(lines);
    if (!error && !trainer_.left_at) error = traceback_before_abort(lines);
    if (error) {
      from_error(*error, Finding::raised, "raised an exception and aborted");
    } else {
      read_last_words(worker_.err, end_);
    }
  }

  void out_of_memory(const OomKill& kill) {
    set(Finding::out_of_memory, kill.hit_cgroup_limit ? "was killed: its cgroup ran out of memory"
                                                      : "was killed: the host ran out of memory");
    report_.evidence.push_back(kill.detail);
    report_.advice =
        kill.hit_cgroup_limit
            ? "raise the limit (--mem under Slurm, --memory under Docker) or use less host memory"
            : "use less host memory, for example with fewer DataLoader workers";
  }

  void bus_error() {
    if (node_.shm.size == 0) return;
    const std::string size = size_text(node_.shm.size);
    if (node_.shm.free <= node_.shm.size / 50) {
      set(Finding::crashed, fmt::format("{}: /dev/shm is full ({})", report_.predicate, size));
      report_.advice = "enlarge /dev/shm (docker --shm-size), or use fewer DataLoader workers";
    } else {
      report_.advice = fmt::format(
          "a mapped file was cut short or could not grow; /dev/shm, the usual one, holds {}", size);
    }
  }

  void add_python_stack() {
    Lines frames = crashed_thread_frames(split(worker_.crash_stack, '\n'));
    // A library's own thread has no frames. The dump ends with the main thread's.
    if (const std::size_t main = worker_.crash_stack.rfind("\nThread 0x");
        frames.empty() && main != std::string::npos)
      frames =
          crashed_thread_frames(split("Current t" + worker_.crash_stack.substr(main + 2), '\n'));
    if (!frames.empty()) {
      report_.evidence = joined(std::move(report_.evidence), joined({"Python stack:"}, frames));
    } else if (frames = crashed_thread_frames(worker_.err.lines); !frames.empty()) {
      report_.evidence = joined({"Python stack:"}, frames);
    }
  }

  // A program that catches an error, prints it and exits is judged by what it printed.
  void read_last_words(const StreamTail& err, TimePoint program_end) {
    report_.evidence = last_lines();
    for (const StreamTail* tail : {&err, &worker_.out}) {
      if (tail->lines.empty() || program_end - tail->last_written > recent_remark) continue;
      const auto traceback = final_traceback(tail->lines);
      const bool ends_in_traceback =
          traceback && tail->lines.back().ends_with(traceback->lines.back());
      Lines words = last(tail->lines, 3);
      if (ends_in_traceback) words = {traceback->summary};
      const auto known = std::ranges::find_if(words, [](const std::string& line) {
        const ErrorText* const row = classify_error_text(line);
        return row != nullptr && row->meaning != TextClass::noise;
      });
      if (known != words.end()) {
        const ErrorText* const row = classify_error_text(*known);
        report_.finding = finding_for(row).value_or(report_.finding);
        report_.summary = report_.predicate + ": " + *known;
        report_.advice = row->advice;
        report_.is_hardware = row->is_hardware;
        return;
      }
      if (tail == &err) report_.summary += ": " + tail->lines.back();
    }
  }

  void still_there() {
    const std::optional<WorkerError>& in_flight = trainer_.answer.in_flight;
    if (worker_.dying_signal != 0) {
      killed(worker_.dying_signal, false);
      report_.predicate += " and is dumping core";
    } else if (worker_.state == ProcessState::dying) {
      set(Finding::dying, "was exiting");
    } else if (worker_.state == ProcessState::paused) {
      set(Finding::paused, "was stopped, by a signal or a debugger");
    } else if (trainer_.ended_at && !worker_.crash_stack.empty()) {
      set(Finding::crashed, "crashed behind its wrapper");
      when_ = *trainer_.ended_at;
      report_.exit_code = exit_code::failure;
      add_python_stack();
    } else if (trainer_.ended_at || trainer_.left_at) {
      set(Finding::leaving, "had ended its program");
      report_.summary = "ended its program";
      when_ = trainer_.left_at.value_or(trainer_.ended_at.value_or(when_));
      report_.evidence = last(last_lines(), 3);
    } else if (in_flight && trainer_.answer.caught) {
      when_ = trainer_.answer_at;
      from_error(*in_flight, Finding::handling, "was handling an exception");
    } else if (in_flight) {
      when_ = trainer_.answer_at;
      from_error(*in_flight, Finding::unwinding, "raised an exception");
    } else if (trainer_.answer.has_left_group) {
      set(Finding::leaving, "had destroyed its process group");
      report_.summary = "destroyed its process group";
    } else {
      set(Finding::running, "was still running");
      report_.is_yet_to_answer = worker_.is_yet_to_answer;
    }
  }

  // A rank whose GPU has failed may hang, or die looking like a victim.
  void add_gpu_faults() {
    constexpr Duration still_telling = 35min;  // longer than the frameworks' own timeouts
    for (const GpuFault& fault : worker_.gpu_faults) {
      if (end_ - fault.at > still_telling || report_.finding == Finding::finished) continue;
      report_.evidence.push_back(fault.text);
      if (!fault.is_fatal) continue;
      report_.advice = fault.advice.empty()
                           ? "the GPU is faulty: take the node out of service, and see dmesg there"
                           : fault.advice;
      report_.is_hardware = true;
      const Finding finding = report_.finding;
      if (finding != Finding::running && finding != Finding::ambiguous && !is_victim(finding))
        continue;
      if (finding == Finding::running || finding == Finding::timed_out)
        report_.exit_code = exit_code::stall;
      set(Finding::gpu_fault, "lost its GPU");
      report_.summary = fault.text;
      when_ = std::min(when_, fault.at);
    }
  }

  Lines recent(const StreamTail& tail, Duration within) const {
    return end_ - tail.last_written <= within ? tail.lines : Lines();
  }

  // Both streams, with the one that was written last at the end.
  Lines last_lines() const {
    const Lines err = last(worker_.err.lines, 8);
    const Lines out = last(worker_.out.lines, err.empty() ? 8 : 3);
    return worker_.out.last_written > worker_.err.last_written + 100ms ? joined(err, out)
                                                                       : joined(out, err);
  }

  const WorkerFacts& worker_;
  const NodeFacts& node_;
  TrainerFacts trainer_;
  TimePoint end_;
  TimePoint when_;
  WorkerReport report_;
};

}  // namespace

bool hides_failure(const WorkerFacts& worker) {
  return worker.exit && worker.exit->is_success() && worker.trainer &&
         worker.trainer->pid != worker.pid && worker.trainer->error &&
         !worker.trainer->error->is_probe &&
         (!worker.trainer->in_background || worker.trainer->error->is_only_child);
}

std::optional<WorkerReport> logged_error(const WorkerFacts& worker) {
  constexpr std::size_t longest = 200;
  if (worker.trainer && worker.trainer->error && worker.trainer->error->is_probe)
    return std::nullopt;
  for (const StreamTail* tail : {&worker.err, &worker.out}) {
    const std::optional<WorkerError> error = final_traceback(tail->lines);
    if (!error || !worker.exit || worker.exit->at - tail->last_written > recent_error) continue;
    return WorkerReport{
        .rank = worker.rank,
        .finding = finding_for(classify_error_text(error->summary)).value_or(Finding::raised),
        .summary = printable(error->summary.substr(0, error->summary.find('\n')), longest)};
  }
  return std::nullopt;
}

bool failed_after_stop(const WorkerReport& report, int signal) {
  // A rank that lost a peer may only have outlived one that the signal ended at once.
  const bool is_own = report.finding == Finding::raised || report.finding == Finding::crashed ||
                      report.finding == Finding::out_of_memory || report.finding == Finding::exited;
  return is_own && report.exit_code != exit_code::signal_base + signal &&
         report.exit_code != exit_code::signal_base + SIGTERM;
}

WorkerReport diagnose(const WorkerFacts& worker, const NodeFacts& node, TimePoint now) {
  return Diagnosis(worker, node, now).take();
}

void trim_for_sending(std::vector<WorkerReport>& reports) {
  constexpr int detailed_per_finding = 3;
  constexpr std::size_t short_summary = 160;
  std::vector<WorkerReport*> oldest_first;
  oldest_first.reserve(reports.size());
  for (WorkerReport& report : reports) oldest_first.push_back(&report);
  std::ranges::stable_sort(oldest_first, std::greater(), &WorkerReport::age);

  std::map<Finding, int> seen;
  const bool is_crowd = reports.size() > 256;
  for (WorkerReport* report : oldest_first) {
    if (is_crowd) report->summary = printable(report->summary, short_summary);
    const bool is_detailed = ++seen[report->finding] <= detailed_per_finding;
    if (!is_detailed) report->evidence = {};
    if (!is_detailed && is_crowd) report->advice = {};
  }
}

}  // namespace ddprun
