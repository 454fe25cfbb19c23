#pragma once

// What a scheduler or a service says about the job that ddprun runs in. Slurm, which says much
// more, has a folder of its own.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/options/command_line.hpp"

namespace ddprun {

// All that a site may be recognised by. Nothing asks a server.
struct Surroundings {
  ReadVariable variable;
  // Nothing if there is no such file. Throws UsageError, which names the setting's source.
  std::function<std::optional<std::string>(const Setting& path)> file;
  // The names in a folder; none if there is no such folder.
  std::function<std::vector<std::string>(const std::string& path)> folder;
  std::string host;

  // An empty variable counts as unset.
  std::optional<Setting> setting(const char* name) const;
  bool has(const char* name) const { return setting(name).has_value(); }
  // Throws UsageError if it is unset.
  Setting need(const char* name, const Setting& because) const;
};

// This node's place, where the site runs ddprun on every node.
struct SitePlace {
  Setting rank;
  // Unset if the site does not say. The tasks are then independent, unless --nnodes joins them.
  std::optional<Setting> nodes;
  // Where the nodes meet, and the job's id there. Called only if needed. Throws UsageError.
  std::function<Setting()> first_host;
  Setting job_id;
};

struct Site {
  Setting name;  // as --dry-run shows it, and what gave it away
  // These read the rest, which must not fail a job that has no use for it. They throw UsageError.
  std::function<SitePlace()> place;
  std::function<std::optional<Setting>()> key_file;

  std::string warning_without_key;
  std::string private_folder;  // whose files only this job's containers see, whatever their modes
  std::optional<Setting> shutdown_timeout;  // fits inside the site's usual grace
  std::optional<StatusFile> status_file;
};

}  // namespace ddprun
