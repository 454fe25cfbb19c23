#include "agent/tether/messages.hpp"

#include <array>

#include <fmt/core.h>

#include "rendezvous/protocol/wire.hpp"

namespace ddprun {

BOOST_DESCRIBE_ENUM(StandardStream, out, err)
BOOST_DESCRIBE_STRUCT(Display, (),
                      (out_is_terminal, err_is_terminal, is_one_destination, rows, columns))

namespace tether {

BOOST_DESCRIBE_STRUCT(GivenSetting, (), (flag, value, source))
BOOST_DESCRIBE_STRUCT(Server, (), (port, addresses))
BOOST_DESCRIBE_STRUCT(Order, (),
                      (directory, settings, program, environment, secret, on_one_machine, server,
                       display))
BOOST_DESCRIBE_STRUCT(Signal, (), (signal))
BOOST_DESCRIBE_STRUCT(Input, (), (bytes))
BOOST_DESCRIBE_STRUCT(Abort, (), (cause))
BOOST_DESCRIBE_STRUCT(Ended, (), (verdict, is_shared))
BOOST_DESCRIBE_STRUCT(Output, (), (stream, source, label, text))

namespace {

constexpr auto types =
    std::to_array<std::string_view>({"heartbeat", "order", "signal", "input", "abort", "display",
                                     "server", "wants_input", "ended", "output"});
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

std::optional<Message> Reader::next() {
  const std::optional<std::string> payload = frames_.next();
  if (!payload) return std::nullopt;
  if (payload->starts_with('1') || payload->starts_with('2')) return decode_output(*payload);
  return protocol::wire::with_document(*payload, [](const protocol::wire::Json& document) {
    return protocol::wire::decode_variant<Message>(document, types);
  });
}

}  // namespace tether
}  // namespace ddprun
