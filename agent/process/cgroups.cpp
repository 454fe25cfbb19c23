#include "agent/process/cgroups.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <tuple>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

bool lists(std::string_view list, std::string_view name) {
  return std::ranges::count(split(list, ','), name) > 0;
}

// An empty controller stands for the unified hierarchy.
CgroupPath locate(std::string_view membership, std::string_view mounts,
                  std::string_view controller) {
  std::string path;
  for (const std::string& line : split(membership, '\n')) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() < 3) continue;
    if (controller.empty() ? fields[1].empty() : lists(fields[1], controller)) {
      path = line.substr(fields[0].size() + fields[1].size() + 2);
    }
  }
  if (path.empty()) return {};

  for (const std::string& line : split(mounts, '\n')) {
    if (!contains(line, controller.empty() ? " - cgroup2 " : " - cgroup ")) continue;
    const std::vector<std::string> fields = split(line, ' ');
    if (fields.size() < 5 || (!controller.empty() && !lists(fields.back(), controller))) continue;
    // In a container, the mount shows only the part of the hierarchy below its root.
    const std::string root = fields[3] == "/" ? "" : fields[3];
    if (!(path + "/").starts_with(root + "/")) continue;
    const std::string below = path.substr(root.size());
    return {fields[4], fields[4] + (below == "/" ? "" : below)};
  }
  return {};
}

bool is_delegated(const std::string& directory) {
  return std::ranges::any_of(
      std::array{"user.delegate", "trusted.delegate"}, [&](const char* name) {
        char value = 0;
        return getxattr(directory.c_str(), name, &value, 1) == 1 && value == '1';
      });
}

}  // namespace

OwnCgroups locate_cgroups(std::string_view membership, std::string_view mounts) {
  return {locate(membership, mounts, ""), locate(membership, mounts, "memory")};
}

OwnCgroups own_cgroups() {
  return locate_cgroups(proc::read_file("/proc/self/cgroup"),
                        proc::read_file("/proc/self/mountinfo"));
}

std::uint64_t memory_headroom(const OwnCgroups& cgroups, const std::string& proc_root) {
  const auto less = [](std::uint64_t from, std::uint64_t amount) {
    return from - std::min(from, amount);
  };
  const std::string meminfo = proc::read_file(proc_root + "/meminfo");
  const auto of_host = [&](const char* key) {
    return proc::find_number(meminfo, key).value_or(0) * 1024;
  };
  // Kernels before 3.14 make no estimate.
  const std::uint64_t available =
      std::max(of_host("MemAvailable:"), of_host("MemFree:") + of_host("Inactive(file):") / 2);
  std::uint64_t room = less(available, of_host("MemTotal:") / 10);

  const bool is_v1 = !cgroups.memory_v1.directory.empty();
  const CgroupPath& own = is_v1 ? cgroups.memory_v1 : cgroups.unified;
  for (std::string directory = own.directory;
       !directory.empty() && directory.size() >= own.mount.size();
       directory.erase(directory.rfind('/'))) {
    const auto number = [&](const char* file, const char* key = "") {
      return proc::find_number(proc::read_file(directory + "/memory." + file), key);
    };
    const auto limit = number(is_v1 ? "limit_in_bytes" : "max");
    if (!limit) continue;
    const std::uint64_t cache =
        number("stat", is_v1 ? "total_inactive_file " : "inactive_file ").value_or(0) +
        number("stat", is_v1 ? "total_active_file " : "active_file ").value_or(0) / 2;
    const std::uint64_t used =
        less(number(is_v1 ? "usage_in_bytes" : "current").value_or(0), cache);
    room = std::min(room, less(*limit - *limit / 10, used));
  }
  return room;
}

JobCgroup::JobCgroup(const CgroupPath& own) {
  if (own.directory.empty() || !is_delegated(own.directory)) return;
  const std::string directory = fmt::format("{}/ddprun-{}", own.directory, getpid());
  if (mkdir(directory.c_str(), 0755) != 0) return;
  directory_ = directory;
  entrance_.reset(open((directory + "/cgroup.procs").c_str(), O_WRONLY | O_CLOEXEC));
}

void JobCgroup::take_in(int pid) const {
  const std::string text = std::to_string(pid);
  if (entrance_) std::ignore = write(entrance_.get(), text.data(), text.size());
}

void JobCgroup::kill_all() const {
  if (directory_.empty()) return;
  const UniqueFd kill(open((directory_ + "/cgroup.kill").c_str(), O_WRONLY | O_CLOEXEC));
  if (kill) std::ignore = write(kill.get(), "1", 1);
}

void JobCgroup::remove() const {
  if (!directory_.empty()) rmdir(directory_.c_str());
}

}  // namespace ddprun
