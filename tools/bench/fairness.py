"""One key floods each shared resource in turn, while another key's requests are timed.

The server has default settings, but for a fixed --max-memory. It runs on the test-only engine, so
the times are the server's own: with real VMs, a start would hide much of any delay.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import math
import multiprocessing
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from timing import BUILD, checked

VMLESS = str(BUILD / "tests/vmless/mayfly")
POLICY = {"version": 1, "engines": ["qemu"], "images": ["default"], "commands": ["true", "sleep"],
          "limits": {"timeout": "10m"}, "sessions": {"max": 20, "lifetime": "1h"}}
TRUE = {"command": ["true"]}
SLEEP = {"command": ["sleep", "600"], "timeout": "10m", "async": True}
CLIENTS = 32
# Seconds for a flood to reach its limit, and between two of the timed requests.
RAMP = 2.5
GAP = 0.005
TARGET = 3


class Client:
    """One key's requests, over a connection for each thread."""

    def __init__(self, address: str, key: str) -> None:
        self.address = address
        self.key = key
        self.local = threading.local()
        self.statuses: collections.Counter[int] = collections.Counter()
        self.held: list[socket.socket] = []

    def request(self, line: str, body: object = None) -> tuple[int, bytes]:
        if not hasattr(self.local, "connection"):
            self.local.connection = http.client.HTTPConnection(self.address)
        connection: http.client.HTTPConnection = self.local.connection
        method, target = line.split()
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            connection.request(method, target, data, {"X-API-KEY": self.key})
            response = connection.getresponse()
            answer = response.status, response.read()
        except (OSError, http.client.HTTPException):
            connection.close()
            answer = 0, b""
        self.statuses[answer[0]] += 1
        return answer

    def must(self, line: str, body: object = None) -> Any:
        status, answer = self.request(line, body)
        if status // 100 != 2:
            sys.exit(f"{line} got {status}: {answer!r}")
        return json.loads(answer)

    def hold(self, head: str, count: int) -> None:
        """Opens connections that send `head`, and are never read."""
        host, _, port = self.address.rpartition(":")
        for _ in range(count):
            self.held.append(socket.create_connection((host, int(port))))
            self.held[-1].sendall(head.encode())


# Each flood prepares what it needs, and returns what each of its clients then does in a loop.
Step = Callable[[], object]


def long_polls(client: Client) -> Step:
    target = f"/v1/runs/{client.must('POST /v1/run', SLEEP)['id']}?wait=5m"
    client.hold(f"GET {target} HTTP/1.1\r\nX-API-KEY: {client.key}\r\n\r\n", sockets_to_hold())
    return lambda: client.request(f"GET {target}")


def keyless(client: Client) -> Step:
    client.key = "wrong"
    client.hold("", sockets_to_hold())
    return lambda: client.request("GET /v1/runs")


def health(client: Client) -> Step:
    return lambda: client.request("GET /healthz")


def queue(client: Client) -> Step:
    return lambda: client.request("POST /v1/run", SLEEP)


def starts(client: Client) -> Step:
    return lambda: client.request("POST /v1/run", TRUE)


def pool_kinds(client: Client) -> Step:
    sizes = itertools.cycle(range(100, 132))
    return lambda: client.request("POST /v1/run",
                                  {"command": ["true"], "memory": f"{next(sizes)}M"})


def bodies(client: Client) -> Step:
    body = json.dumps({**TRUE, "stdin": "x" * (60 << 20)}).encode()
    return lambda: client.request("POST /v1/run", body)


def denials(client: Client) -> Step:
    body = json.dumps({"command": ["forbidden", *["x" * 1000] * 30]}).encode()
    return lambda: client.request("POST /v1/run", body)


def commands(client: Client) -> Step:
    sandbox = client.must("POST /v1/sandboxes", {})["id"]
    return lambda: client.request(f"POST /v1/sandboxes/{sandbox}/exec", TRUE)


def listings(client: Client) -> Step:
    for _ in range(8):
        client.must("POST /v1/sandboxes", {})
    return lambda: client.request("GET /v1/sandboxes")


def log_lines(client: Client) -> Step:
    return lambda: client.request("GET /v1/tools")


FLOODS: dict[str, Callable[[Client], Step]] = {
    "connections": long_polls, "keyless": keyless, "health": health,
    "queue": queue, "starts": starts,
    "pool": pool_kinds, "bodies": bodies, "audit": denials, "commands": commands,
    "listings": listings, "log": log_lines,
}


def sockets_to_hold() -> int:
    """More than the server keeps open."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 5, 10000)


def flood(name: str, client: Client, control: Connection) -> None:
    """Runs in a process of its own, at the lowest priority: a real flood's clients would be on
    another machine, and would not use this one's CPUs."""
    os.nice(19)
    step = FLOODS[name](client)

    def repeat() -> None:
        while True:
            step()

    for _ in range(CLIENTS):
        threading.Thread(target=repeat, daemon=True).start()
    control.send(None)
    control.recv()
    control.send(dict(client.statuses))


@contextlib.contextmanager
def serve() -> Iterator[tuple[Client, Client]]:
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        home = Path(folder)
        os.environ.update(MAYFLY_HOME=folder, MAYFLY_ENGINE="qemu")
        (home / "policy.json").write_text(json.dumps(POLICY))
        keys = [checked([VMLESS, "key", "create", name]).stdout.decode().strip()
                for name in ("flooding", "timed")]
        with open(home / "log", "w") as log, open(home / "log") as logged:
            server = subprocess.Popen(
                [VMLESS, "serve", "--listen", "127.0.0.1:0", "--policy", home / "policy.json",
                 "--max-memory", "8G", "--on-stop", "kill", "--drain-timeout", "1ms"],
                stdout=log, stderr=log)
            try:
                while '"listening"' not in (line := logged.readline()):
                    if not line and server.poll() is not None:
                        sys.exit(f"mayfly serve failed:\n{(home / 'log').read_text()}")
                    time.sleep(0.02)
                address = json.loads(line)["address"]
                yield Client(address, keys[0]), Client(address, keys[1])
            finally:
                server.terminate()
                server.wait()


def measure(client: Client, sandbox: str, seconds: float, times: dict[str, list[float]]) -> None:
    """Times a run and a command in an open sandbox, in turn, each on a new connection."""
    targets = {"run": "/v1/run", "exec": f"/v1/sandboxes/{sandbox}/exec"}
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for name, target in targets.items():
            client.local.connection.close()
            start = time.perf_counter()
            result = client.must(f"POST {target}", TRUE)
            times[name].append(1000 * (time.perf_counter() - start))
            if not result["ok"]:
                sys.exit(f"{target} failed: {result}")
            time.sleep(GAP)


def p99(times: list[float]) -> float:
    return sorted(times)[math.ceil(0.99 * len(times)) - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("floods", nargs="*", default=list(FLOODS), help=", ".join(FLOODS))
    parser.add_argument("--seconds", type=float, default=6, help="of timing, for each flood")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    # Each flood has a new server, which is timed while quiet too. Those times are pooled.
    quiet: dict[str, list[float]] = collections.defaultdict(list)
    results = []
    for name in options.floods:
        loud: dict[str, list[float]] = collections.defaultdict(list)
        with serve() as (flooding, timed):
            sandbox = timed.must("POST /v1/sandboxes", {})["id"]
            measure(timed, sandbox, 0.3, collections.defaultdict(list))
            measure(timed, sandbox, options.seconds / 4, quiet)
            ours, theirs = multiprocessing.Pipe()
            flooder = multiprocessing.Process(target=flood, args=(name, flooding, theirs))
            flooder.start()
            theirs.close()
            try:
                ours.recv()
                time.sleep(RAMP)
                measure(timed, sandbox, options.seconds, loud)
                ours.send(None)
                results.append((name, loud, ours.recv()))
            finally:
                flooder.kill()
                flooder.join()

    print(f"\nAnother key's p99 in ms, and its ratio to the quiet one (target: {TARGET})")
    print(f"  {'Flood':12}{'Samples':>8}" + "".join(f"{kind:>10}{'Ratio':>7}" for kind in quiet)
          + "  The flood's statuses")
    for name, times, statuses in [("none", quiet, {}), *results]:
        figures = "".join(f"{p99(times[kind]):10.1f}{p99(times[kind]) / p99(quiet[kind]):7.2f}"
                          for kind in quiet)
        counts = ", ".join(f"{status}: {count}" for status, count in sorted(statuses.items()))
        print(f"  {name:12}{len(times['run']):8}{figures}  {counts}")


if __name__ == "__main__":
    main()
