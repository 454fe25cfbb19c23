#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "launcher/daemon/daemon_link.hpp"
#include "launcher/history/history_store.hpp"
#include "launcher/options/job_spec.hpp"
#include "launcher/render/job_view.hpp"

namespace ddprun {

// Finds jobs anew at each call: at the config's daemons, on this machine, in the user's histories,
// and on the nodes that those histories name. Prints each distinct problem once.
class JobFinder {
 public:
  // With `wants_logs`, the nodes of a detached job are asked even after it has ended.
  explicit JobFinder(const ClusterOptions& options, bool wants_logs = false);

  // Past jobs that have left only a history are included.
  std::vector<JobView> all();
  // Takes an id, `last`, or a history's path. Of several with this id, the one that runs, or else
  // the latest that ran. Throws UsageError.
  JobView one(const std::string& name, bool may_abbreviate = true);
  // The same, but without a name it is the user's latest job that runs and that `suits`.
  JobView running(
      const std::string& name,
      const std::function<bool(const JobView&)>& suits = [](auto&) { return true; });
  std::optional<JobView> again(const JobView& earlier);

  std::vector<Daemon> holders_of(const JobView& job);
  // The job's stack report, for --stacks.
  std::vector<std::string> picture_of(const JobView& job);

  // Whether every daemon answered, the last time.
  bool is_complete() const { return is_complete_; }

 private:
  using JobKey = std::pair<std::string, std::string>;  // its id and identity

  // Without a name all jobs are listed, in less detail.
  std::vector<JobView> find(const std::string& name, bool asks_nodes = true);
  // Oldest first. Throws UsageError if there is none.
  std::vector<JobView> own_jobs();
  JobView last();
  std::vector<StoredHistory> histories_for(const std::string& name);
  std::vector<service::Job> ask(const std::vector<Daemon>& daemons, const std::string& name);
  void say_once(const std::string& text);

  std::vector<Daemon> daemons_;
  std::shared_ptr<Shipments> shipments_;
  bool reads_histories_;
  bool wants_logs_;
  std::map<JobKey, std::vector<Daemon>> holders_;
  std::set<std::string> said_;
  bool is_complete_ = true;
};

}  // namespace ddprun
