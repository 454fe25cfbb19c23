#include "worker_runtime/context/backend_loader.hpp"

#include <dlfcn.h>

#include <filesystem>

#include <fmt/core.h>

#include "ddprun/error.hpp"

namespace ddprun::runtime {
namespace {

std::filesystem::path own_directory() {
  static const char anchor = 0;
  Dl_info library{};
  return dladdr(&anchor, &library) == 0 ? ""
                                        : std::filesystem::path(library.dli_fname).parent_path();
}

std::filesystem::path module_for(bool has_gpu) {
  return own_directory() / (has_gpu ? "libddprun_backend_cuda.so" : "libddprun_backend_cpu.so");
}

template <class Function>
Function* load(bool has_gpu, const char* name) {
  const std::filesystem::path module = module_for(has_gpu);

  // Never closed: its threads and the exceptions that it throws may outlive the back end.
  void* const handle = dlopen(module.c_str(), RTLD_NOW);
  void* const entry = handle == nullptr ? nullptr : dlsym(handle, name);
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
  return reinterpret_cast<Function*>(entry);
}

}  // namespace

Backend open_backend(const BackendRequest& request) {
  Backend backend;
  load<decltype(ddprun_open_backend)>(request.placement->gpu_index.has_value(),
                                      "ddprun_open_backend")(request, backend);
  return backend;
}

std::string describe_backend(bool has_gpu) {
  std::string libraries;
  load<decltype(ddprun_describe_backend)>(has_gpu, "ddprun_describe_backend")(libraries);
  return libraries;
}

bool has_gpu_backend() {
  std::error_code ignored;
  return std::filesystem::exists(module_for(true), ignored);
}

}  // namespace ddprun::runtime
