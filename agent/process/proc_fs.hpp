#pragma once

// What /proc says about processes. A process may vanish at any moment, so nothing here fails.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ddprun::proc {

// The start of a regular file; empty if it cannot be read. Does not block if the path is a FIFO.
std::string read_file(const std::string& path, std::size_t max_bytes = std::size_t{1} << 20);

// The number after `key` on the line that begins with it.
std::optional<std::uint64_t> find_number(std::string_view text, std::string_view key,
                                         int base = 10);

struct Stat {
  std::string name;
  char state = '?';
  int parent = 0;
  std::uint64_t start_time = 0;
  std::uint64_t cpu_ticks = 0;  // with those of the children that it has reaped
  bool exiting = false;
  int exit_signal = 0;  // once it is exiting, on kernels that show it
};

std::optional<Stat> parse_stat(std::string_view text);
std::optional<Stat> stat_of(int pid);

struct Signals {
  std::uint64_t ignored = 0;
  std::uint64_t caught = 0;
  bool hides_handlers = false;  // as gVisor does
  bool kill_pending = false;
  bool dumping_core = false;

  bool ignores(int signal) const { return (ignored >> (signal - 1) & 1U) != 0; }
  bool catches(int signal) const { return (caught >> (signal - 1) & 1U) != 0; }
  bool may_catch(int signal) const { return hides_handlers || catches(signal); }
};

Signals signals_of(int pid);

// Whether any of its threads runs, wants to, or waits for a disk.
bool is_busy(int pid);

std::vector<int> threads_of(int pid);
// As in Stat; '?' if the thread is gone.
char state_of(int pid, int thread);
std::vector<int> running_threads(int pid);

std::string executable_name(int pid);
std::vector<int> descriptors_of(int pid);
std::string descriptor_target(int pid, int fd);
bool reads_from_pipe(int pid);

std::vector<int> children_of(int pid);
// The process and its descendants, or the first few hundred of them.
std::vector<int> family_of(int pid);

}  // namespace ddprun::proc
