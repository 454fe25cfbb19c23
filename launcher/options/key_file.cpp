#include "launcher/options/key_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <tuple>

#include <fmt/core.h>

#include "launcher/options/usage_error.hpp"
#include "launcher/options/user_file.hpp"
#include "launcher/system/account.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/unique_fd.hpp"
#include "rendezvous/net/tls.hpp"

namespace ddprun {
namespace {

constexpr std::size_t key_bytes = 32;

std::string advice_for_unreadable(const std::string& path) {
  struct stat status{};
  const int error = stat(path.c_str(), &status) == 0 ? 0 : errno;
  if (error == ENOENT) return "; copy the cluster's key there, or make one with ddprun keygen";
  if (error == EACCES) return fmt::format("; open the folders above it to {}", own_user_name());
  if (error != 0 || access(path.c_str(), R_OK) == 0) return "";
  if (status.st_uid == getuid()) return "; chmod u+r it";
  if ((status.st_mode & S_IRGRP) == 0 || status.st_gid == 0)
    return fmt::format("; chgrp it to a group of {}'s, and chmod 640 it", own_user_name());
  return fmt::format("; {} must join the group {}, and then log in again", own_user_name(),
                     group_name(status.st_gid));
}

std::string key_text(const Setting& file, bool is_private) {
  try {
    return lowercase(trim(as_plain_lines(read_user_file(file), file.value)));
  } catch (const UsageError& error) {
    const bool is_closed = is_private && access(file.value.c_str(), R_OK) != 0 && errno == EACCES;
    throw UsageError(error.what() +
                     (is_closed ? "; leave the volume's defaultMode out, or give the pod an fsGroup"
                                : advice_for_unreadable(file.value)));
  }
}

}  // namespace

std::string read_key_file(const Setting& file, bool is_private) {
  std::string key = key_text(file, is_private);
  struct stat status{};
  if (!is_private && stat(file.value.c_str(), &status) == 0 &&
      (status.st_mode & (S_IROTH | S_IWOTH)) != 0) {
    throw UsageError(
        fmt::format("everyone can read or write the key '{}', and whoever holds it can run "
                    "programs; make a new one with ddprun keygen, or chmod o-rw it",
                    file.value));
  }
  if (key.size() != 2 * key_bytes || !from_hex(key)) {
    throw UsageError(
        fmt::format("'{}' does not hold a key; make one with ddprun keygen", file.value));
  }
  net::load_tls();
  return key;
}

void write_new_key(const std::string& path) {
  const std::string line = random_hex(key_bytes) + "\n";
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  std::error_code error;
  if (!folder.empty() && !path.ends_with('/')) std::filesystem::create_directories(folder, error);
  if (error)
    throw UsageError(
        fmt::format("cannot make the folder '{}': {}", folder.native(), error.message()));
  const UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file && errno == EEXIST) {
    throw UsageError(
        fmt::format("'{}' exists; a cluster may depend on it, so remove it yourself first", path));
  }
  if (file && fchmod(file.get(), 0600) == 0 &&
      write(file.get(), line.data(), line.size()) == std::ssize(line) && fsync(file.get()) == 0) {
    return;
  }
  const std::string why = error_text(errno);
  if (file) unlink(path.c_str());
  throw UsageError(fmt::format("cannot write '{}': {}", path, why));
}

bool is_shared_key(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 &&
         (status.st_uid != geteuid() || (status.st_mode & S_IRGRP) != 0);
}

std::string home_secret(const std::string& path) {
  try {
    // Nodes that start together race for the name, and all read the winner's whole file.
    if (access(path.c_str(), F_OK) != 0) {
      const std::string draft = path + "." + random_hex(8);
      write_new_key(draft);
      std::ignore = link(draft.c_str(), path.c_str());
      unlink(draft.c_str());
    }
    return is_shared_key(path) ? "" : read_key_file({path, "the secret"});
  } catch (const std::runtime_error&) {
    return {};
  }
}

}  // namespace ddprun
