"""A real terminal: one tmux pane, on a server of the test's own."""

import shlex
import subprocess
import uuid

from harness.processes import wait_for_exit, wait_until


class Terminal:
    def __init__(self, launcher, command, columns=100, is_alone=True):
        """Unless it `is_alone`, other processes of the test run on when it has closed."""
        self._is_alone = is_alone
        self._tmux = [
            "tmux",
            "-u",
            "-f",
            "/dev/null",
            "-S",
            launcher.scratch / uuid.uuid4().hex[:8],
        ]
        script = f'{shlex.join(map(str, command))}; echo "exit code $?"; exec cat'
        pane = ["new-session", "-x", columns, "-y", 50, "bash", "-c", f"trap : INT; {script}"]
        # With -D the server stays in the foreground, as our child.
        self._server = launcher.spawn([*self._tmux, "-D"], env={"TMUX": None, "LC_ALL": "C.UTF-8"})
        wait_until(self._tmux[-1].exists, "tmux to listen")
        start = launcher.spawn([*self._tmux, pane[0], "-d", *pane[1:]])
        assert start.wait() == 0, start
        self._launcher = launcher

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pane = int(self.tmux("display-message", "-p", "#{pane_pid}"))
        self._server.process.terminate()
        self._server.wait()
        wait_for_exit(pane)
        if self._is_alone:
            wait_until(lambda: not self._launcher.survivors(), "the pane's processes to end")

    def tmux(self, *words):
        return subprocess.check_output([*self._tmux, *map(str, words)], text=True)

    def lines(self, colours=False):
        return self.tmux("capture-pane", "-p", *["-e"] * colours).rstrip().splitlines()

    def text(self):
        """With what has scrolled away, and with wrapped lines joined."""
        lines = self.tmux("capture-pane", "-p", "-J", "-S", "-").rstrip().splitlines()
        return "\n".join(map(str.rstrip, lines))

    def wait_for(self, text, count=1):
        self.wait_until(lambda shown: shown.count(text) >= count, repr(text))

    def wait_until(self, condition, what):
        try:
            wait_until(lambda: condition(self.text()), what)
        except AssertionError as error:
            raise AssertionError("\n".join([str(error), *self.lines()])) from None

    def type(self, *keys):
        self.tmux("send-keys", *keys)
