#pragma once

// Every parser, with what must hold whatever it is given. libFuzzer and the seeded test share
// these.

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace ddprun::fuzz {

struct Target {
  std::string name;
  std::vector<std::string> examples;
  // Whether the input was accepted. Any exception is a fault.
  std::function<bool(std::string_view input)> run;
};

using Targets = std::vector<Target>;

Targets message_targets();
Targets server_targets();
Targets setting_targets();
Targets worker_text_targets();
Targets training_file_targets();

inline Targets all_targets() {
  Targets all;
  for (const Targets& some : {message_targets(), server_targets(), setting_targets(),
                              worker_text_targets(), training_file_targets()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

inline void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("it should hold that ") + what);
}

// What `parse` returns, or nothing if it refuses in the one way that its callers expect.
template <class Refusal, class Parse>
std::optional<std::invoke_result_t<Parse>> unless_refused(Parse parse) {
  try {
    return parse();
  } catch (const Refusal& refusal) {
    require(*refusal.what() != '\0', "a refusal says why");
    return std::nullopt;
  }
}

inline std::string payload_of(const std::string& frame) {
  constexpr std::size_t header_bytes = 8;
  return frame.substr(header_bytes);
}

}  // namespace ddprun::fuzz
