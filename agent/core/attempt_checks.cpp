#include "agent/core/attempt_checks.hpp"

#include <utility>

#include <fmt/core.h>

#include "agent/core/node_setup.hpp"
#include "agent/core/site_check.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

constexpr Duration site_check_time = 5min;

}  // namespace

AttemptChecks::AttemptChecks(net::EventLoop& loop, const AgentConfig& config,
                             const protocol::Assignment& assignment, HealthMonitor& health,
                             Gpus gpus, Handlers handlers)
    : host_(config.host),
      handlers_(std::move(handlers)),
      health_(loop, health, Clock::now() - gpus.listed_at < 5s, config.driver_patience(),
              {[this](const std::string& text) {
                 handlers_.on_waiting(fmt::format("on {}, {}", host_, text));
               },
               std::bind_front(&AttemptChecks::on_health, this)}),
      network_(loop, config, assignment, gpus.are_assigned,
               std::bind_front(&AttemptChecks::on_network, this)) {
  if (!config.health_command.empty()) {
    ++unfinished_;
    net::run_in_background(
        loop, lifetime_,
        std::bind_front(run_site_check, config.health_command, site_check_time, lifetime_.watch()),
        [this](const std::optional<GpuFault>& veto) { on_health({}, veto); });
  }
  if (assignment.node_count == 1) return;
  // For each attempt, since a script may be edited while its job runs.
  ++unfinished_;
  net::run_within(loop, lifetime_, timing::blocked_output,
                  std::bind_front(identify_script, config.program), [this](const auto& script) {
                    if (script && *script) handlers_.on_script(**script);
                    finish_one(std::nullopt);
                  });
}

void AttemptChecks::on_health(const std::vector<GpuFault>& warnings,
                              const std::optional<GpuFault>& obstacle) {
  for (const GpuFault& fault : warnings)
    handlers_.on_notes({fmt::format("warning: on {}, {}", host_, fault.with_advice())});
  finish_one(obstacle ? std::optional(unfit_node_cause(host_, *obstacle)) : std::nullopt);
}

void AttemptChecks::on_network(NetworkCheck::Result result) {
  handlers_.on_notes(result.notes);
  handlers_.on_variables(result.variables);
  finish_one(std::move(result.fault));
}

void AttemptChecks::finish_one(std::optional<Cause> fault) {
  const Handlers handlers = handlers_;
  if (fault) {
    handlers.on_fault(std::move(*fault));
  } else if (--unfinished_ == 0) {
    handlers.on_passed();
  }
}

}  // namespace ddprun
