#include "worker_runtime/context/nvidia_libraries.hpp"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "ddprun/error.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::runtime {
namespace {

namespace fs = std::filesystem;

struct NvidiaLibrary {
  std::string name;
  const char* function;
  std::vector<std::string> files;
  std::string package;

  bool is_loaded() const { return dlsym(RTLD_DEFAULT, function) != nullptr; }
};

std::atomic<bool> python_gave_nccl = false;

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// In the order in which the launcher chooses the workers' Python.
std::vector<std::string> pythons_of_job(const fs::path& prefix) {
  std::vector<std::string> pythons;
  if (const auto chosen = environment_variable("PYTHON_EXEC"); chosen && !chosen->empty())
    pythons.push_back(*chosen);
  std::error_code ignored;
  if (is_there(prefix / "pyvenv.cfg") || is_there(prefix / "conda-meta"))
    pythons.push_back(fs::canonical(prefix, ignored) / "bin" / "python");
  pythons.insert(pythons.end(), {"python", "python3"});
  return pythons;
}

// Only Python knows its folders, what with shims, .pth files and the user's own packages. -E keeps
// ddprun's hook out of it, which would take this process for the worker.
std::string ask_for_module_path(std::string python) {
  std::string flags = "-Ec";
  std::string code = "import sys; print('\\n'.join([''] + sys.path + [sys.prefix]))";
  const std::array<char*, 4> words{python.data(), flags.data(), code.data(), nullptr};
  auto [reader, writer] = open_pipe();
  if (!reader) return "";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, writer.get(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, python.c_str(), &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return "";
  writer.reset();

  std::string output;
  std::array<char, 4096> chunk{};
  for (ssize_t count = 0; (count = read(reader.get(), chunk.data(), chunk.size())) != 0;) {
    if (count < 0 && errno != EINTR) break;
    if (count > 0) output.append(chunk.data(), count);
  }
  waitpid(pid, nullptr, 0);
  return output;
}

std::vector<fs::path> library_folders_of(const std::string& python) {
  std::vector<std::string> roots = split(ask_for_module_path(python), '\n');
  if (roots.empty()) return {};
  const auto first = split(environment_variable("PYTHONPATH").value_or(""), ':');
  roots.insert(roots.begin(), first.begin(), first.end());
  std::vector<fs::path> folders;
  for (const fs::path root : roots) {
    if (root.empty()) continue;
    for (const char* package : {"nvidia/nccl", "nvidia/cublas", "nvidia/cu13", "torch"})
      folders.push_back(root / package / "lib");
    if (is_there(root / "conda-meta")) folders.push_back(root / "lib");
  }
  return folders;
}

std::vector<fs::path> toolkit_folders() {
  std::vector<fs::path> folders;
  for (const char* variable : {"NCCL_HOME", "CUDA_HOME", "CUDA_PATH"}) {
    const fs::path home = environment_variable(variable).value_or("");
    if (!home.empty()) folders.insert(folders.end(), {home / "lib", home / "lib64"});
  }
  folders.emplace_back("/usr/local/cuda/lib64");
  return folders;
}

// A copy that is there but broken is an error. With another, `check` would test the wrong one.
void load_from(const std::vector<fs::path>& folders, const NvidiaLibrary& library) {
  if (library.is_loaded()) return;
  for (const fs::path& folder : folders) {
    for (const std::string& file : library.files) {
      if (!is_there(folder / file)) continue;
      // cuBLAS needs the cuBLASLt of its own release, whatever LD_LIBRARY_PATH offers.
      if (file.starts_with("libcublas."))
        dlopen((folder / replaced(file, "cublas", "cublasLt")).c_str(), RTLD_NOW);
      if (dlopen((folder / file).c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr) return;
      throw Error(dlerror());
    }
  }
}

void load_from_system(const NvidiaLibrary& library) {
  std::string why;
  for (const std::string& file : library.files) {
    if (library.is_loaded() || dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr) return;
    // The loader names a file that it found by its path.
    if (const std::string error = dlerror(); !error.starts_with(file + ":")) why = error;
  }
  load_from(toolkit_folders(), library);
  if (library.is_loaded()) return;
  if (!why.empty()) throw Error(why);
  throw Error(fmt::format(
      "{} ({}) was not found; run pip install {} in the job's Python, or add its folder to "
      "LD_LIBRARY_PATH",
      library.name, join(library.files, " or "), library.package));
}

}  // namespace

void load_nvidia_libraries(const std::filesystem::path& prefix) {
  const NvidiaLibrary nccl{"NCCL", "ncclGetVersion", {"libnccl.so.2"}, "nvidia-nccl-cu12"};
  // 12 comes first because it works with the drivers of both.
  const NvidiaLibrary cublas{
      "cuBLAS", "cublasCreate_v2", {"libcublas.so.12", "libcublas.so.13"}, "nvidia-cublas-cu12"};
  const bool had_nccl = nccl.is_loaded();
  for (const std::string& python : pythons_of_job(prefix)) {
    if (nccl.is_loaded() && cublas.is_loaded()) break;
    const std::vector<fs::path> folders = library_folders_of(python);
    load_from(folders, nccl);
    load_from(folders, cublas);
  }
  if (!had_nccl) python_gave_nccl = nccl.is_loaded();
  load_from_system(nccl);
  load_from_system(cublas);
}

bool has_nccl_of_python() { return python_gave_nccl; }

}  // namespace ddprun::runtime
