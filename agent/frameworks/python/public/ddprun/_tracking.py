"""What a State does under the launcher. Only then is this imported."""

from __future__ import annotations

from typing import Any

from ._buckets import BucketOrder
from ._layout import Layout
from ._objects import Objects
from ._position import Position
from ._restoring import Misfit
from ._snapshots import Snapshots


class _Opaque:
    """Keeps ddprun's own bookkeeping out of the items that users see on disk."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Tracking:
    def __init__(self, address: str, given: dict[str, Any]) -> None:
        self._snapshots = snapshots = Snapshots(address)
        self._objects = Objects(given)
        self.position = Position(given.values())
        self.step, self.epoch, order = 0, 0, None
        if snapshots.step is not None:
            live = self._objects.tree()
            stored = snapshots.restore(live)
            try:
                if "kinds" not in stored.get("ddprun", {}):
                    raise Misfit("a trainer wrote it, and not ddprun.State")
                is_resized = snapshots.earlier_world_size != snapshots.world_size
                self._objects.load(live, stored, is_resized)
            except Misfit as error:
                snapshots.refuse(str(error))
            own = stored["ddprun"]
            self.step, self.epoch = own["step"], own["epoch"]
            position, order = own["position"].value
            self.position.load(position)
        self._buckets = BucketOrder(self._objects.modules, order)

    def commit(self, step: int, epoch: int) -> None:
        def lay_out() -> Layout | None:
            position = _Opaque((self.position.save(), self._buckets.order))
            return self._objects.lay_out({"step": step, "epoch": epoch, "position": position})

        self._buckets.settle()
        self._snapshots.commit(step, lay_out)
        self._objects.has_stepped = False
