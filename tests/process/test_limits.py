"""Input beyond a limit is refused before it takes memory."""

import contextlib
import socket
import struct
from itertools import chain, repeat

import pytest

from harness import idx
from harness.paths import DDPRUN, IS_SANITIZED
from harness.processes import PATIENCE, UNTIL_GO
from harness.wire import GET, GREETING, MULTI_GET, MULTI_SET, SET, WAIT, frame, message, sized

SEVERAL = ["--nnodes", 2]
MIB = 1 << 20


def capped(mebibytes=256):
    # A sanitizer reserves terabytes.
    return [] if IS_SANITIZED else ["prlimit", f"--data={mebibytes * MIB}"]


@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        (["--nnodes", 1_000_001], "1000000"),
        (["--nproc-per-node", 1025], "1024"),
        (["--rdzv-id", "x" * 257], "256"),
        (["--hosts", "n[0-999999999999]"], "over 200000 hosts"),
        (["--hosts", "n[1-999][1-999]"], "over 200000 hosts"),
        (["--hosts", "n" * 1025], "name is too long"),
        (["--hosts", "n" * 1000 + "[1-200000]"], "over 16 MiB"),
        (["--hostfile", "/dev/zero"], "over 4 MiB"),
        ([*SEVERAL, "--config", "/dev/zero"], "over 4 MiB"),
        ([*SEVERAL, "--key-file", "/dev/zero"], "over 4 MiB"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_options(ddprun, words, refusal):
    assert refusal in ddprun.run(*words, "true", prefix=capped(), exit_code=2).stderr


@pytest.mark.parametrize(
    ("flag", "text", "refusal"),
    [
        ("--hostfile", "\n" * 4 * MIB, "names no host"),
        ("--hostfile", "a " * 2 * MIB, "line 1"),
        ("--hostfile", "".join(f"r{n}n[1-99999]\n" for n in range(999)), "over 200000 hosts"),
        ("--hostfile", f"n[1-99999] user={'u' * MIB}", "line 1"),
        ("--config", "[" * 4 * MIB, "nested too deeply"),
        ("--config", '{"daemons":[' + "[]," * MIB + "0]}", "must hold text"),
    ],
    ids=lambda value: value[:20],
)
def test_files(ddprun, flag, text, refusal):
    words = [*SEVERAL, flag, ddprun.script("file", text), "true"]
    assert refusal in ddprun.run(*words, prefix=capped(), exit_code=2).stderr


def check_refusal(ddprun, pieces, refusal, mebibytes=256):
    """The job says why it drops the sender, and goes on."""
    worker = f"echo port $MASTER_PORT; {UNTIL_GO}"
    job = ddprun.job("sh", "-c", worker, workers=1, prefix=capped(mebibytes))
    address = ("127.0.0.1", int(*job[0].wait_for(r"^port (\d+)")))
    with socket.create_connection(address, PATIENCE) as client:
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                client.sendall(piece)
        job[0].wait_for(refusal)
    ddprun.go()
    assert [node.wait() for node in job.nodes] == [0, 0]


@pytest.mark.parametrize(
    ("data", "refusal"),
    [
        (b"DDPR\x7f\xff\xff\xff", "over the limit of 1048576"),
        (frame(b"[" * MIB), "nested over 16 deep"),
        (message("evidence", {"workers": [{}] * 340_000}), "list is too long"),
        (GREETING + struct.pack("=BQ", GET, 8193), "over the limit of 8192"),
        (GREETING + struct.pack("=BQQ", SET, 0, 8 * MIB + 1), "over the limit of 8388608"),
        (GREETING + struct.pack("=BQ", WAIT, 131_073), "over the limit of 131072"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_messages(ddprun, data, refusal):
    check_refusal(ddprun, [data], refusal)


def test_a_store_request_that_is_too_large(ddprun):
    pairs = repeat(sized(b"key") + sized(bytes(8 * MIB)), 99)
    multi_set = chain([GREETING, struct.pack("=BQ", MULTI_SET, 99)], pairs)
    check_refusal(ddprun, multi_set, "a request is over the limit of 67108864")


def test_a_store_reply_that_is_too_large(ddprun):
    put = bytes([SET]) + sized(b"key") + sized(bytes(8 * MIB))
    multi_get = struct.pack("=BQ", MULTI_GET, 999) + sized(b"key") * 999
    check_refusal(ddprun, [GREETING, put, multi_get], "a reply is over the limit of 67108864")


@pytest.mark.slow
def test_a_full_store(ddprun):
    value = sized(bytes(8 * MIB))
    puts = (bytes([SET]) + sized(b"%d" % key) + value for key in range(999))
    check_refusal(ddprun, chain([GREETING], puts), "store is full at 1073741824", mebibytes=1280)


def test_a_line_without_end(ddprun):
    flood = f'"$@" --label always head -c {400 * MIB} /dev/zero | wc -c'
    node = ddprun.spawn([*capped(), "sh", "-c", flood, "sh", DDPRUN])
    assert node.wait() == 0
    assert int(node.stdout) == len("[0] ") + 400 * MIB, node


def test_a_data_file_that_promises_more_than_it_holds(ddprun, tmp_path):
    idx.write_dataset(tmp_path / "data")
    header = struct.pack(">HBB3I", 0, 8, 3, 60_000, 1000, 1000)
    (tmp_path / "data/train-images-idx3-ubyte").write_bytes(header)
    node = ddprun.run("train", "--data", "data", prefix=capped(1024), exit_code=1)
    assert "promises 60000000000 values, but it holds 0" in node.verdict
