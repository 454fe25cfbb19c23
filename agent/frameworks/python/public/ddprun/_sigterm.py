"""Slurm sends SIGTERM to every process at once. These keep a rank alive until it has saved."""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
import time

from ._link import RELEASED, STOP

# If the agent has not begun a stop by then, the signal was for this process alone.
_AGENTS_TURN = 5.0

is_deferred = False


def _has_no_handler() -> bool:
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def _stop_deferring() -> None:
    if _has_no_handler():
        faulthandler.unregister(signal.SIGTERM)


def defer(page: memoryview) -> None:
    """faulthandler's handler needs no turn of the main thread, and the program does not see it."""
    global is_deferred
    if not _has_no_handler():
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def end_when_released() -> None:
        os.read(reader, 1)
        deadline = time.monotonic() + _AGENTS_TURN
        while page[STOP] != RELEASED and (page[STOP] != 0 or time.monotonic() < deadline):
            time.sleep(0.002)
        _stop_deferring()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_when_released, name="ddprun-sigterm", daemon=True).start()
    faulthandler.register(signal.SIGTERM, writer, all_threads=False)
    os.register_at_fork(after_in_child=_stop_deferring)
    is_deferred = True


def heed_only_parents() -> None:
    """For a loader process, whose death would fail the step that is to be saved."""
    parent = os.getppid()

    def end_when_told() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=end_when_told, daemon=True).start()
