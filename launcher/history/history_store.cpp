#include "launcher/history/history_store.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "launcher/options/config_file.hpp"
#include "launcher/system/atomic_file.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/unique_fd.hpp"
#include "rendezvous/net/address.hpp"

namespace ddprun {
namespace {

// std::filesystem would take a good part of a short launch to list these.
std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  DIR* const listing = opendir(folder.c_str());
  if (listing == nullptr) return names;
  while (const dirent* const entry = readdir(listing)) {
    if (contains(entry->d_name, ".json")) names.emplace_back(entry->d_name);
  }
  closedir(listing);
  std::ranges::sort(names);
  return names;
}

// A job that may still run keeps its history however old, since that is how it is found again.
void remove_oldest(const std::string& folder) {
  // Listing the folder would take a good part of each launch in a sweep of short jobs.
  const std::string mark = folder + "/pruned";
  if (struct stat last{};
      stat(mark.c_str(), &last) == 0 && std::abs(std::time(nullptr) - last.st_mtime) < 60)
    return;
  const UniqueFd created(open(mark.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  utimensat(AT_FDCWD, mark.c_str(), nullptr, 0);
  const std::vector<std::string> names = names_in(folder);
  for (std::size_t at = 0; at + kept_histories < names.size(); ++at) {
    const std::string path = folder + "/" + names[at];
    struct stat status{};
    const bool is_recent = stat(path.c_str(), &status) == 0 &&
                           std::time(nullptr) - status.st_mtime < std::chrono::days(90) / 1s;
    const bool is_unfinished = contains(proc::read_file(path), R"("verdict":null)");
    if (!is_recent || !is_unfinished || at + 2 * kept_histories < names.size())
      unlink(path.c_str());
  }
}

}  // namespace

std::string history_folder() {
  const std::string state = own_state_directory();
  return state.starts_with("/.local/") ? "" : state.substr(0, state.rfind('/')) + "/history";
}

std::string history_path(const JobHistory& history) {
  std::string name = history.identity().substr(0, 32);
  std::erase_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  const std::string folder = history_folder();
  return folder.empty() ? "" : fmt::format("{}/{:014}-{}.json", folder, history.started_at, name);
}

// A history is worth no wait for the disk, so it is not synced.
bool save_history(const std::string& path, const JobHistory& history) {
  const std::string folder = path.substr(0, path.rfind('/'));
  const bool is_users = folder == history_folder();
  const std::string draft = path + "." + random_hex(4);
  const auto create = [&] {
    return UniqueFd(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  };
  UniqueFd file = create();
  // A home that is missing is not made up.
  if (std::error_code ignored;
      !file && is_users &&
      (environment_variable("XDG_STATE_HOME") ||
       access(environment_variable("HOME").value_or("").c_str(), F_OK) == 0)) {
    std::filesystem::create_directories(std::filesystem::path(folder).parent_path(), ignored);
    mkdir(folder.c_str(), 0700);
    file = create();
  }
  const bool is_saved = write_all(file, history_text(history)) && close(file.release()) == 0 &&
                        std::rename(draft.c_str(), path.c_str()) == 0;
  if (!is_saved) unlink(draft.c_str());
  if (is_users && history.verdict) remove_oldest(folder);
  return is_saved;
}

std::optional<JobHistory> load_history(const std::string& path) {
  constexpr std::size_t most_bytes = std::size_t{16} << 20;
  return parse_history(proc::read_file(path, most_bytes));
}

std::vector<StoredHistory> load_histories() {
  const std::string folder = history_folder();
  std::vector<StoredHistory> found;
  for (const std::string& name : names_in(folder)) {
    std::string path = fmt::format("{}/{}", folder, name);
    if (std::optional<JobHistory> history =
            name.ends_with(".json") ? load_history(path) : std::nullopt)
      found.push_back({std::move(path), std::move(*history)});
  }
  return found;
}

bool is_being_kept(const JobHistory& history) {
  const std::optional<proc::Stat> keeper = proc::stat_of(history.pid);
  return history.host == net::host_name() && keeper && keeper->start_time == history.pid_started &&
         keeper->state != 'Z';
}

}  // namespace ddprun
