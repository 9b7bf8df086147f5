"""Keys, and what each can and cannot do."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Mayfly, assert_refused, wait_until
from policies import ENGINES, tool
from server import Server

pytestmark = pytest.mark.once

DRY = {"command": ["sh"], "dry_run": True}
POLICY = {
    "commands": ["sh"],
    "tools": {"read": tool("true"), "send": tool("cat"), "pay": tool("cat", approval=True)},
}


def create(mayfly, name, *flags):
    done = mayfly("key", "create", name, "--keys", "keys.json", *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def serve(mayfly, *flags, **policy):
    return Server(mayfly, POLICY | policy, "--keys", "keys.json", "--pool", "0", *flags, key=None)


class WithoutPolicy(Mayfly):
    """The command, for a server that is given no --policy."""

    def _prepare(self, args, options):
        return super()._prepare([arg for arg in args if arg not in ("--policy", "policy.json")],
                                options)


@pytest.mark.no_vm
def test_keys_are_made_listed_and_revoked(fresh_mayfly):
    mayfly = fresh_mayfly
    assert mayfly("key", "list", "--json").stdout == "[]\n"
    with ThreadPoolExecutor(8) as threads:
        keys = list(threads.map(
            lambda n: mayfly("key", "create", f"k{n}", "--max-memory", "1G").stdout, range(8)))
    assert len(set(keys)) == 8 and all(re.fullmatch("e2b_[0-9a-f]{40}\n", key) for key in keys)
    stored = mayfly.home / "keys.json"
    assert stored.stat().st_mode & 0o777 == 0o600
    assert not any(key[4:-1] in stored.read_text() for key in keys)

    assert mayfly("key", "revoke", "k0").returncode == 0
    listed = {key["name"]: key for key in json.loads(mayfly("key", "list", "--json").stdout)}
    assert len(listed) == 8 and "revoked" in listed["k0"] and "sha256" not in listed["k1"]
    assert "max_memory: 1073741824" in mayfly("key", "list").stdout
    with Server(mayfly, {}, "--pool", "0", key=None) as server:
        assert [server.get("/v1/runs", key=key.strip()).status for key in keys[:2]] == [401, 200]

    before = stored.read_bytes()
    for words, cause in [("revoke k0", "no key"), ("create k1", "already"), ("create a/b", "a/b"),
                         ("create x --max-running 0", "above 0"), ("create x --approves ,", "''"),
                         ("create x --policy none.json", "none.json")]:
        assert_refused(mayfly("key", *words.split()), cause)
    assert stored.read_bytes() == before
    for text, cause in [('{"version": 2}', "later"), ("{", "line 1"),
                        (before.decode().replace("max_memory", "max_disk"), "max_disk")]:
        stored.write_text(text)
        assert_refused(mayfly("key", "create", "x"), "keys.json")
        assert_refused(mayfly("key", "list"), cause)
        assert stored.read_text() == text


def test_a_key_has_its_own_policy_runs_and_histories(mayfly):
    (mayfly.cwd / "own.json").write_text('{"version": 1}')
    ann, bob = create(mayfly, "ann"), create(mayfly, "bob")
    bare = create(mayfly, "bare", "--policy", "own.json")
    with serve(mayfly, sequences=[{"after": ["read"], "deny": ["send"]}]) as server:
        assert server.post("/v1/run", DRY, key=bare).status == 403
        assert server.get("/v1/tools", key=bare).json == {"tools": []}

        same = {"headers": {"Idempotency-Key": "same"}}
        read = server.post("/v1/tools/read", {"task": "t"}, key=ann, **same).json
        assert read["ok"] and server.audited(read["id"])["result"]["caller"]["key"] == "ann"
        url = "/v1/runs/" + read["id"]
        for method, target in ("GET", url), ("DELETE", url), ("POST", url + "/cancel"):
            assert server.request(method, target, key=bob).refusal == (404, "not_found")
        assert server.get("/v1/runs", key=bob).json == {"runs": []}
        assert server.get(url, key=ann).json == read

        send = {"task": "t", "dry_run": True}
        assert server.post("/v1/tools/send", send, key=ann).status == 403
        assert server.post("/v1/tools/send", send, key=bob, **same).status == 200
        local = mayfly("call", "send", "--policy", "policy.json", "--task", "t", "--dry-run")
        assert local.returncode == 0


def test_only_another_key_that_was_given_the_right_approves(mayfly):
    ann = create(mayfly, "ann", "--approves", "*")
    boss = create(mayfly, "boss", "--approves", "ann")
    others = create(mayfly, "bob"), create(mayfly, "chief", "--approves", "bob")
    with serve(mayfly, "--max-memory", "512M", "--queue", "0") as server:
        allowed, denied, local, dropped = (
            server.post("/v1/tools/pay", {"input": {"sum": n}}, key=ann) for n in range(4))
        assert (allowed.status, allowed.json["state"]) == (202, "awaiting_approval")
        answer = f"/v1/approvals/{allowed.json['id']}/allow"
        assert server.post(answer, key=ann).refusal == (403, "forbidden")
        for other in others:
            assert server.post(answer, key=other).refusal == (404, "not_found")
            assert server.get("/v1/approvals", key=other).json == {"approvals": []}
        shown = server.get("/v1/approvals", key=boss).json["approvals"]
        assert sorted(json.loads(each["input"])["sum"] for each in shown) == [0, 1, 2, 3]
        assert shown[0]["caller"]["key"] == "ann"

        assert server.post(answer, {"reason": "fine"}, key=boss).status == 204
        assert server.post(answer, key=boss).status == 404
        assert server.outcome(allowed, key=ann).json["output"] == {"sum": 0}
        assert server.audited(allowed.json["id"])["approval"]["by"]["key"] == "boss"
        server.post(f"/v1/approvals/{denied.json['id']}/deny", key=boss)
        assert mayfly("approvals", "deny", local.json["id"]).returncode == 0
        for pending in denied, local:
            assert server.outcome(pending, key=ann).refusal == (403, "approval_denied")
        server.post(dropped.json["url"] + "/cancel", key=ann)
        assert server.get("/v1/approvals", key=boss).json == {"approvals": []}


@pytest.mark.no_vm
def test_quotas_bind_only_their_key(mayfly):
    few = create(mayfly, "few", "--max-running", "1")
    small = create(mayfly, "small", "--max-memory", "600M")
    slow = create(mayfly, "slow", "--max-per-minute", "2")
    free = create(mayfly, "free")
    with serve(mayfly) as server:
        for key in few, small:
            waiting = server.post("/v1/tools/pay", key=key)
            assert server.post("/v1/tools/pay", key=key).refusal == (429, "quota_exceeded")
            assert server.post("/v1/tools/pay", key=free).status == 202
            server.post(waiting.json["url"] + "/cancel", key=key)
            assert server.post("/v1/tools/pay", key=key).status == 202
        assert [server.post("/v1/run", DRY, key=slow).status for _ in range(3)] == [200, 200, 429]


@pytest.mark.no_vm
def test_sighup_reloads_keys_and_policies(mayfly):
    old, gone = create(mayfly, "old"), create(mayfly, "gone")
    brief = create(mayfly, "brief", "--expires", "1ms")
    with serve(mayfly) as server:
        assert server.post("/v1/run", DRY, key=brief).status == 401
        waiting = server.post("/v1/tools/pay", key=gone)

        # A policy that is broken holds up no revocation, and leaves its keys as they were.
        server.write_policy({"comands": []})
        mayfly("key", "revoke", "gone", "--keys", "keys.json")
        assert "comands" in server.reload("reload_failed")["message"]
        new = create(mayfly, "gone")
        assert "comands" in wait_until(lambda: server.logged("reload_failed")[1:])[0]["message"]
        assert [server.post("/v1/run", DRY, key=key).status for key in (old, gone, new)] == [
            200, 401, 401]
        end = wait_until(lambda: server.audited(waiting.json["id"]).get("result"))
        assert end["error"]["code"] == "interrupted"

        server.write_policy({})
        server.reload()
        assert [server.post("/v1/run", DRY, key=key).status for key in (old, new)] == [403, 403]
        assert server.get(waiting.json["url"], key=new).status == 404
        (mayfly.cwd / "keys.json").write_text("")
        server.reload("reload_failed")
        assert server.get("/v1/runs", key=old).status == 200


def test_changes_to_keys_need_no_signal(mayfly):
    def statuses(*keys):
        return [server.post("/v1/run", DRY, key=key).status for key in keys]

    stored = mayfly.cwd / "keys.json"
    old, gone = create(mayfly, "old"), create(mayfly, "gone")
    with serve(mayfly) as server:
        waiting = server.post("/v1/tools/pay", key=gone)
        # A key that has not changed keeps its policy until SIGHUP.
        server.write_policy({})
        mayfly("key", "revoke", "gone", "--keys", "keys.json")
        new = create(mayfly, "new")
        wait_until(lambda: statuses(old, gone, new) == [200, 401, 403])
        end = wait_until(lambda: server.audited(waiting.json["id"]).get("result"))
        assert end["error"]["code"] == "interrupted"

        sound = stored.read_text()
        for count, damage in enumerate([lambda: stored.write_text(sound[:50]), stored.unlink]):
            damage()
            wait_until(lambda: server.logged("reload_failed")[count:])
            assert statuses(old, gone, new) == [200, 401, 403]
        stored.write_text("\ufeff" + sound, newline="\r\n")
        mayfly("key", "revoke", "old", "--keys", "keys.json")
        wait_until(lambda: statuses(old, gone, new) == [401, 401, 403])


def test_a_key_that_only_approves_needs_no_policy(mayfly):
    (mayfly.cwd / "own.json").write_text(json.dumps(
        {"version": 1, "engines": ENGINES, "images": ["default"], **POLICY}))
    ann = create(mayfly, "ann", "--policy", "own.json")
    boss = create(mayfly, "boss", "--approves", "ann")
    bare = WithoutPolicy(mayfly.home, mayfly.cwd)
    with Server(bare, {}, "--keys", "keys.json", "--pool", "0", key=None) as server:
        assert server.get("/v1/tools", key=boss).json == {"tools": []}
        for target, body in [("/v1/run", DRY), ("/v1/run", {"command": ["sh"]}),
                             ("/v1/tools/pay", {}), ("/sandboxes", {"templateID": "base"})]:
            assert server.post(target, body, key=boss).status == 403
        call = server.post("/v1/tools/pay", key=ann)
        assert server.post(f"/v1/approvals/{call.json['id']}/deny", key=boss).status == 204
        assert server.outcome(call, key=ann).refusal == (403, "approval_denied")


def test_a_pasted_key_is_the_clean_one(mayfly):
    key = "e2b_" + "7a" * 20
    with Server(mayfly, {}, "--pool", "0", key=f"\ufeff {key}\r\n") as server:
        for form in key, f" {key} ", f"{key}\t", f"\ufeff{key}", f"{key}\u00a0":
            for name, value in ("X-API-KEY", form), ("Authorization", f"Bearer {form}"):
                assert server.get("/v1/runs", headers={name: value.encode()},
                                  key=None).status == 200
        for wrong in key[:-1], f"{key} x", "\ufeff":
            assert server.get("/v1/runs", headers={"X-API-KEY": wrong.encode()},
                              key=None).status == 401


@pytest.mark.no_vm
def test_a_body_that_is_held_back_outlasts_no_revocation_or_policy(mayfly):
    def begin(target, body, key):
        """The server has checked the key, and asks for the body."""
        body = json.dumps(body).encode()
        connection = server.send("POST", target, None, key=key,
                                 headers={"Expect": "100-continue", "Content-Length": len(body)})
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100 ")
        return connection, body

    ann, gone = create(mayfly, "ann"), create(mayfly, "gone", "--approves", "ann")
    with serve(mayfly, "--client-timeout", "10m") as server:
        waiting = server.post("/v1/tools/pay", key=ann).json
        held = [begin("/v1/run", DRY, ann), begin("/v1/run", DRY, gone),
                begin(f"/v1/approvals/{waiting['id']}/allow", {}, gone),
                begin("/sandboxes", {"templateID": "base"}, gone),
                *(begin(f"/sandboxes/any/{verb}", {}, gone)
                  for verb in ("connect", "timeout", "pause", "fork", "snapshots"))]
        mayfly("key", "revoke", "gone", "--keys", "keys.json")
        server.write_policy({})
        server.reload()
        for connection, body in held:
            connection.send(body)
        assert [connection.getresponse().status for connection, _ in held] == [403] + [401] * 8
