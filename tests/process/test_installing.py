"""Each way to install ddprun, tried outside the checkout."""

import re
import shutil
import subprocess

import pytest

from harness.paths import BUILD, DDPRUN, PYTHON, ROOT, SHOW
from harness.processes import Job, free_port
from harness.terminal import Terminal

BUILDING = 1500


def run(*command, **options):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=BUILDING, **options
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize(
    ("toolkit", "architectures"),
    [
        ("11.8.89", "70-real;75-real;80-real;90"),
        ("12.6.85", "70-real;75-real;80-real;90"),
        ("12.8.61", "70-real;75-real;80-real;90-real;100-real;120"),
        ("13.0.88", "75-real;80-real;90-real;100-real;120"),
    ],
)
def test_the_gpus_to_compile_for_follow_the_toolkit(tmp_path, toolkit, architectures):
    (tmp_path / "ask.cmake").write_text(
        f"""include({ROOT}/worker_runtime/backends/CudaArchitectures.cmake)
        ddprun_cuda_architectures({toolkit} chosen)
        message(STATUS "${{chosen}}")"""
    )
    assert run("cmake", "-P", tmp_path / "ask.cmake") == f"-- {architectures}\n"


def check_installation(ddprun, prefix):
    program = prefix / "bin" / "ddprun"
    assert program.read_bytes().startswith(b"\x7fELF")
    for binary in [program, *prefix.glob("lib/ddprun/*"), prefix / "libexec/ddprun/train"]:
        assert str(ROOT) not in run("ldd", binary)
    assert "ddprun 0" in run(prefix / "bin/ddprun-srun", "--", "--version")
    for pattern in ("man/man1/ddprun.1*", "bash-completion/completions/ddprun", "zsh/*/_ddprun"):
        assert list(prefix.glob(f"share/{pattern}")), pattern

    command = [program, "--nnodes", 2, "--nproc-per-node", 4, "--master-port", free_port()]
    job = Job([ddprun.spawn([*command, "train", "--steps", 60]) for _ in range(2)])
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert float(*re.findall(r"^test accuracy (\S+)", job[0].stdout + job[1].stdout, re.M)) > 0.6

    # Only the hook knows which interpreter lacked the module.
    hooked = ddprun.spawn([program, ddprun.script("missing.py", "import no_such_module\n")])
    assert hooked.wait() == 1
    assert "advice: install it for /" in hooked.verdict


def check_example(ddprun, prefix):
    build = ddprun.directory / "example"
    run(
        "cmake",
        "-S",
        prefix / "share/doc/ddprun/example",
        "-B",
        build,
        f"-DCMAKE_PREFIX_PATH={prefix}",
        "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror",
    )
    run("cmake", "--build", build)
    for launcher in (
        [],
        [prefix / "bin/ddprun", "--hosts", "localhost,localhost", "--nproc-per-node", 2],
    ):
        node = ddprun.spawn([*launcher, build / "fit_line"])
        assert node.wait() == 0, node
        assert node.stdout.endswith("y = 3.00x + 1.00\n")


def test_cmake_install(ddprun, tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix")
    check_installation(ddprun, (tmp_path / "prefix").rename(tmp_path / "moved since"))
    check_example(ddprun, tmp_path / "moved since")


def test_without_a_plain_ar_the_compilers_own_is_used(tmp_path):
    run("cmake", "-S", ROOT, "-B", tmp_path, "-GNinja", "-DCMAKE_AR=", "-DDDPRUN_CUDA=OFF")
    archiver = re.search(r"(\S*) qc ", (tmp_path / "CMakeFiles/rules.ninja").read_text())[1]
    assert shutil.which(archiver)


def test_an_old_compiler_is_refused_in_one_line(tmp_path):
    flags = "-DCMAKE_CXX_FLAGS=-U__GNUC__ -D__GNUC__=11"
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-GNinja", "-DCMAKE_CXX_COMPILER=g++", flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r"g\+\+ 11\S* is too old.*conda create.*conda activate ddprun", done.stderr)


@pytest.mark.parametrize(
    ("libc", "obstacle"),
    [
        ("2.35", "this release's g++, CMake and Boost are too old"),
        ("2.39", "installing g++ needs root"),
    ],
)
def test_quickstart_says_in_one_line_what_to_do(tmp_path, libc, obstacle):
    """On Ubuntu 22.04, and as a plain user of a bare 24.04, each with no conda."""
    for name in ("bash", "dirname", "dpkg"):
        (tmp_path / name).symlink_to(shutil.which(name))
    fakes = {"getconf": f"echo glibc {libc}", "id": "echo 1000", "apt-get": "exit 1"}
    for name, body in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    done = subprocess.run(
        [ROOT / "scripts/quickstart"], env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"quickstart: {obstacle}; put micromamba, mamba or conda on PATH")


def test_the_debian_package(ddprun, tmp_path):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path, cwd=tmp_path)
    (package,) = tmp_path.glob("ddprun_*.deb")
    assert {"libc6", "libgloo0"} <= set(run("dpkg-deb", "--field", package, "Depends").split())
    root = tmp_path / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    options = ["--force-depends", "--force-not-root", "--force-bad-path", "--log=/dev/null"]
    run("dpkg", f"--root={root}", *options, "--unpack", package)
    check_installation(ddprun, root / "usr")


def test_pip_installs_a_wheel_and_a_git_url(ddprun, tmp_path):
    source = tmp_path / "source"
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, source / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "As checked out"]):
        run("git", *words, cwd=source)

    # With the layout, compiler and flags of the build under test, ccache has its objects.
    settings = dict(re.findall(r"^(\w+):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M))
    env = ddprun.environment | {
        "CXX": settings["CMAKE_CXX_COMPILER"],
        "SKBUILD_BUILD_DIR": "build",
        "SKBUILD_CMAKE_DEFINE": f"DDPRUN_WERROR={settings['DDPRUN_WERROR']};DDPRUN_CUDA=OFF",
    }
    commit = run("git", "rev-parse", "HEAD", cwd=source).strip()
    cache = tmp_path / "cache"

    def origins():
        yield f"git+{source.as_uri()}@{commit}"
        # pip keeps the wheel that it built from a commit.
        (wheel,) = cache.rglob("ddprun-*-py3-none-linux_*.whl")
        shutil.rmtree(source)
        yield shutil.copy(wheel, tmp_path)

    for number, origin in enumerate(origins()):
        prefix = tmp_path / f"environment{number}"
        run(PYTHON, "-m", "venv", prefix)
        run(prefix / "bin/pip", "install", "--cache-dir", cache, origin, env=env)
        check_installation(ddprun, prefix)

        needed = re.findall(
            r"NEEDED.*\[(.*?)[.-]", run("readelf", "--dynamic", prefix / "bin/ddprun")
        )
        assert {"libc"} <= set(needed) <= {"libc", "libm", "libdl", "libpthread", "ld"}
        node = ddprun.spawn([prefix / "bin/ddprun", SHOW], env={"PYTHON_EXEC": None})
        assert node.wait() == 0
        assert node.json_lines()[0]["python"] == str(prefix / "bin/python")
        node = ddprun.spawn(
            [prefix / "bin/python", "-m", "ddprun", SHOW], env={"PYTHON_EXEC": None}
        )
        assert node.wait() == 0
        assert node.json_lines()[0]["python"] == str(prefix / "bin/python")
        run(prefix / "bin/pip", "uninstall", "--yes", "ddprun")
        assert [path for path in prefix.rglob("*ddprun*") if path.is_file()] == []


def test_the_man_page_renders_cleanly_and_has_every_option():
    page = BUILD / "share/man/man1/ddprun.1"
    done = subprocess.run(
        ["groff", "-man", "-ww", "-Tascii", "-P-cbou", page], capture_output=True, text=True
    )
    assert done.stderr == ""
    options = re.findall(r"^  (?:-., )?(--[a-z-]+)", run(DDPRUN, "--help-all"), re.M)
    assert len(options) > 40
    assert [option for option in options if option not in done.stdout] == []


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_completion(ddprun, shell):
    (ddprun.directory / "my_script.py").touch()
    ddprun.run("--rdzv-id", "nightly-7", "true")
    ddprun.environment["PATH"] = f"{DDPRUN.parent}:{ddprun.environment['PATH']}"
    setup = {
        "bash": f"PS1='> '; source '{BUILD}/share/bash-completion/completions/ddprun'",
        "zsh": f"PS1='> '; fpath+=('{BUILD}/share/zsh/site-functions'); "
        "autoload compinit; compinit -uD",
    }
    with Terminal(
        ddprun, ["env", "HISTFILE=/dev/null", shell, "--norc" if shell == "bash" else "-f"]
    ) as terminal:
        terminal.type(f"{setup[shell]}; echo set$((1))", "Enter")
        terminal.wait_for("set1")
        for typed, completed in [
            ("--nproc", "--nproc-per-node"),
            ("--label al", "--label always"),
            ("--device=cp", "--device=cpu"),
            ("--rdzv-endpoint a:1 --standalone --tee 3 --dry", "--tee 3 --dry-run"),
            ("--nnodes 2 my_s", "--nnodes 2 my_script.py"),
            ("status nig", "status nightly-7"),
            ("top la", "top last"),
        ]:
            terminal.type("C-u", f"ddprun {typed}", "Tab")
            terminal.wait_for(completed)


def test_the_completion_scripts_can_be_printed():
    bash, zsh = "bash-completion/completions/ddprun", "zsh/site-functions/_ddprun"
    assert run(DDPRUN, "--print-completion", "bash") == (BUILD / "share" / bash).read_text()
    assert run(DDPRUN, "--print-completion", "zsh") == (BUILD / "share" / zsh).read_text()
