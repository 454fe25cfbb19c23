#include "agent/accelerators/health_monitor.hpp"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <utility>

#include "agent/accelerators/rdma_ports.hpp"
#include "agent/accelerators/stuck_child.hpp"
#include "agent/accelerators/vendor.hpp"
#include "agent/process/spawn.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

GpuFault driver_failure(const std::string& why) {
  return {.text = "the GPU driver cannot be asked: " + why,
          .advice = gpu_vendor().driver_advice(),
          .severity = Severity::unusable};
}

}  // namespace

void HealthMonitor::follow(const std::vector<GpuPin>& pins, bool with_ports) {
  rest_.cancel();
  std::vector<std::string> names;
  for (const GpuPin& pin : pins) {
    const VisibleGpu& gpu = pin.gpu;
    names.push_back(gpu.is_mig() && !gpu.device.empty() ? gpu.device + "+" + gpu.entry
                                                        : gpu.device);
    if (!gpu.device.empty()) histories_.try_emplace(names.back(), gpu);
  }
  std::error_code ignored;
  with_ports = with_ports && std::filesystem::exists(rdma_folder, ignored);
  if (names == names_ && with_ports == with_ports_) return;
  close();
  waiters_.clear();
  next_waiters_.clear();
  node_faults_.clear();
  names_ = std::move(names);
  with_ports_ = with_ports;
}

bool HealthMonitor::has_gpus() const { return !std::ranges::all_of(names_, &std::string::empty); }

void HealthMonitor::rest() {
  constexpr Duration longer_than_a_restart = 5s;
  rest_.after(longer_than_a_restart, [this] { follow({}, false); });
}

void HealthMonitor::look(net::Callback done) {
  if (is_looking()) {
    next_waiters_.push_back(std::move(done));
  } else {
    waiters_.push_back(std::move(done));
    ask();
  }
}

void HealthMonitor::ask() {
  is_at_ports_ = false;
  new_node_faults_.clear();
  new_pids_.assign(names_.size(), {});
  if (!stream_) open();
  if (stream_) {
    stream_->write("\n");
  } else {
    end_round();
  }
}

void HealthMonitor::open() {
  Command command{"/proc/self/exe",
                  {"ddprun", gpu_reporter_word, with_ports_ ? with_ports_word : ""},
                  environment_entries()};
  command.arguments.insert(command.arguments.end(), names_.begin(), names_.end());
  auto [ours, theirs] = open_socket_pair(SOCK_STREAM);
  Spawned child{.error = errno};
  if (ours) child = spawn(command, {theirs.get(), theirs.get(), open_nowhere().get()}, {});
  if (child.pid == 0) {
    new_node_faults_.push_back({"the GPUs' health cannot be watched: " + error_text(child.error)});
    return;
  }
  reporter_ = ProcessHandle::open(child.pid);
  stream_ = net::Stream::adopt(loop_, std::move(ours));
  stream_->read({.on_data = [this](std::string_view bytes) { on_data(bytes); },
                 .on_closed = [this](const std::string&) { on_closed(); }});
}

void HealthMonitor::close() {
  stream_.reset();
  unread_.clear();
  end_stuck_child(std::exchange(reporter_, {}));
}

// A scheduler's signal to the whole job also kills the reporter, so a single exit is not a fault.
void HealthMonitor::on_closed() {
  constexpr int most_deaths = 3;
  close();
  if (!is_looking()) return;
  if (++deaths_ < most_deaths) {
    ask();
    return;
  }
  if (has_gpus()) new_node_faults_.push_back(driver_failure("NVML crashed"));
  end_round();
}

void HealthMonitor::on_data(std::string_view bytes) {
  unread_ += bytes;
  // A handler may close the stream, which also empties what is unread.
  for (std::size_t end = unread_.find('\n'); end != std::string::npos; end = unread_.find('\n')) {
    const std::string line = unread_.substr(0, end);
    unread_.erase(0, end + 1);
    on_line(line);
  }
}

void HealthMonitor::on_line(const std::string& line) {
  std::vector<std::string> words = split(line, ' ');
  words.resize(3);
  const std::string rest = line.substr(line.find(' ') + 1);
  if (line == "ports") is_at_ports_ = true;
  if (line == "end") end_round();
  if (words[0] == "error") new_node_faults_.push_back(driver_failure(rest));
  if (const std::vector<std::string> parts = split(rest, '\t');
      words[0] == "port" && parts.size() == 3) {
    const auto severity = static_cast<Severity>(parse_number<int>(parts[0]).value_or(0));
    new_node_faults_.push_back({.text = parts[1], .advice = parts[2], .severity = severity});
  }
  // The driver's own judgement of an event is in the next reading.
  if ((line == "changed" || words[0] == "xid") && next_waiters_.empty()) look([] {});

  const std::size_t local = parse_number<std::size_t>(words[1]).value_or(names_.size());
  if (local >= names_.size() || names_[local].empty()) return;
  GpuHistory& history = histories_.at(names_[local]);
  const int number = parse_number<int>(words[2]).value_or(0);
  std::optional<GpuFault> event;
  if (words[0] == "user") new_pids_.at(local).push_back(number);
  if (words[0] == "health") event = history.take(readings_[local] = parse_reading(words[2]));
  if (words[0] == "xid") event = history.take_xid(number);
  if (event && listener_) listener_({local, std::move(*event)});
}

void HealthMonitor::end_round() {
  deaths_ = 0;
  node_faults_ = std::exchange(new_node_faults_, {});
  pids_ = new_pids_;
  for (const Finding& finding : conditions()) {
    if (listener_) listener_(finding);
  }
  const std::vector<net::Callback> served =
      std::exchange(waiters_, std::exchange(next_waiters_, {}));
  if (is_looking()) ask();
  for (const net::Callback& done : served) done();
}

std::vector<HealthMonitor::Finding> HealthMonitor::conditions() const {
  std::vector<Finding> found;
  for (std::size_t local = 0; local < names_.size(); ++local) {
    if (names_[local].empty()) continue;
    for (GpuFault& fault : histories_.at(names_[local]).conditions())
      found.push_back({local, std::move(fault)});
  }
  for (const GpuFault& fault : node_faults_) found.push_back({std::nullopt, fault});
  return found;
}

bool HealthMonitor::is_joining_fabric() const {
  return std::ranges::any_of(names_, [this](const std::string& name) {
    return !name.empty() && histories_.at(name).is_joining_fabric();
  });
}

}  // namespace ddprun
