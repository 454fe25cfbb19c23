#include "rendezvous/protocol/framing.hpp"

#include <fmt/core.h>

namespace ddprun::protocol {
namespace {

constexpr std::size_t length_bytes = 4;
constexpr std::size_t header_bytes = frame_magic.size() + length_bytes;

void check_size(std::size_t size, std::size_t max_bytes) {
  if (size > max_bytes) {
    throw ProtocolError(
        fmt::format("a frame of {} bytes is over the limit of {}", size, max_bytes));
  }
}

}  // namespace

std::string frame(std::string_view payload, std::size_t max_bytes) {
  check_size(payload.size(), max_bytes);
  std::string bytes(frame_magic);
  for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(payload.size() >> shift);
  return bytes.append(payload);
}

void check_depth(std::string_view json) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    const char letter = json[at];
    if (letter == '\\') ++at;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == ']' || letter == '}') --depth;
    if (letter == '[' || letter == '{') ++depth;
    if (depth > max_json_depth) {
      throw ProtocolError(fmt::format("its JSON is nested over {} deep", max_json_depth));
    }
  }
}

void FrameReader::feed(std::string_view bytes) {
  buffer_.erase(0, consumed_);
  consumed_ = 0;
  buffer_.append(bytes);
}

std::optional<std::string> FrameReader::next() {
  const std::string_view rest = std::string_view(buffer_).substr(consumed_);
  if (!frame_magic.starts_with(rest.substr(0, frame_magic.size()))) {
    throw ProtocolError("the bytes are not ddprun's protocol");
  }
  if (rest.size() < header_bytes) return std::nullopt;

  std::size_t size = 0;
  for (const char byte : rest.substr(frame_magic.size(), length_bytes)) {
    size = size << 8 | static_cast<unsigned char>(byte);
  }
  check_size(size, max_bytes_);
  if (rest.size() < header_bytes + size) return std::nullopt;
  consumed_ += header_bytes + size;
  return std::string(rest.substr(header_bytes, size));
}

}  // namespace ddprun::protocol
