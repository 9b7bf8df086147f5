"""Runs, idempotency keys, approvals and webhooks, across a restart of the server."""

import base64
import contextlib
import json
import signal
import sqlite3
import urllib.request

import pytest

import upstreams
from harness import wait_until
from policies import tool
from server import Server

pytestmark = pytest.mark.no_vm

POLICY = {
    "commands": ["sh"], "limits": {"timeout": "10m"},
    "tools": {"pay": tool("cat", approval=True), "read": tool("cat")},
}
ONE_AT_A_TIME = ("--max-memory", "512M", "--drain-timeout", "100ms")
UNIQUE = "cat /proc/sys/kernel/random/uuid"
STOPS = pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])


def serve(mayfly, *flags, env=None, **policy):
    return Server(mayfly, POLICY | policy, "--pool", "0", *flags, env=env)


def events(server, run_id):
    records = map(json.loads, server.audit.read_bytes().splitlines())
    return [record["event"] for record in records if record.get("id") == run_id]


def await_state(server, pending, state):
    wait_until(lambda: server.get(pending.json["url"]).json.get("state") == state)


def fill_memory(server, **fields):
    running = server.sh("sleep 600", {"Prefer": "respond-async"}, timeout="10m", **fields)
    await_state(server, running, "running")
    return running


@STOPS
def test_a_retry_gets_the_stored_result(vmless_mayfly, stop):
    def ask(script=f"{UNIQUE}; head -c 700000 /dev/zero | tr '\\0' x"):
        return server.sh(script, {"Idempotency-Key": "pay-17"})

    with serve(vmless_mayfly) as server:
        first = ask()
        server.restart(stop)
        again = ask()
        assert (again.body, again.headers["Idempotent-Replayed"]) == (first.body, "true")
        assert len(first.json["stdout"]) == 700037
        assert server.get(f"/v1/runs/{first.json['id']}").body == first.body
        assert [run["id"] for run in server.get("/v1/runs").json["runs"]] == [first.json["id"]]
        assert ask("true").refusal == (409, "conflict")
        assert server.audit.read_text().count('"event":"start"') == 1


@STOPS
def test_a_queued_run_is_carried_out_and_a_started_one_is_not_repeated(vmless_mayfly, stop):
    content = bytes(range(256)) * 2048 + b"tail"
    form = b"".join([
        b'--b\r\nContent-Disposition: form-data; name="f"; filename="in.bin"\r\n\r\n', content,
        b'\r\n--b\r\nContent-Disposition: form-data; name="command"\r\n\r\n',
        b'["sh", "-c", "cat in.bin - >out.bin"]',
        b'\r\n--b\r\nContent-Disposition: form-data; name="stdin"\r\n\r\n\xff\0\xfe',
        b'\r\n--b\r\nContent-Disposition: form-data; name="collect"\r\n\r\nout.bin\r\n--b--\r\n'])
    with serve(vmless_mayfly, *ONE_AT_A_TIME) as server:
        running = fill_memory(server)
        queued = server.post("/v1/run", form, headers={
            "Content-Type": "multipart/form-data; boundary=b", "Prefer": "respond-async"})
        exact = server.post("/v1/tools/read",
                            b'{"async": true, "input": [1.10, 12345678901234567890]}')
        server.restart(stop)
        assert server.outcome(running).refusal == (200, "interrupted")
        [file] = server.outcome(queued).json["files"]
        assert base64.b64decode(file["content_base64"]) == content + b"\xff\0\xfe"
        assert b'"output":[1.10,12345678901234567890]' in server.outcome(exact).body
        for run in running, queued, exact:
            wait_until(lambda: "result" in events(server, run.json["id"]))
            assert [events(server, run.json["id"]).count(name) for name in ("start", "result")] == [
                1, 1]
    assert vmless_mayfly("audit", "verify", "--audit", server.audit).returncode == 0


def test_a_waiting_client_is_told_to_retry_and_the_drain_does_not_wait(vmless_mayfly):
    body, headers = {"command": ["sh", "-c", UNIQUE]}, {"Idempotency-Key": "k"}
    with serve(vmless_mayfly, "--max-memory", "512M", "--drain-timeout", "1h",
               sessions={"max": 1}) as server:
        box = server.post("/v1/sandboxes", {}).json["id"]
        server.post(f"/v1/sandboxes/{box}/exec", {"command": ["sh", "-c", "true"]})
        with contextlib.closing(server.send("POST", "/v1/run", body, headers)) as waiting:
            [run] = wait_until(lambda: server.get("/v1/runs").json["runs"])
            server.restart()
            assert waiting.getresponse().status == 503
        server.request("DELETE", f"/v1/sandboxes/{box}")
        assert server.post("/v1/run", body, headers=headers).json["id"] == run["id"]


@STOPS
def test_an_approval_waits_on_and_can_be_answered_while_no_server_runs(vmless_mayfly, stop):
    def waiting():
        return {each["id"]: each for each in json.loads(
            vmless_mayfly("approvals", "list", "--json").stdout)}

    with serve(vmless_mayfly, "--drain-timeout", "1h") as server:
        early, late, refused = (server.post("/v1/tools/pay", {"input": n}) for n in range(3))
        before = waiting()
        server.stop(stop)
        assert waiting() == before and len(before) == 3
        assert vmless_mayfly("approvals", "allow", early.json["id"]).returncode == 0
        assert vmless_mayfly("approvals", "deny", refused.json["id"]).returncode == 0
        server.start()
        assert server.outcome(early).json["output"] == 0
        assert server.outcome(refused).refusal == (403, "approval_denied")
        await_state(server, late, "awaiting_approval")
        assert server.get("/v1/approvals").json["approvals"] == [before[late.json["id"]]]
        vmless_mayfly("approvals", "allow", late.json["id"])
        assert server.outcome(late).json["output"] == 1
    assert not list((vmless_mayfly.home / "approvals").iterdir())


def test_an_answer_covers_only_what_was_shown(vmless_mayfly):
    with serve(vmless_mayfly, *ONE_AT_A_TIME) as server:
        fill_memory(server)
        same = server.post("/v1/tools/pay", {"input": 1})
        vmless_mayfly("approvals", "allow", same.json["id"])
        await_state(server, same, "queued")
        server.restart(signal.SIGKILL)
        assert server.outcome(same).json["output"] == 1

        changed = server.post("/v1/tools/pay", {"input": 2})
        server.stop(signal.SIGKILL)
        vmless_mayfly("approvals", "allow", changed.json["id"])
        server.write_policy(POLICY | {"tools": {"pay": tool("echo 1000", approval=True)}})
        server.start()
        [asked] = wait_until(lambda: server.get("/v1/approvals").json["approvals"])
        assert asked["id"] == changed.json["id"] and "echo 1000" in str(asked["command"])
        assert "start" not in events(server, changed.json["id"])


@pytest.mark.parametrize("changes_file", [False, True])
def test_an_approval_that_a_sequence_asked_for_is_checked_again(vmless_mayfly, changes_file):
    script = vmless_mayfly.cwd / "send.sh"
    script.write_text("cat")
    rules = {"tools": {"read": tool("cat"), "send": tool("cat", files=["send.sh"])},
             "sequences": [{"after": "read", "approve": "send"}]}
    with serve(vmless_mayfly, *ONE_AT_A_TIME, **rules) as server:
        server.post("/v1/tools/read", {"task": "t"})
        fill_memory(server, task="t")
        call = server.post("/v1/tools/send", {"task": "t", "input": 1})
        vmless_mayfly("approvals", "allow", call.json["id"])
        await_state(server, call, "queued")
        server.stop(signal.SIGKILL)
        script.write_text("echo 2" if changes_file else "cat")
        server.start()
        if changes_file:
            wait_until(lambda: server.get("/v1/approvals").json["approvals"])
        else:
            assert server.outcome(call).json["output"] == 1


def test_a_stored_run_that_no_longer_fits_fails_and_holds_up_nobody(vmless_mayfly):
    with serve(vmless_mayfly, *ONE_AT_A_TIME) as first:
        fill_memory(first)
        large = first.sh("true", **{"async": True})
    with Server(vmless_mayfly, POLICY, "--pool", "0", "--max-memory", "256M",
                key=first.key) as server:
        assert server.outcome(large).refusal == (400, "bad_request")
        assert server.sh("true", memory="128M").json["ok"]


@pytest.mark.parametrize("changes_policy", [False, True])
def test_a_task_counts_a_resumed_call_once(vmless_mayfly, changes_policy):
    limited = {"tools": {"read": tool("cat", max_calls=2)}}
    call = {"task": "t", "input": 1, "async": True}
    with serve(vmless_mayfly, *ONE_AT_A_TIME, **limited) as server:
        fill_memory(server)
        queued = [server.post("/v1/tools/read", call) for _ in range(2)]
        if changes_policy:
            server.write_policy(POLICY | limited | {"commands": ["sh", "ls"]})
        server.restart(signal.SIGKILL)
        assert [server.outcome(each).status for each in queued] == [200, 200]
        assert server.post("/v1/tools/read", call).status == 403
    assert json.loads(vmless_mayfly("task", "list", "--json").stdout)[0]["calls"] == {"read": 2}


def test_a_new_policy_binds_a_stored_run(vmless_mayfly):
    with serve(vmless_mayfly, *ONE_AT_A_TIME) as server:
        fill_memory(server)
        queued = server.sh("true", **{"async": True})
        server.write_policy({"commands": ["ls"]})
        server.restart(signal.SIGKILL)
        assert server.outcome(queued).refusal == (403, "denied")


def test_what_did_not_run_has_spent_nothing_and_what_was_accepted_runs(vmless_mayfly):
    def ask():
        return server.post("/v1/tools/read", {"task": "t"}, headers={"Idempotency-Key": "k"})

    with serve(vmless_mayfly, *ONE_AT_A_TIME, "--queue-timeout", "100ms",
               tools={"read": tool("cat", max_calls=1)}) as server:
        running = fill_memory(server)
        accepted = server.sh("true", **{"async": True})
        assert [ask().refusal for _ in range(3)] == [(429, "overloaded")] * 3
        server.post(running.json["url"] + "/cancel")
        assert server.outcome(accepted).json["ok"] and ask().status == 200


@STOPS
def test_a_webhook_is_retried_by_the_next_server(vmless_mayfly, stop):
    class Receiver(upstreams.Web):
        status = 500

        def on_hook(self):
            self.reply(b"", Receiver.status)

    signed = {"secret_from_env": "SIGNING"}
    secret = {"SIGNING": "whsec_" + base64.b64encode(bytes(24)).decode()}
    with upstreams.Server(Receiver) as receiver, serve(
            vmless_mayfly, "--max-stored", "1M", "--drain-timeout", "100ms", env=secret,
            webhooks=[upstreams.pinned("hooks.test", receiver, **signed)]) as server:
        url = f"http://hooks.test:{receiver.port}/hook"
        done, cut = server.sh(UNIQUE, webhook=url), fill_memory(server, webhook=url)
        result = server.outcome(done).json
        wait_until(lambda: server.logged("webhook"))
        assert server.request("DELETE", done.json["url"]).status == 204
        server.stop(stop)
        Receiver.status, receiver.seen[:] = 200, []
        server.start()
        wait_until(lambda: len(receiver.seen) == 2)
        sent = {each["headers"]["webhook-id"]: json.loads(each["body"]) for each in receiver.seen}
        assert sent[done.json["id"]]["data"] == result
        assert sent[cut.json["id"]]["data"]["error"]["code"] == "interrupted"


def test_a_second_server_follows_cancels_and_takes_over(vmless_mayfly, tmp_path):
    other = type(vmless_mayfly)(vmless_mayfly.home, tmp_path / "other", vmless_mayfly.program)
    other.cwd.mkdir()
    body, headers = {"command": ["sh", "-c", UNIQUE], "async": True}, {"Idempotency-Key": "k"}
    with serve(vmless_mayfly, *ONE_AT_A_TIME) as first, Server(
            other, POLICY, "--pool", "0", key=first.key) as second:
        fill_memory(first)
        queued, unwanted = first.post("/v1/run", body, headers=headers), first.post("/v1/run", body)
        assert second.post("/v1/run", body, headers=headers).json["id"] == queued.json["id"]
        assert second.post(unwanted.headers["Location"] + "/cancel").json["state"] == "finished"
        assert second.outcome(unwanted).json["status"] == "cancelled"
        assert second.get(queued.headers["Location"]).json["state"] == "queued"
        first.stop(signal.SIGKILL)
        assert second.outcome(queued).json["ok"]


def test_only_what_was_asked_for_is_on_disk_and_only_for_its_key(vmless_mayfly):
    def on_disk():
        return b"".join(path.read_bytes() for path in folder.iterdir())

    folder = vmless_mayfly.home / "runs"
    with serve(vmless_mayfly) as server:
        assert server.sh("echo $V", env={"V": "fleeting"}).json["ok"]
        stored = server.sh("echo kept", {"Idempotency-Key": "k"}).json["id"]
        assert b"kept" in on_disk() and b"fleeting" not in on_disk()
        assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    with serve(vmless_mayfly) as stranger:
        assert stranger.get(f"/v1/runs/{stored}").status == 404


def test_a_store_from_a_later_release_is_refused_and_left_alone(vmless_mayfly):
    with serve(vmless_mayfly) as server:
        stored = server.sh("true", {"Idempotency-Key": "k"}).json["id"]
        server.stop()
        [path] = vmless_mayfly.home.glob("runs/*.db")
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 2")
            server.start()
            reply = server.sh("true", {"Idempotency-Key": "k"})
            assert reply.status == 500 and "a later mayfly" in reply.json["error"]["message"]
            assert database.execute("SELECT id FROM runs").fetchall() == [(stored,)]
        assert server.sh("true").json["ok"]


def test_a_cancelled_run_has_its_own_status_and_the_log_says_who(vmless_mayfly):
    with serve(vmless_mayfly, *ONE_AT_A_TIME) as server:
        running, killed = fill_memory(server), server.sh("sleep 600", **{"async": True})
        queued, unapproved = server.sh("true", **{"async": True}), server.post("/v1/tools/pay")
        for run, status in (queued, 409), (unapproved, 409), (running, 200):
            server.post(run.json["url"] + "/cancel")
            reply = server.outcome(run)
            assert (reply.json["status"], *reply.refusal) == ("cancelled", status, "interrupted")
            assert server.audited(run.json["id"])["result"]["by"]["key"] == "default"
        await_state(server, killed, "running")
        assert vmless_mayfly("kill", killed.json["id"]).returncode == 0
        assert server.outcome(killed).json["status"] == "cancelled"
        assert "uid" in server.audited(killed.json["id"])["result"]["by"]
        assert server.metric('mayfly_runs_total{status="cancelled"}') == 4
        assert server.metric('mayfly_runs_total{status="error"}') == 0


def test_the_url_of_a_pending_run_can_be_fetched_as_it_is(vmless_mayfly):
    with serve(vmless_mayfly) as server:
        pending = server.sh("echo hi", **{"async": True}).json
        request = urllib.request.Request(pending["url"] + "?wait=5m",
                                         headers={"X-API-KEY": server.key})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            assert json.load(reply)["stdout"] == "hi\n"
        proxied = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "api.example.org, inner"}
        [listed] = server.get("/v1/runs", headers=proxied).json["runs"]
        assert listed["url"] == f"https://api.example.org/v1/runs/{pending['id']}"


def test_a_tool_gets_500_if_the_audit_log_cannot_be_written(vmless_mayfly):
    def ask():
        return server.post("/v1/tools/read", {"input": 1}, headers={"Idempotency-Key": "k"})

    with serve(vmless_mayfly) as server:
        server.audit.unlink(missing_ok=True)
        server.audit.mkdir()
        assert ask().refusal == (500, "audit_error")
        server.audit.rmdir()
        assert ask().json["output"] == 1


def test_the_output_of_a_running_command_can_be_read(vmless_mayfly):
    def logs(run):
        return server.get(f"/v1/runs/{run.json['id']}/logs")

    with serve(vmless_mayfly) as server:
        run = server.sh("seq 100000; echo oops >&2; sleep 600", **{"async": True})
        wait_until(lambda: logs(run).json["stderr"])
        wait_until(lambda: logs(run).json["stdout"].endswith("100000\n"))
        seen = logs(run).json
        assert (seen["state"], len(seen["stdout"]), seen["stderr"]) == ("running", 65536, "oops\n")
        assert (seen["stdout_truncated"], seen["stderr_truncated"]) == (True, False)
        server.post(run.json["url"] + "/cancel")
        assert logs(run).json["stdout"].startswith("1\n2\n")
        assert logs(server.post("/v1/tools/pay")).refusal == (403, "forbidden")
