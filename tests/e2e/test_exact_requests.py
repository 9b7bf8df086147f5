"""A request is read as it was written, or refused: null, NUL and misspelt settings."""

import hashlib
import http.client
import json
import socket
import subprocess

import pytest
from harness import PATIENCE, Mayfly
from policies import Governed, tool
from server import Server

TOOLS = {"a": tool("cat"), "null": tool("cat", input_schema={"type": "null"}),
         "day": tool("cat", input_schema={"format": "date"}),
         "due": tool("cat", output_schema={"type": "string", "format": "date"})}
DRY = b'{"dry_run": true}'


@pytest.fixture(scope="module")
def server(shared_home, tmp_path_factory):
    mayfly = Mayfly(shared_home, tmp_path_factory.mktemp("exact"))
    with Server(mayfly, {"tools": TOOLS, "sessions": {}}, "--pool", "0") as running:
        yield running


def status_of(server, line, header=b"X-A: b", newline=b"\r\n"):
    """Sends a head byte for byte."""
    host, port = server.address.split(":")
    head = [line, b"Host: a", b"X-API-KEY: " + server.key.encode(),
            b"Content-Length: %d" % len(DRY), header, b"", b""]
    with socket.create_connection((host, int(port)), PATIENCE) as connection:
        connection.sendall(newline.join(head) + DRY)
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            return response.status


@pytest.mark.no_vm
def test_a_nul_in_a_requests_head_is_refused(server):
    good = b"POST /v1/tools/a HTTP/1.1"
    for target in (b"a%00b", b"a%00", b"a\0b", b"a\0", b"a?x%00y=1", b"a?x=%00", b"a?x=1\0"):
        assert status_of(server, b"POST /v1/tools/%s HTTP/1.1" % target) == 400, target
    for line in b"POST\0x /v1/tools/a HTTP/1.1", b"GET /sandboxes/a%00b HTTP/1.1":
        assert status_of(server, line) == 400, line
    for header in (b"Idempotency-Key: a\0b", b"X-A: a\0", b"X-A: \0a", b"X-A: a\0b: c\r\nX-B: d",
                   b"X-A: a\r\n b"):
        assert status_of(server, good, header) == 400, header
    for header in b"X-A:", b"X-A:b", b"X-A: \t b  ", b"Cookie: a=b; c=d", b"X-A: " + b"b" * 40000:
        for newline in b"\r\n", b"\n":
            assert status_of(server, good, header, newline) == 200, header[:20]
    assert status_of(server, b"POST /v1/tools/%61?x=%2500&y HTTP/1.1") == 200

    connection = server.connect()
    for target, status in ("/healthz%00", 400), ("/healthz", 200), ("/healthz?%00", 400):
        connection.request("GET", target)
        response = connection.getresponse()
        assert response.read() and response.status == status


@pytest.mark.no_vm
def test_a_nul_in_a_field_is_refused(server):
    for field in ({"task": "a\0b"}, {"timeout": "1s\0"}, {"labels": {"a\0b": "c"}},
                  {"cold": "true\0"}):
        assert server.post("/v1/tools/a", {"dry_run": True, **field}).status == 400, field
    for query in "metadata=a%3Db%2500c", "metadata=a%252500%3Db", "state=runing":
        assert server.get("/v2/sandboxes?" + query).status == 400, query
    assert server.get("/v2/sandboxes?state=running,paused&metadata=a%3Db").json == []


@pytest.mark.no_vm
@pytest.mark.parametrize("key, value", [
    ("mayfly.mem", "1G"), ("Mayfly.Memory", "1G"), ("mayfly.", ""), ("mayfly.memory", "0"),
    ("mayfly.cpus", "0"), ("mayfly.task", "a\0b")])
def test_a_setting_in_metadata_that_would_be_ignored_is_refused(server, key, value):
    reply = server.post("/sandboxes", {"metadata": {key: value}})
    assert reply.status == 400 and key in reply.json["message"]


@pytest.mark.no_vm
def test_input_is_held_to_its_schema_as_it_was_sent(server):
    def status(name, **fields):
        return server.post(f"/v1/tools/{name}", {"dry_run": True, **fields}).json["status"]

    assert (status("null", input=None), status("null")) == ("allowed", "invalid_input")
    assert status("day", input="2026-01-31") == "allowed"
    assert status("day", input="Pay me today") == "invalid_input"
    form = b"".join(b'--x\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n' % pair
                    for pair in [(b"input", b"null"), (b"dry_run", b"true")]) + b"--x--"
    reply = server.post("/v1/tools/null", form,
                        headers={"Content-Type": "multipart/form-data; boundary=x"})
    assert server.audited(reply.json["id"])["request"]["input"]["sha256"] in [
        hashlib.sha256(text).hexdigest() for text in (b"null", b"null\n")]


@pytest.mark.once
def test_null_reaches_a_tool_and_a_sentence_does_not_pass_for_a_date(server):
    assert server.post("/v1/tools/a", {"input": None}).json["stdout"] == "null\n"
    reply = server.post("/v1/tools/due", {"input": "Pay me today"})
    assert reply.json["status"] == "invalid_output" and b"Pay me" not in reply.body


@pytest.mark.no_vm
def test_a_nul_in_an_mcp_argument_is_refused(mayfly):
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {}}
    governed = Governed(mayfly, commands=["sh"], tools=TOOLS)
    with governed.popen("mcp", stdin=subprocess.PIPE) as process:
        def call(name, **arguments):
            print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {
                "name": name, "arguments": arguments, "_meta": meta}}),
                  file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        assert "error" in call("a\0b")
        for arguments in ({"timeout": "9s\0x"}, {"command": ["sh\0x"]}, {"files": ["a\0b"]},
                          {"save": [{"path": "a", "to": "b\0c"}]}):
            assert call("run_command", **{"command": ["sh"], **arguments})["result"]["isError"]
    assert not governed.log.exists()
