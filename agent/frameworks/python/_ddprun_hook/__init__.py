"""Sets up ddprun's part in a Python worker.

Every worker pays for this file and link.py at start-up, so they import only built-in modules.
Whatever concerns an exception or a framework is in files that are loaded only then.
"""

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys

from .finders import PackageFinder, after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from .link import Link

C10D = "torch.distributed.distributed_c10d"
STACK_SIGNAL = _signal.SIGRTMAX - 3

# Each one's name and error.
dead_threads: "list[tuple[str, dict[str, object]]]" = []


class Harmless:
    """Swallows the hook's own errors. contextlib would take longer to import than the hook."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: "type[BaseException] | None", *_: object) -> bool:
        return kind is not None and issubclass(kind, Exception)


def frame_of(kind: str, body: str) -> bytes:
    payload = f'{{"version": 1, "type": "{kind}", "body": {body}}}'.encode()
    return b"DDPR" + len(payload).to_bytes(4, "big") + payload


def _watch_threads(threading: "Any") -> None:
    previous = threading.excepthook

    def excepthook(failure: "Any") -> None:
        with Harmless():
            if isinstance(failure.exc_value, Exception):
                from . import describe

                dead_threads[:] = [(failure.thread.name, describe.description(failure.exc_value))]
        previous(failure)

    threading.excepthook = excepthook


def _prepare_pytorch(c10d: "ModuleType", given: "dict[str, str]") -> None:
    with Harmless():
        from . import store

        store.install(c10d, given)
    with Harmless():
        from . import groups

        groups.install(c10d)
    with Harmless():
        from . import settings

        settings.install(c10d)
    with Harmless():
        if c10d.is_nccl_available():
            from . import starts

            starts.install(c10d)


def _reach_children(spawn: "ModuleType", dump_file: str, given: "dict[str, str]") -> None:
    with Harmless():
        from . import children

        children.install(spawn, dump_file, given)


def _save_trainer(name: str, method: str, adapter: str) -> None:
    def adapt(module: "ModuleType") -> None:
        with Harmless():
            from . import trainers

            trainers.install(module, method, adapter)

    after_import(name, adapt)


def _prepare_jax(distributed: "ModuleType", link: "Link", given: "dict[str, str]") -> None:
    with Harmless():
        from . import jax_world

        jax_world.install(distributed, link, given)


def _check_mpi(mpi: "ModuleType", link: "Link", given: "dict[str, str]") -> None:
    from . import mpi_world

    mpi_world.install(mpi, link, given)


def _insist_on_gpu(given: "dict[str, str]") -> None:
    with Harmless():
        from . import lost_gpu

        lost_gpu.install(given)


def _dump_stack_on_signal(path: str) -> int:
    """For when the GIL is held, and no thread can answer. Returns the signal, or 0."""
    with Harmless():
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        faulthandler.register(STACK_SIGNAL, os.open(path, flags, 0o600), all_threads=False)
        return int(STACK_SIGNAL)
    return 0


def _hides_handlers() -> bool:
    """Under gVisor the agent cannot see who has a handler, and passes SIGUSR1 on to every rank."""
    with Harmless(), open("/proc/self/status", "rb") as status:
        return b"SigCgt:" not in status.read()
    return False


def install() -> None:
    from .link import Link

    rank, address = int(os.environ["RANK"]), os.environ["DDPRUN_AGENT_SOCKET"]
    crash_file = os.environ.get("DDPRUN_CRASH_FILE", "")
    dump_file = crash_file + ".stack"
    sys.meta_path.insert(0, PackageFinder)
    hook = Link(address, rank, dump_file)
    hook.introduce(_dump_stack_on_signal(dump_file) if crash_file else 0)
    hook.start_answering()
    hook.record_crashes(crash_file)
    if os.path.exists("/proc/sys/kernel/yama"):
        from . import tracing

        tracing.allow_agent(hook._socket)
    given = dict(os.environ)
    after_import(C10D, lambda c10d: _prepare_pytorch(c10d, given))
    after_import("torch", hook.count_steps)
    after_import("jax._src.distributed", lambda module: _prepare_jax(module, hook, given))
    if "PMI_PORT" in given:
        after_import("mpi4py.MPI", lambda module: _check_mpi(module, hook, given))
    after_import("pdb", hook.lend_terminal)
    after_import("threading", _watch_threads)
    after_import("multiprocessing.spawn", lambda spawn: _reach_children(spawn, dump_file, given))
    if "DDPRUN_GPU_INDEX" in given:
        after_import("torch", lambda _: _insist_on_gpu(given))
    if "DDPRUN_SAVES_TRAINERS" in given:
        _save_trainer("transformers.trainer", "train", "_transformers")
        _save_trainer("lightning.pytorch.trainer.trainer", "fit", "_lightning")
        _save_trainer("pytorch_lightning.trainer.trainer", "fit", "_lightning")
    if given.get("GROUP_WORLD_SIZE", "1") != "1":
        after_import("torch", hook.tell_software)
    if _hides_handlers():
        from . import slurm

        slurm.survive_warnings()
    if "SLURM_STEP_ID" in os.environ:
        from . import slurm

        slurm.install()
