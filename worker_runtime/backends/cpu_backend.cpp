#include <cstdlib>
#include <cstring>

#include <fmt/core.h>

#include "worker_runtime/backends/backend.hpp"
#include "worker_runtime/collectives/gloo_communicator.hpp"
#include "worker_runtime/context/error.hpp"
#include "worker_runtime/kernels/cpu_kernels.hpp"

namespace ddprun::runtime {
namespace {

class HostDevice : public Device {
 public:
  std::string name() const override { return "CPU"; }

  void* allocate(std::size_t bytes) override {
    void* const memory = std::calloc(std::max<std::size_t>(bytes, 1), 1);
    if (memory == nullptr)
      throw Error(fmt::format("cannot allocate {} bytes of host memory", bytes));
    return memory;
  }

  void release(void* memory) noexcept override { std::free(memory); }

  void upload(void* to_device, const void* from_host, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(to_device, from_host, bytes);
  }

  void download(void* to_host, const void* from_device, std::size_t bytes) override {
    upload(to_host, from_device, bytes);
  }
};

}  // namespace

extern "C" void ddprun_open_backend(const BackendRequest& request, Backend& backend) {
  backend.device = std::make_unique<HostDevice>();
  backend.kernels = make_cpu_kernels();
  backend.communicator = connect_gloo(request);
}

}  // namespace ddprun::runtime
