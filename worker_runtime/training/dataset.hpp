#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace ddprun::runtime {

struct LabelledImages {
  std::vector<std::uint8_t> pixels;
  std::vector<std::uint8_t> labels;

  int count() const { return static_cast<int>(labels.size()); }
};

struct Dataset {
  int features = 0;
  LabelledImages train;
  LabelledImages test;

  // Sizes and a checksum, for ranks to compare.
  std::string fingerprint() const;
};

// The four files of MNIST's layout, each plain or gzipped. Throws Error.
Dataset load_dataset(const std::filesystem::path& directory, int classes);

// Noisy copies of one random picture for each class. It is the same on every call.
Dataset generate_dataset(int classes);

}  // namespace ddprun::runtime
