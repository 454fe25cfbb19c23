#pragma once

#include <span>
#include <string_view>

namespace ddprun {

// What an error text says about the process that printed it.
enum class TextClass {
  cause,      // this process or its node has the fault
  mismatch,   // ranks disagree; the guilty one is unknown
  timed_out,  // it waited for a peer in vain
  lost_peer,  // it only says that a peer is gone
  ambiguous,  // culprits and victims both print it
  noise,      // alarming but harmless
};

struct ErrorText {
  std::string_view pattern;  // lower case; "..." stands for anything
  TextClass meaning;
  std::string_view advice;
  bool is_hardware = false;
};

std::span<const ErrorText> error_texts();

// The first row that matches the text, or null. Case is ignored.
const ErrorText* classify_error_text(std::string_view text);

// Whether the error is in the program's text, its installation or its command line, and so comes
// again with every restart. Some kinds are sure to be only if they come at the start.
bool is_mistake_in_program(std::string_view summary, bool came_at_start);

}  // namespace ddprun
