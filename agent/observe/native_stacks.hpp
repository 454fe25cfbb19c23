#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace ddprun {

struct NativeFrame {
  std::uint64_t address = 0;
  std::string file;  // of its code, without the folder
};

// Unwinds another process's threads with libdw, which is loaded at run time. It happens in this
// process because Yama lets only ancestors trace. For one thread at a time.
//
// Each thread is stopped only while its registers and stack are copied. As with any debugger, that
// makes a few calls, such as epoll_wait, fail with EINTR. Reading the process's files and memory
// has no deadline, but no thread stays stopped for it.
class NativeStacks {
 public:
  explicit NativeStacks(int pid);
  ~NativeStacks();

  // By thread id, the function names with the outermost first; empty without libdw or the right to
  // trace. It blocks. C++ names are whole signatures, and frames without a symbol are left out.
  std::map<int, std::vector<std::string>> of_all_threads();
  std::vector<std::string> of_main_thread();

  // Outermost first. Without names, which take long to find in a large library.
  std::vector<NativeFrame> frames_of_main_thread();
  // Of a frame that the last call gave; empty if it has no symbol.
  std::string function_at(std::uint64_t address);
  // A hash of the stack's contents from that frame outwards, with the registers that its callee has
  // saved. It changes with the program's variables, such as a loop's counter.
  std::uint64_t state_at(std::uint64_t address) const;

 private:
  class Unwinder;

  int pid_;
  std::unique_ptr<Unwinder> unwinder_;
};

}  // namespace ddprun
