"""Remembers the exit that a program has asked for."""

import sys

from . import Harmless, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType


class Exit:
    """An exit with a failure. Of the program's frames it keeps only the outermost."""

    def __init__(
        self, status: object, caller: "FrameType | None", handled: "BaseException | None"
    ) -> None:
        while caller is not None and caller.f_back is not None:
            caller = caller.f_back
        self._outermost, self._instruction = caller, caller and caller.f_lasti
        self._has_ended = True  # once there is no frame to ask
        self.handled = handled is not None
        self.code = (status % 256 or 1) if isinstance(status, int) else 1
        self.error = describe.exit_call(status, handled)

    def has_ended_program(self) -> bool:
        """As opposed to having been caught."""
        frame = self._outermost
        return self._has_ended if frame is None else frame.f_lasti == self._instruction

    def let_go_of_frame(self) -> None:
        """Or Python would not finalize the program's globals, such as a file left open."""
        self._has_ended, self._outermost = self.has_ended_program(), None

    def is_held_up(self, main_thread: int) -> bool:
        """Whether it has ended the program, and Python now waits for other threads."""
        return self.has_ended_program() and describe.joins_threads(main_thread)


def watch_system_exit(on_exit: "Callable[[Exit | None], None]") -> None:
    """For a library whose exit handler waits for the other ranks.

    `raise SystemExit(3)` and `exit(3)` call nothing that could be wrapped. But Python reads the
    exception's code just before the exit handlers, and only that reading comes from no frame.
    """
    import ctypes
    import gc

    slot = vars(SystemExit)["code"]

    def code(error: SystemExit) -> object:
        status = slot.__get__(error)
        with Harmless():
            if sys._getframe().f_back is None:
                is_success = status is None or (isinstance(status, int) and status == 0)
                on_exit(None if is_success else Exit(status, None, error.__context__))
        return status

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(code, slot.__set__, slot.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
