"""Runs build/mayfly as a user would. MAYFLY_ENGINE names the engine under test."""

import contextlib
import json
import copy
import os
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("MAYFLY_TEST_BUILD", "build")
# The command, with an engine that runs the agent on the host in the place of qemu: tests/vmless.
VMLESS = BUILD / "tests/vmless/mayfly"

# Only there to turn a hang into a failure: guests are emulated, and hosts are busy.
PATIENCE = 300

PASSED_ON = ("MAYFLY_ENGINE", "MAYFLY_CONNECT", "MAYFLY_LIBVIRT_DIR")


class Mayfly:
    """The command, with a state folder and a working folder.

    Keyword arguments go to subprocess, except that `env` adds to the environment. Streams are
    text unless `text=False`, and stdin is empty unless `input` or `stdin` is given.
    """

    def __init__(self, home, cwd, program=BUILD / "mayfly"):
        self.home = home
        self.cwd = cwd
        self.program = program
        self.prefix = []

    def forbidding(self, layers):
        """The same command under tests/programs/forbid.c. With "hiding", a test that is not root
        can see a server's descriptors."""
        other = copy.copy(self)
        other.prefix = [BUILD / "tests/forbid", layers]
        return other

    def _prepare(self, args, options):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name in PASSED_ON or not name.startswith("MAYFLY_")
        }
        if self.program == VMLESS:
            inherited["MAYFLY_ENGINE"] = "qemu"
        options["env"] = {**inherited, "MAYFLY_HOME": str(self.home), **options.get("env", {})}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        options.setdefault("stdout", subprocess.PIPE)
        options.setdefault("stderr", subprocess.PIPE)
        options.setdefault("cwd", self.cwd)
        if options.pop("text", True):
            options.update(encoding="utf-8", errors="surrogateescape")
        return [*self.prefix, self.program,
                *(arg if isinstance(arg, bytes) else str(arg) for arg in args)]

    def __call__(self, *args, **options):
        """`mayfly ARGS`, as a CompletedProcess."""
        options.setdefault("timeout", PATIENCE)
        return subprocess.run(self._prepare(args, options), **options)

    def popen(self, *args, **options):
        """`mayfly ARGS`, still running."""
        return subprocess.Popen(self._prepare(args, options), **options)

    def run(self, *args, **options):
        """`mayfly run ARGS`."""
        return self("run", *args, **options)

    def sh(self, script, *args, **options):
        """`mayfly run ARGS -- sh -c SCRIPT`."""
        return self.run(*args, "--", "sh", "-c", script, **options)

    def output(self, script, *args, **options):
        """The stdout of a script that must succeed."""
        done = self.sh(script, *args, **options)
        assert done.returncode == 0, (done.stdout, done.stderr)
        return done.stdout

    def json(self, *args, **options):
        """The result of `mayfly run --json ARGS`, with mayfly's own status as "returncode"."""
        done = self.run("--json", *args, text=False, **options)
        assert done.stdout, done.stderr
        return {**json.loads(done.stdout.decode()), "returncode": done.returncode}

    def result(self, script, *args, **options):
        """The same, for a script."""
        return self.json(*args, "--", "sh", "-c", script, **options)


def assert_refused(done, *words, status=125):
    """mayfly ended with `status` and one line of its own, which holds all of `words`."""
    assert done.returncode == status, done.stderr
    assert done.stderr.startswith("mayfly: ") and done.stderr.count("\n") == 1, done.stderr
    for word in words:
        assert word in done.stderr


def all_shown(master, slave):
    """Closes a terminal whose program has ended, and returns all that was written to it."""
    os.close(slave)
    shown = b""
    with contextlib.suppress(OSError), open(master, "rb", 0) as terminal:
        while True:
            shown += terminal.read(4096)
    return shown


def wait_until(condition, seconds=PATIENCE):
    """Polls `condition` until it gives a true value, and returns that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return value


def process_status(pid):
    """The fields of /proc/PID/status; empty if the process has gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def is_running(pid):
    return process_status(pid).get("State", "Z")[0] not in "ZX"


def arguments_of(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
    except OSError:
        return [""]


def is_spawner(pid):
    return process_status(pid).get("Name") == "mayfly-spawner"


def descendants(pid):
    """The ids of all processes below `pid`, and of the QEMUs that libvirt runs for them.

    A server's spawner is left out, since it is part of the server.
    """
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    parents = {each: int(process_status(each).get("PPid", 0)) for each in pids}
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == ancestor]
    if any(arguments_of(each)[0] == "mayfly-libvirt" for each in found):
        marks = [f"/mayfly-vm-{each}-" for each in found]
        found += [each for each in pids if each not in found
                  and "qemu-system" in (words := arguments_of(each))[0]
                  and any(mark in word for word in words for mark in marks)]
    return [each for each in found[1:] if not is_spawner(each)]
