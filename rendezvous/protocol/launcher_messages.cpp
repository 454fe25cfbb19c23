#include "rendezvous/protocol/launcher_messages.hpp"

#include <array>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/protocol/launcher_wire.hpp"

namespace ddprun::launcher_link {
namespace {

constexpr auto types = std::to_array<std::string_view>(
    {"heartbeat",   "order",       "signal",         "input",  "abort",   "display",
     "server",      "wants_input", "ended",          "output", "started", "query",
     "node_status", "hold",        "missing_output", "paused", "relayed", "sync",
     "archive",     "serve",       "wants_files",    "synced", "voting",  "gone"});
static_assert(types.size() == std::variant_size_v<Message>);

// Output is bulky and need not be UTF-8, so its payload is not JSON but: "1" for stdout or "2" for
// stderr, the source, a NUL, the label, a NUL and the text.
Output decode_output(std::string_view payload) {
  const std::size_t label_at = payload.find('\0') + 1;
  const std::size_t text_at = payload.find('\0', label_at) + 1;
  const auto source = parse_number<int>(payload.substr(1, label_at - 2));
  if (text_at == 0 || !source) throw protocol::ProtocolError("a frame does not hold valid output");
  return {payload.front() == '1' ? StandardStream::out : StandardStream::err, *source,
          std::string(payload.substr(label_at, text_at - 1 - label_at)),
          std::string(payload.substr(text_at))};
}

}  // namespace

Relayed Relayed::of(protocol::Message message) {
  return {protocol::encode(protocol::Envelope{.message = std::move(message)})
              .substr(protocol::frame("").size())};
}

protocol::Message Relayed::open() const { return protocol::decode_envelope(payload).message; }

std::string encode_output(StandardStream stream, int source, std::string_view label,
                          std::string_view text) {
  std::string payload =
      fmt::format("{0}{1}{2}{3}{2}", stream == StandardStream::out ? 1 : 2, source, '\0', label);
  return protocol::frame(payload.append(text), max_frame_bytes);
}

std::string encode(const Message& message) {
  if (const auto* const output = std::get_if<Output>(&message)) {
    return encode_output(output->stream, output->source, output->label, output->text);
  }
  return protocol::frame(
      protocol::wire::encode_variant(protocol::wire::Json::object(), message, types),
      max_frame_bytes);
}

bool is_output(std::string_view payload) {
  return payload.starts_with('1') || payload.starts_with('2');
}

Message decode(std::string_view payload) {
  if (is_output(payload)) return decode_output(payload);
  return protocol::wire::with_document(payload, [](const protocol::wire::Json& document) {
    return protocol::wire::decode_variant<Message>(document, types);
  });
}

std::optional<Message> Reader::next() {
  const std::optional<std::string> payload = frames_.next();
  return payload ? std::optional(decode(*payload)) : std::nullopt;
}

}  // namespace ddprun::launcher_link
