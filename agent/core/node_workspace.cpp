#include "agent/core/node_workspace.hpp"

namespace ddprun {

NodeWorkspace::NodeWorkspace(const std::string& node_id)
    : socket_name("ddprun-" + node_id), scratch([this](const std::string& parent) {
        warnings.push_back(parent + " does not answer, so ddprun keeps its own files elsewhere");
      }) {
  scratch.remove_abandoned_ones();
}

}  // namespace ddprun
