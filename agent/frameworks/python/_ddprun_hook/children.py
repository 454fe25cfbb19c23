"""Gives the children that multiprocessing spawns what forked ones inherit from the hook."""

from __future__ import annotations

import faulthandler
import os

from . import STACK_SIGNAL, Harmless, store, tracing
from .finders import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The hook is on no path of the child's, and the child must start even if the hook has been removed.
_SOURCE = """
import sys
sys.path.insert(0, folder)
try:
    from _ddprun_hook import children
    children.set_up(dump_file, given, tracer)
except Exception:
    pass
sys.path.remove(folder)
"""


def install(spawn: Any, dump_file: str, given: dict[str, str]) -> None:
    """A spawned child starts afresh, but unpickles whatever its parent prepares for it."""
    folder = os.path.dirname(os.path.dirname(__file__))
    variables = {
        "folder": folder,
        "dump_file": dump_file,
        "given": store.needed_of(given),
        "tracer": tracing.tracer,
    }

    class SetUp:
        def __reduce__(self) -> tuple[object, ...]:
            return exec, (_SOURCE, variables)

    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: prepare(name) | {"ddprun": SetUp()}


def set_up(dump_file: str, given: dict[str, str], tracer: int) -> None:
    tracing.allow(tracer)

    def let_it_choose_a_store(c10d: Any) -> None:
        with Harmless():
            store.install(c10d, given)

    after_import("torch.distributed.distributed_c10d", let_it_choose_a_store)
    dump = os.open(dump_file, os.O_WRONLY | os.O_APPEND)
    faulthandler.register(STACK_SIGNAL, dump, all_threads=False)
