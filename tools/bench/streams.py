"""Times 256 MiB through stdout, --in and a port, beside a pipe within the same kind of guest."""

import argparse
import hashlib
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from timing import MAYFLY, checked, compare, exec_to_exit

MEBIBYTES = 256
SOURCE = f"dd if=/dev/zero bs=64K count={MEBIBYTES * 16} status=none"
SERVER = ("import socket; server = socket.create_server(('127.0.0.1', 3000)); print(flush=True)\n"
          "client, piece = server.accept()[0], bytes(1 << 16)\n"
          f"for _ in range({MEBIBYTES * 16}): client.sendall(piece)\n"
          "client.recv(1)")
PIPELINE = ["sh", "-c", f"{SOURCE} | dd of=/dev/null bs=64K status=none"]


def through_pipe(run: list[str]) -> float:
    usage = json.loads(checked([*run, "--json", *PIPELINE]).stdout)["usage"]
    return float(usage["wall_ms"] - usage["start_ms"]) / 1000


def through_stdout(run: list[str]) -> float:
    """From the first byte to the last."""
    left, buffer = MEBIBYTES << 20, bytearray(1 << 20)
    with subprocess.Popen([*run, "-n", "sh", "-c", SOURCE], stdout=subprocess.PIPE) as task:
        assert task.stdout
        left -= len(os.read(task.stdout.fileno(), 1))
        start = time.perf_counter()
        while left and (count := os.readv(task.stdout.fileno(), [buffer])):
            left -= count
        elapsed = time.perf_counter() - start
    assert (left, task.returncode) == (0, 0)
    return elapsed


def through_in(run: list[str], file: Path) -> float:
    """By how much the file delays the command."""
    def start_ms(*options: str) -> float:
        done = checked([*run, "--json", *options, "true"])
        return float(json.loads(done.stdout)["usage"]["start_ms"])

    return (start_ms("--in", str(file)) - start_ms()) / 1000


def through_port(run: list[str]) -> float:
    """A download from a server in the guest, from the first byte to the last."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    left, buffer = MEBIBYTES << 20, bytearray(1 << 20)
    with subprocess.Popen([*run, "-n", "-p", f"{address[1]}:3000", "python3", "-c", SERVER],
                          stdout=subprocess.PIPE) as task:
        assert task.stdout and task.stdout.readline()
        with socket.create_connection(address) as connection:
            left -= len(connection.recv(1))
            start = time.perf_counter()
            while left and (count := connection.recv_into(buffer)):
                left -= count
            elapsed = time.perf_counter() - start
    assert (left, task.returncode) == (0, 0)
    return elapsed


def hashed() -> float:
    """What the host spends on either stream, for the audit log."""
    digest, piece = hashlib.sha256(), bytes(1 << 20)
    start = time.perf_counter()
    for _ in range(MEBIBYTES):
        digest.update(piece)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["kvm", "qemu"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    run = [MAYFLY, "run", "--engine", options.engine, "--timeout", "10m"]

    with tempfile.TemporaryDirectory() as home:
        os.environ["MAYFLY_HOME"] = home
        file = Path(home, "data")
        file.write_bytes(os.urandom(1 << 20) * MEBIBYTES)
        compare(f"{MEBIBYTES} MiB on the {options.engine} engine", {
            "a pipe in the guest": lambda: through_pipe(run),
            "stdout": lambda: through_stdout(run),
            "--in": lambda: through_in(run, file),
            "-p": lambda: through_port(run),
            "the host's SHA-256 alone": hashed,
            "a pipe on the host": exec_to_exit(PIPELINE),
        }, options.rounds)


if __name__ == "__main__":
    main()
