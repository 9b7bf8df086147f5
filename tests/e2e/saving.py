"""Sandboxes and snapshots of the command line, for the tests of pausing."""

import contextlib
import json
import os
import signal
import socket
import struct
from pathlib import Path

from harness import Mayfly, wait_until
from policies import ENGINE, ENGINES

SAVES_MEMORY = ENGINE == "kvm"
SMALL = "--memory", "128M", "--disk", "32M"
# A process that shows whether memory was kept. It belongs to no command.
LEAVE_PROCESS = "setsid sleep 7777 >/dev/null 2>&1 &"
COUNT_PROCESSES = "grep -lsa '777[7]' /proc/[0-9]*/cmdline | wc -l"


class Host:
    """A state folder of its own, for `with`. All that it holds is removed at the end."""

    def __init__(self, mayfly: Mayfly, name="host"):
        self.mayfly = Mayfly(mayfly.cwd / name, mayfly.cwd)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for listing, ending in (["ps"], ["kill"]), (["snapshot", "list"], ["snapshot", "remove"]):
            if ids := self.ok(*listing, "-q").split():
                self.ok(*ending, *ids)
        assert self.folders() == []

    def __call__(self, *args, **options):
        return self.mayfly(*args, **options)

    def ok(self, *args, **options):
        done = self(*args, **options)
        assert done.returncode == 0, (args, done.stdout, done.stderr)
        return done.stdout.strip()

    def create(self, *args, **options):
        return self.ok("create", *(() if "--from" in args else SMALL), *args, **options)

    def sh(self, box, script, *args):
        return self.ok("exec", *args, box, "--", "sh", "-c", script)

    def about(self, box):
        return next((each for each in json.loads(self.ok("ps", "--json"))
                     if box in (each["id"], each["name"])), None)

    def snapshots(self):
        return {each["name"]: each for each in json.loads(self.ok("snapshot", "list", "--json"))}

    def await_pause(self, box):
        wait_until(lambda: self.about(box)["state"] == "paused")
        return self.about(box)

    def folder(self, box):
        return self.mayfly.home / "sandboxes" / box

    def folders(self):
        return list(self.mayfly.home.glob("sandboxes/*"))

    def events(self, box, event):
        records = map(json.loads, (self.mayfly.home / "audit.jsonl").read_bytes().splitlines())
        return [each for each in records if (each.get("id"), each["event"]) == (box, event)]

    def policy(self, name="policy.json", **policy):
        (self.mayfly.cwd / name).write_text(json.dumps(
            {"version": 1, "engines": ENGINES, "images": ["default"], **policy}))
        return "--policy", name

    def supervisors(self, box):
        """The processes that listen on a sandbox's control socket: one, or none."""
        folder = os.open(self.folder(box), os.O_RDONLY)
        with contextlib.closing(socket.socket(socket.AF_UNIX)) as control:
            try:
                control.connect(f"/proc/self/fd/{folder}/control")
            except (ConnectionRefusedError, FileNotFoundError):
                return []
            finally:
                os.close(folder)
            peer = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            return [struct.unpack("3i", peer)[0]]

    def crash(self, box):
        for pid in self.supervisors(box):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not self.about(box)["saved"]["frozen"])


@contextlib.contextmanager
def flipped(path: Path, at):
    """Changes one bit of a file for a while. `at` is a fraction of its size."""
    def flip():
        path.chmod(0o600)
        with path.open("r+b") as file:
            file.seek(place)
            byte = file.read(1)[0]
            file.seek(place)
            file.write(bytes([byte ^ 1]))

    place = int(at * (path.stat().st_size - 1))
    flip()
    yield
    if path.exists():
        flip()
