"""A small file system for a state folder, which a test can fill without harm."""

import contextlib
import errno
import os
import subprocess
from pathlib import Path

from harness import Mayfly

MIB = 1 << 20
IS_ROOT = os.getuid() == 0


class InNamespace(Mayfly):
    """The command, in the mount namespace of process `pid`. From outside, `view` is its `home`."""

    def __init__(self, mayfly, home, pid):
        super().__init__(home, mayfly.cwd, mayfly.program)
        self.view = Path(f"/proc/{pid}/root{home}")
        self.entry = ["nsenter", f"--target={pid}", "--mount", f"--wdns={self.cwd}",
                      *([] if IS_ROOT else ["--user", "--preserve-credentials"])]

    def _prepare(self, args, options):
        return [*self.entry, *super()._prepare(args, options)]


@contextlib.contextmanager
def on_tmpfs(mayfly, size, then="true"):
    """The command, with its state folder on a tmpfs in a mount namespace of its own. `then` is a
    script to run once that is mounted, at "$0"."""
    point = mayfly.cwd / "small"
    point.mkdir()
    script = f'mount -t tmpfs -o size={size},mode=700 none "$0"; {then}; echo ready; exec cat'
    unshare = ["unshare", "-m" if IS_ROOT else "-cm", "--keep-caps", "sh", "-ec", script, point]
    with subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        try:
            yield InNamespace(mayfly, point, holder.pid)
        finally:
            holder.kill()


def free_space(mayfly):
    info = os.statvfs(mayfly.view)
    return info.f_bavail * info.f_frsize


def fill(mayfly, leave=0):
    """Takes all but `leave` bytes, as another program might. Returns the file that holds them."""
    assert os.statvfs(mayfly.view).f_blocks * os.statvfs(mayfly.view).f_frsize <= 1024 * MIB
    path = mayfly.view / "foreign"
    with open(path, "ab", buffering=0) as file:
        try:
            while (wanted := free_space(mayfly) - leave) > 0:
                file.write(bytes(min(wanted, MIB)))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    return path
