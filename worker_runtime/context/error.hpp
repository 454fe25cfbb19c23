#pragma once

#include <stdexcept>
#include <string>

#include "rendezvous/protocol/worker_messages.hpp"

namespace ddprun::runtime {

using protocol::Blame;

// An error that knows whether this rank is the culprit or a victim.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, Blame blame = Blame::own_fault,
                 int code = exit_code::failure)
      : std::runtime_error(message), blame_(blame), exit_code_(code) {}

  Blame blame() const { return blame_; }
  int exit_code() const { return exit_code_; }

 private:
  Blame blame_;
  int exit_code_;
};

}  // namespace ddprun::runtime
