"""What a person sees, in tmux."""

import math
import re

import pytest

from harness.paths import DDPRUN, PYTHON
from harness.terminal import Terminal

BARS = """
import sys
from tqdm import tqdm
style = {"mininterval": 0, "bar_format": "{l_bar}{bar}| {n_fmt}/{total_fmt}"}
print("\\x1b[32mgreen\\x1b[0m" if sys.stdout.isatty() else "plain")
for epoch in tqdm(range(3), desc="epochs", **style):
    for step in tqdm(range(20), desc="steps", leave=False, **style):
        pass
    tqdm.write(f"epoch {epoch} done")
"""
COLUMNS = 100


def final_screen(ddprun, *command):
    with Terminal(ddprun, command, COLUMNS) as terminal:
        terminal.wait_for("exit code 0")
        rows = terminal.lines(colours=True)
        own = [line for line in terminal.text().splitlines() if line.startswith("ddprun: ")]
    # A long line of ddprun's wraps, and all of its rows are left out.
    for line in own:
        first = next(at for at, row in enumerate(rows) if row.startswith("ddprun: "))
        del rows[first : first + math.ceil(len(line) / COLUMNS)]
    return rows


def test_bars_and_colours_look_as_they_do_without_a_launcher(ddprun):
    script = ddprun.script("bars.py", BARS)
    plain = final_screen(ddprun, PYTHON, script)
    assert "\x1b[32mgreen" in plain[0]
    assert final_screen(ddprun, DDPRUN, "--label", "never", script) == plain

    # A bar is shorter by its label, and tmux puts the end of a colour on the next line.
    def without_bars(lines):
        return [re.sub("█+", "█", line).replace("\x1b[39m", "") for line in lines]

    labelled = [f"[0] {line}" for line in plain[:-1]] + plain[-1:]
    assert without_bars(final_screen(ddprun, DDPRUN, script)) == without_bars(labelled)


def test_trains_progress_is_one_bar(ddprun):
    train = ["train", "--generated", "--hidden", 32, "--steps", 100]
    screen = final_screen(ddprun, DDPRUN, "--nproc-per-node", 2, *train)
    (bar,) = [line for line in screen if re.search(r"step \d", line)]
    assert re.match(r"\[0\] \[#+\] epoch .* step 100/100 ", bar)


def test_breakpoint_works(ddprun):
    script = ddprun.script(
        "debug.py",
        "import os\nanswer = 6\nif os.environ['RANK'] == '0':\n    breakpoint()\n"
        "print('went on')\n",
    )
    with Terminal(ddprun, [DDPRUN, "--nproc-per-node", 2, script]) as terminal:
        terminal.wait_for("(Pdb)")
        terminal.type("p f'answer={answer * 7}'", "Enter")
        terminal.wait_for("answer=42")
        terminal.type("c", "Enter")
        terminal.wait_for("exit code 0")
        assert sum(line.endswith("went on") for line in terminal.lines()) == 2


def test_a_stop_at_a_breakpoint_leaves_the_terminal_usable(ddprun):
    script = ddprun.script("debug.py", "import readline\nbreakpoint()\n")
    command = [
        "bash",
        "-c",
        'trap : INT; "$@"; stty -a | grep -ow -- "-\\?echo\\|-\\?icanon" | xargs',
        "bash",
    ]
    with Terminal(ddprun, [*command, DDPRUN, "--shutdown-timeout", 0.2, script]) as terminal:
        terminal.wait_for("(Pdb)")
        terminal.type("C-]")
        terminal.wait_for("stays stopped")
        terminal.type("C-c")
        terminal.wait_for("exit code")
        assert terminal.lines()[-2] == "icanon echo"


@pytest.mark.parametrize("pause", ["sleep 0.02", "timeout 0.2 tail -f /dev/null"])
def test_workers_follow_the_windows_size(ddprun, pause):
    worker = "show() { stty size <&2; }; trap show WINCH; show; "
    worker += f"until [ -e go ]; do {pause}; done; true"
    with Terminal(ddprun, [DDPRUN, "bash", "-c", worker]) as terminal:
        terminal.wait_for("[0] 50 96")
        terminal.tmux("resize-window", "-x", 120, "-y", 40)
        terminal.wait_for("[0] 40 116")
        ddprun.go()
        terminal.wait_for("exit code 0")


@pytest.mark.parametrize(("key", "exit_code"), [("C-c", 130), ("C-\\", 131)])
def test_the_keyboard_stops_the_job(ddprun, key, exit_code):
    with Terminal(
        ddprun, [DDPRUN, "--nproc-per-node", 2, "sh", "-c", "echo up $RANK; exec sleep 600"]
    ) as terminal:
        terminal.wait_for("[1] up 1")
        terminal.type(key)
        terminal.wait_for(f"exit code {exit_code}")
        assert any("ddprun: job stopped" in line for line in terminal.lines())


def test_a_line_from_many_ranks_is_shown_once_and_a_pipe_gets_them_all(ddprun):
    worker = ["sh", "-c", "echo same; echo same; echo own $RANK"]
    screen = final_screen(ddprun, DDPRUN, "--nproc-per-node", 4, *worker)
    assert sorted(screen[:-1]) == sorted(["[0-3] same"] * 2 + [f"[{n}] own {n}" for n in range(4)])
    assert len(ddprun.run("--nproc-per-node", 4, *worker).stdout.splitlines()) == 12


@pytest.mark.parametrize("way", ["--nproc-per-node 2", "--hosts localhost,localhost"])
def test_several_ranks_bars_redraw_in_place(ddprun, way):
    script = ddprun.script(
        "bars.py",
        "import os, time, tqdm\n"
        "for _ in tqdm.trange(40, desc=os.environ['RANK'], mininterval=0): time.sleep(0.01)\n",
    )
    bars = sorted(final_screen(ddprun, DDPRUN, *way.split(), script)[:-1])
    assert [re.sub(r"\|.*\| (\S+).*", r" \1", bar) for bar in bars] == [
        f"[{rank}] {rank}: 100% 40/40" for rank in (0, 1)
    ]
