#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "launcher/daemon/job_store.hpp"
#include "rendezvous/net/sockets.hpp"

namespace ddprun {

// Whether `name`, which may be cut short or have a suffix, could mean the job with this id.
bool is_meant(const std::string& id, const std::string& name);

struct StoredJobs {
  std::vector<service::Job> jobs;
  std::vector<std::string> damage;
};

// It may block.
StoredJobs find_stored_jobs(const JobStore& store, const service::List& list);

// The control sockets of this user's agents that run in the foreground, with no record.
std::vector<std::string> foreground_sockets();

// Brings the records of running jobs up to date from their agents.
class JobListing {
 public:
  using Done = std::function<void(std::vector<service::Job>)>;

  // A job that has no log is left out if its agent does not answer. One agent of the job with
  // the identity `picture_of` is asked for stacks too.
  JobListing(net::EventLoop& loop, std::vector<service::Job> jobs,
             std::optional<std::string> picture_of, Done done);

 private:
  struct Call {
    std::unique_ptr<net::Stream> stream;
    launcher_link::Reader reader;
  };

  void on_data(std::list<Call>::iterator call, service::Job& job, std::string_view bytes);
  void hang_up(std::list<Call>::iterator call);
  void finish();

  std::vector<service::Job> jobs_;
  std::optional<std::string> picture_of_;
  Done done_;
  std::list<Call> calls_;
  net::Timer deadline_;
};

}  // namespace ddprun
