#include "launcher/remote/sync_source.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <system_error>
#include <utility>

#include <boost/crc.hpp>
#include <fmt/core.h>

#include "agent/process/scratch_directory.hpp"
#include "launcher/options/usage_error.hpp"
#include "launcher/remote/filter.hpp"
#include "launcher/system/working_directory.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/address.hpp"

namespace ddprun {
namespace {

constexpr std::uint64_t most_synced_bytes = std::uint64_t{100} << 20;
constexpr std::size_t most_synced_files = 20'000;

std::string stamp_of(const struct stat& status) {
  return fmt::format("{:o}-{}-{}.{}-{}.{}", status.st_mode, status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

// Outside a repository, an empty one serves to apply the .gitignore files.
std::vector<std::string> files_in(const std::string& folder) {
  const auto list = [&](std::vector<std::string> words) {
    words.insert(words.begin(), {"git", "-C", folder});
    words.insert(words.end(), {"ls-files", "-z", "--cached", "--others", "--exclude-standard"});
    return split(run_filter(words), '\0');
  };
  for (auto path = std::filesystem::canonical(folder);; path = path.parent_path()) {
    if (std::filesystem::exists(path / ".git")) return list({});
    if (path == path.parent_path()) break;
  }
  const std::string empty = make_temporary_directory("ddprun-git-");
  const std::shared_ptr<void> removal(nullptr, [&](void*) {
    std::error_code ignored;
    std::filesystem::remove_all(empty, ignored);
  });
  run_filter({"git", "init", "--quiet", "--bare", "--template=", empty});
  return list({"--git-dir=" + empty, "--work-tree=."});
}

using SizedFiles = std::map<std::string, struct stat>;

// git lists a submodule, or another repository inside this one, as one folder.
void add_files(const std::string& prefix, SizedFiles& files) {
  for (std::string name : files_in(prefix.empty() ? "." : prefix)) {
    if (name.ends_with('/')) name.pop_back();
    struct stat status{};
    if (name.empty() || name == "." || lstat((prefix + name).c_str(), &status) != 0) continue;
    if (S_ISDIR(status.st_mode)) add_files(prefix + name + "/", files);
    if (S_ISREG(status.st_mode) || S_ISLNK(status.st_mode)) files[prefix + name] = status;
  }
}

// "a (1 GiB), b (2 MiB)".
std::string largest_of(const std::map<std::string, std::uint64_t>& amounts,
                       std::string (*text)(std::uint64_t)) {
  constexpr std::size_t most = 5;
  std::vector<std::pair<std::uint64_t, std::string>> sorted;
  sorted.reserve(amounts.size());
  for (const auto& [name, amount] : amounts) sorted.emplace_back(amount, name);
  std::ranges::sort(sorted, std::greater());
  std::vector<std::string> names;
  for (const auto& [amount, name] : std::span(sorted).first(std::min(most, sorted.size()))) {
    if (20 * amount >= sorted.front().first)
      names.push_back(fmt::format("{} ({})", printable(name, 60), text(amount)));
  }
  return join(names, ", ");
}

void refuse_data_sets(const SizedFiles& files) {
  std::uint64_t total = 0;
  std::map<std::string, std::uint64_t> sizes;
  std::map<std::string, std::uint64_t> counts;
  for (const auto& [path, status] : files) {
    const auto size = static_cast<std::uint64_t>(status.st_size);
    const std::string top = path.substr(0, std::min(path.find('/'), path.size() - 1) + 1);
    total += size;
    sizes[size >= most_synced_bytes / 20 ? path : top] += size;
    ++counts[top];
  }
  constexpr const char* fix =
      "add those to .gitignore (with git rm --cached, if git has them), and keep data on the "
      "hosts, under a full path";
  if (total > most_synced_bytes) {
    throw UsageError(fmt::format("--sync would send {}, over its limit of {}: {}; {}",
                                 size_text(total), size_text(most_synced_bytes),
                                 largest_of(sizes, size_text), fix));
  }
  if (files.size() > most_synced_files) {
    throw UsageError(fmt::format(
        "--sync would send {} files, over its limit of {}: {}; {}", files.size(), most_synced_files,
        largest_of(counts, [](std::uint64_t count) { return std::to_string(count); }), fix));
  }
}

std::string project_name() {
  std::error_code ignored;
  const std::filesystem::path directory = std::filesystem::canonical(working_directory(), ignored);
  const std::string origin = net::host_name() + ":" + directory.native();
  boost::crc_32_type checksum;
  checksum.process_bytes(origin.data(), origin.size());
  std::string name = directory.filename().native().substr(0, 40);
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '-');
  return fmt::format("{}-{:08x}", name, checksum.checksum());
}

}  // namespace

launcher_link::Sync list_working_directory(const std::string& program) {
  SizedFiles files;
  try {
    add_files("", files);
  } catch (const std::runtime_error& error) {
    throw UsageError(fmt::format("--sync cannot list the working directory: {}", error.what()));
  }
  refuse_data_sets(files);
  std::error_code error;
  const std::string path = std::filesystem::path(program).lexically_normal();
  if (!program.starts_with('/') && !path.starts_with("../") &&
      (contains(program, "/") || path.ends_with(".py")) &&
      std::filesystem::is_regular_file(path, error) &&
      std::filesystem::relative(path, error) == path && !files.contains(path))
    throw UsageError(
        fmt::format("--sync would leave out {}, since git ignores it; take it out of .gitignore, "
                    "or run git init here",
                    program));
  launcher_link::Sync sync{project_name(), random_hex(4)};
  for (const auto& [name, status] : files) sync.files.push_back({{name}, stamp_of(status)});
  return sync;
}

std::string pack_files(const launcher_link::Sync& sync, const std::vector<int>& indices) {
  std::string names;
  for (const int index : indices)
    names.append("./").append(sync.files.at(index).path.text).push_back('\0');
  std::string archive = run_filter({"tar", "--create", "--gzip", "--file=-", "--hard-dereference",
                                    "--no-recursion", "--null", "--files-from=-"},
                                   names);
  for (const int index : indices) {
    const launcher_link::SyncedFile& file = sync.files[index];
    if (struct stat status{};
        lstat(file.path.text.c_str(), &status) != 0 || stamp_of(status) != file.stamp)
      throw std::runtime_error(printable(file.path.text) + " has changed since the launch");
  }
  return archive;
}

}  // namespace ddprun
