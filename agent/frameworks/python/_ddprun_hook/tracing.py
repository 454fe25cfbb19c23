"""Lets py-spy, which is the agent's child and so no ancestor of ours, read us despite Yama.

The permission that the agent gives a worker is lost in a fork, such as a wrapper's.
"""

import _socket
import os
import sys

from . import Harmless

_PR_SET_PTRACER = 0x59616D61

# The pid whose descendants may trace this process, or 0.
tracer = 0


def allow_agent(connection: _socket.socket) -> None:
    with Harmless():
        # struct ucred begins with the pid, which is 0 if the agent is outside our pid namespace.
        pid = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 4)
        allow(int.from_bytes(pid, sys.byteorder))


def allow(pid: int) -> None:
    global tracer
    with Harmless():
        if not pid or not _needs_permission():
            return
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4

        def permit() -> None:
            prctl(_PR_SET_PTRACER, pid, 0, 0, 0)

        permit()
        os.register_at_fork(after_in_child=permit)
        tracer = pid


def _needs_permission() -> bool:
    """At 0 none is needed, and above 1 none helps. Without Yama there is no such file."""
    with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope:
        return scope.read().strip() == b"1"
