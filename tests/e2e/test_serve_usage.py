"""What each key uses: its metrics, its totals in the audit log, and admission by real memory."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b_api import Box
from harness import descendants, wait_until
from server import Server
from upstreams import BLOCK, Web, pinned
from upstreams import Server as Upstream
from usage import MIB, TOTALS, SharedServer

RECORD_SIZE = 128


def supervisor_of(server):
    [pid] = [pid for pid in descendants(server.process.pid)
             if Path(f"/proc/{pid}/comm").read_text().startswith("mayfly-supervis")]
    return pid


def freeze(server, box):
    """Stops a session's supervisor, and waits until the server has counted all that it wrote."""
    def is_counted():
        records = (server.mayfly.home / "sandboxes" / box.id / "usage").read_bytes()
        seconds = int.from_bytes(records[24:32], "little")
        return (records[:RECORD_SIZE] == records[RECORD_SIZE:]
                and server.counted("ann")["sandbox_us"] == seconds)

    os.kill(pid := supervisor_of(server), signal.SIGSTOP)
    wait_until(is_counted)
    return pid


@pytest.mark.no_vm
def test_short_runs_count_whole_and_keys_see_only_their_own(vmless_mayfly):
    with SharedServer(vmless_mayfly, "--pool", 1) as server:
        for name, script in ("ann", "true"), ("ann", "kill -9 $$"), ("bob", "true"):
            assert server.sh(script, key=server.keys[name]).status == 200
        with Box(server, key=server.keys["bob"]) as box:
            box.sh("true")
        for name in "ann", "bob":
            assert server.counted(name) == server.recorded(name)
            assert min(server.counted(name)[each] for each in list(TOTALS)[:3]) > 0
        assert [server.used("ann", "runs_total", status=each)
                for each in ("exited", "signaled", "error")] == [1, 1, 0]
        assert server.used("bob", "sessions_ended_total", status="closed") == 1

        for reader, sees in ("ann", {"ann"}), ("bob", {"bob"}), ("admin", {"ann", "bob"}):
            series = server.series(reader)
            assert {labels.get("key") for _, labels, _ in series} - {None, "admin"} == sees
            assert ("runs_total", {"status": "exited"}, 2) in series
            assert {("sandboxes", 0), ("memory_bytes", 0)} <= {(n, v) for n, _, v in series}
        assert server.metric("mayfly_cpu_seconds_total") == pytest.approx(
            sum(server.recorded(name)["cpu_us"] for name in ("ann", "bob")) / 1e6)


@pytest.mark.no_vm
def test_a_restart_counts_a_session_once(vmless_mayfly):
    with SharedServer(vmless_mayfly) as server:
        box = Box(server, key=server.keys["ann"])
        box.sh("true")
        wait_until(lambda: server.used("ann", "sandbox_seconds_total") > 0)
        assert server.used("ann", "memory_bytes") > 0 and server.used("ann", "sandboxes") == 1
        supervisor = freeze(server, box)
        before = server.counted("ann")

        server.restart(signal.SIGKILL)
        wait_until(lambda: server.used("ann", "memory_bytes") > 0)
        assert set(server.counted("ann").values()) == {0}
        os.kill(supervisor, signal.SIGCONT)
        assert server.request("DELETE", box.path, key=box.key).status == 204
        after = server.counted("ann")
        assert {name: before[name] + after[name] for name in TOTALS} == server.recorded("ann")


@pytest.mark.no_vm
def test_a_supervisor_that_crashes_leaves_its_totals(vmless_mayfly):
    with SharedServer(vmless_mayfly) as server:
        box = Box(server, key=server.keys["ann"])
        box.sh("true")
        wait_until(lambda: server.used("ann", "sandbox_seconds_total") > 0)
        os.kill(freeze(server, box), signal.SIGKILL)
        wait_until(lambda: server.used("ann", "sessions_ended_total", status="error"))
        assert server.counted("ann") == server.recorded("ann")
        assert server.used("ann", "memory_bytes") == 0


@pytest.mark.no_vm
def test_a_session_with_no_usage_file_counts_in_full(vmless_mayfly):
    """As one does whose supervisor is older than the server."""
    with SharedServer(vmless_mayfly) as server:
        old, _ = Box(server), Box(server)
        (vmless_mayfly.home / "sandboxes" / old.id / "usage").unlink()
        server.restart()
        server.await_metric("mayfly_memory_counted_bytes", (256 + 32) * MIB)
        assert old.sh("echo fine") == "fine\n"


@pytest.mark.no_vm
@pytest.mark.parametrize("flags, admitted", [
    pytest.param((), 8, marks=pytest.mark.long),
    (("--overcommit", 1), 2), (("--memory-floor", "128M"), 3)], ids=str)
def test_idle_sessions_count_as_the_floor_within_the_overcommit(vmless_mayfly, flags, admitted):
    policy = {"sessions": {"max": 20}, "limits": {"memory": "256M"}}
    floor = 128 if "--memory-floor" in flags else 32
    with Server(vmless_mayfly, policy, "--pool", 0, "--max-memory", "512M", "--queue", 0,
                *flags) as server, ThreadPoolExecutor(4) as threads:
        def create(_=None):
            return server.post("/v2/sandboxes", {"timeout": 1200}).status

        opened = 0
        while opened < admitted:
            burst = list(threads.map(create, range(4)))
            assert 201 in burst and set(burst) <= {201, 429}
            opened += burst.count(201)
            assert server.metric("mayfly_memory_counted_bytes") <= 512 * MIB
            server.await_metric("mayfly_memory_counted_bytes", opened * floor * MIB)
        assert (opened, create()) == (admitted, 429)
        assert server.metric("mayfly_memory_reserved_bytes") == admitted * 256 * MIB


@pytest.mark.long_on_kvm
def test_a_vm_is_measured_on_the_host(mayfly):
    """The guest takes its memory and disk after a sleep, and says nothing meanwhile."""
    with Upstream(Web) as web, SharedServer(
            mayfly, policy={"egress": [pinned("web.test", web)]}) as server:
        script = f"""head -c 20000 /dev/zero | curl -sS --data-binary @- web.test:{web.port}/digest
                     curl -sS -o /dev/null web.test:{web.port}/blocks?3
                     sleep 2; yes | head -c 60000000 >big; sync; sleep 600"""
        run = server.sh(script, {"Prefer": "respond-async"}, server.keys["ann"], timeout="10m")
        wait_until(lambda: server.used("ann", "disk_bytes", kind="scratch") > 55 * MIB)
        assert 55 * MIB < server.used("ann", "memory_bytes") < 512 * MIB
        running = server.counted("ann")
        assert 20000 <= running["egress_sent_bytes"] < 22000
        assert 0 <= running["egress_received_bytes"] - 3 * len(BLOCK) < 2000
        assert running["egress_requests"] == 2
        assert 0 < running["cpu_us"] and 2e6 < running["sandbox_us"]

        server.post(f"/v1/runs/{run.json['id']}/cancel", key=server.keys["ann"])
        wait_until(lambda: server.used("ann", "runs_total"))
        assert server.counted("ann") == server.recorded("ann")
        assert server.used("ann", "disk_bytes", kind="scratch") == 0
        wait_until(lambda: server.used("ann", "disk_bytes", kind="runs") > 0)
