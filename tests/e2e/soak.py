"""Many clients use one server while its monitors are killed and some clients hang up.

`make soak` runs the test in this file. test_serve_load.py runs a short one.
"""

import base64
import collections
import contextlib
import json
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import descendants, is_spawner, process_status, wait_until
from server import Server

POOL = 2
POLICY = {"commands": ["sh"], "limits": {"memory": "128M", "disk": "64M", "timeout": "5m"}}
MANNERS = ["plain", "files", "stream", "async", "hang up", "plain", "repeat", "plain"]
# What a run may end with if its VM was killed under it.
LOST = {"vm_failed", "vm_stopped", "boot_failed"}


def children(pid, spawner=False):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            found += map(int, (task / "children").read_text().split())
    return [each for each in found if spawner or not is_spawner(each)]


def spawner_of(pid):
    """A supervisor that is starting has its spawner's name too, until it has run its program."""
    def alone():
        found = list(filter(is_spawner, children(pid, spawner=True)))
        return len(found) == 1 and found[0]

    return wait_until(alone)


class Soak:
    def __init__(self, server):
        self.server = server
        self.pid = server.process.pid
        self.tally = collections.Counter()
        self.lock = threading.Lock()

    def count(self, what):
        with self.lock:
            self.tally[what] += 1

    def kill_a_monitor(self, chance):
        for child in chance.sample(found := descendants(self.pid), len(found)):
            with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(child)) as handle:
                supervisor = process_status(child).get("PPid", 0)
                if process_status(supervisor).get("PPid") == str(self.pid) and is_monitor(child):
                    signal.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
                    return self.count("monitors killed")
        return None

    def hang_up(self, token):
        script = f"echo {token}; while :; do echo more; sleep 1; done"
        body = {"command": ["sh", "-c", script], "stream": True}
        with contextlib.closing(self.server.send("POST", "/v1/run", body)) as connection:
            for event in map(json.loads, connection.getresponse()):
                if event["event"] == "stdout":
                    assert event["data"].startswith(token)
                    return self.count("hung up")
            return self.judge(event["result"], token)

    def judge(self, result, token):
        if result["ok"]:
            assert result["stdout"] == token + "\n"
            return self.count("ok")
        assert result["status"] == "error" and result["error"]["code"] in LOST, json.dumps(result)
        assert (token + "\n").startswith(result["stdout"])
        return self.count("lost with a clear error")

    def ask(self, manner, token):
        server = self.server
        if manner == "files":
            result = server.sh("read t <in; echo $t; echo $t >out", collect=["out"],
                               files=[{"path": "in", "content": token + "\n"}]).json
            if result["ok"]:
                [file] = result["files"]
                assert base64.b64decode(file["content_base64"]).decode() == token + "\n"
            return result
        if manner == "stream":
            events = server.sh(f"echo {token}", stream=True).events
            text = "".join(event["data"] for event in events if event["event"] == "stdout")
            return {**events[-1]["result"], "stdout": text}
        if manner == "async":
            return server.outcome(server.sh(f"echo {token}", **{"async": True})).json
        headers = {"Idempotency-Key": token} if manner == "repeat" else {}
        first = server.sh("read t; echo $t", headers, stdin=token + "\n")
        assert not headers or first.body == server.sh("read t; echo $t", headers,
                                                      stdin=token + "\n").body
        return first.json

    def one(self, number, kill_share):
        chance = random.Random(number)
        token = f"{number}-{chance.getrandbits(64):x}"
        if number % kill_share == kill_share - 1:
            self.kill_a_monitor(chance)
        manner = MANNERS[number % len(MANNERS)]
        if manner == "hang up":
            self.hang_up(token)
        else:
            self.judge(self.ask(manner, token), token)
        if number % 100 == 99:
            print(f"run {number + 1}: {self.measure()} {dict(self.tally)}", flush=True)

    def await_rest(self):
        for name, value in ("vms_running", 0), ("runs_stored", 0), ("pool_ready", POOL):
            self.server.await_metric(f"mayfly_{name}", value)

    def measure(self):
        status = process_status(self.pid)
        return {"descriptors": len(os.listdir(f"/proc/{self.pid}/fd")),
                "processes": len(descendants(self.pid)), "threads": int(status["Threads"]),
                "KiB": int(status["RssAnon"].split()[0])}


def is_monitor(pid):
    try:
        return b"mayfly-monitor" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def soak(mayfly, runs, clients, kill_share, retention):
    """The first fifth of the runs only warm the server up. One in `kill_share` kills a monitor."""
    flags = ["--pool", POOL, "--max-memory", f"{128 * clients // 2}M", "--retention", retention]
    with Server(mayfly.forbidding("hiding"), POLICY, *flags) as server, \
            ThreadPoolExecutor(clients) as threads:
        server.checks = False
        test = Soak(server)
        test.await_rest()
        idle = min((test.measure() for _ in range(5)), key=lambda now: now["descriptors"])
        sizes = []
        for numbers in range(runs // 5), range(runs // 5, runs):
            list(threads.map(lambda number: test.one(number, kill_share), numbers))
            test.await_rest()
            wait_until(lambda: all(test.measure()[name] <= idle[name]
                                   for name in ("descriptors", "processes", "threads")), 120)
            sizes.append(test.measure())
            print(f"\nafter {numbers.stop} runs: {sizes[-1]} {dict(test.tally)}", flush=True)

        lost = test.tally["lost with a clear error"]
        assert test.tally["ok"] + test.tally["hung up"] + lost == runs
        assert lost <= test.tally["monitors killed"] > 0
        assert sizes[1]["KiB"] <= sizes[0]["KiB"] + 1024
        verdict = mayfly("audit", "verify", server.audit)
        assert verdict.returncode == 0, verdict.stdout + verdict.stderr
        events = collections.Counter(
            json.loads(line)["event"] for line in server.audit.read_bytes().splitlines())
        assert events["request"] == events["result"] == runs
        assert events["teardown"] >= runs - lost


def test_two_thousand_runs_from_sixteen_clients(fresh_mayfly):
    soak(fresh_mayfly, runs=2000, clients=16, kill_share=21, retention="1m")
