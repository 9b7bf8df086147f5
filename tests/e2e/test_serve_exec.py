"""POST /v1/sandboxes/ID/exec: a run's request and answer, in a sandbox that is open."""

import base64
import contextlib
import json
import signal

import pytest

from harness import VMLESS, Mayfly, wait_until
from server import Server

pytestmark = pytest.mark.no_vm

POLICY = {"sessions": {"max": 4}, "limits": {"max_output": "2M"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    mayfly = Mayfly(tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("exec"), VMLESS)
    with Server(mayfly, POLICY, "--pool", "0") as running:
        assert running.post("/v1/sandboxes", {"name": "work", "env": {"A": "1"}}).status == 201
        yield running


def sh(server, script, headers=None, box="work", **fields):
    return server.post(f"/v1/sandboxes/{box}/exec", {"command": ["sh", "-c", script], **fields},
                       headers=headers)


def is_running(server, words):
    return sh(server, f"grep -qsa '{words}' /proc/[0-9]*/cmdline").json["ok"]


def test_a_command_takes_and_returns_what_a_run_does(server):
    result = sh(server, "cat in.txt - >out.txt; echo $A$B $PWD; echo bad >&2; exit 3", stdin="two",
                env={"B": "2"}, workdir="/tmp", files=[{"path": "in.txt", "content": "one"}],
                collect=["out.txt"]).json
    assert (result["exit_code"], result["stdout"], result["stderr"]) == (3, "12 /tmp\n", "bad\n")
    assert base64.b64decode(result["files"][0]["content_base64"]) == b"onetwo"
    assert result["id"] == server.get("/v1/sandboxes/work").json["id"] != result["run"]
    changes = sh(server, "rm in.txt; echo >new", workdir="/tmp", changes=".").json
    assert [file["path"] for file in changes["files"]] == ["./new"] and "in.txt" in str(changes)
    assert sh(server, "sleep 600", timeout="100ms").json["status"] == "timed_out"
    assert server.post("/v1/sandboxes/work/exec", {"command": ["nope"]}).refusal == (
        200, "command_not_found")
    records = [json.loads(line) for line in server.audit.read_text().splitlines()]
    assert {each["direction"] for each in records if each["event"] == "files"} == {"in", "out"}
    assert {each["caller"]["key"] for each in records} == {"default"}


def test_what_does_not_apply_or_is_not_granted_is_refused(server):
    assert sh(server, "true", memory="1G").refusal == (400, "bad_request")
    assert sh(server, "true", detach=True, collect=["a"]).refusal == (400, "bad_request")
    assert sh(server, "true", max_output="3M").refusal == (403, "denied")
    assert sh(server, "true", webhook="https://hooks.test/").refusal == (403, "denied")
    assert sh(server, "true", box="other").refusal == (404, "not_found")


def test_a_stream_that_is_left_ends_its_command_and_a_detached_one_runs_on(server):
    events = sh(server, "echo hi", stream=True).events
    assert [each["event"] for each in events] == ["accepted", "stdout", "result"]
    assert sh(server, "exec sleep 601", detach=True).json["ok"]
    body = {"command": ["sh", "-c", "echo; exec sleep 602"], "stream": True}
    with contextlib.closing(server.send("POST", "/v1/sandboxes/work/exec", body)) as connection:
        connection.getresponse().readline()
        wait_until(lambda: is_running(server, "sleep.60[2]"))
    wait_until(lambda: not is_running(server, "sleep.60[2]"))
    assert sh(server, "echo >/tmp/f", collect=["/tmp/f"]).json["ok"]
    assert is_running(server, "sleep.60[1]")


def test_a_retry_runs_once_even_after_a_crash_or_the_sandboxs_end(server):
    def ask():
        return sh(server, "echo >>count; wc -l <count", {"Idempotency-Key": "k"}, box="brief")

    server.post("/v1/sandboxes", {"name": "brief"})
    cut = sh(server, "sleep 600", **{"async": True})
    wait_until(lambda: server.get(cut.json["url"]).json["state"] == "running")
    assert ask().json["stdout"] == "1\n"
    server.restart(signal.SIGKILL)
    assert ask().json["stdout"] == "1\n"
    assert server.outcome(cut).refusal == (200, "interrupted")
    server.request("DELETE", "/v1/sandboxes/brief")
    assert ask().json["stdout"] == "1\n"


def test_commands_are_charged_for_the_output_that_they_have_not_what_they_may_have(vmless_mayfly):
    with Server(vmless_mayfly, {"sessions": {"max": 1}}, "--pool", "0") as server:
        server.post("/v1/sandboxes", {"name": "work"})
        for _ in range(50):
            assert sh(server, "sleep 600", collect=["a"], **{"async": True}).status == 202
        assert len(sh(server, "head -c 3000000 /dev/zero | tr '\\0' x").json["stdout"]) == 3000000
