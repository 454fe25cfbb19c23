"""A rank's connection to its agent's snapshots. agent/snapshots/messages.hpp has the messages."""

from __future__ import annotations

import contextlib
import ctypes
import json
import mmap
import os
import socket
import sys
from typing import Any

# The fields of the page that the agent shares, and the values of the last.
STEP, BASE, INTERVAL, STOP = range(4)
HOLD, RELEASED = -1, -2

_MAGIC = b"DDPR"
_MOST_PARTS = 8


class Buffer:
    """Shared memory of the agent's. It is mapped and pinned once, since both are slow."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        self.memory.madvise(mmap.MADV_DONTFORK)
        self.memory.madvise(mmap.MADV_DONTDUMP)
        self._pinned_at = 0

    def pin(self) -> None:
        """Copies from a GPU also work without, only slower."""
        if not self._pinned_at:
            self._pinned_at = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
            cuda = sys.modules["torch"].cuda
            if int(cuda.cudart().cudaHostRegister(self._pinned_at, len(self.memory), 1)):
                # The error is sticky, and the next kernel would report it as its own.
                with contextlib.suppress(RuntimeError):
                    sys.modules["torch"].zeros(1, device="cuda")
                self._pinned_at = -1

    def let_go_if_freed(self) -> bool:
        if self.memory.size() > 0:
            return False
        if self._pinned_at > 0:
            sys.modules["torch"].cuda.cudart().cudaHostUnregister(self._pinned_at)
        return True


class Link:
    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect("\0" + address[1:])
        self._buffers: dict[int, Buffer] = {}  # by inode

    def close(self) -> None:
        """Loader processes hold the descriptor too, so closing it would tell the agent nothing."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def tell(self, kind: str, **body: object) -> None:
        text = json.dumps({"version": 1, "type": kind, "body": body}, ensure_ascii=False)
        payload = text.encode(errors="replace")
        self._socket.sendall(_MAGIC + len(payload).to_bytes(4, "big") + payload)

    def ask(self, kind: str, **body: object) -> tuple[dict[str, Any], list[int]]:
        self.tell(kind, **body)
        data, descriptors, _, _ = socket.recv_fds(self._socket, 8, _MOST_PARTS)
        size = int.from_bytes(data[4:], "big")
        payload = self._socket.recv(size, socket.MSG_WAITALL) if size else b""
        if not payload:
            raise ConnectionError("ddprun's agent is gone")
        return json.loads(payload)["body"], descriptors

    def greet(self, **hello: object) -> tuple[dict[str, Any], memoryview]:
        start, (page,) = self.ask("hello", **hello)
        with open(page, "r+b") as file:
            return start, memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def borrow(self, kind: str, **body: object) -> list[tuple[Buffer, int]]:
        """Buffers with their sizes. They are this rank's until its next message."""
        answer, descriptors = self.ask(kind, **body)
        self._buffers = {
            inode: each for inode, each in self._buffers.items() if not each.let_go_if_freed()
        }
        found = []
        for descriptor in descriptors:
            with open(descriptor, "r+b"):
                inode = os.fstat(descriptor).st_ino
                if inode not in self._buffers:
                    self._buffers[inode] = Buffer(descriptor)
                found.append(self._buffers[inode])
        if len(found) != len(answer["sizes"]):
            raise OSError("no descriptors are left for a snapshot; raise `ulimit -n`")
        return list(zip(found, answer["sizes"]))
