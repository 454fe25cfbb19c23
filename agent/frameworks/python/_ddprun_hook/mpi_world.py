"""Sees that mpi4py's world is the job, and that a failed rank does not wait in MPI_Finalize."""

from __future__ import annotations

import atexit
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

    atexit.register(on_exit)
    if not mpi.Is_initialized() or "PMI_PORT" not in os.environ:
        return
    size, wanted = mpi.COMM_WORLD.Get_size(), int(given["WORLD_SIZE"])
    if size != wanted:
        library = mpi.Get_library_version().splitlines()[0].strip("\0")
        raise RuntimeError(
            f"MPI's world has size {size}, but the job has {wanted} ranks: {library} speaks "
            "neither PMI-1 nor PMIx to ddprun. Build mpi4py with MPICH, Intel MPI or Open MPI"
        )
    # A child that imports mpi4py again, as a spawned loader process does, is not this rank.
    for name in given:
        if name.startswith(("PMI_", "PMIX_")) and not name.startswith(("PMIX_MCA", "PMIX_INSTALL")):
            os.environ.pop(name, None)
    if os.environ.get("OMPI_MCA_schizo") == "ompi":
        del os.environ["OMPI_MCA_schizo"]
