"""The same command lines under torchrun and ddprun."""

import re
import shlex
import subprocess

import pytest

from harness.paths import DDPRUN, PYTHON, SHOW, TORCHRUN, WORKERS
from harness.processes import free_port

TWO = "--nnodes=2 --master_port PORT --master_addr 127.0.0.1"


def run_both(ddprun, lines, env=None):
    """Returns the nodes under torchrun, and then under ddprun."""
    both = []
    for launcher in (TORCHRUN, [DDPRUN]):
        words = {"PORT": str(free_port()), "SHOW": str(SHOW), "PYTHON": str(PYTHON)}
        words["LOGS"] = f"logs{len(both)}"

        def fill(text, words=words):
            return re.sub(r"\b(PORT|SHOW|PYTHON|LOGS)\b", lambda word: words[word[0]], str(text))

        variables = {name: fill(value) for name, value in (env or {}).items()}
        commands = [[*launcher, *map(fill, shlex.split(line))] for line in lines]
        nodes = [ddprun.spawn(command, env=variables) for command in commands]
        assert [node.wait() for node in nodes] == [0] * len(nodes), nodes
        both.append(nodes)
    return both


def comparable(row):
    """Leaves out what is random, and the differences that docs/torchrun.md lists."""
    for name in ("MASTER_PORT", "PET_MASTER_PORT", "DDPRUN_AGENT_SOCKET", "GLOO_SOCKET_IFNAME"):
        row.pop(name, None)
    row.pop("DDPRUN_SNAPSHOT_SOCKET", None)
    for_mpi = ("PMI_PORT", "PMI_ID", "PMIX_", "MPIR_CVAR_PMI_VERSION", "OMPI_MCA_")
    row = {name: value for name, value in row.items() if not name.startswith(for_mpi)}
    assert row.pop("DDPRUN_ATTEMPT", "0") == "0"
    # Set by importing torch into torchrun's own process.
    row = {
        name: value
        for name, value in row.items()
        if not name.startswith(("KMP_", "MKL_", "TORCHINDUCTOR_"))
    }
    row["MASTER_ADDR"] = bool(row["MASTER_ADDR"])
    row["TORCHELASTIC_ERROR_FILE"] = bool(row["TORCHELASTIC_ERROR_FILE"])
    row["TORCHELASTIC_RUN_ID"] = re.sub(r"^[-\da-f]{36}$", "a UUID", row["TORCHELASTIC_RUN_ID"])
    return row


def workers_of(nodes):
    rows = [comparable(row) for node in nodes for row in node.json_lines()]
    return sorted(rows, key=lambda row: row["RANK"])


@pytest.mark.parametrize(
    ("lines", "env"),
    [
        (["SHOW --nnodes 7 -m '' 'a b'"], {}),
        (["--standalone --nproc_per_node=2 SHOW -- '${local_rank}' x$local_rank '$$' $a --"], {}),
        (
            [
                "--nnode 1 --nproc-per 2 --rol trainer --max_restarts 3 "
                "--rdzv_id=j --master_port PORT SHOW"
            ],
            {},
        ),
        (["--nproc-per-node cpu --no-python PYTHON SHOW"], {"OMP_NUM_THREADS": 7}),
        (
            ["--log-dir /dev/null --signals-to-handle SIGUSR1,SIGTERM -m show_environment"],
            {"PYTHONPATH": WORKERS},
        ),
        (
            ["--nproc-per-node 2 --monitor-interval 0.05 --start-method fork SHOW"],
            {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 0},
        ),
        (
            [
                f"{TWO} --node_rank 0 --nproc_per_node 1 --role a SHOW",
                f"{TWO} --node_rank 1 --nproc_per_node 2 --role b SHOW",
            ],
            {},
        ),
        (
            [
                "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:PORT "
                "--rdzv-id 5 --local-addr 127.0.0.1 SHOW"
            ]
            * 2,
            {},
        ),
        (
            ["SHOW", "--node-rank 1 SHOW"],
            {
                "PET_NNODES": 2,
                "PET_NPROC_PER_NODE": 2,
                "PET_NODE_RANK": 0,
                "PET_MASTER_ADDR": "localhost",
                "PET_MASTER_PORT": "PORT",
            },
        ),
    ],
)
@pytest.mark.slow
def test_workers_get_the_same_arguments_and_environment(ddprun, lines, env):
    theirs, ours = run_both(ddprun, lines, env)
    assert workers_of(ours) == workers_of(theirs) != []


@pytest.mark.slow
def test_virtual_local_ranks(ddprun):
    lines = ["--nproc-per-node 2 --virtual-local-rank SHOW '${local_rank}'"]
    both = run_both(ddprun, lines, {"CUDA_VISIBLE_DEVICES": "5,3"})
    names = ("argv", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "LOCAL_WORLD_SIZE")
    theirs, ours = ([[row[name] for name in names] for row in workers_of(each)] for each in both)
    assert ours == theirs


@pytest.mark.parametrize(
    ("spelling", "flag"), [("hyphen", "--local-rank"), ("underscore", "--local_rank")]
)
@pytest.mark.slow
def test_the_argument_of_torch_distributed_launch(ddprun, spelling, flag):
    node = ddprun.run("--nproc-per-node", 2, "--local-rank-arg", spelling, SHOW, "--lr", 1)
    assert [row["argv"][1:] for row in node.json_lines()] == [
        [f"{flag}={n}", "--lr", "1"] for n in (0, 1)
    ]


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("-r 3", {}),
        ("--tee 0:1,1:3 --redirects 0:2 --role w", {}),
        (
            "-t 3 --local-ranks-filter 1 --duplicate-stdout-filters 'out 1,,,zzz' "
            "--duplicate-stderr-filters err",
            {},
        ),
        ("--tee 1", {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank}> "}),
    ],
)
@pytest.mark.slow
def test_logs_have_the_same_layout_and_contents(ddprun, tmp_path, flags, env):
    ddprun.script("talk", '#!/bin/sh\necho "out $RANK, and on"\necho "err $RANK" >&2\n')
    line = "--nproc-per-node 2 --master-port PORT --rdzv-id job --log-dir LOGS"
    line += f" {flags} --no-python ./talk"
    both = run_both(ddprun, [line], env)

    def results(number):
        (run,) = (tmp_path / f"logs{number}").glob("job_*")
        files = {
            str(path.relative_to(run)): sorted(path.read_text().splitlines())
            for path in run.rglob("*.log")
        }
        (node,) = both[number]
        return (
            files,
            sorted(node.stdout.splitlines()),
            sorted(re.findall(r"^.*err \d$", node.stderr, re.M)),
        )

    assert results(1) == results(0)


@pytest.mark.slow
def test_every_flag_of_torchrun_is_known():
    listing = (
        "from torch.distributed.run import get_args_parser as p; print(*p()._option_string_actions)"
    )
    flags = subprocess.check_output([PYTHON, "-c", listing], text=True).split()
    assert len(flags) > 40
    for flag in flags:
        answer = subprocess.run([DDPRUN, flag], capture_output=True, text=True)
        if flag in ("-h", "--help"):
            assert answer.returncode == 0 and "--nproc-per-node" in answer.stdout
        else:
            assert re.match(r"ddprun: (\S+ needs a value|no program was given)", answer.stderr), (
                flag
            )


@pytest.mark.parametrize("framework", ["ddp", "lightning", "accelerate"])
@pytest.mark.slow
@pytest.mark.usefixtures("long_run")
def test_an_unmodified_program_trains_across_two_hosts(ddprun, network, framework):
    job = ddprun.job(WORKERS / "frameworks.py", framework, hosts=network.add("gpu01", "gpu02"))
    job.agreed(0)
    rows = [row for node in job.nodes for row in node.json_lines()]
    assert [row["size"] for row in rows] == [4] * 4
    assert [row["weights"] for row in rows] == [rows[0]["weights"]] * 4
    assert rows[0]["weights"] == pytest.approx([2, -3], abs=0.01)
