"""With --checkpoint-dir, Lightning and Hugging Face's Trainer resume with no change to a script."""

import pytest

from harness.paths import WORKERS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("long_run")]
full = pytest.mark.full

SCRIPT = WORKERS / "trainer_snapshots.py"
LIGHTNING, TRAINER = "lightning.pytorch", "transformers"
SAVING = ("--checkpoint-dir", "saved")


def train(ddprun, words, *options, ranks=3, **expected):
    return ddprun.run("--nproc-per-node", ranks, *options, SCRIPT, *words.split(), **expected)


def began(*nodes):
    rows = [row for node in nodes for row in node.json_lines()]
    return [row["began"] for row in rows if "began" in row and row["RANK"] == 0]


def story(*nodes):
    """Each rank's batches, losses, metrics and weights, in order."""
    rows = [row for node in nodes for row in node.json_lines()]
    told = [row for row in rows if not row.keys() & {"began", "waiting"}]
    return sorted(told, key=lambda row: row["RANK"])


def assert_exact(ddprun, words, steps, ranks=3):
    unbroken = train(ddprun, words, ranks=ranks)
    faults = f"{words} --kill-after {' '.join(map(str, steps))}"
    broken = train(ddprun, faults, *SAVING, "--max-restarts", len(steps), ranks=ranks)
    assert len(began(broken)) == len(steps) + 1 and all(began(broken)[1:])
    assert story(broken) == story(unbroken)
    assert "ddprun: warning" not in broken.stderr


def test_lightning_resumes_exactly(ddprun):
    assert_exact(ddprun, f"{LIGHTNING} --set accumulate_grad_batches=2 val_check_interval=4", [6])


def test_trainer_resumes_exactly(ddprun):
    assert_exact(ddprun, f"{TRAINER} --set gradient_accumulation_steps=2", [6])
