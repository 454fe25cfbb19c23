"""What a worker needs in a Slurm step. Only such workers load it."""

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_LIGHTNINGS_TORCHRUN_MODULES = (
    "lightning.fabric.plugins.environments.torchelastic",
    "lightning_fabric.plugins.environments.torchelastic",
)


def survive_warnings() -> None:
    """Slurm sends its warning to every process, and would kill those that have no use for it.

    Unlike SIG_IGN, faulthandler's handler is invisible to programs that check for one before they
    install their own.
    """
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for number in (_signal.SIGUSR1, _signal.SIGUSR2):
        if _signal.getsignal(number) == _signal.SIG_DFL:
            faulthandler.register(number, nowhere, all_threads=False)


def _defer_to_slurm(module: "ModuleType | None") -> None:
    if environment := getattr(module, "TorchElasticEnvironment", None):
        environment.detect = staticmethod(lambda: False)


class _LightningSeesSlurm:
    """Lightning requeues only if it takes Slurm for its launcher, but looks for torchrun first."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _LIGHTNINGS_TORCHRUN_MODULES:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_defer_to_slurm(module: "ModuleType") -> None:
            execute(module)
            _defer_to_slurm(module)

        spec.loader.exec_module = execute_and_defer_to_slurm  # type: ignore[method-assign]
        return spec


def _suits_lightning() -> bool:
    """Whether Lightning would take its Slurm path, and find the right ranks there."""
    variables = os.environ
    nodes, per_node = int(variables["GROUP_WORLD_SIZE"]), int(variables["LOCAL_WORLD_SIZE"])
    return (
        variables.get("SLURM_JOB_NAME") not in ("bash", "interactive")
        and variables.get("SLURM_PROCID") == variables["RANK"]
        and variables.get("SLURM_NTASKS") == variables["WORLD_SIZE"] == str(nodes * per_node)
    )


def install() -> None:
    survive_warnings()
    if _suits_lightning():
        sys.meta_path.insert(0, _LightningSeesSlurm())
        for preloaded in _LIGHTNINGS_TORCHRUN_MODULES:
            _defer_to_slurm(sys.modules.get(preloaded))
