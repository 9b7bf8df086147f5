"""Usage: scale.py vmless|kvm|qemu [--sandboxes N] [--rounds N]

Times create, exec and one page of a list on a server with 10 sandboxes, and then with many. Each
sandbox has a command running, and a client that holds its stream open. Then the server restarts.
`vmless` is the engine of tests/vmless, which has all of a sandbox's processes but no VM.
"""

import argparse
import collections
import http.client
import json
import math
import os
import resource
import statistics
import struct
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from served import POOL, Client, serve
from timing import BUILD, MAYFLY

FEW = 10
OPTIONS = "--max-memory", "1024G"


class Sandbox:
    def __init__(self, client: Client) -> None:
        body = client.request("POST /v2/sandboxes", {"timeout": 3600})[1]
        self.id, self.token = (json.loads(body)[key] for key in ("sandboxID", "envdAccessToken"))

    def start(self, client: Client, *command: str) -> http.client.HTTPResponse:
        """The stream of a command that has started."""
        text = json.dumps({"process": {"cmd": command[0], "args": command[1:]}}).encode()
        connection = http.client.HTTPConnection(*client.address)
        connection.request(
            "POST", "/process.Process/Start", struct.pack(">BI", 0, len(text)) + text,
            {"Content-Type": "application/connect+json", "Connection": "close",
             "E2b-Sandbox-Id": self.id, "X-Access-Token": self.token})
        stream = connection.getresponse()
        first = stream.read(struct.unpack(">BI", stream.read(5))[1])
        assert b'"start"' in first, first
        return stream

    def time_exec(self, client: Client) -> float:
        start = time.perf_counter()
        with self.start(client, "true") as stream:
            assert b'"exitCode":0' in stream.read()
        return time.perf_counter() - start


class Load:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.sandboxes: list[Sandbox] = []
        self.streams: list[http.client.HTTPResponse] = []

    def add(self, _: int) -> None:
        sandbox = Sandbox(self.client)
        self.sandboxes.append(sandbox)
        self.streams.append(sandbox.start(self.client, "sleep", "3600"))

    def grow(self, count: int) -> None:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(self.add, range(count - len(self.sandboxes))))

    def time_create(self, cold: bool) -> float:
        self.client.settle(POOL)
        seconds = self.client.request("POST /v1/sandboxes", {"name": "timed", "cold": cold})[0]
        self.client.request("DELETE /v1/sandboxes/timed")
        self.client.settle(POOL)
        return seconds

    def measure(self, rounds: int, vmless: bool) -> dict[str, list[float]]:
        """Sorted times in ms. With no VM to boot, `cold` does nothing but skip the pool."""
        times: dict[str, list[float]] = collections.defaultdict(list)
        for number in range(rounds):
            times["create"].append(self.time_create(cold=False))
            sandbox = self.sandboxes[number * len(self.sandboxes) // rounds]
            times["exec"].append(sandbox.time_exec(self.client))
            seconds, page = self.client.request(f"GET /v1/sandboxes?limit={FEW}")
            assert len(json.loads(page)["sandboxes"]) == FEW
            times["list"].append(seconds)
            if vmless:
                times["create, with no pool"].append(self.time_create(cold=True))
        assert metric(self.client, "connections") >= len(self.streams)
        return {name: sorted(1000 * each for each in samples) for name, samples in times.items()}


def metric(client: Client, name: str) -> int:
    page = client.request("GET /metrics")[1]
    return int(page.partition(f"\nmayfly_{name} ".encode())[2].split()[0])


def available_memory() -> int:
    """In MiB."""
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) // 1024


def describe_server(pid: int) -> str:
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return (f"{int(status['Threads'])} threads, {len(os.listdir(f'/proc/{pid}/fd'))} descriptors, "
            f"{int(status['RssAnon'].split()[0]) // 1024} MiB")


def report(few: dict[str, list[float]], many: dict[str, list[float]], count: int) -> None:
    def p99(samples: list[float]) -> float:
        return samples[math.ceil(0.99 * len(samples)) - 1]

    print(f"  {'In ms':22}{f'Median at {FEW}':>14}{f'at {count}':>10}{'Ratio':>8}"
          f"{f'p99 at {FEW}':>14}{f'at {count}':>10}")
    for name in few:
        before, after = statistics.median(few[name]), statistics.median(many[name])
        print(f"  {name:22}{before:14.2f}{after:10.2f}{after / before:8.2f}"
              f"{p99(few[name]):14.2f}{p99(many[name]):10.2f}")


def run(engine: str, program: str, count: int, rounds: int) -> None:
    with serve(engine, "default", *OPTIONS, "--on-stop", "keep", sessions=count + 1,
               program=program) as client:
        load = Load(client)
        load.grow(FEW)
        few, free = load.measure(rounds, program != MAYFLY), available_memory()
        load.grow(count)
        report(few, load.measure(rounds, program != MAYFLY), count)
        print(f"  The server has {describe_server(client.pid)}. The host has "
              f"{(free - available_memory()) / (count - FEW):.1f} MiB less for each sandbox.")
        stopping = time.perf_counter()
    starting = time.perf_counter()
    with serve(engine, "default", *OPTIONS, sessions=count + 1, program=program) as client:
        print(f"  It stops in {starting - stopping:.1f} s, and the next takes over in "
              f"{time.perf_counter() - starting:.1f} s.", flush=True)
        assert metric(client, "sessions") == count
        for sandbox in load.sandboxes:
            sandbox.time_exec(client)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("engine", choices=["vmless", "kvm", "qemu"])
    parser.add_argument("--sandboxes", type=int)
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    vmless = options.engine == "vmless"
    program = str(BUILD / "tests/vmless/mayfly") if vmless else MAYFLY
    count = options.sandboxes or (2000 if vmless else 40)
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)

    print(f"\n{count} sandboxes with {count} open streams, on {options.engine}", flush=True)
    with tempfile.TemporaryDirectory() as home:
        os.environ["MAYFLY_HOME"] = home
        try:
            run("qemu" if vmless else options.engine, program, count,
                options.rounds or (51 if vmless else 9))
        finally:
            if left := [path.name for path in Path(home).glob("sandboxes/*")]:
                subprocess.run([program, "kill", *left], capture_output=True, check=False)


if __name__ == "__main__":
    main()
