#pragma once

// The safetensors format, for float32: a little-endian length, that much JSON, and the values.

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ddprun::runtime {

struct Tensor {
  std::string name;
  std::vector<std::size_t> shape;
  std::vector<float> values;
};

using Metadata = std::map<std::string, std::string>;

// Adds "crc32" to the metadata: the checksum of the whole file with that field's digits all zero.
std::string encode_safetensors(const std::vector<Tensor>& tensors, Metadata metadata);

// These throw an Error that completes "the file is damaged: ...". Only the second checks the
// checksum.
Metadata read_safetensors_metadata(std::string_view bytes);
std::vector<Tensor> read_safetensors(std::string_view bytes);

}  // namespace ddprun::runtime
