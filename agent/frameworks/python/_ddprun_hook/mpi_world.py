"""Sees that mpi4py's world is the job, and that a failed rank does not wait in MPI_Finalize."""

from __future__ import annotations

import atexit
import functools
import os

from . import Harmless

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .link import Link


def install(mpi: Any, link: Link, given: dict[str, str]) -> None:
    def on_exit() -> None:
        with Harmless():
            if link.is_own_process() and (code := link.failure_code()):
                link.tell_failure()
                mpi._set_abort_status(code)

    link.watch_every_exit()
    atexit.register(on_exit)
    # An mpirun inside the worker makes a world of its own.
    if "PMI_FD" in given or not given.get("PMIX_NAMESPACE", "").startswith("ddprun-"):
        return
    finalize = mpi.Finalize

    @functools.wraps(finalize)
    def finalize_unless_failing() -> None:
        if not link.is_unwinding():
            finalize()

    def checked(initialize: Any) -> Any:
        @functools.wraps(initialize)
        def initialize_and_check(*arguments: Any, **options: Any) -> Any:
            result = initialize(*arguments, **options)
            _check(mpi, given)
            return result

        return initialize_and_check

    mpi.Finalize = finalize_unless_failing
    mpi.Init, mpi.Init_thread = checked(mpi.Init), checked(mpi.Init_thread)
    if mpi.Is_initialized():
        _check(mpi, given)


def _check(mpi: Any, given: dict[str, str]) -> None:
    if "PMI_PORT" not in os.environ:
        return
    size, wanted = mpi.COMM_WORLD.Get_size(), int(given["WORLD_SIZE"])
    if size != wanted:
        library = mpi.Get_library_version().splitlines()[0].strip("\0")
        raise RuntimeError(
            f"MPI's world has size {size}, but the job has {wanted} ranks: {library} speaks "
            "neither PMI-1 nor PMIx to ddprun. Build mpi4py with MPICH, Intel MPI or Open MPI, "
            "or give --no-mpi if each worker is meant to be alone"
        )
    # A child that imports mpi4py again, as a spawned loader process does, is not this rank.
    for name in given:
        if name.startswith(("PMI_", "PMIX_")) and not name.startswith(("PMIX_MCA", "PMIX_INSTALL")):
            os.environ.pop(name, None)
    if os.environ.get("OMPI_MCA_schizo") == "ompi":
        del os.environ["OMPI_MCA_schizo"]
