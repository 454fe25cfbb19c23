"""What scripts/wheel makes, outside the checkout. Building takes minutes, so all need --full."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import zipfile

import pytest

from harness.paths import PYTHON, ROOT
from harness.processes import Job, free_port
from harness.torches import RELEASES, python_of

pytestmark = [pytest.mark.full, pytest.mark.slow]

BUILT = ROOT / "build/wheel"
MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}
TRAINING = ["--generated", "--steps", 30, "--hidden", 32]
ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
dist.barrier()
if dist.get_rank() == 1: raise ValueError("bad batch")
dist.barrier()
"""
# The root has glibc 2.17, and neither OpenSSL nor a shell.
OLD_ROOT = """
mount -t tmpfs tmpfs root; cd root; mkdir lib64 proc dev tmp ddprun
mount --bind "$1/lib64" lib64; mount --bind "$2" ddprun; mount --rbind /proc proc
mount --rbind /dev dev; cp ../key .
shift 2; exec chroot . /ddprun/bin/ddprun "$@"
"""


def output_of(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def built(testrun_uid):
    """Once in a run, whichever of pytest's processes comes first."""
    BUILT.mkdir(parents=True, exist_ok=True)
    with open(BUILT / "tested", "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if testrun_uid not in stamp.read():
            output_of(ROOT / "scripts/wheel")
            stamp.write(testrun_uid)


def newest(pattern):
    return max(ROOT.glob(f"dist/{pattern}"), key=lambda path: path.stat().st_mtime)


def wheel_of(machine):
    return newest(f"ddprun-*-py3-none-manylinux_2_17_{machine}.whl")


def sysroot_of(machine):
    return BUILT / f"{machine}/compiler/{machine}-conda-linux-gnu/sysroot"


def unpack_tarball(machine, folder):
    output_of("tar", "-xf", newest(f"ddprun-*-linux-{machine}.tar.gz"), "-C", folder)
    (tree,) = folder.glob(f"ddprun-*-linux-{machine}")
    return tree.rename(folder / "moved")


@pytest.fixture
def prefix(tmp_path):
    """An environment with the wheel, and the tests' own PyTorch for CPUs."""
    folder = tmp_path / "environment"
    output_of(PYTHON, "-m", "venv", "--system-site-packages", "--without-pip", folder)
    output_of(folder / "bin/python", "-m", "pip", "install", "--no-index", wheel_of("x86_64"))
    return folder


def keyed_job(ddprun, launcher, *program, **options):
    flags = ["--nnodes", 2, "--master-port", free_port(), "--key-file", "key"]
    nodes = [[*launcher, *flags, "--node-rank", rank, *program] for rank in range(2)]
    return Job([ddprun.spawn(node, **options) for node in nodes])


def assert_blames_rank_1(job):
    for node in job.nodes:
        assert node.wait() == 1, job
        assert "root cause: rank 1 " in node.verdict and "bad batch" in node.verdict, job


def assert_trains(job):
    assert [node.wait() for node in job.nodes] == [0, 0], job
    (accuracy,) = re.findall(r"test accuracy (\S+)", job[0].stdout + job[1].stdout)
    assert float(accuracy) > 0.2, job  # guessing gives 0.1


def test_the_wheel_runs_the_headline_command_and_a_check(ddprun, prefix, long_run):
    def on_two_nodes(*words):
        flags = ["--nnodes", 2, "--nproc-per-node", 4, "--master-port", free_port()]
        subcommand, program = (words, []) if words == ("check",) else ([], words)
        command = [prefix / "bin/ddprun", *subcommand, *flags, *program]
        return Job([ddprun.spawn(command) for _ in range(2)])

    job = on_two_nodes("train", *TRAINING)
    assert_trains(job)
    assert "network" not in job[0].stdout + job[1].stdout

    job = on_two_nodes("check")
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert re.search(r"Gloo \d.*all-reduce across", job[0].stdout, re.S), job


def test_the_wheel_runs_pytorch(ddprun, prefix):
    ddprun.command("keygen", "key")
    script = ddprun.script("train.py", ALL_REDUCE)
    launcher = [prefix / "bin/python", "-m", "ddprun"]
    assert_blames_rank_1(keyed_job(ddprun, launcher, script, env={"PYTHON_EXEC": None}))


def test_the_wheel_trains_with_only_glibc_2_17(ddprun, prefix, tmp_path, network):
    ddprun.command("keygen", "key")
    (tmp_path / "root").mkdir()
    shutil.copytree(sysroot_of("x86_64") / "lib64", tmp_path / "old/lib64", symlinks=True)
    for pattern in ("libstdc++*", "libgcc_s*", "libz.*", "libssl*"):
        for library in tmp_path.glob(f"old/lib64/{pattern}"):
            library.unlink()
    launcher = ["unshare", "-rm", "sh", "-ec", OLD_ROOT, "-", tmp_path / "old", prefix]
    assert_trains(keyed_job(ddprun, launcher, "train", *TRAINING))


def test_aarch64_under_emulation(ddprun, tmp_path, long_run):
    ddprun.command("keygen", "key")
    output_of(PYTHON, "-m", "zipfile", "--extract", wheel_of("aarch64"), tmp_path / "arm")
    (tree,) = tmp_path.glob("arm/ddprun-*.data/data")
    launcher, train = tree / "bin/ddprun", tree / "libexec/ddprun/train"
    for program in (launcher, train):
        program.chmod(0o755)
    qemu = ["qemu-aarch64-static", "-L", sysroot_of("aarch64")]
    script = ddprun.script("train.py", ALL_REDUCE)
    assert_blames_rank_1(keyed_job(ddprun, [*qemu, launcher], script))
    # Some machines set this for their own processor.
    env = {"OPENBLAS_CORETYPE": None}
    assert_trains(keyed_job(ddprun, [*qemu, launcher], *qemu, train, *TRAINING, env=env))


def test_the_tarball_runs_from_anywhere_and_builds_the_example(ddprun, tmp_path):
    ddprun.command("keygen", "key")
    tree = unpack_tarball("x86_64", tmp_path)
    assert_trains(keyed_job(ddprun, [tree / "bin/ddprun"], "train", *TRAINING))

    # This program has the system's C++ library beside the runtime's own.
    example = tree / "share/doc/ddprun/example"
    output_of("cmake", "-S", example, "-B", tmp_path / "example", f"-DCMAKE_PREFIX_PATH={tree}")
    output_of("cmake", "--build", tmp_path / "example")
    node = ddprun.spawn([tree / "bin/ddprun", "--nproc-per-node", 2, "example/fit_line"])
    assert node.wait() == 0 and "y = 3.00x + 1.00" in node.stdout, node


def test_a_rank_that_loses_its_peer_says_so(ddprun, prefix):
    """The exception crosses from a back end through the runtime into the program."""
    ddprun.command("keygen", "key")
    flags = ["--generated", "--epochs", 100000, "--timeout", 5]
    script = ddprun.script("announce", '#!/bin/sh\necho ready $RANK $$; exec "$@"')
    train = prefix / "libexec/ddprun/train"
    job = keyed_job(ddprun, [prefix / "bin/ddprun"], script, train, *flags)
    pids = job.ready(1)
    job[0].wait_for("step 1/")
    os.kill(pids[1], signal.SIGKILL)
    for node in job.nodes:
        assert node.wait() == 137 and "root cause: rank 1 " in node.verdict, job
    assert "terminate called" not in job[0].stderr, job


@pytest.mark.parametrize("machine", MACHINES)
def test_the_packages_hold_the_same_files(tmp_path, machine):
    tree = unpack_tarball(machine, tmp_path)
    files = {str(path.relative_to(tree)) for path in tree.rglob("*") if path.is_file()}
    programs = {"bin/ddprun", "libexec/ddprun/train", "libexec/ddprun/probe"}
    modules = {name for name in files if name.startswith("lib/ddprun/libddprun_")}
    assert programs | {"share/doc/ddprun/licences/gloo/LICENSE"} <= files
    assert len(modules) == (3 if machine == "x86_64" else 2)
    for name in programs | modules:
        dynamic = output_of("readelf", "--dynamic", tree / name)
        needed = set(re.findall(r"NEEDED.*\[(.*?)[.-]", dynamic))
        assert needed <= {"libc", "libm", "libdl", "libpthread", "librt", "ld", "libddprun_runtime"}
        assert "[/" not in dynamic and ":/" not in dynamic, dynamic

    assert wheel_of(machine).stat().st_size < 30e6
    with zipfile.ZipFile(wheel_of(machine)) as wheel:
        assert {name.partition(".data/data/")[2] for name in wheel.namelist()} >= files
        (metadata,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        assert re.search(r"py-spy; extra == .profile", wheel.read(metadata).decode())

    installed = {f"/usr/{name}".replace("ddprun.1", "ddprun.1.gz") for name in files}
    deb = newest(f"ddprun_*_{MACHINES[machine]}.deb")
    assert output_of("dpkg-deb", "--field", deb, "Depends") == "libc6 (>= 2.17)\n"
    listing = output_of("dpkg-deb", "--contents", deb)
    in_deb = set(re.findall(r"^-\S+ root/root .* \.(/\S+)$", listing, re.M))
    assert in_deb == {name.replace("site-functions", "vendor-completions") for name in installed}
    assert re.search(r"^-rwxr-xr-x .*/libexec/ddprun/train$", listing, re.M)

    rpm = [BUILT / "rpm/bin/rpm", "--dbpath", tmp_path / "database", "--query", "--package"]
    rpm.append(newest(f"ddprun-*.{machine}.rpm"))
    assert output_of(*rpm, "--queryformat", "%{ARCH}") == machine
    assert "systemd-sysusers" in output_of(*rpm, "--scripts")
    listing = output_of(*rpm, "--list", "--verbose")
    assert set(re.findall(r"^-\S+ +1 root +root .* (/\S+)$", listing, re.M)) == installed
    assert re.search(r"^-rwxr-xr-x .*/libexec/ddprun/train$", listing, re.M)
    assert all("ddprun" in name for name in re.findall(r"^d.* (/\S+)$", listing, re.M))


def fake_library(path, tree, version):
    """It has every function that the back end lacks, and of those only NCCL's version works."""
    symbols = output_of("nm", "-Du", tree / "lib/ddprun/libddprun_backend_cuda.so")
    names = set(re.findall(rf" ({'nccl' if 'nccl' in path.name else 'cublas'}\w+)", symbols))
    source = "".join(f"int {name}(int* out) {{ *out = {version}; return 0; }}" for name in names)
    path.parent.mkdir(parents=True, exist_ok=True)
    output_of("cc", "-shared", "-fPIC", "-xc", "-", "-o", path, input=source)


def gpu_libraries(ddprun, tree, **env):
    variables = {"DDPRUN_GPU_INDEX": 0, "PYTHON_EXEC": None, "LD_LIBRARY_PATH": None} | env
    node = ddprun.spawn([tree / "libexec/ddprun/probe", "--libraries"], env=variables)
    node.wait()
    return node.stdout


def test_the_gpu_back_end_loads_with_pytorchs_libraries(ddprun, prefix, need):
    python = python_of(RELEASES[0])
    need(python.exists(), "needs PyTorch's CUDA build")
    (package,) = python.parents[1].glob("lib/*/site-packages/nvidia_nccl*-info")
    version = re.search(r"-(\d+\.\d+\.\d+)", package.name)[1]
    found = gpu_libraries(ddprun, prefix, PYTHON_EXEC=python)
    assert found == f"ok NCCL {version}, CUDA 12.8, from the job's Python\n"


def test_the_order_in_which_nccl_is_looked_for(ddprun, prefix, tmp_path):
    def nccl_in(environment, version):
        if not environment.exists():
            output_of(PYTHON, "-m", "venv", "--without-pip", environment)
        (packages,) = environment.glob("lib/python3.*/site-packages")
        fake_library(packages / "nvidia/nccl/lib/libnccl.so.2", prefix, version)
        return packages / "nvidia/nccl/lib/libnccl.so.2"

    fake_library(tmp_path / "system/libnccl.so.2", prefix, 29001)
    fake_library(tmp_path / "system/libcublas.so.12", prefix, 0)
    env = {"LD_LIBRARY_PATH": tmp_path / "system", "PATH": tmp_path / "on path/bin"}
    assert gpu_libraries(ddprun, prefix, **env) == "ok NCCL 2.90.1, CUDA 12.8\n"
    nccl_in(tmp_path / "on path", 29002)
    assert "NCCL 2.90.2," in gpu_libraries(ddprun, prefix, **env)
    nccl_in(prefix, 29003)
    assert "NCCL 2.90.3," in gpu_libraries(ddprun, prefix, **env)
    chosen = nccl_in(tmp_path / "chosen", 29004)
    env["PYTHON_EXEC"] = tmp_path / "chosen/bin/python"
    assert "NCCL 2.90.4," in gpu_libraries(ddprun, prefix, **env)
    preloaded = gpu_libraries(ddprun, prefix, **env, LD_PRELOAD=tmp_path / "system/libnccl.so.2")
    assert preloaded == "ok NCCL 2.90.1, CUDA 12.8\n"
    chosen.write_text("damaged")
    assert re.match(f"failed: .*{re.escape(str(chosen))}", gpu_libraries(ddprun, prefix, **env))


def test_a_missing_library_is_named_with_its_fix(ddprun, prefix, tmp_path, network):
    (tmp_path / "root").mkdir()
    (tmp_path / "key").touch()
    in_old_root = OLD_ROOT.replace("/ddprun/bin/ddprun", "/ddprun/libexec/ddprun/probe")
    command = ["unshare", "-rm", "sh", "-ec", in_old_root, "-", sysroot_of("x86_64"), prefix]

    def complaint():
        env = {"DDPRUN_GPU_INDEX": 0, "NCCL_HOME": "/ddprun/nccl"}
        node = ddprun.spawn([*command, "--libraries"], env=env)
        assert node.wait() == 1, node
        return node.stdout

    assert "NCCL (libnccl.so.2) was not found; run pip install nvidia-nccl-cu12" in complaint()
    fake_library(prefix / "nccl/lib/libnccl.so.2", prefix, 29001)
    assert "was not found; run pip install nvidia-cublas-cu12" in complaint()
