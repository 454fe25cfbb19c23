#include "worker_runtime/training/dataset.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include <fmt/core.h>
#include <zlib.h>

#include "ddprun/error.hpp"
#include "worker_runtime/training/idx_file.hpp"
#include "worker_runtime/training/random.hpp"

namespace ddprun::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t most_features = std::size_t{1} << 20;

// Some unpacking tools turn the hyphen before "idx" into a dot.
std::string find_file(const fs::path& directory, std::string_view stem, int dimensions) {
  for (const char* const separator : {"-", "."}) {
    for (const char* const suffix : {"", ".gz"}) {
      const fs::path path =
          directory / fmt::format("{}{}idx{}-ubyte{}", stem, separator, dimensions, suffix);
      if (std::error_code ignored; fs::exists(path, ignored) && !fs::is_directory(path, ignored))
        return path;
    }
  }
  throw Error(fmt::format(
      "{} has no {}-idx{}-ubyte, plain or .gz; --data takes a folder with MNIST's four files",
      directory.native(), stem, dimensions));
}

LabelledImages load_part(const fs::path& directory, const std::string& part, int classes,
                         int& features) {
  const std::string images_path = find_file(directory, part + "-images", 3);
  const std::string labels_path = find_file(directory, part + "-labels", 1);
  IdxArray images = read_idx_file(images_path);
  IdxArray labels = read_idx_file(labels_path);
  if (images.shape.size() < 2)
    throw Error(images_path + " has one dimension, so it holds labels, not images");
  if (labels.shape.size() > 1)
    throw Error(labels_path + " has several dimensions, so it holds images, not labels");
  if (images.shape[0] != labels.shape[0]) {
    throw Error(fmt::format("{} holds {} images, but {} holds {} labels", images_path,
                            images.shape[0], labels_path, labels.shape[0]));
  }
  const std::size_t size = images.values.size() / images.shape[0];
  if (size > most_features || images.shape[0] > std::numeric_limits<int>::max()) {
    throw Error(fmt::format("{} is too large: the limits are {} pixels an image and 2^31 images",
                            images_path, most_features));
  }
  if (features != 0 && std::cmp_not_equal(size, features)) {
    throw Error(fmt::format("{} has {} pixels an image, but the training images have {}",
                            images_path, size, features));
  }
  features = static_cast<int>(size);
  const auto stray =
      std::ranges::find_if(labels.values, [&](int label) { return label >= classes; });
  if (stray != labels.values.end()) {
    throw Error(fmt::format(
        "{} has label {} at index {}, but there are {} classes; if that is right, raise --classes",
        labels_path, *stray, stray - labels.values.begin(), classes));
  }
  return {std::move(images.values), std::move(labels.values)};
}

}  // namespace

std::string Dataset::fingerprint() const {
  uLong checksum = 0;
  for (const auto* bytes : {&train.pixels, &train.labels, &test.pixels, &test.labels}) {
    checksum = crc32_z(checksum, bytes->data(), bytes->size());
  }
  return fmt::format("{} + {} images with checksum {:08x}", train.count(), test.count(), checksum);
}

Dataset load_dataset(const fs::path& directory, int classes) {
  if (std::error_code ignored; !fs::is_directory(directory, ignored)) {
    throw Error(fmt::format("{} is not a directory; --data takes a folder with MNIST's four files",
                            directory.native()));
  }
  Dataset dataset;
  dataset.train = load_part(directory, "train", classes, dataset.features);
  dataset.test = load_part(directory, "t10k", classes, dataset.features);
  return dataset;
}

Dataset generate_dataset(int classes) {
  constexpr int features = 784;
  constexpr int signal = 24;
  Random random(0);
  std::vector<std::uint8_t> pictures(static_cast<std::size_t>(classes) * features);
  for (std::uint8_t& pixel : pictures) pixel = random.below(2) * signal;

  const auto draw = [&](int count) {
    LabelledImages images;
    for (int example = 0; example < count; ++example) {
      const std::size_t label = images.labels.emplace_back(random.below(classes));
      for (std::size_t pixel = 0; pixel < features; ++pixel) {
        images.pixels.push_back(pictures[label * features + pixel] + random.below(256 - signal));
      }
    }
    return images;
  };
  return {.features = features, .train = draw(20'000), .test = draw(4'000)};
}

}  // namespace ddprun::runtime
