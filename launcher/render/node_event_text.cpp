#include "launcher/render/node_event_text.hpp"

#include <variant>

#include <fmt/core.h>

#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

std::string node_event_text(const NodeEvent& event, const std::string& host) {
  using namespace node_event;
  const auto words = Overloaded{
      [](const Waiting& wait) {
        if (!wait.waited) return wait.status;
        return fmt::format("{} ({} of {})", wait.status, duration_text(*wait.waited),
                           duration_text(wait.limit));
      },
      [](const ServerSilent& server) {
        return fmt::format(
            "the rendezvous server has been silent for {}; it counts as lost after {} "
            "(--node-timeout)",
            duration_text(server.silence), duration_text(server.limit));
      },
      [](ServerAway) -> std::string {
        return "the rendezvous server is away; the job goes on, but its nodes cannot tell each "
               "other of a failure";
      },
      [](ServerAnswersAgain) -> std::string { return "the rendezvous server answers again"; },
      [&](const AwaitingServer& wait) {
        return fmt::format("{}; {} waits up to {} for the rendezvous server, to rejoin the job",
                           wait.cause.headline, host, duration_text(wait.limit));
      },
      [&](JudgedAlone) {
        return "the rendezvous server is away, so this verdict covers only " + host;
      },
      [&](LeftBehind) {
        return fmt::format("the job has gone on without {}, which ends its workers and rejoins",
                           host);
      },
      [&](SpareStopped) { return host + " was a spare, so the stop concerns no other node"; },
      [&](const AwaitingWorkers& wait) {
        return fmt::format("{}waiting up to {} for workers to end on {}{}",
                           wait.stop ? wait.stop->summary + "; " : "", duration_text(wait.grace),
                           host, wait.was_interrupted ? "; press Ctrl-C again to kill them" : "");
      },
      [&](const GraceOver& over) {
        return fmt::format("workers on {} did not end within {} ({}); killing them", host,
                           duration_text(over.grace),
                           over.after_failure ? "--teardown-timeout" : "--shutdown-timeout");
      },
      [&](GraceExtended) {
        return fmt::format("the workers on {} may run on while Slurm's GraceTime lasts", host);
      },
      [](KeeperSilent) -> std::string {
        return "the keeper process does not answer; some of the job's processes may be left";
      },
      [&](const Unkillable& left) {
        return fmt::format("{} on {} could not be killed within {}; it may still hold a GPU",
                           left.process, host, duration_text(timing::unkillable));
      },
  };
  return std::visit(words, event);
}

}  // namespace ddprun
