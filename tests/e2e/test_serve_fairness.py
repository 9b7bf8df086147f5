"""One key floods each thing that keys share. It is refused, and another key is still served."""

import contextlib
import json
import re
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2b_api import Box, read_message
from harness import PATIENCE, wait_until
from policies import tool
from registries import scripted
from server import Server

pytestmark = pytest.mark.no_vm

POLICY = {"commands": ["sh"], "limits": {"timeout": "10m", "memory": "8G"},
          "sessions": {"max": 4, "lifetime": "1h"}, "tools": {"once": tool("true")}}
FOREVER = {"timeout": "10m", "async": True}
DRY = {"command": ["sh"], "dry_run": True}


class Shared(Server):
    """A server with two keys: `flood`, and `key`, which requests use by default."""

    def __init__(self, mayfly, *flags, quotas=(), policy=None, env=None):
        self.flood, other = (
            mayfly("key", "create", name, "--keys", "keys.json", *more).stdout.strip()
            for name, more in [("flood", quotas), ("other", ())])
        pool = () if "--pool" in flags else ("--pool", "0")
        super().__init__(mayfly, POLICY | (policy or {}), "--keys", "keys.json", *pool, *flags,
                         key=None, env=env)
        self.key = other
        self.checks = False

    def refusals(self, name):
        """How often the key `flood` was refused that resource."""
        page = self.get("/metrics", key=self.key if name == "connections" else self.flood)
        prefix = "mayfly_refusals_total{" if name == "connections" else (
            'mayfly_key_refusals_total{key="flood",[^}]*')
        found = re.search(f'{prefix}resource="{name}"}} (\\d+)', page.body.decode())
        return int(found[1]) if found else 0

    def open(self, stack, head=""):
        """A connection that has sent `head`, and stays open as long as the stack."""
        client = stack.enter_context(socket.create_connection(self.address.split(":"), PATIENCE))
        client.sendall(head.encode())
        return client

    def state(self, pending, **options):
        return self.get(pending.headers["Location"], **options).json.get("state")


def assert_share(reply, limit):
    assert reply.refusal == (429, "quota_exceeded"), reply.body
    assert limit in reply.json["error"]["message"] and reply.headers["Retry-After"]


def poll_head(server, pending):
    return (f"GET /v1/runs/{pending.json['id']}?wait=5m HTTP/1.1\r\n"
            f"X-API-KEY: {server.flood}\r\n\r\n")


@pytest.fixture
def descriptors():
    """Lets this process open as many as the server can."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_1100_long_polls_and_270_runs_lock_nobody_out(vmless_mayfly, descriptors):
    with Shared(vmless_mayfly, "--max-memory", "2G") as server, contextlib.ExitStack() as stack:
        runs = [server.sh("sleep 600", key=server.flood, **FOREVER) for _ in range(270)]
        assert [run.status for run in runs] == [202] * (3 + 192) + [429] * 75
        assert_share(runs[-1], "--queue 256")
        assert server.refusals("queue") == 75
        for _ in range(1100):
            server.open(stack, poll_head(server, runs[0]))
        wait_until(lambda: server.metric("mayfly_connections") > 1100
                   or server.refusals("connections"))

        assert server.get("/healthz", key=None).status == 200
        assert server.sh("echo served").json["stdout"] == "served\n"


def test_a_key_at_its_share_of_connections_can_still_kill(vmless_mayfly):
    with (Shared(vmless_mayfly, "--max-connections", "16") as server,
          contextlib.ExitStack() as stack):
        box = Box(server, server.flood)
        runs = [server.sh("sleep 600", key=server.flood, **FOREVER) for _ in range(3)]
        stream = box.start("sleep 600")
        pid = read_message(stream)["event"]["start"]["pid"]
        others = [box.start("sleep 600") for _ in range(2)]

        def fill():
            """Returns once the key is refused, with none of its earlier requests still ending."""
            while server.get("/v1/tools", key=server.flood).status == 200:
                server.open(stack, poll_head(server, runs[0]))
            for _ in range(4):
                server.open(stack, poll_head(server, runs[0]))
            wait_until(lambda: server.get("/v1/tools", key=server.flood).status == 429)

        fill()
        assert_share(server.get("/v1/tools", key=server.flood), "--max-connections 16")
        # A sandbox's token is charged to its key too.
        assert box.files("Stat", path="/").status == 429
        assert server.refusals("connections") >= 2
        assert server.sh("true").json["ok"]

        assert server.get("/healthz", key=server.flood).status == 200
        assert server.post(f"/v1/runs/{runs[1].json['id']}/cancel", key=server.flood).status == 200
        deleted = server.request("DELETE", f"/v1/runs/{runs[2].json['id']}", key=server.flood)
        assert deleted.status == 204
        signal = {"process": {"pid": pid}, "signal": "SIGNAL_SIGKILL"}
        assert box.request("POST", "/process.Process/SendSignal", signal).status == 200
        assert "end" in read_message(stream)["event"]
        fill()
        assert server.request("DELETE", box.path, key=server.flood).status == 204
        assert all(other.read() for other in others)


def test_an_only_key_has_every_connection_and_health_checks_still_pass(vmless_mayfly):
    with (Server(vmless_mayfly, POLICY, "--max-connections", "8", "--pool", "0") as server,
          contextlib.ExitStack() as stack):
        server.checks = False
        box = Box(server)

        def start():
            stream = stack.enter_context(box.start("sleep 600"))
            return "event" in read_message(stream)

        for _ in range(8):
            wait_until(start)
        assert server.get("/v1/tools").refusal == (429, "overloaded")
        assert server.get("/healthz").status == 200
        assert server.request("DELETE", box.path).status == 204


@pytest.mark.parametrize("head", [
    "", "POST /v1/run HTTP/1.1\r\nContent-Length: 9\r\n\r\n",
    "DELETE /v1/runs/none HTTP/1.1\r\nX-API-KEY: {key}\r\nContent-Length: 9\r\n\r\n",
], ids=["idle", "keyless", "urgent"])
def test_connections_that_no_share_limits_make_way(vmless_mayfly, head):
    flags = "--max-connections", "16", "--client-timeout", "10m"
    with Shared(vmless_mayfly, *flags) as server, contextlib.ExitStack() as stack:
        box = Box(server)
        stream = box.start("sleep 600")
        assert "start" in read_message(stream)["event"]
        kept_alive = stack.enter_context(contextlib.closing(server.send("GET", "/v1/tools")))
        kept_alive.getresponse().read()

        for _ in range(300):
            server.open(stack, head.format(key=server.flood))
        assert server.get("/healthz", key=None).status == 200
        assert server.metric("mayfly_connections") <= 16 + 2 + 64
        kept_alive.request("DELETE", box.path, headers={"X-API-KEY": server.key})
        assert kept_alive.getresponse().status == 204
        assert stream.read()


def test_small_runs_pass_a_large_one_which_still_runs(vmless_mayfly):
    with Shared(vmless_mayfly, "--max-memory", "8G") as server:
        holder = server.sh("sleep 600", memory="4G", **FOREVER)
        large = server.sh("echo large", key=server.flood, memory="8G", **FOREVER)
        assert server.sh("echo small").json["stdout"] == "small\n"
        assert server.state(large, key=server.flood) == "queued"

        def keep_busy(_):
            while server.state(large, key=server.flood):
                assert server.sh("sleep 0.1").json["ok"]

        with ThreadPoolExecutor(4) as threads:
            busy = threads.map(keep_busy, range(4))
            wait_until(lambda: server.metric("mayfly_vms_running") > 2)
            server.post(f"/v1/runs/{holder.json['id']}/cancel")
            assert server.outcome(large, key=server.flood).json["stdout"] == "large\n"
            list(busy)


def test_a_run_that_got_202_runs_and_a_429_spends_nothing(vmless_mayfly):
    flags = "--max-memory", "512M", "--queue-timeout", "100ms"
    with Shared(vmless_mayfly, *flags, quotas=["--max-per-minute", "2"]) as server:
        holder = server.sh("sleep 600", **FOREVER)
        accepted = server.sh("echo ran", key=server.flood, **FOREVER)
        for _ in range(3):
            late = server.sh("true", key=server.flood)
            assert late.refusal == (429, "overloaded")
            assert "--queue-timeout" in late.json["error"]["message"]
        assert server.refusals("vm_memory") == 3
        assert server.state(accepted, key=server.flood) == "queued"

        server.post(f"/v1/runs/{holder.json['id']}/cancel")
        assert server.outcome(accepted, key=server.flood).json["stdout"] == "ran\n"
        assert server.sh("true", key=server.flood).json["ok"]
        assert_share(server.sh("true", key=server.flood), "2 a minute")


def test_bodies_are_refused_before_they_are_read(vmless_mayfly):
    def announce(key):
        """The status line that answers the head of a request with the largest body."""
        return server.open(stack, f"POST /v1/run HTTP/1.1\r\nX-API-KEY: {key}\r\n"
                           f"Expect: 100-continue\r\nContent-Length: {64 << 20}\r\n\r\n").recv(12)

    with Shared(vmless_mayfly) as server, contextlib.ExitStack() as stack:
        assert [announce(server.flood) for _ in range(13)] == [
            *[b"HTTP/1.1 100"] * 12, b"HTTP/1.1 429"]
        assert announce(server.key) == b"HTTP/1.1 100"
        assert server.sh("cat", stdin="x" * 500_000).json["ok"]
        assert server.request("DELETE", "/v1/runs/none", key=server.flood).status == 404
        stack.close()
        wait_until(lambda: server.sh("true", key=server.flood).status == 200)


def test_commands_that_outlast_their_requests_count_as_connections(vmless_mayfly):
    with Shared(vmless_mayfly, "--max-connections", "16") as server:
        box = Box(server, server.flood)
        body = {"command": ["sh", "-c", "sleep 600"], **FOREVER}
        replies = [server.post(f"/v1/sandboxes/{box.id}/exec", body, key=server.flood)
                   for _ in range(20)]
        assert 8 <= [reply.status for reply in replies].count(202) <= 11
        assert_share(replies[-1], "--max-connections 16")
        assert server.request("DELETE", box.path, key=server.flood).status == 204
        wait_until(lambda: server.sh("true", key=server.flood).status == 200)


@pytest.mark.long
def test_a_queued_run_holds_its_requests_memory(vmless_mayfly):
    # Each value counts as 96 bytes, so these 6 MB count as 280 MiB for as long as the run lasts.
    def call(key):
        body = b'{"async": true, "input": [' + b"0," * 3_000_000 + b"0]}"
        return server.post("/v1/tools/once", body, key=key)

    with Shared(vmless_mayfly, "--max-memory", "512M") as server:
        server.sh("sleep 600", **FOREVER)
        assert [call(server.flood).status for _ in range(2)] == [202, 202]
        assert_share(call(server.flood), "memory for requests")
        assert server.refusals("request_memory") == 1
        assert call(server.key).status == 202


def test_denied_requests_cannot_fill_the_audit_log(vmless_mayfly):
    with Shared(vmless_mayfly, "--audit-rate", "1M") as server:
        denied = {"command": ["forbidden", *["x" * 1000] * 30]}
        began = time.monotonic()
        statuses = []
        for _ in range(100):
            before = server.audit.stat().st_size if statuses else 0
            reply = server.post("/v1/run", denied, key=server.flood)
            statuses.append(reply.status)
            if reply.status == 429:
                assert_share(reply, "--audit-rate 1M")
                assert server.audit.stat().st_size == before
        assert set(statuses) == {403, 429}
        assert server.refusals("audit") == statuses.count(429)
        share = 0.75 * 2**20 * (1 + (time.monotonic() - began + 1) / 60)
        assert share / 2 < server.audit.stat().st_size < share + 40_000
        assert server.sh("true").json["ok"]
        wait_until(lambda: server.post("/v1/run", DRY, key=server.flood).status == 200
                   or time.sleep(0.2))


def test_a_sessions_commands_and_file_calls_count_towards_the_audit_log(vmless_mayfly):
    with Shared(vmless_mayfly, "--audit-rate", "64K") as server:
        box = Box(server, server.flood)
        began = time.monotonic()
        statuses = [box.files("Stat", path="/tmp").status for _ in range(100)]
        assert set(statuses) == {200, 429}
        assert len(box.audited("file_call")) == statuses.count(200)
        assert server.audit.stat().st_size < 48 * 1024 * (1 + (time.monotonic() - began + 1) / 60)

        def is_refused(reply):
            return "--audit-rate 64K" in json.dumps(reply)

        wait_until(lambda: is_refused(read_message(box.start("true " + "x" * 9000))))
        wait_until(lambda: is_refused(server.post("/v2/sandboxes", {}, key=server.flood).json))
        assert server.request("DELETE", box.path, key=server.flood).status == 204
        assert box.audited("close")
        with Box(server) as other:
            assert other.sh("echo served") == "served\n"


@pytest.mark.long
def test_a_flood_of_requests_loses_only_its_own_log_lines(vmless_mayfly):
    with Shared(vmless_mayfly) as server:
        with contextlib.closing(server.connect()) as connection:
            while not server.log_file.stat().st_size > 2_000_000 or not server.refusals("log"):
                for _ in range(1000):
                    connection.request("GET", "/v1/tools", headers={"X-API-KEY": server.flood})
                    connection.getresponse().read()
        server.get("/v1/runs")
        wait_until(lambda: any(line["key"] == "other" for line in server.logged("request")))


def test_one_key_neither_drains_the_pool_nor_takes_all_its_kinds(vmless_mayfly):
    def start(key, **fields):
        return server.sh("true", key=key, **fields).json["sandbox"]["start"]

    with Shared(vmless_mayfly, "--pool", "2") as server:
        server.await_metric("mayfly_pool_ready", 2)
        with ThreadPoolExecutor(4) as threads:
            wait_until(lambda: list(threads.map(start, [server.flood] * 4))
                       and server.refusals("pool"))
        assert start(server.key) == "pool"

        assert start(server.key, memory="100M") != "pool"
        for size in range(200, 210):
            for _ in range(2):
                start(server.flood, memory=f"{size}M")
        start(server.key, memory="100M")
        # The flood has four of the six slots that were left, and each learnt kind has one VM.
        server.await_metric("mayfly_pool_ready", 2 + 4 + 1)
        assert start(server.key, memory="100M") == "pool"


def test_a_key_pulls_one_image_at_a_time(vmless_mayfly, tmp_path):
    release = threading.Event()

    def answer(request):
        if "/manifests/" in request.route:
            release.wait(PATIENCE)
        request.reply(404 if "/manifests/" in request.route else 200)

    def pulled():
        return sorted({path.split("/")[2] for path, *_ in registry.seen if "/manifests/" in path})

    def run(key, name):
        return threads.submit(server.sh, "true", key=key, image=f"{registry.address}/{name}:1")

    with (scripted(answer) as registry, ThreadPoolExecutor(4) as threads,
          Shared(vmless_mayfly, policy={"images": ["*"], "pull": True},
                 env={"DOCKER_CONFIG": str(tmp_path)}) as server):
        runs = [run(server.flood, "first")]
        wait_until(pulled)
        runs += [run(server.flood, name) for name in ("second", "third")]
        wait_until(lambda: server.audit.read_text().count('"event":"decision"') == 3)
        # Another key does not wait for those, even for one of the same images.
        runs.append(run(server.key, "third"))
        wait_until(lambda: "third" in pulled())
        assert pulled() == ["first", "third"]
        release.set()
        assert not any(each.result().json["ok"] for each in runs)
        assert pulled() == ["first", "second", "third"]
