"""Tells apart the trainings that one line of a script begins, as in a cross-validation."""

from __future__ import annotations

import itertools
import re
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any

from ._layout import is_tensor, local_of

DATA, FOLDER = "data", "output folder"

_SCALARS = (type(None), bool, int, float, str, bytes)
_MOST_VALUES, _MOST_ITEMS, _MOST_NUMBERS = 20_000, 256, 1024
# Private, but they hold the rows of a split in `datasets`, and the number of Optuna's trial.
_TELLING = ("_indices", "_trial_id")


def _spread(count: int, most: int) -> slice:
    return slice(None, None, count // most + 1)


def _has_base(value: object, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)


def public_attributes(value: object) -> dict[str, Any]:
    found = getattr(value, "__dict__", {}).items()
    return {name: each for name, each in found if name in _TELLING or not name.startswith("_")}


class _Sketch:
    """Reads a bounded part of any value, with no address in it. It loads no sample."""

    def __init__(self) -> None:
        self._left = _MOST_VALUES

    def of(self, value: Any, depth: int) -> object:
        self._left -= 1
        if type(value) in _SCALARS:
            return value
        try:
            if self._left > 0 and depth > 0:
                return type(value).__name__, self._inside(value, depth - 1)
        except Exception:  # such as a lazy parameter's
            pass
        return type(value).__name__

    def _inside(self, value: Any, depth: int) -> object:
        if is_tensor(value):
            flat = local_of(value).detach().reshape(-1)
            return tuple(value.shape), flat[_spread(len(flat), _MOST_NUMBERS)].tolist()
        if _has_base(value, "ndarray"):
            some = value.flat[_spread(value.size, _MOST_NUMBERS)].tolist()
            return value.shape, [self.of(each, depth) for each in some]
        if isinstance(value, (list, tuple)):
            some = value[_spread(len(value), _MOST_ITEMS)]
            return len(value), [self.of(each, depth) for each in some]
        if isinstance(value, (set, frozenset)):
            return len(value), sorted(repr(each) for each in value if type(each) in _SCALARS)
        if isinstance(value, Mapping):
            items = itertools.islice(value.items(), _MOST_ITEMS)
            return sorted(repr((self.of(key, depth), self.of(each, depth))) for key, each in items)
        if isinstance(value, types.FunctionType):
            return value.__qualname__, value.__code__.co_firstlineno
        if isinstance(value, (type, types.ModuleType)):
            return value.__name__
        # The adapters say what counts of these, and the rest differs in every attempt.
        if _has_base(value, "Module", "Trainer", "Logger", "PartialState"):
            return None
        if attributes := public_attributes(value):
            return self._inside(attributes, depth)
        return re.sub(r"0x[0-9a-f]+", "", repr(value))


def digest(value: object) -> int:
    return zlib.crc32(repr(_Sketch().of(value, 6)).encode(errors="replace"))


def marks_of(model: Any, about: dict[str, Any], variables: dict[str, Any] | None) -> dict[str, int]:
    """`variables` are those of the loops around the training, and None if there is no loop."""
    if variables is None:
        return {name: digest(about[name]) for name in (DATA, FOLDER)}
    loader = sys.modules["torch.utils.data"].DataLoader
    marks = {f"`{name}`": digest(each) for name, each in variables.items()}
    marks |= {name: digest(each) for name, each in about.items()}
    # A loader's sampler knows the number of ranks.
    settings = [
        digest({name: each for name, each in found.items() if not isinstance(each, loader)})
        for found in map(public_attributes, model.modules())
    ]
    weights = [digest(each) for each in model.parameters()]
    for name, digests in {"model's attributes": settings, "starting weights": weights}.items():
        marks[name] = zlib.crc32(repr(digests).encode())
    return marks


def differences(ours: dict[str, int], theirs: dict[str, int], is_in_loop: bool) -> list[str]:
    """What shows that they are of two trainings.

    Outside a loop, the same training may well have unseeded weights, a folder named by the time or
    changed settings. Only other data in another folder are then another training's.
    """
    if is_in_loop:
        return [name for name in ours if ours[name] != theirs.get(name)]
    differing = [name for name in (DATA, FOLDER) if theirs.get(name, ours[name]) != ours[name]]
    return differing if len(differing) == 2 else []
