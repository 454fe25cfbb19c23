"""What a trainer's snapshots must heed where a model or an optimiser is spread over ranks."""

from __future__ import annotations

import sys
from typing import Any

from ._layout import is_sharded
from ._restoring import Misfit


class Sharding:
    """`ranks_per_batch` is over one under tensor parallelism."""

    def __init__(self, model: Any, ranks_per_batch: int) -> None:
        kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        self._units = [each for each in model.modules() if isinstance(each, kind)]
        self._ranks_per_batch = ranks_per_batch
        self.reshard()
        self.is_used = any(map(is_sharded, model.parameters()))

    def reshard(self) -> None:
        """An evaluation leaves FSDP2's root gathered, and `state_dict` ends that.

        A rank may take a snapshot alone, and would then be alone in gathering again. So every rank
        calls this after every step.
        """
        for each in self._units:
            each.reshard()

    def check(self, live: Any, stored: Any, ranks_per_batch: int, is_resized: bool) -> None:
        for name in sorted(live.keys() & stored.keys()):
            if is_sharded(live[name]) and not is_sharded(stored[name]):
                raise Misfit(f"model.{name} is sharded here, and was not")
        # Ranks that share a batch must draw the same random numbers, and a new rank would not.
        if ranks_per_batch != self._ranks_per_batch or (is_resized and ranks_per_batch > 1):
            raise Misfit("with tensor parallelism, it needs the same mesh of ranks as before")
