#pragma once

// The launcher's side of --sync.

#include <stdexcept>
#include <string>
#include <vector>

#include "rendezvous/protocol/launcher_messages.hpp"

namespace ddprun {

// Lists the working directory, less what git ignores. Throws UsageError, also for what looks like a
// data set, and if `program` is a file that would be left out.
launcher_link::Sync list_working_directory(const std::string& program);

// A compressed tar archive of these files. It blocks. Throws std::runtime_error, also if one has
// changed since it was listed, so that no node runs other code than the rest.
std::string pack_files(const launcher_link::Sync& sync, const std::vector<int>& indices);

}  // namespace ddprun
