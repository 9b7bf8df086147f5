"""GET /v1/audit, and what /healthz says of the audit logs."""

import fcntl
import json
import resource
import struct
import subprocess

import pytest
from harness import wait_until
from native_api import (Bare, Sandbox, audit_pages, audit_records, create_key, shared_server,
                        write_policy)
from policies import tool
from server import Server
from small_disk import fill, on_tmpfs

pytestmark = pytest.mark.no_vm

POLICY = {"commands": ["sh"], "sessions": {}, "inputs": ["."]}
DRY = {"command": ["sh"], "dry_run": True}


def numbers(records):
    return [record["seq"] for record in records]


def shown(server, *filters):
    done = server.mayfly("audit", "show", "--json", "--audit", server.audit, *filters)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_key_reads_its_own_records_and_an_admin_all(vmless_mayfly):
    mayfly = vmless_mayfly
    (mayfly.cwd / "private-name").write_text("x")
    policy = {**POLICY, "tools": {"t": tool("echo 1", files=["private-name"])}}
    with shared_server(mayfly, policy) as server:
        ann_id = server.get("/v1/keys").json["keys"][0]["id"]
        box = Sandbox(server, task="one")
        own = [box.id, server.sh("true", task="one", labels={"a": "b"}).json["id"],
               server.post("/v1/tools/t", {}).json["id"],
               server.post("/v1/run", {"command": ["rm"]}).json["id"]]
        # Bob's records mention Ann's key and sandbox, and the operator copies a file into that.
        server.sh("true", key=server.bob, task="one", labels={"key_id": ann_id, "id": box.id})
        assert mayfly("cp", "private-name", f"{box.id}:/tmp/x").returncode == 0
        box.request("DELETE", key=server.admin)
        wait_until(lambda: len(shown(server, "--event", "teardown")) == 4)

        whole = shown(server)
        assert audit_records(server, server.admin, limit=7) == whole
        records = audit_records(server, server.key)
        assert numbers(shown(server, "--key", "ann")) == numbers(
            each for each in whole if each["id"] in own and "key" in each["caller"])
        assert numbers(records) == numbers(each for each in shown(server, "--key", "ann")
                                           if (each["id"], each["event"]) != (own[2], "files"))
        text = json.dumps(records)
        for private in str(mayfly.cwd), str(mayfly.home), "bob", "admin", '"hash"', '"pid"':
            assert private not in text
        closed, = audit_records(server, server.key, event="close")
        assert (closed["reason"], closed["by"]) == ("killed", {"other": True})

        for name, value in [("task", "one"), ("label", "a=b"), ("tool", "t"), ("id", own[1]),
                            ("status", "denied"), ("event", "start"), ("since", whole[5]["time"]),
                            ("until", whole[5]["time"])]:
            expected = shown(server, f"--{name}", value)
            assert expected and audit_records(server, server.admin, **{name: value}) == expected
            assert numbers(audit_records(server, server.key, **{name: value})) == [
                seq for seq in numbers(expected) if seq in numbers(records)]
        assert audit_records(server, server.bob, key="ann") == []
        assert audit_records(server, server.bob, id=box.id) == []
        for query in "status=denid", "since=x", "limit=1001", "cursor=1", "tsak=a", "id=a_b":
            assert server.get(f"/v1/audit?{query}").status == 400, query
        assert server.get(f"/v1/audit?log={server.audit}").refusal == (403, "forbidden")


def test_the_log_gives_away_nothing_that_a_tool_withholds(vmless_mayfly):
    leaky = tool("echo hidden; echo hidden >&2", output_schema={"type": "number"})
    policy = {**POLICY, "tools": {"leaky": leaky}, "audit": {"output": "full"}}
    with shared_server(vmless_mayfly, policy) as server:
        # Labels of some size leave no room for `tool` in the later records.
        for size in range(880, 940, 6):
            reply = server.post("/v1/tools/leaky", {"labels": {"a": "a" * size}})
            assert reply.status == 422 and b"hidden" not in reply.body
        results = shown(server, "--event", "result")
        assert all(each["stderr"]["text"] == "hidden\n" for each in results)
        assert not all("tool" in each for each in results)
        server.sh("echo shown")
        for query in {}, {"limit": 1}, {"event": "result"}:
            text = json.dumps(audit_records(server, server.key, **query))
            assert "hidden" not in text and '"text": "shown\\n"' in text
        for seq in numbers(results):
            assert b"hidden" not in server.get(f"/v1/audit?cursor={seq}-{seq}").body


def write_log(server, records):
    """The reader checks no hash, so these only have the form of sealed lines."""
    lines = (json.dumps({"time": "2026-01-01T00:00:00.000Z", **record, "version": 1, "seq": seq,
                         "prev": "0" * 64, "hash": "0" * 64}, separators=(",", ":")) + "\n"
             for seq, record in enumerate(records, 1))
    with server.audit.open("w") as log:
        log.writelines(lines)


def test_a_page_knows_the_runs_that_earlier_pages_opened(vmless_mayfly):
    """Egress records name neither their key nor, at their end, their task."""
    with shared_server(vmless_mayfly, POLICY) as server:
        ann, bob = ({"key": key["name"], "key_id": key["id"]}
                    for key in server.get("/v1/keys", key=server.admin).json["keys"][:2])
        write_log(server, [
            {"event": "request", "id": "a", "caller": ann, "task": "t"},
            {"event": "request", "id": "b", "caller": bob, "task": "t"},
            {"event": "request", "id": "c", "caller": ann},
            *({"event": "egress_end", "id": run, "address": "10.0.0.1"} for run in "abcabc"),
            {"event": "teardown", "id": "a", "caller": ann, "task": "t"},
            {"event": "egress_end", "id": "c"},
            {"event": "request", "id": "d", "caller": ann, "tool": "t"},
            {"event": "egress", "id": "d", "target": "chosen-by-the-tool.test"}])
        records = audit_records(server, server.key, limit=1)
        assert numbers(records) == [1, 3, 4, 6, 7, 9, 10, 11, 12] and "address" not in records[2]
        assert numbers(audit_records(server, server.key, limit=2, task="t")) == [1, 4, 7, 10]
        assert numbers(audit_records(server, server.bob, cursor="0-4")) == [5, 8]
        assert audit_records(server, server.bob, cursor="3-4") == []


def test_a_cursor_follows_the_log_through_rotation(vmless_mayfly):
    with shared_server(vmless_mayfly, POLICY) as server:
        cursor = server.get("/v1/audit").json["next"]
        for action in "verify", "rotate", "rotate":
            run = server.post("/v1/run", DRY).json["id"]
            assert vmless_mayfly("audit", action, server.audit).returncode == 0
            page, = audit_pages(server, server.key, cursor=cursor)
            assert [record["id"] for record in page["records"]] == [run] * 3
            cursor = page["next"]
        assert len(audit_records(server, server.key, limit=2)) == 9
        vmless_mayfly("audit", "reset", server.audit)
        assert server.get(f"/v1/audit?cursor={cursor}").refusal == (409, "conflict")


def test_reading_is_bounded_for_each_page_and_each_key(vmless_mayfly):
    with shared_server(vmless_mayfly, POLICY) as server:
        ann = {"key": "ann", "key_id": server.get("/v1/keys").json["keys"][0]["id"]}
        write_log(server, ({"event": "request", "id": str(n), "caller": ann, "command": ["x"] * 900}
                           for n in range(3000)))
        page = server.get("/v1/audit?limit=1000").json
        assert page["more"] and 200 < len(page["records"]) < 300

        def search(key):
            return server.get("/v1/audit?task=none&cursor=0-3000", key=key)

        refused = wait_until(lambda: (reply := search(server.key)).status != 200 and reply)
        assert refused.refusal == (429, "quota_exceeded") and b"audit log" in refused.body
        assert search(server.bob).status == search(server.admin).status == 200


def test_a_replay_is_spread_over_pages_and_done_once(vmless_mayfly):
    """The run that began the log is still open at its end, where the cursor is."""
    with shared_server(vmless_mayfly, POLICY) as server:
        count = 600
        filler = {"event": "exit", "id": "b", "command": ["x"] * 4000}
        write_log(server, [{"event": "request", "id": "a", "task": "t"}, *[filler] * count,
                           *[{"event": "egress_end", "id": "a"}] * 3])
        cursor = f"1-{count + 2}"
        pages = list(audit_pages(server, server.admin, task="t", limit=1, cursor=cursor))
        replay, found = pages[:-3], pages[-3:]
        assert replay and all((page["records"], page["next"]) == ([], cursor) for page in replay)
        assert [numbers(page["records"]) for page in found] == [[count + n] for n in (2, 3, 4)]


def test_each_policy_may_have_a_log_of_its_own(vmless_mayfly):
    mayfly = vmless_mayfly
    (mayfly.cwd / "logs").mkdir()
    own_log = mayfly.cwd / "logs/own.jsonl"
    own = create_key(mayfly, "own", "--policy",
                     write_policy(mayfly, "own.json", **POLICY, audit={"file": str(own_log)}))
    with shared_server(mayfly, POLICY, kind=Bare) as server:
        runs = [server.post("/v1/run", DRY, key=key).json["id"] for key in (own, server.key)]
        page = server.get("/v1/audit", key=server.admin).json
        assert page["logs"] == [str(own_log), page["log"]] and page["records"][0]["id"] == runs[1]
        assert audit_records(server, own)[0]["id"] == runs[0]
        assert audit_records(server, server.admin, log=own_log)[0]["id"] == runs[0]
        assert server.get(f"/v1/audit?log={server.log_file}", key=server.admin).status == 403

        (mayfly.cwd / "logs").rename(mayfly.cwd / "moved")
        assert await_health(server, 503).refusal == (503, "audit_error")
        (mayfly.cwd / "moved").rename(mayfly.cwd / "logs")
        await_health(server, 200)


def await_health(server, status):
    return wait_until(
        lambda: (reply := server.get("/healthz", key=None)).status == status and reply)


def assert_unhealthy_until(server, repair, code="audit_error", runs_fail=True):
    """The health check must agree with what a run finds, and recover with no run."""
    reply = await_health(server, 503)
    assert reply.refusal == (503, code) and b"/" not in reply.body
    assert "audit.jsonl" in server.logged("audit_probe_failed")[-1]["message"]
    assert not runs_fail or server.post("/v1/run", DRY).status >= 500
    repair()
    await_health(server, 200)
    assert server.post("/v1/run", DRY).status == 200


def test_health_follows_the_audit_log(vmless_mayfly):
    with Server(vmless_mayfly, POLICY, "--pool", 0) as server:
        log = server.audit
        assert server.get("/healthz").status == 200 and not log.exists()
        log.mkdir()
        assert_unhealthy_until(server, log.rmdir)

        for damage in (lambda text: "something else\n",
                       lambda text: text.replace('"version":1,"seq"', '"version":2,"seq"')):
            sound = log.read_text()
            log.write_text(damage(sound))
            assert_unhealthy_until(server, lambda: log.write_text(sound))

        head, = (vmless_mayfly.home / "audit-heads").iterdir()
        head.write_text("x" * 1024)
        assert_unhealthy_until(server, head.unlink)

        def limit(size):
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, -1))

        limit(32 << 10)
        assert_unhealthy_until(server, lambda: limit(-1), "disk_full", runs_fail=False)

        # A torn line stops no append, and a probe leaves it as it is.
        log.write_text(torn := log.read_text() + '{"time":"20')
        assert [server.get("/healthz").status for _ in range(20)] == [200] * 20
        assert log.read_text() == torn and len(server.logged("audit_recovered")) == 5


def test_health_knows_a_full_or_read_only_disk(vmless_mayfly):
    def remount(mode):
        subprocess.run([*small.entry, "mount", "-o", f"remount,bind,{mode}", disk], check=True)

    with on_tmpfs(vmless_mayfly, "4M") as small:
        small.home, disk = vmless_mayfly.home, small.home
        with Bare(small, {**POLICY, "audit": {"file": str(disk / "audit.jsonl")}},
                  "--pool", 0) as server:
            for _ in "before", "after the log exists":
                assert_unhealthy_until(server, fill(small).unlink, "disk_full", runs_fail=False)
            remount("ro")
            assert_unhealthy_until(server, lambda: remount("rw"))


@pytest.mark.long
def test_health_is_answered_while_the_log_is_locked(vmless_mayfly):
    """Long, since a lock may be held for 10 s."""
    with Server(vmless_mayfly, POLICY, "--pool", 0) as server, server.audit.open("a") as log:
        fcntl.fcntl(log, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 1, 0))
        assert server.get("/healthz").status == 200
        assert b"locked" in await_health(server, 503).body
        log.close()
        await_health(server, 200)
