#include "agent/output/live_lines.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// The length of the code at the start of `text`, if it leaves the cursor where it is: a colour, an
// erasure within the line, or the cursor's visibility.
std::size_t harmless_code(std::string_view text) {
  const std::size_t end = text.find_first_not_of("0123456789;:?", 2);
  if (!text.starts_with("\x1b[") || end == std::string_view::npos) return 0;
  const std::string_view code = text.substr(2, end - 1);
  return code.ends_with('m') || code.ends_with('K') || code == "?25l" || code == "?25h" ? end + 1
                                                                                        : 0;
}

// The length of a code at the start of `text` that moves the cursor up by one row, as nested bars
// do.
std::size_t upward_code(std::string_view text) {
  for (const std::string_view code : {"\x1b[A", "\x1b[1A"}) {
    if (text.starts_with(code)) return code.size();
  }
  return 0;
}

bool can_be_followed(std::string_view text) {
  for (std::size_t at = 0; at < text.size(); ++at) {
    const bool is_control =
        static_cast<unsigned char>(text[at]) < ' ' && !contains("\r\n\t", text.substr(at, 1));
    if (is_control && harmless_code(text.substr(at)) + upward_code(text.substr(at)) == 0)
      return false;
  }
  return true;
}

// fmt knows how wide each character is, and shows that by how much it pads.
int height_of(std::string_view text, int columns) {
  constexpr std::size_t tab_stop = 8;
  std::size_t width = 0;
  while (!text.empty()) {
    const std::string_view plain = text.substr(0, text.find_first_of("\t\x1b"));
    const std::size_t room = 2 * plain.size() + 1;
    width += room - (fmt::formatted_size("{:{}}", plain, room) - plain.size());
    text.remove_prefix(plain.size());
    if (text.starts_with('\t')) width += tab_stop - width % tab_stop;
    text.remove_prefix(std::min(text.size(), std::max<std::size_t>(harmless_code(text), 1)));
  }
  return std::max(1, (static_cast<int>(width) + columns - 1) / columns);
}

}  // namespace

std::string_view LiveLines::take(int rank, int source, std::string_view text, TimePoint now) {
  constexpr std::size_t longest_bar = 4096;
  const auto is_blank = [](const std::string& row) { return trim(row).empty(); };
  while (!text.empty()) {
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    const auto known = bars_.find({rank, source});
    const bool is_whole = line.ends_with('\n');
    const bool is_bar = contains(line, "\r") || upward_code(line) > 0 ||
                        (known != bars_.end() && known->second.rows.front().size() < longest_bar);
    Bar bar = known == bars_.end() ? Bar() : bars_.extract(known).mapped();
    if (!can_be_followed(line) || (!is_whole && !is_bar)) {
      for (std::string& row : bar.rows) {
        if (!is_blank(row)) add_line(rank, std::move(row), now);
      }
      return text;
    }
    type(rank, bar, line.substr(0, line.size() - (is_whole ? 1 : 0)));
    if (is_whole) {
      add_line(rank, std::move(bar.rows.front()), now);
      bar.rows.erase(bar.rows.begin());
      bar.is_at_start = true;
    }
    if (!is_whole || !std::ranges::all_of(bar.rows, is_blank))
      bars_[{rank, source}] = std::move(bar);
    text.remove_prefix(line.size());
  }
  return text;
}

void LiveLines::type(int rank, Bar& bar, std::string_view text) {
  constexpr std::string_view erasure = "\x1b[2K";
  constexpr std::size_t most_rows = 100;
  while (!text.empty()) {
    std::size_t size = upward_code(text);
    if (size > 0) {
      bar.rows.insert(bar.rows.begin(), take_back_line(rank));
      bar.rows.resize(std::min(bar.rows.size(), most_rows));
      bar.is_at_start = true;
    } else if (text.starts_with(erasure)) {
      size = erasure.size();
      bar.rows.front().clear();
    } else if (text.starts_with('\r')) {
      size = 1;
      bar.is_at_start = true;
    } else {
      size = std::min(text.find_first_of("\r\x1b", 1), text.size());
      if (std::exchange(bar.is_at_start, false)) bar.rows.front().clear();
      bar.rows.front() += text.substr(0, size);
    }
    text.remove_prefix(size);
  }
}

// Returns the rank's last line, which then is a bar's row again. Empty if that is out of reach.
std::string LiveLines::take_back_line(int rank) {
  const auto last_of = [&] {
    return std::ranges::find_if(
               lines_.rbegin(), lines_.rend(),
               [&](const Line& line) { return std::ranges::count(line.ranks, rank) > 0; })
        .base();
  };
  const auto after = last_of();
  if (after == lines_.begin()) return {};
  const auto line = std::prev(after);
  std::string text = line->text;
  std::erase(line->ranks, rank);
  if (line->ranks.empty()) {
    for (auto& [other, next] : next_lines_)
      next -= next > settled_ + (line - lines_.begin()) ? 1 : 0;
    lines_.erase(line);
  }
  next_lines_[rank] = settled_ + (last_of() - lines_.begin());
  return text;
}

// A rank joins only a line after its last, so each rank's lines keep their order and their number.
void LiveLines::add_line(int rank, std::string text, TimePoint now) {
  constexpr std::int64_t most_compared = 200;
  constexpr Duration longest_apart = 10s;
  std::int64_t& next = next_lines_[rank];
  std::int64_t at =
      std::max({next - settled_, std::ssize(lines_) - most_compared, std::int64_t{0}});
  while (at < std::ssize(lines_) &&
         (lines_[at].text != text || now - lines_[at].at > longest_apart))
    ++at;
  if (at == std::ssize(lines_)) lines_.push_back({std::move(text), {}, now});
  lines_[at].ranks.push_back(rank);
  next = settled_ + at + 1;
}

std::string LiveLines::draw(Size size, bool with_bars) {
  const int columns = size.columns > 0 ? size.columns : 80;
  const int rows = std::max(2, size.rows > 0 ? size.rows : 24) - 1;
  std::vector<Row> wanted;
  for (const Line& line : lines_) {
    std::string text = fmt::format("[{}] {}", number_ranges(line.ranks), line.text);
    const int height = height_of(text, columns);
    wanted.push_back({std::move(text), height});
  }
  // A bar is cut at the edge instead of wrapping.
  int bars = 0;
  for (const auto& [source, bar] : bars_) {
    for (const std::string& row : bar.rows) {
      if (!with_bars || trim(row).empty() || ++bars > rows / 2 + 1) continue;
      wanted.push_back(
          {bars <= rows / 2 ? fmt::format("\x1b[?7l[{}] {}\x1b[?7h", source.first, row) : "..."});
    }
  }
  // Terminals differ in how they wrap old rows to a new width, so a resize leaves those alone.
  const std::size_t same =
      std::ranges::mismatch(shown_, wanted, {}, &Row::text, &Row::text).in1 - shown_.begin();
  const bool is_resized = std::exchange(columns_, columns) != columns;
  int up = 0;
  for (std::size_t at = same; at < shown_.size() && !is_resized; ++at) up += shown_[at].height;
  std::string bytes = up > 0 ? fmt::format("\x1b[{}A\r\x1b[J", up) : "";
  for (std::size_t at = same; at < wanted.size(); ++at) bytes += wanted[at].text + "\n";

  // What has scrolled off the screen is out of the cursor's reach.
  int height = 0;
  for (const Row& row : wanted) height += row.height;
  auto first = wanted.begin();
  for (; !lines_.empty() && (height > rows || !with_bars); ++settled_) {
    height -= (first++)->height;
    lines_.pop_front();
  }
  shown_.assign(first, wanted.end());
  return bytes;
}

std::string LiveLines::redraw(Size size) { return draw(size, true); }

std::string LiveLines::step_aside(Size size) { return draw(size, false); }

std::string LiveLines::finish(Size size) {
  for (auto& [source, bar] : std::exchange(bars_, {})) {
    for (std::string& row : bar.rows) {
      if (!trim(row).empty()) lines_.push_back({std::move(row), {source.first}});
    }
  }
  return step_aside(size);
}

}  // namespace ddprun
