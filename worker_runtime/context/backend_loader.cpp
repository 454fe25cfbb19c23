#include "worker_runtime/context/backend_loader.hpp"

#include <dlfcn.h>

#include <filesystem>

#include <fmt/core.h>

#include "worker_runtime/context/error.hpp"

namespace ddprun::runtime {
namespace {

std::filesystem::path own_directory() {
  static const char anchor = 0;
  Dl_info library{};
  return dladdr(&anchor, &library) == 0 ? ""
                                        : std::filesystem::path(library.dli_fname).parent_path();
}

}  // namespace

Backend open_backend(const BackendRequest& request) {
  const bool has_gpu = request.placement->gpu_index.has_value();
  const std::filesystem::path module =
      own_directory() / (has_gpu ? "libddprun_backend_cuda.so" : "libddprun_backend_cpu.so");

  // Never closed: its threads and the exceptions that it throws may outlive the back end.
  void* const handle = dlopen(module.c_str(), RTLD_NOW);
  void* const entry = handle == nullptr ? nullptr : dlsym(handle, "ddprun_open_backend");
  if (entry == nullptr) {
    const std::string why =
        std::filesystem::exists(module) ? dlerror() : "this build of ddprun left it out";
    throw Error(
        has_gpu
            ? fmt::format("this rank was assigned a GPU, but the NCCL back end cannot be loaded: "
                          "{}; to train on the CPU, run ddprun with --device cpu",
                          why)
            : fmt::format(
                  "this rank has no GPU, and the CPU back end (Gloo and OpenBLAS) cannot be "
                  "loaded: {}",
                  why));
  }
  Backend backend;
  reinterpret_cast<decltype(&ddprun_open_backend)>(entry)(request, backend);
  return backend;
}

}  // namespace ddprun::runtime
