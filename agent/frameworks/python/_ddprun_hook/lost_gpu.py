"""Keeps a worker that was given a GPU from falling back to the CPU when CUDA or HIP fails."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CUDA_FAILS = "CUDA cannot start, and any warning above says why"
_HIP_FAILS = "HIP finds none; see that rocminfo lists it, and that this PyTorch supports it"
_WRONG_BUILD = "this worker was given an AMD GPU, but its PyTorch is not built for ROCm"


def install(given: dict[str, str]) -> None:
    """NVML works with a driver that is too old for PyTorch, or that lacks its fabric manager, so
    the agent cannot see those. torch.cuda.is_available() only warns, and answers False."""
    native: Any = sys.modules["torch._C"]
    count_gpus, pid = native._cuda_getDeviceCount, os.getpid()
    is_amd = given.get("DDPRUN_GPU_VENDOR") == "amd"
    lists = ["CUDA_VISIBLE_DEVICES"]
    if is_amd:
        lists += ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]

    def count_gpus_or_raise() -> int:
        count: int = count_gpus()
        is_as_given = all(os.environ.get(name) == given.get(name) for name in lists)
        if count > 0 or not is_as_given or os.getpid() != pid:
            return count
        # PyPI's PyTorch is built for CUDA, and many who run it on the CPU have a Radeon.
        if is_amd and not sys.modules["torch.version"].hip:
            native._cuda_getDeviceCount = count_gpus
            print(f"ddprun: warning: {_WRONG_BUILD}", file=sys.stderr)
            return count
        raise RuntimeError(
            f"this worker was given a GPU, but {_HIP_FAILS if is_amd else _CUDA_FAILS}; to run "
            "without GPUs, give ddprun --device cpu"
        )

    native._cuda_getDeviceCount = count_gpus_or_raise
