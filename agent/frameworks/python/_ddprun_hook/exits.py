"""Remembers a call of sys.exit."""

from . import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType


class Exit:
    """A call of sys.exit with a failure. It keeps no frame whose variables it would keep alive."""

    def __init__(
        self, status: object, caller: "FrameType", handled: "BaseException | None"
    ) -> None:
        while caller.f_back is not None:
            caller = caller.f_back
        self._outermost, self._instruction = caller, caller.f_lasti
        self.handled = handled is not None
        self.code = (status % 256 or 1) if isinstance(status, int) else 1
        self.error = describe.exit_call(status, handled)

    def has_ended_program(self) -> bool:
        """As opposed to having been caught."""
        return self._outermost.f_lasti == self._instruction

    def is_held_up(self, main_thread: int) -> bool:
        """Whether it has ended the program, and Python now waits for other threads."""
        return self.has_ended_program() and describe.joins_threads(main_thread)
