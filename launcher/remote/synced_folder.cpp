#include "launcher/remote/synced_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <map>
#include <optional>
#include <string_view>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "launcher/remote/filter.hpp"
#include "launcher/system/atomic_file.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/unique_fd.hpp"

namespace ddprun {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view list_header = "ddprun sync, version 1";

struct ListedFile {
  std::string stamp;   // the launcher's
  std::string placed;  // its size and time here; empty if it holds what a job wrote
};

using FileList = std::map<std::string, ListedFile>;

// A header, and then three fields for each file. Each of those ends in a NUL.
FileList read_list(const fs::path& path) {
  constexpr std::size_t most_bytes = std::size_t{64} << 20;
  const std::vector<std::string> fields = split(proc::read_file(path, most_bytes), '\0');
  FileList list;
  for (std::size_t at = 1; at + 3 < fields.size() && fields.front() == list_header; at += 3)
    list[fields[at]] = {fields[at + 1], fields[at + 2]};
  return list;
}

void write_list(const fs::path& path, const FileList& list) {
  std::string text = fmt::format("{}{}", list_header, '\0');
  for (const auto& [name, file] : list)
    text += fmt::format("{1}{0}{2}{0}{3}{0}", '\0', name, file.stamp, file.placed);
  if (const std::string problem = write_atomically(path, text); !problem.empty())
    throw std::runtime_error(fmt::format("cannot write {}: {}", path.native(), problem));
}

std::string state_of(const fs::path& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) return "missing";
  return fmt::format("{}-{}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

void update_cache(const fs::path& own, const launcher_link::Sync& sync, const FetchFiles& fetch) {
  const fs::path cache = own / "files";
  FileList before = read_list(own / "files.list");
  FileList list;
  std::vector<int> wanted;
  for (const launcher_link::SyncedFile& file : sync.files) {
    const auto known = before.find(file.path.text);
    if (known != before.end() && known->second.stamp == file.stamp &&
        known->second.placed == state_of(cache / known->first)) {
      list.insert(before.extract(known));
    } else {
      wanted.push_back(static_cast<int>(&file - sync.files.data()));
    }
  }
  if (wanted.empty() && before.empty()) return;
  std::error_code ignored;
  for (const auto& [name, file] : before) fs::remove(cache / name, ignored);
  if (!wanted.empty()) {
    fs::create_directories(cache);
    run_filter({"tar", "--extract", "--gzip", "--file=-", "--no-same-owner",
                "--warning=no-timestamp", "--directory", cache},
               fetch(wanted));
  }
  for (const int index : wanted) {
    const launcher_link::SyncedFile& file = sync.files[index];
    list[file.path.text] = {file.stamp, state_of(cache / file.path.text)};
  }
  write_list(own / "files.list", list);
}

// Builds one job's folder.
class FolderBuilder {
 public:
  FolderBuilder(fs::path project, fs::path folder, const launcher_link::Sync& sync)
      : project_(std::move(project)), folder_(std::move(folder)) {
    for (const launcher_link::SyncedFile& file : sync.files) launched_[file.path.text] = file.stamp;
    fs::remove_all(folder_);
    fs::create_directories(folder_);
  }

  // Links to what the job called `name` wrote after `since`, unless the user has since changed that
  // file too. Where two jobs wrote one file, the later write counts.
  void inherit(const std::string& name, fs::file_time_type since) {
    const fs::path earlier = project_ / name;
    const FileList placed = read_list(project_ / ".ddprun" / (name + ".list"));
    std::error_code error;
    for (auto entry = fs::recursive_directory_iterator(
             earlier, fs::directory_options::skip_permission_denied, error);
         entry != fs::end(entry); entry.increment(error)) {
      const std::string path = entry->path().native().substr(earlier.native().size() + 1);
      const bool is_cache = entry->path().filename() == "__pycache__";
      if (is_cache) entry.disable_recursion_pending();
      const auto old = placed.find(path);
      const auto launched = launched_.find(path);
      const bool is_written = old == placed.end() || old->second.placed != state_of(entry->path());
      const bool is_superseded = launched != launched_.end() &&
                                 (old == placed.end() || old->second.stamp != launched->second);
      if (!is_cache && is_written && !is_superseded && !is_under_launched_file(path))
        link(*entry, path, since);
    }
  }

  void add_launched_files() {
    for (const auto& [path, stamp] : launched_) {
      list_[path] = {stamp};
      if (inherited_.contains(path)) continue;
      const fs::path source = project_ / ".ddprun/files" / path;
      fs::create_directories((folder_ / path).parent_path());
      fs::copy(source, folder_ / path, fs::copy_options::copy_symlinks);
      if (!fs::is_symlink(source)) fs::last_write_time(folder_ / path, fs::last_write_time(source));
      list_[path].placed = state_of(folder_ / path);
    }
  }

  const FileList& list() const { return list_; }
  int inherited() const { return static_cast<int>(inherited_.size()); }

 private:
  bool is_under_launched_file(const std::string& path) const {
    for (std::size_t slash = path.find('/'); slash != std::string::npos;
         slash = path.find('/', slash + 1)) {
      if (launched_.contains(path.substr(0, slash))) return true;
    }
    return false;
  }

  // A job that still runs may remove the file meanwhile.
  void link(const fs::directory_entry& entry, const std::string& path, fs::file_time_type since) {
    std::error_code error;
    const fs::file_time_type written = entry.last_write_time(error);
    const auto inside = launched_.lower_bound(path + "/");
    const bool is_launched_folder =
        inside != launched_.end() && inside->first.starts_with(path + "/");
    if (written < since || is_launched_folder) return;
    const fs::path target = folder_ / path;
    if (fs::is_directory(entry.symlink_status(error))) {
      if (fs::is_empty(entry, error) && !launched_.contains(path))
        fs::create_directories(target, error);
      return;
    }
    const auto [known, is_new] = inherited_.try_emplace(path, written);
    if (!is_new && known->second >= written) return;
    known->second = written;
    fs::create_directories(target.parent_path(), error);
    fs::remove(target, error);
    fs::create_hard_link(entry, target, error);
    // Some file systems have no hard links.
    if (error && fs::exists(entry.symlink_status(error)))
      fs::copy(entry, target, fs::copy_options::copy_symlinks);
    if (!fs::exists(fs::symlink_status(target, error))) inherited_.erase(known);
  }

  fs::path project_;
  fs::path folder_;
  std::map<std::string, std::string> launched_;  // stamps, by path
  std::map<std::string, fs::file_time_type> inherited_;
  FileList list_;
};

// By number, the names of the earlier jobs' folders.
std::map<int, std::string> jobs_in(const fs::path& project) {
  std::map<int, std::string> jobs;
  for (const fs::directory_entry& entry : fs::directory_iterator(project)) {
    const std::string name = entry.path().filename();
    const std::optional<int> number = parse_number<int>(name.substr(0, name.find('-')));
    if (number && fs::exists(project / ".ddprun" / (name + ".list"))) jobs[*number] = name;
  }
  return jobs;
}

void check_names(const launcher_link::Sync& sync) {
  const auto is_inside = [](const fs::path& path) {
    return !path.empty() && path.is_relative() && std::ranges::count(path, "..") == 0;
  };
  if (!is_inside(sync.project) || !is_inside(sync.job) ||
      !std::ranges::all_of(sync.files, [&](auto& file) { return is_inside(file.path.text); }))
    throw std::runtime_error("a file is outside the working directory");
}

}  // namespace

launcher_link::Synced make_synced_folder(const std::string& root, const launcher_link::Sync& sync,
                                         const FetchFiles& fetch) {
  check_names(sync);
  const fs::path project = fs::path(root) / sync.project;
  const fs::path own = project / ".ddprun";
  if (fs::create_directories(project)) fs::permissions(project, fs::perms::owner_all);
  fs::create_directories(own);
  const UniqueFd lock(open((own / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!lock || TEMP_FAILURE_RETRY(flock(lock.get(), LOCK_EX)) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot lock " + own.native());

  const std::map<int, std::string> jobs = jobs_in(project);
  for (const auto& [number, name] : jobs) {
    if (name.ends_with("-" + sync.job)) return {project / name};
  }
  update_cache(own, sync, fetch);

  // The latest job has all that came before it, but for what older jobs that ran on wrote later.
  constexpr int most_searched = 8;
  FolderBuilder builder(project, own / "draft", sync);
  fs::file_time_type since = fs::file_time_type::min();
  int searched = 0;
  for (auto job = jobs.rbegin(); job != jobs.rend() && searched < most_searched; ++job) {
    builder.inherit(job->second, since);
    if (searched++ == 0) since = fs::last_write_time(own / (job->second + ".list")) - 1ns;
  }
  builder.add_launched_files();
  const std::string name =
      fmt::format("{}-{}", jobs.empty() ? 1 : jobs.rbegin()->first + 1, sync.job);
  write_list(own / (name + ".list"), builder.list());
  fs::rename(own / "draft", project / name);
  return {project / name, builder.inherited()};
}

}  // namespace ddprun
