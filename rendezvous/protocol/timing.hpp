#pragma once

#include <algorithm>

#include "rendezvous/base/time.hpp"

// The waits that agents and the coordinator both count on.
namespace ddprun::timing {

// By then every agent that can reach a server that has come back has done so.
inline constexpr Duration redial = 1s;
// A live agent redials at once, so a connection that stays closed this long means a lost node.
inline constexpr Duration reconnect = 2s;
// The same, once workers have failed too.
inline constexpr Duration reconnect_after_failure = 500ms;
// How long a node or the server may take to react to a failure before it counts as silent.
inline constexpr Duration answer = 2s;
// The longest that an agent lets busy workers run on before it records their state.
inline constexpr Duration longest_settling = 500ms;
// How long the server stays after a failed rendezvous, to tell late nodes why it failed.
inline constexpr Duration tell_latecomers = 3s;
// How far apart a scheduler's signals to the processes of one job may arrive.
inline constexpr Duration scheduler_spread = 300ms;

// Shorter waits are not reported to the user.
inline constexpr Duration quiet_wait = 250ms;
// How long a reader that takes nothing can keep ddprun from exiting after a failure.
inline constexpr Duration blocked_reader = 30s;
// How long any output can hold up a verdict, or the exit after a signal.
inline constexpr Duration blocked_output = 2s;
// How long a file system may leave a call unanswered before ddprun does without it.
inline constexpr Duration file_system = 10s;

// How long SIGKILL gets to work before a process is given up on.
inline constexpr Duration unkillable = 5s;

// How long an agent waits for a worker's position, and for a debugger's account of its stack.
inline constexpr Duration position = 1500ms;
inline constexpr Duration debugger = 3s;
// How long the server waits for snapshots, and a user for stacks, which may queue.
inline constexpr Duration survey = position + answer;
inline constexpr Duration picture = 4 * survey + debugger;

// How long a node's word that a rank is in the debugger holds, unless it is repeated.
inline constexpr Duration debugging_lease = 15s;

// How often a node that has lost its embedded server calls the voters, and a new server calls the
// job's endpoint.
inline constexpr Duration search = 100ms;
// How long such a call may take.
inline constexpr Duration call = 2s;
// How long a new server at a job's endpoint listens for that call before it starts a job itself.
inline constexpr Duration listen_for_job = 4 * search;

// The same pause for nodes that do not vote, which may be thousands.
inline Duration search_by_others(int nodes) { return std::max<Duration>(search, nodes * 200us); }

// By then every node that can reach a newly elected server has found it.
inline Duration find_new_server(int nodes) { return call + 2s + 8 * search_by_others(nodes); }

inline Duration progress_poll(Duration stall_threshold) {
  return std::clamp<Duration>(stall_threshold / 30, 50ms, 2s);
}

inline Duration heartbeat(Duration node_timeout) {
  return std::clamp<Duration>(node_timeout / 4, 10ms, 2s);
}

inline Duration silence_warning(Duration node_timeout) {
  return std::min<Duration>(15s, node_timeout * 2 / 3);
}

}  // namespace ddprun::timing
