"""What a State does under the launcher. Only then is this imported."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from ._buckets import BucketOrder
from ._lasting import LastingLoaders
from ._layout import Layout
from ._loop_end import LoopEnd
from ._loops import Commit, Place, stack_of
from ._objects import Objects
from ._position import Position
from ._prelude import Prelude
from ._restoring import Misfit
from ._sharding import Sharding
from ._snapshots import Snapshots, say


class _Opaque:
    """Keeps ddprun's own bookkeeping out of the items that users see on disk."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Tracking:
    def __init__(self, address: str, given: dict[str, Any]) -> None:
        self._snapshots = snapshots = Snapshots(address)
        self._objects = Objects(given)
        self._position = Position(given.values())
        self._shardings = [Sharding(each, 1) for each in self._objects.modules]
        self.step, self.epoch, order, started = 0, 0, None, 0
        record, restore = {}, None
        if snapshots.step is not None:
            live = self._objects.tree()
            stored = snapshots.restore(live, self._objects.module_names())
            try:
                if "kinds" not in stored.get("ddprun", {}):
                    raise Misfit("a trainer wrote it, and not ddprun.State")
                is_resized = snapshots.earlier_world_size != snapshots.world_size
                self._objects.load(live, stored, is_resized)
            except Misfit as error:
                snapshots.refuse(str(error))
            own = stored["ddprun"]
            self.step, self.epoch = own["step"], own["epoch"]
            position, order, started = own["position"].value
            restore = functools.partial(self._position.load, position)
            # A new rank keeps its own generators.
            if "prelude" in own and snapshots.rank < snapshots.earlier_world_size:
                record = own["prelude"].value
        self._buckets = BucketOrder(self._objects.modules, order)
        self._lasting = LastingLoaders(started)
        self._fetcher: int | None = None  # the thread that is in `batches`
        self._waiting: int | None = None  # a committed step that waits for the next batch
        self._has_batches = False
        self._creation = stack_of(sys._getframe(2))
        self._loop_end = LoopEnd(snapshots, self._creation)
        self._prelude = Prelude(record, restore)

    def note_read(self) -> None:
        """The program reads its step or epoch."""
        if not self._prelude.is_compiling() and not self._loop_end.last_commit:
            frame = sys._getframe(2)
            self._prelude.on_read(Place(frame.f_code, frame.f_lineno))

    def commit(self, step: int, epoch: int) -> None:
        """Inside `batches`, the snapshot waits until the program asks for another batch.

        By then it has run what follows its commit, such as an evaluation or a `break`. A resumed
        loop also has a batch left, so what follows the loop finds its variables set.
        """
        stack = stack_of(sys._getframe(2))
        if not self._loop_end.last_commit:
            self._prelude.on_commit(lambda: Commit(stack, self._creation), self._has_batches)
        self._loop_end.note_commit(stack)
        is_in_step = self._fetcher == threading.get_ident()
        if self._waiting is not None:
            self._snapshots.pass_over(self._waiting)
        self._buckets.settle()
        self._objects.end_step()
        self._waiting = step
        if not is_in_step:
            self._offer(epoch)

    def _offer(self, epoch: int) -> None:
        step, self._waiting = self._waiting, None
        if step is not None:
            for each in self._shardings:
                each.reshard()
            self._snapshots.commit(step, functools.partial(self._lay_out, step, epoch))

    def _lay_out(self, step: int, epoch: int) -> Layout | None:
        position = self._position.save(from_first_batch=True)
        hidden = _Opaque((position, self._buckets.order, self._lasting.started))
        own = {"step": step, "epoch": epoch, "position": hidden}
        if "line" in self._prelude.record:
            own["prelude"] = _Opaque(self._prelude.record)
        self._snapshots.counts = self._counts()
        return self._objects.lay_out(own)

    def _counts(self) -> list[int]:
        """Either may differ between ranks on purpose: sends count, and ranks may have roles."""
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and self._objects.steps_seen and distributed.is_available()):
            return []
        try:
            collectives = distributed.group.WORLD._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):
            return []
        return [self._objects.steps_seen, collectives]

    def finish(self, step: int, epoch: int) -> None:
        self._waiting = None
        lay_out = functools.partial(self._lay_out, step, epoch)
        self._snapshots.finish(step, lay_out if self._loop_end.last_commit else lambda: None)

    def batches(self, loader: Iterable[Any], epoch: Callable[[], int]) -> Iterator[tuple[int, Any]]:
        """Each with its place in the epoch."""
        self._has_batches = True
        self._prelude.on_batches()
        if self._position.has_drawn_otherwise():
            say(
                "warning: the lines above state.batches drew other random numbers than before the "
                "resume; seed them by the epoch"
            )
        current, length = self._position.open(loader), None
        if isinstance(loader, Sized):
            # A DataLoader has __len__ even if its data set does not.
            with contextlib.suppress(TypeError, NotImplementedError):
                length = len(loader)
        try:
            self._offer(epoch())
            for batch in current:
                self._fetcher = threading.get_ident()
                yield current.count - 1, batch
                if current.count != length:
                    self._offer(epoch())
        finally:
            self._fetcher = None
            self._position.close()
