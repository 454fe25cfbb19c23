#pragma once

#include <filesystem>

namespace ddprun {

// Where ddprun finds its own parts.
struct Installation {
  std::filesystem::path libexec;      // bundled programs and the Python hook
  std::filesystem::path called_from;  // the folder of the name it was run by, links not followed
  std::filesystem::path program;      // by that name
};

Installation find_installation();

}  // namespace ddprun
