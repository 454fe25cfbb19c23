#include "agent/frameworks/mpi/layout.hpp"

#include <cstdint>

#include <fmt/core.h>

namespace ddprun::mpi {

std::vector<int> rank_bounds(const std::vector<protocol::NodeRun>& layout) {
  std::vector<int> bounds{0};
  for (const auto& [nodes, workers] : layout) {
    for (int node = 0; node < nodes; ++node) bounds.push_back(bounds.back() + workers);
  }
  return bounds;
}

std::string process_mapping(const std::vector<protocol::NodeRun>& layout) {
  std::string text = "(vector";
  int first_node = 0;
  for (const auto& [nodes, workers] : layout) {
    if (workers > 0) text += fmt::format(",({},{},{})", first_node, nodes, workers);
    if (workers > 0) first_node += nodes;
  }
  return text + ")";
}

std::string world_name(const protocol::Assignment& node) {
  return fmt::format("ddprun-{}-{}", node.run, node.attempt);
}

std::vector<std::string> mpich_shared_memory(const protocol::Assignment& node) {
  std::vector<std::string> paths;
  // After 5.0 the hash also covers a count of initialisations.
  for (const char* count : {"", "-1"}) {
    std::uint32_t fnv = 2166136261U;
    for (const unsigned char each : world_name(node) + count) fnv = (fnv ^ each) * 16777619U;
    for (const char* use : {"shm", "vci"})
      paths.push_back(fmt::format("/dev/shm/mpich_{}_{:x}_{}", use, fnv, node.node_rank));
  }
  return paths;
}

}  // namespace ddprun::mpi
