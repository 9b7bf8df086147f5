"""Starts the servers that tests/clients/services fetches, on loopback."""

import contextlib
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

from harness import ROOT, wait_until

HERE = Path(__file__).parent


def fetched(name):
    return Path(subprocess.check_output([ROOT / "tests/clients/services", name], text=True).strip())


@contextlib.contextmanager
def python_server(kind, pem, env):
    with subprocess.Popen(["/usr/bin/python3", HERE / "service_servers.py", kind, pem], env=env,
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield SimpleNamespace(port=int(process.stdout.readline()))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for _ in range(count)]


@contextlib.contextmanager
def program_server(command, folder, port):
    """Runs the command in the folder, from the time that it listens on the port."""
    def listens():
        assert process.poll() is None, (folder / "server.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (open(folder / "server.log", "w") as log,
          subprocess.Popen(command, cwd=folder, env={"HOME": folder}, stdout=log,
                           stderr=log) as process):
        try:
            wait_until(listens)
            yield SimpleNamespace(port=port)
        finally:
            process.kill()
