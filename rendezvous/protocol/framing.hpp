#pragma once

// A frame is "DDPR", a 32-bit big-endian length, and that many bytes. The first byte differs from
// that of every PyTorch store client, so one port can serve both.

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ddprun::protocol {

inline constexpr std::string_view frame_magic = "DDPR";
inline constexpr std::size_t max_frame_bytes = std::size_t{1} << 20;

class ProtocolError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

std::string frame(std::string_view payload);

class FrameReader {
 public:
  void feed(std::string_view bytes);

  // The next complete payload. Throws ProtocolError as soon as the bytes cannot be a frame.
  std::optional<std::string> next();

 private:
  std::string buffer_;
  std::size_t consumed_ = 0;
};

}  // namespace ddprun::protocol
