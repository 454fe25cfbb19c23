"""breakpoint(), ddprun debug and --pdb, through a real terminal."""

import json
import socket

import pytest

from harness.paths import DDPRUN
from harness.processes import free_port, wait_until
from harness.programs import JOINED, PLAIN, TORCH
from harness.terminal import Terminal

PROMPT = "(Pdb)"
STOPS = """
secret = 100 + RANK
if str(RANK) in sys.argv[1:]:
    breakpoint()
    print("stepped", secret)
print("done", RANK, flush=True)
"""


def wait_for_prompt(terminal, after):
    """Keys that are typed before the prompt is back would be echoed amid the answer."""
    terminal.wait_until(
        lambda shown: after in shown and shown.endswith(PROMPT), f"a prompt after {after!r}"
    )


def ask(terminal, keys, answer):
    terminal.type(*([keys] if isinstance(keys, str) else keys), "Enter")
    wait_for_prompt(terminal, answer)


def leave(terminal, exit_code=0):
    terminal.type("c", "Enter")
    terminal.wait_for(f"exit code {exit_code}")


@pytest.mark.parametrize("way", ["--nproc-per-node 2", "--hosts localhost,localhost", "--nnodes 2"])
def test_a_breakpoint_takes_the_terminal_with_line_editing(ddprun, lab, tmp_path, way):
    if way == "--nnodes 2":
        lab.add_daemons("", "")
    chatter = "if RANK == 0:\n    while not os.path.exists('talk'): time.sleep(0.01)\n"
    chatter += "    print('chatter', flush=True); open('talked', 'w').close()\n"
    script = ddprun.script("stops.py", PLAIN + chatter + STOPS)
    with Terminal(ddprun, [DDPRUN, *way.split(), script, 1], is_alone=False) as terminal:
        wait_for_prompt(terminal, "debugging rank 1 on")
        (tmp_path / "talk").touch()
        wait_until((tmp_path / "talked").exists, "rank 0 to print")
        ask(terminal, ["secret * 2", "Home", "p "], "\n202\n")
        ask(terminal, ["Up", "BSpace", "3"], "\n303\n")
        ask(terminal, ["p secr", "Tab", "+ 4"], "\n105\n")
        terminal.type("print('asleep'.upper()); [time.sleep(0.1) for _ in range(9000)]", "Enter")
        terminal.wait_for("ASLEEP")
        terminal.type("C-c")
        wait_for_prompt(terminal, "KeyboardInterrupt")
        ask(terminal, "next", "\nstepped 101\n")
        assert "chatter" not in terminal.text()
        leave(terminal)
        assert "[0] chatter" in terminal.text() and "[1] done 1" in terminal.text()


def test_torchs_breakpoint_reaches_another_host_and_holds_the_stall_timer(ddprun, cluster):
    body = "secret = 100 + RANK\ndist.breakpoint(1)\ndist.barrier()\nprint('done', RANK)\n"
    script = ddprun.script("stops.py", PLAIN + TORCH + JOINED + body)
    launch = [DDPRUN, "--hosts", "node1,node2", "--stall-timeout", 4, script]
    with Terminal(ddprun, [*cluster.login.enter, *launch]) as terminal:
        wait_for_prompt(terminal, "debugging rank 1 on node2")
        ask(terminal, "u", "-> dist.breakpoint(1)")
        ask(terminal, "p (time.sleep(6), secret)", "(None, 101)")
        leave(terminal)
        assert "PyTorch's own timeout cannot be held" in terminal.text()
        assert "stalled" not in terminal.text() and "[0] done 0" in terminal.text()


def test_forked_loaders_neither_keep_the_terminal_nor_go_without_it(ddprun):
    body = """import multiprocessing, os, time
def load(secret=7):
    while not os.path.exists("go"): time.sleep(0.01)
    breakpoint()
    print("loaded")
loader = multiprocessing.get_context("fork").Process(target=load)
breakpoint()
loader.start()
loader.join()
"""
    with Terminal(ddprun, [DDPRUN, ddprun.script("forks.py", body)]) as terminal:
        wait_for_prompt(terminal, "-> loader.start()")
        ask(terminal, "n", "-> loader.join()")
        terminal.type("c", "Enter")
        terminal.wait_for("has left the debugger")
        ddprun.go()
        wait_for_prompt(terminal, "load()")
        ask(terminal, "p secret * 6", "\n42\n")
        leave(terminal)


def test_the_debugger_finds_the_terminal_when_all_output_goes_to_a_file(ddprun, tmp_path):
    script = ddprun.script("stops.py", PLAIN + STOPS)
    with Terminal(ddprun, ["sh", "-c", '"$@" >log 2>&1', "sh", DDPRUN, script, 0]) as terminal:
        wait_for_prompt(terminal, "stops.py")
        ask(terminal, "p -secret", "\n-100\n")
        leave(terminal)
    assert "done 0" in (tmp_path / "log").read_text()


def test_under_srun_any_rank_takes_whole_lines(ddprun, cluster):
    script = ddprun.script("stops.py", PLAIN + STOPS)
    launch = ["srun", "-N2", DDPRUN, "--nproc-per-node", 1, script, 1]
    with Terminal(ddprun, [*cluster.login.enter, *launch]) as terminal:
        terminal.wait_for(PROMPT)
        terminal.type("p -secret", "Enter")
        terminal.wait_for("-101")
        terminal.wait_for(PROMPT, 2)
        leave(terminal)


def test_a_batch_jobs_rank_waits_for_ddprun_debug(ddprun, cluster, sbatch, tmp_path):
    script = ddprun.script("stops.py", PLAIN + STOPS)
    job = sbatch("-N 2", f"srun ddprun --nproc-per-node 1 {script} 1")
    job.wait_for("`ddprun debug --rank 1` attaches")
    wait_until(lambda: list(tmp_path.glob("state/ddprun/history/*.json")), "the job's record")
    with Terminal(ddprun, [*cluster.login.enter, DDPRUN, "debug"], is_alone=False) as terminal:
        wait_for_prompt(terminal, "debugging rank 1 on node")
        ask(terminal, "p -secret", "\n-101\n")
        leave(terminal)
    assert job.wait() == 0, job


def test_stopped_ranks_take_turns(ddprun):
    script = ddprun.script("stops.py", PLAIN + STOPS)
    with Terminal(ddprun, [DDPRUN, "--nproc-per-node", 3, script, 0, 1, 2]) as terminal:
        for turn in (1, 2, 3):
            terminal.wait_for("debugging rank", turn)
            terminal.wait_until(
                lambda shown: shown.rpartition("debugging rank")[2].endswith(PROMPT), "a prompt"
            )
            rank = int(terminal.text().rpartition("debugging rank")[2].split()[0])
            ask(terminal, "p -secret", f"\n-{100 + rank}\n")
            terminal.type("c", "Enter")
        terminal.wait_for("exit code 0")
        assert all(f"\n-{100 + rank}\n" in terminal.text() for rank in range(3))


def test_without_a_terminal_the_rank_waits_for_ddprun_debug(ddprun, alone):
    job = ddprun.job(ddprun.script("stops.py", PLAIN + STOPS), 1, workers=1)
    job[0].wait_for("`ddprun debug --rank 1` attaches; it waits for 10m")
    refused = ddprun.command("debug", "last", "--rank", 0, exit_code=1)
    assert "not stopped in the debugger" in refused.stderr
    ddprun.run("true")
    for keys, ending in ((["C-]"], "stays stopped"), (["c", "Enter"], "exit code 0")):
        with Terminal(ddprun, [DDPRUN, "debug"], is_alone=False) as terminal:
            wait_for_prompt(terminal, "debugging rank 1")
            ask(terminal, f"p secret + {len(keys)}", f"\n{101 + len(keys)}\n")
            terminal.type(*keys)
            terminal.wait_for(ending)
            terminal.wait_for("exit code 0")
    job.agreed(0)
    assert "stepped 101" in job[1].stdout


def test_a_breakpoint_that_nobody_comes_to_is_given_up_once(ddprun):
    script = ddprun.script("loop.py", "for step in range(50):\n    breakpoint()\nprint('done')\n")
    node = ddprun.run("--debug-wait", 0.2, script)
    assert node.stdout == "done\n"
    assert node.stderr.count("nobody attached to rank 0") == 1


def test_pdb_opens_on_the_rank_that_the_verdict_names(ddprun):
    body = "def step(batch):\n    return 1 / batch\nstep(1 - RANK)\ndist.barrier()\n"
    script = ddprun.script("fails.py", PLAIN + TORCH + JOINED + body)
    with Terminal(ddprun, [DDPRUN, "--hosts", "localhost,localhost", "--pdb", script]) as terminal:
        wait_for_prompt(terminal, "debugging rank 1 on")
        ask(terminal, "p (batch, RANK)", "\n(0, 1)\n")
        assert "job failed" not in terminal.text()
        leave(terminal, exit_code=1)
        assert "root cause: rank 1" in terminal.text()


def test_pdb_says_when_there_is_nothing_to_open(ddprun):
    node = ddprun.run("--pdb", "sh", "-c", "exit 7", exit_code=7)
    assert "there is no post-mortem" in node.stderr


def test_debugpy_attaches_to_one_rank(ddprun):
    port = free_port()
    listen = f"""
if RANK == 1:
    import debugpy
    debugpy.listen(("127.0.0.1", {port}), in_process_debug_adapter=True)
    print("listening", flush=True)
    debugpy.wait_for_client()
"""
    node = ddprun.start("--nproc-per-node", 2, ddprun.script("ide.py", PLAIN + listen + STOPS), 1)
    node.wait_for("listening")
    connections = []

    def connects():
        connections.append(socket.socket())
        return connections[-1].connect_ex(("127.0.0.1", port)) == 0 or connections.pop().close()

    wait_until(connects, "debugpy to listen")
    with connections[0] as connection, connection.makefile("rb") as stream:

        def send(command, **arguments):
            body = json.dumps(
                {"seq": 1, "type": "request", "command": command, "arguments": arguments}
            )
            connection.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())

        def receive(name):
            while True:
                size = int(stream.readline().split()[1])
                message = json.loads(stream.read(size + 2))
                if name in (message.get("command"), message.get("event")):
                    return message.get("body")

        send("initialize", adapterID="test")
        send("attach")
        send("configurationDone")
        thread = receive("stopped")["threadId"]
        send("stackTrace", threadId=thread)
        frame = receive("stackTrace")["stackFrames"][0]["id"]
        send("evaluate", expression="secret", frameId=frame)
        assert receive("evaluate")["result"] == "101"
        send("continue", threadId=thread)
        assert node.wait() == 0, node
