"""Bash cells, each sourced by one lasting shell.

The shell is interactive, though it has no terminal. So an interrupt or an error ends the cell, and
not the shell. It reads our commands from its stdin, and reports on its stdout. Its prompts go
nowhere. Only a cell gets the streams that the client sees.
"""

import contextlib
import math
import os
import random
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from typing import Optional

from .language import CellError, Language, Variables

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
EXIT_CHECK_SECONDS = 0.5
INTERRUPT_AGAIN_SECONDS = 2
# Under `set -e`, a failure would end the shell. This trap ends only the cell, by interrupting it.
SETUP = """\
set +o history +H -E; unset HISTFILE
trap '__failed=$?; if [[ $- == *e* && $BASHPID == $$ ]]; then
  set +e; __status=$__failed; kill -INT $$; fi' ERR
"""


def assignments(variables: Variables) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


class BashCells(Language):
    def __init__(self) -> None:
        if not shutil.which("bash"):
            raise FileNotFoundError("it has no bash")
        self.script = tempfile.TemporaryFile()
        self.streams = os.dup(1), os.dup(2)
        self.reports = 0
        self.start()

    def start(self) -> None:
        self.shell = subprocess.Popen(
            ["bash", "--norc", "--noediting", "+m", "-i"], bufsize=0, stdin=subprocess.PIPE,
            stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
            pass_fds=(self.script.fileno(), *self.streams))
        self.tell(SETUP)

    def tell(self, command: str) -> None:
        assert self.shell.stdin
        unsent = memoryview(f"{command}\n".encode(errors="surrogateescape"))
        with contextlib.suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[os.write(self.shell.stdin.fileno(), unsent):]

    def await_status(self, timeout: float = math.inf) -> Optional[int]:
        """The status of the last command, or None if the shell has ended."""
        deadline = time.monotonic() + timeout
        assert self.shell.stdout
        self.reports += 1
        self.tell(f'\nbuiltin echo "report {self.reports} ${{__status:-$?}}."; __status=; set +e')
        text = b""
        while not (report := re.search(rb"report %d (\d+)\." % self.reports, text)):
            # A background job may keep the pipe open after the shell has ended.
            if select.select([self.shell.stdout], [], [], EXIT_CHECK_SECONDS)[0]:
                if not (data := self.shell.stdout.read(4096)):
                    return None
                text = text[-64:] + data
            elif self.shell.poll() is not None:
                return None
            elif time.monotonic() > deadline:
                raise TimeoutError
        return int(report[1])

    def await_interrupt(self) -> None:
        """The shell got the signal too. But it may have dropped our request for a report, and a
        command that it was just starting may have missed the signal."""
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            try:
                self.await_status(INTERRUPT_AGAIN_SECONDS)
                break
            except TimeoutError:
                os.killpg(0, signal.SIGINT)
        signal.signal(signal.SIGINT, handler)

    def reseed(self) -> None:
        self.tell(f"RANDOM={random.SystemRandom().getrandbits(31)}")

    def export(self, variables: Variables) -> None:
        if valid := {name: value for name, value in variables.items() if NAME.fullmatch(name)}:
            self.tell(f"export {assignments(valid)}")

    def replace_shell(self) -> int:
        status = self.shell.wait()
        print("bash has ended. The next cell gets a new shell, without this one's variables.",
              file=sys.stderr)
        self.start()
        return status if status >= 0 else 128 - status

    def run(self, code: str, env: Variables) -> None:
        for name in env:
            if not NAME.fullmatch(name):
                raise CellError("ValueError", f"bash cannot have a variable named {name!r}")
        if self.shell.poll() is not None:
            self.replace_shell()
        script, (out, err) = self.script.fileno(), self.streams
        self.script.seek(0)
        self.script.write(code.encode(errors="replace"))
        self.script.truncate()
        try:
            self.tell(f"{assignments(env)} source /dev/fd/{script} </dev/null "
                      f">&{out} 2>&{err} {out}>&- {err}>&-")
            status = self.await_status()
        except KeyboardInterrupt:
            self.await_interrupt()
            raise
        status = self.replace_shell() if status is None else status
        if status:
            raise CellError("ExitStatus", str(status))
