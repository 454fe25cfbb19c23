"""With --checkpoint-dir, Lightning and Hugging Face's Trainer resume with no change to a script."""

import json
import os
import random
import signal

import pytest

from harness.paths import WORKERS
from harness.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("long_run")]
full = pytest.mark.full

SCRIPT = WORKERS / "trainer_snapshots.py"
LIGHTNING, TRAINER = "lightning.pytorch", "transformers"
SAVING = ("--checkpoint-dir", "saved")
SAMPLES = 84  # so an epoch has 7 batches on three ranks, 11 on two and 21 on one
both = pytest.mark.parametrize("library", [LIGHTNING, TRAINER])


def train(ddprun, words, *options, ranks=1, **expected):
    return ddprun.run("--nproc-per-node", ranks, *options, SCRIPT, *words.split(), **expected)


def killed(ddprun, words, steps, *options, ranks=1):
    faults = f"{words} --kill-after {' '.join(map(str, steps))}"
    return train(ddprun, faults, *SAVING, "--max-restarts", len(steps), *options, ranks=ranks)


def stopped(ddprun, words, step, ranks=1):
    """The job is told to stop just before that step."""
    program = [SCRIPT, *words.split(), "--wait-at", step - 1]
    node = ddprun.start("--nproc-per-node", ranks, *SAVING, *program)
    node.wait_for('"waiting"', ranks)
    node.signal(signal.SIGTERM)
    assert node.wait() == 143
    assert f"the snapshot of step {step} is in saved" in node.stderr
    return node


def rows(*nodes, key):
    return [row for node in nodes for row in node.json_lines() if key in row]


def began(*nodes):
    return [row["began"] for row in rows(*nodes, key="began") if row["RANK"] == 0]


def story(*nodes):
    """Each rank's batches, losses, metrics and weights, in order."""
    told = [row for row in rows(*nodes, key="RANK") if not row.keys() & {"began", "waiting"}]
    return sorted(told, key=lambda row: row["RANK"])


def warnings(node):
    lines = node.stderr.splitlines()
    return [each for each in lines if each.startswith("ddprun: warning") and "CPUs" not in each]


def assert_exact(ddprun, words, steps, *options, ranks):
    unbroken = train(ddprun, words, ranks=ranks)
    broken = killed(ddprun, words, steps, *options, ranks=ranks)
    assert [step > 0 for step in began(broken)] == [False] + [True] * len(steps)
    assert story(broken) == story(unbroken)
    assert warnings(broken) == []


def test_lightning_resumes_exactly(ddprun):
    words = f"{LIGHTNING} --set max_epochs=2 accumulate_grad_batches=2 val_check_interval=4"
    assert_exact(ddprun, words, [9], ranks=2)


def test_trainer_resumes_exactly(ddprun):
    words = f"{TRAINER} --set num_train_epochs=2 gradient_accumulation_steps=2"
    assert_exact(ddprun, words, [8], ranks=2)


# Each has the ranks, the steps after which one is killed, and the script's options.
OF_LIGHTNING = {
    "accumulation": (3, [2, 4, 6], "--set accumulate_grad_batches=2 val_check_interval=4"),
    "lasting processes": (1, [3, 21, 63], "--with lasting --set num_sanity_val_steps=0"),
    "passes left early": (1, [7, 9], "--with lasting --set limit_train_batches=7"),
    "new lasting processes": (1, [30], "--with lasting --set reload_dataloaders_every_n_epochs=1"),
    "new loaders": (
        1,
        [9, 14, 16],
        "--with no-processes split scaler progress-bar "
        "--set reload_dataloaders_every_n_epochs=2 limit_train_batches=7",
    ),
    "own checkpoints": (
        1,
        [21, 30],
        "--with best-model partial-checkpoint --set logger=True enable_checkpointing=True",
    ),
    "FSDP2": (3, [2, 4, 5], "--with fsdp --set accumulate_grad_batches=2 val_check_interval=4"),
    "tensor parallelism": (2, [9], "--width 32 --with tensor-parallel --set max_steps=12"),
    "ZeRO": (2, [13], "--with zero no-processes --set max_epochs=2"),
    "stream": (1, [3, 6, 17], "--with stream seeded-workers"),
    "two optimisers and loaders": (3, [3, 10], "--with manual no-processes two-loaders"),
    "max_steps": (1, [3, 25], "--with averaging no-processes --set max_steps=25"),
    "early stopping": (1, [42, 63], "--with no-processes early-stopping --set max_epochs=9"),
}
OF_TRAINER = {
    "accumulation": (
        3,
        [2, 4, 5],
        "--with scaler --set gradient_accumulation_steps=2 eval_strategy='steps' eval_steps=2",
    ),
    "lasting processes": (1, [21, 30], "--with lasting"),
    "own checkpoints": (1, [21, 30], "--set save_strategy='epoch' load_best_model_at_end=True"),
    "FSDP2": (
        3,
        [2, 5],
        "--with fsdp --set gradient_accumulation_steps=2 eval_strategy='steps' eval_steps=2",
    ),
    "stream": (2, [2, 5], "--with stream --set max_steps=7"),
    "max_steps": (
        1,
        [3, 25],
        "--with no-processes freezing "
        "--set max_steps=25 eval_on_start=True ddp_find_unused_parameters=True",
    ),
    "early stopping": (1, [42, 63], "--with no-processes early-stopping --set num_train_epochs=9"),
}


@full
@pytest.mark.parametrize("name", OF_LIGHTNING)
def test_lightning_resumes_exactly_with(ddprun, name):
    ranks, steps, words = OF_LIGHTNING[name]
    assert_exact(ddprun, f"{LIGHTNING} {words}", steps, ranks=ranks)


@full
def test_lightning_resumes_under_its_other_name_in_a_warm_worker(ddprun):
    words = "pytorch_lightning --set strategy='auto'"
    assert_exact(ddprun, words, [24], "--preload", "pytorch_lightning", ranks=1)


@full
@pytest.mark.parametrize("name", OF_TRAINER)
def test_trainer_resumes_exactly_with(ddprun, name):
    ranks, steps, words = OF_TRAINER[name]
    assert_exact(ddprun, f"{TRAINER} {words}", steps, ranks=ranks)


@full
@both
def test_random_kills_of_a_worker_and_a_node_change_nothing(ddprun, library):
    steps = sorted(random.sample(range(2, 21), 2))
    worker, lost = random.randrange(3), random.randrange(1, 3)
    print(f"rank {worker} is killed at step {steps[0]}, and node {lost} at step {steps[1]}")
    flags = ["--nnodes", 3, "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--max-restarts", 2]

    def start(rank):
        return ddprun.start(
            *flags, "--node-rank", rank, *SAVING, SCRIPT, library, "--wait-at", *steps
        )

    nodes = [start(rank) for rank in range(3)]
    pids = [node.wait_for(r'"pid": (\d+)')[0] for node in nodes]
    os.kill(int(pids[worker]), signal.SIGKILL)
    for node in nodes:
        node.wait_for(f'"waiting": {steps[1]},')
    nodes[lost].signal(signal.SIGKILL)
    nodes[lost].wait()
    nodes.append(start(lost))
    assert [node.wait() for node in nodes if node is not nodes[lost]] == [0] * 3
    assert [step > 0 for step in began(*nodes)] == [False, True, True]

    # A step that is repeated must go the same way.
    once = dict.fromkeys(map(json.dumps, story(*nodes)))
    unbroken = ddprun.job(SCRIPT, library, nodes=3, workers=1)
    unbroken.agreed(0)
    assert list(once) == list(map(json.dumps, story(*unbroken.nodes)))


@full
@both
def test_a_stop_loses_nothing_and_a_finished_job_can_be_run_again(ddprun, library):
    unbroken = train(ddprun, library, ranks=2)
    runs = [stopped(ddprun, library, 14, ranks=2), train(ddprun, library, *SAVING, ranks=2)]
    assert began(*runs) == [0, 14]
    assert story(*runs) == story(unbroken)
    again = train(ddprun, library, *SAVING, ranks=2)
    assert began(again)[0] >= 14
    assert rows(again, key="ended") == rows(unbroken, key="ended")


@full
@both
def test_slurms_own_signal_waits_for_the_step(sbatch, cluster, library):
    job = sbatch(
        "-N2 --exclusive", f"exec ddprun --checkpoint-dir saved {SCRIPT} {library} --wait-at 3"
    )
    job.wait_for('"waiting"', 2)
    cluster.slurm("scancel", job.id)
    job.wait_for_all_output()
    assert "the snapshot of step 4 is in" in job.output and "Error" not in job.output, job


@full
@both
@pytest.mark.parametrize(("before", "after"), [(3, 2), (1, 2)])
def test_another_number_of_ranks_goes_on_in_the_epoch(ddprun, library, before, after):
    words = f"{library} --set {'max_epochs' if library == LIGHTNING else 'num_train_epochs'}=1"
    runs = [stopped(ddprun, words, 5, before), train(ddprun, words, *SAVING, ranks=after)]
    samples = [each for row in rows(*runs, key="samples") for each in row["samples"]]
    assert set(samples) == set(range(SAMPLES))
    # Less than a batch a rank is repeated, and as much may fill up the last.
    assert len(samples) < SAMPLES + 2 * 4 * after
    if library == TRAINER:
        assert {row["more"][-1] for row in rows(runs[1], key="ended")} == {0}, "the final rate"


@full
@both
def test_shards_are_dealt_out_anew_to_another_number_of_ranks(ddprun, library):
    words = f"{library} --with fsdp no-processes --show-state --set max_steps=7"
    runs = [stopped(ddprun, words, 3, ranks=3), train(ddprun, words, *SAVING, ranks=2)]
    assert began(*runs) == [0, 3]
    before, after = ({row["at"]: row["state"] for row in rows(run, key="at")} for run in runs)
    assert after["before 4"] == before["after 3"] != after["after 4"]
    samples = [each for row in rows(*runs, key="samples") for each in row["samples"]]
    assert len(set(samples)) == 4 * 2 * (3 * 3 // 2 + 4)


@full
@pytest.mark.parametrize(
    ("before", "after", "ranks", "why"),
    [
        ("zero", "zero", 1, "ZeroRedundancyOptimizer needs as many ranks as before"),
        ("fsdp", "tensor-parallel", 2, "with tensor parallelism, it needs the same mesh"),
    ],
)
def test_what_cannot_be_dealt_out_anew_is_refused(ddprun, before, after, ranks, why):
    words = f"{LIGHTNING} --width 32 --with no-processes"
    stopped(ddprun, f"{words} {before}", 3, ranks=2)
    assert why in train(ddprun, f"{words} {after}", *SAVING, ranks=ranks, exit_code=2).verdict


@full
@both
def test_a_loader_that_cannot_be_restored_starts_its_epoch_again(ddprun, library):
    node = killed(ddprun, f"{library} --with stream unseeded --set max_steps=9", [3])
    assert node.stderr.count("so the epoch starts again from its first batch") == 1
    assert began(node) == [0, 3]
    assert len({each for row in rows(node, key="samples")[3:] for each in row["samples"]}) == 24


@full
@both
def test_other_state_is_refused(ddprun, library):
    stopped(ddprun, library, 3)
    other = TRAINER if library == LIGHTNING else LIGHTNING
    for words, why in {
        f"{library} --width 20": "another model: model.network.0.bias is [33] there, and [20] here",
        f"{library} --with sgd": "it is of the optimiser AdamW, not of SGD",
        other: "wrote it, and not",
    }.items():
        assert why in train(ddprun, words, *SAVING, "--max-restarts", 3, exit_code=2).verdict


@full
@pytest.mark.parametrize(
    ("library", "saves", "resumes"),
    [
        (LIGHTNING, "--with own-checkpoint --set max_epochs=1", "--resume own.ckpt"),
        (TRAINER, "--set num_train_epochs=1 save_strategy='epoch'", "--resume out/checkpoint-21"),
    ],
)
def test_the_scripts_own_resume_setting_wins(ddprun, library, saves, resumes):
    train(ddprun, f"{library} {saves}")
    stopped(ddprun, library, 30)
    node = train(ddprun, f"{library} {resumes}", *SAVING)
    assert began(node) == [21]
    assert node.stderr.count("wins, so snapshots are neither used nor taken") == 1
    assert "resuming at step" not in node.stderr


@full
@pytest.mark.parametrize(("library", "first"), [(LIGHTNING, "tuner"), (TRAINER, "")])
def test_snapshots_belong_to_the_first_training(ddprun, library, first):
    words = f"{library} --set max_steps=8 --with no-processes"
    unbroken = train(ddprun, f"{words} {first} second")
    node = killed(ddprun, f"{words} {first} second", [5])
    assert began(node)[-3:] == [5, 0, 0]
    assert rows(node, key="ended") == rows(unbroken, key="ended")
    assert node.stderr.count("only a script's first training gets snapshots") == 1

    skipping = train(ddprun, f"{words} second-only", *SAVING)
    assert began(skipping) == [0, 0]
    assert skipping.stderr.count("beginning after all: the snapshot is that of `") == 1


@pytest.mark.parametrize(
    ("library", "steps", "beginnings"),
    [
        (LIGHTNING, [4], [0, 0, 0]),
        pytest.param(LIGHTNING, [4, 7], [0, 0, 3, 0], marks=full),
        pytest.param(TRAINER, [4, 7], [0, 0, 3, 0], marks=full),
    ],
)
def test_a_fold_never_takes_the_snapshot_of_another(ddprun, library, steps, beginnings):
    """Under Lightning the folds are alike in all but the loop's variable."""
    node = killed(ddprun, f"{library} --with folds no-processes --set max_steps=6", steps)
    assert began(node) == beginnings
    (warning,) = warnings(node)
    more = "" if library == LIGHTNING else ", output folder, settings"
    assert warning.endswith(f"of a training in this loop that differs in: `fold`{more}")
    assert [row["fold"] for row in rows(node, key="fold")] == [0, 1, 2]
    assert len(rows(node, key="samples")) == 18
    assert len({row["digest"] for row in rows(node, key="fold")}) == (3 if more else 1)


LOOPS = """import json, pathlib, time, types
from concurrent.futures import ThreadPoolExecutor
from ddprun import _callers, _identity

seen = {}

def fit(name):
    variables = _callers.loop_variables()
    seen.setdefault(name, []).append(None if variables is None else _identity.digest(variables))

def one(name, fold=None):
    fit(name)

one("no loop", 0)
one("no loop", 1)
for fold in (0, 1, 0):
    began = time.time()
    fit("for")
for fold in (0, 1, 0):
    [fit("nested") for seed in (7,)]
for path in map(pathlib.Path, "aba"):
    one("paths")
for split in [types.SimpleNamespace(rows=[at], made=object()) for at in (0, 1, 0)]:
    one("objects")
left = [0, 1, 0]
while True:
    began, fold = time.time(), left.pop()
    fit("while")
    if not left:
        break
list(map(one, ["map"] * 3, (0, 1, 0)))
with ThreadPoolExecutor(1) as pool:
    pool.map(one, ["a library's loop"] * 3, (0, 1, 0))
print(json.dumps(seen))
"""

EDITS = """import pathlib
from ddprun import _callers

path = pathlib.Path(__file__)
text = path.read_text()
for now in (text, "def new():\\n    pass\\n" + text, "def ("):
    path.write_text(now)
    _callers.linecache.clearcache()
    print(_callers.is_edited(), len(_callers.Callers().calls))
"""


def test_a_script_that_is_edited_while_it_runs_is_not_known_by_its_new_lines(ddprun):
    node = ddprun.run(ddprun.script("edits.py", EDITS))
    assert node.stdout.splitlines() == ["False 1", "True 0", "True 0"]


def test_the_turns_of_any_loop_are_told_apart(ddprun):
    seen = json.loads(ddprun.run(ddprun.script("loops.py", LOOPS)).stdout)
    assert seen.pop("no loop") == [None, None]
    assert len(seen) == 7
    for name, (first, second, first_again) in seen.items():
        assert first == first_again != second, name


@full
@pytest.mark.parametrize(
    ("words", "why"),
    [
        (f"{LIGHTNING} --with own-strategy", "ddprun cannot restore Sharding"),
        (f"{LIGHTNING} --with collective", "saving its state takes a collective"),
        (f"{LIGHTNING} --with other-release", "has no attribute 'renamed', with lightning "),
        (f"{TRAINER} --with other-release", "takes no epoch, with transformers "),
    ],
)
def test_what_cannot_be_saved_trains_as_ever_after_one_warning(ddprun, words, why):
    words += " lasting --set max_steps=13"
    node = train(ddprun, words, *SAVING, ranks=2)
    (warning,) = (each for each in warnings(node) if "this training gets no snapshots" in each)
    assert why in warning
    assert story(node) == story(train(ddprun, words, ranks=2))
    assert not any(ddprun.directory.glob("saved/step-*"))


OWN_STATE = f"""import os, runpy, sys, time, torch, ddprun
sys.argv[1:] = ["{LIGHTNING}", "--set", "max_steps=2"]
runpy.run_path("{SCRIPT}")
state = ddprun.State(model=torch.nn.Linear(2, 2))
print("State began at", state.step)
while os.environ["DDPRUN_ATTEMPT"] == "0":
    state.commit()
    time.sleep(0.01)
    if state._tracking._snapshots._page[1] > 0:
        os._exit(3)
"""


@full
def test_a_script_with_its_own_state_keeps_the_snapshots(ddprun):
    node = ddprun.run(*SAVING, "--max-restarts", 1, ddprun.script("own.py", OWN_STATE))
    assert began(node) == [0, 0]
    node.wait_for("State began at [1-9]")
    assert warnings(node) == []
