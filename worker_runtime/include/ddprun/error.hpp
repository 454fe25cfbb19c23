#pragma once

#include <stdexcept>
#include <string>

namespace ddprun {

// What an error says about the rank that has it.
enum class Blame {
  unknown,  // the agent goes by the text
  own_fault,
  lost_peer,
  timed_out,
  mismatch,
};

// Everything in the runtime throws this.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, Blame blame = Blame::own_fault, int exit_code = 1)
      : std::runtime_error(message), blame_(blame), exit_code_(exit_code) {}

  Blame blame() const { return blame_; }
  int exit_code() const { return exit_code_; }

 private:
  Blame blame_;
  int exit_code_;
};

}  // namespace ddprun
