#include "launcher/plan/installation.hpp"

#include <sys/auxv.h>

#include <bit>

namespace ddprun {

Installation find_installation() {
  namespace fs = std::filesystem;
  std::error_code ignored;
  // Unlike argv[0], this is the path that the shell found on PATH.
  const auto* const called_as = std::bit_cast<const char*>(getauxval(AT_EXECFN));
  const fs::path prefix = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  const fs::path program = fs::absolute(called_as == nullptr ? "./ddprun" : called_as, ignored);
  return {.libexec = prefix / "libexec" / "ddprun",
          .called_from = program.parent_path(),
          .program = program};
}

}  // namespace ddprun
