"""What the tests of volumes share."""

import contextlib
import io
import json
import os
import secrets
import signal
import tarfile

from harness import descendants, is_running, wait_until


def succeed(mayfly, *args, **options):
    done = mayfly(*args, **options)
    assert done.returncode == 0, (done.stdout, done.stderr)
    return done.stdout


def new_volume(mayfly, *flags):
    """Its name is new, since tests share a state folder."""
    return succeed(mayfly, "volume", "create", f"v{secrets.token_hex(6)}", *flags).strip()


def described(mayfly, name):
    listed = json.loads(succeed(mayfly, "volume", "list", "--json"))
    return next((each for each in listed if each["name"] == name), None)


@contextlib.contextmanager
def session(mayfly, *flags):
    box = succeed(mayfly, "create", *flags).strip()
    try:
        yield box
    finally:
        mayfly("kill", box)


def kill_all(process):
    """SIGKILL for a command that the test started, and for all its processes, youngest first."""
    family = [process.pid, *descendants(process.pid)]
    for pid in reversed(family):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, family)))


def archive_of(files, compression=""):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def files_in(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {each.name.removeprefix("./"): archive.extractfile(each).read()
                for each in archive if each.isfile()}
