#include "agent/frameworks/mpi/foreign_pmi.hpp"

#include <elf.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <ranges>
#include <string_view>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/unique_fd.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::mpi {
namespace {

constexpr std::size_t most_elf_bytes = std::size_t{32} << 20;

// Empty unless the file has that many.
template <class Item>
std::vector<Item> items_at(int file, Elf64_Off offset, std::size_t count) {
  std::vector<Item> items(std::min(count, most_elf_bytes / sizeof(Item)));
  const std::size_t size = items.size() * sizeof(Item);
  if (pread(file, items.data(), size, static_cast<off_t>(offset)) != static_cast<ssize_t>(size))
    return {};
  return items;
}

// Each ends in a null.
std::vector<char> dynamic_symbol_names(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const auto header = items_at<Elf64_Ehdr>(file.get(), 0, 1);
  if (header.empty() ||
      !std::ranges::equal(header[0].e_ident | std::views::take(SELFMAG), std::string_view(ELFMAG)))
    return {};
  const auto sections = items_at<Elf64_Shdr>(file.get(), header[0].e_shoff, header[0].e_shnum);
  const auto symbols = std::ranges::find(sections, Elf64_Word{SHT_DYNSYM}, &Elf64_Shdr::sh_type);
  if (symbols == sections.end() || symbols->sh_link >= sections.size()) return {};
  const Elf64_Shdr& names = sections[symbols->sh_link];
  return items_at<char>(file.get(), names.sh_offset, names.sh_size);
}

// Having MPI's libraries is not enough: on a Cray, the compiler links them into every program.
bool starts_mpi(const std::string& program) {
  using std::string_view_literals::operator""sv;
  const std::vector<char> names = dynamic_symbol_names(program);
  return std::ranges::any_of(
      std::array{"MPI_Init\0"sv, "MPI_Init_thread\0"sv, "mpi_init_"sv},
      [&](std::string_view call) { return contains({names.data(), names.size()}, call); });
}

// The list is ldd's, or a process's memory map.
std::optional<std::string> foreign_pmi_among(const std::string& libraries) {
  // Open MPI prefers PMIx, whatever else it is linked to.
  if (contains(libraries, "/libopen-pal")) return std::nullopt;
  for (const std::string& line : split(libraries, '\n')) {
    const std::size_t name = line.find("/libpmi.so");
    if (name == std::string::npos) continue;
    const std::size_t start = line.find('/');
    std::string path = line.substr(start, line.find(' ', name) - start);
    // MPICH and PMIx have libraries of this name too, and those do call ddprun.
    const std::string code = proc::read_file(path, most_elf_bytes);
    if (!code.empty() && !contains(code, "PMI_PORT") && !contains(code, "PMIx_Init")) return path;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> foreign_pmi_of_command(const std::string& path,
                                                  const std::vector<std::string>& arguments) {
  constexpr std::array<std::string_view, 14> wrappers{
      "env",     "nice", "numactl",  "taskset", "hwloc-bind", "stdbuf", "time",
      "timeout", "gdb",  "valgrind", "perf",    "nsys",       "ncu",    "compute-sanitizer"};
  std::vector<std::string> programs{path};
  if (std::ranges::count(wrappers, path.substr(path.rfind('/') + 1)) > 0) {
    for (const std::string& word : arguments) {
      // With that, the program may get other libraries than ldd finds.
      if (word.starts_with("LD_")) break;
      const std::optional<std::string> found = find_on_path(word, environment_variable("PATH"));
      if (!found) continue;
      programs.push_back(*found);
      if (std::ranges::count(wrappers, word) == 0) break;
    }
  }
  const auto program = std::ranges::find_if(programs, starts_mpi);
  if (program == programs.end()) return std::nullopt;
  return foreign_pmi_among(
      run_tool({"ldd", "--", *program}, Clock::now() + timing::file_system).value_or(""));
}

std::optional<std::string> foreign_pmi_of_process(int pid) {
  if (!starts_mpi(fmt::format("/proc/{}/exe", pid))) return std::nullopt;
  return foreign_pmi_among(proc::read_file(fmt::format("/proc/{}/maps", pid)));
}

}  // namespace ddprun::mpi
