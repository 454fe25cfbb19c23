"""The states of the random generators that a process has without asking."""

from __future__ import annotations

import importlib
import pickle
import random
import sys
from typing import Any


def capture(with_gpu: bool = True) -> bytes:
    states: dict[str, Any] = {"python": random.getstate()}
    if "numpy.random" in sys.modules:
        states["numpy"] = sys.modules["numpy.random"].get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        states["torch"] = to_bytes(torch.get_rng_state())
        if with_gpu and torch.cuda.is_initialized():
            states["cuda"] = to_bytes(torch.cuda.get_rng_state())
    return pickle.dumps(states, 4)


def restore(captured: bytes) -> None:
    states = pickle.loads(captured)
    random.setstate(states["python"])
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(states["numpy"])
    if "torch" in states:
        torch = importlib.import_module("torch")
        torch.set_rng_state(to_tensor(states["torch"]))
        if "cuda" in states and torch.cuda.is_available():
            torch.cuda.set_rng_state(to_tensor(states["cuda"]))


def to_bytes(state: Any) -> bytes:
    data = bytearray(len(state))
    sys.modules["torch"].frombuffer(data, dtype=state.dtype).copy_(state)
    return bytes(data)


def to_tensor(data: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
