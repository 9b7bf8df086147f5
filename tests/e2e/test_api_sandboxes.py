"""The native API's sandboxes, and that E2B's routes and the commands see the same ones."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from http.client import IncompleteRead

import pytest
from e2b_api import Box
from harness import VMLESS, Mayfly, wait_until
from native_api import Sandbox, listed, shared_server
from test_e2b_sdk import client

POLICY = {"commands": ["sh"], "sessions": {"max": 6, "lifetime": "2h", "snapshots": {"max": 2}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    mayfly = Mayfly(tmp_path_factory.mktemp("state") / "mayfly", tmp_path_factory.mktemp("api"),
                    VMLESS)
    with shared_server(mayfly, POLICY) as server:
        yield server


def minutes_left(about):
    return round((datetime.fromisoformat(about["expires"]).timestamp()
                  - datetime.now().timestamp()) / 60)


@pytest.mark.no_vm
def test_a_sandbox_is_created_found_and_killed(server):
    box = Sandbox(server, name="work", lifetime="30m", memory="200M", env={"A": "1"}, task="t",
                  labels={"team": "x"}, files=[{"path": "in.txt", "content": "sent"}])
    assert box.about | {"id": 0, "created": 0, "expires": 0, "engine": 0, "disk": 0} == {
        "id": 0, "created": 0, "expires": 0, "engine": 0, "disk": 0, "name": "work",
        "state": "running", "kind": "session", "image": "default", "key": "ann", "task": "t",
        "memory": 200 << 20, "cpus": 1, "workdir": "/task", "labels": {"team": "x"}, "saved": None}
    assert minutes_left(box.about) == 30
    assert box.request("GET").json == server.get("/v1/sandboxes/work").json == box.about
    assert server.get("/v1/sandboxes").json == {"sandboxes": [box.about], "next": None}
    shown, = json.loads(server.mayfly("ps", "--json").stdout)
    assert shown.items() <= box.about.items()
    done = server.mayfly("exec", "work", "--", "sh", "-c", "echo $A; cat in.txt")
    assert done.stdout == "1\nsent"

    assert server.post("/v1/sandboxes", {"name": "work"}).refusal == (409, "conflict")
    assert server.request("DELETE", "/v1/sandboxes/work").status == 204
    assert box.request("GET").refusal == box.request("DELETE").refusal == (404, "not_found")
    assert listed(server) == [] and server.audited(box.id)["close"]["by"]["key"] == "ann"


@pytest.mark.no_vm
def test_another_key_finds_nothing_and_has_names_of_its_own(server):
    with Sandbox(server, name="mine") as box, Sandbox(server, server.bob, name="mine") as other:
        assert server.get("/v1/sandboxes/mine", key=server.bob).json["id"] == other.id
        assert listed(server, key=server.bob) == [other.id]
        assert listed(server, "key=ann", key=server.bob) == []
        inside = [("GET", "/files?path=a", None), ("PUT", "/files?path=a", b"x"),
                  ("POST", "/exec", {"command": ["sh"]}),
                  *(("POST", f"/{call}", {})
                    for call in ("extend", "pause", "resume", "fork", "snapshots"))]
        for call in [("GET", "", None), ("GET", "/logs", None), ("DELETE", "", None), *inside]:
            assert box.request(*call, key=server.bob).refusal == (404, "not_found"), call
        for call in inside:
            assert box.request(*call, key=server.admin).refusal == (404, "not_found"), call
        assert server.post(f"/sandboxes/{box.id}/connect", key=server.admin).status == 404
        assert box.request("GET").json == box.about


@pytest.mark.no_vm
def test_what_cannot_be_created_is_refused(server):
    for fields, refusal in [
            ({"command": ["sh"]}, (400, "bad_request")), ({"name": "a/b"}, (400, "bad_usage")),
            ({"lifetime": 0}, (400, "bad_request")), ({"lifetime": "3h"}, (403, "denied")),
            ({"image": "other"}, (403, "denied")), ({"from": "none"}, (404, "not_found"))]:
        assert server.post("/v1/sandboxes", fields).refusal == refusal, fields
    with Sandbox(server) as box:
        kept = box.post("snapshots").json["id"]
    assert server.post("/v1/sandboxes", {"from": kept, "memory": "1G"}).refusal == (
        400, "bad_request")
    assert server.request("DELETE", f"/v1/snapshots/{kept}").status == 204
    assert server.post("/v1/sandboxes", {}, headers={"Idempotency-Key": "k" * 256}).status == 400
    boxes = [Sandbox(server) for _ in range(6)]
    over = server.post("/v1/sandboxes", {})
    assert over.refusal == (429, "quota_exceeded") and b"sessions.max" in over.body
    for box in boxes:
        assert box.request("DELETE").status == 204


@pytest.mark.no_vm
def test_a_repeated_creation_gives_one_sandbox(server):
    def create(fields):
        return server.post("/v1/sandboxes", fields, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(create, [{"name": "once"}] * 4))
    with Sandbox(server, about=replies[0].json) as box:
        assert [(reply.status, reply.json["id"]) for reply in replies] == [(201, box.id)] * 4
        assert sum("Idempotent-Replayed" in reply.headers for reply in replies) == 3
        assert create({"name": "twice"}).refusal == (409, "conflict")
        assert listed(server) == [box.id]


@pytest.mark.no_vm
@pytest.mark.parametrize("who", ["key", "admin"])
def test_lists_are_filtered_and_paged(server, who):
    key = getattr(server, who)
    with Sandbox(server, task="a") as first, Sandbox(server, task="b") as second, \
            Sandbox(server, task="a") as third:
        assert listed(server, "", key) == [third.id, second.id, first.id]
        assert listed(server, "state=paused", key) == []
        page = server.get("/v1/sandboxes?task=a&limit=1", key=key).json
        assert page["sandboxes"] == [third.about]
        assert server.get(f"/v1/sandboxes?task=a&limit=1&cursor={page['next']}", key=key).json == {
            "sandboxes": [first.about], "next": None}
        for query in "limit=0", "limit=x", "cursor=-1", "tsak=a", "task=a&task=b":
            assert server.get(f"/v1/sandboxes?{query}", key=key).refusal == (400, "bad_request")


@pytest.mark.no_vm
def test_a_lifetime_is_changed_within_the_policy(server):
    with Sandbox(server) as box:
        assert minutes_left(box.about) == 60
        assert minutes_left(box.post("extend", lifetime="90m").json) == 90
        assert minutes_left(box.post("extend", lifetime="9h").json) == 120
        assert minutes_left(box.post("extend").json) == 60
        assert minutes_left(box.post("resume", lifetime=60).json) == 60
        assert box.post("extend", timeout=5).status == box.post("extend", lifetime=0).status == 400
        assert box.post("pause").json["state"] == "paused"
        assert minutes_left(box.post("resume", lifetime="9h").json) == 120
        assert box.post("extend", lifetime="1ms").status == 200
        wait_until(lambda: box.request("GET").status == 404)
        assert server.audited(box.id)["close"]["reason"] == "expired"


@pytest.mark.no_vm
def test_files_pass_as_raw_bytes(server):
    large = os.urandom(1 << 20) * 70  # more than --max-body
    with Sandbox(server) as box:
        assert box.put("a b/é.bin", large).json == {"path": "/task/a b/é.bin", "size": len(large)}
        back = box.read("/task/a b/é.bin")
        assert back.body == large and back.headers["Content-Disposition"].startswith("attachment")
        assert box.put("empty", b"").json["size"] == 0 and box.read("empty").body == b""
        assert box.put("chunked", iter([b"1", b"2"])).status == 200
        assert box.sh("cat chunked; printf made >out") == "12" and box.read("out").body == b"made"

        assert box.read("none").refusal == (404, "not_found")
        assert box.read("a b").refusal == box.put("a b", b"").refusal == (400, "bad_path")
        assert box.put("x", b"", user="nobody-here").refusal == (400, "bad_user")
        assert box.put("new/", b"").status == box.request("GET", "/files").status == 400


@pytest.mark.no_vm
@pytest.mark.parametrize("head, sent", [("Content-Length: 900000", bytes(300_000)),
                                        ("Transfer-Encoding: chunked", b"3\r\nnew\r\n")],
                         ids=["sized", "chunked"])
def test_an_upload_that_breaks_off_leaves_the_old_file(server, head, sent):
    with Sandbox(server) as box:
        box.put("kept", b"old")
        connection = server.connect()
        connection.connect()
        connection.send(f"PUT {box.path}/files?path=kept HTTP/1.1\r\nHost: x\r\n{head}\r\n"
                        f"X-API-KEY: {server.key}\r\n\r\n".encode() + sent)
        wait_until(lambda: server.audit.read_text().count(f'"file_call","id":"{box.id}"') == 2)
        connection.close()
        wait_until(lambda: not server.audited(box.id)["files"]["complete"])
        assert box.read("kept").body == b"old"


@pytest.mark.no_vm
def test_a_detached_command_writes_to_the_log(server):
    def detach(script):
        assert box.post("exec", command=["sh", "-c", script], detach=True).json["ok"]

    def logs(**options):
        return box.request("GET", "/logs", **options).json

    with Sandbox(server) as box:
        box.sh("echo attached")
        detach(r"echo oops >&2; printf 'caf\303'; until [ -e go ]; do sleep .05; done; "
               r"printf '\251'")
        wait_until(lambda: logs()["stdout"] and logs()["stderr"])
        stream = server.send("GET", f"{box.path}/logs?follow=true").getresponse()
        first = [json.loads(stream.readline()) for _ in range(2)]
        assert {each["event"]: each["data"] for each in first} == {
            "stdout": "caf", "stderr": "oops\n"}
        box.put("go", b"")
        assert json.loads(stream.readline()) == {"event": "stdout", "data": "é"}
        assert logs() == logs(key=server.admin) == {
            "id": box.id, "state": "running", "stdout": "café", "stderr": "oops\n",
            "stdout_truncated": False, "stderr_truncated": False}
        assert server.mayfly("logs", box.id).stdout == "café"
        assert box.request("GET", "/logs?follow=yes").status == 400
    assert stream.read() == b'{"event":"end"}\n'

    with Sandbox(server) as box:
        detach("yes | head -c 5000000; echo last")
        kept = wait_until(lambda: (found := logs())["stdout"].endswith("last\n") and found)
        assert kept["stdout_truncated"] and len(kept["stdout"]) <= 4 << 20


@pytest.mark.no_vm
def test_a_revoked_admin_follows_a_log_no_further(server):
    key = server.post("/v1/keys", {"name": "brief", "admin": True}, key=server.admin).json["key"]
    with Sandbox(server) as box:
        stream = server.send("GET", f"{box.path}/logs?follow=true", key=key).getresponse()
        assert stream.status == 200
        server.request("DELETE", "/v1/keys/brief", key=server.admin)
        box.post("exec", command=["echo", "later"], detach=True)
        with pytest.raises(IncompleteRead) as cut:
            stream.read()
        assert b"later" not in cut.value.partial


@pytest.mark.no_vm
def test_e2b_and_the_native_api_share_sandboxes(server):
    with Sandbox(server, labels={"made": "natively"}, env={"WHO": "native"}) as box:
        box.put("/tmp/note", b"from the native API")
        with client(server, "e2b_current") as run:
            assert run("use_a_native_sandbox") == [box.id, "default", "native from the native API"]
        assert box.request("GET").status == 404

    with Box(server, envVars={"WHO": "e2b"}) as made:
        box = Sandbox(server, about=server.get(f"/v1/sandboxes/{made.id}").json)
        assert listed(server) == [made.id] and box.sh("echo $WHO") == "e2b\n"
        box.put("/tmp/note", b"hello")
        assert made.sh("cat /tmp/note") == "hello"
        assert box.request("DELETE").status == 204 and server.get(made.path).status == 404


@pytest.mark.once
def test_files_have_the_user_and_the_disk_of_the_sandbox(mayfly):
    with shared_server(mayfly, POLICY) as server, \
            Sandbox(server, user="user", workdir="/home/user", disk="16M") as box:
        box.put("sub/a", b"old")
        box.put("b", b"", user="root")
        assert box.sh("stat -c %U sub sub/a b") == "user\nuser\nroot\n"
        assert box.put("sub/a", bytes(20 << 20)).refusal == (507, "disk_full")
        assert box.read("sub/a").body == b"old"


@pytest.mark.long
def test_pause_resume_fork_and_snapshots(mayfly):
    with shared_server(mayfly, POLICY) as server:
        box = Sandbox(server, name="work", lifetime="50m", env={"A": "kept"}, workdir="/tmp",
                      task="t", labels={"team": "x"})
        box.put("a", b"1")
        assert [box.post("pause").json["state"] for _ in range(2)] == ["paused"] * 2
        for refused in box.read("a"), box.post("extend"):
            assert refused.refusal == (409, "conflict")
        files = box.post("snapshots", disk_only=True).json
        assert (files["saved"]["memory"], box.request("GET").json["state"]) == (False, "paused")
        with Sandbox(server, **{"from": files["id"]}) as copy:
            assert copy.sh("echo $A; cat a") == "kept\n1"
        assert server.request("DELETE", f"/v1/snapshots/{files['id']}").status == 204
        resumed = server.post("/v1/sandboxes/work/resume", {"lifetime": "40m"}).json
        assert resumed | {"expires": 0} == box.about | {"expires": 0}
        assert 35 <= minutes_left(resumed) <= 40 and box.sh("echo $A; cat a") == "kept\n1"

        forks = box.post("fork", count=2).json
        copies = [Sandbox(server, about=about) for about in forks["sandboxes"]]
        assert forks["errors"] == [] and [
            (copy.about["name"], copy.about["task"], copy.about["labels"]) for copy in copies
        ] == [(None, "t", {"team": "x"})] * 2
        copies[0].put("a", b"2")
        assert [each.read("a").body for each in (box, *copies)] == [b"1", b"2", b"1"]

        snapshot = copies[0].post("snapshots", name="two").json
        assert (snapshot["state"], snapshot["source"]) == ("snapshot", copies[0].id)
        assert listed(server, kind="snapshots") == [snapshot["id"]]
        assert server.get("/snapshots").json == [{"snapshotID": snapshot["id"], "names": ["two"]}]
        assert server.post("/v1/sandboxes", {"from": "two"}, key=server.bob).status == 404
        assert server.get(f"/v1/sandboxes/{snapshot['id']}").status == 404
        assert Sandbox(server, **{"from": "two"}).sh("pwd; cat a") == "/tmp\n2"

        # E2B's connect resumes what the native API made, and an admin ends what is saved.
        assert box.post("pause").status == 200
        assert Box(server, about=server.post(f"/sandboxes/{box.id}/connect").json).sh(
            "cat /tmp/a") == "1"
        assert box.post("pause", disk_only=True).status == 200
        assert listed(server, "", server.admin, "snapshots") == [snapshot["id"]]
        for path, gone in (box.path, box.id), (f"/v1/snapshots/{snapshot['id']}", snapshot["id"]):
            assert server.request("DELETE", path, key=server.admin).status == 204
            assert server.audited(gone)["discard"]["by"]["key"] == "admin"
            assert server.get(path).status == 404
