#include "launcher/system/atomic_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "rendezvous/base/text.hpp"
#include "rendezvous/base/unique_fd.hpp"

namespace ddprun {
namespace {

namespace fs = std::filesystem;

fs::path through_links(const fs::path& path) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : target;
}

}  // namespace

bool write_all(const UniqueFd& file, std::string_view bytes) {
  while (file && !bytes.empty()) {
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written < 0) return false;
    bytes.remove_prefix(written);
  }
  return static_cast<bool>(file);
}

bool must_write_in_place(const std::string& path) {
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  const bool is_own_descriptor =
      path.starts_with("/dev/std") || path.starts_with("/dev/fd/") || path.starts_with("/proc/");
  return is_own_descriptor || (fs::exists(status) && !fs::is_regular_file(status));
}

std::string why_unwritable(const std::string& path) {
  std::error_code ignored;
  if (path.empty() || path.ends_with('/') || fs::is_directory(path, ignored))
    return "it must name a file";
  const fs::path needed =
      must_write_in_place(path) ? fs::path(path) : through_links(path).parent_path() / ".";
  return access(needed.c_str(), W_OK) == 0 ? "" : error_text(errno);
}

std::string write_atomically(const std::string& path, const std::string& contents) {
  if (must_write_in_place(path)) {
    // Without O_NONBLOCK, a FIFO that nobody reads would keep the verdict from being printed.
    const UniqueFd file(open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK));
    return write_all(file, contents) ? "" : error_text(errno);
  }
  // Several nodes may write the same path on a shared file system.
  const fs::path target = through_links(path);
  return replace_through(target.parent_path() / (".ddprun-" + random_hex(8)), target, contents);
}

std::string replace_through(const std::string& spare, const std::string& path,
                            const std::string& contents) {
  const UniqueFd file(open(spare.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
  if (file && write_all(file, contents) && ftruncate(file.get(), std::ssize(contents)) == 0 &&
      fsync(file.get()) == 0 && std::rename(spare.c_str(), path.c_str()) == 0) {
    return {};
  }
  const int error = errno;
  unlink(spare.c_str());
  return error_text(error);
}

}  // namespace ddprun
