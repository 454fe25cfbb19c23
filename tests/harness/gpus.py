"""Machines with stand-ins for NVIDIA's libraries."""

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
