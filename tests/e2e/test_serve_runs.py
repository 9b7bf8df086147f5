"""Streams, asynchronous runs, idempotency keys and webhooks."""

import base64
import contextlib
import hashlib
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import upstreams
from harness import PATIENCE, Mayfly, assert_refused, process_status, wait_until
from server import Server, check_schema

pytestmark = pytest.mark.once

SHELL = {"commands": ["sh"], "limits": {"timeout": "10m"}}
SIGNING_KEY = bytes(range(24))


class Receiver(upstreams.Web):
    def on_hook(self):
        """Redirects the first attempt, which must count as a failure, and takes the next."""
        self.reply(b"thanks", 307 if len(self.server.seen) == 1 else 200, Location="/elsewhere")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def receiver(folder):
    tls = upstreams.Authority(folder / "ca.pem").context("hooks.test", "untrusted.test")
    with upstreams.Server(Receiver, tls) as listening:
        yield listening


@pytest.fixture(scope="module")
def server(shared_home, folder, receiver):
    signed = {"secret_from_env": "SIGNING"}
    policy = SHELL | {
        "webhooks": [upstreams.pinned("hooks.test", receiver, ca_file="ca.pem", **signed),
                     upstreams.pinned("untrusted.test", receiver, **signed),
                     {"host": "localhost", "port": receiver.port, **signed}],
    }
    secret = f"\ufeff whsec_{base64.b64encode(SIGNING_KEY).decode()}\r\n"  # as it may be pasted
    with Server(Mayfly(shared_home, folder), policy, env={"SIGNING": secret}) as running:
        yield running


def open_stream(server, script):
    body = {"command": ["sh", "-c", script], "stream": True, "timeout": "10m"}
    return contextlib.closing(server.send("POST", "/v1/run", body))


def attempts(server, pending):
    return [each for each in server.logged("webhook") if each["id"] == pending.json["id"]]


def ending(server, run_id):
    return wait_until(lambda: server.audited(run_id).get("result"))


@pytest.mark.parametrize("kind", ["application/x-ndjson", "text/event-stream"])
def test_a_stream_is_exact(server, kind):
    reply = server.sh(r"printf '\303'; sleep 0.3; printf '\251'; seq 50000; printf '\377\303' >&2; "
                      "exit 4", {"Accept": kind}, stream=True)
    events = reply.events
    assert reply.headers.get_content_type() == kind
    assert (events[0]["event"], events[-1]["event"]) == ("accepted", "result")
    assert (events[-1]["result"]["id"], events[-1]["result"]["exit_code"]) == (events[0]["id"], 4)
    assert "".join(each["data"] for each in events if each["event"] == "stdout") == "é" + "".join(
        f"{number}\n" for number in range(1, 50001))
    assert b"".join(base64.b64decode(each["data_base64"])
                    for each in events if each["event"] == "stderr") == b"\xff\xc3"


def test_a_reader_that_stops_slows_only_its_task_and_one_that_leaves_ends_it(server):
    def resident():
        return int(process_status(server.process.pid)["RssAnon"].split()[0]) << 10

    before = resident()
    with open_stream(server, "exec yes") as connection:
        response = connection.getresponse()
        run_id = json.loads(response.readline())["id"]
        assert json.loads(response.readline())["data"].startswith("y")
        assert server.sh("echo other").json["stdout"] == "other\n"
        assert server.get(f"/v1/runs/{run_id}").json["state"] == "running"
        assert resident() < before + (16 << 20)
    end = ending(server, run_id)
    assert end["error"]["code"] == "interrupted" and end["stdout"]["size"] < 16 << 20


def test_a_client_that_leaves_cancels_its_run(server):
    def unfinished():
        return [run for run in server.get("/v1/runs").json["runs"] if run["state"] != "finished"]

    wait_until(lambda: not unfinished())
    with contextlib.closing(server.send("POST", "/v1/run", {"command": ["sh", "-c", "sleep 600"]})):
        [run] = wait_until(unfinished)
    assert ending(server, run["id"])["error"]["code"] == "interrupted"
    wait_until(lambda: server.get(run["url"]).status == 404)


def test_an_asynchronous_run_is_polled_cancelled_and_deleted(server):
    pending = server.sh("sleep 600", {"Prefer": "respond-async"})
    url = pending.json["url"]
    wait_until(lambda: server.get(url + "?wait=100ms").json["state"] == "running")
    assert server.get(url + "?wait=soon").status == 400
    assert server.post(url + "/cancel").json["state"] == "finished"
    result = server.get(url).json
    assert (result["id"], result["error"]["code"]) == (pending.json["id"], "interrupted")
    assert server.request("DELETE", url).status == 204
    assert server.get(url).refusal == (410, "result_dropped")


def test_one_idempotency_key_runs_once(server):
    def ask(script="cat /proc/sys/kernel/random/uuid"):
        return server.sh(script, {"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda _: ask(), range(4))) + [ask()]
    assert len({reply.body for reply in replies}) == 1 and replies[0].json["ok"]
    assert [reply.headers["Idempotent-Replayed"] for reply in replies].count("true") == 4
    assert server.audit.read_text().count('"event":"request"') == len(server.logged("run"))
    assert ask("true").refusal == (409, "conflict")
    server.request("DELETE", "/v1/runs/" + replies[0].json["id"])
    assert ask().refusal == (410, "result_dropped")


def test_a_run_with_an_idempotency_key_outlives_its_client(server):
    body, headers = {"command": ["sh", "-c", "sleep 1; echo kept"]}, {"Idempotency-Key": "left"}
    with contextlib.closing(server.send("POST", "/v1/run", body, headers)):
        wait_until(lambda: server.metric("mayfly_vms_running"))
    again = server.post("/v1/run", body, headers=headers)
    assert (again.json["stdout"], again.headers["Idempotent-Replayed"]) == ("kept\n", "true")


def test_a_webhook_is_signed_and_retried(server, receiver):
    pending = server.sh("echo done", webhook=f"https://HOOKS.test:{receiver.port}/hook?t=1")
    wait_until(lambda: [each["outcome"] for each in attempts(server, pending)]
               == ["retrying", "delivered"])
    assert len(receiver.seen) == 2
    for seen in receiver.seen:
        path, headers, body = seen["path"], seen["headers"], seen["body"]
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        signature = base64.b64encode(hmac.digest(SIGNING_KEY, signed, hashlib.sha256)).decode()
        assert (path, headers["webhook-signature"]) == ("/hook?t=1", "v1," + signature)
        assert abs(int(headers["webhook-timestamp"]) - time.time()) < PATIENCE
    notice = json.loads(body)
    check_schema({"$ref": "#/components/schemas/Notice"}, notice)
    assert notice["data"] == server.outcome(pending).json and notice["data"]["stdout"] == "done\n"
    assert headers["webhook-id"] == pending.json["id"]
    assert "webhooks[0]" in str(server.audited(pending.json["id"])["decision"]["grants"])


def test_a_webhook_goes_only_to_a_host_that_is_named_pinned_and_proven(server, receiver):
    port = receiver.port
    assert server.sh("true", webhook=f"http://localhost:{port}/").refusal == (400, "bad_request")
    assert server.sh("true", webhook=f"http://127.0.0.1:{port}/").refusal == (403, "denied")
    pending = server.sh("true", webhook=f"https://localhost:{port}/")
    [attempt] = wait_until(lambda: attempts(server, pending))
    assert attempt["outcome"] == "abandoned" and "private address" in attempt["message"]
    pending = server.sh("true", webhook=f"https://untrusted.test:{port}/")
    assert "certificate" in wait_until(lambda: attempts(server, pending))[0]["message"]
    for secret, words in ("", "is not set"), ("plain", "must be whsec_"):
        assert_refused(server.mayfly("serve", "--policy", "policy.json", "--listen", ":0",
                                     env={"MAYFLY_API_KEY": "k", "SIGNING": secret}),
                       "$SIGNING", words)


def test_results_make_way_and_records_expire(mayfly):
    def ask(server, key):
        return server.sh("true", {"Idempotency-Key": key}, dry_run=True)

    with Server(mayfly, SHELL, "--pool", "0", "--max-stored", "1") as server:
        assert [ask(server, key).status for key in "abba"] == [200, 200, 200, 410]
    with Server(mayfly, SHELL, "--pool", "0", "--retention", "100ms") as server:
        first = ask(server, "a").json["id"]
        wait_until(lambda: server.get(f"/v1/runs/{first}").status == 404)
        assert ask(server, "a").json["id"] != first


def test_a_pooled_vm_gets_egress_by_its_keys_policy(mayfly):
    with upstreams.Server(upstreams.Web) as web:
        with Server(mayfly, SHELL | {"egress": [upstreams.pinned("web.test", web)]}) as server:
            server.await_metric("mayfly_pool_ready", 1)
            result = server.sh(f"curl -sf web.test:{web.port} other.test:{web.port}").json
    assert (result["sandbox"]["start"], result["stdout"]) == ("pool", "ok")
    assert [denial["target"] for denial in result["denials"]] == [f"other.test:{web.port}"]
