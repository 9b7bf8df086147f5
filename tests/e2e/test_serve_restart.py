"""What a stop, a crash and an upgrade of the server do to its sessions: --on-stop."""

import base64
import contextlib
import http.client
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b_api import Box, messages, read_message
from harness import VMLESS, Mayfly, descendants, is_running, wait_until
from native_api import shared_server
from server import Server
from soak_restart import soak

POLICY = {"sessions": {"max": 100}}
SAVING = {"sessions": {"max": 3, "snapshots": {"max": 2}}}
WAITS = "echo before; until [ -e go ]; do sleep 0.05; done; echo $NAME"
# Longer than the tests' patience, so a server that waited for a stream would fail them.
FLAGS = "--pool", 0, "--drain-timeout", "1h", "--max-memory", "64G"


def start_waiting(box):
    """A command that ends once the file `go` exists: its open stream, and its pid."""
    stream = box.start(WAITS)
    pid = read_message(stream)["event"]["start"]["pid"]
    assert base64.b64decode(read_message(stream)["event"]["data"]["stdout"]) == b"before\n"
    return stream, pid


def finish_waiting(box, pid):
    """Connects to that command again, lets it end, and returns the rest of its output."""
    stream = box.connect(pid)
    assert read_message(stream)["event"]["start"]["pid"] == pid
    box.sh("touch go")
    data, end, _ = messages(stream)
    assert end["end"]["exitCode"] == 0
    return base64.b64decode(data["data"]["stdout"]).decode()


def states(server):
    return {about["sandboxID"]: about["state"] for about in server.get("/v2/sandboxes").json}


def replace_programs(tree):
    """Replaces each program by a rename, as dpkg does."""
    for path in tree.rglob("*"):
        if path.is_file() and os.access(path, os.X_OK):
            shutil.copy(path, tree / "new")
            (tree / "new").rename(path)


@pytest.mark.no_vm
@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL", "upgrade"])
def test_clients_go_on_with_the_next_server(vmless_mayfly, how):
    mayfly, tree = vmless_mayfly, vmless_mayfly.cwd / "installed"
    shutil.copytree(VMLESS.parent, tree, ignore=shutil.ignore_patterns("*.sqfs", "vmlinux"))
    (tree / "lib/mayfly/default.sqfs").symlink_to(VMLESS.parent / "lib/mayfly/default.sqfs")
    mayfly.program = tree / "mayfly"
    with Server(mayfly, POLICY, *FLAGS, "--engine", "qemu") as server:
        box = Box(server, envVars={"NAME": "kept"})
        box.cell("variable = 7")
        stream, pid = start_waiting(box)
        if how == "upgrade":
            replace_programs(tree)
            assert os.readlink(f"/proc/{server.process.pid}/exe").endswith(" (deleted)")
            with Box(server) as meanwhile:
                assert meanwhile.sh("echo new") == "new\n"
        server.restart(signal.SIGKILL if how == "SIGKILL" else signal.SIGTERM)

        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            stream.read()
        assert server.get(box.path).json == box.about
        assert server.metric("mayfly_sessions") == 1
        assert finish_waiting(box, pid) == "kept\n"
        assert box.cell("variable") == "7"
        assert box.audited("close") == []
        assert server.request("DELETE", box.path).status == 204
        assert server.stored_sessions() == []
    assert mayfly("audit", "verify", server.audit).returncode == 0


@pytest.mark.no_vm
def test_a_cell_that_a_stop_cuts_off_runs_on(vmless_mayfly):
    shared = vmless_mayfly.home / "shared"
    code = ("import os, time\nopen('/shared/begun', 'w')\n"
            "while not os.path.exists('/shared/go'): time.sleep(0.05)\nfinished = 42")
    with Server(vmless_mayfly, POLICY, *FLAGS) as server:
        box = Box(server)
        connection = server.send("POST", "/execute", {"code": code}, box.headers, None)
        wait_until((shared / "begun").exists)
        server.restart()
        connection.close()
        (shared / "go").touch()
        assert box.cell("finished") == "42"


@pytest.mark.no_vm
def test_kill_ends_the_sessions_that_a_server_took_over(vmless_mayfly):
    with Server(vmless_mayfly, POLICY, "--pool", 0, "--on-stop", "kill") as server:
        adopted = Box(server)
        processes = descendants(server.process.pid)
        server.restart(signal.SIGKILL)
        own = Box(server)
        processes += descendants(server.process.pid)
        server.stop()
        assert server.stored_sessions() == []
        assert [box.audited("close")[0]["reason"] for box in (adopted, own)] == ["shutdown"] * 2
        wait_until(lambda: not any(map(is_running, processes)))


@pytest.mark.no_vm
@pytest.mark.parametrize("policy, state", [(POLICY, "running"), (SAVING, "paused")],
                         ids=["ungranted", "frozen"])
def test_pause_needs_a_grant_but_no_engine_that_saves_memory(vmless_mayfly, policy, state):
    with Server(vmless_mayfly, policy, *FLAGS, "--on-stop", "pause") as server:
        box = Box(server, envVars={"NAME": "kept"})
        _stream, pid = start_waiting(box)
        server.restart()
        assert states(server) == {box.id: state}
        assert server.post(f"{box.path}/connect").status == (201 if state == "paused" else 200)
        assert finish_waiting(box, pid) == "kept\n"


@pytest.mark.no_vm
@pytest.mark.parametrize("change", ["reload", "restart"])
def test_a_policy_without_sessions_keeps_a_frozen_one_but_revoking_does_not(vmless_mayfly, change):
    with shared_server(vmless_mayfly, SAVING) as server:
        paused, running = Box(server, envVars={"NAME": "kept"}), Box(server)
        _stream, pid = start_waiting(paused)
        assert server.post(f"{paused.path}/pause").status == 204
        server.write_policy({"commands": ["sh"]})
        getattr(server, change)()
        wait_until(lambda: running.id not in server.stored_sessions())
        assert server.post(f"{paused.path}/connect").status == 403
        server.write_policy(SAVING)
        server.reload()
        assert server.post(f"{paused.path}/connect").status == 201
        assert finish_waiting(paused, pid) == "kept\n"

        assert server.post(f"{paused.path}/pause").status == 204
        assert server.request("DELETE", "/v1/keys/ann", key=server.admin).status < 300
        wait_until(lambda: server.stored_sessions() == [])


@pytest.mark.long
@pytest.mark.kvm
def test_pause_saves_as_many_as_the_policy_allows(fresh_mayfly):
    with Server(fresh_mayfly, SAVING, *FLAGS, "--on-stop", "pause") as server:
        boxes = [Box(server, envVars={"NAME": name}) for name in "ab"]
        waiting = [start_waiting(box) for box in boxes]
        snapshot = server.post(f"{boxes[0].path}/snapshots", {"name": "kept"}).json
        server.restart()
        assert sorted(states(server).values()) == ["paused", "running"]
        [failure] = server.logged("pause_failed")
        assert "was left running" in failure["message"]
        assert server.get("/snapshots").json == [snapshot]

        for box, (_, pid), name in zip(boxes, waiting, "ab"):
            assert server.post(f"{box.path}/connect", {"timeout": 1200}).status < 300
            assert finish_waiting(box, pid) == name + "\n"


@pytest.mark.long
def test_keep_leaves_a_paused_sandbox_with_its_idempotency_key(fresh_mayfly):
    order, retry = {"timeout": 1200, "envVars": {"NAME": "kept"}}, {"Idempotency-Key": "once"}
    with Server(fresh_mayfly, SAVING, *FLAGS) as server:
        box = Box(server, about=server.post("/sandboxes", order, headers=retry).json)
        assert server.post(f"{box.path}/pause").status == 204
        server.restart()
        assert server.post("/sandboxes", order, headers=retry).json["sandboxID"] == box.id
        assert states(server) == {box.id: "paused"}
        assert server.post(f"{box.path}/connect").status == 201
        assert box.sh("echo $NAME") == "kept\n"


@pytest.mark.no_vm
def test_pages_keep_their_order_across_a_restart(vmless_mayfly):
    def pages(query):
        token = ""
        while token is not None:
            reply = server.get(f"/v2/sandboxes?limit=3&{query}{token and '&nextToken=' + token}")
            yield [about["sandboxID"] for about in reply.json]
            token = reply.headers["X-Next-Token"]

    with Server(vmless_mayfly, POLICY, *FLAGS) as server:
        ids = [Box(server, metadata={"odd": str(number % 2)}).id for number in range(8)]
        server.restart(signal.SIGKILL)
        ids.append(Box(server, metadata={"odd": "0"}).id)
        assert list(pages("order=asc")) == [ids[:3], ids[3:6], ids[6:]]
        assert list(pages("metadata=odd%3D1")) == [[ids[7], ids[5], ids[3]], [ids[1]]]
        assert vmless_mayfly("kill", ids[8]).returncode == 0
        assert next(pages("")) == [ids[7], ids[6], ids[5]]
        more = [Box(server, metadata={"odd": "no"}).id for _ in range(50)]
        assert list(pages("metadata=odd%3D1")) == [[ids[7], ids[5], ids[3]], [ids[1]]]
        assert [*states(server)] == (ids[:8] + more)[::-1]


@pytest.mark.no_vm
def test_a_server_that_is_already_running_takes_over(vmless_mayfly):
    (vmless_mayfly.cwd / "new").mkdir()
    beside = Mayfly(vmless_mayfly.home, vmless_mayfly.cwd / "new", VMLESS)
    with Server(vmless_mayfly, POLICY, *FLAGS) as old:
        boxes = [Box(old)]
        with Server(beside, POLICY, *FLAGS, key=old.key) as new:
            boxes.append(Box(old))
            assert new.metric("mayfly_sessions") == 0
            old.stop()
            new.await_metric("mayfly_sessions", 2)
            assert [*states(new)] == [box.id for box in reversed(boxes)]


@pytest.mark.no_vm
def test_a_name_is_taken_until_its_sandbox_ends(vmless_mayfly):
    def create():
        return server.post("/v1/sandboxes", {"name": "work"})

    with Server(vmless_mayfly, POLICY, *FLAGS) as server, ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda _: create(), range(6)))
        assert sorted(reply.status for reply in replies) == [201] + [409] * 5
        server.restart(signal.SIGKILL)
        assert create().refusal == (409, "conflict")
        assert server.request("DELETE", "/v1/sandboxes/work").status == 204
        assert create().json["id"] == server.get("/v1/sandboxes/work").json["id"]


@pytest.mark.no_vm
def test_a_short_soak(vmless_mayfly):
    assert soak(vmless_mayfly, 5, "short")["in a sandbox"]


@pytest.mark.no_vm
def test_sigterm_to_every_process_ends_a_session_on_record(vmless_mayfly):
    """That is how mayfly-sandboxes.service stops."""
    with Server(vmless_mayfly, POLICY, *FLAGS) as server:
        box = Box(server)
        processes = descendants(server.process.pid)
        server.stop()
        for pid in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not any(map(is_running, processes)))
        assert [each["reason"] for each in box.audited("close")] == ["shutdown"]
        assert server.stored_sessions() == []
