"""Lays out a tree of state as the four parts of a rank's piece.

The first two hold parameters and optimiser state, which ranks often have alike. The third holds all
other tensors, and ends with a pickle of the tree and that pickle's length. The last is the index of
items, from which the agent makes torch.distributed.checkpoint's metadata.
"""

from __future__ import annotations

import json
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import _blobs

Path = tuple[Any, ...]

PARAMETERS, OPTIMIZER, OWN, INDEX = range(4)
_ALIGNMENT = 64
_PLAIN = (type(None), bool, int, float, str)

_offsets: dict[object, tuple[int, ...]] = {}


class Shard(NamedTuple):
    """A DTensor, less its mesh, which no other process could use."""

    path: Path | None
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    like: Path | None  # a tensor on the same mesh
    placements: Any  # None if they are that tensor's


class Copy(NamedTuple):
    part: int
    offset: int  # of the data, which the header precedes
    header: bytes
    tensor: Any
    path: Path | None


def stored_tensor(*_: object) -> None:
    """Its name stands for a tensor in the pickle. _restoring.py puts its own function there."""
    raise pickle.UnpicklingError("only ddprun.State can load this")


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_sharded(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def local_of(tensor: Any) -> Any:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def items_of(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """With the paths that torch.distributed.checkpoint would give them."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from items_of(each, (*path, str(key)))
    elif _has_items(value):
        for at, each in enumerate(value):  # type: ignore[arg-type]
            yield from items_of(each, (*path, at))
    else:
        yield path, value


def _has_items(value: object) -> bool:
    return isinstance(value, list) and any(
        isinstance(each, Mapping) or is_tensor(each) or _has_items(each) for each in value
    )


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return type(value) in _PLAIN


def _is_dense(tensor: Any) -> bool:
    """Any other is left to its own way of pickling."""
    torch = sys.modules["torch"]
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
    )


def view_of(memory: Any, offset: int, dtype: Any, shape: Sequence[int]) -> Any:
    torch = sys.modules["torch"]
    count = torch.Size(shape).numel()
    if count == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)


class _Chunks(list[memoryview]):
    """A file that copies nothing. A pickler hands it large arrays and strings as they are."""

    def write(self, chunk: Any) -> None:
        self.append(pickle.PickleBuffer(chunk).raw())


class Layout(pickle.Pickler):
    """Where everything in a tree goes. No tensor's data is touched yet."""

    def __init__(self, tree: object, modules: Iterable[Any], optimizers: Iterable[Any]) -> None:
        pickled = _Chunks()
        super().__init__(pickled, 5)
        self.copies: list[Copy] = []
        self.sizes = [0, 0, 0, 0]
        self._entries: list[dict[str, object]] = []
        self._places: dict[object, Copy] = {}
        self._parts = _parts_by_address(modules, optimizers)
        items = list(items_of(tree))
        self._paths: dict[int, list[Path]] = {}
        self._likes: dict[object, Path] = {}
        # Parameters first: a fresh optimiser has no state yet to be like.
        for path, each in sorted(
            (item for item in items if is_tensor(item[1])), key=lambda item: self._part_of(item[1])
        ):
            self._paths.setdefault(id(each), []).append(path)
            if is_sharded(each):
                self._likes.setdefault((each.device_mesh, each.placements), path)
                self._likes.setdefault(each.device_mesh, path)
        self.dump(tree)

        self.tail_offset, tail = self.sizes[OWN], bytearray()
        for path, value in items:
            if _is_plain(value):
                blob, offset = _blobs.of_value(value), self.tail_offset + len(tail)
                self._entries.append(
                    {"path": path, "part": OWN, "offset": offset, "length": len(blob)}
                )
                tail += blob
        length = sum(map(len, pickled))
        self._tail: list[Any] = [tail, *pickled, length.to_bytes(8, "little")]
        self.index = json.dumps(self._entries, ensure_ascii=False).encode(errors="replace")
        self.sizes[OWN:] = self.tail_offset + len(tail) + length + 8, len(self.index)

    def _part_of(self, tensor: Any) -> int:
        local = local_of(tensor)
        return self._parts.get(local.data_ptr(), OWN) if _is_dense(local) else OWN

    def reducer_override(self, value: Any) -> Any:
        if not is_tensor(value) or not _is_dense(local := local_of(value)):
            return NotImplemented
        paths = self._paths.get(id(value), [])
        path, shape = next(iter(paths), None), tuple(local.shape)
        copy = self._place(local, path)
        entry: dict[str, object] = {
            "dtype": str(local.dtype).removeprefix("torch."),
            "shape": tuple(value.shape),
            "part": copy.part,
            "offset": copy.offset - len(copy.header),
            "length": len(copy.header) + local.numel() * local.element_size(),
        }
        shard = None
        if is_sharded(value):
            like = self._likes.get((value.device_mesh, value.placements))
            is_parameters_like = like is not None and like != path or copy.part == PARAMETERS
            shard = Shard(
                path,
                tuple(value.shape),
                offsets_of(value),
                like if is_parameters_like else self._likes.get(value.device_mesh),
                None if is_parameters_like else value.placements,
            )
            entry |= {"offsets": shard.offsets, "sizes": shape}
        self._entries += [{"path": each, **entry} for each in paths]
        place = (copy.part, copy.offset, entry["dtype"], shape)
        return stored_tensor, (
            *place,
            local.device.type,
            value.requires_grad,
            shard and tuple(shard),
        )

    def _place(self, tensor: Any, path: Path | None) -> Copy:
        """Tied weights are stored once."""
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in self._places:
            part, size = self._part_of(tensor), tensor.numel() * tensor.element_size()
            header = _blobs.tensor_header(tensor.dtype, tuple(tensor.shape), size)
            offset = -(-(self.sizes[part] + len(header)) // _ALIGNMENT) * _ALIGNMENT
            self.sizes[part] = offset + size
            self._places[key] = Copy(part, offset, header, tensor, path)
            self.copies.append(self._places[key])
        return self._places[key]

    def write_all_but_tensors(self, memories: Sequence[Any]) -> None:
        """Padding too, since equal state must give equal bytes."""
        ends = [0, 0, 0]
        for copy in self.copies:
            start = ends[copy.part]
            memories[copy.part][start : copy.offset] = copy.header.rjust(copy.offset - start, b"\0")
            ends[copy.part] = copy.offset + copy.tensor.numel() * copy.tensor.element_size()
        start = self.tail_offset
        for chunk in self._tail:
            memories[OWN][start : (start := start + len(chunk))] = chunk
        memories[INDEX][: len(self.index)] = self.index


def _parts_by_address(modules: Iterable[Any], optimizers: Iterable[Any]) -> dict[int, int]:
    states = (state for each in optimizers for state in each.state.values())
    groups = {
        OPTIMIZER: [each for state in states if isinstance(state, dict) for each in state.values()],
        PARAMETERS: [each for module in modules for each in module.parameters()],
    }
    return {
        local_of(each).data_ptr(): part
        for part, values in groups.items()
        for each in values
        if is_tensor(each) and _is_dense(local_of(each))
    }


def offsets_of(tensor: Any) -> tuple[int, ...]:
    """Where a DTensor's local shard lies in the whole."""
    key = (tensor.shape, tensor.device_mesh, tensor.placements)
    if key not in _offsets:
        _offsets[key] = tuple(tensor.__create_chunk_list__()[0].offsets)
    return _offsets[key]
