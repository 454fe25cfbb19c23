"""Tells the ddprun agent how a Python worker ends, and answers its questions."""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import faulthandler
import os
import sys
import time

from . import C10D, Harmless, frame_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType, TracebackType
    from typing import NoReturn

    from .exits import Exit
    from .pulse import Pulse
    from .watchdog import Watchdog

_FORK_WARNING = r"This process .* is multi-threaded, use of fork"
# How often to look for an uncaught exception that another excepthook kept to itself.
_POLL_SECONDS = 1.0
_THREAD_START_SECONDS = 10.0
_HEADER_BYTES = 8


class Link:
    """This process's connection to the agent."""

    def __init__(self, address: str, rank: int, dump_file: str) -> None:
        self._address, self._rank = address, rank
        self._offers_post_mortem = "DDPRUN_POST_MORTEM" in os.environ
        self._dump_file = dump_file
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._lock = _thread.RLock()
        self._has_failed = False
        self._is_ending = False
        self._pulse: Pulse | None = None
        self._watchdog: Watchdog | None = None
        self._next_tick = 0.0
        self._position_of_failure = ""
        self._crash_fd = -1
        self._exit: Exit | None = None
        self._lookups: dict[str, Callable[[str | None], None]] = {}
        self.call = ""  # in which the hook itself waits for another rank
        self.swallows_sigterm: Callable[[], bool] = bool
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        self._socket.settimeout(_POLL_SECONDS)
        try:
            self._socket.connect("\0" + address[1:])
        except OSError:
            self._socket.close()
            raise
        self._inode = os.fstat(self._socket.fileno()).st_ino

    def introduce(self, stack_signal: int) -> None:
        abilities = (
            f'"answers_questions": true, "tells_progress": true, "stack_signal": {stack_signal}'
        )
        self._send(
            "hello",
            f'{{"rank": {self._rank}, "pid": {self._pid}, {abilities}, {_place_in_shell()}}}',
        )
        self._previous_excepthook = sys.excepthook
        sys.excepthook = self._on_exception
        self._watch_sys_exit()
        atexit.register(self._on_exit)
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=self._after_fork,
            after_in_child=self._after_fork_in_child,
        )

    def tell_software(self, _: "ModuleType") -> None:
        with Harmless():
            import json

            from . import software

            for name, version in software.versions().items():
                self._send("software", json.dumps({"name": name, "version": version}))

    def count_steps(self, _: "ModuleType") -> None:
        with Harmless():
            from . import steps

            steps.install(sys.modules["torch.optim.optimizer"], self._tell_first_step)

    def _tell_first_step(self) -> None:
        with Harmless():
            self._send("first_step")

    def lend_terminal(self, pdb: "ModuleType") -> None:
        with Harmless():
            from . import debugger

            debugger.install(pdb, self._address, self._rank)

    def post(self, key: str, value: str) -> None:
        self._send("posting", f'{{"rank": 0, "key": "{key}", "value": "{value.encode().hex()}"}}')

    def look_up(self, rank: int, key: str, timeout: float) -> "str | None":
        """What that rank has posted; None if it has exited without, or the time is up."""
        import queue

        answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._lookups[key] = answers.put
        self._send("lookup", f'{{"rank": {rank}, "key": "{key}"}}')
        try:
            value = answers.get(timeout=timeout)
        except queue.Empty:
            return None
        return value and bytes.fromhex(value).decode()

    def is_own_process(self) -> bool:
        return os.getpid() == self._pid

    def failure_code(self) -> int:
        """For exit handlers: the code of a program that has failed, or else zero."""
        if self._report_if_failed():
            return 1
        return self._exit.code if self._exit and self._exit.has_ended_program() else 0

    def watch_every_exit(self) -> None:
        """Lets failure_code see those that do not go through sys.exit."""

        def remember(final: "Exit | None") -> None:
            self._exit = final

        with Harmless():
            from .exits import watch_system_exit

            watch_system_exit(remember)

    def is_unwinding(self) -> bool:
        """Whether the caller is in a `finally` or the like, with a failure on its way out."""
        from . import describe

        error = sys.exc_info()[1]
        is_failure = isinstance(error, Exception) or getattr(error, "code", None)
        return error is not None and bool(is_failure) and not describe.is_caught(error)

    def tell_leaving(self) -> None:
        if self._exit is not None and self._exit.handled:
            self._send("answer", f'{{"in_flight": {self._exit.error}, "caught": true}}')
        self._send("leaving")

    def record_crashes(self, path: str) -> None:
        if path and not faulthandler.is_enabled():
            self._crash_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            faulthandler.enable(self._crash_fd)

    def start_answering(self) -> None:
        """A thread can answer while the main one is blocked in C, which a signal handler cannot."""
        starting = _thread.allocate_lock()
        starting.acquire()
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(self._answer_questions, (starting,))
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        # Older Pythons crash if a thread first runs after they have shut down (CPython gh-108987).
        starting.acquire(timeout=_THREAD_START_SECONDS)

    def _watch_sys_exit(self) -> None:
        """Nothing else shows which error a program had caught when it chose to exit."""
        real_exit = sys.exit

        def exit(status: "str | int | None" = None, /) -> "NoReturn":
            with Harmless():
                if os.getpid() == self._pid and _thread.get_ident() == self._main_thread:
                    self._exit = None
                    if status is not None and status != 0:
                        from .exits import Exit

                        self._exit = Exit(status, sys._getframe(1), sys.exc_info()[1])
            real_exit(status)

        exit.__module__, exit.__qualname__, exit.__doc__ = "sys", "exit", real_exit.__doc__
        sys.exit = exit

    def _is_connected(self) -> bool:
        # A program may close every descriptor, and open something else under our number.
        return os.getpid() == self._pid and os.fstat(self._socket.fileno()).st_ino == self._inode

    def _send(self, kind: str, body: str = "{}") -> None:
        with self._lock:
            if self._is_connected():
                self._socket.sendall(frame_of(kind, body), _socket.MSG_NOSIGNAL)

    def _report_if_failed(self) -> bool:
        if getattr(sys, "last_value", None) is None or os.getpid() != self._pid:
            return False
        with self._lock:
            if self._has_failed:
                return True
            from . import describe

            # Not sooner: a thread that Python stops at its exit would keep the frames alive.
            error = sys.last_value
            if error is not None and describe.is_fatal(error, self._main_thread):
                # An aborted collective leaves garbage behind, on which the program may trip.
                first = self._watchdog and not self._is_ending and self._watchdog.error()
                told = describe.description(error) | {"is_probe": describe.is_probe(error)}
                told["is_only_child"] = describe.is_only_child()
                self._fail(first or told, _has_ended_a_wait(error))
            return self._has_failed

    def _fail(self, error: "dict[str, object]", was_waiting: bool) -> None:
        import json

        self._has_failed = True
        was_waiting = was_waiting or "blame" in error
        self._send("failing", json.dumps({"error": error, "position_follows": was_waiting}))
        # Where it gave up shows what it was waiting for, and whether the others were.
        if was_waiting:
            early = self._watchdog.early_position if self._watchdog else ""
            self._position_of_failure = early or self._position(with_stack=False)
            self._send("position", self._position_of_failure)

    def _keep_ahead_of_watchdog(self, at_once: bool = False) -> None:
        starts = sys.modules.get(f"{__package__}.starts")
        now = time.monotonic()
        if not getattr(starts, "groups", None) or (now < self._next_tick and not at_once):
            return
        with self._lock, Harmless():
            if self._has_failed or self._is_ending:
                return
            import json

            from .watchdog import BROKEN, Watchdog

            watchdog = self._watchdog = self._watchdog or Watchdog()
            if error := watchdog.error():
                if at_once or not watchdog.is_dumping():
                    self._fail(error, True)
            elif now >= self._next_tick:
                self._next_tick = now + _POLL_SECONDS / 2
                if watchdog.has_newly_broken_group():
                    self._send("failing", json.dumps({"error": BROKEN, "position_follows": True}))
                    self._send("position", self._position(with_stack=True))
                moves = self._take_pulse().get("moves")
                if watchdog.tick(moves, lambda: self._position(with_stack=True)):
                    self._send(
                        "early_position", f'{{"position": {watchdog.early_position or "null"}}}'
                    )

    def _on_exception(
        self, kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None"
    ) -> None:
        session = None
        with Harmless():
            if self._offers_post_mortem and trace and os.getpid() == self._pid:
                from . import debugger

                # It is offered first, so that the agent has it by the time of the verdict.
                session = debugger.offer_post_mortem(self._address, self._rank, trace)
        self._previous_excepthook(kind, error, trace)
        with Harmless():
            if self._report_if_failed() and session:
                debugger.post_mortem(session, error)

    def _on_exit(self) -> None:
        # A thread that is inside PyTorch when Python shuts down would abort the process.
        with self._lock:
            self._is_ending = True
            if self._exit:
                self._exit.let_go_of_frame()
        with Harmless():
            if os.getpid() == self._pid and not self._report_if_failed():
                self.tell_leaving()
        self._let_go_of_socket()

    def _let_go_of_socket(self) -> None:
        # The descriptor stays open to the end, with no ResourceWarning and no risk of closing one
        # that is no longer ours.
        self._socket.detach()

    def _answer_questions(self, starting: _thread.LockType) -> None:
        starting.release()
        unread = b""
        with Harmless():
            while self._is_connected():
                try:
                    received = self._socket.recv(4096)
                    if not received:
                        return
                    unread += received
                except _socket.timeout:
                    pass
                while len(unread) >= (end := _HEADER_BYTES + int.from_bytes(unread[4:8], "big")):
                    message, unread = unread[:end], unread[end:]
                    self._take(message)
                self._report_if_failed()
                self._report_if_held_up()
                self._keep_ahead_of_watchdog()

    def _take(self, message: bytes) -> None:
        """The agent's questions have no contents, so their types need no parser."""
        if b'"posting"' in message:
            import json

            posting = json.loads(message[_HEADER_BYTES:])["body"]
            self._lookups.pop(posting["key"])(posting.get("value"))
        elif b'"poll"' in message:
            self._tell_pulse()
        elif b'"recall"' in message:
            with self._lock, Harmless():
                from .figures import recent_collectives

                self._send("recent_collectives", "{}" if self._is_ending else recent_collectives())
        elif b'"look"' in message:
            with self._lock:
                position = self._position_of_failure or self._position(with_stack=True)
                self._tell_pulse(looks_closely=True)
                self._send("position", position)
        else:
            self._keep_ahead_of_watchdog(at_once=True)
            if not self._has_failed and not self._report_if_failed():
                self._answer()

    def _take_pulse(self, looks_closely: bool = False) -> "dict[str, object]":
        with self._lock, Harmless():
            if _uses_torch() and not self._is_ending:
                from .pulse import Pulse

                self._pulse = self._pulse or Pulse(self._main_thread)
                return self._pulse.take(looks_closely)
        return {}

    def _tell_pulse(self, looks_closely: bool = False) -> None:
        pulse = self._take_pulse(looks_closely) | {"thread": _thread.get_native_id()}
        with self._lock, Harmless():
            if not self._is_ending and _may_poll_lock(self._main_thread):
                from .loops import polls_lock

                pulse["polls_lock"] = polls_lock(sys._current_frames()[self._main_thread])
        fields = [f'"{name}": {str(value).lower()}' for name, value in pulse.items()]
        with self._lock, Harmless():
            if not self._is_ending and (_uses_torch() or "ddprun" in sys.modules):
                from .figures import fields_of_pulse

                fields += fields_of_pulse(self._pulse.call if self._pulse else "")
        self._send("pulse", f"{{{', '.join(fields)}}}")

    def _position(self, with_stack: bool) -> str:
        with self._lock, Harmless():
            if not self._is_ending:
                import json

                from .position import position

                # An abort finishes every operation, and the rank would then pass for a free one.
                watchdog = self._watchdog
                if watchdog and watchdog.early_position and watchdog.error():
                    return watchdog.early_position
                found = position(self._main_thread, self._pulse, with_stack)
                if self.call:
                    found |= {"call": self.call, "native_call": "collective"}
                if with_stack:
                    from .surroundings import surroundings

                    collectives = sum(group["entered"] for group in found["groups"])
                    found |= surroundings(self._main_thread, collectives, self._dump_file)
                return json.dumps(found)
        return "{}"

    def _report_if_held_up(self) -> None:
        with self._lock:
            if self._exit and not self._is_ending and self._exit.is_held_up(self._main_thread):
                self.tell_failure()

    def tell_failure(self) -> None:
        """Of a call of sys.exit, for a process whose exit is to come late or in another way."""
        with self._lock:
            if not self._has_failed and self._exit:
                self._has_failed = True
                self._send("failing", f'{{"error": {self._exit.error}}}')

    def _answer(self) -> None:
        with self._lock:
            from . import describe

            error = describe.exception_in_flight(self._main_thread)
            if isinstance(error, SystemExit) and error.code and error.__context__:
                description = describe.exit_call(error.code, error.__context__)
                self._send("answer", f'{{"in_flight": {description}}}')
                return
            if isinstance(error, SystemExit):
                self._send("leaving")
                error = None
            state = f'"has_left_group": {_has_left_group()}, '
            state += f'"swallows_sigterm": {self.swallows_sigterm()}'
            self._send(
                "answer", f"{{{state.lower()}}}" if error is None else describe.answer(error)
            )

    def _before_fork(self) -> None:
        # Holding the lock means that our thread is idle and holds none that the child could need.
        self._lock.acquire()
        with Harmless():
            if sys.hexversion >= 0x030C0000 and os.getpid() == self._pid:
                _hide_fork_warning(_thread._count() <= 1)

    def _after_fork(self) -> None:
        self._lock.release()

    def _after_fork_in_child(self) -> None:
        self._lock = _thread.RLock()
        with Harmless():
            if self._socket.fileno() >= 0 and os.fstat(self._socket.fileno()).st_ino == self._inode:
                self._socket.close()
            self._let_go_of_socket()
            if self._crash_fd >= 0:
                # A child's crash is not the worker's.
                nowhere = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nowhere, self._crash_fd, inheritable=False)
                os.close(nowhere)
                self._crash_fd = -1


def _uses_torch() -> bool:
    return C10D in sys.modules


def _place_in_shell() -> str:
    """A shell has its background commands ignore these signals."""
    signals = (_signal.SIGINT, _signal.SIGQUIT)
    in_background = all(_signal.getsignal(each) == _signal.SIG_IGN for each in signals)
    pipe = 0
    with Harmless():
        pipe = int(os.readlink("/proc/self/fd/0").removeprefix("pipe:[").rstrip("]"))
    return f'"in_background": {str(in_background).lower()}, "stdin_pipe": {pipe}'


def _may_poll_lock(thread: int) -> bool:
    """Spares most programs the imports that a closer look takes."""
    code = sys._current_frames()[thread].f_code
    words = (*code.co_names, *code.co_varnames, *code.co_consts)
    texts = (each.lower() for each in words if isinstance(each, str))
    return "sleep" in code.co_names and any("lock" in each for each in texts)


def _has_left_group() -> bool:
    with Harmless():
        has_joined = sys.modules[f"{__package__}.store"].joined_as is not None
        return has_joined and not sys.modules[C10D]._pg_names
    return False


def _has_ended_a_wait(error: BaseException) -> bool:
    """With Gloo, the first rank to time out cuts off the others that wait."""
    with Harmless():
        text = str(error).lower()
        signs = ("timed out", "gloo/transport", "communicator was aborted", "ncclremoteerror")
        return _uses_torch() and any(sign in text for sign in signs)
    return False


def _hide_fork_warning(hide: bool) -> None:
    """Python 3.12 warns of fork() beside any thread. Ours alone is no reason for that."""
    import warnings

    for entry in list(warnings.filters):
        if getattr(entry[1], "pattern", None) == _FORK_WARNING:
            warnings.filters.remove(entry)  # type: ignore[attr-defined]
    if hide:
        warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning)
