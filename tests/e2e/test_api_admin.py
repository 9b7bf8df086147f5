"""Admin keys, keys over HTTP, and the policies that keys share."""

import hashlib
import json
import os

import pytest
from harness import wait_until
from native_api import Sandbox, create_key, listed, shared_server, write_policy
from policies import tool
from server import Server
from test_serve_keys import WithoutPolicy

pytestmark = pytest.mark.no_vm

POLICY = {"commands": ["sh"], "sessions": {}}
DRY = {"command": ["sh"], "dry_run": True}


def test_an_admin_lists_and_kills_whatever_is_in_the_state_folder(vmless_mayfly):
    mayfly = vmless_mayfly
    with shared_server(mayfly, POLICY) as server:
        box = Sandbox(server, name="work")
        run = server.sh("sleep 1000", key=server.bob, **{"async": True}).json["id"]
        wait_until(lambda: "start" in server.audited(run))
        local = mayfly("create", "--audit", server.audit).stdout.strip()
        shown = server.get("/v1/sandboxes", key=server.admin).json["sandboxes"]
        assert [(each["id"], each["key"], each["kind"]) for each in shown] == [
            (local, None, "session"), (run, "bob", "run"), (box.id, "ann", "session")]
        assert listed(server, "key=ann", server.admin) == listed(server) == [box.id]
        assert box.request("GET", key=server.admin).json == box.about
        # A name means something only to the key that gave it.
        assert server.get("/v1/sandboxes/work", key=server.admin).status == 404
        assert server.request("DELETE", f"/v1/sandboxes/{local}").status == 404

        for killed, event in (box.id, "close"), (local, "close"), (run, "result"):
            path = f"/v1/sandboxes/{killed}"
            assert server.request("DELETE", path, key=server.admin).status == 204
            assert server.audited(killed)[event]["by"]["key"] == "admin"
        assert server.get(f"/v1/runs/{run}?wait=5m", key=server.bob).json["status"] == "cancelled"
        assert listed(server, key=server.admin) == []


def test_an_admin_manages_keys(vmless_mayfly):
    with shared_server(vmless_mayfly, POLICY) as server:
        def create(key=server.admin, **fields):
            return server.post("/v1/keys", fields, key=key)

        made = create(name="eve", max_running=1, max_memory="1G", expires="1h").json
        eve = made.pop("key")
        box = Sandbox(server, eve)
        assert server.post("/v1/sandboxes", {}, key=eve).refusal == (429, "quota_exceeded")
        every = server.get("/v1/keys", key=server.admin).json["keys"]
        assert every == json.loads(
            vmless_mayfly("key", "list", "--json", "--keys", "keys.json").stdout)
        assert every[-1] == made and every[2]["admin"] and made["max_memory"] == 1 << 30
        del made["created"]
        assert server.get("/v1/keys", key=eve).json == {"keys": [made]}

        assert create(eve, name="x").refusal == (403, "forbidden")
        assert server.request("DELETE", "/v1/keys/ann", key=eve).refusal == (403, "forbidden")
        assert create(name="eve").refusal == (409, "conflict")
        for fields in [{}, {"name": "a/b"}, {"name": 1}, {"name": "x", "max_runing": 1},
                       {"name": "x", "max_running": 0}, {"name": "x", "admin": "no"},
                       {"name": "x", "approves": "ann"}, {"name": "x", "approves": [None]},
                       {"name": "x", "sha256": "0" * 64}, {"name": "x", "expires": "soon"}]:
            assert create(**fields).status == 400, fields

        assert server.request("DELETE", "/v1/keys/eve", key=server.admin).status == 204
        assert server.get("/v1/keys", key=eve).status == 401
        assert server.request("DELETE", "/v1/keys/eve", key=server.admin).status == 404
        assert wait_until(lambda: server.audited(box.id).get("close"))["reason"] == "revoked"
        events = server.audited(None)
        for event in "key_created", "key_revoked":
            assert (events[event]["caller"]["key"], events[event]["api_key"]["id"]) == (
                "admin", made["id"])
        assert eve not in server.audit.read_text() + server.log_file.read_text()
        assert hashlib.sha256(eve.encode()).hexdigest() not in server.audit.read_text()


def test_a_caller_can_name_only_a_policy_that_is_in_use(vmless_mayfly):
    mayfly = vmless_mayfly
    paths = {name: write_policy(mayfly, f"{name}.json", **POLICY)
             for name in ("used", "retired", "unused")}
    first = create_key(mayfly, "first", "--policy", paths["used"])
    create_key(mayfly, "old", "--policy", paths["retired"])
    mayfly("key", "revoke", "old", "--keys", "keys.json")
    admin = create_key(mayfly, "admin", "--admin")
    os.mkfifo(mayfly.cwd / "fifo")  # opening it would hang
    bare = WithoutPolicy(mayfly.home, mayfly.cwd, mayfly.program)
    with Server(bare, {}, "--keys", "keys.json", "--pool", 0, key=None) as server:
        def create(name, policy):
            return server.post("/v1/keys", {"name": name, "policy": str(policy)}, key=admin)

        assert server.post("/v1/run", DRY, key=admin).status == 403
        assert server.post("/v1/keys", {"name": "x"}, key=admin).refusal == (400, "bad_request")
        refused = [create("x", path) for path in (
            paths["retired"], paths["unused"], "used.json", mayfly.cwd / "fifo", "/none", "")]
        assert {reply.body for reply in refused} == {refused[0].body}
        assert refused[0].refusal == (403, "forbidden")
        assert server.post("/v1/run", DRY, key=create("x", paths["used"]).json["key"]).status == 200
        assert b"used.json" not in server.get("/v1/keys", key=first).body

        # A key is handed out only if it works and is on record. A revocation needs neither.
        sound = paths["used"].read_text()
        paths["used"].write_text("{")
        assert create("y", paths["used"]).refusal == (409, "conflict")
        paths["used"].write_text(sound)
        server.audit.rename(mayfly.cwd / "moved")
        server.audit.mkdir()
        assert create("y", paths["used"]).refusal == (500, "audit_error")
        assert server.request("DELETE", "/v1/keys/first", key=admin).status == 204
        assert server.get("/v1/keys", key=first).status == 401
        keys = server.get("/v1/keys", key=admin).json["keys"]
        assert [key["name"] for key in keys if "revoked" not in key] == ["admin", "x"]


def write_keys(mayfly, count, revoked=()):
    """A file of keys named k0, k1 and so on. Each one's secret is its name, and k0 is an admin."""
    keys = [{"id": f"{n:016x}", "name": f"k{n}", "admin": n == 0,
             "sha256": hashlib.sha256(f"k{n}".encode()).hexdigest()} for n in range(count)]
    for n in revoked:
        keys[n]["revoked"] = "2026-01-01T00:00:00.000Z"
    (mayfly.cwd / "keys.json").write_text(json.dumps({"version": 1, "keys": keys}))


def test_a_broken_policy_delays_no_change_to_a_key(vmless_mayfly):
    write_keys(vmless_mayfly, 2)
    with Server(vmless_mayfly, POLICY, "--keys", "keys.json", "--pool", 0, key=None) as server:
        server.write_policy({"comands": []})
        stored = json.loads((vmless_mayfly.cwd / "keys.json").read_text())
        stored["keys"][0]["admin"] = False
        stored["keys"][1]["sha256"] = hashlib.sha256(b"rotated").hexdigest()
        (vmless_mayfly.cwd / "keys.json").write_text(json.dumps(stored))
        wait_until(lambda: server.get("/v1/keys", key="k1").status == 401)
        assert server.post("/v1/keys", {"name": "x"}, key="k0").status == 403
        assert server.post("/v1/run", DRY, key="rotated").status == 200
        server.write_policy({})
        wait_until(lambda: server.post("/v1/run", DRY, key="rotated").status == 403)


def test_keys_share_one_copy_of_a_policy(vmless_mayfly):
    """Whether they were there at the start, came one at a time, or have been reloaded."""
    def memory_with(count, added):
        write_keys(vmless_mayfly, count)
        with Server(vmless_mayfly, policy, "--keys", "keys.json", "--pool", 0, key=None) as server:
            for n in range(added):
                key = server.post("/v1/keys", {"name": f"new{n}"}, key="k0").json["key"]
                assert server.post("/v1/run", DRY, key=key).status == 200
            before = resident(server)
            server.reload()
            return max(before, resident(server))

    def resident(server):
        status = open(f"/proc/{server.process.pid}/status").read()
        return int(status.partition("RssAnon:")[2].split()[0]) << 10

    size = 2 << 20
    policy = {**POLICY, "tools": {f"t{n}": tool("#" * (size // 64)) for n in range(64)}}
    # Freed copies may stay in the heap, but far fewer than one for each key.
    assert memory_with(200, 30) - memory_with(1, 0) < 10 * size


def test_a_full_file_of_keys_drops_only_revoked_ones(vmless_mayfly):
    write_keys(vmless_mayfly, 10_000, revoked=[7])
    with Server(vmless_mayfly, POLICY, "--keys", "keys.json", "--pool", 0, key=None) as server:
        assert [server.get("/v1/keys", key=key).status for key in ("k7", "k10000")] == [401, 401]
        new = server.post("/v1/keys", {"name": "new"}, key="k0").json["key"]
        for key, name in ("k1", "k1"), ("k9999", "k9999"), (new, "new"):
            assert server.get("/v1/keys", key=key).json["keys"][0]["name"] == name
        over = server.post("/v1/keys", {"name": "over"}, key="k0")
        assert over.refusal == (429, "quota_exceeded") and b"10000" in over.body
