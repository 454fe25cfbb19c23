#include "agent/frameworks/mpi/pmi.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

#include <fmt/core.h>

#include "agent/frameworks/mpi/layout.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::mpi {
namespace {

constexpr std::size_t longest_pmi_value = 1024;

// A value or a message comes last, and may hold spaces.
std::map<std::string, std::string> pmi_fields(std::string_view line) {
  std::map<std::string, std::string> fields;
  while (!(line = trim(line)).empty()) {
    const std::size_t equals = std::min(line.find('='), line.size());
    const std::string name(line.substr(0, equals));
    line.remove_prefix(std::min(equals + 1, line.size()));
    const bool is_last = name == "value" || name == "message";
    const std::size_t end = is_last ? line.size() : std::min(line.find(' '), line.size());
    fields[name] = line.substr(0, end);
    line.remove_prefix(end);
  }
  return fields;
}

}  // namespace

Pmi::Pmi(const protocol::Assignment& node)
    : name_(world_name(node)),
      first_rank_(node.first_rank),
      workers_(node.workers),
      world_size_(node.world_size) {
  // MPICH asks for this when it loses a peer.
  values_["PMI_dead_processes"] = "";
  // Without it, MPI compares the ranks' host names.
  if (std::string mapping = process_mapping(node.layout); mapping.size() < longest_pmi_value)
    values_["PMI_process_mapping"] = std::move(mapping);
}

Pmi::Answer Pmi::greet(std::optional<int>& rank, Fields& fields) const {
  if (fields["cmd"] == "init") {
    return {.event = RankEvent{RankEvent::Kind::unserved, first_rank_, 0,
                               "PMI-" + printable(fields["pmi_version"], 10)}};
  }
  const int claimed = parse_number<int>(fields["pmiid"]).value_or(-1);
  if (fields["cmd"] != "initack" || claimed < first_rank_ || claimed >= first_rank_ + workers_)
    return {.is_garbled = true};
  rank = claimed;
  return {fmt::format("cmd=initack\ncmd=set size={}\ncmd=set rank={}\ncmd=set debug=0\n",
                      world_size_, claimed),
          RankEvent{.rank = claimed, .is_of_pmi_1 = true}};
}

Pmi::Answer Pmi::answer(std::optional<int>& rank, std::string_view line) {
  using Kind = RankEvent::Kind;
  Fields fields = pmi_fields(line);
  if (!rank) return greet(rank, fields);
  const std::string command = fields["cmd"];
  if (command == "init" && fields["pmi_version"] == "1")
    return {"cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n"};
  if (command == "init")
    return {.event = RankEvent{Kind::unserved, *rank, 0, "PMI-" + fields["pmi_version"]}};
  if (command == "get_maxes") {
    return {fmt::format("cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={}\n",
                        longest_pmi_value)};
  }
  if (command == "get_appnum") return {"cmd=appnum rc=0 appnum=0\n"};
  if (command == "get_universe_size")
    return {fmt::format("cmd=universe_size rc=0 size={}\n", world_size_)};
  if (command == "get_my_kvsname") return {fmt::format("cmd=my_kvsname rc=0 kvsname={}\n", name_)};
  if (command == "put" || command == "get") return answer_about_values(fields);
  if (command == "barrier_in") return {.enters_barrier = true};
  if (command == "finalize") return {"cmd=finalize_ack rc=0\n", RankEvent{Kind::finalized, *rank}};
  if (command == "abort") {
    return {.event =
                RankEvent{Kind::aborted, *rank, parse_number<int>(fields["exitcode"]).value_or(1),
                          fields["message"]}};
  }
  if (fields["mcmd"] == "spawn")
    return {.event = RankEvent{Kind::unserved, *rank, 0, "MPI_Comm_spawn"}};
  // The rest of an abort's message can follow on lines of its own.
  if (command.empty()) return {};
  return {.event = RankEvent{Kind::unserved, *rank, 0, "the PMI request " + command}};
}

Pmi::Answer Pmi::answer_about_values(Fields& fields) {
  const std::string& key = fields["key"];
  if (fields["cmd"] == "put") {
    values_[key] = fields["value"];
    new_values_ += fmt::format("{} {}\n", key, fields["value"]);
    return {"cmd=put_result rc=0 msg=success\n"};
  }
  const auto found = values_.find(key);
  if (found == values_.end()) return {"cmd=get_result rc=-1 msg=key_not_found value=unknown\n"};
  return {fmt::format("cmd=get_result rc=0 msg=success value={}\n", found->second)};
}

std::string Pmi::take_new_values() { return std::exchange(new_values_, {}); }

void Pmi::merge(std::string_view values) {
  for (const std::string& line : split(values, '\n')) {
    if (const std::size_t space = line.find(' '); space != std::string::npos)
      values_[line.substr(0, space)] = line.substr(space + 1);
  }
}

}  // namespace ddprun::mpi
