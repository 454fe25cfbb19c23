// The file is a pickle. It is written here because the workers may be gone by then, and it only
// calls constructors, which change less often than the fields that PyTorch itself would store.

#include "agent/snapshots/dcp_metadata.hpp"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <stdexcept>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace ddprun::snapshots {
namespace {

using Extent = std::vector<std::int64_t>;

namespace pickle {

std::string number(std::int64_t value) { return fmt::format("I{}\n", value); }

std::string text(const std::string& value) {
  std::string bytes = "X";
  for (unsigned shift = 0; shift < 32; shift += 8)
    bytes += static_cast<char>(value.size() >> shift);
  return bytes + value;
}

std::string tuple(const std::string& items) { return "(" + items + "t"; }
std::string list(const std::string& items) { return "(" + items + "l"; }
std::string dict(const std::string& keys_and_values) { return "(" + keys_and_values + "d"; }

std::string call(const char* module, const char* name, const std::string& arguments) {
  return fmt::format("c{}\n{}\n{}R", module, name, tuple(arguments));
}

std::string metadata(const char* name, const std::string& arguments) {
  return call("torch.distributed.checkpoint.metadata", name, arguments);
}

std::string size(const Extent& extent) {
  std::string numbers;
  for (const std::int64_t each : extent) numbers += number(each);
  return call("torch", "Size", tuple(numbers));
}

}  // namespace pickle

std::int64_t volume(const Extent& extent) {
  return std::accumulate(extent.begin(), extent.end(), std::int64_t{1}, std::multiplies());
}

struct Chunk {
  Extent sizes;
  std::string storage;  // pickled
};

struct Item {
  std::string path;   // pickled
  std::string dtype;  // empty unless it is a tensor
  Extent shape;
  std::map<Extent, Chunk> chunks;  // by offset

  bool is_whole() const {
    std::int64_t elements = 0;
    for (const auto& [offsets, chunk] : chunks) elements += volume(chunk.sizes);
    return elements == volume(shape);
  }
};

void add_items(const PieceIndex& index, std::map<std::string, Item>& items) {
  for (const nlohmann::json& entry : nlohmann::json::parse(index.json)) {
    std::string key;
    Item found{.dtype = entry.value("dtype", ""), .shape = entry.value("shape", Extent())};
    for (const nlohmann::json& name : entry.at("path")) {
      key += (found.path.empty() ? "" : ".") +
             (name.is_string() ? name.get<std::string>() : name.dump());
      found.path += name.is_string() ? pickle::text(name) : pickle::number(name);
    }
    if (!std::ranges::all_of(found.dtype, [](char each) { return each > ' '; }))
      throw std::invalid_argument("not a type's name");
    Item& item = items.try_emplace(key, found).first->second;
    if (item.shape != found.shape || item.dtype != found.dtype) continue;
    const Extent sizes = entry.value("sizes", found.shape);
    if (volume(sizes) == 0 && volume(found.shape) > 0) continue;
    const std::string storage =
        pickle::call("torch.distributed.checkpoint.filesystem", "_StorageInfo",
                     pickle::text(file_name(index.parts.at(entry.at("part")))) +
                         pickle::number(entry.at("offset")) + pickle::number(entry.at("length")));
    item.chunks.try_emplace(entry.value("offsets", Extent(sizes.size())), sizes, storage);
  }
}

std::string pickled(const std::map<std::string, Item>& items) {
  std::string descriptions;
  std::string paths;
  std::string storages;
  for (const auto& [name, item] : items) {
    const std::string key = pickle::text(name);
    std::string chunks;
    for (const auto& [offsets, chunk] : item.chunks) {
      chunks += pickle::metadata("ChunkStorageMetadata",
                                 pickle::size(offsets) + pickle::size(chunk.sizes));
      storages +=
          pickle::metadata("MetadataIndex", item.dtype.empty() ? key : key + pickle::size(offsets));
      storages += chunk.storage;
    }
    paths += key + pickle::tuple(item.path);
    descriptions += key;
    descriptions += item.dtype.empty()
                        ? pickle::metadata("BytesStorageMetadata", "")
                        : pickle::metadata(
                              "TensorStorageMetadata",
                              pickle::metadata("TensorProperties", "ctorch\n" + item.dtype + "\n") +
                                  pickle::size(item.shape) + pickle::list(chunks));
  }
  return pickle::metadata("Metadata", pickle::dict(descriptions) + pickle::dict(paths) +
                                          pickle::dict(storages)) +
         ".";
}

}  // namespace

std::optional<std::string> dcp_metadata(const std::vector<PieceIndex>& indexes) {
  std::map<std::string, Item> items;
  try {
    for (const PieceIndex& index : indexes) add_items(index, items);
  } catch (const std::exception&) {
    return std::nullopt;
  }
  if (items.empty() ||
      !std::ranges::all_of(items, [](const auto& each) { return each.second.is_whole(); })) {
    return std::nullopt;
  }
  return pickled(items);
}

}  // namespace ddprun::snapshots
