"""Real MPI libraries, on test hosts."""

import contextlib
import re
import signal
import socket
import textwrap

import pytest

from harness.mpi import MPIS, SLURMS_LIBRARIES, SLURMS_PMI
from harness.processes import PATIENCE, Job, wait_until

full = pytest.mark.full
CURRENT = ["mpich", "openmpi"]
EVERY = [name if name in CURRENT else pytest.param(name, marks=full) for name in MPIS]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return tmp_path_factory.mktemp("mpi")


@pytest.fixture(params=EVERY)
def mpi(request, need, built):
    chosen = MPIS[request.param]
    need(chosen.library.exists(), f"scripts/test installs {chosen.library}")
    chosen.program = built / request.param
    if not chosen.program.exists():
        chosen.build(chosen.program)
    return chosen


@pytest.fixture
def hosts(network):
    pair = network.add("gpu01", "gpu02")
    for host in pair:
        host.run("mount", "-t", "tmpfs", "shm", "/dev/shm")
    return pair


@pytest.fixture
def start(ddprun, hosts):
    """Rank 0 is on one host, and ranks 1 and 2 are on the other."""

    def start_nodes(mpi, *words, env=None):
        common = ["--nnodes", 2, "--rdzv-endpoint", f"{hosts[0].address}:29500"]
        variables = mpi.environment | {"PYTHON_EXEC": mpi.python} | (env or {})
        places = [["--node-rank", rank, "--nproc-per-node", rank + 1] for rank in range(2)]
        return Job(
            [
                ddprun.start(*common, *place, *words, prefix=host.enter, env=variables)
                for place, host in zip(places, hosts, strict=True)
            ]
        )

    return start_nodes


def assert_one_world(job, neighbours):
    lines = [line for node in job.nodes for line in node.json_lines()]
    size = len(neighbours)
    assert lines == [
        {"rank": rank, "RANK": rank, "size": size, "neighbours": count, "sum": sum(range(size))}
        for rank, count in enumerate(neighbours)
    ], job


def test_one_world_behind_a_wrapper_and_an_outer_launchers_variables(start, mpi):
    outer = {
        "PMI_FD": 9,
        "PMI_RANK": 5,
        "PMI_SIZE": 8,
        "PMIX_SERVER_URI4": "x.0;tcp4://127.0.0.1:1",
        "I_MPI_PMI_LIBRARY": SLURMS_PMI,
    }
    job = start(mpi, "sh", "-c", f"{mpi.program}; exit $?", env=outer)
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert_one_world(job, [1, 2, 2])


def test_a_crash_is_named_and_leaves_no_shared_memory(start, mpi, hosts):
    job = start(mpi, mpi.program, "crashes", 2)
    report = job.agreed(137, kind="signal", rank=2)
    assert report["other_causes"] == [], job
    # MPICH's other files are unlinked within a call, which a kill can interrupt.
    left = [name for host in hosts for name in host.output("ls", "/dev/shm").split()]
    assert [name for name in left if not name.startswith("mpich_shar_tmp")] == []


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
def test_killed_agents_leave_no_shared_memory(start, mpi, hosts):
    def files():
        names = [name for host in hosts for name in host.output("ls", "/dev/shm").split()]
        return [name for name in names if name.startswith("mpich_shm")]

    job = start(mpi, mpi.program, "hangs", 1)
    wait_until(files, "MPICH's file")
    job[1].signal(signal.SIGKILL)
    job[0].wait()
    wait_until(lambda: not files(), "the keeper's sweep")


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("aborts", 7),
        ("aborts_copy", 7),
        pytest.param("aborts_copy_with_0", 0, marks=full),
        pytest.param("aborts_self", 7, marks=full),
    ],
)
def test_an_abort_names_its_rank_and_code(start, mpi, fault, code):
    job = start(mpi, mpi.program, fault, 1)
    assert job.agreed(code or 1, kind="exit", rank=1, ranks="1")["other_causes"] == [], job
    assert f"called MPI_Abort with code {code}" in job[0].verdict


def test_a_rank_that_hangs_is_named_while_the_others_spin(start, mpi):
    job = start(mpi, "--stall-timeout", 2, mpi.program, "hangs", 1)
    job.agreed(124, kind="stall", ranks="1")
    assert re.search(r"has not entered (MPI_Allreduce|an MPI call)", job[0].verdict), job
    assert "load_batch" in job[0].verdict


@full
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_rank_that_exits_before_init_is_not_waited_for(start, mpi, rank):
    job = start(mpi, mpi.program, "skips_init", rank)
    assert "--no-mpi" in job.agreed(1, kind="early_exit", rank=rank)["cause"]["advice"]


@full
def test_a_rank_that_hangs_before_init_is_named(start, mpi):
    job = start(mpi, "--stall-timeout", 2, mpi.program, "hangs_before_init", 2)
    job.agreed(124, kind="stall", ranks="2")


@full
def test_a_rank_that_returns_without_finalizing_fails_the_job(start, mpi):
    job = start(mpi, mpi.program, "returns", 1)
    job.agreed(1, rank=1)
    assert re.search("without calling MPI_Finalize|still needed it", job[0].verdict), job


@full
def test_a_rank_may_skip_the_exit_handlers_after_finalizing(start, mpi):
    job = start(mpi, mpi.program, "skips_exit_handlers", 1)
    assert [node.wait() for node in job.nodes] == [0, 0], job


@full
@pytest.mark.parametrize("how", ["paced", "paired"])
def test_a_silent_loop_that_is_always_in_one_call_is_not_ended(ddprun, alone, mpi, how):
    shared_memory = {"UCX_TLS": "sysv,self"}
    words = ["--nproc-per-node", 3, "--stall-timeout", 2, mpi.program, how]
    ddprun.run(*words, env=mpi.environment | shared_memory)


@full
@pytest.mark.parametrize("fault", ["misuses", "misuses_copy"])
def test_an_mpi_error_is_its_callers(start, mpi, fault):
    job = start(mpi, mpi.program, fault, 2)
    assert job.agreed(job[0].wait(), rank=2)["other_causes"] == [], job
    assert "invalid rank" in job[0].verdict.lower()


@full
@pytest.mark.parametrize("mpi", ["openmpi", "debians-openmpi"], indirect=True)
def test_calls_that_can_never_match_are_a_deadlock(start, mpi):
    job = start(mpi, "--stall-timeout", 2, mpi.program, "receives", 2)
    job.agreed(124, kind="mismatch", ranks="2")
    assert "waits in MPI_Recv, but ranks 0-1 in MPI_Allreduce" in job[0].verdict


@full
def test_a_rank_at_work_is_reported_and_never_ends_the_job(ddprun, start, mpi):
    job = start(mpi, "--stall-warn", 1, "--stall-timeout", 1, mpi.program, "computes", 1)
    job[0].wait_for("rank 1 on gpu02 has not entered")
    ddprun.go()
    assert [node.wait() for node in job.nodes] == [0, 0], job


@full
def test_a_restart_makes_a_new_world(start, mpi):
    job = start(mpi, "--max-restarts", 1, mpi.program, "crashes_once", 1)
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert [line["size"] for line in job[1].json_lines()] == [3] * 4


@full
@pytest.mark.parametrize("mpi", CURRENT, indirect=True)
def test_spawning_is_refused_by_name(start, mpi):
    job = start(mpi, mpi.program, "spawns", 1)
    job.agreed(126, rank=1)
    assert "MPI_Comm_spawn" in job[0].verdict


@full
def test_nodes_that_share_a_machine_make_one_world(ddprun, hosts, mpi):
    job = ddprun.job(mpi.program, prefix=hosts[0].enter, env=mpi.environment)
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert [line["sum"] for node in job.nodes for line in node.json_lines()] == [6] * 4


@full
@pytest.mark.parametrize("mpi", ["openmpi", "debians-openmpi"], indirect=True)
def test_open_mpi_can_ask_for_addresses_one_by_one(start, mpi):
    lazily = {"OMPI_MCA_pmix_base_async_modex": 1, "OMPI_MCA_pmix_base_collect_data": 0}
    job = start(mpi, mpi.program, env=lazily)
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert_one_world(job, [1, 2, 2])


@pytest.mark.parametrize("mpi", CURRENT, indirect=True)
def test_no_mpi_leaves_each_worker_alone(ddprun, alone, mpi):
    node = ddprun.run("--no-mpi", "--nproc-per-node", 2, mpi.program, env=mpi.environment)
    assert [line["size"] for line in node.json_lines()] == [1, 1]


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
def test_a_killed_world_of_one_leaves_no_shared_memory(ddprun, alone, mpi):
    text = (
        "import os\nfrom mpi4py import MPI\nos.system(f'grep mpich_shm /proc/{os.getpid()}/maps')\n"
    )
    program = ddprun.script("program.py", text + "os.abort()\n")
    variables = mpi.environment | {"PYTHON_EXEC": mpi.python}
    node = ddprun.run("--no-mpi", program, env=variables, exit_code=134)
    (mapped,) = re.findall(r"/dev/shm/(\w+)$", node.stdout, re.MULTILINE)
    assert mapped not in alone.output("ls", "/dev/shm").split()


MPI4PY = """
import subprocess, sys, time
from mpi4py import MPI

world = MPI.COMM_WORLD
assert world.allreduce(world.rank) == 3
if world.rank == 2:
{}
world.barrier()
"""


def mpi4py_program(ddprun, fault):
    return ddprun.script("program.py", MPI4PY.format(textwrap.indent(fault, "    ")))


@pytest.mark.parametrize("mpi", ["mpich", pytest.param("openmpi", marks=full)], indirect=True)
@pytest.mark.parametrize(
    ("fault", "code", "kind", "words"),
    [
        ("raise ValueError('bad batch')", 1, "exception", "ValueError: bad batch"),
        ("sys.exit(3)", 3, "exit", "exited with code 3"),
        ("raise SystemExit(3)", 3, "exit", "exited with code 3"),
        pytest.param("exit('no data')", 1, "exit", "no data", marks=full),
        pytest.param("try: 1 / 0\nfinally: MPI.Finalize()", 1, "exception", "ZeroDiv", marks=full),
        pytest.param("world.Abort(5)", 5, "exit", "MPI_Abort with code 5", marks=full),
        pytest.param("time.sleep(600)", 124, "stall", "has not entered", marks=full),
        pytest.param("sys.exit(0)", 124, "stall", "rank 2 on gpu02 has e", marks=full),
    ],
)
def test_mpi4py_fails_without_waiting_in_finalize(ddprun, start, mpi, fault, code, kind, words):
    limit = ["--stall-timeout", 2] if kind == "stall" else []
    job = start(mpi, "--teardown-timeout", "1h", *limit, mpi4py_program(ddprun, fault))
    assert job.agreed(code, kind=kind, rank=2)["other_causes"] == [], job
    assert words in job[0].verdict


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
@pytest.mark.parametrize("code", [0, pytest.param(5, marks=full)])
def test_an_exit_that_was_caught_does_not_decide(ddprun, alone, mpi, code):
    text = f"def main():\n  try: sys.exit(2)\n  except SystemExit: pass\n  exit({code})\nmain()"
    program = ddprun.script("program.py", MPI4PY.format("    pass") + text)
    variables = mpi.environment | {"PYTHON_EXEC": mpi.python}
    ddprun.run("--nproc-per-node", 3, program, env=variables, exit_code=code)


@full
@pytest.mark.parametrize("mpi", CURRENT, indirect=True)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_child_that_imports_mpi4py_is_not_the_rank(ddprun, start, mpi, is_late):
    child = "from mpi4py import MPI; assert MPI.COMM_WORLD.size == 1"
    program = mpi4py_program(
        ddprun, f"subprocess.run([sys.executable, '-c', '{child}'], check=True)"
    )
    if is_late:
        late = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; MPI.Init()\n"
        program.write_text(late + program.read_text() + "MPI.Finalize()\n")
    job = start(mpi, program)
    assert [node.wait() for node in job.nodes] == [0, 0], job


@full
@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
def test_a_worker_may_run_an_mpirun_of_its_own(ddprun, alone, mpi):
    inner = [mpi.python.parent / "mpirun", "-np", 1, mpi.python, "-c", "from mpi4py import MPI"]
    ddprun.run("--nproc-per-node", 2, *inner, env=mpi.environment)


@full
@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
def test_a_python_loop_that_is_paced_by_a_sleeper_is_not_ended(ddprun, alone, mpi):
    text = "for _ in range(100):\n    world.rank or time.sleep(0.05)\n    world.Barrier()\n"
    program = ddprun.script("program.py", MPI4PY.format("    pass") + text)
    variables = mpi.environment | {"PYTHON_EXEC": mpi.python}
    ddprun.run("--nproc-per-node", 3, "--stall-timeout", 2, program, env=variables)


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
def test_mpi4py_in_a_world_of_one_is_an_error(ddprun, alone, mpi):
    # As a library that knows neither interface would see it.
    text = "import os\nfor name in os.environ: 'PMI' in name and os.unsetenv(name)\n"
    program = ddprun.script("program.py", text + "from mpi4py import MPI\n")
    variables = mpi.environment | {"PYTHON_EXEC": mpi.python}
    node = ddprun.run("--nproc-per-node", 2, program, env=variables, exit_code=1)
    assert "MPI's world has size 1, but the job has 2 ranks" in node.verdict


@pytest.fixture(scope="session")
def tied_to_slurm(built):
    """A program that is linked as Slurm's manual has it for MPICH2."""
    return MPIS["mpich"].build(built / "tied", "-Wl,--no-as-needed", SLURMS_PMI)


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
@pytest.mark.parametrize("wrapper", [[], ["nice", "-n", 1]])
def test_an_mpi_that_is_tied_to_slurm_is_not_started(start, mpi, tied_to_slurm, wrapper):
    job = start(mpi, *wrapper, tied_to_slurm, env=SLURMS_LIBRARIES)
    assert "--no-mpi" in job.agreed(126)["cause"]["advice"]
    assert f"tied to another launcher by {SLURMS_PMI}" in job[0].verdict
    assert [node.stdout for node in job.nodes] == ["", ""]


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
def test_an_mpi_that_is_tied_to_slurm_is_found_behind_a_script(start, mpi, tied_to_slurm):
    # Neither interface is open to such a library.
    script = f"unset $(env | cut -d= -f1 | grep PMI); {tied_to_slurm} hangs 0; exit"
    job = start(mpi, "sh", "-c", script, env=SLURMS_LIBRARIES)
    job.agreed(126)
    assert "tied to another launcher" in job[0].verdict


@full
@pytest.mark.parametrize("mpi", ["intel"], indirect=True)
def test_intel_mpi_that_a_script_points_at_slurm_is_found(start, mpi):
    script = f"I_MPI_PMI_LIBRARY={SLURMS_PMI} {mpi.program} hangs 0; exit"
    job = start(mpi, "sh", "-c", script, env=SLURMS_LIBRARIES)
    job.agreed(126)
    assert "tied to another launcher" in job[0].verdict


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
@pytest.mark.parametrize("words", [["--nproc-per-node", 1], ["--nproc-per-node", 2, "--no-mpi"]])
def test_a_tied_mpi_may_run_alone(ddprun, alone, mpi, tied_to_slurm, words):
    node = ddprun.run(*words, tied_to_slurm, env=mpi.environment | SLURMS_LIBRARIES)
    assert {line["size"] for line in node.json_lines()} == {1}


@pytest.mark.parametrize("words", [["ls"], ["nice", "ls"]])
def test_a_tied_program_may_be_an_argument(ddprun, tied_to_slurm, words):
    node = ddprun.run("--nproc-per-node", 2, *words, tied_to_slurm, env=SLURMS_LIBRARIES)
    assert node.stdout.count("tied") == 2


def test_a_pmix_client_without_libpmix_is_an_error(ddprun, tmp_path):
    (tmp_path / "libpmix.so.2").write_text("not a library")
    client = r"exec 3<>/dev/tcp/${PMI_PORT/://}; printf '\377\377\377\377' >&3; exec cat <&3"
    words = ["--nproc-per-node", 2, "bash", "-c", client]
    node = ddprun.run(*words, env={"LD_LIBRARY_PATH": tmp_path}, exit_code=126)
    assert re.search(r"needs PMIx \(.*libpmix.so.2", node.verdict), node


def test_workers_get_no_variable_that_libraries_take_for_mpirun(ddprun):
    outer = dict.fromkeys(["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"], 4)
    node = ddprun.run("--nproc-per-node", 2, "env", "-0", env=outer)
    assert "PMI_PORT=" in node.stdout
    assert not re.search(r"\0(PMI_SIZE|PMI_RANK|\w+_COMM_WORLD_\w+|MPI_LOCAL\w+)=", node.stdout)


@pytest.mark.parametrize("size", [["--nproc-per-node", 2], ["--hosts", "localhost:1,localhost:1"]])
def test_a_variable_that_is_asked_for_is_kept(ddprun, size):
    words = [*size, "--env", "OMPI_COMM_WORLD_RANK", "--label", "never"]
    node = ddprun.run(*words, "printenv", "OMPI_COMM_WORLD_RANK", env={"OMPI_COMM_WORLD_RANK": 7})
    assert node.stdout == "7\n7\n"


def test_a_stranger_on_the_port_changes_nothing(ddprun):
    wait = "echo port $PMI_PORT; until [ -e go ]; do sleep 0.02; done"
    node = ddprun.start("--nproc-per-node", 2, "sh", "-c", wait)
    port = int(node.wait_for(r"port 127.0.0.1:(\d+)")[0])
    for text in (b"GET / HTTP/1.0\r\n\r\n", b"cmd=initack pmiid=2\n", b"DDPR", b"c" * 70_000):
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as stranger:
            with contextlib.suppress(ConnectionError):
                stranger.sendall(text)
                assert stranger.recv(1) == b""
    ddprun.go()
    assert node.wait() == 0, node
