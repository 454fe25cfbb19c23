#pragma once

// The whole worker runtime. docs/runtime.md is its manual.

#include "ddprun/communicator.hpp"
#include "ddprun/context.hpp"
#include "ddprun/device.hpp"
#include "ddprun/error.hpp"
#include "ddprun/gradients.hpp"
#include "ddprun/state.hpp"
