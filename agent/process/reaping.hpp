#pragma once

#include <sys/types.h>

namespace ddprun {

// A waitpid that does not block. It also removes the files in /dev/shm that libraries name after
// their process and remove only at a clean exit, which would otherwise pile up on the node.
pid_t reap_child(pid_t which, int* status = nullptr);

}  // namespace ddprun
