#include "agent/output/log_files.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include <fmt/core.h>

#include "rendezvous/protocol/text.hpp"

namespace ddprun {
namespace {

namespace fs = std::filesystem;

std::string as_file_name(const std::string& job_id) {
  constexpr std::size_t longest = 100;
  std::string name = job_id.substr(0, longest);
  std::ranges::replace_if(
      name,
      [](unsigned char letter) {
        return std::isalnum(letter) == 0 && letter != '-' && letter != '.';
      },
      '_');
  return name;
}

[[noreturn]] void throw_errno(const fs::path& path) {
  throw fs::filesystem_error("", path, std::error_code(errno, std::generic_category()));
}

std::shared_ptr<Destination> create(const fs::path& path) {
  UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file) throw_errno(path);
  return std::make_shared<Destination>(std::move(file), path);
}

std::string create_job_directory(const OutputOptions& options, const std::string& job_id) {
  const fs::path root = options.log_dir.empty() ? fs::path(make_temporary_directory("ddprun-logs-"))
                                                : fs::absolute(options.log_dir);
  fs::create_directories(root);
  std::string directory = root / (as_file_name(job_id) + "_XXXXXX");
  if (mkdtemp(directory.data()) == nullptr) throw_errno(root);
  return directory;
}

void create_layout(LogFiles& logs, const OutputOptions& options, const LogRequest& request) {
  logs.directory =
      request.directory.empty() ? create_job_directory(options, request.job_id) : request.directory;
  const fs::path attempt = fs::path(logs.directory) / fmt::format("attempt_{}", request.attempt);
  for (int local_rank = 0; local_rank < std::ssize(logs.workers); ++local_rank) {
    const fs::path directory = attempt / std::to_string(local_rank);
    fs::create_directories(directory);
    LogFiles::OfWorker& worker = logs.workers[local_rank];
    worker.error_file = directory / "error.json";
    const auto is_logged = [&](StandardStream stream) {
      return options.redirects.has(local_rank, stream) || options.tee.has(local_rank, stream);
    };
    if (is_logged(StandardStream::out)) worker.streams[0] = create(directory / "stdout.log");
    if (is_logged(StandardStream::err)) worker.streams[1] = create(directory / "stderr.log");
  }
  if (!options.stdout_filters.empty()) logs.filtered[0] = create(attempt / "filtered_stdout.log");
  if (!options.stderr_filters.empty()) logs.filtered[1] = create(attempt / "filtered_stderr.log");
}

}  // namespace

LogFiles open_log_files(const OutputOptions& options, const LogRequest& request) {
  LogFiles logs{.workers = std::vector<LogFiles::OfWorker>(request.workers)};
  if (options.keeps_logs()) {
    try {
      create_layout(logs, options, request);
    } catch (const fs::filesystem_error& error) {
      logs.error = fmt::format("{}: {}", error.path1().native(), error.code().message());
    }
  } else if (!options.discards_logs() && !request.scratch_directory.empty()) {
    for (int local_rank = 0; local_rank < request.workers; ++local_rank) {
      logs.workers[local_rank].error_file =
          fmt::format("{}/{}.error.json", request.scratch_directory, local_rank);
    }
  }
  return logs;
}

std::string make_temporary_directory(const std::string& prefix) {
  for (const std::string& parent :
       {environment_variable("TMPDIR").value_or(""), {"/tmp"}, {"/dev/shm"}}) {
    std::string path = fmt::format("{}/{}XXXXXX", parent, prefix);
    if (parent.starts_with('/') && mkdtemp(path.data()) != nullptr) return path;
  }
  return {};
}

}  // namespace ddprun
