#pragma once

// The phases of a job at the rendezvous server. Each is a class that holds only what exists in that
// phase.
//
//   Assembling -> Attempt <-> Recovering
//        \-----------+-----------+-------> Ended
//
// A server that was elected begins in TakingOver, which leads to Recovering or Ended.

#include <string>
#include <utility>
#include <variant>

#include "rendezvous/coordinator/assembling.hpp"
#include "rendezvous/coordinator/attempt.hpp"
#include "rendezvous/coordinator/electorate.hpp"
#include "rendezvous/coordinator/ended.hpp"
#include "rendezvous/coordinator/recovering.hpp"
#include "rendezvous/coordinator/taking_over.hpp"

namespace ddprun::coordinator {

// A job's state, and the phase that it is in. The phases refer to the state, so it never moves.
struct Job : JobState {
  Job(std::string job_id, bool is_standalone, TimePoint wary_until)
      : JobState{std::move(job_id), is_standalone, wary_until} {}

  // Null in any other phase.
  template <class Phase>
  Phase* in() {
    return std::get_if<Phase>(&phase);
  }
  template <class Phase>
  bool is_in() const {
    return std::holds_alternative<Phase>(phase);
  }

  // Changes phase, if there is a transition.
  void go(Transition transition);
  // Ends a job that has started, whatever its budget.
  void abort(Cause cause);
  // Sends a node the job's current state. Safe to repeat after a reconnection.
  void send_status(const Member& member) const;

  bool has_failed() const { return is_in<Attempt>() && std::get<Attempt>(phase).has_failed(); }
  bool is_over() const { return is_in<Ended>() && has_started(); }
  // When every node falls silent at once, it is the server that is cut off.
  bool hears_nobody() const;

  Electorate electorate{*this};
  std::variant<Assembling, Attempt, Recovering, Ended, TakingOver> phase{
      std::in_place_type<Assembling>, *this};
};

}  // namespace ddprun::coordinator
