#pragma once

// A node's side of --sync. Each directory that the user launches from has a folder here:
//
//   N-JOB/            a job's working directory: the files that were launched, and what earlier
//   jobs
//                     wrote. ddprun never changes or removes anything in it.
//   .ddprun/files/    the latest files, so that only changed ones are sent
//   .ddprun/files.list, .ddprun/N-JOB.list   what was put in each of those folders
//   .ddprun/N-JOB.ended   that job has ended, and a later folder has what it wrote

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

// Shows later launches that the job in the working directory may still write, until this process
// exits.
void hold_synced_folder();

}  // namespace ddprun
