"""Disks and readers that are full, slow or stuck, and what is then said of the output."""

import json
import os
import signal

import pytest

from harness.paths import BUILT_WORKERS, IS_SANITIZED
from harness.processes import UNTIL_GO, wait_until

WAYS = {"alone": [], "hosts": ["--hosts", "localhost,localhost"]}
in_each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture
def sick(tmp_path):
    """Gives the variables under which a call hangs on a path, until `sick.flag` is removed."""
    if IS_SANITIZED:
        pytest.skip("a sanitizer must be the first library to be loaded")

    def variables(call, path):
        settings = {"SICK_CALL": call, "SICK_PATH": path, "SICK_WHILE": variables.flag}
        return settings | {"LD_PRELOAD": BUILT_WORKERS / "libsick_disk.so"}

    variables.flag = tmp_path / "sick"
    variables.flag.touch()
    return variables


@pytest.fixture
def small_disk(network, tmp_path):
    """Gives a command prefix, behind which `disk` is a file system with these options."""

    def mount(options):
        (host,) = network.add("gpu01")
        (tmp_path / "disk").mkdir()
        host.run("mount", "-t", "tmpfs", "-o", options, "tmpfs", tmp_path / "disk")
        return host.enter

    return mount


def missing(node):
    return [
        (each["place"].split("/")[-1], each["reason"]) for each in node.report["missing_output"]
    ]


@in_each_way
@pytest.mark.parametrize(("flag", "code"), [("--redirects", 123), ("--tee", 0)])
def test_a_full_log_disk_is_a_loss_unless_the_console_has_a_copy(
    ddprun, small_disk, way, flag, code
):
    flags = [*way, flag, 3, "--log-dir", "disk"]
    node = ddprun.run(*flags, "seq", 100_000, prefix=small_disk("size=64k"), exit_code=code)
    assert (node.report["outcome"], node.report["exit_code"]) == ("succeeded", code)
    assert {reason for _, reason in missing(node)} == {"No space left on device"}
    assert "output is missing from" in node.verdict
    assert node.stderr.count("cannot write to") == (2 if way else 1)
    assert node.stdout.count("\n") == (0 if code else 200_000 if way else 100_000)


def test_every_node_hears_of_one_nodes_loss(ddprun, small_disk):
    worker = "sh", "-c", "[ $RANK = 0 ] || seq 100000"
    job = ddprun.job(
        "-r", 3, "--log-dir", "disk", *worker, workers=1, prefix=small_disk("size=64k")
    )
    assert len(job.agreed(123)["missing_output"]) == 1


@in_each_way
@pytest.mark.parametrize(
    ("words", "code"), [(["echo", "result"], 123), (["-t", 3, "echo", "result"], 0), (["true"], 0)]
)
def test_a_full_stdout_is_a_loss_of_what_no_log_has(ddprun, way, words, code):
    with open("/dev/full", "w") as full:
        node = ddprun.run("--log-dir", "logs", *way, *words, stdout=full, exit_code=code)
    assert missing(node) == ([("stdout", "No space left on device")] if words[1:] else [])


def test_ddpruns_own_lines_are_no_output(ddprun):
    with open("/dev/full", "w") as full:
        assert ddprun.run("echo", "result", stderr=full).stdout == "result\n"


def test_teed_output_that_reaches_neither_place_is_lost(ddprun, small_disk):
    with open("/dev/full", "w") as full:
        words = ["-t", 3, "--log-dir", "disk", "seq", 100_000]
        ddprun.run(*words, prefix=small_disk("size=64k"), stdout=full, exit_code=123)


def test_a_failure_keeps_its_code_when_output_is_lost(ddprun):
    with open("/dev/full", "w") as full:
        node = ddprun.run("sh", "-c", "echo result; exit 3", stdout=full, exit_code=3)
    assert missing(node) == [("stdout", "No space left on device")]


@in_each_way
def test_an_unwritten_report_is_a_loss(ddprun, way):
    node = ddprun.command(*way, "--report", "/dev/full", "true", exit_code=123)
    assert "job succeeded" in node.stderr and "output is missing from /dev/full" in node.verdict


def test_a_log_disk_that_fills_does_not_end_the_job_at_its_restart(ddprun, small_disk, tmp_path):
    worker = f"""[ $DDPRUN_ATTEMPT = 1 ] && exec echo trained
        cd {tmp_path}/disk; touch $(seq 20) 2>/dev/null; exit 7"""
    flags = ["--max-restarts", 1, "--log-dir", "disk", "-r", 3]
    node = ddprun.run(*flags, "sh", "-c", worker, prefix=small_disk("nr_inodes=20"), exit_code=123)
    assert (node.report["outcome"], node.report["attempts"]) == ("succeeded", 2)
    assert node.stdout == "trained\n"


def test_error_files_that_cannot_be_read_change_no_verdict_and_no_budget(ddprun, sick):
    worker = "sh", "-c", "[ $RANK = 3 ] && kill -SEGV ${$}; exec sleep 600"
    flags = ["--log-dir", "logs", "--max-restarts", 1]
    job = ddprun.job(*flags, *worker, env=sick("open", "error.json"))
    assert job.agreed(139, rank=3, kind="signal")["attempts"] == 2
    assert "error.json does not answer" in job[1].stderr


@in_each_way
def test_a_report_that_hangs_holds_up_neither_the_verdict_nor_a_signal(ddprun, sick, tmp_path, way):
    (tmp_path / "nfs").mkdir()
    node = ddprun.start(
        *way, "--report", "nfs/r.json", "sh", "-c", "exit 3", env=sick("open", "/nfs/")
    )
    node.wait_for("root cause: .* exited with code 3")
    node.signal(signal.SIGTERM)
    assert node.wait() == 3
    assert "cannot write nfs/r.json: it did not answer within" in node.stderr


def test_logs_that_cannot_be_opened_in_time_are_named_and_done_without(ddprun, sick):
    node = ddprun.run("--log-dir", "logs", "-t", 3, "echo", "hello", env=sick("open", "stdout.log"))
    assert "cannot create its log files in logs: Connection timed out" in node.stderr
    assert node.stdout.endswith("hello\n")


@pytest.mark.parametrize("recovers", [True, False])
def test_a_log_disk_that_hangs_stops_no_worker_and_loses_nothing_if_it_returns(
    ddprun, sick, tmp_path, recovers
):
    worker = "sh", "-c", f"seq 1000000; echo written >&2; {UNTIL_GO}"
    node = ddprun.start("--log-dir", "logs", "-r", 1, *worker, env=sick("write", "stdout.log"))
    node.wait_for("written")
    node.wait_for("logs/.* has not answered for 10")
    (log,) = tmp_path.glob("logs/*/attempt_0/0/stdout.log")
    if recovers:
        sick.flag.unlink()
        wait_until(lambda: log.read_bytes().endswith(b"\n1000000\n"), "the backlog")
        assert log.read_text().split() == [str(n + 1) for n in range(1_000_000)]
    ddprun.go()
    assert node.wait() == (0 if recovers else 123)
    assert node.report["outcome"] == "succeeded"


@in_each_way
def test_a_reader_that_is_behind_still_gets_the_traceback_and_the_verdict(ddprun, way):
    script = ddprun.script("w.py", "print(('x' * 60 + '\\n') * 3000)\nraise KeyError('label 4711')")
    reader, writer = os.pipe()
    node = ddprun.start(*way, script, stdout=writer, stderr=writer)
    os.close(writer)
    wait_until(node.report_file.exists, "the report, which does not wait for the reader")
    with open(reader) as pipe:
        text = pipe.read()
    assert node.wait() == 1
    assert "KeyError: 'label 4711'" in text.partition("ddprun: root cause")[2]
    assert missing(node) == []


@pytest.mark.slow
@pytest.mark.parametrize("way", ["hosts", "daemons"])
def test_a_stopped_pager_does_not_keep_a_failed_job_from_ending(ddprun, lab, way):
    if way == "daemons":
        lab.add_daemons("", "")
    worker = (
        f"[ $RANK = 0 ] && {{ echo flooding ${{$}} >&2; exec seq 3000000; }}; {UNTIL_GO}; exit 5"
    )
    reader, writer = os.pipe()
    node = ddprun.start(*WAYS.get(way, ["--nnodes", 2]), "sh", "-c", worker, stdout=writer)
    node.wait_for("flooding")
    ddprun.go()
    assert node.wait() == 5
    assert node.report["cause"]["rank"] == 1 and "root cause: rank 1" in node.stderr
    assert missing(node) == [("stdout", "writing to it was blocked")]
    os.close(reader)
    os.close(writer)


def test_a_full_state_folder_does_not_cost_a_job_its_verdict(ddprun, lab, network, tmp_path):
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=256k tmpfs disk && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    daemon = lab.serve("daemon", "--key-file", lab.key, "--state-dir", "disk/state", prefix=prefix)
    lab.configure(daemons=[daemon.address])
    report = lab.wait_for_end(lab.submit("seq", 200_000))
    assert (report["outcome"], report["exit_code"]) == ("succeeded", 123)
    assert report["missing_output"][0]["reason"] == "No space left on device"


def test_a_daemon_whose_state_folder_hangs_stays_alive_and_names_it(ddprun, lab, sick):
    sick.flag.unlink()
    words = ["daemon", "--key-file", lab.key, "--state-dir", "nfs"]
    daemon = lab.serve(*words, env=sick("open", "/nfs/"))
    lab.configure(daemons=[daemon.address])
    job = lab.submit("sh", "-c", UNTIL_GO)
    assert daemon.metric("ddprun_daemon_jobs_running") == 1
    sick.flag.touch()
    late = ddprun.start("touch", "started", subcommand="submit")
    assert daemon.metric("ddprun_daemon_jobs_running") == 1
    assert late.wait() == 125
    assert "got no answer from" in late.stderr and "/nfs/jobs" in late.stderr
    sick.flag.unlink()
    ddprun.go()
    assert lab.wait_for_end(job)["outcome"] == "succeeded"
    lab.wait_for_end(lab.submit("true"))
    assert len(json.loads(ddprun.command("ps", "--json").stdout)) == 2
    assert not (ddprun.directory / "started").exists()


def test_a_submitted_jobs_record_tells_of_its_unwritten_report(ddprun):
    job = ddprun.command("submit", "--report", "/dev/full", "true").stdout.strip()
    ddprun.command("logs", "--follow", job)
    status = ddprun.command("status", job, "--json").stdout
    assert '"exit_code": 123' in status and '"place": "/dev/full"' in status


@pytest.mark.slow
def test_a_config_whose_disk_hangs_is_named_and_done_without(ddprun, sick, tmp_path):
    (tmp_path / "home/ddprun").mkdir(parents=True)
    (tmp_path / "home/ddprun/config.json").write_text("{}")
    env = sick("open", "config.json") | {
        "XDG_CONFIG_HOME": tmp_path / "home",
        "DDPRUN_CONFIG": None,
    }
    job = ddprun.job("true", workers=1, env=env)
    job.agreed(0)
    assert "config.json did not answer within 10s" in job[0].stderr


@in_each_way
@pytest.mark.parametrize("call", ["open", "write"])
def test_a_home_that_hangs_does_not_keep_a_job_from_ending(ddprun, sick, way, call):
    node = ddprun.run(*way, "sh", "-c", "exit 3", env=sick(call, "/history/"), exit_code=3)
    assert node.report["exit_code"] == 3


def test_a_full_home_costs_only_the_history(ddprun, small_disk, tmp_path):
    on_host = small_disk("size=4k,nr_inodes=2")
    node = ddprun.run("echo", "fine", prefix=on_host, env={"XDG_STATE_HOME": tmp_path / "disk"})
    assert node.stdout == "fine\n" and "warning" not in node.stderr
