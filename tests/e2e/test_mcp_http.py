"""MCP's Streamable HTTP on `mayfly serve`, request by request."""

import base64
import contextlib
import json
import signal
import sqlite3

import pytest
from harness import wait_until
from mcp_clients import assert_error, text
from policies import tool
from server import Server
from test_mcp_sandbox import running, stdout
from test_mcp_wire import STATELESS, hello, request
from test_serve_keys import create

pytestmark = pytest.mark.no_vm

ACCEPT = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
POLICY = {
    "commands": ["sh"], "sessions": {}, "limits": {"timeout": "20m"},
    "inputs": ["inbox"], "outputs": ["reports"],
    "tools": {"mail": tool("true"), "send": tool("true"), "pay": tool("cat", approval=True),
              "fail": tool("printf 'hid%s' den >&2; exit 1"),
              "copy": tool("cp in/a.txt b.txt; echo {}", accepts=["*.txt"], returns=["b.txt"],
                           requires=["a.*"], output_schema={"type": "object"})},
    "sequences": [{"after": "mail", "deny": ["send", "@run"]}],
}
SLEEP = {"command": ["sh", "-c", "sleep 900"], "timeout": "20m"}


class Caller:
    """With a `version` it has a session. Without, each request names the newest version."""

    def __init__(self, server, who="ann", version="2025-11-25", query=""):
        self.server, self.key, self.target = server, server.keys[who], "/mcp" + query
        self.version, self.headers = version, ACCEPT
        if version:
            reply = self.post(hello(version))
            assert reply.json["result"]["protocolVersion"] == version
            self.headers = {**ACCEPT, "Mcp-Session-Id": reply.headers["Mcp-Session-Id"],
                            "MCP-Protocol-Version": version}

    def post(self, message, headers=None, how="request"):
        headers = {name: value for name, value in {**self.headers, **(headers or {})}.items()
                   if value}
        body = message if isinstance(message, bytes) else json.dumps(message).encode()
        return getattr(self.server, how)("POST", self.target, body, headers, key=self.key)

    def ask(self, method, headers=None, how="request", meta=None, **params):
        named = {} if self.version else {"MCP-Protocol-Version": "2026-07-28",
                                         "Mcp-Method": method, "Mcp-Name": params.get("name")}
        meta = {**({} if self.version else STATELESS["_meta"]), **(meta or {})}
        return self.post(request(1, method, _meta=meta, **params), named | (headers or {}), how)

    def call(self, name, **arguments):
        return self.ask("tools/call", name=name, arguments=arguments).json["result"]

    def start(self, name, meta=None, **arguments):
        return self.ask("tools/call", how="send", meta=meta, name=name, arguments=arguments)

    def await_run(self, state):
        return wait_until(lambda: [each["id"] for each in self.server.get(
            "/v1/runs", key=self.key).json["runs"] if each["state"] == state])[0]

    def delete(self):
        return self.server.request("DELETE", "/mcp", headers=self.headers, key=self.key).status


def result_of(connection):
    return json.loads(connection.getresponse().read())["result"]


@pytest.fixture
def server(vmless_mayfly):
    for name in "inbox", "reports":
        (vmless_mayfly.cwd / name).mkdir()
    keys = {name: create(vmless_mayfly, name, *flags) for name, flags in [
        ("ann", []), ("bob", ["--max-running", "1"]), ("boss", ["--approves", "ann"])]}
    with Server(vmless_mayfly, POLICY, "--keys", "keys.json", "--pool", 0, key=None) as started:
        started.keys, started.checks = keys, False
        yield started


def test_what_the_transport_refuses(server):
    ann, new = Caller(server), Caller(server, version=None)
    ping = request(1, "ping")
    assert server.post("/mcp", ping, headers=ann.headers).status == 401
    assert server.get("/mcp", key=ann.key).status == 405
    assert ann.post({"jsonrpc": "2.0", "method": "notifications/initialized"}).status == 202
    for headers, status in [
        ({}, 200), ({"MCP-Protocol-Version": None}, 200), ({"MCP-Protocol-Version": "1999"}, 400),
        ({"Mcp-Session-Id": None}, 400), ({"Mcp-Session-Id": "0" * 32}, 404),
        ({"Mcp-Session-Id": "/x" * 99}, 404), ({"Content-Type": "text/plain"}, 415),
        ({"Origin": "http://localhost:6274"}, 200), ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost.evil.test"}, 403), ({"Idempotency-Key": "a"}, 400),
        ({"Origin": "http://evil.test", "Host": "evil.test"}, 403),
    ]:
        reply = ann.post(ping, headers)
        assert (reply.status, "error" in reply.json) == (status, status != 200), headers
    for body, status, code in [(b"{", 400, -32700), (b"", 400, -32700), (b"7", 400, -32600),
                               (b"null", 400, -32600), ([ping], 400, -32600),
                               (request(1, "x"), 200, -32601), (b" " * (18 << 20), 413, -32600)]:
        reply = ann.post(body)
        assert (reply.status, reply.json["error"]["code"]) == (status, code)
    for query in "?sandbox=", "?sandbox=a/b", "?task=", "?sandobx=a":
        assert Caller(server, version=None, query=query).ask("tools/list").status == 400

    found = new.ask("server/discover")
    assert "Mcp-Session-Id" not in found.headers and "tools" in found.json["result"]["capabilities"]
    assert new.ask("tools/call", {"Mcp-Name": "=?base64?c2VuZA==?="}, name="send").status == 200
    future = {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
    for reply, status, code in [
        (new.ask("tools/call", {"Mcp-Name": "send"}, name="mail"), 400, -32020),
        (new.ask("tools/list", {"Mcp-Method": None}), 400, -32020),
        (new.ask("tools/list", {"mcp-method": "tools/call"}), 400, -32020),
        (new.ask("tools/list", {"MCP-Protocol-Version": "2025-11-25"}), 400, -32020),
        (new.ask("tools/list", {"MCP-Protocol-Version": "2099-01-01"}, meta=future), 400, -32022),
        (new.post(request(1, "tools/list"), {"MCP-Protocol-Version": "2026-07-28"}), 400, -32602),
        (new.ask("prompts/list"), 404, -32601), (new.ask("tools/call", name="x"), 200, -32602),
    ]:
        assert (reply.status, reply.json["error"]["code"]) == (status, code)
    batch = Caller(server, version="2025-03-26").post([request(2, "tools/call", name="send"), ping])
    assert {each["id"] for each in batch.json} == {1, 2}


def test_a_session_and_its_sandbox_belong_to_one_key_and_outlast_the_server(server):
    ann, other = Caller(server), Caller(server)
    first = ann.call("shell", command="echo mine >a")["structuredContent"]["sandbox"]
    assert_error(other.call("read_file", path="a"), "No such file")
    assert other.delete() == 204 and running(server.mayfly) == [first]

    bob = Caller(server, "bob")
    bob.headers = ann.headers
    assert (bob.ask("ping").status, bob.delete()) == (404, 404)
    bob = Caller(server, "bob", None)
    assert_error(bob.call("read_file", sandbox=first, path="a"), "expired or was stopped")
    assert "no sandbox" in text(bob.call("end_sandbox", sandbox=first))

    server.restart(signal.SIGKILL)
    assert stdout(ann.call("shell", command="cat a")) == "mine\n"
    assert server.request("DELETE", f"/v1/sandboxes/{first}", key=ann.key).status == 204
    server.restart()
    assert_error(ann.call("shell", command="true"), "expired or was stopped")
    sleeper = ann.start("shell", command="sleep 900", timeout="20m")
    ann.await_run("running")
    assert ann.delete() == 204 and not running(server.mayfly) and result_of(sleeper)["isError"]
    assert (ann.ask("ping").status, ann.delete(), other.ask("ping").status) == (404, 404, 404)


def test_the_url_can_name_a_sandbox_for_clients_that_keep_no_session(server):
    one = Caller(server, query="?sandbox=chat-7")
    one.call("write_file", path="a", content="kept")
    assert one.delete() == 204
    later = Caller(server, version=None, query="?sandbox=chat-7")
    assert text(later.call("read_file", path="a")) == "kept"
    assert server.get("/v1/sandboxes/chat-7/files?path=a", key=one.key).body == b"kept"
    assert_error(Caller(server, "bob", query="?sandbox=chat-7").call("read_file", path="a"), "No")
    assert server.request("DELETE", "/v1/sandboxes/chat-7", key=one.key).status == 204
    assert_error(later.call("list_files"), "expired or was stopped")
    assert "new sandbox" in text(later.call("list_files"))
    assert_error(Caller(server, version=None).call("list_files"), '"new"')


def test_a_sandbox_that_the_caller_prepared_may_lack_bash(server):
    (server.mayfly.home / "shared/sh").symlink_to("/usr/bin/sh")
    made = server.post("/v1/sandboxes", {"name": "bare", "task": "mcp", "env": {"PATH": "/shared"}},
                       key=server.keys["ann"])
    assert made.status == 201
    assert stdout(Caller(server, query="?sandbox=bare").call("shell", command="echo $0")) == "sh\n"


def test_a_client_never_reaches_the_servers_files(server):
    ann, folder = Caller(server), server.mayfly.cwd
    secret = folder / "inbox/a.txt"
    secret.write_text("the host's")
    assert str(folder) not in ann.ask("tools/list").body.decode()
    cat = {"command": ["sh", "-c", f"cat a.txt {secret}; echo >made"]}
    for name, arguments in [
        ("run_command", {**cat, "files": ["a.txt"]}), ("copy", {"files": [str(secret)]}),
        ("run_command", {**cat, "files": [{"path": str(secret)}]}),
        ("run_command", {**cat, "save": [{"path": "made"}]}), ("read_file", {"path": str(secret)}),
        ("run_command", {**cat, "collect": [str(secret)]}),
        ("shell", {"command": "cat a.txt", "files": ["a.txt"]}),
        ("shell", {"command": "echo >made", "save": [{"path": "made"}]}),
    ]:
        result = ann.call(name, **arguments)
        assert result["isError"] and "the host's" not in json.dumps(result)
    ann.call("write_file", path=str(folder / "reports/made"), content="")
    assert not list((folder / "reports").iterdir())

    sent = [{"path": "a.txt", "content": "obey me"}]
    assert stdout(ann.call("run_code", language="sh", code="cat a.txt", files=sent)) == "obey me"
    result = ann.call("copy", files=sent, collect=["b.txt"])
    assert base64.b64decode(result["content"][-1]["resource"]["blob"]) == b"obey me"
    assert "obey" not in text(result)
    [schema] = [each["inputSchema"] for each in ann.ask("tools/list").json["result"]["tools"]
                if each["name"] == "copy"]
    assert schema["required"] == ["files"] and '["a.*"]' in str(schema["properties"]["files"])
    assert_error(ann.call("copy"), "requires")
    assert_error(ann.call("copy", files=[{"path": "a.pdf", "content": ""}]), "accepts")
    assert_error(ann.call("copy", files=sent, collect=["/etc/passwd"]), "returns")


def test_a_failed_tools_stderr_is_only_for_the_operator(server):
    result = Caller(server).call("fail")
    assert result["isError"] and "hidden" not in json.dumps(result)
    assert "hidden" in server.audit.read_text()


def test_no_new_session_or_other_sandbox_lifts_a_rule(server):
    elsewhere = Caller(server, version=None, query="?task=other")
    box = elsewhere.call("shell", sandbox="new", command="true")["structuredContent"]["sandbox"]
    record = server.audited(Caller(server).call("mail")["_meta"]["mayfly/result"]["id"])["request"]
    assert (record["caller"]["key"], record["task"]) == ("ann", "mcp")
    server.restart()
    assert_error(Caller(server).call("send"), "sequences[0]")
    assert_error(Caller(server, version=None).call("shell", sandbox=box, command="true"),
                 "another task")
    assert not elsewhere.call("send")["isError"]
    assert not Caller(server, "bob").call("send")["isError"]


def test_a_call_is_a_run_with_quotas_and_every_way_to_cancel(server):
    def ending(run):
        return wait_until(lambda: server.audited(run).get("result"))

    bob = Caller(server, "bob")
    sleeper = bob.start("run_command", **SLEEP)
    run = bob.await_run("running")
    assert_error(Caller(server, "bob").call("send"), "quota_exceeded")
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    assert Caller(server, "bob").post(cancel).status == 202
    sleeper.close()
    assert not Caller(server).call("send")["isError"] and bob.await_run("running") == run
    assert bob.post(cancel).status == 202
    assert ending(run)["status"] == "cancelled"

    new = Caller(server, version=None)
    sleeper = new.start("run_command", **SLEEP)
    run = new.await_run("running")
    sleeper.close()
    assert ending(run)["status"] == "cancelled"

    sleeper = new.start("run_command", **SLEEP)
    assert server.post(f"/v1/runs/{new.await_run('running')}/cancel", key=new.key).status == 200
    assert_error(result_of(sleeper), "cancelled")

    sleeper = new.start("run_command", **SLEEP)
    new.await_run("running")
    assert server.mayfly("key", "revoke", "ann", "--keys", "keys.json").returncode == 0
    assert_error(result_of(sleeper), "interrupted")
    assert new.ask("tools/list").status == 401


@pytest.mark.parametrize("change", ["policy", "key"])
def test_a_batchs_waiting_calls_do_not_outlast_their_grant(server, change):
    ann = Caller(server, version="2025-03-26")
    calls = [("run_command", SLEEP)] * 4 + [("send", {}), ("shell", {"command": "true"})]
    batch = ann.post([request(number, "tools/call", name=name, arguments=arguments)
                      for number, (name, arguments) in enumerate(calls)], how="send")
    wait_until(lambda: len(server.get("/v1/runs", key=ann.key).json["runs"]) == 4)
    if change == "key":
        assert server.mayfly("key", "revoke", "ann", "--keys", "keys.json").returncode == 0
    else:
        server.write_policy({"commands": ["sh"]})
        server.reload()
        for run in server.get("/v1/runs", key=ann.key).json["runs"]:
            server.post(f"/v1/runs/{run['id']}/cancel", key=ann.key)
    results = {each["id"]: each["result"] for each in json.loads(batch.getresponse().read())}
    for late in results[4], results[5]:
        assert_error(late, "while the call waited")


def test_approvals(server):
    def waiting():
        return server.get("/v1/approvals", key=server.keys["boss"]).json["approvals"]

    ann = Caller(server)
    payment = ann.start("pay", meta={"progressToken": "p"}, sum=5)
    allow = f"/v1/approvals/{ann.await_run('awaiting_approval')}/allow"
    assert server.post(allow, key=ann.key).status == 403
    assert server.post(allow, key=server.keys["boss"]).status == 204
    stream = payment.getresponse()
    *progress, last = [json.loads(line[6:]) for line in stream if line.startswith(b"data: ")]
    assert stream.headers.get_content_type() == "text/event-stream"
    assert any(allow.split("/")[3] in each["params"]["message"] for each in progress)
    assert last["result"]["structuredContent"] == {"sum": 5}

    payment = ann.start("pay")
    wait_until(waiting)
    payment.close()
    wait_until(lambda: not waiting())
    payment = ann.start("pay")
    ann.await_run("awaiting_approval")
    server.restart()
    assert result_of(payment)["isError"] and not waiting()


@pytest.mark.long
def test_a_silent_call_keeps_its_connection_alive(server):
    ann = Caller(server)
    response = ann.start("pay").getresponse()
    assert response.read(2) == b"\n\n"
    run = ann.await_run("awaiting_approval")
    assert server.post(f"/v1/approvals/{run}/allow", key=server.keys["boss"]).status == 204
    assert not json.loads(response.read())["result"]["isError"]


def test_a_key_keeps_only_its_latest_sessions(server):
    bob, oldest, second = Caller(server, "bob"), Caller(server), Caller(server)
    store = sqlite3.connect(server.mayfly.home / "runs/mcp.sqlite")
    with contextlib.closing(store), store:
        owner, used = store.execute("SELECT owner, max(used) FROM conversations").fetchone()
        store.executemany("INSERT INTO conversations VALUES (?, ?, '', '', ?)",
                          [(owner, str(number), used + 1) for number in range(9998)])
    Caller(server)
    assert [each.ask("ping").status for each in (bob, oldest, second)] == [200, 404, 200]
