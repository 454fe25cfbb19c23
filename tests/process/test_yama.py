"""Stacks for an ordinary user under ptrace_scope=1. One test does it all, since a boot is slow."""

import json
import platform

import pytest

from harness import guest

SCRIPT = r"""
{ id -u; cat /proc/sys/kernel/yama/ptrace_scope; } >setting.out
stall() { ddprun --report $1.out --nproc-per-node 2 --stall-timeout 10 "${@:2}"; }
native=/run/build/tests/runtime_faults
# The first start of each program is slow enough to pass for a stall, or to miss a deadline.
ddprun $native return all >/dev/null 2>&1
py-spy record --output /dev/null -- python -c pass >/dev/null 2>&1

stall direct $native hang 1
stall wrapped sh -c "$native hang 1; exit"
stall python sh -c "python stops.py; exit"
stall unhooked --no-python-hook sh -c "python stops.py; exit"

# ddprun's py-spy is made to read the worker's children too.
mkdir tools
mkfifo read
install spy.sh tools/py-spy
PATH=$PWD/tools:$PATH ddprun --nproc-per-node 2 --stall-warn 5 sh -c "python family.py; exit" &
timeout 120 cat read >family.out
xargs -n 1 py-spy dump --nonblocking --pid <pids.out >unrelated.out 2>&1
kill -TERM $!
wait
"""
SPY = """#!/bin/sh
[ -s pids.out ] || exit
# In the background, this outlasts the deadline that ddprun gives a debugger.
xargs -n 1 /run/python/bin/py-spy dump --nonblocking --pid <pids.out >read 2>&1 &
"""
STOPS = """
import os, signal, time
def stop_here():
    os.kill(os.getpid(), signal.SIGSTOP)
stop_here() if os.environ["RANK"] == "1" else time.sleep(600)
"""
FAMILY = """
import multiprocessing, os, signal, time
def in_fork(ready): ready.send(0); time.sleep(600)
def in_spawn(ready): ready.send(0); time.sleep(600)
def in_forkserver(ready): ready.send(0); time.sleep(600)
if __name__ == "__main__":
    if os.environ["RANK"] == "0":
        time.sleep(600)
    pids = [os.getpid()]
    for method in ("fork", "spawn", "forkserver"):
        near, far = multiprocessing.Pipe()
        start = multiprocessing.get_context(method).Process
        child = start(target=globals()[f"in_{method}"], args=[far], daemon=True)
        child.start()
        near.recv()
        pids.append(child.pid)
    with open("pids.out", "w") as file:
        print(*pids, file=file)
    os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the guest runs this machine's programs")
def test_an_ordinary_user_gets_stacks_and_other_processes_do_not(need, tmp_path):
    need(guest.is_available(), "needs qemu and Debian's kernel; run scripts/test --full")
    files = {"script.sh": SCRIPT, "spy.sh": SPY, "stops.py": STOPS, "family.py": FAMILY}
    results = guest.run(tmp_path, files)

    def output(name):
        return (results / f"{name}.out").read_text()

    def evidence(name):
        cause = json.loads(output(name))["cause"]
        assert (cause["kind"], cause["rank"]) == ("stall", 1)
        return "\n".join(cause["evidence"])

    assert output("setting").split() == ["1000", "1"]
    assert "in go_wrong" in evidence("direct")
    assert "in go_wrong" in evidence("wrapped")
    assert "in stop_here" in evidence("python")
    # So it was the hook that gave the permission.
    assert "in stop_here" not in evidence("unhooked")
    for function in ("in_fork", "in_spawn", "in_forkserver"):
        assert f"{function} (" in output("family")
    assert output("unrelated").count("Permission Denied") == 4, output("unrelated")
