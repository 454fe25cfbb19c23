#include "rendezvous/protocol/codec.hpp"

#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <boost/describe.hpp>
#include <boost/mp11.hpp>
#include <fmt/core.h>
#include <nlohmann/json.hpp>

// The names of members and enumerators are their names on the wire.
namespace ddprun {

BOOST_DESCRIBE_ENUM(CauseKind, exception, exit, signal, oom, early_exit, stall, mismatch, node_lost,
                    rendezvous, spawn, stopped, undetermined)
BOOST_DESCRIBE_ENUM(Finding, running, paused, dying, leaving, finished, not_started, raised,
                    crashed, out_of_memory, mismatched, exited, unwinding, handling, ambiguous,
                    timed_out, lost_peer)
BOOST_DESCRIBE_STRUCT(Cause, (),
                      (kind, exit_code, rank, node_rank, host, ranks, headline, summary, evidence,
                       advice))
BOOST_DESCRIBE_STRUCT(Verdict, (), (causes, consequences, elapsed, nodes, ranks))
BOOST_DESCRIBE_STRUCT(WorkerReport, (),
                      (rank, local_rank, pid, gpu, finding, alive, age, exit_code, signal,
                       predicate, summary, evidence, advice))

namespace protocol {

BOOST_DESCRIBE_STRUCT(NodeRange, (), (min, max))
BOOST_DESCRIBE_STRUCT(Timeouts, (), (join, last_call, node, shutdown, teardown, stall_warn))
BOOST_DESCRIBE_STRUCT(Join, (),
                      (token, host, nodes, node_rank, node_rank_is_hint, workers, gpus, role,
                       dialed_address, advertised_address, addresses, store_port, probe_port,
                       timeouts, hosts_server, resuming, seeking_rival, fault))
BOOST_DESCRIBE_STRUCT(Alarm, (), (settle))
BOOST_DESCRIBE_STRUCT(Evidence, (), (workers))
BOOST_DESCRIBE_STRUCT(Fault, (), (cause))
BOOST_DESCRIBE_STRUCT(Finished, (), (ranks))
BOOST_DESCRIBE_STRUCT(Stop, (), (signal))
BOOST_DESCRIBE_STRUCT(Lookup, (), (rank, key))
BOOST_DESCRIBE_STRUCT(Waiting, (), (status))
BOOST_DESCRIBE_STRUCT(Peer, (), (node_rank, host, address, port))
BOOST_DESCRIBE_STRUCT(GpuShare, (), (positions, workers_wanting))
BOOST_DESCRIBE_STRUCT(Assignment, (),
                      (node_rank, node_count, first_rank, workers, world_size, role_first_rank,
                       role_world_size, master_address, master_port, own_address, gpu_share,
                       server_node, neighbour, neighbour_addresses))
BOOST_DESCRIBE_STRUCT(Gather, (), (settle, verdict_within))
BOOST_DESCRIBE_STRUCT(Notice, (), (text))
BOOST_DESCRIBE_STRUCT(Posting, (), (rank, key, value))
BOOST_DESCRIBE_STRUCT(Relay, (), (signal))

BOOST_DESCRIBE_ENUM(Blame, unknown, own_fault, lost_peer, timed_out, mismatch)
BOOST_DESCRIBE_STRUCT(Hello, (), (rank, answers_questions))
BOOST_DESCRIBE_STRUCT(WorkerError, (), (summary, lines, earlier, blame, exit_code, advice))
BOOST_DESCRIBE_STRUCT(Failing, (), (error))
BOOST_DESCRIBE_STRUCT(Answer, (), (in_flight, caught))

namespace {

using Json = nlohmann::json;

// In the order of the variants' alternatives.
constexpr auto message_types =
    std::to_array<std::string_view>({"join", "alarm", "evidence", "fault", "finished", "stop",
                                     "lookup", "bye", "waiting", "assignment", "gather", "notice",
                                     "verdict", "heartbeat", "posting", "relay", "ready", "start"});
constexpr auto worker_message_types = std::to_array<std::string_view>(
    {"hello", "failing", "leaving", "question", "answer", "lookup", "posting"});
static_assert(message_types.size() == std::variant_size_v<Message>);
static_assert(worker_message_types.size() == std::variant_size_v<WorkerMessage>);

// Far below what would overflow a TimePoint.
constexpr std::chrono::microseconds longest_duration = std::chrono::years(20);

template <class T>
using Members = boost::describe::describe_members<T, boost::describe::mod_public>;

template <class T>
constexpr bool is_optional = boost::mp11::mp_similar<T, std::optional<int>>::value;

template <class T>
constexpr bool is_vector = boost::mp11::mp_similar<T, std::vector<int>>::value;

template <class T>
Json write(const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
    return value;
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
std::int64_t read_count(const Json& json, std::int64_t most) {
  if (!json.is_number_unsigned() || json.get<std::uint64_t>() > static_cast<std::uint64_t>(most)) {
    throw ProtocolError("a number is out of range");
  }
  return json.get<std::int64_t>();
}

template <class T>
void read(const Json& json, T& value) {
  if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, std::string>) {
    json.get_to(value);
  } else if constexpr (std::is_same_v<T, int>) {
    value = static_cast<int>(read_count(json, std::numeric_limits<int>::max()));
  } else if constexpr (std::is_same_v<T, Duration>) {
    value = std::chrono::microseconds(read_count(json, longest_duration.count()));
  } else if constexpr (std::is_enum_v<T>) {
    if (!boost::describe::enum_from_string(json.get<std::string>().c_str(), value)) {
      throw ProtocolError("a field has an unknown value");
    }
  } else if constexpr (is_optional<T>) {
    if (!json.is_null()) read(json, value.emplace());
  } else if constexpr (is_vector<T>) {
    for (const Json& element : json.get_ref<const Json::array_t&>()) {
      read(element, value.emplace_back());
    }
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
                           const std::array<std::string_view, Count>& types) {
  document["version"] = version;
  document["type"] = types.at(message.index());
  document["body"] = std::visit([](const auto& body) { return write(body); }, message);
  return frame(document.dump(-1, ' ', false, Json::error_handler_t::replace));
}

// These are passed on inside other messages, which must still fit a frame.
template <class Body>
void check_size(const Body& body) {
  if constexpr (requires { body.key; }) {
    if (body.key.size() > max_posting_key_bytes) throw ProtocolError("a key is too long");
  }
  if constexpr (requires { body.value; }) {
    if (body.value && body.value->size() > max_posting_hex_bytes) {
      throw ProtocolError("a value is too long");
    }
  }
}

// "version" and "type" keep their meaning in every version, so that a mismatch can be explained.
template <class Variant, std::size_t Count>
Variant decode_variant(const Json& document, const std::array<std::string_view, Count>& types) {
  const auto& type = document.at("type").get_ref<const std::string&>();
  int theirs = 0;
  read(document.at("version"), theirs);
  if (theirs != version) throw VersionMismatch(theirs, type == "join");

  const auto known = std::ranges::find(types, type);
  if (known == types.end()) throw ProtocolError("a message has an unknown type");
  return boost::mp11::mp_with_index<Count>(known - types.begin(), [&](auto index) -> Variant {
    std::variant_alternative_t<index, Variant> body;
    read(document.at("body"), body);
    check_size(body);
    return body;
  });
}

template <class Decode>
auto with_document(std::string_view payload, Decode decode) {
  try {
    return decode(Json::parse(payload));
  } catch (const Json::exception&) {
    throw ProtocolError("a frame does not hold a valid message");
  }
}

}  // namespace

VersionMismatch::VersionMismatch(int peer_version, bool peer_is_joining)
    : ProtocolError(fmt::format("it speaks protocol version {}, not {}", peer_version, version)),
      theirs_(peer_version),
      is_join_(peer_is_joining) {}

std::string encode(const Envelope& envelope) {
  return encode_variant({{"job", envelope.job_id}, {"attempt", envelope.attempt}}, envelope.message,
                        message_types);
}

std::string encode(const WorkerMessage& message) {
  return encode_variant(Json::object(), message, worker_message_types);
}

Envelope decode_envelope(std::string_view payload) {
  return with_document(payload, [](const Json& document) {
    Envelope envelope{.message = decode_variant<Message>(document, message_types)};
    read(document.at("job"), envelope.job_id);
    read(document.at("attempt"), envelope.attempt);
    return envelope;
  });
}

WorkerMessage decode_worker_message(std::string_view payload) {
  return with_document(payload, [](const Json& document) {
    return decode_variant<WorkerMessage>(document, worker_message_types);
  });
}

std::string_view name_of(CauseKind kind) { return boost::describe::enum_to_string(kind, ""); }

}  // namespace protocol
}  // namespace ddprun
