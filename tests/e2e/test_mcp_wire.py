"""mayfly mcp, line by line: versions, bad input, and the end of a connection."""

import json
import signal
import subprocess

import pytest
from harness import PATIENCE, assert_refused, descendants, is_running
from policies import Governed, tool

META = "io.modelcontextprotocol/"
STATELESS = {"_meta": {META + "protocolVersion": "2026-07-28", META + "clientCapabilities": {}}}


def request(id, method, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def hello(version="2025-11-25"):
    return request("hello", "initialize", protocolVersion=version, capabilities={})


def encode(*messages):
    return b"".join((each if isinstance(each, bytes) else json.dumps(each).encode()) + b"\n"
                    for each in messages)


@pytest.fixture
def governed(mayfly):
    return Governed(mayfly, commands=["sh"], limits={"timeout": "5m"},
                    tools={"strict": tool("true", input_schema={"type": "object", "not": {}})})


def exchange(governed, *messages):
    done = governed("mcp", input=encode(*messages), text=False)
    assert (done.returncode, done.stderr) == (0, b"")
    return [json.loads(line) for line in done.stdout.decode().splitlines()]


class Wire:
    def __init__(self, governed, *args):
        self.process = governed.popen("mcp", *args, stdin=subprocess.PIPE, text=False)

    def send(self, *messages):
        self.process.stdin.write(encode(*messages))
        self.process.stdin.flush()

    def read(self):
        return json.loads(self.process.stdout.readline())


@pytest.mark.no_vm
@pytest.mark.parametrize("wanted, agreed", [
    *((version, version) for version in ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")),
    ("2099-01-01", "2025-11-25"), ("2026-07-28", "2025-11-25"),
])
def test_the_handshake_agrees_a_version(governed, wanted, agreed):
    early, first, again, listed = exchange(
        governed, request(1, "tools/list"), hello(wanted), hello(),
        {"jsonrpc": "2.0", "method": "notifications/initialized"}, request(2, "tools/list"))
    assert "initialize" in early["error"]["message"] and again["error"]["code"] == -32600
    assert first["result"]["protocolVersion"] == agreed
    assert list(listed["result"]) == ["tools"]


@pytest.mark.no_vm
def test_requests_that_carry_their_own_version(governed):
    found, listed, future, bare = exchange(
        governed, request(1, "server/discover", **STATELESS), request(2, "tools/list", **STATELESS),
        request(3, "tools/list", _meta={META + "protocolVersion": "2099-01-01"}),
        request(4, "tools/list", _meta={META + "protocolVersion": "2026-07-28"}))
    for result in found["result"], listed["result"]:
        assert (result["resultType"], result["cacheScope"]) == ("complete", "private")
        assert result["_meta"][META + "serverInfo"]["name"] == "mayfly"
    assert future["error"]["code"] == -32022 and bare["error"]["code"] == -32602
    assert future["error"]["data"] == {"requested": "2099-01-01",
                                       "supported": found["result"]["supportedVersions"]}


@pytest.mark.no_vm
def test_bad_input_gets_an_error_and_the_connection_goes_on(governed):
    def call(arguments):
        return (b'{"method": "tools/call", "params": {"id": 1, "name": "strict", "arguments": %s}, '
                b'"jsonrpc": "2.0", "id" : "a,\\"}"}' % arguments)

    cases = [
        (b"{", None, -32700), (b"\xff\x00", None, -32700), (b"7", None, -32600),
        (b"null", None, -32600), (b"[]", None, -32600), ([request(1, "ping")], None, -32600),
        ({"id": 1, "method": "ping"}, 1, -32600), (request(None, "ping"), None, -32600),
        (request(1.5, "ping"), None, -32600), (request("x" * 257, "ping"), None, -32600),
        ({**request(2, "ping"), "params": [1]}, 2, -32602),
        (request(3, "é" * 51), 3, -32601), (request(4, "tools/list", cursor="x"), 4, -32602),
        (request(5, "tools/call"), 5, -32602), (call(b"[]"), 'a,"}', -32602),
        (call(b'{"a": 1, "a": 2}'), 'a,"}', -32700), (call(b'{"a": "\\ud800"}'), 'a,"}', -32700),
        (call(b"[" * 100_000 + b"]" * 100_000), 'a,"}', -32700),
        (call(b'{"a": "%s"}' % (b"x" * (17 << 20))), 'a,"}', -32600),
    ]
    unanswered = [b"", b" \r", {"jsonrpc": "2.0", "id": 9, "result": {}},
                  {"jsonrpc": "2.0", "method": "notifications/cancelled"},
                  {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "strict"}}]
    _, *answers, last = exchange(governed, hello(), *(case[0] for case in cases), *unanswered,
                                 b"\xef\xbb\xbf" + json.dumps(request(0, "ping")).encode() + b"\r")
    assert [(each.get("id"), each["error"]["code"]) for each in answers] == [
        case[1:] for case in cases]
    assert last == {"jsonrpc": "2.0", "id": 0, "result": {}}
    assert not governed.log.exists()


@pytest.mark.no_vm
def test_batches_in_the_one_version_that_has_them(governed):
    wire = Wire(governed)
    with wire.process:
        wire.send(hello("2025-03-26"), [request(1, "tools/call", name="strict"), 7,
                                        request(2, "ping"), {"jsonrpc": "2.0", "method": "x"}])
        wire.read()
        answers = {each["id"]: each for each in wire.read()}
    assert set(answers) == {1, 2, None} and answers[1]["result"]["isError"]


@pytest.mark.no_vm
def test_calls_are_bounded_and_a_cancelled_one_is_not_answered(mayfly):
    governed = Governed(mayfly, tools={"wait": tool("true", approval=True)})
    wire = Wire(governed)
    with wire.process:
        wire.send(hello(), *(request(id, "tools/call", name="wait") for id in [*range(65), 0]))
        wire.read()
        assert "64 calls" in wire.read()["result"]["content"][0]["text"]
        assert wire.read()["error"]["message"] == "a call with this id is under way"
        wire.send({"jsonrpc": "2.0", "method": "notifications/cancelled",
                   "params": {"requestId": 0}})
        assert wire.process.communicate(timeout=PATIENCE)[0] == b""
    assert len(governed.events("request")) == len(governed.events("result"))


@pytest.mark.long_on_kvm
@pytest.mark.parametrize("end", ["input", *(pytest.param(end, marks=pytest.mark.long)
                                            for end in ("output", "signal"))])
def test_no_vm_outlives_the_connection(governed, end):
    def run(id, code, **meta):
        return request(id, "tools/call", name="run_code", _meta={**STATELESS["_meta"], **meta},
                       arguments={"language": "sh", "code": code, "timeout": 300})

    wire = Wire(governed, "--task", governed.task)
    with wire.process as process:
        wire.send(run(1, "sleep 300", progressToken="p"), run(2, "echo beside"))
        heard = []
        while len(heard) < 2:
            message = wire.read()
            if "result" in message or (message["params"]["message"] == "Running"
                                       and all("result" in each for each in heard)):
                heard.append(message)
        assert [each["result"]["structuredContent"]["stdout"]
                for each in heard if "result" in each] == ["beside\n"]
        family = descendants(process.pid)
        {"input": process.stdin.close, "output": process.stdout.close,
         "signal": lambda: process.send_signal(signal.SIGTERM)}[end]()
        assert process.wait(PATIENCE) == 0
    assert family and not any(map(is_running, family))
    last = governed.events("result")[-1]
    assert (last["error"]["code"], last["task"]) == ("interrupted", governed.task)


@pytest.mark.no_vm
def test_usage(mayfly):
    assert_refused(mayfly("mcp"), "--policy")
    assert_refused(mayfly("mcp", "--policy", "absent.json"), "absent.json")
    assert_refused(mayfly("mcp", "--in", "x"), "unknown option")
    assert_refused(mayfly("mcp", "--max-running", "0"), "from 1 to 64")
    tools_only = Governed(mayfly, tools={"run_command": tool("true")})
    _, listed = exchange(tools_only, hello(), request(1, "tools/list"))
    [only] = listed["result"]["tools"]
    assert (only["name"], only["inputSchema"]["properties"]) == ("run_command", {})
