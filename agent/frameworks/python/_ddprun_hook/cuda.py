"""Asks the CUDA runtime that PyTorch has loaded how far a GPU has come.

The calls go through ctypes, which lets go of the GIL, since any of them can block behind a GPU that
hangs.
"""

from __future__ import annotations

import _thread
import ctypes
import itertools
import sys
import time

from . import Harmless

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NOT_READY = 600
_WITHOUT_TIMING = 2
_RELAXED_CAPTURE = 2
# More than the flight recorder remembers, and than CUDA lets a host run ahead.
MARKS_KEPT = 2048

_runtime = ctypes.CDLL(None)


def _torch() -> Any:
    return sys.modules["torch"]


def is_reachable() -> bool:
    """Not if PyTorch was linked with the runtime's static library, nor under ROCm. There any CUDA
    runtime is another library's, and HIP's hipStreamQuery adds to the stream that it asks about."""
    return hasattr(_runtime, "cudaStreamQuery") and not _torch().version.hip


def is_capturing() -> bool:
    return bool(_torch()._C._cuda_isCurrentStreamCapturing())


def current_device() -> int:
    return int(_torch()._C._cuda_getDevice())


def _select(device: int) -> None:
    """For the hook's thread, whose queries would otherwise spoil another thread's graph capture."""
    _runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
    _runtime.cudaSetDevice(device)


def busy_device() -> int | None:
    """One whose default stream has work left. It also readies this thread for other queries."""
    torch = _torch()
    if not is_reachable() or not torch.cuda.is_initialized():
        return None
    # Selecting any other device would take memory on another rank's GPU.
    for device in filter(torch._C._cuda_hasPrimaryContext, range(torch._C._cuda_getDeviceCount())):
        _select(device)
        if _runtime.cudaStreamQuery(None) == _NOT_READY:
            return int(device)
    return None


class Mark:
    """An event in the current stream, which shows later whether the GPU has come that far.

    Events are reused, so a mark is good until MARKS_KEPT more have been made.
    """

    __slots__ = ("_event", "_number")
    _numbers = itertools.count()
    _newest = 0
    _events: dict[tuple[int, int], ctypes.c_void_p] = {}

    def __init__(self, device: int) -> None:
        binding = _torch()._C
        self._number = Mark._newest = next(self._numbers)
        slot = (device, self._number % MARKS_KEPT)
        previous = binding._cuda_exchangeDevice(device)
        event = self._events.get(slot)
        if not event:
            event = self._events[slot] = ctypes.c_void_p()
            _runtime.cudaEventCreateWithFlags(ctypes.byref(event), _WITHOUT_TIMING)
        self._event = event
        stream = ctypes.c_void_p(binding._cuda_getCurrentRawStream(device))
        if _runtime.cudaEventRecord(event, stream):
            # PyTorch would find the error after its next launch, and take it for that kernel's.
            _runtime.cudaGetLastError()
        if previous != device:
            binding._cuda_maybeExchangeDevice(previous)

    def is_ahead(self) -> bool:
        """Whether the GPU is known not to have reached it."""
        is_kept = Mark._newest - self._number < MARKS_KEPT
        return is_kept and bool(_runtime.cudaEventQuery(self._event) == _NOT_READY)


class Probe:
    """A mark at the end of a busy default stream, which tells a GPU that hangs from one that works.

    A thread of its own puts it there, since CUDA blocks whoever adds to a full queue.
    """

    def __init__(self, device: int) -> None:
        self.made_at = time.monotonic()
        self._mark: Mark | None = None
        self._is_placed = False
        _thread.start_new_thread(self._place, (device,))

    def _place(self, device: int) -> None:
        with Harmless():
            _select(device)
            self._mark = Mark(device)
        self._is_placed = True

    def is_ahead(self) -> bool:
        return not self._is_placed or (self._mark is not None and self._mark.is_ahead())
