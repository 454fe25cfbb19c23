#include "launcher/remote/synced_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/ioctl.h>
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
  const std::string archive = wanted.empty() ? "" : fetch(wanted);
  // The list is away while the cache changes. After a failure, it could lead through a new symlink.
  if (!fs::remove(own / "files.list")) fs::remove_all(cache);
  for (const auto& [name, file] : before) {
    std::error_code not_empty;
    for (fs::path path = name; !path.empty() && fs::remove(cache / path, not_empty);)
      path = path.parent_path();
  }
  fs::create_directories(cache);
  if (!wanted.empty()) {
    run_filter({"tar", "--extract", "--gzip", "--file=-", "--no-same-owner",
                "--warning=no-timestamp", "--directory", cache},
               archive);
  }
  for (const int index : wanted) {
    const launcher_link::SyncedFile& file = sync.files[index];
    list[file.path.text] = {file.stamp, state_of(cache / file.path.text)};
  }
  write_list(own / "files.list", list);
}

// A change of permissions alone leaves the size and the time of the last write as they were.
bool has_same_contents(const std::string& stamp, const std::string& other) {
  const auto middle = [](const std::string& text) {
    return text.substr(0, text.rfind('-')).substr(text.find('-') + 1);
  };
  return !stamp.empty() && !other.empty() && middle(stamp) == middle(other);
}

// FICLONE, which the headers of glibc 2.17's time lack.
constexpr unsigned long clone_request = _IOW(0x94, 9, int);

// Shares the file's blocks until either copy is written, where the file system can.
bool clone_file(const fs::path& source, const fs::path& target) {
  const UniqueFd from(open(source.c_str(), O_RDONLY | O_CLOEXEC));
  const UniqueFd to(open(target.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  const bool is_cloned = ioctl(to.get(), clone_request, from.get()) == 0;
  if (!is_cloned && to) unlink(target.c_str());
  return is_cloned;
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

  // Takes what the job called `name` wrote after `since`, unless the user has since changed that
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
      const bool is_superseded =
          launched != launched_.end() &&
          (old == placed.end() || !has_same_contents(old->second.stamp, launched->second));
      if (!is_cache && is_written && !is_superseded && !is_under_launched_file(path))
        choose(*entry, path, since);
    }
  }

  // A hard link lets this job overwrite the earlier one's file, so the newest files are copies.
  void add_inherited_files(launcher_link::Synced& synced) {
    std::multimap<fs::file_time_type, std::string, std::greater<>> newest_first;
    for (const auto& [path, file] : inherited_) newest_first.emplace(file.written, path);
    for (const auto& [written, path] : newest_first) {
      try {
        if (!copy(inherited_.at(path).source, folder_ / path)) synced.linked.push_back(path);
        if (launched_.contains(path)) synced.rewritten.push_back(path);
      } catch (const fs::filesystem_error& error) {
        // A job that still runs may remove a file meanwhile, or two jobs disagree on a folder.
        if (error.code() != std::errc::no_such_file_or_directory &&
            error.code() != std::errc::not_a_directory && error.code() != std::errc::file_exists)
          throw;
        inherited_.erase(path);
      }
    }
    synced.inherited = static_cast<int>(inherited_.size());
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

 private:
  bool is_under_launched_file(const std::string& path) const {
    for (std::size_t slash = path.find('/'); slash != std::string::npos;
         slash = path.find('/', slash + 1)) {
      if (launched_.contains(path.substr(0, slash))) return true;
    }
    return false;
  }

  // False if it is only a link.
  bool copy(const fs::path& source, const fs::path& target) {
    const fs::file_status status = fs::symlink_status(source);
    fs::create_directories(target.parent_path());
    if (fs::is_symlink(status)) {
      fs::copy_symlink(source, target);
      return true;
    }
    const std::uintmax_t size = fs::file_size(source);
    const fs::file_time_type written = fs::last_write_time(source);
    if (!clone_file(source, target)) {
      std::error_code no_links;
      if (size > room_for_copies_) fs::create_hard_link(source, target, no_links);
      if (size > room_for_copies_ && !no_links) return false;
      room_for_copies_ -= std::min(size, room_for_copies_);
      fs::copy_file(source, target);
    }
    fs::permissions(target, status.permissions());
    fs::last_write_time(target, written);
    return true;
  }

  void choose(const fs::directory_entry& entry, const std::string& path, fs::file_time_type since) {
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
    if (!entry.is_symlink(error) && !entry.is_regular_file(error)) return;
    const auto known = inherited_.find(path);
    if (known == inherited_.end() || known->second.written < written)
      inherited_[path] = {entry.path(), written};
  }

  struct Inherited {
    fs::path source;
    fs::file_time_type written;
  };

  fs::path project_;
  fs::path folder_;
  std::map<std::string, std::string> launched_;  // stamps, by path
  std::map<std::string, Inherited> inherited_;
  std::uintmax_t room_for_copies_ = std::uintmax_t{256} << 20;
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

// A job takes its lock a moment after its folder is made.
bool has_ended(const fs::path& list) {
  const UniqueFd file(open(list.c_str(), O_RDWR | O_CLOEXEC));
  return fs::file_time_type::clock::now() - fs::last_write_time(list) > 1h &&
         flock(file.get(), LOCK_EX | LOCK_NB) == 0;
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
  FolderBuilder builder(project, own / "draft", sync);
  fs::file_time_type since = fs::file_time_type::min();
  std::vector<std::string> ended;
  for (auto job = jobs.rbegin(); job != jobs.rend(); ++job) {
    const fs::path list = own / (job->second + ".list");
    if (job != jobs.rbegin() && fs::exists(own / (job->second + ".ended"))) continue;
    if (has_ended(list)) ended.push_back(job->second);
    builder.inherit(job->second, since);
    if (job == jobs.rbegin()) since = fs::last_write_time(list) - 1ns;
  }
  launcher_link::Synced synced;
  builder.add_inherited_files(synced);
  builder.add_launched_files();
  const std::string name =
      fmt::format("{}-{}", jobs.empty() ? 1 : jobs.rbegin()->first + 1, sync.job);
  write_list(own / (name + ".list"), builder.list());
  fs::rename(own / "draft", project / name);
  for (const std::string& job : ended) write_atomically(own / (job + ".ended"), "");
  synced.folder = project / name;
  return synced;
}

void hold_synced_folder() {
  const fs::path folder = fs::current_path();
  const fs::path list = folder.parent_path() / ".ddprun" / (folder.filename().native() + ".list");
  flock(open(list.c_str(), O_RDWR | O_CLOEXEC), LOCK_SH);
}

}  // namespace ddprun
