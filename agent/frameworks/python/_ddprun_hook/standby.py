"""Imports modules ahead of an attempt, and waits to become one of its workers.

This runs as Python starts, with the worker's own command line. When it returns, Python runs the
program as it always does. A standby takes an attempt only if its imports would have gone the same
way there. agent/process/standbys.cpp is the other side.
"""

from __future__ import annotations

import _socket
import builtins
import importlib
import importlib.machinery
import itertools
import os
import sys

from . import imports, preamble
from .preloaded import Preloaded, set_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_DESCRIPTORS = 4  # the command, and the three standard streams
_INT_BYTES = 4
_LONGEST_WORDS = 500


def wait(setting: str, install_hook: Callable[[], None]) -> None:
    keeper = _socket.socket(fileno=os.dup(0))
    nowhere = os.open(os.devnull, os.O_RDWR)
    _take_streams([nowhere] * 3)
    os.close(nowhere)
    if "SLURM_STEP_ID" in os.environ:
        from . import slurm

        slurm.survive_warnings()

    def give_up(why: str) -> None:
        keeper.send(why.encode(errors="replace")[:_LONGEST_WORDS])
        os._exit(1)

    standby = _Standby(setting)
    if setting.startswith("?") and "torch" not in standby.leading:
        os._exit(0)
    standby.load(give_up)
    keeper.send(b"ready")

    room = _socket.CMSG_SPACE(_DESCRIPTORS * _INT_BYTES)
    _, ((_, _, rights),), _, _ = keeper.recvmsg(4096, room, _socket.MSG_CMSG_CLOEXEC)
    file, *streams = memoryview(rights).cast("i")
    command = _Command(os.pread(file, os.fstat(file).st_size, 0))
    if why := standby.objection(command):
        give_up(why)
    keeper.send(b"taken")
    keeper.close()
    _take_streams(streams)
    for descriptor in (file, *streams):
        os.close(descriptor)
    set_variables({**dict.fromkeys(imports.variables()), **command.variables})
    # Files may have come or gone meanwhile.
    importlib.invalidate_caches()
    install_hook()
    standby.await_imports(command)


def _take_streams(descriptors: list[int]) -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)


class _Command:
    """As store_command in agent/process/keeper_channel.cpp writes it."""

    def __init__(self, stored: bytes) -> None:
        def fields(tag: str) -> list[str]:
            return [each[1:] for each in os.fsdecode(stored).split("\0") if each.startswith(tag)]

        (self.path,), self.arguments = fields("p"), fields("a")
        self.variables = dict(each.partition("=")[::2] for each in fields("e"))


class _Standby:
    def __init__(self, setting: str) -> None:
        self._modules, self._record = imports.parse(setting)
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
        self._given = dict(each.partition("=")[::2] for each in entries if each)
        self._loaded: list[Preloaded] = []
        self._conditions: dict[str, imports.Conditions] = {}
        self.leading = preamble.leading_imports(sys.argv[0])

    def load(self, give_up: Callable[[str], None]) -> None:
        first, path = imports.variables(), list(sys.path)
        is_script = sys.argv[0] not in ("-m", "-c")
        sys.path.insert(
            0, os.path.dirname(os.path.realpath(sys.argv[0])) if is_script else os.getcwd()
        )
        self._start = imports.conditions(first)
        lookout = imports.Lookout(
            self._modules, lambda name: self._conditions.update({name: imports.conditions(first)})
        )
        # In the program's order, as far as it has come.
        for name in dict.fromkeys([*imports.read_record(self._record), *self._modules]):
            if name in sys.modules:
                continue
            self._loaded.append(module := Preloaded(name))
            try:
                module.load(self._record + ".output", give_up)
            except BaseException as error:
                give_up(f"import {name} raised {type(error).__name__}: {error}")
            cuda = sys.modules.get("torch.cuda")
            if cuda is not None and cuda.is_initialized():
                give_up(f"import {name} starts the GPU, and would take the running job's memory")
            if "mpi4py.MPI" in sys.modules:
                give_up(f"import {name} starts MPI, which must wait for the attempt's other ranks")
        sys.meta_path.remove(lookout)
        sys.path[:] = path

    def objection(self, command: _Command) -> str | None:
        """Why this attempt would not find the modules as they are."""
        changed = imports.changes(self._given, command.variables)
        del changed["DDPRUN_AGENT_SOCKET"]
        record = imports.read_record(self._record) or self._foreseen()
        for module in self._loaded:
            if names := module.variables_read & changed.keys():
                return f"import {module.name} reads {min(names)}, which has changed"
            if file := module.changed_file():
                return f"{file} has changed since {module.name} was preloaded"
            if module.name not in record and not imports.is_part_of_library(module.name):
                return f"the program has not been seen to import {module.name}"
            for name in module.modules & record.keys():
                if why := self._difference(module, name, record[name]):
                    return why
        return None

    def _foreseen(self) -> dict[str, imports.Conditions]:
        """On a spare no worker has run. The modules that a script opens with need no trial."""
        if self.leading != preamble.leading_imports(sys.argv[0]):
            return {}
        harmless = {"ddprun", *getattr(sys, "stdlib_module_names", ()), *sys.modules}
        known = itertools.takewhile(harmless.__contains__, self.leading)
        return {name: self._conditions[name] for name in known if name in self._conditions}

    def _difference(self, module: Preloaded, name: str, theirs: imports.Conditions) -> str | None:
        variables, path, directory, cpus, _ = self._conditions.get(name, self._start)
        when = f"before it imports {name}"
        for each in sorted(variables.keys() | theirs[0].keys()):
            differs = variables.get(each, False) != theirs[0].get(each, False)
            # What compiled code reads cannot be seen.
            if differs and (
                each in module.variables_read or module.is_native and each in theirs[0]
            ):
                return f"the program sets {each} {when}; set that with --env instead"
        if theirs[2:4] != (directory, cpus):
            return f"the program changes its working directory or its CPUs {when}"
        # What a preloaded module has done, it has done here too.
        for doer, deed in theirs[4] if name == module.name else []:
            if not any(doer in each.modules for each in self._loaded):
                return f"the program {deed} {when}; import {name} first"
        added = [each for each in theirs[1] if each not in path]
        packages = {each.partition(".")[0] for each in module.modules} if added else set()
        for package in sorted(packages):
            if importlib.machinery.PathFinder.find_spec(package, added):
                return f"the program puts another {package} on sys.path {when}"
        return None

    def await_imports(self, command: _Command) -> None:
        """A module's effects wait for the program to import it, which is also the last check."""
        first, first_modules = imports.variables(), set(sys.modules)
        real_import, real_import_module = __import__, importlib.import_module
        real_portable_import = importlib.__import__
        pending = list(self._loaded)

        def arrive(name: str) -> None:
            for module in [each for each in pending if f"{name}.".startswith(f"{each.name}.")]:
                is_part = imports.is_part_of_library(module.name)
                found = imports.conditions(first, None if is_part else first_modules)
                if why := self._difference(module, module.name, found):
                    record = imports.read_record(self._record) | {module.name: found}
                    imports.write_record(self._record, record)
                    print(
                        f"ddprun: rank {first['RANK']} starts again cold, because {why}",
                        file=sys.stderr,
                    )
                    os.chdir(self._start[2])
                    os.execve(command.path, command.arguments, command.variables)
                pending.remove(module)
                module.take_effect()
            if not pending and builtins.__import__ is watched_import:
                builtins.__import__, importlib.import_module = real_import, real_import_module
                importlib.__import__ = real_portable_import

        def watched_import(name: str, *arguments: Any, **options: Any) -> Any:
            if pending and not (arguments[3:] and arguments[3]):
                arrive(name)
            return real_import(name, *arguments, **options)

        def watched_import_module(name: str, package: str | None = None) -> Any:
            arrive(name)
            return real_import_module(name, package)

        if pending:
            builtins.__import__, importlib.import_module = watched_import, watched_import_module
            importlib.__import__ = watched_import
