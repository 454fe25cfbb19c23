#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/history/job_history.hpp"

namespace ddprun {

// In a recorded job's folder, and in a job's folder under --log-dir.
inline constexpr const char* history_file_name = "/history.json";
inline constexpr std::size_t kept_histories = 200;

// The user's folder of histories, which nodes that share a home share too. Empty without a home.
std::string history_folder();

// Files sort by their jobs' starts. Every node of a job arrives at the same name.
std::string history_path(const JobHistory& history);

// Replaces the file whole, and says whether that worked. It may block. In the user's folder, it
// also removes the oldest histories.
bool save_history(const std::string& path, const JobHistory& history);

std::optional<JobHistory> load_history(const std::string& path);

struct StoredHistory {
  std::string path;
  JobHistory history;
};

// The user's, oldest first. Those that cannot be read are left out. It may block.
std::vector<StoredHistory> load_histories();

// Whether the process that keeps this history runs on this machine.
bool is_being_kept(const JobHistory& history);

}  // namespace ddprun
