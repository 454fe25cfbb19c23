#include "launcher/backends/run_node.hpp"

#include <utility>

#include "launcher/render/event_text.hpp"
#include "launcher/render/node_event_text.hpp"

namespace ddprun {

int run_node(const AgentConfig& config, JobHistory heading, HistoryRecorder::Places places,
             const PlanEpilogue& plan_epilogue) {
  places.in_log_directory = !config.output.log_dir.empty();
  HistoryRecorder recorder(std::move(heading), recorded_text, std::move(places));
  const Verdict verdict = run_agent(config, {event_text, node_event_text, plan_epilogue}, recorder);
  recorder.flush();
  return verdict.exit_code();
}

}  // namespace ddprun
