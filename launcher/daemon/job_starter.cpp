#include "launcher/daemon/job_starter.hpp"

#include <algorithm>
#include <ctime>
#include <system_error>

#include <fmt/core.h>

#include "agent/accelerators/gpu_health.hpp"
#include "agent/accelerators/vendor.hpp"
#include "agent/process/spawn.hpp"
#include "agent/process/tool.hpp"
#include "launcher/daemon/gpu_grant.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/net/local_socket.hpp"

namespace ddprun {
namespace {

void confine_to(const GpuGrant& grant, const VisibleGpus& gpus, launcher_link::Order& order) {
  std::vector<std::string> entries;
  entries.reserve(grant.gpus.size());
  // Indices shift when a GPU is lost, and would then lead a job to another job's GPUs.
  for (const service::GpuSlot& slot : grant.gpus) {
    const VisibleGpu& gpu = *std::ranges::find(gpus.gpus, slot.identity, &VisibleGpu::identity);
    entries.push_back(gpu.device.empty() ? gpu.entry : gpu.identity);
  }
  for (const auto& [name, value] : gpu_vendor().variables_for(join(entries, ","), gpus))
    order.environment.push_back({fmt::format("{}={}", name, value)});
}

// The order holds the job's secret and environment, so it is never written to disk.
UniqueFd order_in_memory(const launcher_link::Order& order) {
  const std::string frame = launcher_link::encode(order);
  UniqueFd file = open_in_memory("ddprun-order");
  if (!file || pwrite(file.get(), frame.data(), frame.size(), 0) != std::ssize(frame)) return {};
  return file;
}

}  // namespace

service::Offer offer_gpus(const std::vector<JobStore::Entry>& running, const VisibleGpus& gpus) {
  std::vector<service::GpuSlot> slots;
  slots.reserve(gpus.gpus.size());
  for (const VisibleGpu& gpu : gpus.gpus)
    slots.push_back({gpu.label, gpu.identity, "", lasting_obstacle(gpu).value_or(GpuFault{}).text});
  for (const JobStore::Entry& job : running) {
    // A running job whose record is damaged may hold any of them.
    const bool is_damaged = !job.record;
    const auto held = job.record.value_or(service::Record{}).gpus;
    for (service::GpuSlot& slot : slots) {
      if (is_damaged ? slot.holder.empty() : std::ranges::count(held, slot.identity) > 0)
        slot.holder = job.id;
    }
  }
  return {std::move(slots), gpus.trouble};
}

std::variant<StartedJob, service::Done> start_job(const JobStore& store, const VisibleGpus& gpus,
                                                  const AgentCommand& agent, service::Start request,
                                                  TimePoint deadline) {
  const std::string& id = request.follow.job_id;
  if (!is_job_name(id)) throw std::runtime_error("cannot use that job id as a file's name");
  const UniqueFd exclusive = store.lock();
  store.prune();
  if (store.has(id) && !store.is_running(id) &&
      store.read(id).record.value_or(service::Record{}).never_started()) {
    store.remove(id);
  }
  if (store.has(id)) {
    throw std::runtime_error(
        fmt::format("already has a job {}; give another --rdzv-id, or none", id));
  }
  const GpuGrant grant = request.gpus.is_unmanaged
                             ? GpuGrant()
                             : grant_gpus(offer_gpus(store.running(), gpus), request.gpus);
  if (!grant.refusal.empty()) return service::Done{grant.refusal, grant.is_busy};
  if (!request.gpus.is_unmanaged) confine_to(grant, gpus, request.order);

  service::Record record{.status = {.job_id = id,
                                    .host = net::host_name(),
                                    .node_rank = request.node_rank,
                                    .nodes = request.nodes,
                                    .command = printable(request.command),
                                    .began = std::time(nullptr)},
                         .user = printable(request.user, 64),
                         .control_socket = "ddprun-recorded-" + random_hex(16),
                         .launch = printable(request.launch, 64)};
  if (request.follow.bond == service::Follow::Bond::for_life) {
    record.launcher_timeout =
        std::max(request.launcher_timeout, 3 * launcher_link::heartbeat_interval);
  }
  for (const service::GpuSlot& slot : grant.gpus) record.gpus.push_back(slot.identity);

  // It listens before the agent exists, so nothing that is sent to the agent can be too early.
  const UniqueFd control = net::listen_local(record.control_socket);
  const UniqueFd order = order_in_memory(request.order);
  if (!control || !order)
    throw std::system_error(errno, std::generic_category(), "cannot prepare an agent");
  const UniqueFd errors = store.create(record);
  if (Clock::now() >= deadline) {
    store.remove(id);
    throw std::runtime_error("took too long to write to " + store.directory());
  }
  const std::string& program = agent.program;
  const Spawned started =
      spawn({program,
             {program, std::string(job_word), store.directory_of(id), agent.shared_key},
             environment_entries()},
            {order.get(), control.get(), errors.get()}, {.parent_death_signal = 0});
  if (started.error != 0)
    throw std::system_error(started.error, std::generic_category(), "cannot run " + program);
  return StartedJob{started.pid, grant.warnings, record};
}

}  // namespace ddprun
