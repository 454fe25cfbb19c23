"""What a program has done to its process by the time that it imports a module of --preload.

A cold worker writes that down, so that a standby can tell whether its own imports were made under
the same conditions.
"""

from __future__ import annotations

import marshal
import os
import sys

from . import Harmless, preamble

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # The variables that have changed since the start, the path, the working directory, the CPUs,
    # and preamble.doubts.
    Conditions = tuple[dict[str, "str | None"], list[str], str, list[int], list[tuple[str, str]]]

# The hook itself renames this setting.
_OWN_VARIABLES = {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}


def parse(setting: str) -> tuple[list[str], str]:
    """The modules, each after the packages above it, and the file of the record."""
    names, _, path = setting.partition(" ")
    parts = [name.split(".") for name in names.lstrip("?").split(",")]
    modules = (".".join(each[: end + 1]) for each in parts for end in range(len(each)))
    return list(dict.fromkeys(modules)), path


def variables() -> dict[str, str]:
    """Past os.environ's methods, whose use a standby watches."""
    data = os.environ._data  # type: ignore[attr-defined]
    return {os.fsdecode(name): os.fsdecode(value) for name, value in data.items()}


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    names = (before.keys() | after.keys()) - _OWN_VARIABLES
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def conditions(
    first_variables: dict[str, str], first_modules: set[str] | None = None
) -> Conditions:
    """Only a program has doubts, so a standby gives no modules."""
    cpus = sorted(os.sched_getaffinity(0))
    doubts = [] if first_modules is None else preamble.doubts(first_modules)
    return (
        changes(first_variables, variables()),
        list(map(str, sys.path)),
        os.getcwd(),
        cpus,
        doubts,
    )


def is_part_of_library(name: str) -> bool:
    """Such as torch._dynamo, which its library imports whenever it first needs it."""
    top = name.partition(".")[0]
    return top != name and preamble.is_package(preamble.file_of(sys.modules.get(top)))


class Lookout:
    """Sees each of some modules just before it is first imported."""

    def __init__(self, modules: list[str], on_import: Callable[[str], None]) -> None:
        self._awaited, self._on_import = set(modules), on_import
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> None:
        if name in self._awaited:
            with Harmless():
                self._on_import(name)


def write_record(path: str, record: dict[str, Conditions]) -> None:
    with open(path + ".new", "wb") as file:
        marshal.dump(record, file)
    os.replace(path + ".new", path)


def read_record(path: str) -> dict[str, Conditions]:
    try:
        with open(path, "rb") as file:
            return dict(marshal.load(file))
    except FileNotFoundError:
        return {}


def record_for_standbys(setting: str) -> None:
    modules, path = parse(setting)
    first, first_modules, pid = variables(), set(sys.modules), os.getpid()
    record: dict[str, Conditions] = {}

    def note(name: str) -> None:
        if os.getpid() == pid:
            # No doubt counts against a library's own parts, and they would take long to find.
            record[name] = conditions(first, None if is_part_of_library(name) else first_modules)
            write_record(path, record)

    Lookout(modules, note)
