#include "launcher/render/status_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "rendezvous/base/text.hpp"
#include "rendezvous/base/unique_fd.hpp"

namespace ddprun {
namespace {

// False if no evidence is left that can be spared.
bool drop_evidence(std::vector<std::string>& lines) {
  std::size_t longest = 0;
  std::size_t first = 0;
  std::size_t run = 0;
  for (std::size_t at = 0; at < lines.size(); ++at) {
    run = lines[at].starts_with(' ') ? run + 1 : 0;
    if (run == 0 || run < longest) continue;
    longest = run;
    first = at + 1 - run;
  }
  if (longest < 2) return false;
  lines.erase(lines.begin() + static_cast<std::ptrdiff_t>(first));
  return true;
}

// Without ddprun's lines, the evidence below them, and a last one that was cut short.
std::string programs_status(std::string_view text) {
  constexpr std::string_view mark = "ddprun: ";
  constexpr std::string_view cut = "...\n";
  std::string kept;
  bool is_ours = false;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size()) + 1);
    text.remove_prefix(line.size());
    const bool is_stump = line.ends_with(cut) && line.size() < mark.size() + cut.size();
    is_ours = line.starts_with(mark) || (is_ours && (line.starts_with("    ") || is_stump));
    if (!is_ours) kept += line;
  }
  return kept;
}

}  // namespace

std::string fit_status(std::string_view text, std::size_t most_bytes) {
  std::vector<std::string> lines = split(text, '\n');
  std::string fitted(text);
  while (fitted.size() > most_bytes && drop_evidence(lines)) fitted = join(lines, "\n");
  if (fitted.size() <= most_bytes) return fitted;
  constexpr std::string_view ellipsis = "...\n";
  std::size_t end = most_bytes - std::min(most_bytes, ellipsis.size());
  while (end > 0 && (fitted[end] & 0xc0) == 0x80) --end;  // not inside a UTF-8 character
  return fitted.substr(0, end).append(ellipsis);
}

std::string merge_status(const StatusFile& file, std::string_view present, std::string_view text,
                         bool is_success) {
  constexpr std::size_t least_room = 64;
  std::string kept = programs_status(present);
  if (is_success && (file.is_failure_file || !kept.empty())) return kept;
  if (!kept.empty() && kept.size() + least_room > file.most_bytes) return kept;
  if (!kept.empty() && !kept.ends_with('\n')) kept += '\n';
  return kept + fit_status(text, file.most_bytes - kept.size());
}

// In place, because Kubernetes mounts the file itself.
std::string write_status(const StatusFile& file, std::string_view text, bool is_success) {
  const int flags = O_RDWR | O_CLOEXEC | O_NONBLOCK;
  const bool creates = file.is_failure_file && !is_success;
  const UniqueFd fd(open(file.path.c_str(), creates ? flags | O_CREAT : flags, 0644));
  if (!fd) return errno == ENOENT ? "" : error_text(errno);
  std::string present(std::size_t{64} << 10, '\0');
  const ssize_t size = pread(fd.get(), present.data(), present.size(), 0);
  if (size == std::ssize(present)) return {};  // far more than the site shows
  present.resize(std::max<ssize_t>(size, 0));
  const std::string merged = merge_status(file, present, text, is_success);
  if (merged == present) return {};
  if (merged.empty()) {
    if (file.is_failure_file && unlink(file.path.c_str()) == 0) return {};
  } else if (const ssize_t written = write(fd.get(), merged.data(), merged.size());
             written != std::ssize(merged)) {
    return error_text(written < 0 ? errno : ENOSPC);
  }
  const bool is_whole =
      merged.size() >= present.size() || ftruncate(fd.get(), std::ssize(merged)) == 0;
  return is_whole ? "" : error_text(errno);
}

}  // namespace ddprun
