#include "rendezvous/base/text.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "rendezvous/base/system_calls.hpp"

namespace ddprun {
namespace {

constexpr char escape = '\x1b';
constexpr std::string_view replacement_character = "\xef\xbf\xbd";

struct Character {
  char32_t code = 0;
  std::size_t length = 0;  // zero if the bytes are not UTF-8
};

Character decode_utf8(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  if (lead < 0x80) return {lead, 1};
  if (lead < 0xc2 || lead > 0xf4) return {};
  const std::size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  if (bytes.size() < length) return {};

  char32_t code = lead & (0x7fU >> length);
  for (const char byte : bytes.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return {};
    code = code << 6 | (byte & 0x3f);
  }
  const bool overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (overlong || surrogate || code > 0x10ffff) return {};
  return {code, length};
}

bool is_control(char32_t code) {
  const bool reorders_text =
      (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return code < 0x20 || (code >= 0x7f && code <= 0x9f) || reorders_text;
}

std::size_t escape_sequence_length(std::string_view bytes) {
  if (bytes.size() < 2) return 1;
  const auto through_first = [&](std::size_t from, auto is_last) {
    while (from < bytes.size() && !is_last(from)) ++from;
    return std::min(from + 1, bytes.size());
  };
  if (bytes[1] == '[') return through_first(2, [&](std::size_t at) { return bytes[at] >= '@'; });
  if (contains("]PX^_", bytes.substr(1, 1))) {
    return through_first(2, [&](std::size_t at) {
      return bytes[at] == '\a' || (bytes[at] == '\\' && bytes[at - 1] == escape);
    });
  }
  return through_first(1, [&](std::size_t at) { return bytes[at] >= '0'; });
}

}  // namespace

std::string printable(std::string_view bytes, std::size_t max_bytes) {
  std::string text;
  while (!bytes.empty()) {
    if (bytes.front() == escape) {
      bytes.remove_prefix(escape_sequence_length(bytes));
      continue;
    }
    const Character character = decode_utf8(bytes);
    std::string_view shown = bytes.substr(0, character.length);
    if (character.length == 0) {
      shown = replacement_character;
    } else if (character.code == '\t' || character.code == '\n') {
      shown = " ";
    } else if (is_control(character.code)) {
      shown = "";
    }
    if (text.size() + shown.size() > max_bytes) return text + "...";
    text += shown;
    bytes.remove_prefix(std::max<std::size_t>(character.length, 1));
  }
  return text;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> fields;
  for (std::size_t start = 0; !text.empty() && start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    fields.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return fields;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (&part != &parts.front()) text += separator;
    text += part;
  }
  return text;
}

std::vector<std::string> take_lines(std::string& unread, std::string_view bytes) {
  std::vector<std::string> lines;
  for (std::size_t end = 0; (end = bytes.find('\n')) != std::string_view::npos;) {
    lines.push_back(std::exchange(unread, {}).append(bytes.substr(0, end)));
    bytes.remove_prefix(end + 1);
  }
  unread += bytes;
  return lines;
}

std::string replaced(std::string_view text, std::string_view part, std::string_view replacement) {
  std::string result;
  for (std::size_t at = text.find(part); at != std::string_view::npos; at = text.find(part)) {
    result.append(text.substr(0, at)).append(replacement);
    text.remove_prefix(at + part.size());
  }
  return result.append(text);
}

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string hex;
  for (const char byte : bytes) {
    hex += digits[(byte >> 4) & 0xf];
    hex += digits[byte & 0xf];
  }
  return hex;
}

std::optional<std::string> from_hex(std::string_view hex) {
  if (hex.size() % 2 != 0) return std::nullopt;
  std::string bytes;
  for (std::size_t at = 0; at < hex.size(); at += 2) {
    unsigned char byte = 0;
    const char* const pair = &hex[at];
    if (std::from_chars(pair, pair + 2, byte, 16).ptr != pair + 2) return std::nullopt;
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

std::string random_hex(std::size_t bytes) {
  std::string random(bytes, '\0');
  if (syscall(system_call::getrandom, random.data(), random.size(), 0) != std::ssize(random)) {
    throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  }
  return to_hex(random);
}

std::string error_text(int code) { return std::generic_category().message(code); }

std::optional<std::string> environment_variable(const char* name) {
  const char* const value = std::getenv(name);
  if (value == nullptr) return std::nullopt;
  return value;
}

}  // namespace ddprun
