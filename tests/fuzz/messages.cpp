#include "launcher/check/messages.hpp"

#include <boost/mp11.hpp>

#include "agent/inspect/samples.hpp"
#include "fuzz/targets.hpp"
#include "launcher/daemon/messages.hpp"
#include "launcher/render/history_summary.hpp"
#include "launcher/render/timeline_page.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace ddprun::fuzz {
namespace {

using protocol::ProtocolError;

// A target whose examples are one message of each type, and `others`.
template <class Message, class Write, class Read>
Target codec_target(std::string name, Write write, Read read, const std::vector<Message>& others) {
  Target target{std::move(name)};
  boost::mp11::mp_for_each<Message>([&](auto each) { target.examples.push_back(write(each)); });
  for (const Message& message : others) target.examples.push_back(write(message));
  target.run = [=](std::string_view input) {
    const auto message = unless_refused<ProtocolError>([&] { return read(input); });
    if (!message) return false;
    const std::string again = write(*message);
    require(write(read(again)) == again, "what was read crosses the wire unchanged");
    return true;
  };
  return target;
}

bool read_frames(std::string_view input) {
  const auto in_pieces_of = [&](std::size_t size) {
    return unless_refused<ProtocolError>([&] {
      protocol::FrameReader reader;
      std::string framed;
      for (std::size_t at = 0; at < input.size(); at += size) {
        reader.feed(input.substr(at, size));
        while (const auto payload = reader.next()) framed += protocol::frame(*payload);
      }
      return framed;
    });
  };
  const auto whole = in_pieces_of(input.size());
  require(in_pieces_of(3) == whole, "frames do not depend on how their bytes are split");
  require(!whole || input.starts_with(*whole), "frames hold what was sent");
  return whole.has_value();
}

bool read_record(std::string_view input) {
  const auto record = unless_refused<ProtocolError>([&] { return service::parse_record(input); });
  if (!record) return false;
  const std::string again = service::record_text(*record);
  require(service::record_text(service::parse_record(again)) == again, "a record is kept whole");
  return true;
}

bool read_history(std::string_view input) {
  const std::optional<JobHistory> history = parse_history(input);
  if (!history) return false;
  const std::string again = history_text(*history);
  require(history_text(parse_history(again).value_or(JobHistory())) == again,
          "a history is kept whole");
  require(!contains(timeline_page(*history, "job", 1h, false), "<script"), "text stays text");
  history_summary(*history, 1h, false);
  return true;
}

bool read_samples(std::string_view input) {
  const SampledThreads threads = read_py_spy_trace(input, 1, 1s);
  for (const auto& [name, thread] : threads)
    require(track_of(thread, 2).slices.size() <= 2, "a track is bounded");
  return !threads.empty();
}

template <class Message>
bool reads_as(std::string_view input) {
  return unless_refused<ProtocolError>([&] { return check::decode<Message>(input); }).has_value();
}

}  // namespace

Targets message_targets() {
  using namespace protocol;
  const Verdict verdict{.causes = {{.rank = 1, .evidence = {"a"}}},
                        .earlier = {{.cause = Cause{}}}};
  const Position position{.groups = {{.recent = {{}}, .transfers = {{}}}}, .stack = {"in main"}};
  const launcher_link::Order order{.settings = {{"nnodes", {"2"}}}, .program = {{"train"}}};
  const service::Record record{.status = {.ranks = {{}}}, .ended = launcher_link::Ended{verdict}};
  return {
      {"frames", {frame("{}") + frame("") + frame("abc")}, read_frames},
      codec_target<Message>(
          "agent_messages",
          [](const Message& message) { return payload_of(encode(Envelope{"job", 1, message})); },
          [](std::string_view payload) { return decode_envelope(payload).message; },
          {verdict, Evidence{{{}}}, Notice{job_event::BusyRanks{RankSet::of({1, 3})}},
           NodeSnapshot{.ranks = {{.position = position}}, .lags = {{}}},
           Join{.gpus = {"a"},
                .fault = Cause{},
                .resume_state = ResumeState{.held = Assignment{}}}}),
      codec_target<WorkerMessage>(
          "worker_messages", [](const WorkerMessage& each) { return payload_of(encode(each)); },
          decode_worker_message, {position, Answer{WorkerError{.lines = {"a"}}}}),
      codec_target<launcher_link::Message>(
          "launcher_messages",
          [](const launcher_link::Message& each) {
            return payload_of(launcher_link::encode(each));
          },
          launcher_link::decode,
          {order, launcher_link::Output{.source = -1, .label = "[0] ", .text = "a\n"}}),
      codec_target<service::Message>(
          "daemon_messages",
          [](const service::Message& each) { return payload_of(service::encode(each)); },
          service::decode, {service::Start{.order = order}, service::Job{record}}),
      {"job_history",
       {history_text({.command = "<script>",
                      .hosts = {"a"},
                      .attempts = {{.hosts = RankSet::of({0}), .cause = Cause{}, .culprit = 0}},
                      .notes = {{.host = 0}},
                      .samples = {{.step_time = 1s}},
                      .time = {{{}}},
                      .verdict = verdict})},
       read_history},
      {"py_spy_trace",
       {R"json([{"name":"thread (1)","ph":"B","pid":1,"tid":1,"ts":5,"args":{"filename":""}},
           {"name":"f","ph":"B","pid":1,"tid":1,"ts":5,"args":{"filename":"a.py"}},
           {"name":"f","ph":"E","pid":1,"tid":1,"ts":9,"args":{"filename":"a.py"}}])json"},
       read_samples},
      {"job_record", {service::record_text(record)}, read_record},
      {"check_messages",
       {check::encode(check::Profile{}), check::encode(check::Order{.doors = {{}}, .teams = {{}}}),
        check::encode(check::Answer{.links = {{}}})},
       [](std::string_view input) {
         return reads_as<check::Profile>(input) && reads_as<check::Order>(input) &&
                reads_as<check::Answer>(input);
       }},
  };
}

}  // namespace ddprun::fuzz
