#include "rendezvous/protocol/codec.hpp"

#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <boost/describe.hpp>
#include <boost/mp11.hpp>
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "rendezvous/protocol/wire.hpp"

// The names of members and enumerators are their names on the wire.
namespace ddprun {

BOOST_DESCRIBE_ENUM(Finding, running, paused, dying, leaving, finished, not_started, raised,
                    crashed, out_of_memory, mismatched, exited, unwinding, handling, gpu_fault,
                    ambiguous, timed_out, lost_peer)
BOOST_DESCRIBE_STRUCT(WorkerReport, (),
                      (rank, local_rank, pid, gpu, finding, alive, age, exit_code, signal,
                       predicate, summary, evidence, advice, is_hardware, is_yet_to_answer,
                       may_yet_fail, has_left_mpi, misses_mpi_rank, mpi_peers_exit_code))

BOOST_DESCRIBE_STRUCT(Collective, (), (number, name, size))
BOOST_DESCRIBE_STRUCT(Transfer, (), (is_send, peer, size, is_queued, is_in_batch))
BOOST_DESCRIBE_STRUCT(GroupProgress, (),
                      (name, first_rank, size, entered, unfinished, is_guess, on_gpu, recent,
                       is_queued, stride, transfers, of_replays, is_first_replay))
BOOST_DESCRIBE_STRUCT(Identity, (), (rank, world_size))
BOOST_DESCRIBE_STRUCT(Position, (),
                      (call, is_initialising, groups, stack, is_gpu_stuck, is_host_free,
                       uses_transfers, broke_routine, since_last_call, blind_spot, joined_as,
                       groups_made, new_group, recent_groups, error, details, should_move, serves,
                       may_wait_in_store, phase, since_phase, native_call))
BOOST_DESCRIBE_ENUM(NativeCall, none, collective, receive, other)
BOOST_DESCRIBE_ENUM(Activity, unknown, computing, sleeping, blocked_on_io, waiting, stopped, exited)
BOOST_DESCRIBE_STRUCT(RankSnapshot, (),
                      (rank, pid, activity, doing, still_for, is_idle, has_answered, position,
                       gpu_fault, gpu_advice, gpu_warning, has_left, idle_for, is_working,
                       waits_for_process, store_clients, dormant_for))
BOOST_DESCRIBE_STRUCT(StoreWait, (), (key, clients, age))
BOOST_DESCRIBE_STRUCT(NcclLag::Process, (), (address, pid, launched))
BOOST_DESCRIBE_STRUCT(NcclLag, (), (size, is_mismatch, launched, odd_ones, still_for))

namespace job_event {
BOOST_DESCRIBE_STRUCT(AttemptStarted, (),
                      (attempt, node_rank, nodes, world_size, host, ranks, gpus, master, interface,
                       speaks_for_all))
BOOST_DESCRIBE_STRUCT(AttemptEnded, (), (attempt, verdict, plan))
BOOST_DESCRIBE_STRUCT(NodeSilent, (), (node_rank, host, silence, limit))
BOOST_DESCRIBE_STRUCT(NodeAnswersAgain, (), (node_rank, host))
BOOST_DESCRIBE_STRUCT(NodeLost, (), (host, how))
BOOST_DESCRIBE_STRUCT(NodeRefused, (), (cause))
BOOST_DESCRIBE_STRUCT(NodeSetAside, (), (host, why))
BOOST_DESCRIBE_STRUCT(NodesAbsent, (), (nodes))
BOOST_DESCRIBE_STRUCT(ServerMoved, (), (from, host, port))
BOOST_DESCRIBE_STRUCT(NodeRankRepeated, (), (node_rank))
BOOST_DESCRIBE_STRUCT(SoftwareDiffers, (), (warning))
BOOST_DESCRIBE_STRUCT(Stalled, (), (waited, cause, is_reminder))
BOOST_DESCRIBE_STRUCT(BusyRanks, (), (ranks, waited, cause))
BOOST_DESCRIBE_STRUCT(MovesAgain, (), (after))
BOOST_DESCRIBE_STRUCT(Straggler, (), (rank, host, lost, watched, gpu_warning, node_rank))
BOOST_DESCRIBE_STRUCT(BlindSpot, (), (ranks, what))
BOOST_DESCRIBE_STRUCT(RanksOutlast, (), (finished, running, stacks))
BOOST_DESCRIBE_STRUCT(ErrorSwallowed, (), (rank, error, others))
using DebuggingState = Debugging::State;
BOOST_DESCRIBE_ENUM(DebuggingState, wanted, waiting, attached, resumed, gave_up)
BOOST_DESCRIBE_STRUCT(Debugging, (),
                      (state, rank, host, place, is_post_mortem, framework_timeout, patience,
                       is_reminder))
BOOST_DESCRIBE_STRUCT(AttemptBegan, (), (attempt, run, job_started_at, at, nodes, ranks, hosts))
BOOST_DESCRIBE_STRUCT(StoodStill, (), (waited))
BOOST_DESCRIBE_STRUCT(Usage, (), (step_time, memory, gpu_memory))
BOOST_DESCRIBE_STRUCT(GpuWarning, (), (node_rank, host, text))
using ResumedSource = Resumed::Source;
BOOST_DESCRIBE_ENUM(ResumedSource, memory, copy, disk)
BOOST_DESCRIBE_STRUCT(Resumed, (), (step, source, reached, age))
}  // namespace job_event

namespace inspection {
BOOST_DESCRIBE_STRUCT(Measure, (), (window))
BOOST_DESCRIBE_STRUCT(Profile, (), (length))
BOOST_DESCRIBE_STRUCT(Attach, (), (rows, columns))
BOOST_DESCRIBE_STRUCT(Keys, (), (bytes))
BOOST_DESCRIBE_STRUCT(Expect, (), (nodes))
BOOST_DESCRIBE_STRUCT(RankFigures, (),
                      (rank, host, is_alive, is_in_debugger, step_time, counts_collectives,
                       waiting_percent, doing, cpu_percent, memory, gpu_percent, gpu_memory))
BOOST_DESCRIBE_STRUCT(Figures, (), (ranks))
BOOST_DESCRIBE_STRUCT(Slice, (), (function, from, length))
BOOST_DESCRIBE_STRUCT(Function, (), (name, is_collective))
BOOST_DESCRIBE_STRUCT(Place, (), (name, time))
BOOST_DESCRIBE_STRUCT(Track, (), (rank, name, functions, slices, places))
BOOST_DESCRIBE_STRUCT(Attached, (), (host))
BOOST_DESCRIBE_STRUCT(Screen, (), (bytes))
BOOST_DESCRIBE_STRUCT(Done, (), (problem))
BOOST_DESCRIBE_STRUCT(Viewer, (), (link, caller))
BOOST_DESCRIBE_STRUCT(Ask, (), (viewer, rank, request))
BOOST_DESCRIBE_STRUCT(Tell, (), (viewer, answer))
}  // namespace inspection

namespace protocol {

BOOST_DESCRIBE_STRUCT(NodeRange, (), (min, max))
BOOST_DESCRIBE_STRUCT(Timeouts, (), (join, last_call, node, shutdown, teardown, stall_warn, stall))
BOOST_DESCRIBE_STRUCT(Proofs, (), (of_home, of_munge, of_job))
BOOST_DESCRIBE_STRUCT(Software, (), (name, version))
BOOST_DESCRIBE_STRUCT(Contact, (),
                      (dialed_address, advertised_address, addresses, store_port, probe_port,
                       vote_port))
BOOST_DESCRIBE_STRUCT(JobTerms, (), (nodes, program, policy, timeouts, post_mortem))
BOOST_DESCRIBE_STRUCT(Join, (),
                      (token, id, store_secret, proofs, host, contact, terms, node_rank,
                       node_rank_is_hint, workers, gpus, role, console_rank, wall_clock, waited,
                       hosts_server, seeking_rival, is_searching, fault, run, resume_state, unfit,
                       vote_secret, is_herald, found_gone))
BOOST_DESCRIBE_STRUCT(RestartPolicy, (), (max_restarts, fatal_codes))
BOOST_DESCRIBE_STRUCT(ResumeState, (),
                      (attempt, is_over, restarts, running_for, attempt_for, held, earlier))
BOOST_DESCRIBE_STRUCT(Abort, (), (cause))
BOOST_DESCRIBE_STRUCT(Cleared, (), (store_port, probe_port, unfit))
BOOST_DESCRIBE_STRUCT(Restart, (), (run, attempt, restarts, verdict, plan, is_late))
BOOST_DESCRIBE_STRUCT(ConsoleLead, (), (is_yours))
BOOST_DESCRIBE_STRUCT(Alarm, (), (settle))
BOOST_DESCRIBE_STRUCT(Evidence, (), (workers))
BOOST_DESCRIBE_STRUCT(Fault, (), (cause))
BOOST_DESCRIBE_STRUCT(Finished, (), (ranks, logged))
BOOST_DESCRIBE_STRUCT(ShutdownFailures, (), (causes))
BOOST_DESCRIBE_STRUCT(Stop, (), (signal))
BOOST_DESCRIBE_STRUCT(Lookup, (), (rank, key))
BOOST_DESCRIBE_STRUCT(Waiting, (), (status, run, server_node, is_spare))
BOOST_DESCRIBE_STRUCT(Peer, (), (node_rank, host, address, port))
BOOST_DESCRIBE_STRUCT(GpuShare, (), (positions, workers_wanting))
BOOST_DESCRIBE_STRUCT(NodeRun, (), (nodes, workers))
BOOST_DESCRIBE_STRUCT(Assignment, (),
                      (run, attempt, restarts, node_rank, node_count, first_rank, workers,
                       world_size, role_first_rank, role_world_size, master_address, master_port,
                       store_secret, own_address, gpu_share, server_node, neighbour,
                       neighbour_addresses, layout, shares_machine))
BOOST_DESCRIBE_STRUCT(Gather, (), (settle, verdict_within))
BOOST_DESCRIBE_STRUCT(Notice, (), (event))
BOOST_DESCRIBE_STRUCT(Standstill, (), (ranks))
BOOST_DESCRIBE_STRUCT(NodeSnapshot, (), (round, addresses, ranks, lags, store_waits))
BOOST_DESCRIBE_STRUCT(Pace, (), (interval, waited, gpu_warnings))
BOOST_DESCRIBE_STRUCT(Survey, (), (round, debug_ranks))
BOOST_DESCRIBE_STRUCT(StackReport, (), (lines))
BOOST_DESCRIBE_STRUCT(Posting, (), (rank, key, value))
BOOST_DESCRIBE_STRUCT(Relay, (), (signal))
BOOST_DESCRIBE_STRUCT(Drain, (), (signal))

BOOST_DESCRIBE_STRUCT(Voter, (), (id, host, address, port))
BOOST_DESCRIBE_STRUCT(JobProgress, (),
                      (attempt, restarts, node_count, world_size, server_rank, running_for,
                       attempt_for, lost, is_home_shared, earlier))
BOOST_DESCRIBE_STRUCT(Roster, (), (epoch, changes, secret, server, voters, former, progress))
BOOST_DESCRIBE_STRUCT(Recorded, (), (epoch))
BOOST_DESCRIBE_STRUCT(Inquiry, (), (voter))
BOOST_DESCRIBE_STRUCT(Departed, (), (id))
BOOST_DESCRIBE_STRUCT(Resigned, (), (cause))
BOOST_DESCRIBE_STRUCT(Referral, (), (address, port))
using CanvassPurpose = Canvass::Purpose;
BOOST_DESCRIBE_ENUM(CanvassPurpose, search, trial, vote, victory)
BOOST_DESCRIBE_STRUCT(Canvass, (), (purpose, from, term, held, signature))
BOOST_DESCRIBE_STRUCT(Ballot, (),
                      (from, to, purpose, term, is_granted, is_server, newer, signature))

BOOST_DESCRIBE_ENUM(Blame, unknown, own_fault, lost_peer, timed_out, mismatch)
BOOST_DESCRIBE_STRUCT(Hello, (),
                      (rank, pid, answers_questions, tells_progress, stack_signal, in_background,
                       stdin_pipe))
BOOST_DESCRIBE_STRUCT(Pulse, (),
                      (moves, may_be_waiting, is_waiting, waited, polls_lock, thread, step_time,
                       collectives, doing))
BOOST_DESCRIBE_STRUCT(RecentCollectives::Call, (), (name, age))
BOOST_DESCRIBE_STRUCT(RecentCollectives, (), (calls))
BOOST_DESCRIBE_STRUCT(Breakpoint, (),
                      (rank, pid, place, is_post_mortem, takes_interrupt, framework_timeout))
BOOST_DESCRIBE_STRUCT(Terminal, (), (path))
BOOST_DESCRIBE_STRUCT(Conclusion, (), (text, failure))
BOOST_DESCRIBE_STRUCT(WorkerError, (),
                      (summary, lines, earlier, blame, exit_code, advice, is_exit, is_on_stderr,
                       is_probe, is_only_child))
BOOST_DESCRIBE_STRUCT(EarlyPosition, (), (position))
BOOST_DESCRIBE_STRUCT(Failing, (), (error, position_follows))
BOOST_DESCRIBE_STRUCT(Answer, (), (in_flight, caught, has_left_group, swallows_sigterm))

namespace {

using namespace wire;

// In the order of the variants' alternatives.
constexpr auto message_types = std::to_array<std::string_view>({"join",
                                                                "alarm",
                                                                "evidence",
                                                                "fault",
                                                                "finished",
                                                                "stop",
                                                                "lookup",
                                                                "bye",
                                                                "waiting",
                                                                "assignment",
                                                                "gather",
                                                                "notice",
                                                                "verdict",
                                                                "heartbeat",
                                                                "posting",
                                                                "relay",
                                                                "ready",
                                                                "start",
                                                                "standstill",
                                                                "node_snapshot",
                                                                "pace",
                                                                "wants_stacks",
                                                                "survey",
                                                                "stack_report",
                                                                "abort",
                                                                "cleared",
                                                                "restart",
                                                                "console_lead",
                                                                "shutdown_failures",
                                                                "software",
                                                                "missing_output",
                                                                "ask",
                                                                "tell",
                                                                "roster",
                                                                "recorded",
                                                                "inquiry",
                                                                "departed",
                                                                "resigned",
                                                                "referral",
                                                                "canvass",
                                                                "ballot",
                                                                "drain"});
constexpr auto worker_message_types = std::to_array<std::string_view>(
    {"hello", "failing", "leaving", "question", "answer", "lookup", "posting", "poll", "pulse",
     "look", "position", "conclusion", "early_position", "software", "first_step", "recall",
     "recent_collectives", "breakpoint", "terminal"});
static_assert(message_types.size() == std::variant_size_v<Message>);
static_assert(worker_message_types.size() == std::variant_size_v<WorkerMessage>);

// These are passed on inside other messages, which must still fit a frame.
template <class Variant>
Variant with_size_checked(Variant message) {
  const auto* const posting = std::get_if<Posting>(&message);
  const auto* const lookup = std::get_if<Lookup>(&message);
  if ((posting && posting->key.size() > max_posting_key_bytes) ||
      (lookup && lookup->key.size() > max_posting_key_bytes)) {
    throw ProtocolError("a key is too long");
  }
  if (posting && posting->value && posting->value->size() > max_posting_hex_bytes) {
    throw ProtocolError("a value is too long");
  }
  return message;
}

}  // namespace

VersionMismatch::VersionMismatch(int peer_version, int own_version, bool peer_is_joining)
    : ProtocolError(
          fmt::format("it speaks protocol version {}, not {}", peer_version, own_version)),
      theirs_(peer_version),
      is_join_(peer_is_joining) {}

std::string encode(const Envelope& envelope) {
  return frame(encode_variant({{"job", envelope.job_id}, {"attempt", envelope.attempt}},
                              envelope.message, message_types, version));
}

std::string encode(const WorkerMessage& message) {
  return frame(encode_variant(Json::object(), message, worker_message_types));
}

Envelope decode_envelope(std::string_view payload) {
  return with_document(payload, [](const Json& document) {
    Envelope envelope{
        .message = with_size_checked(decode_variant<Message>(document, message_types, version))};
    read(document.at("job"), envelope.job_id);
    read(document.at("attempt"), envelope.attempt);
    return envelope;
  });
}

WorkerMessage decode_worker_message(std::string_view payload) {
  return with_document(payload, [](const Json& document) {
    return with_size_checked(decode_variant<WorkerMessage>(document, worker_message_types));
  });
}

std::string_view name_of(CauseKind kind) { return boost::describe::enum_to_string(kind, ""); }

}  // namespace protocol
}  // namespace ddprun
