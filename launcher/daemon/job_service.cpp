#include "launcher/daemon/job_service.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include <fmt/core.h>

#include "agent/launcher_link/control_socket.hpp"
#include "agent/output/job_log.hpp"
#include "launcher/daemon/job_listing.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/messages.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

// What work on the store gave, or the text of what it threw.
template <class Value>
struct Outcome {
  std::optional<Value> value;
  std::string error;
};

template <class Work>
auto in_time(const JobStore& store, Work work) {
  return [folder = store.directory(), work = std::move(work)] {
    Outcome<decltype(work())> outcome;
    try {
      outcome.value = net::within(timing::file_system, work);
      outcome.error = fmt::format("got no answer from {} within {}", folder,
                                  duration_text(timing::file_system));
    } catch (const std::runtime_error& error) {
      outcome.error = error.what();
    }
    return outcome;
  };
}

struct LogStep {
  bool was_running = false;
  LogPiece piece;
  std::optional<launcher_link::Ended> ended;  // once the job is over and no frames are left
};

// Check `is_running` before reading the log: a job that had already ended has written everything.
LogStep read_on(const JobStore& store, const service::Follow& follow, bool wants_frames) {
  LogStep step{store.is_running(follow.job_id), {.position = follow.position}};
  if (wants_frames) step.piece = read_job_log(store.directory_of(follow.job_id), follow.position);
  if (step.piece.frames.empty() && !(step.was_running && follow.to_the_end))
    step.ended = store.read(follow.job_id).record.value_or(service::Record{}).ended;
  return step;
}

bool asks_to_debug(const launcher_link::Message& message) {
  const auto* const relayed = std::get_if<launcher_link::Relayed>(&message);
  const protocol::Message inner = relayed != nullptr ? relayed->open() : protocol::Message();
  const auto* const ask = std::get_if<inspection::Ask>(&inner);
  return ask != nullptr && std::holds_alternative<inspection::Attach>(ask->request);
}

}  // namespace

// One connection, and its one request.
class JobService::Session {
 public:
  Session(JobService& service, std::unique_ptr<net::Stream> stream, net::Callback on_over)
      : service_(service),
        loop_(service.loop_),
        setup_(service.setup_),
        stream_(std::move(stream)),
        on_over_(std::move(on_over)),
        heartbeat_(loop_),
        poll_(loop_) {
    stream_->read({.on_data = [this](std::string_view bytes) { on_data(bytes); },
                   .on_closed = [this](const std::string&) { lose_client("it was closed"); }});
    heartbeat_.after(launcher_link::heartbeat_interval, [this] { beat(); });
  }

  bool holds(const std::string& id) const { return stream_ && is_bound() && follow_.job_id == id; }

  void on_data(std::string_view bytes) {
    silent_beats_ = 0;
    frames_.feed(bytes);
    refuse_on_error([this] {
      while (const std::optional<std::string> payload = frames_.next()) {
        service::Message message = service::decode(*payload);
        if (const auto* const forward = std::get_if<service::Forward>(&message)) {
          pass_on(forward->frame.text);
        } else if (const auto* const hold = std::get_if<launcher_link::Hold>(&message)) {
          is_held_ = hold->is_held;
          if (!is_held_ && awaits_log_) relay_log();
        } else if (!std::holds_alternative<launcher_link::Heartbeat>(message) &&
                   !std::exchange(has_request_, true)) {
          std::visit([&](const auto& request) { answer(request); }, message);
        }
      }
    });
  }

 private:
  static constexpr Duration shortest_poll = 2ms;
  static constexpr Duration longest_poll = 100ms;

  void refuse_on_error(const net::Callback& work) {
    try {
      work();
    } catch (const std::runtime_error& error) {
      const bool is_junk = dynamic_cast<const protocol::ProtocolError*>(&error) != nullptr;
      refuse((is_junk ? "cannot read the request: " : "") + std::string(error.what()));
      if (is_junk) lose_client("it sent what cannot be read");
    }
  }

  void refuse(const std::string& why) { refuse(service::Done{why}); }

  void refuse(const service::Done& done) {
    setup_.on_refused(stream_->remote_address(), done.refusal);
    send(done);
  }

  // The request is refused if the work throws, or takes too long.
  template <class Work, class Use>
  void with_store(Work work, Use use) {
    net::run_in_background(loop_, lifetime_,
                           in_time(setup_.store, std::bind_front(std::move(work), setup_.store)),
                           [this, use = std::move(use)](auto outcome) {
                             if (outcome.value) {
                               use(std::move(*outcome.value));
                             } else {
                               this->refuse(outcome.error);
                             }
                           });
  }

  // A client gives a survey only a few seconds, so with a slow driver the last listing has to do.
  void answer(service::Survey /*survey*/) {
    static constexpr Duration patience = 2s;
    const auto offer = [this] {
      lifetime_.renew();
      poll_.cancel();
      net::run_within(loop_, lifetime_, patience / 2,
                      std::bind_front(&JobStore::running, setup_.store),
                      [this](const auto& running) {
                        const std::optional<VisibleGpus>& gpus = service_.gpus_.latest();
                        send(gpus && running ? offer_gpus(*running, *gpus)
                                             : service::Offer{.is_pending = true});
                        send(service::Done{});
                      });
    };
    poll_.after(patience, offer);
    service_.gpus_.refresh(lifetime_.guard(offer));
  }

  void answer(const service::List& list) {
    find_jobs(list, [this](std::vector<service::Job> jobs) {
      for (service::Job& job : jobs) send(std::move(job));
    });
  }

  void answer(const service::Stop& stop) {
    find_jobs({stop.job_id}, [this, stop](const std::vector<service::Job>& jobs) {
      for (const service::Job& job : jobs) {
        if (!job.is_running || job.record.status.job_id != stop.job_id ||
            job.record.identity() != stop.launch)
          continue;
        tell_agent(loop_, job.record.control_socket, launcher_link::Signal{SIGTERM});
      }
    });
  }

  void answer(const service::Watch& watch) {
    find_jobs({watch.job_id}, [this, watch](const std::vector<service::Job>& jobs) {
      const auto job = std::ranges::find_if(jobs, [&](const service::Job& each) {
        const launcher_link::NodeStatus& status = each.record.status;
        return each.is_running && !each.record.ended && status.run == watch.run &&
               status.state == launcher_link::NodeState::running;
      });
      if (job == jobs.end()) return;
      agent_ = tell_agent(loop_, job->record.control_socket, launcher_link::Heartbeat{});
      if (!agent_) return;
      may_debug_ = job->record.user.empty() || job->record.user == watch.user;
      agent_->read({[this](std::string_view bytes) { send(service::Log{0, std::string(bytes)}); },
                    [this](const std::string&) { send(service::Done{}); }});
      for (const launcher_link::Message& message : std::exchange(early_, {}))
        pass_to_watched(message);
    });
  }

  void pass_to_watched(const launcher_link::Message& message) {
    if (may_debug_ || !asks_to_debug(message)) {
      agent_->write(launcher_link::encode(message));
    } else {
      refuse("lets only the job's user debug it");
    }
  }

  // GPUs fail and come back, so they are listed anew for each job.
  void answer(const service::Start& request) {
    if (!request.gpus.wants_gpus()) {
      start(request, {});
      return;
    }
    // Reuses the GPU listing that the client's Survey has just triggered.
    constexpr Duration just_now = 2s;
    if (const std::optional<VisibleGpus>& gpus = service_.gpus_.latest();
        gpus && Clock::now() - gpus->listed_at < just_now) {
      start(request, *gpus);
      return;
    }
    service_.gpus_.refresh(lifetime_.guard(
        [this, request] { start(request, service_.gpus_.latest().value_or(VisibleGpus{})); }));
  }

  void start(service::Start request, const VisibleGpus& gpus) {
    request.order.reached_at = stream_->local_address();
    const auto work = [store = setup_.store, gpus, agent = setup_.agent, request,
                       deadline = Clock::now() + timing::file_system - 1s] {
      return start_job(store, gpus, agent, request, deadline);
    };
    // The client may leave meanwhile, and its job must then not run on unless it was meant to.
    net::run_in_background(
        loop_, service_.lifetime_, in_time(setup_.store, work),
        [this, &service = service_, session = lifetime_.watch(),
         follow = request.follow](const auto& outcome) {
          const auto result = outcome.value.value_or(service::Done{outcome.error});
          const auto* const job = std::get_if<StartedJob>(&result);
          if (job) service.setup_.on_started(follow.job_id, job->record.user, job->pid);
          if (session.expired()) {
            if (job) service.end_unless_attached(job->record, "it was closed", false);
          } else if (job) {
            for (const std::string& warning : job->warnings)
              send(service::Note{warning + ", so the job does without that GPU"});
            begin_following(follow, job->record);
          } else {
            refuse(std::get<service::Done>(result));
          }
        });
  }

  void answer(const service::Follow& follow) {
    with_store(
        [id = follow.job_id](const JobStore& store) {
          if (!store.has(id)) throw std::runtime_error("has no log of that job");
          return store.read(id).record.value_or(service::Record{});
        },
        [this, follow](const service::Record& record) { begin_following(follow, record); });
  }

  void begin_following(const service::Follow& follow, const service::Record& record) {
    follow_ = follow;
    record_ = record;
    send(launcher_link::Heartbeat{});
    for (const launcher_link::Message& message : std::exchange(early_, {}))
      tell_agent(loop_, record_.control_socket, message);
    relay_log();
  }

  template <class Answer>
  static void answer(const Answer& /*message*/) {
    throw protocol::ProtocolError("it is an answer");
  }

  void find_jobs(const service::List& list, const JobListing::Done& use) {
    with_store([list](const JobStore& store) { return find_stored_jobs(store, list); },
               [this, list, use](StoredJobs found) {
                 for (const std::string& damage : found.damage) send(service::Note{damage});
                 ask_agents(std::move(found.jobs), list, use);
               });
  }

  void ask_agents(std::vector<service::Job> jobs, const service::List& list,
                  const JobListing::Done& use) {
    const std::string& prefix = list.job_id;
    for (std::string& socket :
         setup_.includes_foreground ? foreground_sockets() : std::vector<std::string>()) {
      jobs.push_back(
          {.record = {.control_socket = std::move(socket)}, .is_running = true, .has_log = false});
    }
    listing_.emplace(loop_, std::move(jobs), list.picture_of,
                     [this, prefix, use](std::vector<service::Job> found) {
                       std::erase_if(found, [&](auto& job) {
                         return !is_meant(job.record.status.job_id, prefix);
                       });
                       use(std::move(found));
                       if (!agent_) send(service::Done{});
                     });
  }

  // The next piece is read only when the last has gone out, so a slow client costs no memory.
  // A slow disk is waited for, since giving up would cost the client a job that runs on.
  void relay_log() {
    awaits_log_ = false;
    poll_.after(timing::file_system, [this] {
      send(
          service::Note{fmt::format("{} has not answered for {}, so output is late",
                                    setup_.store.directory(), duration_text(timing::file_system))});
    });
    net::run_in_background(
        loop_, lifetime_, std::bind_front(read_on, setup_.store, follow_, !is_held_),
        [this, was_held = is_held_](LogStep step) { relay(std::move(step), was_held); });
  }

  void relay(LogStep step, bool was_held) {
    poll_.cancel();
    LogPiece& piece = step.piece;
    follow_.position = piece.position;
    if (!piece.problem.empty()) send(service::Note{piece.problem, true});
    if (!piece.frames.empty()) {
      poll_interval_ = shortest_poll;
      send(service::Log{piece.position, std::move(piece.frames)});
      stream_->when_sent([this] { relay_log(); });
      return;
    }
    // The log may have lost its end to a full disk, and a client that is held needs its verdict.
    if (step.ended && !std::exchange(has_told_ending_, true))
      send(service::Log{piece.position, launcher_link::encode(*step.ended)});
    if (was_held || (step.was_running && follow_.to_the_end)) {
      poll_interval_ = std::min(longest_poll, poll_interval_ * 5 / 4);
      awaits_log_ = true;
      poll_.after(poll_interval_, [this] { relay_log(); });
    } else {
      send(service::Done{});
    }
  }

  void pass_on(const std::string& frame) {
    launcher_link::Reader reader;
    reader.feed(frame);
    const std::optional<launcher_link::Message> message = reader.next();
    if (!message) return;
    constexpr std::size_t most_early = 16;
    if (agent_) {
      pass_to_watched(*message);
    } else if (!record_.control_socket.empty()) {
      tell_agent(loop_, record_.control_socket, *message);
    } else if (early_.size() < most_early) {
      asks_to_debug(*message);  // throws now for junk, where the error is caught
      early_.push_back(*message);
    }
  }

  void beat() {
    const Duration longest_silence =
        (is_bound() ? record_.launcher_timeout : std::nullopt).value_or(protocol::Timeouts().node);
    if (++silent_beats_ * launcher_link::heartbeat_interval >= longest_silence) {
      lose_client("it was silent for " + duration_text(longest_silence));
      return;
    }
    send(launcher_link::Heartbeat{});
    heartbeat_.after(launcher_link::heartbeat_interval, [this] { beat(); });
  }

  void send(const service::Message& message) { stream_->write(service::encode(message)); }

  // A launcher whose connection was reset dials again at once, and keeps its job.
  void lose_client(const std::string& how) {
    stream_.reset();
    lifetime_.renew();
    listing_.reset();
    agent_.reset();
    poll_.cancel();
    awaits_log_ = false;
    heartbeat_.after(is_bound() ? timing::reconnect : 0s, [this, how] {
      if (is_bound())
        service_.end_unless_attached(record_, how,
                                     follow_.bond == service::Follow::Bond::until_started);
      const net::Callback on_over = on_over_;
      on_over();
    });
  }

  bool is_bound() const { return follow_.bond != service::Follow::Bond::none; }

  JobService& service_;
  net::EventLoop& loop_;
  const Setup& setup_;
  std::unique_ptr<net::Stream> stream_;
  net::Callback on_over_;
  protocol::FrameReader frames_{service::max_frame_bytes};
  bool has_request_ = false;
  int silent_beats_ = 0;
  net::Timer heartbeat_;

  std::optional<JobListing> listing_;
  std::unique_ptr<net::Stream> agent_;  // of the job that is being watched
  bool may_debug_ = false;
  service::Follow follow_;
  service::Record record_;
  bool is_held_ = false;
  bool awaits_log_ = false;
  bool has_told_ending_ = false;
  Duration poll_interval_ = shortest_poll;
  net::Timer poll_;
  std::vector<launcher_link::Message> early_;  // such as a stop, for an agent that has yet to start
  net::Lifetime lifetime_;
};

JobService::JobService(net::EventLoop& loop, Setup setup)
    : loop_(loop), setup_(std::move(setup)), gpus_(loop, setup_.on_gpus_listed) {}

JobService::~JobService() = default;

void JobService::serve(std::unique_ptr<net::Stream> stream, std::string_view first_bytes) {
  const auto session = sessions_.emplace(sessions_.end());
  *session = std::make_unique<Session>(*this, std::move(stream),
                                       [this, session] { sessions_.erase(session); });
  (*session)->on_data(first_bytes);
}

void JobService::await_launchers(const std::vector<JobStore::Entry>& running) {
  for (const JobStore::Entry& entry : running) {
    if (!entry.record || !entry.record->launcher_timeout) continue;
    awaited_.emplace_back(loop_).after(
        *entry.record->launcher_timeout, [this, record = *entry.record] {
          end_unless_attached(record, "it did not come back to the restarted daemon", false);
        });
  }
}

void JobService::end_unless_attached(const service::Record& record, const std::string& how,
                                     bool unless_started) const {
  const launcher_link::NodeStatus& job = record.status;
  if (std::ranges::any_of(sessions_,
                          [&](const auto& session) { return session->holds(job.job_id); }))
    return;
  tell_agent(loop_, record.control_socket,
             launcher_link::Abort{lost_launcher_cause(job.node_rank, job.host, how), unless_started,
                                  true});
}

std::size_t JobService::session_count() const { return sessions_.size(); }

}  // namespace ddprun
