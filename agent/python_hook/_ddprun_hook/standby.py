"""Imports modules ahead of an attempt, and waits to become one of its workers.

This runs as Python starts, with the worker's own command line. When it returns, Python runs the
program as it always does. agent/process/standbys.cpp is the other side.
"""

import _socket
import importlib
import os
import sys

_DESCRIPTORS = 4  # the command, and the three standard streams
_INT_BYTES = 4


def wait(modules: list[str]) -> None:
    keeper = _socket.socket(fileno=os.dup(0))
    nowhere = os.open(os.devnull, os.O_RDWR)
    _take_streams([nowhere] * 3)
    os.close(nowhere)
    if "SLURM_STEP_ID" in os.environ:
        from . import slurm

        slurm.survive_warnings()

    for name in modules:
        try:
            _import_as_the_program_would(name)
        except BaseException as error:
            text = f"import {name} raised {type(error).__name__}: {error}"
            keeper.send(text.encode(errors="replace")[:250])
            raise
    keeper.send(b"ready")

    room = _socket.CMSG_SPACE(_DESCRIPTORS * _INT_BYTES)
    _, ((_, _, rights),), _, _ = keeper.recvmsg(4096, room, _socket.MSG_CMSG_CLOEXEC)
    keeper.send(b"taken")
    keeper.close()
    command, *streams = memoryview(rights).cast("i")
    _take_streams(streams)
    _take_environment(os.pread(command, os.fstat(command).st_size, 0))
    for descriptor in (command, *streams):
        os.close(descriptor)
    # Files may have come or gone meanwhile.
    importlib.invalidate_caches()


def _import_as_the_program_would(name: str) -> None:
    is_script = sys.argv[0] not in ("-m", "-c")
    folder = os.path.dirname(os.path.realpath(sys.argv[0])) if is_script else os.getcwd()
    sys.path.insert(0, folder)
    try:
        importlib.import_module(name)
    finally:
        sys.path.remove(folder)


def _take_streams(descriptors: list[int]) -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)


def _take_environment(command: bytes) -> None:
    """Only what differs from this process's first one, since modules may have set their own."""
    with open("/proc/self/environ", "rb") as file:
        first = set(file.read().split(b"\0"))
    wanted = {field[1:] for field in command.split(b"\0") if field.startswith(b"e")}
    for entry in first - wanted:
        os.environb.pop(entry.partition(b"=")[0], None)
    for entry in wanted:
        name, _, value = entry.partition(b"=")
        if entry not in first or name == b"DDPRUN_CRASH_FILE":
            os.environb[name] = value
