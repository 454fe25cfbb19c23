#include "agent/observe/native_stacks.hpp"

#include <cxxabi.h>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <utility>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/blocked_signals.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/time.hpp"
#include "rendezvous/net/deadline.hpp"

namespace ddprun {
namespace unwinding {

using Word = std::uint64_t;

// NOLINTBEGIN(misc-use-internal-linkage): members of Unwinder, which the header names
struct Sample {
  Word pc = 0;
  Word sp = 0;
  std::vector<Word> registers;  // by DWARF's numbers; empty if only those two are known
  std::string stack;            // from sp upwards
};

struct AddressSpace {
  UniqueFd memory;
  std::vector<Word> ends;      // of the mappings
  std::set<std::string> code;  // the lines of those that are executable files
};
// NOLINTEND(misc-use-internal-linkage)

namespace {

// On busy cores, a thread may wait this long for its turn.
constexpr Duration time_to_stop = 1s;
constexpr Duration time_to_copy = 250ms;
// Frames beyond this are read while the thread runs. They seldom change.
constexpr Word most_copied_bytes = Word{256} << 10;
// A damaged stack can be a loop.
constexpr std::size_t most_frames = 512;

// Dwfl_Callbacks.
struct FileCallbacks {
  int (*find_elf)(void*, void**, const char*, Word, char**, void**) = nullptr;
  int (*find_debuginfo)(void*, void**, const char*, Word, const char*, const char*, unsigned,
                        char**) = nullptr;
  void* section_address = nullptr;
  char** debuginfo_path = nullptr;
};

// Dwfl_Thread_Callbacks.
struct ThreadCallbacks {
  int (*next_thread)(void*, void*, void**) = nullptr;
  bool (*get_thread)(void*, int, void*, void**) = nullptr;
  bool (*memory_read)(void*, Word, Word*, void*) = nullptr;
  bool (*set_initial_registers)(void*, void*) = nullptr;
  void* detach = nullptr;
  void* thread_detach = nullptr;
};

// All of these are in elfutils 0.158 and later.
struct Libdw {
  template <class Function>
  Function* find(const char* name) {
    void* const symbol = library == nullptr ? nullptr : dlsym(library, name);
    is_whole = is_whole && symbol != nullptr;
    return reinterpret_cast<Function*>(symbol);
  }

  template <class Function>
  struct Call {
    Call(Libdw* owner, const char* name) : call(owner->find<Function>(name)) {}
    auto operator()(auto... arguments) const { return call(arguments...); }
    Function* call;
  };

  void* library = dlopen("libdw.so.1", RTLD_LAZY);
  bool is_whole = true;
  Call<void*(const FileCallbacks*)> begin{this, "dwfl_begin"};
  Call<void(void*)> end{this, "dwfl_end"};
  Call<int(void*, int)> report{this, "dwfl_linux_proc_report"};
  Call<int(void*, void*, void*)> report_end{this, "dwfl_report_end"};
  Call<int(void*, void**, const char*, Word, char**, void**)> find_elf{this,
                                                                       "dwfl_linux_proc_find_elf"};
  Call<void*(int, int, void*)> open_elf{this, "elf_begin"};
  Call<bool(void*, void*, int, const ThreadCallbacks*, void*)> attach{this, "dwfl_attach_state"};
  Call<bool(void*, int, unsigned, const Word*)> set_registers{this, "dwfl_thread_state_registers"};
  Call<void(void*, Word)> set_pc{this, "dwfl_thread_state_register_pc"};
  Call<int(void*, int, int (*)(void*, void*), void*)> frames{this, "dwfl_getthread_frames"};
  Call<bool(void*, Word*, bool*)> frame_pc{this, "dwfl_frame_pc"};
  Call<void*(void*, Word)> module_at{this, "dwfl_addrmodule"};
  Call<const char*(void*, Word)> symbol_at{this, "dwfl_module_addrname"};
  Call<const char*(void*, void*, void*, void*, void*, void*, void*, void*)> path_of{
      this, "dwfl_module_info"};
};

const Libdw& libdw() {
  static const Libdw loaded;
  return loaded;
}

// libdw would map the file, and the agent would die of SIGBUS if someone then overwrote it.
int read_elf(void* module, void** data, const char* name, Word base, char** path, void** elf) {
  constexpr int by_reading = 1;  // ELF_C_READ
  const int fd = libdw().find_elf(module, data, name, base, path, elf);
  if (fd < 0) return fd;
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  if (*elf == nullptr) *elf = libdw().open_elf(fd, by_reading, nullptr);
  return fd;
}

constexpr FileCallbacks without_debuginfo{.find_elf = read_elf,
                                          .find_debuginfo = [](auto...) { return -1; }};

// read_registers fails unless the thread has stopped. It gives no pc for a 32-bit program.
#ifdef __x86_64__
constexpr int sp_number = 7;
constexpr Word address_bits = ~Word{0};

std::optional<Sample> read_registers(int thread) {
  user_regs_struct r{};
  iovec room{&r, sizeof(r)};
  if (ptrace(PTRACE_GETREGSET, thread, long{NT_PRSTATUS}, &room) != 0) return std::nullopt;
  if (room.iov_len != sizeof(r)) return Sample{};
  return Sample{r.rip,
                r.rsp,
                {r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11,
                 r.r12, r.r13, r.r14, r.r15, r.rip}};
}
#elif defined(__aarch64__)
constexpr int sp_number = 31;
// The other bits of a return address may hold its signature.
constexpr Word address_bits = (Word{1} << 48) - 1;

std::optional<Sample> read_registers(int thread) {
  std::array<Word, 34> r{};  // x0 to x30, sp, pc and the flags
  iovec room{r.data(), sizeof(r)};
  if (ptrace(PTRACE_GETREGSET, thread, long{NT_PRSTATUS}, &room) != 0) return std::nullopt;
  if (room.iov_len != sizeof(r)) return Sample{};
  for (Word& each : r) each &= address_bits;
  return Sample{r[32], r[sp_number], {r.begin(), r.begin() + 32}};
}
#else
constexpr int sp_number = -1;
constexpr Word address_bits = 0;

std::optional<Sample> read_registers(int) { return std::nullopt; }
#endif

Word hexadecimal(const char* text) { return std::strtoull(text, nullptr, 16); }

AddressSpace address_space_of(int pid) {
  constexpr std::size_t longest_map = std::size_t{64} << 20;
  const std::string folder = fmt::format("/proc/{}/", pid);
  AddressSpace space{UniqueFd(open((folder + "mem").c_str(), O_RDONLY | O_CLOEXEC))};
  if (!space.memory) return space;
  for (const std::string& line : split(proc::read_file(folder + "maps", longest_map), '\n')) {
    // "7f00-7f80 r-xp 00000000 08:01 42 /lib/libc.so.6"
    const std::size_t rights = line.find(' ');
    if (rights == std::string::npos) continue;
    space.ends.push_back(hexadecimal(line.c_str() + line.find('-') + 1));
    if (contains(line.substr(rights, 5), "x") && contains(line, "/")) space.code.insert(line);
  }
  return space;
}

std::string copy_stack(const AddressSpace& space, Word sp) {
  const auto end = std::ranges::upper_bound(space.ends, sp);
  std::string bytes(end == space.ends.end() ? 0 : std::min(*end - sp, most_copied_bytes), '\0');
  const ssize_t size =
      pread(space.memory.get(), bytes.data(), bytes.size(), static_cast<off_t>(sp));
  bytes.resize(std::max<ssize_t>(size, 0));
  return bytes;
}

// Not if it is in an uninterruptible wait, or has ended.
bool can_stop(int pid, int thread) {
  return !contains("DZX?", std::string(1, proc::state_of(pid, thread)));
}

// It never calls wait, which could take an exit status from whoever is owed it.
std::optional<Sample> stop_and_copy(int pid, int thread,
                                    const std::shared_ptr<const AddressSpace>& space) {
  constexpr int interrupt_event = 128;  // PTRACE_EVENT_STOP, which glibc 2.17 lacks
  if (ptrace(PTRACE_SEIZE, thread, 0L, 0L) != 0) return std::nullopt;
  ptrace(PTRACE_INTERRUPT, thread, 0L, 0L);
  const TimePoint deadline = Clock::now() + time_to_stop;
  std::optional<Sample> sample = read_registers(thread);
  for (Duration pause = 10us; !sample; pause = std::min<Duration>(pause * 2, 1ms)) {
    if (Clock::now() >= deadline || (pause >= 1ms && !can_stop(pid, thread))) return std::nullopt;
    std::this_thread::sleep_for(pause);
    sample = read_registers(thread);
  }
  // Another of its threads may be stuck with the lock on its memory.
  const auto copy = [space, sp = sample->sp] { return copy_stack(*space, sp); };
  sample->stack = net::within(time_to_copy, copy).value_or("");
  // It may have stopped for a signal instead, which it must still get.
  siginfo_t stop{};
  const bool has_signal =
      ptrace(PTRACE_GETSIGINFO, thread, 0L, &stop) == 0 && stop.si_code >> 8 != interrupt_event;
  ptrace(PTRACE_DETACH, thread, 0L, long{has_signal ? stop.si_signo : 0});
  return sample;
}

// A tracee that has not stopped cannot be detached, and would stop later. Only the end of the
// tracing thread lets it go, so each sample has a thread of its own.
std::optional<Sample> trace(int pid, int thread, const std::shared_ptr<const AddressSpace>& space) {
  // A thread can have only one tracer.
  static std::mutex turn;
  const std::scoped_lock mine(turn);
  std::optional<Sample> sample;
  try {
    const BlockedSignals inherited_by_the_thread;
    std::thread([&] { sample = stop_and_copy(pid, thread, space); }).join();
  } catch (const std::system_error&) {
    return std::nullopt;
  }
  return sample;
}

// The kernel shows sp and pc of a thread that waits, which is enough for its inner frames.
Sample sample_without_stopping(int pid, int thread) {
  const std::vector<std::string> words =
      split(proc::read_file(fmt::format("/proc/{}/task/{}/syscall", pid, thread)), ' ');
  if (words.size() < 3) return {};
  return {hexadecimal(words.back().c_str()), hexadecimal(words[words.size() - 2].c_str())};
}

Sample take_sample(int pid, int thread, const std::shared_ptr<const AddressSpace>& space) {
  if (!can_stop(pid, thread)) {
    if (Sample waiting = sample_without_stopping(pid, thread); waiting.pc != 0) return waiting;
  }
  std::optional<Sample> traced = trace(pid, thread, space);
  return traced ? std::move(*traced) : sample_without_stopping(pid, thread);
}

std::string demangled(std::string symbol) {
  symbol.resize(std::min(symbol.size(), symbol.find('@')));
  // A C function called f would pass for the type float.
  if (!symbol.starts_with("_Z")) return symbol;
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : symbol;
}

}  // namespace
}  // namespace unwinding

class NativeStacks::Unwinder {
 public:
  explicit Unwinder(int pid) : pid_(pid) {}

  // Catches up with the libraries that the process has loaded. False if it cannot be unwound.
  bool refresh() {
    const unwinding::Libdw& dw = unwinding::libdw();
    if (!dw.is_whole || unwinding::sp_number < 0) return false;
    const auto before = std::exchange(
        space_, std::make_shared<unwinding::AddressSpace>(unwinding::address_space_of(pid_)));
    if (session_ && before->code == space_->code) return true;
    if (before && !std::ranges::includes(space_->code, before->code)) names_.clear();
    session_ = {space_->code.empty() ? nullptr : dw.begin(&unwinding::without_debuginfo),
                dw.end.call};
    static constexpr unwinding::ThreadCallbacks from_the_sample{
        .next_thread = [](auto...) { return 0; },
        .get_thread = find_thread,
        .memory_read = read_word,
        .set_initial_registers = set_registers};
    if (session_ && (dw.report(session_.get(), pid_) != 0 ||
                     dw.report_end(session_.get(), nullptr, nullptr) != 0 ||
                     !dw.attach(session_.get(), nullptr, pid_, &from_the_sample, this))) {
      session_.reset();
    }
    return session_ != nullptr;
  }

  using Word = unwinding::Word;

  // Outermost first.
  std::vector<Word> addresses_of(int thread) {
    sample_ = unwinding::take_sample(pid_, thread, space_);
    if (sample_.pc == 0) return {};
    std::vector<Word> addresses;
    // It often fails at the outermost frame, and the others are good all the same.
    unwinding::libdw().frames(session_.get(), thread, take_frame, &addresses);
    std::ranges::reverse(addresses);
    return addresses;
  }

  std::vector<std::string> stack_of(int thread) {
    std::vector<std::string> names;
    for (const Word address : addresses_of(thread)) {
      if (const std::string& name = name_at(address); !name.empty()) names.push_back(name);
    }
    return names;
  }

  std::uint64_t state_at(Word address) const {
    constexpr std::size_t saved_registers = 6 * sizeof(Word);
    const Word return_address = address + 1;
    const std::string_view stack = sample_.stack;
    const std::size_t at =
        stack.find({reinterpret_cast<const char*>(&return_address), sizeof(Word)});
    if (at == std::string_view::npos) return 0;
    return std::hash<std::string_view>()(stack.substr(at - std::min(at, saved_registers)));
  }

  std::string file_at(Word address) const {
    const unwinding::Libdw& dw = unwinding::libdw();
    void* const module = dw.module_at(session_.get(), address);
    if (module == nullptr) return {};
    const std::string path =
        dw.path_of(module, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr);
    return path.substr(path.rfind('/') + 1);
  }

  // libdw searches the whole symbol table for each.
  const std::string& name_at(Word address) {
    const auto [entry, is_new] = names_.try_emplace(address);
    if (!is_new) return entry->second;
    void* const module = unwinding::libdw().module_at(session_.get(), address);
    const char* const symbol = module ? unwinding::libdw().symbol_at(module, address) : nullptr;
    if (symbol) entry->second = unwinding::demangled(symbol);
    return entry->second;
  }

 private:
  static bool find_thread(void* /*session*/, int /*thread*/, void* self, void** thread_data) {
    *thread_data = self;
    return true;
  }

  static bool set_registers(void* thread, void* self) {
    const unwinding::Libdw& dw = unwinding::libdw();
    const unwinding::Sample& sample = static_cast<Unwinder*>(self)->sample_;
    const auto count = static_cast<unsigned>(sample.registers.size());
    dw.set_pc(thread, sample.pc);
    return count == 0 ? dw.set_registers(thread, unwinding::sp_number, 1U, &sample.sp)
                      : dw.set_registers(thread, 0, count, sample.registers.data());
  }

  static bool read_word(void* /*session*/, Word address, Word* word, void* self) {
    const Unwinder& unwinder = *static_cast<Unwinder*>(self);
    const std::string& stack = unwinder.sample_.stack;
    const Word offset = address - unwinder.sample_.sp;
    if (offset < stack.size() && stack.size() - offset >= sizeof(Word)) {
      std::memcpy(word, stack.data() + offset, sizeof(Word));
    } else if (pread(unwinder.space_->memory.get(), word, sizeof(Word),
                     static_cast<off_t>(address)) != sizeof(Word)) {
      return false;
    }
    *word &= unwinding::address_bits;
    return true;
  }

  // Returns 0 to go on.
  static int take_frame(void* frame, void* found) {
    auto& addresses = *static_cast<std::vector<Word>*>(found);
    Word pc = 0;
    bool is_interrupted = false;
    if (!unwinding::libdw().frame_pc(frame, &pc, &is_interrupted)) return 1;
    // A return address may already belong to the next function.
    addresses.push_back(is_interrupted ? pc : pc - 1);
    return addresses.size() < unwinding::most_frames ? 0 : 1;
  }

  int pid_;
  std::shared_ptr<const unwinding::AddressSpace> space_;
  std::unique_ptr<void, void (*)(void*)> session_{nullptr, nullptr};
  unwinding::Sample sample_;
  std::unordered_map<Word, std::string> names_;
};

NativeStacks::NativeStacks(int pid) : pid_(pid), unwinder_(std::make_unique<Unwinder>(pid)) {}

NativeStacks::~NativeStacks() = default;

std::map<int, std::vector<std::string>> NativeStacks::of_all_threads() {
  std::map<int, std::vector<std::string>> stacks;
  if (!unwinder_->refresh()) return stacks;
  for (const int thread : proc::threads_of(pid_)) {
    if (auto stack = unwinder_->stack_of(thread); !stack.empty()) stacks[thread] = std::move(stack);
  }
  return stacks;
}

std::vector<std::string> NativeStacks::of_main_thread() {
  return unwinder_->refresh() ? unwinder_->stack_of(pid_) : std::vector<std::string>();
}

std::vector<NativeFrame> NativeStacks::frames_of_main_thread() {
  std::vector<NativeFrame> frames;
  if (!unwinder_->refresh()) return frames;
  for (const std::uint64_t address : unwinder_->addresses_of(pid_))
    frames.push_back({address, unwinder_->file_at(address)});
  return frames;
}

std::uint64_t NativeStacks::state_at(std::uint64_t address) const {
  return unwinder_->state_at(address);
}

std::string NativeStacks::function_at(std::uint64_t address) { return unwinder_->name_at(address); }

}  // namespace ddprun
