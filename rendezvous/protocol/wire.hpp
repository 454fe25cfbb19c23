#pragma once

// JSON for any struct that Boost.Describe knows. The names of members and enumerators are their
// names on the wire. This is slow to compile, so only codecs include it.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include <boost/describe.hpp>
#include <boost/mp11.hpp>
#include <nlohmann/json.hpp>

#include "rendezvous/base/rank_set.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/protocol/read_count.hpp"

namespace ddprun {

BOOST_DESCRIBE_ENUM(CauseKind, exception, exit, signal, oom, early_exit, stall, mismatch, node_lost,
                    rendezvous, spawn, stopped, undetermined)
BOOST_DESCRIBE_STRUCT(Cause, (),
                      (kind, exit_code, rank, node_rank, host, ranks, headline, summary, evidence,
                       advice, is_hardware))
BOOST_DESCRIBE_STRUCT(PastAttempt, (), (number, elapsed, nodes, ranks, cause))
BOOST_DESCRIBE_STRUCT(RankSet::Range, (), (first, last))
BOOST_DESCRIBE_STRUCT(RankSet, (), (ranges, size))
using OutputCopy = MissingOutput::Copy;
BOOST_DESCRIBE_ENUM(OutputCopy, none, on_console, in_logs)
BOOST_DESCRIBE_STRUCT(MissingOutput, (), (host, place, why, copy))
BOOST_DESCRIBE_STRUCT(Verdict, (),
                      (causes, consequences, elapsed, nodes, ranks, attempts, earlier, why_final,
                       warnings, missing, started_at, lost))

namespace protocol {
BOOST_DESCRIBE_STRUCT(Epoch, (), (term, number))
}  // namespace protocol

namespace protocol::wire {

using Json = nlohmann::json;

// Far below what would overflow a TimePoint.
inline constexpr std::chrono::microseconds longest_duration = std::chrono::years(20);

inline constexpr std::size_t most_bytes_of_list = std::size_t{32} << 20;

template <class T>
using Members = boost::describe::describe_members<T, boost::describe::mod_public>;

template <class T>
constexpr bool is_optional = boost::mp11::mp_similar<T, std::optional<int>>::value;

template <class T>
constexpr bool is_vector = boost::mp11::mp_similar<T, std::vector<int>>::value;

template <class T>
constexpr bool is_variant = boost::mp11::mp_similar<T, std::variant<int>>::value;

template <class T>
Json write(const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
    return value;
  } else if constexpr (std::is_same_v<T, Bytes>) {
    return to_hex(value.text);
  } else if constexpr (std::is_same_v<T, Duration>) {
    return std::chrono::duration_cast<std::chrono::microseconds>(std::max(value, T{})).count();
  } else if constexpr (std::is_enum_v<T>) {
    return boost::describe::enum_to_string(value, "");
  } else if constexpr (is_optional<T>) {
    return value ? write(*value) : Json();
  } else if constexpr (is_vector<T>) {
    Json array = Json::array();
    for (const auto& element : value) array.push_back(write(element));
    return array;
  } else if constexpr (is_variant<T>) {
    return Json::array({value.index(), std::visit([](auto& each) { return write(each); }, value)});
  } else {
    Json object = Json::object();
    if constexpr (!std::is_empty_v<T>) {
      boost::mp11::mp_for_each<Members<T>>(
          [&](auto member) { object[member.name] = write(value.*member.pointer); });
    }
    return object;
  }
}

// No number in the protocol is negative.
template <class T>
void read(const Json& json, T& value) {
  if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, std::string>) {
    json.get_to(value);
  } else if constexpr (std::is_same_v<T, Bytes>) {
    std::optional<std::string> bytes = from_hex(json.get_ref<const std::string&>());
    if (!bytes) throw ProtocolError("a field is not in hex");
    value.text = std::move(*bytes);
  } else if constexpr (std::is_integral_v<T>) {
    value = read_count<T>(json);
  } else if constexpr (std::is_same_v<T, Duration>) {
    value = std::chrono::microseconds(read_count(json, longest_duration.count()));
  } else if constexpr (std::is_enum_v<T>) {
    if (!boost::describe::enum_from_string(json.get<std::string>().c_str(), value)) {
      throw ProtocolError("a field has an unknown value");
    }
  } else if constexpr (is_optional<T>) {
    typename T::value_type inner{};
    if (!json.is_null()) read(json, inner);
    value = json.is_null() ? std::nullopt : T(std::move(inner));
  } else if constexpr (is_vector<T>) {
    const auto& elements = json.get_ref<const Json::array_t&>();
    // An empty object takes three bytes to send, and hundreds to hold.
    if (elements.size() * sizeof(value[0]) > most_bytes_of_list)
      throw ProtocolError("a list is too long");
    for (const Json& element : elements) read(element, value.emplace_back());
  } else if constexpr (is_variant<T>) {
    constexpr std::size_t count = std::variant_size_v<T>;
    boost::mp11::mp_with_index<count>(read_count(json.at(0), count - 1), [&](auto index) {
      read(json.at(1), value.template emplace<index>());
    });
  } else if constexpr (!std::is_empty_v<T>) {
    if (!json.is_object()) throw ProtocolError("a field is not an object");
    boost::mp11::mp_for_each<Members<T>>([&](auto member) {
      if (const auto field = json.find(member.name); field != json.end()) {
        read(*field, value.*member.pointer);
      }
    });
  }
}

template <class Variant, std::size_t Count>
std::string encode_variant(Json document, const Variant& message,
                           const std::array<std::string_view, Count>& types,
                           int own_version = link_version) {
  document["version"] = own_version;
  document["type"] = types.at(message.index());
  document["body"] = std::visit([](const auto& body) { return write(body); }, message);
  return document.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// "version" and "type" keep their meaning in every version, so that a mismatch can be explained.
template <class Variant, std::size_t Count>
Variant decode_variant(const Json& document, const std::array<std::string_view, Count>& types,
                       int own_version = link_version) {
  const auto& type = document.at("type").get_ref<const std::string&>();
  int theirs = 0;
  read(document.at("version"), theirs);
  if (theirs != own_version) throw VersionMismatch(theirs, own_version, type == "join");

  const auto known = std::ranges::find(types, type);
  if (known == types.end()) throw ProtocolError("a message has an unknown type");
  return boost::mp11::mp_with_index<Count>(known - types.begin(), [&](auto index) -> Variant {
    std::variant_alternative_t<index, Variant> body;
    read(document.at("body"), body);
    return body;
  });
}

template <class Decode>
auto with_document(std::string_view payload, Decode decode) {
  try {
    check_depth(payload);
    return decode(Json::parse(payload));
  } catch (const Json::exception&) {
    throw ProtocolError("a frame does not hold a valid message");
  }
}

}  // namespace protocol::wire
}  // namespace ddprun
