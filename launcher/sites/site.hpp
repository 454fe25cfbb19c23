#pragma once

// What a scheduler or a service says about the job that ddprun runs in. Slurm, which says much
// more, has a folder of its own.

#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/options/command_line.hpp"

namespace ddprun {

// All that a site may be recognised by. Nothing asks an API server or a metadata service.
struct Surroundings {
  ReadVariable variable;
  // Nothing if there is no such file. Throws UsageError, which names the setting's source.
  std::function<std::optional<std::string>(const Setting& path)> file;
  // The names in a folder; none if there is no such folder.
  std::function<std::vector<std::string>(const std::string& path)> folder;
  // What one of the scheduler's own tools prints; nothing if it fails.
  std::function<std::optional<std::string>(const std::vector<std::string>& words)> tool;
  std::string host;
  std::string user_id;
  int cores = 1;  // that this process may use

  // An empty variable counts as unset.
  std::optional<Setting> setting(const char* name) const;
  bool has(const char* name) const { return setting(name).has_value(); }
  // Throws UsageError if it is unset.
  Setting need(const char* name, const Setting& because) const;
  // Whether an mpirun started this process, which then only inherits a job script's variables.
  bool is_under_mpirun() const;
};

// This node's place, where something else runs ddprun on every node.
struct SitePlace {
  std::optional<Setting> rank;
  // Unset if the site does not say. The tasks are then independent, unless --nnodes joins them.
  std::optional<Setting> nodes;
  // Where the nodes meet, and the job's id there. Called only if needed. Throws UsageError.
  std::function<Setting()> first_host;
  Setting job_id;
  bool shares_hosts = false;           // with other jobs, so each needs a port of its own
  std::vector<std::string> variables;  // NAME=VALUE, for those that are unset
};

// How a task learns the key of its call to the launcher.
enum class KeyRoute { input, variable, home };

// The nodes of a job whose script runs on the first one only.
struct Allocation {
  struct Node {
    std::string host;
    std::vector<std::string> tool;  // runs the words that follow there; empty for this machine
    std::vector<int> relayed_signals = {SIGTERM};  // those that its task passes on to its agent
  };

  std::vector<Node> nodes;
  std::string source;
  std::string id;                         // tells it from others on this machine
  std::vector<std::string> tool_folders;  // searched after PATH
  KeyRoute key_goes_by = KeyRoute::input;
  std::string advice;     // for when the tool fails
  std::string busy_text;  // it fails with this while the node's last task is being cleared away
  // If the tool queues a job: what comes before its id on stderr. `TOOL cancel ID` ends it.
  std::string queued_mark;
  // These describe one node, and so do not travel. A final * stands for any ending.
  std::vector<std::string> own_variables;
  std::string warning;
  std::string why_alone;  // the error for a job that asks for more than this node
};

struct Site {
  Setting name;  // as --dry-run shows it, and what gave it away
  // These read the rest, which must not fail a job that has no use for it. They throw UsageError.
  std::function<SitePlace()> place;
  std::function<Allocation()> allocation;
  std::function<std::optional<Setting>()> key_file;

  std::string warning_without_key;
  std::string private_folder;  // whose files only this job's containers see, whatever their modes
  std::optional<Setting> shutdown_timeout;  // fits inside the site's usual grace
  int last_signal = 0;                      // it sends this, and not SIGTERM, before it kills
  std::optional<StatusFile> status_file;
  std::string meeting_advice;  // for nodes that do not find each other
  bool is_batch_job = false;   // a scheduler gives the node away once its command has ended
  bool replaces_nodes = false;
  bool sets_nodes_threads = false;  // OMP_NUM_THREADS is its own figure for the whole node
};

// The distinct hosts of a scheduler's file, in order. Each line begins with one.
struct ListedHost {
  std::string name;
  int entry = 0;  // the first that names it, counted from 0
};
// Throws UsageError.
std::vector<ListedHost> read_listed_hosts(const Surroundings& here, const Setting& path);

// The allocation of a job whose host file is not there, as in a container. `hosts` is their number,
// if the scheduler tells it otherwise. Throws UsageError if there are several.
Allocation without_host_file(const Surroundings& here, const Setting& path,
                             const std::optional<Setting>& hosts);

}  // namespace ddprun
