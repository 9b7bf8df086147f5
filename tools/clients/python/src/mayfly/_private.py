"""A server for this program alone: `mayfly serve --private`."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import threading
import weakref
from collections.abc import Mapping, Sequence

from ._errors import ServerError
from ._options import Policy, encode

# A pool would boot VMs that a short program never uses. The caller's options override these.
OPTIONS = ["--pool", "0", "--max-body", "256M"]
STOP_TIMEOUT = 90


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    """A forked child only lets go of the pipe, since the server is its parent's."""
    if process.stdin:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
    if os.getpid() != owner:
        process.returncode = 0  # or Popen warns that it was never waited for
        return
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_TIMEOUT)


class PrivateServer:
    """The server watches this process and its own stdin, so it needs no help to end with them.
    stop(), which also runs at exit and on garbage collection, waits until it has."""

    def __init__(self, policy: Policy | None = None, options: Sequence[str] = ()) -> None:
        command = ["mayfly", "serve", "--private", *OPTIONS, *options]
        line = b""
        if isinstance(policy, Mapping):
            command += ["--policy", "-"]
            line = encode(policy) + b"\n"
        elif policy is not None:
            command += ["--policy", os.path.abspath(policy)]
        try:
            # In a session of its own, it does not get the Ctrl-C that a program may survive.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
                start_new_session=True)
        except OSError as error:
            raise ServerError(f"cannot start mayfly ({error.strerror}): put it on PATH, or name a "
                              "server in MAYFLY_URL", "not_installed") from None
        self.stop = weakref.finalize(self, _stop, self._process, os.getpid())
        try:
            self._send(line)
            self._read_report()
        except BaseException:
            self.stop()
            raise

    def _send(self, line: bytes) -> None:
        assert self._process.stdin
        # If the server has ended, its report says why.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def _read_report(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            line = pipe.readline()
        if not line.startswith(b"{"):
            raise ServerError("`mayfly serve --private` did not start: the mayfly on PATH may be "
                              "older than this client")
        report = json.loads(line)
        if not report["ok"]:
            raise ServerError(f"cannot start mayfly: {report['error']['message']}",
                              report["error"]["code"])
        self.url: str = report["url"]
        self.key: str = report["key"]
        self.approver_key: str = report["approver_key"]

    def is_running(self) -> bool:
        return self._process.poll() is None


class _Shared:
    """The server of the module's own functions. A forked child starts another, since it may
    outlive its parent."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._server: PrivateServer | None = None

    def get(self) -> PrivateServer:
        with self._lock:
            if not self._server or not self._server.is_running():
                self._server = PrivateServer()
            return self._server


shared = _Shared()
