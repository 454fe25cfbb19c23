#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "agent/accelerators/gpu_health.hpp"
#include "agent/accelerators/inventory.hpp"

namespace ddprun {

inline constexpr const char* gpu_reporter_word = "--report-gpus";
inline constexpr const char* with_ports_word = "ports";
// Tells a worker that has a GPU whose it is.
inline constexpr const char* gpu_vendor_variable = "DDPRUN_GPU_VENDOR";

struct GpuSurvey {
  std::string host;
  Duration patience{};
  bool refuses_faulty_gpus = true;
  std::function<void()> on_slow;
  // If the machine has GPUs and this gives a warning, the job does without them.
  std::function<std::optional<std::string>()> why_withheld;
  bool insists = false;  // the job has asked for GPUs in so many words
};

// All that ddprun needs from one maker of GPUs. A driver may hang or crash, so whatever calls one
// does so in a child process.
class GpuVendor {
 public:
  using Variables = std::map<std::string, std::string>;

  virtual ~GpuVendor() = default;

  // How much of this maker a machine shows. The one that shows most is the machine's.
  enum class Presence {
    none,
    traces,     // GPUs that are integrated, or hidden from this process
    libraries,  // of a driver that may load on first use
    gpus,
  };
  virtual Presence presence() const = 0;

  // The program with which users look at their GPUs.
  virtual const char* status_tool() const = 0;
  // The variable that limits a process to some GPUs. Of several, the one that decides here.
  virtual const char* visibility_variable() const = 0;
  // The name of the file in which a site sets NCCL's variables.
  virtual const char* collectives_file() const = 0;
  // For a GPU that needs a reset, a driver that does not answer, and GPUs that do not join their
  // fabric.
  virtual const char* reset_advice() const = 0;
  virtual const char* driver_advice() const = 0;
  virtual const char* fabric_advice() const = 0;

  virtual GpuInventory list(Duration patience) const = 0;
  // Those that this process's variables allow.
  virtual VisibleGpus survey(const GpuSurvey& request) const = 0;
  // Whether a worker could not even start its runtime. It may block.
  virtual bool fails_to_start(Duration patience) const = 0;

  // What keeps a worker, or another agent, to these GPUs.
  virtual Variables variables_for(const GpuPin& pin) const = 0;
  virtual Variables variables_for(const std::string& list, const VisibleGpus& all) const = 0;
  // What gives this process a list that joins several tasks' values of visibility_variable().
  virtual Variables variables_for_pool(const std::string& list) const = 0;

  // What is wrong with a GPU now, the worst first. `before` is its previous reading, and
  // `usual_links` the number of links to other GPUs that should work.
  virtual std::vector<GpuFault> judge(const std::string& gpu, const GpuReading& reading,
                                      const GpuReading& before, int usual_links) const = 0;
  // For an error that the driver has announced by its number. Nothing if it is harmless.
  virtual std::optional<GpuFault> describe_error(const std::string& gpu, int code) const = 0;
  // Whether that error adds to the count of ECC errors, but harms no other program.
  virtual bool is_contained(int code) const = 0;

  // The body of the child process that reads a node's health for as long as a job runs. Its first
  // argument is `with_ports_word`, if RDMA ports are to be watched. Each other names a GPU: by its
  // UUID, by "UUID+MIG-id", or by nothing. It prints lines in which N is an index into those GPUs.
  //
  // At any time:                      xid N CODE | changed
  // For each byte on stdin, a round:  health N READING | user N PID | error TEXT
  //                                   then "ports", any "port SEVERITY<tab>TEXT<tab>ADVICE", "end"
  virtual int run_reporter(const std::vector<std::string>& arguments) const = 0;
  // Runs this process as another of the vendor's children, if `word` names one.
  virtual std::optional<int> run_helper(std::string_view word) const = 0;
};

// This machine's. agent/gpu_vendors.cpp chooses it.
const GpuVendor& gpu_vendor();

}  // namespace ddprun
