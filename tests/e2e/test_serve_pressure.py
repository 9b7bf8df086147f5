"""When memory or the state folder runs short, the key that is over its share pays for it."""

import pytest
from e2b_api import Box, messages
from harness import wait_until
from small_disk import fill, on_tmpfs
from usage import MIB, SharedServer


def take_memory(size):
    return f"yes | head -c {size}M >/dev/shm/held"


def take_disk(size):
    return f"yes | head -c {size}M >held; sync"


def assert_explained(server, box, reason, code):
    """The audit log, the server's log and the metrics all say why it ended."""
    [result] = wait_until(lambda: box.audited("result"))
    assert (result["status"], result["error"]["code"]) == ("error", code)
    assert "over its share" in result["error"]["message"]
    assert box.audited("close")[0]["reason"] == reason
    [line] = [each for each in server.logged("evicted") if each["id"] == box.id]
    assert (line["key"], line["reason"]) == ("ann", reason)
    assert server.used("ann", "evictions_total") >= 1
    assert server.used("bob", "evictions_total") == 0


@pytest.mark.long
def test_memory_ends_the_largest_sandbox_of_the_key_that_is_over(mayfly):
    """Bob has the largest sandbox of all, and it is his that grows last."""
    with SharedServer(mayfly, memory="512M") as server:
        small, large, bobs = (Box(server, key=server.keys[name]) for name in ("ann", "ann", "bob"))
        small.sh(take_memory(100))
        large.sh(take_memory(160))
        anns, idle = (server.used(name, "memory_bytes") for name in ("ann", "bob"))
        assert anns > idle + 260 * MIB

        # Bob may grow by 200M before all is used, and by 220M stays below Ann.
        server.flags[server.flags.index("--max-memory") + 1] = int(anns + idle + 200 * MIB)
        server.restart()
        waiting = large.start("sleep 600")
        assert bobs.sh(take_memory(220) + "; echo done") == "done\n"
        *_, last = messages(waiting)
        assert last["error"]["code"] == "resource_exhausted", last
        assert "short of memory" in last["error"]["message"]
        assert_explained(server, large, "memory_pressure", "memory_pressure")
        assert [box.sh("echo here") for box in (small, bobs)] == ["here\n"] * 2


@pytest.mark.long
def test_many_small_disks_of_one_key_end_no_sandbox_of_another(mayfly):
    """Each of Ann's is smaller than Bob's, which the monitors' own rule would end first."""
    with on_tmpfs(mayfly, "400m") as small, SharedServer(small, memory="128M") as server:
        bobs, *anns = (Box(server, key=server.keys[name]) for name in ["bob"] + ["ann"] * 5)
        fill(small, leave=125 * MIB)
        bobs.sh(take_disk(28))
        for box in anns:
            list(messages(box.start(take_disk(18))))
        assert bobs.sh("head -c 6M held >more; sync; echo done") == "done\n"
        ended = wait_until(lambda: [box for box in anns if box.audited("result")])
        assert len(ended) < len(anns)
        for box in ended:
            assert_explained(server, box, "disk_pressure", "disk_full")
        assert server.sh("true", key=server.keys["bob"]).json["ok"]


@pytest.mark.long
def test_a_run_is_told_why_it_ended(mayfly):
    """With its key's session beside it, the run stays under the monitors' own threshold."""
    with on_tmpfs(mayfly, "400m") as small, SharedServer(small) as server:
        box = Box(server, key=server.keys["ann"])
        box.sh(take_disk(50))
        fill(small, leave=115 * MIB)
        script = "for n in $(seq 99); do yes | head -c 1M >$n; sync; sleep 0.1; done"
        result = server.sh(script, key=box.key, timeout="10m").json
        assert (result["status"], result["error"]["code"]) == ("error", "disk_full")
        assert "over its share" in result["error"]["message"]
        assert server.audited(result["id"])["result"]["error"] == result["error"]


@pytest.mark.long
@pytest.mark.once
def test_a_disk_that_another_program_fills_ends_no_sandbox(mayfly):
    with on_tmpfs(mayfly, "400m") as small, SharedServer(small) as server:
        box, other = (Box(server, key=server.keys["ann"]) for _ in range(2))
        assert [each.sh(take_disk(50)) for each in (box, other)] == [""] * 2
        wait_until(lambda: server.used("ann", "disk_bytes", kind="scratch") > 100 * MIB)
        fill(small, leave=43 * MIB)
        wait_until(lambda: server.sh("true", key=box.key).status == 429)
        assert server.used("ann", "refusals_total", resource="disk") == 1
        assert box.sh("head -c 1M held >more; sync; sleep 1; echo here") == "here\n"
        assert not server.logged("evicted")


@pytest.mark.long
@pytest.mark.no_vm
def test_room_is_made_for_a_key_that_has_no_vm(vmless_mayfly):
    """A smaller server adopts Ann's sessions, which then fill it as if they had grown."""
    with SharedServer(vmless_mayfly, "--memory-floor", "128M") as server:
        anns = [Box(server, key=server.keys["ann"]) for _ in range(4)]
        server.flags[server.flags.index("--max-memory") + 1] = "640M"
        server.restart()
        assert server.sh("echo mine", key=server.keys["bob"]).json["stdout"] == "mine\n"
        [ended] = [box for box in anns if box.audited("result")]
        assert_explained(server, ended, "memory_pressure", "memory_pressure")


@pytest.mark.long
@pytest.mark.no_vm
def test_a_frozen_sandbox_that_makes_room_stays_paused(vmless_mayfly):
    saving = {"sessions": {"max": 9, "snapshots": {}}}
    with SharedServer(vmless_mayfly, "--memory-floor", "128M", policy=saving) as server:
        anns = [Box(server, key=server.keys["ann"]) for _ in range(4)]
        assert [server.post(f"{box.path}/pause", key=box.key).status for box in anns] == [204] * 4
        server.flags[server.flags.index("--max-memory") + 1] = "640M"
        server.restart()
        assert server.sh("echo mine", key=server.keys["bob"]).json["stdout"] == "mine\n"
        assert server.logged("evicted")
        assert sorted(server.stored_sessions()) == sorted(box.id for box in anns)


@pytest.mark.long
@pytest.mark.kvm
def test_snapshots_of_one_key_leave_room_for_another(mayfly):
    sessions = {"max": 4, "snapshots": {"max": 50}}
    with on_tmpfs(mayfly, "500m") as small, SharedServer(
            small, memory="128M", policy={"sessions": sessions}) as server:
        box = Box(server, key=server.keys["ann"])

        def save():
            before = server.used("ann", "disk_bytes", kind="snapshots")
            reply = server.post(f"{box.path}/snapshots", {}, key=box.key)
            if reply.status < 300:
                wait_until(lambda: server.used("ann", "disk_bytes", kind="snapshots") > before)
            return reply

        while (reply := save()).status < 300:
            pass
        assert reply.status == 429 and "share of the server's disk" in reply.json["message"]
        assert server.used("ann", "disk_bytes", kind="snapshots") > 100 * MIB
        assert server.sh(take_disk(20), key=server.keys["bob"], timeout="10m").json["ok"]
        assert box.sh("echo here") == "here\n"
