#include "agent/lifecycle/step_text.hpp"

#include <fmt/core.h>

#include "rendezvous/base/text.hpp"
#include "rendezvous/base/trace.hpp"

namespace ddprun::lifecycle {

std::string cause_text(const Event& event) {
  if (const auto* const received = std::get_if<Received>(&event))
    return is_routine(received->message) ? "" : "Received " + type_name(received->message);
  if (const auto* const observed = std::get_if<Observed>(&event))
    return is_routine(observed->message) ? "" : "Observed " + type_name(observed->message);
  if (const auto* const answered = std::get_if<Answered>(&event))
    return answered->ballot ? "Answered by " + answered->voter.host : "";
  return std::holds_alternative<Tick>(event) ? "" : type_name(event);
}

std::string step_text(const std::string& cause, const std::vector<Action>& actions,
                      const phase::Any& phase) {
  std::vector<std::string> names;
  for (const Action& action : actions) {
    const auto* const send = std::get_if<Send>(&action);
    if (send == nullptr) {
      names.push_back(type_name(action));
    } else if (!is_routine(send->message)) {
      names.push_back("Send " + type_name(send->message));
    }
  }
  if (cause.empty() && names.empty()) return {};
  return fmt::format("{} -> {}; now {}", cause.empty() ? "a deadline" : cause,
                     names.empty() ? "nothing" : join(names, ", "), type_name(phase));
}

}  // namespace ddprun::lifecycle
