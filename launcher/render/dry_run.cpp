#include "launcher/render/dry_run.hpp"

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "agent/accelerators/vendor.hpp"
#include "agent/core/node_setup.hpp"
#include "agent/network/interface_choice.hpp"
#include "launcher/options/flags.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/coordinator/admission.hpp"

namespace ddprun {
namespace {

using Hosting = RendezvousConfig::Hosting;

class Table {
 public:
  Table() { add("SETTING", "VALUE", "FROM"); }

  void add(std::string_view name, const std::string& value, const std::string& source) {
    constexpr std::size_t longest_value = 4000;
    shown_.emplace(name);
    text_ += fmt::format("{:<18}  {:<22}  {}\n", name, source.empty() ? "default" : source,
                         printable(value, longest_value));
  }

  // An option's resolved value. Another option may have implied it.
  void add(std::string_view name, const std::string& value, const OptionText& option,
           const OptionText& implied_by = {}) {
    add(name, value, (option.is_given() ? option : implied_by).setting().source);
  }

  void add_variable(const char* name, const std::string& otherwise) {
    const std::optional<std::string> value = environment_variable(name);
    add(name, value.value_or(otherwise), std::string(value ? "environment" : ""));
  }

  // The options that mean just what they say.
  void add_the_rest(JobSpec spec) {
    spec.dry_run = spec.is_check = {};
    spec.master_address = {};
    spec.master_port = {};
    for (const auto& [flag, setting] : given_options(spec)) {
      const std::string state = parse_number<int>(setting.value) == 0 ? "off" : "on";
      if (!shown_.contains(flag->name))
        add(flag->name, flag->is_switch() ? state : setting.value, setting.source);
    }
  }

  const std::string& text() const { return text_; }

 private:
  std::set<std::string, std::less<>> shown_;
  std::string text_;
};

std::string server_text(const RendezvousConfig& rendezvous) {
  switch (rendezvous.hosting) {
    case Hosting::alone: return "none; one node meets nobody";
    case Hosting::appointed:
    case Hosting::always: return rendezvous.endpoint.text() + ", hosted here";
    case Hosting::if_local: return rendezvous.endpoint.text() + ", hosted by its owner";
    case Hosting::elsewhere: return rendezvous.endpoint.text() + ", hosted elsewhere";
  }
  return {};
}

void add_site(Table& table, const JobSpec& spec) {
  if (spec.site) table.add("site", *spec.site, spec.site);
  if (spec.status_file) table.add("verdict file", spec.status_file->path, spec.site);
}

void add_meeting(Table& table, const JobSpec& spec, const RunPlan& plan) {
  const AgentConfig& config = plan.agent;
  const RendezvousConfig& rendezvous = config.rendezvous;
  const bool is_alone = rendezvous.hosting == Hosting::alone;
  table.add("nnodes", node_range_text(config.nodes), spec.nodes, spec.standalone);
  const std::string unranked = is_alone ? "0" : "chosen when the nodes meet";
  table.add("node-rank", config.node_rank ? std::to_string(*config.node_rank) : unranked,
            spec.node_rank, spec.wished_rank);
  table.add("rdzv-backend", config.node_rank_is_hint ? "c10d" : "static", spec.backend,
            spec.standalone);
  table.add("rdzv-endpoint", server_text(rendezvous), is_alone ? "" : plan.endpoint_source);
  table.add("master-port",
            rendezvous.fixed_master_port ? std::to_string(rendezvous.endpoint.port) : "a free one",
            rendezvous.fixed_master_port ? plan.endpoint_source : "");
  const bool is_random = !spec.job_id && rendezvous.job_id != "none";
  table.add("rdzv-id", is_random ? "random" : rendezvous.job_id, spec.job_id);
  table.add("store", word_for(config.store, store_hosts), spec.store);
  table.add_variable(gloo_variable, is_alone ? "unset" : "the one that reaches the peers");
  table.add_variable(nccl_variable, is_alone ? "unset" : "unset, unless NCCL would go wrong");
}

void add_workers(Table& table, const JobSpec& spec, const AgentConfig& config,
                 const VisibleGpus& gpus, const NodePlan& node) {
  table.add("nproc-per-node", std::to_string(node.assignment.workers), spec.workers);
  table.add(
      "device", word_for(config.device, devices),
      (config.device == *spec.device ? spec.device.setting() : spec.workers.setting()).source);
  table.add("gpu-visibility", word_for(config.gpu_visibility, gpu_visibilities),
            config.gpu_visibility == *spec.gpu_visibility
                ? spec.gpu_visibility.setting().source
                : spec.virtual_local_rank.setting().source);
  for (std::size_t worker = 0; worker < node.pins.size(); ++worker) {
    const bool is_bound = worker < node.cpus.size() && !node.cpus[worker].empty();
    table.add(fmt::format("local rank {}", worker),
              "GPU " + node.pins[worker].gpu.entry +
                  (is_bound ? ", " + rank_list(node.cpus[worker], "CPU") : ""),
              gpus.inherited ? gpu_vendor().visibility_variable() : "the driver");
  }
}

void add_timeouts(Table& table, const JobSpec& spec, const protocol::Timeouts& timeouts) {
  using protocol::Timeouts;
  const auto add = [&](const char* name, Duration Timeouts::* timeout, const OptionText& option) {
    const bool is_usual = timeouts.*timeout == Timeouts().*timeout;
    table.add(name, duration_text(timeouts.*timeout), option,
              is_usual ? option : spec.rendezvous_conf);
  };
  add("join-timeout", &Timeouts::join, spec.join_timeout);
  add("node-timeout", &Timeouts::node, spec.node_timeout);
  add("shutdown-timeout", &Timeouts::shutdown, spec.shutdown_timeout);
  add("teardown-timeout", &Timeouts::teardown, spec.teardown_timeout);
}

void add_command(Table& table, const Program& program) {
  std::vector<std::string> words = program.invocation;
  if (words.empty()) return;
  const bool by_variable =
      words.size() > 1 && !environment_variable("PYTHON_EXEC").value_or("").empty();
  words.front() = program.path;
  if (!program.local_rank_flag.empty()) words.push_back(program.local_rank_flag + "=N");
  words.insert(words.end(), program.arguments.begin(), program.arguments.end());
  table.add("command", shell_words(words), by_variable ? "PROGRAM, PYTHON_EXEC" : "PROGRAM");
}

}  // namespace

std::string shell_words(std::vector<std::string> words) {
  for (std::string& word : words) {
    const bool is_plain = !word.empty() && std::ranges::all_of(word, [](unsigned char letter) {
      return std::isalnum(letter) != 0 ||
             contains("@%+=:,./-_", std::string(1, static_cast<char>(letter)));
    });
    if (!is_plain) word = "'" + replaced(word, "'", "'\\''") + "'";
  }
  return join(words, " ");
}

std::string dry_run_of_hosts(const JobSpec& spec, const RunPlan& plan,
                             const std::vector<std::string>& hosts, const std::string& source) {
  Table table;
  table.add("command", shell_words(spec.program), "PROGRAM");
  add_site(table, spec);
  table.add("nnodes", node_range_text(plan.agent.nodes), spec.nodes);
  for (std::size_t node = 0; node < hosts.size(); ++node)
    table.add(fmt::format("node {}", node), hosts[node], source);
  table.add_the_rest(spec);
  return table.text();
}

DryRun dry_run(const JobSpec& spec, const RunPlan& plan) {
  const AgentConfig& config = plan.agent;
  const VisibleGpus gpus = survey_gpus(config);
  const protocol::Join join = make_join(config, gpus);
  const int workers = join.workers.value_or(static_cast<int>(join.gpus.size()));
  const NodeSetup setup = set_up_node(config, gpus, {.workers = workers});

  Table table;
  add_command(table, config.program);
  add_site(table, spec);
  add_meeting(table, spec, plan);
  add_workers(table, spec, config, gpus, setup.plan);
  add_timeouts(table, spec, config.timeouts);
  table.add("label", word_for(config.output.label, label_modes), spec.label);
  table.add_the_rest(spec);

  std::string text = table.text();
  const auto remark = [&](const std::string& words) {
    text += "ddprun: " + printable(words) + "\n";
  };
  for (const std::string& note : config.notes) remark(note);
  for (const std::string& warning : gpus.warnings) remark("warning: " + warning);
  for (const std::string& note : setup.notes) remark(note);
  std::optional<Cause> fault = join.fault ? join.fault : setup.fault;
  for (const GpuPin& pin : setup.plan.pins) {
    const std::optional<GpuFault> obstacle = lasting_obstacle(pin.gpu);
    if (obstacle && !fault && config.refuses_faulty_gpus)
      fault = unfit_node_cause(config.host, *obstacle);
  }
  if (!fault) return {text};
  remark(fmt::format("the job would fail: {}; {}", fault->summary, fault->advice));
  return {text, fault->exit_code};
}

}  // namespace ddprun
