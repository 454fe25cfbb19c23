// What workers, debuggers and NCCL print.

#include <algorithm>
#include <csignal>

#include <nlohmann/json.hpp>

#include "agent/observe/debuggers.hpp"
#include "agent/observe/diagnosis.hpp"
#include "agent/observe/error_sources.hpp"
#include "agent/observe/ras_reply.hpp"
#include "agent/output/lines.hpp"
#include "fuzz/targets.hpp"
#include "rendezvous/analysis/known_errors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::fuzz {
namespace {

void require_printable(const std::string& text) {
  require(std::ranges::none_of(text, [](unsigned char byte) { return byte < ' '; }),
          "a verdict holds no control code");
  nlohmann::json(text).dump();  // throws unless it is UTF-8
}

bool explain_failure(std::string_view input) {
  const TimePoint now(1h);
  Tail tail;
  tail.feed(input, now);
  bool has_found_error = false;
  for (const ExitStatus exit : {ExitStatus{1, 0, now}, ExitStatus{0, SIGABRT, now}}) {
    const WorkerFacts facts{.pid = 42,
                            .exit = exit,
                            .err = {tail.lines(), now},
                            .recorded_error = parse_error_file(input),
                            .crash_stack = std::string(input)};
    const WorkerReport report = diagnose(facts, {}, now);
    require(report.exit_code > 0 && !report.predicate.empty(), "a failure is reported as one");
    for (const std::string& text : {report.predicate, report.summary, report.advice})
      require_printable(text);
    std::ranges::for_each(report.evidence, require_printable);
    has_found_error |= report.finding != Finding::exited;
  }
  return has_found_error;
}

std::vector<std::string> failures() {
  std::vector<std::string> texts{
      "[rank3]: Traceback (most recent call last):\n[rank3]:   File \"t.py\", line 1, in f\n"
      "[rank3]: ValueError: \x1b[1mbad\x1b[0m\n\nDuring handling of the above exception, another "
      "exception occurred:\n\nTraceback (most recent call last):\n  File \"t.py\"\nOSError: "
      "\xc3\xbc\n",
      "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: x\n",
      "Fatal Python error: Aborted\n\nCurrent thread 0x7f (most recent call first):\n"
      "  File \"t.py\", line 3 in f\n\nThread 0x8f (most recent call first):\n",
      R"({"message": {"message": "E: x", "extraInfo": {"py_callstack": "Traceback\n a\nE: x"}}})"};
  for (const ErrorText& row : error_texts())
    texts.push_back("Traceback (most recent call last):\nError: " + std::string(row.pattern));
  return texts;
}

bool relay(std::string_view input) {
  const auto shown_in_pieces_of = [&](std::size_t size, std::string_view label) {
    LineBuffer lines;
    Screen screen;
    std::string shown;
    for (std::size_t at = 0; at < input.size(); at += size)
      shown += screen.compose(0, label, lines.feed(input.substr(at, size), {}));
    return shown.append(screen.compose(0, label, lines.release()));
  };
  require(shown_in_pieces_of(3, "") == input, "output without a label is unchanged");
  const std::string labelled = shown_in_pieces_of(3, "<label>");
  require(replaced(labelled, "<label>", "") == input || contains(input, "<"),
          "labels are all that is added");
  return true;
}

bool read_stacks(std::string_view input) {
  const std::string text(input);
  return parse_py_spy(text).size() + native_frames(split(text, '\n')).size() > 0;
}

bool read_ras_reply(std::string_view input) {
  const NcclLags lags = find_nccl_lags(input);
  for (const auto& [key, lag] : lags) {
    require(!lag.odd_ones.empty(), "a lag names a process");
    require(lag.size >= 0 && lag.odd_ones.front().pid >= 0, "the server would accept its numbers");
  }
  return !lags.empty();
}

}  // namespace

Targets worker_text_targets() {
  return {
      {"error_texts", failures(), explain_failure},
      {"output", {"a\n\n10%\r20%\r\n\rb\nunfinished"}, relay},
      {"stacks",
       {"Thread 7 (idle): \"MainThread\"\n    step (/a (b)/t.py:88)\n    <module> (t.py:3)\n",
        "_start\nmain\na::B<int>::c(int) const\npause\n"},
       read_stacks},
      {"ras_reply",
       {R"(OK
{"communicators": [{"hash": "0x1", "size": 3, "ranks": [
  {"host": "10.0.0.1", "pid": 5, "status": {}, "collective_counts": {"AllReduce": 9, "Reduce": 1}},
  {"host": "10.0.0.2", "pid": 6, "status": {}, "collective_counts": {"AllReduce": 7, "Reduce": 1}},
  {"host": "10.0.0.2", "pid": 7, "status": {}, "collective_counts": {"AllReduce": 8}}]}]})"},
       read_ras_reply},
  };
}

}  // namespace ddprun::fuzz
