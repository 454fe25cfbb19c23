#include "ddprun/context.hpp"

#include "worker_runtime/context/membership.hpp"

namespace ddprun {

int Context::rank() const { return membership_.placement().rank; }
int Context::world_size() const { return membership_.placement().world_size; }
int Context::local_rank() const { return membership_.placement().local_rank; }
bool Context::has_gpu() const { return membership_.placement().gpu_index.has_value(); }

void Context::connect(std::chrono::nanoseconds timeout) { membership_.connect(timeout); }
Device& Context::device() const { return membership_.device(); }
Communicator& Context::communicator() const { return membership_.communicator(); }

void Context::require_same(const std::string& what, const std::string& value,
                           const std::string& advice) {
  membership_.require_same(what, value, advice);
}

}  // namespace ddprun
