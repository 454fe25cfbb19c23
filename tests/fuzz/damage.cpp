#include "fuzz/damage.hpp"

#include <algorithm>
#include <string_view>

namespace ddprun::fuzz {
namespace {

constexpr std::size_t npos = std::string::npos;

void change_number(std::string& text, std::size_t from, test::Dice& dice) {
  constexpr std::string_view digits = "0123456789";
  const std::size_t begin = text.find_first_of(digits, from);
  if (begin == npos) return;
  text.replace(begin, text.find_first_not_of(digits, begin) - begin,
               dice.pick({"0", "1", "2", "3", "7", "-1", "1024", "65536", "1000000", "2147483647",
                          "4294967296", "600000000000000", "9223372036854775807", "1e30"}));
}

void change_word(std::string& text, std::size_t from, test::Dice& dice) {
  const std::string_view word = dice.pick({"true", "false", "null", "\"\"", "[]"});
  const std::size_t begin = text.find(word, from);
  if (begin == npos) return;
  text.replace(begin, word.size(),
               dice.pick({"true", "false", "0", "1", "\"x\"", "{}", "[1]", "[{}]", "[\"x\"]"}));
}

void move_line(std::string& text, std::size_t from, std::size_t to, bool keeps_original) {
  const std::size_t begin = text.rfind('\n', from) + 1;
  const std::size_t end = text.find('\n', begin);
  if (end == npos) return;
  const std::string line = text.substr(begin, end + 1 - begin);
  if (!keeps_original) text.erase(begin, line.size());
  text.insert(text.rfind('\n', to) + 1, line);
}

}  // namespace

std::string damaged(std::string text, test::Dice& dice) {
  const auto place = [&] { return dice.below(static_cast<int>(text.size()) + 1); };
  const std::size_t at = place();
  switch (dice.below(9)) {
    case 0: return text.replace(at, 1, dice.bytes(1));
    case 1: return text.erase(at, dice.pick<std::size_t>({1, 2, 8, npos}));
    case 2:
      return text.insert(at, 1, dice.pick({'"', '[', ']', '{', ',', ':', '-', '\n', '\r', '\0'}));
    case 3: return text.insert(at, text.substr(place(), 16));
    case 4: change_word(text, at, dice); return text;
    case 5:
    case 6: {
      const std::size_t to = place();
      move_line(text, at, to, dice.one_in(2));
      return text;
    }
    default: change_number(text, at, dice); return text;
  }
}

}  // namespace ddprun::fuzz
