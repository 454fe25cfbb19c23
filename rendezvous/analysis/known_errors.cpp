#include "rendezvous/analysis/known_errors.hpp"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>

#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

namespace rows {

using enum TextClass;

constexpr std::string_view enlarge_shm =
    "/dev/shm is probably full: enlarge it (docker --shm-size) or use fewer DataLoader workers";
constexpr std::string_view raise_open_files = "raise the hard limit on open files (ulimit -Hn)";
constexpr std::string_view raise_processes =
    "raise the limit on processes (ulimit -u, TasksMax= under systemd, docker --pids-limit)";
constexpr std::string_view fix_nccl_interface =
    "NCCL_SOCKET_IFNAME matches no usable interface on some node: correct it or unset it";
constexpr std::string_view compare_collectives =
    "make every rank call the same collectives in the same order with the same sizes; "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL shows where they part";
constexpr std::string_view find_late_rank =
    "look for a rank that is slow, stuck or short of data; if it is only slow, raise the timeout";
constexpr std::string_view find_first_death =
    "a peer went away; if no rank died, check the network between the nodes";
constexpr std::string_view store_is_gone =
    "PyTorch's store went away: look at node 0, or at rank 0 under --store worker";
constexpr std::string_view check_route =
    "at start-up, check firewalls and NCCL_SOCKET_IFNAME; later, look for a lost node";
constexpr std::string_view check_infiniband =
    "InfiniBand gave up on a peer: if no rank died, run ddprun check. With NCCL 2.21 or later "
    "leave "
    "NCCL_IB_GID_INDEX unset; on a large fabric raise NCCL_IB_TIMEOUT";
constexpr std::string_view match_driver =
    "the driver is older than the program's CUDA: upgrade it, or use a build for an earlier CUDA";
constexpr std::string_view use_less_gpu_memory =
    "use less GPU memory, and check with nvidia-smi or amd-smi that nothing else is on that GPU";
constexpr std::string_view use_less_amd_memory =
    "use less GPU memory, and check with amd-smi that nothing else is on that GPU";
constexpr std::string_view retire_gpu = "the GPU's memory is faulty: take the node out of service";
constexpr std::string_view build_for_gpu =
    "the program has no code for this GPU: install or make a build for its architecture";
constexpr std::string_view reach_amd_gpu =
    "HIP finds no GPU: see that rocminfo lists it, and that nothing between ddprun and the "
    "program sets ROCR_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES";
constexpr std::string_view find_amd_fault =
    "a kernel's bug or a GPU's fault: look for amdgpu lines in dmesg; AMD_SERIALIZE_KERNEL=3 "
    "shows the kernel";
constexpr std::string_view find_amd_kernel =
    "usually a kernel's bug: AMD_SERIALIZE_KERNEL=3 shows the kernel";
constexpr std::string_view share_amd_memory =
    "RCCL cannot share GPU memory: try HSA_ENABLE_IPC_MODE_LEGACY=0 or =1, or NCCL_P2P_DISABLE=1";
constexpr std::string_view load_uvm =
    "CUDA could not reach the GPU: check nvidia-smi, and that nvidia-uvm is loaded "
    "(nvidia-modprobe -u -c=0)";
constexpr std::string_view ask_nccl = "run again with NCCL_DEBUG=WARN to see what NCCL tripped on";
constexpr std::string_view take_stacks =
    "a GPU call, an NCCL call or the GIL blocked PyTorch's watchdog: take stacks with py-spy";
constexpr std::string_view raise_memory_limit = "ask for more memory (--mem under Slurm)";
constexpr std::string_view fix_gloo_interface =
    "set GLOO_SOCKET_IFNAME to the exact name of the interface that reaches the other nodes";
constexpr std::string_view check_connection =
    "check the other end of that connection, which may be a rank or an outside service";
constexpr std::string_view scheduler_ended_it = "the scheduler ended the job; no rank is at fault";
constexpr std::string_view harmless = "harmless on its own";

// The first match wins. Specific texts come before the general ones that wrap them: an ECC error
// is printed inside a watchdog's message, and a lost peer inside NCCL's "unhandled system error".
constexpr auto table = std::to_array<ErrorText>({
    // AMD's GPUs. Many of HIP's texts are CUDA's, and the rows for those follow.
    {"hw exception by gpu node...reason :ecc", cause, retire_gpu, true},
    {"hw exception by gpu node", cause, find_amd_fault},
    {"hip out of memory", cause, use_less_amd_memory},
    {"hip error: out of memory", cause, use_less_amd_memory},
    {"hip failure...out of memory", cause, "leave some GPU memory free for RCCL's buffers"},
    {"hsa_status_error_out_of_resources", cause, use_less_amd_memory},
    {"no hip gpus are available", cause, reach_amd_gpu},
    {"no rocm-capable device is detected", cause, reach_amd_gpu},
    {"hip_visible_devices contains more devices than", cause,
     "HIP_VISIBLE_DEVICES counts within ROCR_VISIBLE_DEVICES: set them only outside ddprun"},
    {"driver version is insufficient for runtime version", cause,
     "the amdgpu driver is older than the program's ROCm: upgrade it, or use an earlier ROCm"},
    {"hsa_status_error_invalid_isa", cause, build_for_gpu},
    {"hip error: unspecified launch failure", cause, find_amd_fault},
    {"hip failure...unspecified launch failure", cause, find_amd_fault},
    {"hip error: unknown error", cause, find_amd_fault},
    {"hsa_status_error_exception", cause,
     "usually an index out of range: AMD_SERIALIZE_KERNEL=3 shows the kernel"},
    {"hsa_status_error_illegal_instruction", cause, find_amd_fault},
    {"hsa_no_scratch_reclaim=1 must be set", cause, "set HSA_NO_SCRATCH_RECLAIM=1 for this RCCL"},
    {"hipipcgetmemhandle failed", cause, share_amd_memory},

    // GPU
    {"uncorrectable ecc error", cause, retire_gpu, true},
    {"gpu has fallen off the bus", cause, "the GPU is lost: reboot the node", true},
    {"cuda out of memory", cause, use_less_gpu_memory},
    {"cuda error: out of memory", cause, use_less_gpu_memory},
    {"cuda failure...out of memory", cause, "leave some GPU memory free for NCCL's buffers"},
    {"cuda failure 101", cause,
     "NCCL cannot see a peer's GPU: ask Slurm for --gpus-per-node instead of --gpus-per-task"},
    {"invalid device ordinal", cause,
     "the program selected a GPU that it cannot see: select device LOCAL_RANK"},
    {"busy or unavailable", cause,
     "the GPU admits one process only: call set_device(LOCAL_RANK) before anything else"},
    {"system not yet initialized", cause,
     "start nvidia-fabricmanager, in the same version as the driver"},
    {"forward compatibility was attempted", cause, "install a newer NVIDIA driver"},
    {"driver version is insufficient for cuda runtime", cause, match_driver},
    {"nvidia driver on your system is too old", cause, match_driver},
    {"ptx was compiled with an unsupported toolchain", cause, match_driver},
    {"unsupported display driver / cuda driver combination", cause,
     "libcuda does not suit the kernel's driver: reboot after an upgrade, or take a cuda-compat "
     "folder off LD_LIBRARY_PATH"},
    {"no kernel image is available", cause, build_for_gpu},
    {"invalid device function", cause, build_for_gpu},
    {"cuda error: unknown error", cause, load_uvm},
    {"cuda unknown error", cause, load_uvm},
    {"cuda failure 999", cause, load_uvm},
    {"unspecified launch failure", cause,
     "a kernel's bug or a GPU's fault: look for Xid or amdgpu lines in dmesg, then try "
     "compute-sanitizer or rocgdb"},
    {"device-side assert triggered", cause,
     "usually an index out of range: CUDA_LAUNCH_BLOCKING=1 shows the kernel"},

    // NCCL
    {"duplicate gpu detected", cause,
     "two ranks selected one GPU: select device LOCAL_RANK, and start no more workers than GPUs"},
    {"multiple ranks are using the same gpu", cause, "select device LOCAL_RANK in each rank"},
    {"error while creating shared memory segment", cause,
     "enlarge /dev/shm, or set NCCL_SHM_DISABLE=1"},
    {"posix_fallocate failed", cause, enlarge_shm},
    {"ibv_reg_mr...cannot allocate memory", cause,
     "lift the limit on locked memory (ulimit -l; LimitMEMLOCK=infinity under systemd)"},
    {"no socket interface found", cause, fix_nccl_interface},
    {"is neither af_inet", cause, fix_nccl_interface},
    {"failed to open cuda ipc handle", cause,
     "let every rank see all GPUs (--gpu-visibility all), or set NCCL_P2P_DISABLE=1"},

    // PyTorch and Python
    {"server socket has failed to listen", cause,
     "the port is taken; a program that binds MASTER_PORT itself needs --store worker"},
    {"eaddrinuse", cause, "a program that binds MASTER_PORT itself needs --store worker"},
    {"address already in use", cause, "if that port is MASTER_PORT, use --store worker"},
    {"is killed by signal: bus error", cause, enlarge_shm},
    {"unable to write to file </torch_", cause, enlarge_shm},
    {"unexpected bus error encountered in worker", cause, enlarge_shm},
    {"caught signal 7 (bus error", cause, enlarge_shm},
    {"is killed by signal: killed", cause,
     "a DataLoader process was killed, usually for memory: ask for more or use fewer of them"},
    {"received 0 items of ancdata", cause, raise_open_files},
    {"unable to open shared memory object", cause, raise_open_files},
    {"too many open files", cause, raise_open_files},
    {"can't start new thread", cause, raise_processes},
    {"cannot start a ...resource temporarily unavailable", cause, raise_processes},
    {"no space left on device", cause, "free some space there, or write somewhere else"},
    {"terminate called without an active exception", cause,
     "a thread outlived the program; in PyTorch, end with dist.destroy_process_group()"},
    {"could not unlink the shared memory file", cause,
     "logind deleted the job's shared memory at logout: run `loginctl enable-linger`"},
    {"stale file handle", cause,
     "keep caches off NFS: point TRITON_CACHE_DIR and its like at a local disk"},
    {"unrecognized arguments: --local-rank", cause,
     "the script knows the other spelling: use --local-rank-arg underscore"},
    {"modulenotfounderror", cause,
     "install the module, or choose another interpreter with PYTHON_EXEC"},
    {"unable to find address for:", cause, fix_gloo_interface},

    // The kernel and the scheduler
    {"out of memory: killed process", cause, raise_memory_limit},
    {"oom-kill event", cause, raise_memory_limit},
    {"due to preemption", cause, scheduler_ended_it},
    {"due to job requeue", cause, scheduler_ended_it},

    // Ranks that disagree
    {"message truncated", mismatch, compare_collectives},
    {"collective mismatch error", mismatch, compare_collectives},
    {"mismatched collective detected", mismatch, compare_collectives},
    {"mismatch between collectives on ranks", mismatch, compare_collectives},
    {"forward order differs across ranks", mismatch,
     "run the same modules in the same order on every rank"},
    {"has different values for...other ranks:", mismatch,
     "give every rank's optimizer the same steps and settings"},
    {"on rank:...does not match with...on rank:", mismatch, "shard the tensor alike on every rank"},
    {"op.preamble.length <= op.nbytes", mismatch, compare_collectives},
    {"received data size doesn't match expected size", mismatch, compare_collectives},

    // NCCL reports these as the loss of a peer, so they come before that
    {"got completion...with error 12,", ambiguous, check_infiniband},
    {"got completion...status=12 ", ambiguous, check_infiniband},
    {"ibv_wc_retry_exc_err", ambiguous, check_infiniband},
    {"vendor err 129", ambiguous, check_infiniband},

    // Waiting in vain
    {"collective operation timeout...seqnum=1,", timed_out,
     "the very first collective never completed: try NCCL_P2P_DISABLE=1, then check the network"},
    {"watchdog caught collective operation timeout", timed_out, find_late_rank},
    {"aborting process on rank...due to timeout", timed_out, find_late_rank},
    {"operation timed out after... ms", timed_out, find_late_rank},
    {"nccl operation timed out", timed_out, find_late_rank},
    {"timed out in blocking wait", timed_out, find_late_rank},
    {"work timed out during finalize", timed_out, find_late_rank},
    {"failed to pass monitoredbarrier", timed_out, find_late_rank},
    {"timed out waiting...operation to complete", timed_out, find_late_rank},
    {"application timeout caused pair closure", timed_out, find_late_rank},
    {"inconsistent 0 params", timed_out,
     "the models do not differ; the first all-gather failed: try NCCL_P2P_DISABLE=1"},
    {"waiting for clients...clients joined", timed_out, "some ranks never initialised"},
    {"timed out initializing process group", timed_out, "some ranks never initialised"},
    {"wait timeout after...keys", timed_out, "some ranks never reached this point of the set-up"},
    {"nccluniqueid from", timed_out, "rank 0 never published the NCCL id: see what it was doing"},
    {"has not called jax.distributed.initialize", timed_out, "some ranks never initialised"},
    {"jax distributed service detected fatal errors...deadline_exceeded", timed_out,
     find_late_rank},
    {"ddp expects same model across all ranks", mismatch, "build the same model on every rank"},

    // A peer is gone
    {"connection closed by remote peer", lost_peer, find_first_death},
    {"remote process exited or there was a network error", lost_peer, find_first_death},
    {"ncclremoteerror", lost_peer, find_first_death},
    {"connection closed by peer", lost_peer, find_first_death},
    {"read error...connection reset by peer", lost_peer, find_first_death},
    {"gloo/transport...connection reset by peer", lost_peer, find_first_death},
    {"gloo/transport...broken pipe", lost_peer, find_first_death},
    {"gloo/transport...socket closed", lost_peer, find_first_death},
    {"gloo/transport...socket unexpectedly closed", lost_peer, find_first_death},
    {"failed to check the \"should dump\" flag", lost_peer, store_is_gone},
    {"recvvalue failed on", lost_peer, store_is_gone},
    {"sendbytes failed on", lost_peer, store_is_gone},
    {"failed to recv, got 0 bytes", lost_peer, store_is_gone},
    {"some nccl operations have failed or timed out", lost_peer, find_first_death},
    {"taking the entire process down", lost_peer, find_first_death},
    {"aborting process on rank...due to error", lost_peer, find_first_death},
    {"jax distributed service detected fatal errors", lost_peer, find_first_death},
    {"an error occurred in socket closed", lost_peer, find_first_death},
    {"other mpi error...failure during collective", lost_peer, find_first_death},
    {"other mpi error...connection reset", lost_peer, find_first_death},
    {"mpi_err_proc_failed", lost_peer, find_first_death},
    // The watchdog aborted the communicator. Unless a row above matched, the reason was a timeout.
    {"communicator was aborted", timed_out, find_late_rank},

    // Printed by culprits and victims alike
    {"connectfullmesh failed...remote=[127.", ambiguous, fix_gloo_interface},
    {"connectfullmesh failed", ambiguous,
     "a peer died while starting, or a firewall blocks ephemeral ports between the nodes"},
    {"gloo/transport...connection refused", ambiguous, find_first_death},
    {"error while attaching to shared memory segment", ambiguous,
     "the segment's creator died, or logind removed it (RemoveIPC)"},
    {"connect to...no route to", ambiguous, check_route},
    {"call to connect failed", ambiguous, check_route},
    {"software caused connection abort", ambiguous, check_route},
    {"uncorrectable nvlink error", ambiguous,
     "every GPU on that link may report this: dmesg has an Xid for the faulty one"},
    {"hip error: an illegal memory access", ambiguous, find_amd_kernel},
    {"hip failure...an illegal memory access", ambiguous, find_amd_kernel},
    {"memory access fault by gpu node", ambiguous, find_amd_kernel},
    {"hsa_status_error_memory_", ambiguous, find_amd_kernel},
    {"aborting with error : hsa_status_", ambiguous, find_amd_fault},
    {"an illegal memory access was encountered", ambiguous,
     "usually a kernel's bug: run it under compute-sanitizer or rocgdb"},
    {"invalid access of peer gpu memory", ambiguous,
     "an NVLink peer vanished or the hardware failed: look for Xid lines in dmesg"},
    {"received a dump signal due to a collective timeout", ambiguous, find_late_rank},
    {"watchdog got stuck for", ambiguous, take_stacks},
    {"heartbeat monitor timed out", ambiguous, take_stacks},
    {"the client socket has timed out", ambiguous,
     "nothing serves that port; a program that chooses its own needs --store worker"},
    {"is killed by signal: terminated", ambiguous,
     "something sent SIGTERM to a DataLoader process"},
    {"other mpi error", ambiguous, find_first_death},
    {"unhandled system error", ambiguous, ask_nccl},
    {"unhandled cuda error", ambiguous, ask_nccl},
    {"nccl...invalid usage", ambiguous, ask_nccl},
    {"connection reset by peer", ambiguous, check_connection},
    {"broken pipe", ambiguous, check_connection},

    // Harmless
    {"no plugin found (libnccl-net", noise, harmless},
    {"numa auto balancing enabled", noise, "it only makes RCCL's speed vary"},
    {"missing \"iommu=pt\" from kernel", noise, "matters only if RCCL hangs"},
    {"failed to open libibverbs", noise, "matters only where InfiniBand is expected"},
    {"hostname of the client socket cannot be retrieved", noise, harmless},
    {"network addresses of...cannot be retrieved", noise, "if it repeats, use an IP address"},
    {"server socket cannot be initialized on", noise, "IPv6 is off, which is harmless"},
    {"unable to resolve hostname to a (local) address", noise, fix_gloo_interface},
    {"destroy_process_group() was not called before program exit", noise, harmless},
});

}  // namespace rows

bool matches(std::string_view pattern, std::string_view text) {
  constexpr std::string_view gap = "...";
  while (true) {
    const std::string_view fragment = pattern.substr(0, pattern.find(gap));
    const std::size_t found = text.find(fragment);
    if (found == std::string_view::npos) return false;
    if (fragment.size() == pattern.size()) return true;
    text.remove_prefix(found + fragment.size());
    pattern.remove_prefix(fragment.size() + gap.size());
  }
}

}  // namespace

std::span<const ErrorText> error_texts() { return rows::table; }

const ErrorText* classify_error_text(std::string_view text) {
  const std::string lower = lowercase(text);
  for (const ErrorText& row : rows::table) {
    if (matches(row.pattern, lower)) return &row;
  }
  return nullptr;
}

bool is_mistake_in_program(std::string_view summary, bool came_at_start) {
  const auto names_any = [&](std::initializer_list<std::string_view> texts) {
    return std::ranges::any_of(texts, [&](auto part) { return contains(summary, part); });
  };
  // An import also fails when its disk or the driver does.
  if (names_any({"Input/output error", "Stale file handle", "Cannot allocate memory", "libcuda.",
                 "libamdhip64.", "libhsa-runtime64."}))
    return false;
  return names_any(
             {"SyntaxError:", "IndentationError:", "TabError:", "error: unrecognized arguments",
              "error: the following arguments are required", "error: argument "}) ||
         (came_at_start && names_any({"NameError:", "UnboundLocalError:", "ModuleNotFoundError:",
                                      "ImportError:", "AttributeError:", "TypeError:"}));
}

}  // namespace ddprun
