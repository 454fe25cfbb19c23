#pragma once

#include <filesystem>

namespace ddprun::runtime {

// Makes cuBLAS and NCCL available to modules that are loaded later. One that the process has
// already is kept. Otherwise those of the job's Python come before the system's, because PyTorch
// will use them. `prefix` is where ddprun is installed. Throws Error, with what to install.
void load_nvidia_libraries(const std::filesystem::path& prefix);

bool has_nccl_of_python();

}  // namespace ddprun::runtime
