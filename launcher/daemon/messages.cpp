#include "launcher/daemon/messages.hpp"

#include <array>

#include <fmt/core.h>

#include "rendezvous/protocol/launcher_wire.hpp"

namespace ddprun::service {

using Bond = Follow::Bond;
BOOST_DESCRIBE_ENUM(Bond, none, until_started, for_life)
BOOST_DESCRIBE_STRUCT(GpuRequest, (), (count, wants_none, is_unmanaged, insists, allowed))
BOOST_DESCRIBE_STRUCT(GpuSlot, (), (entry, identity, holder, fault))
BOOST_DESCRIBE_STRUCT(Record, (),
                      (status, user, gpus, control_socket, launch, launcher_timeout, ended))
BOOST_DESCRIBE_STRUCT(List, (), (job_id, picture_of, with_history))
BOOST_DESCRIBE_STRUCT(Watch, (), (job_id, run, user))
BOOST_DESCRIBE_STRUCT(Follow, (), (job_id, position, to_the_end, bond))
BOOST_DESCRIBE_STRUCT(Start, (),
                      (follow, user, command, node_rank, nodes, gpus, launch, launcher_timeout,
                       order))
BOOST_DESCRIBE_STRUCT(Stop, (), (job_id, launch))
BOOST_DESCRIBE_STRUCT(Forward, (), (frame))
BOOST_DESCRIBE_STRUCT(Offer, (), (gpus, trouble, is_pending))
BOOST_DESCRIBE_STRUCT(Job, (), (record, is_running, has_log, history))
BOOST_DESCRIBE_STRUCT(Log, (), (position, frames))
BOOST_DESCRIBE_STRUCT(Note, (), (text, is_gap))
BOOST_DESCRIBE_STRUCT(Done, (), (refusal, is_busy))

namespace {

namespace wire = protocol::wire;

constexpr int record_version = 1;
constexpr auto request_types = std::to_array<std::string_view>(
    {"heartbeat", "survey", "list", "follow", "start", "stop", "forward", "offer", "job", "log",
     "note", "done", "hold", "watch"});
static_assert(request_types.size() == std::variant_size_v<Message>);

}  // namespace

// A log's payload is not JSON but "L", its position, a NUL and the frames.
std::string encode(const Message& message) {
  const auto* const log = std::get_if<Log>(&message);
  return protocol::frame(log != nullptr
                             ? fmt::format("L{}{}{}", log->position, '\0', log->frames)
                             : wire::encode_variant(wire::Json::object(), message, request_types),
                         max_frame_bytes);
}

Message decode(std::string_view payload) {
  if (!payload.starts_with('L')) {
    return wire::with_document(payload, [](const wire::Json& document) {
      return wire::decode_variant<Message>(document, request_types);
    });
  }
  const std::size_t end = payload.find('\0');
  const auto position = parse_number<std::int64_t>(payload.substr(1, end - 1));
  if (!position || end == std::string_view::npos)
    throw protocol::ProtocolError("a frame does not hold a valid log");
  return Log{*position, std::string(payload.substr(end + 1))};
}

std::string record_text(const Record& record) {
  const wire::Json document{{"version", record_version}, {"job", wire::write(record)}};
  return document.dump(1, ' ', false, wire::Json::error_handler_t::replace) + "\n";
}

Record parse_record(std::string_view text) {
  return wire::with_document(text, [](const wire::Json& document) {
    if (document.at("version") != record_version)
      throw protocol::ProtocolError("it is of another version");
    Record record;
    wire::read(document.at("job"), record);
    return record;
  });
}

}  // namespace ddprun::service
