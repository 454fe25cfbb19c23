#include "launcher/daemon/job_listing.hpp"

#include <fstream>
#include <set>

#include "agent/launcher_link/control_socket.hpp"
#include "agent/process/proc_fs.hpp"
#include "launcher/history/history_store.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

using launcher_link::NodeState;

bool is_meant(const std::string& id, const std::string& name) {
  return id.starts_with(name) || name.starts_with(id);
}

StoredJobs find_stored_jobs(const JobStore& store, const service::List& list) {
  StoredJobs found;
  for (const std::string& id : store.ids()) {
    if (!is_meant(id, list.job_id)) continue;
    JobStore::Entry entry = store.read(id);
    if (entry.record) {
      found.jobs.push_back({std::move(*entry.record), entry.is_running});
      if (list.with_history)
        found.jobs.back().history = proc::read_file(store.directory_of(id) + history_file_name,
                                                    service::max_frame_bytes / 2);
      continue;
    }
    found.damage.push_back(entry.damage);
    if (entry.is_running)
      found.jobs.push_back({{.control_socket = store.control_socket_of(id)}, true});
  }
  return found;
}

std::vector<std::string> foreground_sockets() {
  const std::string mark = " @" + own_jobs_prefix();
  std::set<std::string> names;
  std::ifstream table("/proc/net/unix");
  for (std::string line; std::getline(table, line);) {
    if (const std::size_t at = line.find(mark); at != std::string::npos)
      names.insert(line.substr(at + 2));
  }
  return {names.begin(), names.end()};
}

JobListing::JobListing(net::EventLoop& loop, std::vector<service::Job> jobs,
                       std::optional<std::string> picture_of, Done done)
    : jobs_(std::move(jobs)),
      picture_of_(std::move(picture_of)),
      done_(std::move(done)),
      deadline_(loop) {
  for (service::Job& job : jobs_) {
    if (!job.is_running || job.record.ended) continue;
    std::unique_ptr<net::Stream> stream =
        tell_agent(loop, job.record.control_socket, launcher_link::Query{});
    job.record.status.state = stream ? NodeState::not_answering : NodeState::ending;
    if (!stream) continue;
    const auto call = calls_.insert(calls_.end(), {std::move(stream)});
    call->stream->read(
        {.on_data = [this, call, &job](std::string_view bytes) { on_data(call, job, bytes); },
         .on_closed =
             [this, call, &job](const std::string&) {
               job.record.status.state = NodeState::ending;
               hang_up(call);
             }});
  }
  deadline_.after(calls_.empty() ? 0s : timing::answer, [this] { finish(); });
}

void JobListing::on_data(std::list<Call>::iterator call, service::Job& job,
                         std::string_view bytes) {
  call->reader.feed(bytes);
  try {
    std::optional<launcher_link::Message> answer = call->reader.next();
    if (!answer) return;
    if (auto* const status = std::get_if<launcher_link::NodeStatus>(&*answer))
      job.record.status = std::move(*status);
  } catch (const protocol::ProtocolError&) {
    job.record.status.state = NodeState::other_release;
  }
  if (picture_of_ != job.record.identity()) {
    hang_up(call);
    return;
  }
  picture_of_.reset();
  call->stream->write(launcher_link::encode(launcher_link::Query{.wants_picture = true}));
  deadline_.after(timing::picture + timing::answer, [this] { finish(); });
}

void JobListing::hang_up(std::list<Call>::iterator call) {
  calls_.erase(call);
  if (calls_.empty()) deadline_.after(0s, [this] { finish(); });
}

void JobListing::finish() {
  calls_.clear();
  std::erase_if(jobs_, [](const service::Job& job) { return job.record.status.job_id.empty(); });
  const Done done = done_;
  done(std::move(jobs_));
}

}  // namespace ddprun
