"""Hands a trainer's runs to its adapter in the ddprun package, which is loaded at the first."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


def install(module: ModuleType, method: str, adapter: str) -> None:
    train, pid = getattr(module.Trainer, method), os.getpid()

    @functools.wraps(train)
    def train_with_snapshots(trainer: Any, *arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # A forked child is not the rank.
            if os.getpid() == pid:
                try:
                    runs = importlib.import_module("ddprun._trainers")
                except ImportError as error:
                    _say_once(f"warning: the trainer gets no snapshots: {error}")
                else:
                    stack.enter_context(runs.saving(adapter, trainer, module))
            return train(trainer, *arguments, **options)

    setattr(module.Trainer, method, train_with_snapshots)


@functools.cache
def _say_once(text: str) -> None:
    """The program may have a module of its own by the package's name, or an older release."""
    if os.environ.get("RANK") == "0":
        print(f"ddprun: {text}", file=sys.stderr, flush=True)
