#include <algorithm>
#include <array>

#include <boost/describe.hpp>

#include "agent/snapshots/messages.hpp"
#include "rendezvous/protocol/wire.hpp"

namespace ddprun::net {
BOOST_DESCRIBE_STRUCT(Endpoint, (), (host, port))
}  // namespace ddprun::net

namespace ddprun::snapshots {

BOOST_DESCRIBE_STRUCT(Id, (), (generation, step, tag))
BOOST_DESCRIBE_STRUCT(PartName, (), (digest, size))
BOOST_DESCRIBE_STRUCT(Origin, (), (program, arguments))
BOOST_DESCRIBE_STRUCT(Manifest, (), (format, id, rank, world_size, origin, parts, has_index))
BOOST_DESCRIBE_STRUCT(Holding, (), (id, world_size, ranks, is_on_disk, is_sealed))

namespace with_rank {
BOOST_DESCRIBE_STRUCT(Hello, (), (rank, origin))
BOOST_DESCRIBE_STRUCT(Start, (), (step, world_size, defers_sigterm, refusal))
BOOST_DESCRIBE_STRUCT(Read, (), (rank))
BOOST_DESCRIBE_STRUCT(Reserve, (), (step, sizes, counts, is_last))
BOOST_DESCRIBE_STRUCT(Buffers, (), (sizes))
BOOST_DESCRIBE_STRUCT(Commit, (), (interval, has_index))
BOOST_DESCRIBE_STRUCT(Decline, (), (why))
BOOST_DESCRIBE_STRUCT(Refuse, (), (why))
}  // namespace with_rank

BOOST_DESCRIBE_STRUCT(Invitation, (), (endpoint, secret))
BOOST_DESCRIBE_STRUCT(Greeting, (), (secret, is_for_leader))
BOOST_DESCRIBE_STRUCT(Offer, (), (pieces))
BOOST_DESCRIBE_STRUCT(Want, (), (digests))
BOOST_DESCRIBE_STRUCT(Receipt, (), (problem))
BOOST_DESCRIBE_STRUCT(Visit, (), (id, age))
BOOST_DESCRIBE_STRUCT(Counted, (), (rank, step, counts, is_last))
BOOST_DESCRIBE_STRUCT(Unequal, (), (how))
BOOST_DESCRIBE_STRUCT(Inventory, (),
                      (node_rank, first_rank, workers, host, endpoint, holdings, disk_problem,
                       distrusted, interval, reached, visits))
BOOST_DESCRIBE_STRUCT(Need, (), (rank))
BOOST_DESCRIBE_STRUCT(Sent, (), (id, rank, to, problem))
BOOST_DESCRIBE_STRUCT(Holds, (), (step, interval))
BOOST_DESCRIBE_STRUCT(Saved, (), (id, has_failed))
BOOST_DESCRIBE_STRUCT(Reached, (), (step))
BOOST_DESCRIBE_STRUCT(SendPiece, (), (id, rank, to, endpoint))
BOOST_DESCRIBE_STRUCT(Arrived, (), (rank))
using BeginSource = Begin::Source;
BOOST_DESCRIBE_ENUM(BeginSource, memory, copy, disk)
BOOST_DESCRIBE_STRUCT(Begin, (),
                      (generation, resumed, world_size, source, buddy, interval, gave_way,
                       lost_some, damage, refusal, reached, age))
BOOST_DESCRIBE_STRUCT(Safe, (), (step, interval, goes_to_disk))
BOOST_DESCRIBE_STRUCT(Sealed, (), (id))
BOOST_DESCRIBE_STRUCT(StopAt, (), (step))
BOOST_DESCRIBE_STRUCT(Floor, (), (step))

namespace {

namespace wire = protocol::wire;

// In the order of the variants' alternatives.
constexpr auto peer_types = std::to_array<std::string_view>(
    {"invitation", "greeting", "offer",   "want",    "receipt",    "inventory", "need",
     "sent",       "holds",    "saved",   "reached", "send_piece", "arrived",   "begin",
     "safe",       "sealed",   "stop_at", "disband", "floor",      "counted",   "unequal"});
constexpr auto rank_types =
    std::to_array<std::string_view>({"hello", "start", "read", "reserve", "buffers", "commit",
                                     "decline", "refuse", "finish", "leave"});
static_assert(peer_types.size() == std::variant_size_v<Message>);
static_assert(rank_types.size() == std::variant_size_v<with_rank::Message>);

// Digests and tags become names of files.
void check(const Manifest& manifest) {
  const auto is_plain = [](const PartName& part) { return from_hex(part.digest).has_value(); };
  if (manifest.format != Manifest().format)
    throw protocol::ProtocolError("a later ddprun wrote it");
  if (manifest.parts.empty() || manifest.parts.size() > most_parts || !from_hex(manifest.id.tag) ||
      manifest.rank >= manifest.world_size || !std::ranges::all_of(manifest.parts, is_plain)) {
    throw protocol::ProtocolError("it is damaged");
  }
}

}  // namespace

std::string encode(const Message& message) {
  return wire::encode_variant(wire::Json::object(), message, peer_types);
}

std::string encode(const with_rank::Message& message) {
  return wire::encode_variant(wire::Json::object(), message, rank_types);
}

Message decode(std::string_view payload) {
  Message message = wire::with_document(payload, [](const wire::Json& document) {
    return wire::decode_variant<Message>(document, peer_types);
  });
  if (const auto* const offer = std::get_if<Offer>(&message))
    std::ranges::for_each(offer->pieces, check);
  return message;
}

with_rank::Message decode_from_rank(std::string_view payload) {
  return wire::with_document(payload, [](const wire::Json& document) {
    return wire::decode_variant<with_rank::Message>(document, rank_types);
  });
}

std::string manifest_text(const Manifest& manifest) {
  return wire::write(manifest).dump(-1, ' ', false, wire::Json::error_handler_t::replace) + "\n";
}

Manifest parse_manifest(std::string_view text) {
  const wire::Json document = wire::Json::parse(text, nullptr, false);
  Manifest manifest;
  try {
    wire::read(document, manifest);
  } catch (const std::exception&) {
    throw protocol::ProtocolError("it is damaged");
  }
  check(manifest);
  return manifest;
}

}  // namespace ddprun::snapshots
