#include "worker_runtime/context/backend_loader.hpp"

#include <dlfcn.h>

#include <filesystem>

#include <fmt/core.h>

#include "ddprun/error.hpp"
#include "rendezvous/base/text.hpp"
#include "worker_runtime/context/nvidia_libraries.hpp"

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

// Never closed: its threads and the exceptions that it throws may outlive the back end.
void* open_module(bool has_gpu) {
  const std::filesystem::path module = module_for(has_gpu);
  if (!std::filesystem::exists(module)) throw Error("this build of ddprun left it out");
  if (void* const handle = dlopen(module.c_str(), RTLD_NOW)) return handle;
  const std::string why = dlerror();
  // A portable build names no cuBLAS or NCCL of its own, and so lacks their functions.
  if (!has_gpu || !(contains(why, "nccl") || contains(why, "cublas"))) throw Error(why);
  load_nvidia_libraries(own_directory() / ".." / "..");
  if (void* const handle = dlopen(module.c_str(), RTLD_NOW)) return handle;
  const std::string still = dlerror();
  throw Error(contains(still, "symbol: nccl") ? still + "; it needs NCCL 2.14 or later" : still);
}

template <class Function>
Function* load(bool has_gpu, const char* name) {
  try {
    void* const entry = dlsym(open_module(has_gpu), name);
    if (entry == nullptr) throw Error(dlerror());
    return reinterpret_cast<Function*>(entry);
  } catch (const Error& why) {
    throw Error(
        has_gpu
            ? fmt::format("this rank was assigned a GPU, but the NCCL back end cannot be loaded: "
                          "{}; to train on the CPU, run ddprun with --device cpu",
                          why.what())
            : fmt::format(
                  "this rank has no GPU, and the CPU back end (Gloo and OpenBLAS) cannot be "
                  "loaded: {}",
                  why.what()));
  }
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
  return has_gpu && has_nccl_of_python() ? libraries + ", from the job's Python" : libraries;
}

bool has_gpu_backend() {
  std::error_code ignored;
  return std::filesystem::exists(module_for(true), ignored);
}

}  // namespace ddprun::runtime
