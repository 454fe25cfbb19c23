#pragma once

namespace ddprun {

// The far end of a transport: takes an order from stdin and runs it as one node's agent. Returns
// the exit code.
int run_as_node();

}  // namespace ddprun
