"""`train --checkpoint-dir`."""

import json
import os
import random
import re
import shutil
import signal
import struct
import zlib

import pytest
from safetensors.numpy import load_file as load_numpy

from harness import idx
from harness.paths import ROOT
from harness.processes import children_of
from harness.reference import accuracy, fashion_mnist, perceptron

TINY = ["train", "--data", "data", "--hidden", 8, "--batch-size", 16, "--checkpoint-dir", "saved"]


@pytest.fixture(autouse=True)
def saved(tmp_path):
    idx.write_dataset(tmp_path / "data")
    return tmp_path / "saved"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def file_of(folder, step):
    return folder / f"step-{step:09}.safetensors"


def with_metadata(data, **changes):
    """A checkpoint with other metadata, and the checksum that docs/train.md describes."""
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    header["__metadata__"] |= changes | {"crc32": "00000000"}
    text = json.dumps(header, separators=(",", ":")).encode()
    data = struct.pack("<Q", len(text)) + text + data[8 + length :]
    return data.replace(b'"00000000"', b'"%08x"' % zlib.crc32(data), 1)


def test_a_run_killed_at_random_moments_ends_with_the_same_weights(ddprun, saved):
    # Far beyond the last target, so that no run ends by itself before a late kill.
    steps = 3000
    words = ["--nproc-per-node", 2, *TINY, "--steps", steps]
    words += ["--checkpoint-every", 7, "--clip-norm", 1]
    ddprun.run(*words)
    unbroken = file_of(saved, steps).read_bytes()
    shutil.rmtree(saved)

    dice = random.Random(8)
    starts = set()
    for target in sorted(dice.sample(range(20, 1400), 8)):
        node = ddprun.start(*words)
        node.wait_for("^epoch")
        workers = children_of(children_of(node.pid)[0])
        node.wait_for(rf"step {max(target, 4 + latest_step(node)) // 4 * 4}/")
        os.kill(dice.choice(workers), signal.SIGKILL)
        assert node.wait() == 137, node
        starts.add(latest_step(node))
    node = ddprun.run(*words)
    assert len(starts) > 4 and "damaged" not in node.stdout
    assert file_of(saved, steps).read_bytes() == unbroken
    assert names(saved) == [file_of(saved, step).name for step in (2989, 2996, steps)]


def latest_step(node):
    found = re.search(r"resumed at step (\d+)", node.stdout)
    return int(found[1]) if found else 0


def test_signals_save_at_a_step_that_all_ranks_agree_on(ddprun, saved, backend):
    job = ddprun.job(*TINY, "--epochs", 10**6, "--checkpoint-every", 10**9, env=backend)
    job[0].wait_for("step 1/")
    # To one rank alone, which the others must learn of.
    keeper = children_of(job[1].pid)[0]
    os.kill(children_of(keeper)[1], signal.SIGUSR1)
    job[0].wait_for("^saved")
    job[1].signal(signal.SIGTERM)
    job.agreed(143, kind="stopped")
    files = re.findall(r"^saved saved/(.*)", job[0].stdout, re.MULTILINE)
    assert len(files) == 2 and names(saved) == files

    # With another number of ranks, and on the CPU in any case.
    step = int(re.search(r"\d+", files[1])[0])
    node = ddprun.run("--nproc-per-node", 3, *TINY, "--steps", step + 2)
    assert latest_step(node) == step and f"step {step + 2}/" in node.stdout


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "its checksum does not match"),
        (lambda data: data.replace(b'"seed":"1"', b'"seed":"2"'), "its checksum does not match"),
        (lambda data: data[:-100], "its checksum does not match"),
        (lambda data: data[:100], "it ends inside its header"),
        (lambda data: b"", "it is too short for a header"),
        (lambda data: bytes(len(data)), "it has no checksum"),
        (lambda data: with_metadata(data, step="3"), "it holds another step than its name says"),
        (lambda data: with_metadata(data[:-4]), "a tensor is not the float32 values"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_skipped(ddprun, saved, damage, said):
    ddprun.run(*TINY)
    whole = file_of(saved, 20).read_bytes()
    file_of(saved, 20).write_bytes(damage(whole))
    node = ddprun.run(*TINY)
    assert f"skipped: saved/step-000000020.safetensors is damaged: {said}" in node.stdout
    assert latest_step(node) == 16
    assert file_of(saved, 20).read_bytes() == whole


def test_a_damaged_checkpoint_does_not_push_out_a_good_one(ddprun, saved):
    ddprun.run(*TINY, "--steps", 7, "--checkpoint-every", 3)
    file_of(saved, 7).write_bytes(b"")
    ddprun.run(*TINY, "--steps", 9, "--checkpoint-every", 3)
    assert names(saved) == [file_of(saved, step).name for step in (3, 6, 7, 9)]


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        (lambda data: data[:-1], [], "no checkpoint is good"),
        (lambda data: with_metadata(data, format_version="2"), [], "has format version 2"),
        (lambda data: data, ["--hidden", 9], "its model is 25-8-10, and this run's is 25-8-9-10"),
        (
            lambda data: data,
            ["--accumulate", 2],
            "its examples per step is 16, and this run's is 32",
        ),
        (lambda data: data, ["--seed", 5], "its seed is 1"),
    ],
)
def test_what_cannot_be_resumed_is_an_error_and_is_left_alone(ddprun, saved, change, options, said):
    ddprun.run(*TINY, "--epochs", 1)
    stored = change(file_of(saved, 4).read_bytes())
    file_of(saved, 4).write_bytes(stored)
    assert said in ddprun.run("--nproc-per-node", 2, *TINY, *options, exit_code=1).verdict
    assert [path.read_bytes() for path in saved.iterdir()] == [stored]


def test_ranks_that_see_different_checkpoints_stop(ddprun, saved, tmp_path):
    ddprun.run(*TINY, "--epochs", 1)
    saved.rename(tmp_path / "0")
    job = ddprun.job(*TINY, "--checkpoint-dir", "${local_rank}", nodes=1)
    summary = job.agreed(1, kind="mismatch")["cause"]["summary"]
    assert re.search(r"rank 0 has step 4 with checksum \w{8}, but rank 1 has none", summary)


def test_a_full_disk_leaves_the_last_checkpoint_whole(ddprun, saved, network):
    (host,) = network.add("cramped")
    saved.mkdir()
    host.run("mount", "-t", "tmpfs", "-o", "size=20k", "tmpfs", saved)
    words = [*TINY, "--checkpoint-dir", saved]
    node = ddprun.run("--nproc-per-node", 2, *words, prefix=host.enter, exit_code=1)
    assert node.report["cause"]["rank"] == 0
    assert "step-000000012.safetensors: No space left on device; earlier ones are" in node.verdict
    assert host.output("ls", "-A", saved).split() == [file_of(saved, n).name for n in (4, 8)]
    host.run("mount", "-o", "remount,size=1m", "-t", "tmpfs", "tmpfs", saved)
    assert latest_step(ddprun.run(*words, prefix=host.enter)) == 8


def test_a_folder_that_cannot_be_written_is_refused_before_training(ddprun, saved):
    saved.touch()
    node = ddprun.run(*TINY, exit_code=1)
    assert "cannot write checkpoints in saved" in node.verdict and "epoch" not in node.stdout


def test_format_1_is_still_read(ddprun, saved):
    shutil.copytree(ROOT / "tests/stored/checkpoint-1", saved)
    shutil.copytree(saved / "data", saved.parent / "data", dirs_exist_ok=True)
    node = ddprun.run(*TINY, "--lr", 0, "--steps", 41)
    assert latest_step(node) == 40

    # With no learning rate, a step keeps the weights, and moves the moments only a little.
    stored, again = (load_numpy(file_of(saved, step)) for step in (40, 41))
    assert len(stored) == 12 and stored.keys() == again.keys()
    assert all((stored[name] == again[name]).all() for name in stored if "adamw" not in name)
    assert (again["adamw.exp_avg_sq.2.bias"] > 0.998 * stored["adamw.exp_avg_sq.2.bias"]).all()


@pytest.mark.slow
def test_pytorch_loads_a_checkpoint_and_gets_the_same_accuracy(ddprun, saved):
    import torch
    from safetensors.torch import load_file

    node = ddprun.run("--nproc-per-node", 2, "train", "--steps", 100, "--checkpoint-dir", saved)
    model = perceptron()
    assert model.load_state_dict(load_file(file_of(saved, 100)), strict=False).missing_keys == []
    images, labels = map(torch.from_numpy, fashion_mnist("t10k"))
    right = model(images / 255).argmax(1) == labels
    assert right.float().mean().item() == pytest.approx(accuracy(node), abs=0.00015)
