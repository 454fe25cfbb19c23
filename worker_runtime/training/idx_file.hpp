#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ddprun::runtime {

// An array of unsigned bytes in the format of the MNIST files.
struct IdxArray {
  std::vector<std::size_t> shape;
  std::vector<std::uint8_t> values;
};

// Plain or gzipped, whatever its name. Throws an Error that names the file and what is wrong.
IdxArray read_idx_file(const std::string& path);

}  // namespace ddprun::runtime
