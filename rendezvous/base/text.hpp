#pragma once

#include <charconv>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ddprun {

inline constexpr std::size_t max_line_bytes = 500;

// Text that must cross the wire unchanged, although it need not be UTF-8.
struct Bytes {
  std::string text;
};

// One line of valid UTF-8 with no terminal control codes, whatever the bytes were. A line that is
// cut ends in "...".
std::string printable(std::string_view bytes, std::size_t max_bytes = max_line_bytes);

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);
bool contains(std::string_view text, std::string_view part);

// Empty fields are kept; an empty text has no fields.
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

// Adds bytes to `unread`, and takes the whole lines out of it.
std::vector<std::string> take_lines(std::string& unread, std::string_view bytes);

std::string replaced(std::string_view text, std::string_view part, std::string_view replacement);

// The number, if the whole text is one.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const char* const first = std::to_address(text.begin());
  const auto [end, error] = std::from_chars(first, first + text.size(), number);
  if (error != std::errc{} || end != first + text.size()) return std::nullopt;
  return number;
}

std::string to_hex(std::string_view bytes);
std::optional<std::string> from_hex(std::string_view hex);

std::string random_hex(std::size_t bytes);

// The text of an errno value.
std::string error_text(int code);

std::optional<std::string> environment_variable(const char* name);

}  // namespace ddprun
