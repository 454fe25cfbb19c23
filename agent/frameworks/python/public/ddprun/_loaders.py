"""One pass over a loader, which can be taken up again at any batch."""

from __future__ import annotations

import collections
import copy
import itertools
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import _generators, _sigterm

# Loading batches again also restores a data set's own generators, but may take only this long.
_REPLAY_SECONDS = 1.0
_END = object()


def is_indexed(loader: Any) -> bool:
    """Whether it is a plain DataLoader, which fetches what a sampler names."""
    data = sys.modules.get("torch.utils.data")
    return (
        data is not None
        and getattr(type(loader), "__iter__", None) is data.DataLoader.__iter__
        and not isinstance(loader.dataset, data.IterableDataset)
        and getattr(loader, "in_order", True)
    )


def parts_of(loader: Any) -> list[Any]:
    """The objects on whose state the order of its batches may depend."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    # Accelerate shards a batch sampler by wrapping it.
    inner = getattr(batch_sampler, "batch_sampler", None)
    samplers = [getattr(each, "sampler", None) for each in (loader, batch_sampler, inner)]
    return [loader, getattr(loader, "dataset", None), batch_sampler, *samplers]


def _fingerprint(value: Any, depth: int = 3) -> str:
    """A few values from a batch: cheap at any size, and never a wait for the GPU."""
    if isinstance(value, (bool, int, float, str, bytes)):
        return repr(value[:64] if isinstance(value, (str, bytes)) else value)
    if isinstance(value, (Mapping, list, tuple)) and depth:
        values = value.values() if isinstance(value, Mapping) else value
        return ",".join(_fingerprint(each, depth - 1) for each in itertools.islice(values, 4))
    kind = type(value).__name__
    if kind == "ndarray" and not value.dtype.hasobject:
        return repr(value.flat[:: value.size // 8 + 1].tolist())
    if kind == "Tensor" and value.is_cpu and not value.is_nested and not value.is_sparse:
        return repr(value.reshape(-1)[:: value.numel() // 8 + 1].tolist())
    return kind


class Pass:
    """Of any iterable. It is taken up by loading the earlier batches again."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.count = 0  # of batches given out
        self.check = 0  # differs if they were other batches
        self._batches: Iterator[Any] = iter(())

    def begin(self) -> None:
        self.count = self.check = 0
        self._batches = iter(self.loader)

    def lasting_generators(self) -> dict[int, bytes]:
        """Those of loader processes that go on into the next pass."""
        return {}

    def end(self) -> None:
        """Lets its processes go."""
        self._batches = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batch = next(self._batches)
        self.count += 1
        self.check = zlib.crc32(_fingerprint(batch).encode(errors="replace"), self.check)
        return batch

    def save(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, "count": self.count, "check": self.check}

    def take_up(self, saved: dict[str, Any], rewind: Any) -> bool:
        """False if the loader now gives other batches. `rewind` resets what it depends on."""
        rewind()
        self.begin()
        while self.count < saved["count"] and next(self, _END) is not _END:
            pass
        return bool((self.count, self.check) == (saved["count"], saved["check"]))


class StatefulPass(Pass):
    """Of a loader that keeps its own position, as torchdata's does."""

    loader: Any

    def save(self) -> dict[str, Any]:
        return super().save() | {"loader": self.loader.state_dict()}

    def take_up(self, saved: dict[str, Any], rewind: Any) -> bool:
        self.loader.load_state_dict(saved["loader"])
        self.begin()
        self.count = saved["count"]
        return True


class _Indices:
    """Stands in for a sampler: leaves out its first batches, and notes the others."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self.skipped, self.is_cut = sampler, 0, False
        self.checks: collections.deque[int] = collections.deque()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # A sampler that is no generator draws its order here and now, as it would without this.
        return self._each(iter(self._sampler))

    def _each(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.checks.clear()
        check = 0
        for count, indices in enumerate(batches):
            check = zlib.crc32(repr(indices).encode(errors="replace"), check)
            if count >= self.skipped:
                self.checks.append(check)
                yield indices
                if self.is_cut:
                    return


def is_twin(loader: Any) -> bool:
    return any(isinstance(each, _Indices) for each in (loader.sampler, loader.batch_sampler))


class _InLoaderProcess:
    """Sends a loader process's generators along with each batch, and sets them when it starts."""

    def __init__(self, loader: Any) -> None:
        self._collate, self._initialise = loader.collate_fn, loader.worker_init_fn
        self._outlasts_sigterm = _sigterm.is_deferred
        self.generators: dict[int, bytes] = {}

    def initialise(self, worker: int) -> None:
        if self._outlasts_sigterm:
            _sigterm.heed_only_parents()
        if self._initialise:
            self._initialise(worker)
        if worker in self.generators:
            _generators.restore(self.generators[worker])

    def collate(self, samples: Any) -> tuple[Any, bytes]:
        return self._collate(samples), _generators.capture(with_gpu=False)


class IndexedPass(Pass):
    """Of a plain DataLoader. Its processes take batches in turn, so it can skip whole rounds."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.may_skip = True
        self._workers: int = loader.num_workers
        self._lasts: bool = loader.persistent_workers
        # Its processes' generators: now, and when this round and this pass began.
        self._now: dict[int, bytes] = {}
        self._at_round: dict[int, bytes] = {}
        self._at_start: dict[int, bytes] = {}
        self._twin: Any = None

    def begin(
        self, skipped: int = 0, generators: dict[int, bytes] | None = None, draws_seed: bool = True
    ) -> None:
        if generators is not None or not self._lasts:
            self._twin, self._now = None, dict(generators or {})
        if self._twin is None:
            self._make_twin()
        else:
            self._drain()
        if not draws_seed:
            vars(self._twin)["generator"] = sys.modules["torch"].Generator()
        self._at_start, self._at_round = dict(self._now), dict(self._now)
        self.count = self._indices.skipped = skipped
        self.check = 0
        self._batches = iter(self._twin)

    def _drain(self) -> None:
        """After a pass that was left early, lasting processes have drawn for further batches."""
        self._indices.is_cut, self._batches = True, self._twin._iterator
        while next(self, _END) is not _END:
            pass
        self._indices.is_cut = False

    def lasting_generators(self) -> dict[int, bytes]:
        return dict(self._now) if self._lasts else {}

    def _make_twin(self) -> None:
        """The user's loader stays as it is."""
        loader: Any = self.loader
        self._twin = copy.copy(loader)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._indices = _Indices(getattr(loader, name))
        vars(self._twin).update({name: self._indices, "_iterator": None})
        if self._workers:
            inside = _InLoaderProcess(loader)
            inside.generators = dict(self._now)
            vars(self._twin).update(collate_fn=inside.collate, worker_init_fn=inside.initialise)

    def __next__(self) -> Any:
        batch = next(self._batches)
        if self._workers:
            if (worker := self.count % self._workers) == 0:
                self._at_round = dict(self._now)
            batch, self._now[worker] = batch
        self.count += 1
        self.check = self._indices.checks.popleft()
        return batch

    def save(self) -> dict[str, Any]:
        return super().save() | {
            "workers": self._workers,
            "at_start": self._at_start,
            "at_round": self._at_round,
        }

    def take_up(self, saved: dict[str, Any], rewind: Any) -> bool:
        count, is_same = saved["count"], saved.get("workers") == self._workers
        at_start = saved["at_start"] if is_same else {}

        def replay(skipped: int, generators: dict[int, bytes], may_give_up: bool) -> bool:
            rewind()
            # Processes that last draw their seed in the first pass only.
            self.begin(skipped, generators, draws_seed=not (self._lasts and at_start))
            deadline = time.monotonic() + _REPLAY_SECONDS
            while self.count < count and next(self, _END) is not _END:
                if may_give_up and time.monotonic() > deadline and self.count < last_round:
                    return False
            return True

        last_round = (count - 1) - (count - 1) % max(self._workers, 1)
        if not replay(0, at_start, self.may_skip):
            replay(last_round, saved["at_round"] if is_same else {}, False)
            self._at_start = at_start
        return bool((self.count, self.check) == (count, saved["check"]))
