"""Sessions belong to their supervisors: they outlive a server, and can end without it."""

import base64
import json
import os
import re
import signal
from pathlib import Path

import pytest
from e2b_api import Box, messages, read_message
from harness import Mayfly, descendants, is_running, wait_until
from server import Server
from soak import children
from upstreams import Authority, Web, pinned
from upstreams import Server as Upstream

pytestmark = pytest.mark.once

ONE = {"sessions": {"max": 1}}


def beside(mayfly, name):
    """The same state folder, with a working folder for another server."""
    (mayfly.cwd / name).mkdir()
    return Mayfly(mayfly.home, mayfly.cwd / name)


def listed(server):
    return [about["sandboxID"] for about in server.get("/v2/sandboxes").json]


def test_sessions_survive_kill_9_of_the_server(mayfly):
    order = {"timeout": 1200, "metadata": {"a": "b"}, "envVars": {"NAME": "a-private-value"}}
    retry = {"Idempotency-Key": "once"}
    with Server(mayfly, ONE, "--pool", 0) as first:
        box = Box(first, about=first.post("/sandboxes", order, headers=retry).json)
        box.cell("kept = 7")
        running = box.start("until [ -e go ]; do sleep 0.1; done; echo $NAME")
        pid = read_message(running)["event"]["start"]["pid"]
        watcher = box.files("CreateWatcher", path="/tmp").json
        processes = descendants(first.process.pid)
        first.leaves_sessions = True
    for path in (mayfly.home / "sandboxes" / box.id).glob("*.json"):
        assert "a-private-value" not in path.read_text()

    # Neither another key from the environment, nor another node, inherits it.
    for name, flags, key in ("key", (), "e2b_" + "0" * 40), ("node", ("--node", "n"), first.key):
        with Server(beside(mayfly, name), ONE, "--pool", 0, "--on-stop", "kill", *flags,
                    key=key) as other:
            assert (listed(other), other.metric("mayfly_sessions")) == ([], 0)
            assert other.get(box.path).status == 404
            assert other.get("/health", headers=box.headers).status == 502
            other.process.terminate()
            assert other.process.wait() == 0

    with Server(mayfly, ONE, "--pool", 0, "--max-memory", "128M", key=first.key) as server:
        box.server = server
        box.about["domain"] = "mayfly.localhost:" + server.url.rpartition(":")[2]
        token_only = {"X-Access-Token": box.about["envdAccessToken"]}
        assert server.get("/health", headers=token_only, key=None).status == 204
        assert server.get(box.path).json == box.about and listed(server) == [box.id]
        assert server.post("/sandboxes", order, headers=retry).json == box.about
        assert [server.metric(f"mayfly_{name}") for name in ("sessions", "vms_running")] == [1, 1]
        assert "sessions.max" in server.post("/sandboxes", {}).json["message"]
        assert box.files("GetWatcherEvents", **watcher).status == 404

        again = box.connect(pid)
        assert read_message(again)["event"]["start"]["pid"] == pid
        assert box.cell("open('go', 'w').close(); kept") == "7"
        data, end, _ = messages(again)
        assert base64.b64decode(data["data"]["stdout"]) == b"a-private-value\n"
        assert end["end"]["exitCode"] == 0

        assert server.request("DELETE", box.path).status == 204
        assert [server.metric(f"mayfly_{name}") for name in ("sessions", "vms_running")] == [0, 0]
        assert [(each["id"], each["status"]) for each in server.logged("session")][-1] == (
            box.id, "closed")
    wait_until(lambda: not any(map(is_running, processes)))
    assert mayfly("audit", "verify", server.audit).returncode == 0


def test_a_restart_ends_the_sessions_of_keys_that_have_gone(mayfly):
    key = mayfly("key", "create", "passing", "--keys", "keys.json").stdout.strip()
    with Server(mayfly, ONE, "--pool", 0, "--keys", "keys.json") as first:
        boxes = Box(first, key), Box(first)
        first.leaves_sessions = True
    assert mayfly("key", "revoke", "passing", "--keys", "keys.json").returncode == 0
    with Server(mayfly, ONE, "--pool", 0, "--keys", "keys.json") as server:
        assert server.key != first.key
        wait_until(lambda: server.stored_sessions() == [])
    assert [box.audited("close")[0]["reason"] for box in boxes] == ["revoked"] * 2


def test_servers_that_share_a_state_folder_end_only_their_own(mayfly):
    kills = "--pool", 0, "--on-stop", "kill"
    with Server(mayfly, ONE, "--pool", 0) as first:
        box = Box(first)
        with Server(beside(mayfly, "second"), ONE, *kills, key=first.key) as second:
            assert Box(second, about=box.about).sh("echo shared") == "shared\n"
            assert (listed(second), second.metric("mayfly_sessions")) == ([box.id], 0)
            second.process.terminate()
            assert second.process.wait() == 0
        assert box.sh("echo still here") == "still here\n"
        first.leaves_sessions = True
    with Server(mayfly, ONE, *kills, key=first.key) as heir:
        heir.process.terminate()
        assert heir.process.wait() == 0
    assert [each["reason"] for each in box.audited("close")] == ["shutdown"]


def test_a_session_can_end_without_the_server(mayfly):
    def count_descriptors():
        return len(os.listdir(f"/proc/{server.process.pid}/fd"))

    with Server(mayfly.forbidding("hiding"), ONE, "--pool", 0) as server:
        at_rest = count_descriptors()
        killed = Box(server)
        assert killed.files("CreateWatcher", path="/tmp").status == 200
        assert mayfly("kill", killed.id).returncode == 0
        server.await_metric("mayfly_sessions", 0)

        crashed = Box(server)
        processes = descendants(server.process.pid)
        [supervisor] = children(server.process.pid)
        os.kill(supervisor, signal.SIGKILL)
        server.await_metric("mayfly_sessions", 0)

        assert (server.metric("mayfly_vms_running"), listed(server)) == (0, [])
        for box, reason in (killed, "killed"), (crashed, "crashed"):
            assert [each["reason"] for each in box.audited("close")] == [reason]
            assert (server.get(box.path).status, box.request("GET", "/health").status) == (404, 502)
        assert [each["status"] for each in server.logged("session")] == ["closed", "error"]
        assert children(server.process.pid) == []
        wait_until(lambda: not any(map(is_running, processes)))
        wait_until(lambda: count_descriptors() <= at_rest)


def read_memory(pid):
    """A process's environment, and all that it can write to."""
    pieces = [Path(f"/proc/{pid}/environ").read_bytes()]
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        maps = Path(f"/proc/{pid}/maps").read_text()
        for start, end in re.findall(r"^(\w+)-(\w+) rw", maps, re.MULTILINE):
            size = int(end, 16) - int(start, 16)
            pieces.append(os.pread(memory.fileno(), size, int(start, 16)))
    return b"".join(pieces)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can read a supervisor's memory")
def test_a_supervisor_holds_no_api_key_and_nothing_of_another_tenant(mayfly):
    env = {"OWN": "the-own-secret", "THEIRS": "the-other-secret", "MORE": "the-operator's-own"}
    tls = Authority(mayfly.cwd / "ca.pem").context("api.test")
    with Upstream(Web, tls) as api:
        def policy(variable):
            return {**ONE, "secrets": {"api": {"from_env": variable}},
                    "egress": [pinned("api.test", api, secret="api", ca_file="ca.pem")]}

        (mayfly.cwd / "policy.json").write_text('{"version": 1}')
        (mayfly.cwd / "other.json").write_text(json.dumps(
            {"version": 1, "extends": "policy.json", "secrets": {"more": {"from_env": "THEIRS"}}}))
        key = mayfly("key", "create", "other", "--keys", "keys.json", "--policy", "other.json")
        key = key.stdout.strip()
        with Server(mayfly, policy("OWN"), "--keys", "keys.json", "--pool", 0, env=env) as server:
            foreign = Box(server, key, envVars={"NAME": "the-other-variable"})
            [theirs] = children(server.process.pid)
            box = Box(server, envVars={"NAME": "the-own-variable"})
            assert box.sh(f"curl -sS https://api.test:{api.port}/") == "ok"
            [ours] = set(children(server.process.pid)) - {theirs}
            held = read_memory(ours)
    assert b"the-own-variable" in held
    for secret in (server.key, key, *env.values(), "the-other-variable",
                   foreign.about["envdAccessToken"], box.about["envdAccessToken"]):
        assert secret.encode() not in held
