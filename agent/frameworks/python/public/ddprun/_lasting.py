"""Loaders with persistent workers, other than the one that is trained on.

Each draws a seed from PyTorch's global generator, but only the first time that it is used. After a
resume it would draw again, and shift every later number.
"""

from __future__ import annotations

import sys
from typing import Any

from ._loaders import is_twin


class LastingLoaders:
    """`started` is how many had drawn their seed when the snapshot was taken."""

    def __init__(self, started: int = 0) -> None:
        self.started, self._seen = started, 0
        kind: Any = getattr(sys.modules.get("torch.utils.data"), "DataLoader", None)
        if not (original := getattr(kind, "_get_iterator", None)):
            return

        def get_iterator(loader: Any) -> Any:
            if not loader.persistent_workers or loader.generator is not None or is_twin(loader):
                return original(loader)
            self._seen += 1
            if self._seen <= started:
                vars(loader)["generator"] = sys.modules["torch"].Generator()
            self.started = max(started, self._seen)
            try:
                return original(loader)
            finally:
                vars(loader)["generator"] = None

        kind._get_iterator = get_iterator
