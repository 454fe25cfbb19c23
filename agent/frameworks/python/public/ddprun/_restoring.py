"""Turns pieces back into a tree of state, also for another number of ranks."""

from __future__ import annotations

import importlib
import io
import json
import math
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any

from . import _layout
from ._layout import INDEX, OWN, PARAMETERS, Path, Shard

# A piece's parts: each a memory, and how much of it is used.
Piece = Sequence[tuple[Any, int]]


class Misfit(Exception):
    """The snapshot is not of this program's state."""


class _Region:
    """A DTensor whose local shard is put together from those that ranks had before."""

    def __init__(self, tensor: Any) -> None:
        self._local, self._offsets = tensor._local_tensor, _layout.offsets_of(tensor)
        self._seen: set[tuple[int, ...]] = set()
        self.missing: int = self._local.numel()

    def fill(self, chunk: Any, offsets: tuple[int, ...]) -> None:
        if offsets in self._seen or chunk.numel() == 0:
            return
        self._seen.add(offsets)
        target = self._local
        for axis, (ours, theirs) in enumerate(zip(self._offsets, offsets)):
            start = max(ours, theirs)
            length = min(ours + target.size(axis), theirs + chunk.size(axis)) - start
            if length <= 0:
                return
            target = target.narrow(axis, start - ours, length)
            chunk = chunk.narrow(axis, start - theirs, length)
        target.copy_(chunk)
        self.missing -= target.numel()


class _Reader(pickle.Unpickler):
    def __init__(self, piece: Piece, live: object, in_place: Collection[str]) -> None:
        memory, size = piece[OWN]
        length = int.from_bytes(memory[size - 8 : size], "little")
        super().__init__(io.BytesIO(memory[size - 8 - length : size - 8]))
        self._piece = piece
        self._live = {
            path: each for path, each in _layout.items_of(live) if _layout.is_tensor(each)
        }
        self._devices = {each.device.type: each.device for each in self._live.values()}
        self._homes = {  # by where their data ends
            entry["offset"] + entry["length"]: self._live.get(tuple(entry["path"]))
            for entry in (_index_of(piece) if in_place else ())
            if entry["part"] == PARAMETERS and entry["path"][0] in in_place
        }
        self.regions: list[tuple[Path | None, _Region]] = []

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (_layout.__name__, _layout.stored_tensor.__name__):
            return self._tensor
        return super().find_class(module, name)

    def _tensor(
        self,
        part: int,
        offset: int,
        dtype: str,
        shape: tuple[int, ...],
        device: str,
        requires_grad: bool,
        shard: tuple[Any, ...] | None,
    ) -> Any:
        torch = importlib.import_module("torch")
        stored = _layout.view_of(self._piece[part][0], offset, getattr(torch, dtype), shape)
        if shard:
            return self._sharded(stored, Shard(*shard))
        home: Any = self._homes.get(offset + stored.nbytes) if part == PARAMETERS else None
        if _is_like(home, stored):
            # The module's load_state_dict then finds that it has nothing to copy.
            return home.detach().copy_(stored).requires_grad_(requires_grad)
        # A module copies its parameters, and a second set of them might not fit on the GPU.
        if part == PARAMETERS or (device == "cuda" and not torch.cuda.is_available()):
            device = "cpu"
        return stored.to(self._devices.get(device, device), copy=True).requires_grad_(requires_grad)

    def _sharded(self, stored: Any, shard: Shard) -> Any:
        like: Any = self._live.get(shard.like or ())
        if not _layout.is_sharded(like):
            raise Misfit(f"{name_of(shard.path or ())} was sharded, and nothing here is like it")
        tensor = importlib.import_module("torch.distributed.tensor").empty(
            shard.shape,
            dtype=stored.dtype,
            device_mesh=like.device_mesh,
            placements=shard.placements or like.placements,
        )
        self.regions.append((shard.path, region := _Region(tensor)))
        region.fill(stored, shard.offsets)
        return tensor


def _index_of(piece: Piece) -> Any:
    return json.loads(piece[INDEX][0][: piece[INDEX][1]])


def _is_like(live: Any, stored: Any) -> bool:
    return (
        type(live) is type(stored)
        and (live.layout, live.dtype, live.shape) == (stored.layout, stored.dtype, stored.shape)
        and live.is_contiguous()
        and not live.is_meta
    )


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def restore(
    read: Callable[[int], Piece], ranks: Sequence[int], live: object, in_place: Collection[str] = ()
) -> Any:
    """The tree of the first of these ranks. The others are read for as long as shards lack data.

    `live` is the program's tree as it is now, which tells where its tensors belong.
    """
    reader = _Reader(read(ranks[0]), live, in_place)
    try:
        tree = reader.load()
    except (AttributeError, ImportError) as error:
        raise Misfit(f"it holds an object that this program lacks: {error}") from error
    for rank in [*ranks[1:], None]:
        wanting = {path: region for path, region in reader.regions if region.missing > 0}
        if not wanting:
            break
        if rank is None:
            names = ", ".join(name_of(path or ()) for path in wanting)
            raise Misfit(f"no rank had this one's shard of {names}")
        piece, torch = read(rank), importlib.import_module("torch")
        for entry in _index_of(piece):
            if (region := wanting.get(tuple(entry["path"]))) and "sizes" in entry:
                dtype, sizes = getattr(torch, entry["dtype"]), entry["sizes"]
                offset = entry["offset"] + entry["length"] - math.prod(sizes) * dtype.itemsize
                chunk = _layout.view_of(piece[entry["part"]][0], offset, dtype, sizes)
                region.fill(chunk, tuple(entry["offsets"]))
    return tree
