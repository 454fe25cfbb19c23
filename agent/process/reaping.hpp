#pragma once

#include <sys/types.h>

#include <array>
#include <string>

namespace ddprun {

// The files in /dev/shm that libraries name after their process and remove only at a clean exit.
std::array<std::string, 2> shared_memory_of(pid_t pid);

// A waitpid that does not block, and removes those files.
pid_t reap_child(pid_t which, int* status = nullptr);

}  // namespace ddprun
