"""The MPI libraries that scripts/test installs, and a program built for each."""

import subprocess
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from harness.paths import ROOT, UNPACKED, WORKERS

ENVIRONMENTS = ROOT / "build" / "python"
SYSTEM = Path("/usr/lib") / sysconfig.get_config_var("MULTIARCH")
SLURMS_PMI = UNPACKED / "lib" / SYSTEM.name / "libpmi.so.0"
SLURMS_LIBRARIES = {"LD_LIBRARY_PATH": f"{SLURMS_PMI.parent}:{SLURMS_PMI.parent}/slurm-wlm"}
# Test hosts share one /dev/shm and one kernel, which these libraries would take for one node.
ONLY_TCP = {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp", "OMPI_MCA_pml": "ob1"}
# Over UCX, MPICH 5 can itself crash when a peer is gone.
OVER_LIBFABRIC = {"MPIR_CVAR_CH4_NETMOD": "ofi"}
# More ranks than cores.
POLITE = {"OMPI_MCA_mpi_yield_when_idle": "1", "MPIR_CVAR_POLLS_BEFORE_YIELD": "1"}


@dataclass
class Mpi:
    """Libraries of one family have one ABI, so they can share its headers."""

    family: str
    library: Path
    variables: dict = field(default_factory=dict)

    @property
    def python(self):
        return ENVIRONMENTS / self.family / "bin" / "python"

    @property
    def environment(self):
        return ONLY_TCP | POLITE | self.variables

    def build(self, program, *more):
        headers = ENVIRONMENTS / self.family / "include"
        source = WORKERS / "mpi_faults.cpp"
        link = [self.library, f"-Wl,-rpath,{self.library.parent}", "-Wl,--allow-shlib-undefined"]
        command = [
            "g++",
            "-DMPICH_SKIP_MPICXX",
            f"-I{headers}",
            source,
            *more,
            *link,
            "-o",
            program,
        ]
        subprocess.run(command, check=True)
        return program


INTEL = ENVIRONMENTS / "intel-mpi" / "lib"
MPIS = {
    "mpich": Mpi("mpich", ENVIRONMENTS / "mpich" / "lib" / "libmpi.so.12", OVER_LIBFABRIC),
    "openmpi": Mpi("openmpi", ENVIRONMENTS / "openmpi" / "lib" / "libmpi.so.40"),
    # Over UCX's TCP it often hangs in MPI_Finalize, also under its own launcher.
    "debians-mpich": Mpi("mpich", SYSTEM / "libmpich.so.12", {"UCX_TLS": "sysv,self"}),
    "debians-openmpi": Mpi("openmpi", SYSTEM / "libmpi.so.40"),
    "intel": Mpi("mpich", INTEL / "libmpi.so.12", {"FI_PROVIDER_PATH": INTEL}),
}
