"""Copies tensors into a snapshot's buffers."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from ._layout import OWN, Layout, view_of
from ._link import Buffer
from ._restoring import name_of

_streams: dict[Any, Any] = {}  # by device


class Copying:
    """Begins the copy. From a GPU, it goes on after the constructor has returned."""

    def __init__(self, layout: Layout, buffers: Sequence[Buffer]) -> None:
        layout.write_all_but_tensors([each.memory for each in buffers])
        self._events: list[tuple[Any, Any]] = []
        self._learned: list[tuple[str, Any]] = []
        by_device: dict[Any, list[tuple[Any, Any]]] = {}
        for part, offset, _, tensor, path in layout.copies:
            target = view_of(buffers[part].memory, offset, tensor.dtype, tensor.shape)
            by_device.setdefault(tensor.device, []).append((target, tensor.detach()))
            # A buffer or a counter may hold NaN on purpose.
            if part != OWN and tensor.is_floating_point() and tensor.element_size() > 1:
                self._learned.append((name_of(path or ()), target))
        for device, pairs in by_device.items():
            if device.type == "cuda":
                self._copy_from_gpu(device, pairs)
            else:
                for target, tensor in pairs:
                    target.copy_(tensor)

    def _copy_from_gpu(self, device: Any, pairs: list[tuple[Any, Any]]) -> None:
        cuda = sys.modules["torch"].cuda
        if device not in _streams:
            _streams[device] = cuda.Stream(device)
        stream, training = _streams[device], cuda.current_stream(device)
        began, ended = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        stream.wait_stream(training)
        began.record(stream)
        with cuda.stream(stream):
            for target, tensor in pairs:
                target.copy_(tensor, non_blocking=True)
        ended.record(stream)
        # Any later kernel may change what is being copied. The host does not wait.
        training.wait_event(ended)
        self._events.append((began, ended))

    def wait(self) -> float | None:
        """The seconds for which GPUs were held up, or None if the program has ended meanwhile."""
        while not all(ended.query() for _, ended in self._events):
            if not threading.main_thread().is_alive():
                return None
            time.sleep(0.002)
        return max((began.elapsed_time(ended) / 1000 for began, ended in self._events), default=0)

    def first_with_nan(self) -> str | None:
        return next(
            (name for name, each in self._learned if each.numel() and each.max().isnan()), None
        )
