"""Interrupted training ends with exactly the weights and the samples of an unbroken run."""

import json
import os
import re
import shutil
import signal

import pytest
import safetensors.numpy

from harness import torches
from harness.paths import PYTHON, ROOT, TRAIN, WORKERS
from harness.processes import wait_until

PROGRAM = WORKERS / "torch_snapshots.py"
SAVING = ["--checkpoint-dir", "saved"]
full = pytest.mark.full


def lines(*nodes, key):
    return [line for node in nodes for line in node.json_lines() if key in line]


def steps_of(*nodes):
    """What each rank did in each step. A step that was repeated must have gone the same way."""
    steps = {}
    for line in lines(*nodes, key="step"):
        assert steps.setdefault((line["RANK"], line["step"]), line) == line
    return steps


def stopped_at(ddprun, step, *words, ranks=3):
    node = ddprun.start(*SAVING, "--nproc-per-node", ranks, PROGRAM, *words, "--stop-at", step)
    node.wait_for('"waiting"', ranks)
    node.signal(signal.SIGTERM)
    assert node.wait() == 143
    assert f"the snapshot of step {step + 1} is in saved" in node.stderr
    return node


@pytest.mark.usefixtures("long_run")
@pytest.mark.parametrize(
    "words",
    [
        "--kind ddp",
        *(pytest.param(f"--kind {each}", marks=full) for each in ("fsdp", "zero", "accumulating")),
        *(
            pytest.param(f"--loader {each}", marks=full)
            for each in ("shuffle", "lasting", "generator", "stream")
        ),
        # Too slow to load again from the epoch's start.
        *(
            pytest.param(f"--loader {each} --load-time 0.1", marks=full)
            for each in ("sampler", "shuffle", "lasting")
        ),
    ],
)
def test_kills_change_nothing(ddprun, words):
    unbroken = ddprun.run("--nproc-per-node", 3, PROGRAM, *words.split())
    faults = ["--fault", "0:1:10", "--fault", "1:0:22"]
    node = ddprun.run("--nproc-per-node", 3, "--max-restarts", 2, PROGRAM, *words.split(), *faults)
    assert len(re.findall("resuming at step [1-9]", node.stderr)) == 2
    assert "the loader gives" not in node.stderr
    assert steps_of(node) == steps_of(unbroken)
    assert lines(node, key="ended") == lines(unbroken, key="ended")


@full
@pytest.mark.usefixtures("long_run")
@pytest.mark.parametrize("words", ["--loader lasting", "--loader generator", "--kind accumulating"])
def test_stops_within_an_epoch_and_at_its_end_lose_nothing(ddprun, words):
    unbroken = ddprun.run("--nproc-per-node", 3, PROGRAM, *words.split())
    runs = [stopped_at(ddprun, step, *words.split()) for step in (2, 11, 14, 20)]
    runs.append(ddprun.run(*SAVING, "--nproc-per-node", 3, PROGRAM, *words.split()))
    assert steps_of(*runs) == steps_of(unbroken)
    assert len(lines(*runs, key="step")) == len(steps_of(unbroken))


@pytest.mark.parametrize(
    ("shape", "faults"),
    [
        ("validation", [4, 7]),
        pytest.param("plain", [1, 5, 11], marks=full),
        pytest.param("accumulation", [3, 8], marks=full),
        pytest.param("break", [2, 3], marks=full),
        pytest.param("lasting break", [2, 5], marks=full),
        pytest.param("lasting epochs", [1, 2], marks=full),
    ],
)
def test_ordinary_loops_resume_exactly(ddprun, shape, faults):
    program = [WORKERS / "script_shapes.py", shape]
    unbroken = ddprun.run(*program)
    node = ddprun.run("--max-restarts", 3, "--preload", "off", *program, *faults)
    assert node.stderr.count("resuming at step") == len(faults)
    assert not re.search("ddprun: warning: the (loader|lines)", node.stderr)
    assert list(dict.fromkeys(node.stdout.splitlines())) == unbroken.stdout.splitlines()


@pytest.mark.parametrize("shape", ["for", "while", "call", "batches", "late"])
def test_numbers_drawn_above_the_loop_change_nothing(ddprun, shape):
    program = [WORKERS / "step_loops.py", shape]
    unbroken = ddprun.run(*program)
    node = ddprun.run("--max-restarts", 2, *program, 4, 9)
    assert node.stderr.count("resuming at step") == 2 and "warning" not in node.stderr
    assert list(dict.fromkeys(node.stdout.splitlines())) == unbroken.stdout.splitlines()


def test_numbers_that_a_resume_draws_again_are_pointed_out(ddprun):
    node = ddprun.run("--max-restarts", 1, WORKERS / "step_loops.py", "nested", 4)
    assert re.search(r"other random numbers .* inner loop at \S*step_loops.py:\d+", node.stderr)


UNEQUAL = """import os, time, torch, torch.distributed as dist, ddprun
dist.init_process_group("gloo")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
state = ddprun.State(model=model, optimizer=optimizer)
page, has_erred = state._tracking._snapshots._page, False
while True:
    votes = torch.tensor([os.path.exists("go"), page[1] > 0], dtype=torch.int32)
    dist.all_reduce(votes)
    if votes[0]:
        break
    optimizer.step()
    state.commit()
    if votes[1] == 2 and not has_erred:
        has_erred = True
        if dist.get_rank() == 0:
            print("erred after", state.step, flush=True)
            state.commit()
    time.sleep(0.02)
"""


def test_no_snapshot_mixes_the_steps_of_ranks_that_commit_unequally(ddprun):
    job = ddprun.job(*SAVING, ddprun.script("a.py", UNEQUAL), workers=1)
    (kept,) = job[0].wait_for(r"ranks commit unequally: rank \d's commit .* that of step (\d+)")
    ddprun.go()
    job.agreed(0)
    (erred,) = job[0].wait_for(r"erred after (\d+)")
    steps = [int(each.name.split("-")[1]) for each in ddprun.directory.glob("saved/step-*")]
    assert max(steps) == int(kept) <= int(erred)


OPEN = """import sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
expected = torch.load("weights0")
found = {"model": {name: torch.zeros_like(each) for name, each in expected.items()}}
dcp.load(found, checkpoint_id="saved/latest")
torch.testing.assert_close(found["model"], expected, rtol=0, atol=0)
dcp_to_torch_save("saved/latest", "whole.pt")
whole = torch.load("whole.pt", weights_only=False)
assert "ddprun" not in sys.modules
print(whole["ddprun"]["step"], whole["optimizer"]["param_groups"][0]["lr"],
      list(whole["optimizer"]["state"]["0"]["exp_avg"].shape))
"""


@pytest.mark.usefixtures("long_run")
@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [("fsdp", 3, 2), pytest.param("fsdp", 2, 3, marks=full), pytest.param("ddp", 3, 2, marks=full)],
)
def test_a_snapshot_opens_in_pytorch_and_on_other_ranks(ddprun, kind, before, after):
    words = ["--kind", kind, "--epochs", 1]
    first = stopped_at(ddprun, 4, *words, "--save", "weights", ranks=before)
    reader = ddprun.spawn([PYTHON, "-c", OPEN])
    assert (reader.wait(), reader.stdout) == (0, "5 0.01 [33, 8]\n")

    second = ddprun.run(*SAVING, "--nproc-per-node", after, PROGRAM, *words)
    assert f"with {after} ranks in place of {before}" in second.stderr
    resumed = {(line["began"], line["digest"]) for line in lines(second, key="began")}
    assert resumed == {(5, steps_of(first)[0, 4]["digest"])}
    samples = [each for line in lines(first, second, key="step") for each in line["samples"]]
    assert set(samples) == set(range(144)) and len(samples) < 144 + 4 * after


LEAVES_OPEN = """import torch, ddprun
class Net(torch.nn.Linear):
    def forward(self, batch): return super().forward(batch)
log = open("log", "w")
state = ddprun.State(model=Net(1, 1))
for batch in state.batches(range(3)):
    print(batch, file=log)
    state.commit()
"""


def test_a_file_that_is_left_open_is_flushed(ddprun, tmp_path):
    ddprun.run(*SAVING, ddprun.script("open.py", LEAVES_OPEN))
    assert (tmp_path / "log").read_text() == "0\n1\n2\n"


@full
def test_another_model_is_refused(ddprun):
    stopped_at(ddprun, 2, ranks=1)
    node = ddprun.run(*SAVING, "--max-restarts", 3, PROGRAM, "--width", 20, exit_code=2)
    assert "it is of another model: model.0.bias is [33] there, and [20] here" in node.verdict


@full
def test_a_loader_that_cannot_be_restored_starts_its_epoch_again(ddprun):
    words = ["--loader", "unseeded", "--epochs", 2]
    stopped_at(ddprun, 14, *words, ranks=2)
    node = ddprun.run(*SAVING, "--nproc-per-node", 2, PROGRAM, *words)
    assert node.stderr.count("so the epoch starts again from its first batch") == 1
    assert [line["epoch"] for line in lines(node, key="step")] == [1] * 24


ODD_STATE = """import os, time, torch, ddprun
class Box:
    def state_dict(self):
        return self.things
    def load_state_dict(self, stored):
        self.things = stored
def things(step):
    base = torch.arange(12.0).reshape(3, 4) + step
    return {"turned": base.t(), "tied": [base, base], "half": base.bfloat16(), 7: (base[1], "é"),
            "empty": torch.zeros(0, 3), "flag": torch.tensor(True), "complex": base * 1j,
            "sparse": base.to_sparse(), "nan": torch.tensor(float("nan")), "set": {1, 2}}
model, box = torch.nn.Linear(2, 2), Box()
box.things = things(0)
def has_no_second_copy(stored, *_):
    assert stored["weight"].data_ptr() == model.weight.data_ptr()
model._register_load_state_dict_pre_hook(has_no_second_copy)
state = ddprun.State(model=model, box=box)
print("began", state.step)
assert repr(box.things) == repr(things(state.step)) and not model.weight.isnan().any()
assert box.things["tied"][0] is box.things["tied"][1]
while state.step == 0 or os.environ["DDPRUN_ATTEMPT"] == "0":
    if state._tracking._snapshots._page[1] > 0:
        model.weight.data[1, 1] = float("nan")
    box.things = things(state.step + 1)
    state.commit()
    time.sleep(0.01)
    if os.path.exists("go"):
        os._exit(3)
"""


def test_any_tensor_comes_back_and_nan_in_the_weights_is_not_kept(ddprun):
    node = ddprun.start("--max-restarts", 1, ddprun.script("odd.py", ODD_STATE))
    node.wait_for("gets no snapshot: on rank 0, model.weight holds NaN")
    ddprun.go()
    assert node.wait() == 0
    assert re.search("began [1-9]", node.stdout)


@full
def test_a_sharded_snapshot_of_format_1_opens(ddprun):
    stored = ROOT / "tests/stored/snapshot-1"
    shutil.copytree(stored / "fsdp", ddprun.directory / "saved")
    node = ddprun.run(*SAVING, PROGRAM, "--kind", "fsdp", "--width", 3, "--epochs", 1)
    assert lines(node, key="began") == [json.loads((stored / "fsdp.json").read_text())]


def test_train_comes_to_the_weights_of_an_unbroken_run(ddprun):
    words = ["--generated", "--hidden", 16, "--batch-size", 48, "--schedule", "constant"]
    wrapper = ["sh", "-c", 'echo "ready $RANK ${$}"; exec "$0" "$@"', TRAIN]
    flags = [*SAVING, "--max-restarts", 1]
    job = ddprun.job(*flags, *wrapper, *words, "--steps", 10**9, nodes=3, workers=1)
    victim = job.ready(1)[1]
    wait_until(lambda: any(ddprun.directory.glob("saved/*-1-*/sealed")), "a snapshot")
    os.kill(victim, signal.SIGKILL)
    job[0].wait_for("resuming at step [1-9]")
    wait_until(lambda: any(ddprun.directory.glob("saved/*-2-*/sealed")), "a later snapshot")
    job[0].signal(signal.SIGTERM)
    job.agreed(143)
    (step,) = job[0].wait_for(r"the snapshot of step (\d+) is in")

    own = ["--steps", step, "--checkpoint-dir", "own", "--checkpoint-every", step]
    ddprun.run("--nproc-per-node", 3, "train", *words, *own)
    (checkpoint,) = ddprun.directory.glob("own/*.safetensors")
    (folder,) = ddprun.directory.glob(f"saved/step-{step}-*")
    arrays = max((each.read_bytes() for each in folder.glob("*.distcp")), key=len)
    tensors = safetensors.numpy.load_file(checkpoint).values()
    assert sum(each.nbytes for each in tensors if each.tobytes() in arrays) == len(arrays)

    other = ddprun.run(*SAVING, "train", *words, "--seed", 2, exit_code=2)
    assert re.search(
        "cannot resume from the snapshot .* seed 1 .*, not of .* seed 2", other.verdict
    )


def test_train_on_a_gpu_resumes_from_copies_that_it_did_not_wait_for(ddprun, gpus):
    words = ["--data", ROOT / "tests/stored/checkpoint-1/data", "--hidden", 8, "--batch-size", 16]
    words += ["--schedule", "constant"]
    flags = ["--nproc-per-node", 2, "--checkpoint-dir"]
    node = ddprun.start(*flags, "saved", "train", *words, "--steps", 10**9, env=gpus)
    wait_until(lambda: any(ddprun.directory.glob("saved/*/sealed")), "a snapshot")
    node.signal(signal.SIGKILL)
    node.wait()
    wait_until(lambda: not ddprun.survivors(), "the workers to go")
    total = 5 + max(int(each.name.split("-")[1]) for each in ddprun.directory.glob("saved/step-*"))
    resumed = ddprun.run(*flags, "saved", "train", *words, "--steps", total, env=gpus)
    assert "resuming at step" in resumed.stderr and "Stand-in GPU" in resumed.stdout
    # With a folder of its own, train uses no State.
    own = ["--steps", total, "--checkpoint-dir", "own"]
    ddprun.run("--nproc-per-node", 2, "train", *words, *own, env=gpus)
    parts = ddprun.directory.glob(f"saved/step-{total}-*/*.distcp")
    arrays = max((each.read_bytes() for each in parts), key=len)
    tensors = safetensors.numpy.load_file(max(ddprun.directory.glob("own/*.safetensors"))).values()
    assert all(each.tobytes() in arrays for each in tensors)


ON_GPU = """import os, time, torch, ddprun
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
def values(step):
    return torch.arange(1000.0) + step
model = torch.nn.Module()
model.weight = torch.nn.Parameter(values(0).to(device))
model.register_buffer("seen", values(0).to(device))
state = ddprun.State(model=model)
print("began", state.step)
assert model.weight.cpu().equal(values(state.step)) and model.seen.cpu().equal(values(state.step))
while os.environ["DDPRUN_ATTEMPT"] == "0":
    for each in (model.weight.data, model.seen):
        each.copy_(values(state.step + 1))
    state.commit()
    time.sleep(0.01)
    if state._tracking._snapshots._page[1] > 1:
        os._exit(3)
"""


@pytest.mark.parametrize("release", [torches.RELEASES[0], pytest.param(torches.REAL, marks=full)])
def test_state_on_a_gpu_comes_back(ddprun, request, release):
    if release == torches.REAL:
        request.getfixturevalue("torch_with_cuda")
    variables, python = torches.launch_of(release)
    words = ["--nproc-per-node", 1, "--max-restarts", 1, *python, ddprun.script("a.py", ON_GPU)]
    node = ddprun.run(*words, env=variables)
    assert int(re.findall(r"began (\d+)", node.stdout)[1]) > 1


@full
def test_an_evaluation_under_fsdp_ends_alike_on_ranks_that_take_no_snapshot(run_program):
    text = """
        import ddprun
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor

        model = fully_shard(torch.nn.Linear(4, 4))
        state = ddprun.State(model=model)
        for step in range(state.step, 50):
            model(torch.ones(4)).sum().backward()
            with torch.no_grad():
                model(torch.ones(4))
            assert not isinstance(model.weight, DTensor)
            state.commit()
            assert isinstance(model.weight, DTensor), step
    """
    run_program(text, "--checkpoint-dir", "saved").agreed(0)
