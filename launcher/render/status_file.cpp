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

// In place, because Kubernetes mounts the file itself.
std::string write_status(const StatusFile& file, std::string_view text) {
  const int flags = O_WRONLY | O_TRUNC | O_CLOEXEC | O_NONBLOCK;
  const UniqueFd fd(open(file.path.c_str(), file.is_failure_file ? flags | O_CREAT : flags, 0644));
  if (!fd) return errno == ENOENT ? "" : error_text(errno);
  const std::string fitted = fit_status(text, file.most_bytes);
  const ssize_t written = write(fd.get(), fitted.data(), fitted.size());
  if (written == std::ssize(fitted)) return {};
  return error_text(written < 0 ? errno : ENOSPC);
}

}  // namespace ddprun
