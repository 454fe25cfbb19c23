#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "agent/output/output_options.hpp"
#include "agent/output/writer.hpp"

namespace ddprun {

// By StandardStream; null where there is no such file.
using FilePair = std::array<std::shared_ptr<Destination>, 2>;

struct LogFiles {
  struct OfWorker {
    FilePair streams;
    std::string error_file;  // for torch's @record
  };

  std::string directory;
  std::vector<OfWorker> workers;
  FilePair filtered;
  std::string error;  // if set, the rest is incomplete
};

struct LogRequest {
  std::string job_id;
  int attempt = 0;
  int workers = 0;
  std::string directory;  // that an earlier attempt made
  std::string scratch_directory;
};

// Creates torchrun's layout, <log dir>/<job id>_<random>/attempt_<n>/<local rank>/. Without logs,
// only the error files are named, in the scratch directory. May block.
LogFiles open_log_files(const OutputOptions& options, const LogRequest& request);

// A new private directory in $TMPDIR, /tmp or /dev/shm; empty if none of them can be written.
std::string make_temporary_directory(const std::string& prefix);

}  // namespace ddprun
