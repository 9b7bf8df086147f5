#!/usr/bin/python3
"""Counts what each open session takes of the things that the kernel limits, for docs/capacity.md.

It needs root, to look inside the jails.
"""

import argparse
import contextlib
import http.client
import json
import os
import secrets
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

MAYFLY = Path(__file__).resolve().parents[2] / "build/mayfly"
KEY = "e2b_" + secrets.token_hex(20)
# The host is granted so that a session gets its broker, and is never dialled.
POLICY = {"version": 1, "engines": ["kvm", "qemu"], "images": ["default"],
          "sessions": {"max": 1000}, "egress": [{"host": "unused.invalid"}]}
EGRESS_PROGRAMS = ("mayfly-broker", "mayfly-gateway")
PATIENCE = 600


def family(process: Path) -> list[Path]:
    children = [Path("/proc", pid) for task in (process / "task").iterdir()
                for pid in (task / "children").read_text().split()]
    return [process, *(each for child in children for each in family(child))]


def count(server: Path) -> dict[str, int]:
    time.sleep(3)  # for the threads of finished requests to end
    everyone = family(server)

    def entries(processes: list[Path], folder: str) -> int:
        return sum(len(os.listdir(each / folder)) for each in processes)

    def kibibytes(process: Path, field: str) -> int:
        return int((process / "smaps_rollup").read_text().split(f"\n{field}:")[1].split()[0])

    def shared_kibibytes(programs: tuple[str, ...]) -> int:
        return sum(kibibytes(each, "Pss") for each in everyone
                   if (each / "exe").resolve().name in programs)

    return {
        "processes": len(everyone),
        "threads, in all": entries(everyone, "task"),
        "threads of the server": entries([server], "task"),
        "descriptors, in all": entries(everyone, "fd"),
        "descriptors of the server": entries([server], "fd"),
        "mappings of the server": (server / "maps").read_text().count("\n"),
        "network namespaces": len({os.readlink(each / "ns/net") for each in everyone}),
        "KiB of the server": kibibytes(server, "Anonymous"),
        "KiB of supervisor and recorder": shared_kibibytes(("mayfly-supervisor",)),
        "KiB of brokers and gateways": shared_kibibytes(EGRESS_PROGRAMS),
    }


@contextlib.contextmanager
def serving(engine: str) -> Iterator[tuple[Path, str]]:
    """A server's folder in /proc, and its address."""
    with tempfile.TemporaryDirectory() as home:
        policy, log = Path(home, "policy.json"), Path(home, "log")
        policy.write_text(json.dumps(POLICY))
        env = {**os.environ, "MAYFLY_HOME": f"{home}/state", "MAYFLY_API_KEY": KEY}
        with log.open("w") as output, subprocess.Popen(
                [str(MAYFLY), "serve", "--engine", engine, "--policy", str(policy), "--pool", "0",
                 "--listen", "127.0.0.1:0", "--max-memory", "1024G", "--on-stop", "kill"],
                stderr=output, env=env) as server:
            try:
                while "\n" not in log.read_text() and server.poll() is None:
                    time.sleep(0.1)
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                address = json.loads(log.read_text().splitlines()[0])["address"]
                yield Path("/proc", str(server.pid)), address
            finally:
                server.terminate()  # its sessions would outlive SIGKILL


def post(address: str, path: str, body: bytes, headers: dict[str, str]) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    connection.request("POST", path, body, {"Connection": "close", **headers})
    response = connection.getresponse()
    if response.status >= 300:
        raise SystemExit(response.read().decode())
    return response


def create(address: str, egress: bool) -> dict[str, str]:
    """Returns the headers that reach the new session."""
    order = json.dumps({"timeout": 3600, "allow_internet_access": egress}).encode()
    about = json.load(post(address, "/sandboxes", order, {"X-API-KEY": KEY}))
    return {"E2b-Sandbox-Id": about["sandboxID"], "X-Access-Token": about["envdAccessToken"]}


def start_command(address: str, session: dict[str, str]) -> http.client.HTTPResponse:
    message = json.dumps({"process": {"cmd": "sleep", "args": ["3600"]}}).encode()
    stream = post(address, "/process.Process/Start", struct.pack(">BI", 0, len(message)) + message,
                  {**session, "Content-Type": "application/connect+json"})
    if stream.read(1) != b"\0":
        raise SystemExit(stream.read()[4:].decode())
    return stream


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="kvm")
    parser.add_argument("--sessions", type=int, default=8)
    options = parser.parse_args()
    many = range(options.sessions)

    with serving(options.engine) as (server, address):
        # The first of each pays for what all then share.
        streams = [start_command(address, create(address, egress=True))]
        counts = [count(server)]
        sessions = [create(address, egress=False) for _ in many]
        counts.append(count(server))
        streams += [start_command(address, session) for session in sessions]
        counts.append(count(server))
        sessions += [create(address, egress=True) for _ in many]
        counts.append(count(server))

    print(f"{'For each of ' + str(len(many)):30}{'idle':>10}{'+ command':>12}{'+ egress':>12}")
    for name in counts[0]:
        idle, command, granted = ((after[name] - before[name]) / len(many)
                                  for before, after in zip(counts, counts[1:]))
        print(f"{name:30}{idle:10.1f}{command:12.1f}{granted - idle:12.1f}")


if __name__ == "__main__":
    main()
