"""The states of a process's global random generators, and of those given to ddprun.State."""

from __future__ import annotations

import importlib
import pickle
import random
import sys
from typing import Any

given: list[Any] = []


def is_generator(value: object) -> bool:
    kinds = (("numpy.random", "Generator"), ("numpy.random", "RandomState"), ("torch", "Generator"))
    return isinstance(value, random.Random) or any(
        isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds
    )


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    if hasattr(generator, "manual_seed"):
        return to_bytes(generator.get_state())
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    elif hasattr(generator, "getstate"):
        generator.setstate(state)
    else:
        generator.set_state(to_tensor(state) if isinstance(state, bytes) else state)


def capture(with_gpu: bool = True) -> bytes:
    states: dict[str, Any] = {"python": random.getstate(), "given": list(map(_state_of, given))}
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
    for each, state in zip(given, states["given"]):
        _set(each, state)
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


def are_alike(first: bytes, second: bytes) -> bool:
    """Equal states need not give the same pickle."""
    states = [pickle.loads(each) for each in (first, second)]
    shared = states[0].keys() & states[1].keys()
    return all(_plain(states[0][name]) == _plain(states[1][name]) for name in shared)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(each) for name, each in state.items()}
    if isinstance(state, (list, tuple)):
        return list(map(_plain, state))
    return state.tolist() if hasattr(state, "tolist") else state
