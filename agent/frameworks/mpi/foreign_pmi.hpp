#pragma once

// An MPI that is linked to Slurm's or Cray's libpmi never calls ddprun, and makes a world of one.
// Only the program's libraries show that. These functions block, and return that library's path.

#include <optional>
#include <string>
#include <vector>

namespace ddprun::mpi {

// Also finds the program behind a well-known wrapper, such as numactl.
std::optional<std::string> foreign_pmi_of_command(const std::string& path,
                                                  const std::vector<std::string>& arguments);

std::optional<std::string> foreign_pmi_of_process(int pid);

}  // namespace ddprun::mpi
