#include "launcher/history/job_history.hpp"

#include <boost/describe.hpp>

#include "rendezvous/protocol/wire.hpp"

namespace ddprun {

// These names are the fields of history format 1, so a renamed member needs a migration.
using Way = NodeAddress::Way;
using Topic = JobHistory::Note::Topic;
BOOST_DESCRIBE_ENUM(Way, local, ssh, srun)
BOOST_DESCRIBE_ENUM(Topic, other, stall, straggler, gpu, node)
BOOST_DESCRIBE_ENUM(TimeUse, start_up, training, stall, recovery, redone)
BOOST_DESCRIBE_STRUCT(NodeAddress, (), (way, host, user, port, slot, slurm_job))
BOOST_DESCRIBE_STRUCT(TimeAccount::Span, (), (use, from))
BOOST_DESCRIBE_STRUCT(TimeAccount, (), (spans, forgotten, has_seen_steps))
BOOST_DESCRIBE_STRUCT(JobHistory::Resume, (), (at, text, is_timed))
BOOST_DESCRIBE_STRUCT(JobHistory::Attempt, (),
                      (number, began, ended, nodes, ranks, hosts, cause, culprit, resume))
BOOST_DESCRIBE_STRUCT(JobHistory::Note, (), (at, topic, text, details, host))
BOOST_DESCRIBE_STRUCT(JobHistory::Sample, (), (at, step_time, memory, gpu_memory))
BOOST_DESCRIBE_STRUCT(JobHistory, (),
                      (job_id, run, launch, command, user, started_at, known_until, host, pid,
                       pid_started, is_detached, addresses, hosts, attempts, notes, dropped_notes,
                       samples, time, verdict))

constexpr int history_version = 1;

std::string history_text(const JobHistory& history) {
  using protocol::wire::Json;
  const Json document{{"version", history_version}, {"history", protocol::wire::write(history)}};
  return document.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::optional<JobHistory> parse_history(std::string_view text) {
  try {
    return protocol::wire::with_document(
        text, [](const protocol::wire::Json& document) -> std::optional<JobHistory> {
          if (document.at("version") != history_version) return std::nullopt;
          JobHistory history;
          protocol::wire::read(document.at("history"), history);
          return history;
        });
  } catch (const protocol::ProtocolError&) {
    return std::nullopt;
  }
}

}  // namespace ddprun
