#pragma once

// A node's side of --sync. Each directory that the user launches from has a folder here:
//
//   N-JOB/            a job's working directory: copies of the files that were launched, and hard
//                     links to what earlier jobs wrote. Nothing in it is ever changed or removed.
//   .ddprun/files/    the latest files, so that only changed ones are sent
//   .ddprun/files.list, .ddprun/N-JOB.list   what was put in each of those folders

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "rendezvous/protocol/launcher_messages.hpp"

namespace ddprun {

// Gets a tar archive of the files with these indices from the launcher.
using FetchFiles = std::function<std::string(const std::vector<int>&)>;

// Makes the job's folder under `root`, unless a node that shares it has done so. It blocks. Throws
// std::runtime_error.
launcher_link::Synced make_synced_folder(const std::string& root, const launcher_link::Sync& sync,
                                         const FetchFiles& fetch);

}  // namespace ddprun
