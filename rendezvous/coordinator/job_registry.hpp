#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "rendezvous/coordinator/coordinator.hpp"

namespace ddprun {

// Holds a server's jobs, and routes each connection's events to its job's Coordinator. Does no I/O.
class JobRegistry {
 public:
  // A node that was cut off may come back long after its job has ended, and must hear of it.
  static constexpr std::size_t remembered_verdicts = 256;

  // `what` is "started", "resumed", "succeeded", "failed", "stopped" or "forgotten".
  using Observer = std::function<void(const std::string& job_id, std::string_view what)>;

  // For a server embedded in an agent, which serves one job.
  explicit JobRegistry(const std::string& job_id) : JobRegistry(Coordinator(job_id)) {}
  explicit JobRegistry(Coordinator job);
  // For a standalone server, which serves any number of jobs.
  explicit JobRegistry(Observer observer) : observer_(std::move(observer)) {}

  std::vector<coordinator::Action> step(coordinator::Event event, TimePoint now);
  TimePoint next_wake() const { return wakes_.empty() ? never : wakes_.begin()->first; }

  // Whether an embedded server has nothing left to tell anyone.
  bool may_leave() const;
  std::size_t job_count() const { return jobs_.size(); }

 private:
  using Serial = std::uint64_t;

  struct Job {
    Coordinator coordinator;
    std::set<LinkId> links;
    TimePoint wake = never;
    std::string run;
    bool has_ended = false;
  };

  std::optional<Serial> route(const coordinator::Received& received);
  std::optional<Serial> route_returning(LinkId link, const std::string& job_id,
                                        const protocol::Join& join);
  Serial open(const std::string& job_id);
  void step_job(Serial serial, coordinator::Event event, TimePoint now);
  void observe(Serial serial, Job& job, bool is_resuming);
  void close(Serial serial);
  void dismiss(LinkId link, const std::string& job_id, protocol::Message last_word);

  Observer observer_;
  std::map<Serial, Job> jobs_;
  Serial next_serial_ = 0;
  std::unordered_map<LinkId, Serial> by_link_;
  std::unordered_map<std::string, Serial> by_id_;  // the job that new nodes with this id join
  std::unordered_map<std::string, Serial> by_run_;
  std::set<std::pair<TimePoint, Serial>> wakes_;
  std::deque<std::pair<std::string, Verdict>> verdicts_;  // by run
  bool may_have_forgotten_ = true;                        // a job unknown here may still be running
  TimePoint wary_until_;
  std::vector<coordinator::Action> actions_;
};

}  // namespace ddprun
