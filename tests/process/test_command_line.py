"""Usage errors, and how PROGRAM is found."""

import os
import re
import subprocess

import pytest

from harness.paths import DDPRUN, PYTHON, WORKERS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "--nprocs-per-node 2 true",
            "unknown option --nprocs-per-node; did you mean --nproc-per-node?",
        ),
        (
            "--nnodes two true",
            "--nnodes must be a number of nodes from 1 to 1000000, or MIN:MAX, not 'two'",
        ),
        ("--nproc-per-node 0 true", "--nproc-per-node must be a number from 1 to 1024"),
        (
            "--nnodes 2 --rdzv-endpoint gpu01:99999 true",
            "--rdzv-endpoint must be HOST, HOST:PORT or",
        ),
        ("--nnodes 2 --node-rank 2 true", "node ranks go from 0 to 1"),
        ("--report /no/such/folder/r.json true", "--report cannot write"),
        ("--hosts localhost:22 true", "write 'localhost port=22' or 'localhost slots=22'"),
        ("--rdzv-backend etcd true", "use --rdzv-backend c10d"),
        ("--logs-specs custom true", "is a Python plug-in"),
        ("--nnodes", "--nnodes needs a value"),
        ("", "no program was given"),
    ],
)
def test_bad_usage_is_one_line_and_exit_code_2(ddprun, arguments, message):
    node = ddprun.run(*arguments.split(), exit_code=2)
    (line,) = node.stderr.splitlines()
    assert line.startswith("ddprun: ")
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("absent", 127, "'absent' was not found"),
        ("absent.py", 127, "'absent.py' was not found"),
        ("./train", 127, "'./train' was not found"),
        ("./folder", 126, "it is not a regular file"),
        ("--no-python ./plain", 126, "it is not executable"),
        ("./no-shebang", 126, "a script needs a #! line"),
        ("./crlf", 126, "the line ends in CRLF"),
    ],
)
def test_a_program_that_cannot_run(ddprun, tmp_path, arguments, exit_code, message):
    (tmp_path / "folder").mkdir()
    ddprun.script("plain", "echo hello\n")
    ddprun.script("no-shebang", "echo hello\n").chmod(0o755)
    ddprun.script("crlf", "#!/bin/sh\r\necho hello\r\n")
    node = ddprun.run("--nproc-per-node", 3, *arguments.split(), exit_code=exit_code)
    assert node.stderr.count(message) == 1, node
    assert node.report["cause"]["kind"] == "spawn"


def test_a_file_by_that_path_beats_path_which_beats_the_bundled_program(ddprun, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "train").mkdir()
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert "multi-layer perceptron" in ddprun.run("train", "--help", env=env).stdout
    ddprun.script("bin/train", "#!/bin/sh\necho from PATH\n")
    assert ddprun.run("train", env=env).stdout == "from PATH\n"
    (tmp_path / "train").rmdir()
    ddprun.script("train", "print('a file without the run bit')\n")
    assert ddprun.run("train", env=env).stdout == "a file without the run bit\n"


def test_the_python_of_the_environment_that_ddprun_was_called_from(ddprun, tmp_path):
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (tmp_path / "env/bin/ddprun").symlink_to(DDPRUN)
    node = ddprun.spawn(
        ["env/bin/ddprun", WORKERS / "show_environment.py"], env={"PYTHON_EXEC": None}
    )
    assert node.wait() == 0, node
    assert node.json_lines()[0]["python"] == str(tmp_path / "env/bin/python")


def test_options_end_at_the_program_and_arguments_stay_text(ddprun):
    arguments = ["--nnodes", "9", "", "a b", "$(touch x)", "--", "-m", "[1,2]"]
    node = ddprun.run(WORKERS / "show_environment.py", *arguments)
    assert node.json_lines()[0]["argv"][1:] == arguments


def test_a_healthy_run_adds_two_lines_and_reports_success(ddprun):
    node = ddprun.run("--rdzv-id", 'a "job"', "--nproc-per-node", 2, "true")
    assert [line.split()[1] for line in node.stderr.splitlines()] == ["node", "job"]
    expected = {
        "version": 1,
        "job_id": 'a "job"',
        "outcome": "succeeded",
        "exit_code": 0,
        "attempts": 1,
        "cause": None,
    }
    assert {key: node.report[key] for key in expected} == expected


def test_a_report_goes_through_a_link_and_does_not_replace_a_device(ddprun, tmp_path):
    (tmp_path / "target.json").touch()
    (tmp_path / "link.json").symlink_to("target.json")
    ddprun.run("--report", "link.json", "true")
    assert (tmp_path / "link.json").is_symlink()
    assert '"succeeded"' in (tmp_path / "target.json").read_text()
    assert '"succeeded"' in ddprun.run("--report", "/dev/stdout", "true").stdout


def test_help_fits_a_screen(ddprun):
    lines = ddprun.run("--help").stdout.splitlines()
    assert len(lines) <= 36
    assert max(map(len, lines)) <= 80
    assert "Examples:" in lines
    assert "--teardown-timeout SECONDS" in ddprun.run("--help-all").stdout


@pytest.mark.parametrize("command", ["check", "submit", "ps"])
def test_a_command_has_its_own_help(ddprun, command):
    assert ddprun.command(command, "--help").stdout.startswith(f"Usage: ddprun {command} [options]")


def test_dry_run_shows_the_plan_and_its_sources_and_starts_nothing(ddprun, tmp_path):
    flags = [
        "--dry-run",
        "--nnodes",
        2,
        "--rdzv-conf",
        "timeout=70",
        "--virtual-local-rank",
        "-t",
        3,
    ]
    env = {"PET_MASTER_ADDR": "gpu01", "PET_NODE_RANK": 1, "CUDA_VISIBLE_DEVICES": "3,1"}
    node = ddprun.run(*flags, "touch", "it's", env=env)
    rows = {
        name: [value, source]
        for name, source, value, *_ in (
            re.split(r"  +", line)
            for line in node.stdout.splitlines()
            if not line.startswith("ddprun:")
        )
    }
    assert rows["command"][0].endswith("/touch 'it'\\''s'")
    assert rows["nnodes"] == ["2", "--nnodes"]
    assert rows["node-rank"] == ["1", "PET_NODE_RANK"]
    assert rows["rdzv-endpoint"] == ["gpu01:29500, hosted elsewhere", "PET_MASTER_ADDR"]
    assert rows["nproc-per-node"] == ["2", "default"]
    assert rows["gpu-visibility"] == ["own", "--virtual-local-rank"]
    assert rows["local rank 1"] == ["GPU 1", "CUDA_VISIBLE_DEVICES"]
    assert rows["join-timeout"] == ["1m 10s", "--rdzv-conf"]
    assert rows["tee"] == ["3", "--tee"]
    assert list(tmp_path.iterdir()) == []


def test_dry_run_says_what_would_fail(ddprun):
    assert (
        "would fail: 'nothing' was not found"
        in ddprun.run("--dry-run", "nothing", exit_code=127).stdout
    )


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [
        ("train.py", 127),
        ("--hosts localhost,localhost true", 125),
        ("submit true", 125),
        ("daemon --key-file $KEY --state-dir state --listen 127.0.0.1:0", 125),
    ],
)
def test_a_working_directory_that_was_removed_is_named(ddprun, tmp_path, arguments, exit_code):
    ddprun.command("keygen", "key")
    line = f'mkdir gone; cd gone; rmdir ../gone; exec "$0" {arguments}'
    node = ddprun.spawn(["sh", "-c", line, DDPRUN], env={"KEY": tmp_path / "key"})
    assert node.wait() == exit_code, node
    assert "the working directory has been removed; cd to one by its full path" in node.stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "latin-1"])
@pytest.mark.parametrize("flag", ["--hostfile", "--config", "--key-file"])
def test_a_file_that_is_not_utf_8_is_named(ddprun, tmp_path, flag, encoding):
    (tmp_path / "saved").write_bytes("localhost # café\n".encode(encoding))
    node = ddprun.command("--dry-run", "--nnodes", 2, flag, "saved", "true", exit_code=2)
    assert "'saved' is not UTF-8 text; save it as UTF-8" in node.stderr


def test_help_is_a_command(ddprun):
    assert "timeline" in ddprun.command("help").stdout
    assert ddprun.command("help", "top").stdout == ddprun.command("top", "--help").stdout
    assert "ddprun help lists them" in ddprun.command("help", "tpo", exit_code=2).stderr
