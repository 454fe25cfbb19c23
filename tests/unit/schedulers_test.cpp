#include <csignal>
#include <map>

#include <fmt/core.h>

#include "catch.hpp"
#include "launcher/backends/allocation_plan.hpp"
#include "launcher/backends/call_back.hpp"
#include "launcher/options/parser.hpp"
#include "launcher/options/usage_error.hpp"
#include "launcher/plan/site_plan.hpp"
#include "launcher/render/status_file.hpp"
#include "launcher/sites/sites.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::test {
namespace {

// A machine that has just these variables, files and answers of tools.
struct Somewhere {
  using Texts = std::map<std::string, std::string>;

  Texts variables;
  Texts files;
  Texts tools;
  std::string host = "here";

  Surroundings surroundings() const {
    const auto in = [](const Texts& texts, const std::string& key) {
      return texts.contains(key) ? std::optional(texts.at(key)) : std::nullopt;
    };
    const auto folder = [files = files](const std::string& path) {
      std::vector<std::string> names;
      for (const auto& [name, text] : files) {
        if (name.starts_with(path + "/")) names.push_back(name.substr(path.size() + 1));
      }
      return names;
    };
    return {[in, *this](const char* name) { return in(variables, name); },
            [in, *this](const Setting& path) { return in(files, path.value); },
            folder,
            [in, *this](const auto& words) { return in(tools, join(words, " ")); },
            host,
            "1000"};
  }

  Somewhere with(Texts more) const {
    Somewhere other = *this;
    more.merge(other.variables);
    other.variables = std::move(more);
    return other;
  }

  Site site() const { return find_site(surroundings()).value_or(Site{.name = {"nowhere"}}); }

  JobSpec placed(const std::string& words) const {
    JobSpec spec = parse_command_line(split(words, ' '), surroundings().variable);
    adopt_site(spec, site());
    take_sites_place(spec, site());
    return spec;
  }

  // "RANK of NODES at ENDPOINT", or the error.
  std::string meeting(const std::string& options = "") const {
    try {
      const ReadVariable read = surroundings().variable;
      JobSpec spec = parse_command_line(split(trim(options + " /bin/true"), ' '), read);
      take_sites_place(spec, site());
      const AgentConfig config = plan_run(spec, {}, read).agent;
      if (config.nodes.max == 1) return "alone";
      return fmt::format("{} of {} at {}", config.node_rank.value_or(-1), config.nodes.max,
                         config.rendezvous.endpoint.host);
    } catch (const UsageError& error) {
      return error.what();
    }
  }

  // Each node with its tool, or the error.
  std::string nodes() const {
    try {
      std::vector<std::string> nodes;
      for (const Allocation::Node& node : site().allocation().nodes)
        nodes.push_back(node.host + ":" + join(node.tool, " "));
      return join(nodes, "; ");
    } catch (const UsageError& error) {
      return error.what();
    }
  }
};

Somewhere in_pbs_script(const std::string& file) {
  return {{{"PBS_JOBID", "7.head"},
           {"PBS_ENVIRONMENT", "PBS_BATCH"},
           {"PBS_TASKNUM", "1"},
           {"PBS_NODEFILE", "/aux/7"}},
          {{"/aux/7", file}}};
}

Somewhere in_indexed_job() {
  return {.variables = {{"JOB_COMPLETION_INDEX", "12"}},
          .files = {{"/etc/hosts",
                     "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n"
                     "10.0.0.9\tset-w-0-12.set.ml.svc.cluster.local\tset-w-0-12\n"}},
          .host = "set-w-0-12"};
}

Somewhere in_flux_task() {
  return {.variables = {{"FLUX_URI", "local:///tmp/flux"},
                        {"FLUX_JOB_ID", "ƒ2xyz"},
                        {"FLUX_TASK_RANK", "1"},
                        {"FLUX_JOB_SIZE", "2"},
                        {"FLUX_JOB_NNODES", "2"}},
          .tools = {{"flux hostlist --nth=0 local", "gpu3\n"}}};
}

}  // namespace

TEST_CASE("an Indexed Job's pods meet only if they are given a size") {
  const Somewhere pod = in_indexed_job();
  CHECK(pod.meeting() == "alone");
  CHECK(pod.meeting("--nnodes 16") == "12 of 16 at set-w-0-0.set.ml.svc.cluster.local");
  CHECK(pod.meeting("--nnodes 16 --node-rank 3").starts_with("3 of 16"));
  CHECK(pod.meeting("--nnodes 16 --rdzv-endpoint other") == "12 of 16 at other");
  CHECK(pod.meeting("--nnodes 4").starts_with("JOB_COMPLETION_INDEX is 12, but"));
  CHECK(pod.meeting("--nnodes 4 --max-restarts 1").starts_with("12 of 4 at"));
  CHECK(
      pod.with({{"PET_NNODES", "2"}, {"PET_NODE_RANK", "1"}, {"PET_MASTER_ADDR", "m"}}).meeting() ==
      "1 of 2 at m");
}

TEST_CASE("a pod that cannot name the first one says what it lacks") {
  Somewhere pod = in_indexed_job();
  pod.files.clear();
  CHECK(contains(pod.meeting("--nnodes 16"), "add a headless Service"));
  pod.host = "set-w-0-12.set.ml.svc.lab";
  CHECK(pod.meeting("--nnodes 16") == "12 of 16 at set-w-0-0.set.ml.svc.lab");
  pod.host = "machine-112";
  CHECK(contains(pod.meeting("--nnodes 16"), "hostNetwork"));
}

TEST_CASE("flags for one node win over a site's size") {
  const Somewhere pod{
      {{"LWS_LEADER_ADDRESS", "l-0.l.ml"}, {"LWS_WORKER_INDEX", "1"}, {"LWS_GROUP_SIZE", "2"}}};
  CHECK(pod.meeting() == "1 of 2 at l-0.l.ml");
  for (const char* flags : {"--standalone", "--nnodes 1", "--rdzv-endpoint localhost:0",
                            "--rdzv-endpoint gpu1:0", "--master-port 0"})
    CHECK(pod.meeting(flags) == "alone");
  CHECK(pod.meeting("--nnodes 3").starts_with("--nnodes is 3, but LWS_GROUP_SIZE is only 2"));
  CHECK(contains(pod.with({{"LWS_GROUP_SIZE", "two"}}).meeting(), "LWS_GROUP_SIZE must be"));
  CHECK(contains(pod.with({{"LWS_WORKER_INDEX", ""}}).meeting(), "LWS_WORKER_INDEX is not"));
}

TEST_CASE("the innermost site is chosen") {
  const Somewhere pod = in_indexed_job();
  CHECK(Somewhere().site().name.value == "nowhere");
  CHECK(pod.with({{"SKYPILOT_NODE_RANK", "0"}}).site().name.value == "SkyPilot");
  CHECK(pod.with({{"FLUX_URI", "local:///x"}}).site().name.value == "Flux, in an instance");
  CHECK(in_pbs_script("a").with({{"FLUX_URI", "local:///x"}}).site().name.source == "FLUX_URI");
  CHECK(pod.with({{"SLURM_JOB_ID", "3"}}).site().name.value == "nowhere");
  CHECK(pod.with({{"DDPRUN_ATTEMPT", "0"}}).site().name.value == "nowhere");
  CHECK(Somewhere{{{"JOB_ID", "3"}, {"SGE_ROOT", "/sge"}}}.site().name.value == "nowhere");
}

TEST_CASE("pbsdsh is given each host's first line in the node file") {
  CHECK(in_pbs_script("a.lab\na.lab\nb.lab\nb.lab\nc.lab\na.lab\n").nodes() ==
        "a.lab:; b.lab:pbsdsh -n 2 --; c.lab:pbsdsh -n 4 --");
  CHECK(in_pbs_script("a\r\nb \r\n\r\n").nodes() == "a:; b:pbsdsh -n 1 --");
}

TEST_CASE("a scheduler's host file that is malformed or huge is an error") {
  CHECK(in_pbs_script("\n").nodes() == "PBS_NODEFILE names '/aux/7', which lists no host");
  CHECK(in_pbs_script("a\n\n-V\n").nodes() == "line 3 of /aux/7 must be a host's name, not '-V'");
  CHECK(contains(in_pbs_script(std::string(5000, 'a')).nodes(), "line 1 of /aux/7"));
  CHECK(contains(in_pbs_script(std::string("a\0b", 3)).nodes(), "not UTF-8 text"));
  std::string huge;
  for (int host = 0; host <= 200'000; ++host) huge += fmt::format("n{}\n", host);
  CHECK(contains(in_pbs_script(huge).nodes().substr(0, 200), "hosts"));
}

TEST_CASE("a task under PBS starts no others, and meets them only if it is given a size") {
  const Somewhere under_mpiexec = in_pbs_script("a\nb\n").with({{"PMI_RANK", "1"}});
  CHECK(!under_mpiexec.site().allocation);
  CHECK(under_mpiexec.meeting() == "alone");
  CHECK(under_mpiexec.meeting("--nnodes 2") == "-1 of 2 at a");

  Somewhere task = in_pbs_script("").with({{"PBS_TASKNUM", "40000001"}, {"PBS_NODEFILE", ""}});
  CHECK(contains(task.meeting("--nnodes 2"), "qstat does not name the first node"));
  task.tools = {{"qstat -f 7.head", "Job Id: 7.head\n    exec_host = gp\n\tu01/0*8+gpu02/0*8\n"}};
  CHECK(task.meeting("--nnodes 2") == "-1 of 2 at gpu01");
  task.tools = {{"/opt/pbs/bin/qstat -f 7.head", "    exec_host = gpu02/0+gpu03/0\n"}};
  CHECK(task.meeting("--nnodes 2") == "-1 of 2 at gpu02");
}

TEST_CASE("Grid Engine lists a host once for each of its queues") {
  const Somewhere script{{{"JOB_ID", "5"},
                          {"SGE_ROOT", "/sge"},
                          {"SGE_JOB_SPOOL_DIR", "/spool/a/active_jobs/5.1"},
                          {"PE_HOSTFILE", "/pe"}},
                         {{"/pe", "a 2 x.q@a UNDEFINED\nb 1 x.q@b 0,0:0,1\nb 1 y.q@b <NULL>\n"}}};
  CHECK(script.nodes() == "a:; b:qrsh -inherit -noshell b");
}

TEST_CASE("a Flux instance of the user's own runs one job on each of its ranks") {
  Somewhere script{.variables = {{"FLUX_URI", "local:///tmp/flux"}}};
  CHECK(contains(script.site().allocation().warning, "does not answer"));
  script.tools = {{"flux getattr security.owner", "1000\n"}, {"flux getattr hostlist", "g[8-9]\n"}};
  CHECK(
      script.nodes() ==
      "g8:flux run --verbose --input=/dev/null --nodes=1 --ntasks=1 --exclusive --requires=rank:0 "
      "--setopt=pmi=off; "
      "g9:flux run --verbose --input=/dev/null --nodes=1 --ntasks=1 --exclusive --requires=rank:1 "
      "--setopt=pmi=off");
  const auto relayed = [&](const std::string& version, int node) {
    script.tools["flux getattr version"] = version;
    return script.site().allocation().nodes.at(node).relayed_signals;
  };
  CHECK(relayed("0.72.0\n", 0) == std::vector{SIGTERM, SIGUSR1, SIGUSR2});
  for (const char* version : {"0.73.0\n", "0.100.0-5-gabc\n", "1.0.0\n"})
    CHECK(relayed(version, 0) == std::vector{SIGTERM});
  CHECK(relayed("0.72.0\n", 1).empty());
  CHECK(script.placed("x").last_signal == SIGHUP);
  script.tools["flux getattr security.owner"] = "500\n";
  CHECK(script.nodes().empty());
}

TEST_CASE("the tasks of flux run meet if there is one on each node") {
  CHECK(in_flux_task().meeting() == "1 of 2 at gpu3");
  const Somewhere crowded = in_flux_task().with({{"FLUX_JOB_SIZE", "8"}});
  CHECK(contains(crowded.meeting(), "write flux run -N2 ddprun"));
  CHECK(crowded.meeting("--standalone") == "alone");
}

TEST_CASE("SageMaker's file wins over its variables, and each instance group is a job") {
  Somewhere node{{{"SM_HOSTS", R"(["algo-1","algo-10","algo-2"])"}, {"SM_CURRENT_HOST", "algo-2"}}};
  CHECK(node.meeting() == "2 of 3 at algo-1");
  std::string& file = node.files["/opt/ml/input/config/resourceconfig.json"];
  file = R"({"current_host": "algo-3", "hosts": ["algo-1", "algo-2", "algo-3"],
             "instance_groups": [{"hosts": ["algo-1"]}, {"hosts": ["algo-3", "algo-2"]}]})";
  CHECK(node.meeting() == "1 of 2 at algo-2");
  for (const char* wrong : {"", "[]", R"({"hosts": [1], "current_host": "a"})"}) {
    file = wrong;
    CHECK(contains(node.meeting(), "is not as SageMaker writes it"));
    CHECK(node.meeting("--standalone") == "alone");
  }
  file = std::string(100'000, '[');
  CHECK(contains(node.meeting(), "nested too deeply"));
  file = R"({"hosts": [], "current_host": "a"})";
  CHECK(contains(node.meeting(), "not among the hosts"));
}

TEST_CASE("a verdict is fitted by dropping the top of its evidence, and then its end") {
  const std::string text = "failed\ncause\n    first\n    second\n    last\nadvice\n";
  CHECK(fit_status(text, text.size()) == text);
  CHECK(fit_status(text, text.size() - 1) == "failed\ncause\n    second\n    last\nadvice\n");
  CHECK(fit_status(text, 16) == "failed\ncause...\n");
  CHECK(fit_status("ééééé", 7) == "é...\n");
}

TEST_CASE("a job whose host file is not there runs alone, unless it has or wants more hosts") {
  Somewhere script = in_pbs_script("").with({{"PBS_NODEFILE", "/x"}});
  Allocation unknown = script.site().allocation();
  CHECK(contains(unknown.warning, "only this node"));
  JobSpec spec;
  CHECK(!take_from_allocation(spec, unknown));
  spec.nodes.set({"2", "--nnodes"});
  CHECK_THROWS_AS(take_from_allocation(spec, unknown), UsageError);

  CHECK(script.with({{"PBS_NUM_NODES", "1"}}).site().allocation().warning.empty());
  CHECK(contains(script.with({{"PBS_NUM_NODES", "2"}}).nodes(), "which is not there"));
  script.tools = {{"qstat -f 7.head", "    exec_host = a/0*4+a/1*4\n"}};
  CHECK(script.nodes() == "here:");
  CHECK(script.site().allocation().warning.empty());
  script.tools = {{"qstat -f 7.head", "    exec_host = a/0*4+b/0*4\n"}};
  CHECK(contains(script.nodes(), "which is not there"));

  const Somewhere grid{{{"JOB_ID", "5"},
                        {"SGE_ROOT", "/s"},
                        {"SGE_JOB_SPOOL_DIR", "/s/5.1"},
                        {"PE_HOSTFILE", "/x"}}};
  CHECK(grid.with({{"NHOSTS", "1"}}).site().allocation().warning.empty());
  CHECK(contains(grid.with({{"NHOSTS", "2"}}).nodes(), "which is not there"));
}

TEST_CASE("PBS's thread count is divided only if it is about all of the job's cores") {
  Surroundings here =
      in_pbs_script("a").with({{"NCPUS", "30"}, {"OMP_NUM_THREADS", "30"}}).surroundings();
  here.cores = 32;
  CHECK(is_pbs_count_for_node(here));
  here.cores = 60;
  CHECK(!is_pbs_count_for_node(here));
}

TEST_CASE("a task's commands get ids of their own on one port, and --rdzv-id gets another port") {
  const Somewhere task = in_flux_task();
  CHECK(*task.placed("a 1").job_id == *task.placed("--nproc-per-node 2 a 1").job_id);
  CHECK(*task.placed("a 1").job_id != *task.placed("a 2").job_id);
  CHECK(*task.placed("a 1").master_port == *task.placed("b").master_port);
  const JobSpec named = task.placed("--rdzv-id x a 1");
  CHECK(*named.job_id == "x");
  CHECK(*named.master_port != *task.placed("--rdzv-id y a 1").master_port);
  CHECK(*named.master_port !=
        *task.with({{"FLUX_JOB_ID", "other"}}).placed("--rdzv-id x a 1").master_port);
}

TEST_CASE("the first node hosts the server whatever else --rdzv-conf says") {
  const Somewhere first = in_flux_task().with({{"FLUX_TASK_RANK", "0"}});
  const auto conf_of = [&](const std::string& text) {
    return *first.placed("--max-restarts 1 --rdzv-conf " + text + " a").rendezvous_conf;
  };
  CHECK(conf_of("join_timeout=900").is_host.value_or(false));
  CHECK((conf_of("join_timeout=900").join_timeout == Duration(900s)));
  CHECK(!conf_of("is_host=0").is_host.value_or(true));
}

TEST_CASE("a job that the tool has queued is cancelled by its whole id") {
  const ToolCall call{.words = {"flux", "run"}, .queued_mark = "jobid: "};
  CHECK(join(cancelling_words(call, "a warning\njobid: ƒ2xyz\nmore"), " ") == "flux cancel ƒ2xyz");
  for (const char* errors : {"", "jobid: ƒ2", "jobid: \n", "jobid: --all\n"})
    CHECK(cancelling_words(call, errors).empty());
  CHECK(cancelling_words({.words = {"qrsh"}}, "jobid: 3\n").empty());
}

TEST_CASE("a status file keeps the program's text, and loses ddprun's earlier one") {
  const StatusFile log{.most_bytes = 100};
  const StatusFile failure{.most_bytes = 100, .is_failure_file = true};
  const std::string failed = "ddprun: failed\n    why\nddprun: advice\n";
  CHECK(merge_status(log, "mine", failed, false) == "mine\n" + failed);
  CHECK(merge_status(log, "mine\n" + failed, failed, false) == "mine\n" + failed);
  CHECK(merge_status(log, "{}", "ddprun: fine\n", true) == "{}");
  CHECK(merge_status(log, failed, "ddprun: fine\n", true) == "ddprun: fine\n");
  CHECK(merge_status(failure, failed + "mine\n    too", "ddprun: fine\n", true) == "mine\n    too");
  CHECK(merge_status(log, std::string(90, 'x'), failed, false) == std::string(90, 'x'));
  CHECK(merge_status(log, "mine", failed + failed + failed, false).size() <= 100);
  for (std::size_t room = 12; room <= failed.size(); ++room)
    CHECK(merge_status(failure, fit_status(failed, room), "ddprun: fine\n", true).empty());
}

}  // namespace ddprun::test
