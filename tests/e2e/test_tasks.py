"""A task's history outlasts restarts and failed writes, until `mayfly task forget`."""

import json
import os
import re
import subprocess

import pytest
from faults import WRITE_FAULTS, Faulty
from harness import assert_refused
from policies import Governed, assert_denied, tool
from server import Server

pytestmark = pytest.mark.no_vm

RULES = {"tools": {"read-mail": tool("true"), "pay": tool("true")},
         "sequences": [{"after": "read-mail", "deny": "pay"}]}
STATELESS = {"io.modelcontextprotocol/protocolVersion": "2026-07-28",
             "io.modelcontextprotocol/clientCapabilities": {}}


@pytest.fixture
def governed(fresh_mayfly, tmp_path, monkeypatch):
    """A call joins the history before its VM starts, so none need start: mke2fs is made to fail."""
    (tmp_path / "mke2fs").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return Governed(fresh_mayfly, **RULES)


def tasks(governed):
    return json.loads(governed("task", "list", "--json").stdout)


def mcp_call(governed, name, *options):
    """The text of one call's answer, from a server that is started for it."""
    with governed.popen("mcp", *options, stdin=subprocess.PIPE) as server:
        print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call",
                          "params": {"name": name, "_meta": STATELESS}}),
              file=server.stdin, flush=True)
        answer = json.loads(server.stdout.readline())
    return "".join(block["text"] for block in answer["result"]["content"])


def test_a_rule_outlasts_the_mcp_server_until_its_task_is_forgotten(governed, tmp_path):
    policy, link = tmp_path / "policy.json", tmp_path / "current.json"
    link.symlink_to(policy)
    mcp_call(governed, "read-mail", "--policy", link)
    policy.write_text(policy.read_text() + "// edited")
    (tmp_path / "next.json").write_text(policy.read_text())
    link.unlink()
    link.symlink_to("next.json")
    [task] = {re.search(r"sequences\[0\].*'mayfly task forget (mcp-\w+)'",
                        mcp_call(governed, "pay", "--policy", path))[1]
              for path in (policy, "./inbox/../policy.json", link)}
    assert [(each["task"], each["key"], each["calls"]) for each in tasks(governed)] == [
        (task, None, {"read-mail": 1})]
    assert task in governed("task", "list").stdout

    assert_refused(governed("task", "forget", task, "--audit", "/proc/none/log"), task)
    assert_denied(governed.call("pay", "--task", task), "sequences[0]")
    assert governed("task", "forget", task).stdout == f"forgot {task}\n"
    assert "sequences" not in mcp_call(governed, "pay")
    [event] = governed.events("task_forgotten")
    assert (event["task"], event["calls"]) == (task, {"read-mail": 1}) and "uid" in event["caller"]
    assert governed("audit", "verify").returncode == 0
    assert governed("audit", "show", "--task", task, "--event", "task_forgotten").stdout
    assert_refused(governed("task", "forget", "absent"), "no history")


def test_forgetting_is_recorded_in_a_keyed_log(governed, tmp_path):
    governed.call("read-mail", "--task", "t")
    (tmp_path / "chain.key").write_text("k" * 64)
    (tmp_path / "chain.key").chmod(0o600)
    keyed = "--audit", "keyed.jsonl", "--audit-key", "chain.key"
    assert governed("task", "forget", "t", *keyed).returncode == 0
    assert (tmp_path / "keyed.jsonl").read_text().count('"key":') == 1
    assert json.loads(governed("audit", "show", "--json", *keyed).stdout)["key_name"] is None


def test_a_damaged_history_can_be_forgotten(governed):
    task = "it's $(odd)"
    governed.call("read-mail", "--task", task)
    assert "'mayfly task forget ID'" in governed.call("pay", "--task", task)["error"]["message"]
    [file] = (governed.mayfly.home / "tasks").glob("?" * 64)
    file.write_text("")
    assert "task forget" in governed.call("pay", "--task", task, "--dry-run")["error"]["message"]
    assert governed("task", "forget", task).returncode == 0
    assert governed.call("pay", "--task", task, "--dry-run")["ok"]


def test_forgetting_one_keys_task_leaves_anothers(vmless_mayfly):
    governed = Governed(vmless_mayfly, **RULES)
    keys = {name: governed("key", "create", name).stdout.strip() for name in "abc"}
    with Server(governed.mayfly, RULES, "--pool", "0", key=None) as server:
        def pay(name):
            return server.post("/v1/tools/pay", {"task": "t", "dry_run": True}, key=keys[name])

        for key in keys.values():
            server.post("/v1/tools/read-mail", {"task": "t"}, key=key)
        assert_refused(governed("task", "forget", "t"), "3 API keys", "--key")
        assert_refused(governed("task", "forget", "t", "--key", "d"), "no history")
        command = re.search(r"'mayfly (task forget .*)'", pay("a").json["error"]["message"])[1]
        for words, statuses in [(command, [200, 403, 403]),
                                ("task forget t --key b", [200, 200, 403]),
                                ("task forget t", [200, 200, 200])]:
            assert governed(*words.split()).returncode == 0
            assert [pay(name).status for name in keys] == statuses


@pytest.mark.parametrize("fault", WRITE_FAULTS)
def test_a_failed_write_loses_no_history_and_runs_no_unrecorded_call(governed, fault):
    def call(nth, name, task):
        faulty = Faulty(governed.mayfly, f"{governed.mayfly.home}/tasks/*", fault, nth)
        done = faulty("call", name, "--task", task, env=governed.env)
        return json.loads(done.stdout or "{}"), faulty

    def is_denied(task):
        return governed.call("pay", "--task", task, "--dry-run")["status"] == "denied"

    governed.call("read-mail", "--task", "old")
    _, counted = call(0, "read-mail", "old")
    assert counted.calls
    for nth in range(1, len(counted.calls) + 1):
        result, _ = call(nth, "read-mail", f"new-{nth}")
        assert is_denied(f"new-{nth}") or "history" in result["error"]["message"]
        assert call(nth, "pay", "old")[0]["status"] in ("denied", "error") and is_denied("old")
