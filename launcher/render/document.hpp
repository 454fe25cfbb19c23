#pragma once

// The JSON that ddprun prints. Fields keep their order.

#include <optional>
#include <string>

#include <nlohmann/json.hpp>

#include "rendezvous/base/time.hpp"

namespace ddprun {

using Document = nlohmann::ordered_json;

template <class T>
Document or_null(const std::optional<T>& value) {
  return value ? Document(*value) : Document();
}
inline Document or_null(const std::string& text) {
  return text.empty() ? Document() : Document(text);
}

inline std::string pretty(const Document& document) {
  return document.dump(2, ' ', false, Document::error_handler_t::replace) + "\n";
}

inline double seconds_of(Duration duration) { return static_cast<double>(duration / 1ms) / 1000; }

}  // namespace ddprun
