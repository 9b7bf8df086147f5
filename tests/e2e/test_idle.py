"""Sandboxes that pause when they are idle, and wake when they are used."""

import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from e2b_api import Box
from harness import PATIENCE, assert_refused, wait_until
from native_api import Sandbox, shared_server
from saving import COUNT_PROCESSES, LEAVE_PROCESS, SAVES_MEMORY, Host
from server import Server
from test_e2b_sdk import client

pytestmark = pytest.mark.long
SMALL = {"mayfly.memory": "128M", "mayfly.disk": "32M"}
SERVE = "cd /tmp; echo hello >page; exec python3 -m http.server 8000"


@pytest.fixture
def host(mayfly):
    with Host(mayfly) as host:
        yield host


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def test_a_command_wakes_it_and_keeps_it_awake(host):
    policy = host.policy(sessions={"max": 1, "idle": "1s"}, outputs=["out"])
    box = host.create(*policy)
    expires = seconds(host.about(box)["expires"])
    host.sh(box, f"echo kept >note; {LEAVE_PROCESS}")
    assert host.await_pause(box)["saved"]["wakes"]
    assert bool(host.supervisors(box)) != SAVES_MEMORY
    assert_refused(host("create", *policy), "sessions.max")
    assert_refused(host("fork", box), "sessions.snapshots")

    with ThreadPoolExecutor() as threads:
        assert set(threads.map(lambda _: host.sh(box, COUNT_PROCESSES), range(3))) == {"1"}
    host.await_pause(box)
    host.ok("cp", f"{box}:note", "out/note")
    assert (host.mayfly.cwd / "out/note").read_text() == "kept\n"

    # If it paused during either command, the file would not be there yet.
    for flags in [], ["-d"]:
        host.sh(box, "sleep 4; touch done", *flags)
        host.await_pause(box)
        host.sh(box, "rm done")
    assert {each["purpose"] for each in host.events(box, "snapshot")} == {"idle", "fork"}
    assert abs(seconds(host.await_pause(box)["expires"]) - expires) < 60


def test_an_idle_sandbox_ends_with_its_lifetime_and_one_paused_by_hand_does_not_wake(host):
    box = host.create("--idle", "200ms", "--lifetime", "20s")
    other = host.create("--idle", "200ms", "--lifetime", "20s")
    host.await_pause(other)
    host.ok("pause", other)
    assert_refused(host("exec", other, "true"), "resume it first")
    wait_until(lambda: not host.about(box))
    assert host.events(box, "snapshot") and host.events(box, "discard")[0]["reason"] == "expired"
    assert host.about(other)["expires"] is None


def test_a_published_port_wakes_it(host):
    def fetch():
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{port}/page", timeout=PATIENCE).read()
        except OSError:
            return None

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    box = host.create("--idle", "1s", "-p", f"{port}:8000")
    host.sh(box, SERVE, "-d")
    wait_until(fetch)
    host.await_pause(box)
    assert fetch() == b"hello\n" and host.events(box, "resume")
    with socket.create_connection(("127.0.0.1", port)):
        host.sh(box, "true")
        time.sleep(3)
        assert host.about(box)["state"] == "running"
    host.ok("pause", box)
    assert fetch() is None
    host.ok("resume", box)
    assert fetch() == b"hello\n"


def test_a_servers_sandbox_wakes_for_its_key_alone_and_after_a_restart(fresh_mayfly):
    def await_pause():
        wait_until(lambda: box.request("GET").json["state"] == "paused")

    with shared_server(fresh_mayfly, {"sessions": {"max": 1, "idle": "1s"}}) as server:
        e2b = Box(server, metadata=SMALL)
        box = Sandbox(server, about=server.get(f"/v1/sandboxes/{e2b.id}").json)
        box.sh(f"echo kept >/tmp/note; {LEAVE_PROCESS}")
        await_pause()
        server.restart()
        assert server.post("/v1/sandboxes", {}).status == 429
        assert box.request("GET", "/files?path=/tmp/note", key=server.bob).status == 404
        assert e2b.request("GET", "/health", headers={"X-Access-Token": "wrong"}).status == 401
        assert box.request("GET").json["state"] == "paused"
        assert box.read("/tmp/note").body == b"kept\n"
        for use in box.sh, e2b.sh, lambda script: fresh_mayfly(
                "exec", box.id, "sh", "-c", script).stdout:
            await_pause()
            assert use(COUNT_PROCESSES) == "1\n"
        await_pause()
        assert box.post("extend", lifetime="10m").json["state"] == "running"
        assert box.request("DELETE").status == 204


def test_e2bs_auto_resume_and_pauses_without_memory(fresh_mayfly):
    def await_pause(box):
        assert server.post(f"{box.path}/timeout", {"timeout": 0}).status == 204
        wait_until(lambda: server.get(box.path).json["state"] == "paused")

    policy = {"sessions": {"snapshots": {}, "ports": {"allow": [8000]}}}
    with shared_server(fresh_mayfly, policy) as server:
        box = Box(server, autoPause=True, autoResume={"enabled": True}, metadata=SMALL)
        assert box.about["lifecycle"] == {"onTimeout": "pause", "autoResume": True}
        box.sh(f"echo kept >note; {LEAVE_PROCESS}")
        await_pause(box)
        assert box.sh(COUNT_PROCESSES) == "1\n"
        assert seconds(server.get(box.path).json["endAt"]) > time.time() + 200

        assert server.post(f"{box.path}/pause").status == 204
        assert server.post(f"{box.path}/connect", {"memory": False}).status == 201
        assert box.sh(f"cat note; {COUNT_PROCESSES}") == "kept\n0\n"
        kept = server.post(f"{box.path}/snapshots", {"memory": False}).json
        assert server.post(f"{box.path}/pause", {"memory": False}).status == 204
        assert box.request("GET", "/health").status == 502

        copy = Box(server, templateID=kept["snapshotID"], autoPause=True, autoPauseMemory=False)
        copy.sh(LEAVE_PROCESS)
        await_pause(copy)
        assert server.post(f"{copy.path}/connect").status == 201
        assert copy.sh(f"cat note; {COUNT_PROCESSES}") == "kept\n0\n"


@pytest.mark.parametrize("scenario", ["file_system_alone", "auto_resume"])
def test_e2bs_sdk(fresh_mayfly, scenario):
    policy = {"sessions": {"snapshots": {}, "ports": {"allow": [8000]}}}
    with Server(fresh_mayfly, policy, "--pool", 0) as server, client(server, "e2b_pauses") as run:
        run(scenario)
