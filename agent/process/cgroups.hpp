#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "rendezvous/base/unique_fd.hpp"

namespace ddprun {

struct CgroupPath {
  std::string mount;
  std::string directory;  // at or below the mount; empty if there is no such hierarchy
};

struct OwnCgroups {
  CgroupPath unified;  // v2
  CgroupPath memory_v1;
};

// From the texts of /proc/self/cgroup and /proc/self/mountinfo.
OwnCgroups locate_cgroups(std::string_view membership, std::string_view mounts);
OwnCgroups own_cgroups();

// How much more memory this node may use, keeping a tenth of each limit for the program.
std::uint64_t memory_headroom(const OwnCgroups& cgroups, const std::string& proc_root = "/proc");

// A cgroup for the job's processes, if systemd or an administrator has delegated ours to us. It
// kills them in one step that no fork can outrun. Nothing depends on it.
class JobCgroup {
 public:
  explicit JobCgroup(const CgroupPath& own);

  // Writing "0" to this moves the writer in; negative if there is no cgroup.
  int entrance() const { return entrance_.get(); }

  void take_in(int pid) const;
  void kill_all() const;
  void remove() const;

 private:
  std::string directory_;
  UniqueFd entrance_;
};

}  // namespace ddprun
