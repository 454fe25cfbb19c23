"""Each line of docs/frameworks.md gives what the other launcher's line gives."""

import pytest

from harness.mpi import MPIS
from harness.paths import PYTHON, ROOT
from harness.processes import json_lines

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("long_run")]

ACCELERATE = """
import json, torch
from accelerate import Accelerator

accelerator = Accelerator()
total = accelerator.reduce(torch.tensor(accelerator.process_index + 1)).item()
settings = [accelerator.mixed_precision, accelerator.device.type]
print(json.dumps({"RANK": accelerator.process_index, "sum": total, "settings": settings}))
accelerator.end_training()
"""
DEEPSPEED = """
import argparse, json, deepspeed, torch

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
optimizer = torch.optim.AdamW(model.parameters())
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
engine.backward(engine(torch.full((1, 2), engine.global_rank + 1.0)).sum())
engine.step()
row = {"RANK": engine.global_rank, "local": parser.parse_args().local_rank}
print(json.dumps(row | {"size": engine.world_size, "weights": model.weight.tolist()}))
"""
AS_SLURM_TASK = """
import json, os
names = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS")
print(json.dumps({"RANK": os.environ["SLURM_PROCID"]} | {name: os.environ[name] for name in names}))
"""


def rows_of(node):
    assert node.wait() == 0, node
    rows = node.json_lines()
    assert [row["RANK"] for row in rows] == [0, 1], node
    return rows


def test_from_accelerate_launch(ddprun, alone):
    script = ddprun.script("train.py", ACCELERATE)
    # Without GPUs, accelerate launch starts one process and leaves the rest to another launcher.
    options = ["--cpu", "--mixed_precision", "bf16"]
    theirs = ddprun.spawn([PYTHON.parent / "accelerate", "launch", *options, script])
    assert theirs.wait() == 0, theirs
    settings = ["USE_CPU=true", "MIXED_PRECISION=bf16"]
    variables = [f"--env=ACCELERATE_{each}" for each in settings]
    rows = rows_of(ddprun.start("--nproc-per-node", 2, *variables, script))
    assert [row["settings"] for row in rows] == [theirs.json_lines()[0]["settings"]] * 2
    assert [row["sum"] for row in rows] == [3, 3]


def test_from_deepspeed(ddprun, alone, need):
    folder = ROOT / "build" / "python" / "deepspeed"
    need(folder.exists(), "scripts/test --full installs DeepSpeed")
    script = ddprun.script("train.py", DEEPSPEED)
    variables = {"PYTHONPATH": folder, "DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": 1}
    variables |= {"TMPDIR": ddprun.directory, "HOME": ddprun.directory}
    line = [PYTHON, "-m", "deepspeed.launcher.runner", "--num_gpus", 2, script]
    theirs = rows_of(ddprun.spawn(line, env=variables))
    ours = ["--nproc-per-node", 2, "--local-rank-arg", "underscore", script]
    assert rows_of(ddprun.start(*ours, env=variables)) == theirs


@pytest.mark.parametrize("name", ["mpich", "openmpi"])
def test_from_mpirun(ddprun, alone, name):
    mpi = MPIS[name]
    text = (
        "import json\nfrom mpi4py.MPI import COMM_WORLD as world\n"
        "print(json.dumps({'RANK': world.rank, 'all': world.allgather(world.rank)}))"
    )
    words = [mpi.python, ddprun.script("train.py", text)]
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    variables = mpi.environment | as_root | {"TMPDIR": ddprun.directory}
    crowded = {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    line = [mpi.python.parent / "mpirun", "-np", 2, *words]
    theirs = rows_of(ddprun.spawn(line, env=variables | crowded))
    assert rows_of(ddprun.start("--nproc-per-node", 2, *words, env=variables)) == theirs


def test_from_srun_python(ddprun, sbatch):
    script = ddprun.script("train.py", AS_SLURM_TASK)
    rows = []
    for start in (f"srun {PYTHON}", "srun ddprun --label never"):
        job = sbatch("-N2 --ntasks-per-node=4 --gpus-per-node=4", f"{start} {script}")
        assert job.wait() == 0, job
        rows.append(json_lines(job.output))
    assert len(rows[0]) == 8 and rows[0] == rows[1]


@pytest.mark.parametrize("name", ["mpich", "openmpi"])
def test_mpi_under_sruns_own_pmi(ddprun, sbatch, name):
    mpi = MPIS[name]
    program = mpi.build(ddprun.directory / "program")
    exports = "".join(f"export {key}={value}\n" for key, value in mpi.environment.items())
    line = f"srun --mpi=pmi2 ddprun --label never --nproc-per-node 2 {program}"
    job = sbatch("-N2", exports + line)
    assert job.wait() == 0, job
    assert [row["sum"] for row in json_lines(job.output)] == [6] * 4
