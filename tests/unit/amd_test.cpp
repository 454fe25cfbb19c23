// Whole jobs on a stand-in topology are in tests/process/test_amd.py.

#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "agent/accelerators/amd/device_list.hpp"
#include "agent/accelerators/amd/topology.hpp"
#include "catch.hpp"
#include "rendezvous/analysis/known_errors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::test {
namespace {

using AmdKind = AmdGpu::Kind;
using AmdLists = std::map<std::string, std::string>;

// The last two are partitions of one GPU.
const AmdTopology instincts{{{AmdKind::instinct, "GPU-aa00000000000000", 128},
                             {AmdKind::instinct, "GPU-ab00000000000000", 129},
                             {AmdKind::instinct, "GPU-c000000000000000", 130},
                             {AmdKind::instinct, "GPU-c000000000000000", 131}}};

VisibleGpus amd_gpus(const RocmVariables& variables, const AmdTopology& topology = instincts,
                     bool insists = false) {
  return find_visible_amd_gpus(topology, variables, "boot", insists);
}

// With a "!" for each warning.
std::string amd_entries(const RocmVariables& variables, const AmdTopology& topology = instincts,
                        bool insists = false) {
  const VisibleGpus visible = amd_gpus(variables, topology, insists);
  std::vector<std::string> entries;
  entries.reserve(visible.gpus.size());
  for (const VisibleGpu& gpu : visible.gpus) entries.push_back(gpu.entry);
  return join(entries, ",") + std::string(visible.warnings.size(), '!');
}

AmdGpu kfd_node(const std::string& properties, std::string_view name = "ip discovery") {
  return parse_kfd_node("simd_count 8\n" + properties, name).value_or(AmdGpu{});
}

}  // namespace

TEST_CASE("a KFD node gives a GPU's UUID, address and model") {
  const AmdGpu gpu =
      parse_kfd_node(
          "cpu_cores_count 0\nsimd_count 440\nsimd_id_base 2147487744\nsimd_per_cu 4\n"
          "gfx_target_version 90010\nlocation_id 805355778\ndomain 1\ndrm_render_minor 136\n"
          "unique_id 18446744073709551614\n",
          "aldebaran")
          .value_or(AmdGpu{});
  CHECK(gpu.uuid == "GPU-fffffffffffffffe");
  CHECK(gpu.pci_address == "0001:c1:00.2");
  CHECK(gpu.render_minor == 136);
  CHECK(gpu.model == "AMD gfx90a with 110 CUs");
  CHECK(kfd_node("unique_id 255\n").uuid == "GPU-00000000000000ff");
  CHECK(kfd_node("unique_id 0\n").uuid.empty());
  CHECK_FALSE(parse_kfd_node("cpu_cores_count 64\nsimd_count 0\n", ""));
  CHECK_FALSE(parse_kfd_node("", ""));
}

TEST_CASE("an AMD GPU's kind follows from its architecture") {
  for (const char* target : {"90012", "100306", "110003", "110501"})
    CHECK(kfd_node(std::string("gfx_target_version ") + target).kind == AmdKind::integrated);
  for (const char* target : {"90008", "90402", "90500"})
    CHECK(kfd_node(std::string("gfx_target_version ") + target).kind == AmdKind::instinct);
  for (const char* target : {"100300", "110000", "120001"})
    CHECK(kfd_node(std::string("gfx_target_version ") + target).kind == AmdKind::radeon);
  CHECK(kfd_node("", "renoir").kind == AmdKind::integrated);
}

TEST_CASE("ROCR_VISIBLE_DEVICES is read as ROCR reads it") {
  CHECK(amd_entries({"3, 1"}) == "3,1");
  CHECK(amd_entries({"0x2,01,"}) == "0x2,01");
  CHECK(amd_entries({"2,-1,0"}) == "2");
  CHECK(amd_entries({"2,4,0"}) == "2!");
  CHECK(amd_entries({"2,1x"}) == "2!");
  CHECK(amd_entries({"1,0,1,2"}) == "1,0!");
  CHECK(amd_entries({"gpu-AB,0"}) == "gpu-AB,0");
  CHECK(amd_entries({"GPU-a"}) == "!");
  CHECK(amd_entries({"GPU-c000000000000000"}) == "!");
  CHECK(amd_entries({"", "0"}).empty());
}

TEST_CASE("HIP_VISIBLE_DEVICES is read as HIP reads it") {
  CHECK(amd_entries({.hip = "1,0,1,2"}) == "1,0,2");
  CHECK(amd_entries({.hip = "1, 0"}) == "1!");
  CHECK(amd_entries({.hip = "01"}) == "!");
  CHECK(amd_entries({.hip = "\"3,2\""}) == "3,2");
  CHECK(amd_entries({.hip = "GPU-c,GPU-ab,0"}) == "2,1,0");
  CHECK(amd_entries({.hip = "GPU-AB"}) == "!");
  CHECK(amd_entries({.hip = "2", .cuda = ""}) == "2");
  CHECK(amd_entries({.hip = "", .cuda = "2"}).empty());
  CHECK(amd_entries({.cuda = "2"}) == "2");
}

TEST_CASE("the second filter counts within the first, unless it only repeats it") {
  CHECK(amd_entries({"3,2,1", "2,0"}) == "1,3");
  CHECK(amd_entries({.rocr = "3,2,1", .cuda = "1"}) == "2");
  CHECK(amd_entries({"2,3", "3"}) == "!");
  CHECK(amd_entries({.rocr = "2,3", .cuda = "2,3"}) == "2,3");
  CHECK(amd_entries({"0,2", "0,2", "1"}) == "0,2");
  CHECK(std::string(RocmVariables{"2,3", "2,3"}.deciding()) == rocr_list_name);
  CHECK(std::string(RocmVariables{"2,3", {}, "1"}.deciding()) == cuda_list_name);
}

TEST_CASE("partitions differ in identity, and have no UUID of their own") {
  const std::vector<VisibleGpu> gpus = amd_gpus({}).gpus;
  CHECK(gpus.at(1).uuid == "GPU-ab00000000000000");
  CHECK(gpus.at(2).uuid.empty());
  CHECK(gpus.at(2).identity != gpus.at(3).identity);
  // As a container sees it that has only that one.
  CHECK(amd_gpus({}, {{instincts.gpus[3]}}).gpus.at(0).identity == gpus.at(3).identity);
  CHECK(find_visible_amd_gpus(instincts, {}, "other", false).gpus.at(3).identity !=
        gpus.at(3).identity);
}

TEST_CASE("an integrated GPU is used only if it is asked for") {
  const AmdTopology laptop{{{AmdKind::integrated}}};
  const AmdTopology desktop{{{AmdKind::integrated}, {AmdKind::radeon}}};
  CHECK(amd_entries({}, laptop).empty());
  CHECK(amd_entries({}, laptop, true) == "0");
  CHECK(amd_entries({.hip = "0"}, laptop) == "0");
  CHECK(amd_entries({}, desktop) == "1");
  CHECK(amd_entries({}, desktop, true) == "1");
}

TEST_CASE("GPUs that cannot be opened stop a job only where it must have meant to use them") {
  const auto closed = [](AmdKind kind) { return AmdTopology{.gpus = {{kind}}, .problem = "no"}; };
  CHECK_FALSE(amd_gpus({}, closed(AmdKind::instinct)).trouble.empty());
  CHECK(amd_gpus({""}, closed(AmdKind::instinct)).trouble.empty());
  CHECK_FALSE(amd_gpus({}, closed(AmdKind::radeon), true).trouble.empty());
  CHECK(amd_entries({}, closed(AmdKind::radeon)) == "!");
  CHECK(amd_entries({}, closed(AmdKind::integrated)).empty());
}

TEST_CASE("a worker's list counts within the first filter") {
  CHECK(amd_worker_variables("3,1", {}) == AmdLists{{cuda_list_name, "3,1"}});
  CHECK(amd_worker_variables("2,3", {"2, 3", {}, "2, 3"}) == AmdLists{{cuda_list_name, "0,1"}});
  CHECK(amd_worker_variables("3", {"2,3"}) ==
        AmdLists{{cuda_list_name, "1"}, {hip_list_name, "1"}});
  CHECK(amd_worker_variables("3", {.hip = "2,3"}) ==
        AmdLists{{cuda_list_name, "3"}, {hip_list_name, "3"}});
}

TEST_CASE("another agent is kept to its AMD GPUs by the first filter") {
  const std::vector<VisibleGpu> all = amd_gpus({}).gpus;
  CHECK(amd_agent_variables("1,3", all) == AmdLists{{rocr_list_name, "GPU-ab00000000000000,3"},
                                                    {hip_list_name, "0,1"},
                                                    {cuda_list_name, "0,1"}});
  CHECK(amd_agent_variables("", all) ==
        AmdLists{{rocr_list_name, ""}, {hip_list_name, ""}, {cuda_list_name, ""}});
}

TEST_CASE("ROCm's errors are judged as CUDA's are, and their advice is not NVIDIA's") {
  const std::string illegal = "CUDA error: an illegal memory access was encountered";
  const std::string launch = "CUDA error: unspecified launch failure";
  const std::string ecc = "CUDA error: uncorrectable ECC error encountered";
  const std::string queue = "Callback: Queue 0x7f aborting with error : HSA_STATUS_ERROR_";
  const std::string reset = "HW Exception by GPU node-4 (Agent handle: 0x55) reason :";
  for (const auto& [text, twin] : std::vector<std::pair<std::string, std::string>>{
           {"torch.OutOfMemoryError: HIP out of memory. Tried to", "CUDA out of memory"},
           {"unhandled cuda error\nHIP failure 'out of memory'", "Cuda failure 'out of memory'"},
           {"RuntimeError: No HIP GPUs are available", "CUDA unknown error"},
           {"HIP error: no ROCm-capable device is detected", "CUDA unknown error"},
           {"HIP error: invalid device ordinal", "CUDA error: invalid device ordinal"},
           {"HIP error: invalid device function", "no kernel image is available"},
           {"HIP error: an illegal memory access was encountered", illegal},
           {"Memory access fault by GPU node-2 (Agent handle: 0x55) on address", illegal},
           {queue + "MEMORY_APERTURE_VIOLATION: The agent attempted", illegal},
           {queue + "EXCEPTION: An HSAIL operation resulted", "device-side assert triggered"},
           {queue + "OUT_OF_RESOURCES: The runtime failed", "CUDA out of memory"},
           {"HIP error: unspecified launch failure", launch},
           {reset + "GPU Hang", launch},
           {reset + "ECC", ecc},
           {"HIP error: uncorrectable ECC error encountered", ecc},
           {"hipIpcGetMemHandle failed : invalid argument", "failed to open CUDA IPC handle"},
           {"Missing \"iommu=pt\" from kernel command line", "failed to open libibverbs"}}) {
    CAPTURE(text);
    const ErrorText* const row = classify_error_text(text);
    const ErrorText* const twins = classify_error_text(twin);
    REQUIRE((row != nullptr && twins != nullptr));
    CHECK(std::tie(row->meaning, row->is_hardware) == std::tie(twins->meaning, twins->is_hardware));
    for (const char* word : {"nvidia", "cuda", "xid", "compute-sanitizer"})
      CHECK_FALSE(contains(lowercase(row->advice), word));
  }
  CHECK_FALSE(is_mistake_in_program("ImportError: libamdhip64.so.7: cannot open", true));
}

}  // namespace ddprun::test
