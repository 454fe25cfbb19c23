"""Machines with stand-ins for NVIDIA's libraries or for AMD's driver, and a real GPU that stands
for several."""

import os
import shutil
import subprocess

from harness.paths import STAND_INS

UUIDS = [f"GPU-{digit * 8}-1111-2222-3333-444444444444" for digit in "abcd"]
EMULATED = STAND_INS / "gpu"
HAS_EMULATION = (EMULATED / "libddprun_backend_cuda.so").exists()


def machine(visible=None, gpus=UUIDS, **more):
    """The variables that make ddprun and the worker runtime see these GPUs."""
    return {
        "LD_LIBRARY_PATH": f"{EMULATED}:{STAND_INS}",
        "STAND_IN_GPUS": ",".join(gpus),
        "CUDA_VISIBLE_DEVICES": visible,
        **more,
    }


def with_fault(fault, rank, *command):
    """A worker's command line, in which one rank's stand-ins have the fault."""
    script = f'[ "$RANK" != {rank} ] || export STAND_IN_FAULT={fault}; exec "$@"'
    return ["sh", "-c", script, "sh", *command]


def real_uuids():
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True).stdout
    return [line for line in listing.splitlines() if line.startswith("GPU-")]


def shared_gpu(uuid):
    """The variables for ON_SHARED_GPU. ddprun sees four stand-ins, and its workers the real GPU."""
    return machine(
        LD_LIBRARY_PATH=f"{STAND_INS}:{os.environ.get('LD_LIBRARY_PATH', '')}",
        REAL_LIBRARY_PATH=os.environ.get("LD_LIBRARY_PATH", ""),
        REAL_GPU=uuid,
        NCCL_NET="Socket",
        NCCL_SOCKET_IFNAME="lo",
    )


# Each rank claims a host of its own, which gets it past NCCL's test for a shared GPU.
ON_SHARED_GPU = [
    "sh",
    "-c",
    "LD_LIBRARY_PATH=$REAL_LIBRARY_PATH CUDA_VISIBLE_DEVICES=$REAL_GPU DDPRUN_GPU_UUID=$REAL_GPU "
    'DDPRUN_GPU_INDEX=0 NCCL_HOSTID=rank$RANK exec "$@"',
    "sh",
]


class Driver:
    """The stand-in NVML's state, as tests/stand_ins/nvml.cpp describes it, and no other library."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def machine(self, visible=None, gpus=UUIDS, **more):
        libraries = {"LD_LIBRARY_PATH": f"{self.folder}:{STAND_INS}"}
        return machine(visible, gpus, STAND_IN_GPU_STATE=self.folder, **libraries | more)

    def set(self, name, value=""):
        (self.folder / "new").write_text(str(value))
        (self.folder / "new").rename(self.folder / name)

    def set_gpu(self, gpu, name, value=""):
        self.set(f"{UUIDS[gpu]}.{name}", value)

    def clear(self, name):
        (self.folder / name).unlink()

    def add_cuda(self, status=0, count=0):
        """Gives the machine a libcuda.so.1 that starts with this status."""
        (self.folder / "libcuda.so.1").symlink_to(STAND_INS / "libnvidia-ml.so.1")
        self.set("cuda_status", status)
        self.set("cuda_count", count)


class Port:
    """An active InfiniBand port on a test host, whose files are in `folder`."""

    def __init__(self, host, folder):
        self.folder = folder / "infiniband/mlx5_0/ports/1"
        (self.folder / "counters").mkdir(parents=True)
        self.set("state", "4: ACTIVE")
        self.set("phys_state", "5: LinkUp")
        self.set("link_layer", "InfiniBand")
        self.set("rate", "400 Gb/sec (4X NDR)")
        self.set("counters/link_downed", 0)
        host.run("mount", "--bind", folder, "/sys/class")

    def set(self, name, value):
        (self.folder / "new").write_text(f"{value}\n")
        (self.folder / "new").rename(self.folder / name)


MI300X, RADEON, INTEGRATED = 90402, 110000, 100306
AMD_LISTS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

_MOUNT_AMD = """set -e
for name in null zero urandom tty pts shm; do mount --rbind /dev/$name "$0/dev/$name"; done
mount --rbind "$0/dev" /dev
mount --bind "$0/virtual" /sys/devices/virtual
for each in pci:bus/pci cpu:devices/system/cpu class:class; do
    [ ! -d "$0/${each%:*}" ] || mount --bind "$0/${each%:*}" "/sys/${each#*:}"
done
exec "$@"
"""


class AmdMachine:
    """The files of AMD's driver. A command sees them, and no other GPU's, after `enter`."""

    def __init__(self, folder, *targets):
        self.folder, self.dev, self.count = folder, folder / "dev", 0
        for name in ("dri", "pts", "shm"):
            (self.dev / name).mkdir(parents=True)
        for name in ("null", "zero", "urandom", "tty", "kfd"):
            (self.dev / name).touch()
        (self.dev / "fd").symlink_to("/proc/self/fd")
        (self.dev / "stdout").symlink_to("/proc/self/fd/1")
        as_root = ["--user", "--map-root-user"] if os.geteuid() else []
        self.enter = ["unshare", *as_root, "--mount", "sh", "-c", _MOUNT_AMD, str(folder)]
        self._add_node(0, 0, cpu_cores_count=2, simd_count=0)
        for target in targets:
            self.add(target)

    @staticmethod
    def uuid(index):
        return f"GPU-{0xA0 + index:x}00000000000000"

    def render_node(self, index):
        return self.dev / f"dri/renderD{128 + index}"

    def add(self, target, card=None, partition=0):
        """The partitions of one card have its UUID and its place on the bus."""
        index, self.count = self.count, self.count + 1
        card = index if card is None else card
        self._add_node(
            index + 1,
            1000 + index,
            cpu_cores_count=0,
            simd_count=1216,
            simd_per_cu=4,
            gfx_target_version=target,
            location_id=(0x10 + card) << 8 | partition,
            domain=0,
            drm_render_minor=128 + index,
            unique_id=0 if target == INTEGRATED else int(self.uuid(card)[4:], 16),
        )
        self.render_node(index).touch()

    def _add_node(self, number, gpu_id, **properties):
        node = self.folder / f"virtual/kfd/kfd/topology/nodes/{number}"
        node.mkdir(parents=True)
        (node / "gpu_id").write_text(f"{gpu_id}\n")
        (node / "name").write_text("ip discovery\n" if gpu_id else "\n")
        (node / "properties").write_text("".join(f"{k} {v}\n" for k, v in properties.items()))
