#include "agent/workers/broadcast_watch.hpp"

#include <algorithm>

namespace ddprun {
namespace {

// Long enough for a stop to go to the server and come back as a verdict.
constexpr Duration same_signal = 5s;

}  // namespace

void BroadcastWatch::note_keepers_signal(int signal) {
  const auto question = std::ranges::find(questions_, signal, &Question::signal);
  if (question == questions_.end()) {
    unclaimed_[signal] = Clock::now();
  } else {
    settle(question, true);
  }
}

void BroadcastWatch::ask(int signal, std::function<void(bool)> answer) {
  const auto seen = unclaimed_.extract(signal);
  const bool was_broadcast = !seen.empty() && Clock::now() - seen.mapped() < same_signal;
  if (was_broadcast || delay_ == 0s) {
    answer(was_broadcast);
    return;
  }
  const auto question = questions_.emplace(questions_.end(), loop_);
  question->signal = signal;
  question->answer = std::move(answer);
  question->deadline.after(delay_, [this, question] { settle(question, false); });
}

void BroadcastWatch::settle(std::list<Question>::iterator question, bool was_broadcast) {
  const std::function<void(bool)> answer = std::move(question->answer);
  questions_.erase(question);
  answer(was_broadcast);
}

}  // namespace ddprun
