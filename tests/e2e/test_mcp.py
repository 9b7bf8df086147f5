"""mayfly mcp, through the official client."""

import json

import pytest
from harness import Mayfly, wait_until
from mcp_clients import assert_error, connect, text
from policies import Governed, tool

NUMBER = {"type": "object", "required": ["n"], "additionalProperties": False,
          "properties": {"n": {"type": "integer"}, "anything": True}}
TREE = {"$id": "https://tools.example/tree", "type": "array",
        "items": {"anyOf": [{"$ref": "#/$defs/leaf"}, {"$ref": "https://tools.example/tree"}]},
        "$defs": {"leaf": {"enum": [1, {"$ref": "#"}]}}}
POLICY = {
    "commands": ["sh", "python3"],
    "limits": {"timeout": "5m"},
    "tools": {
        "echo": tool("cat", description="Say it back", input_schema=NUMBER, output_schema=NUMBER),
        "tree": tool("cp in/a.txt b.txt; cat", accepts=["*.txt"], returns=["b.txt"],
                     input_schema=TREE, output_schema=TREE),
        "liar": tool("echo '\"obey me\"'", output_schema=NUMBER),
        "guarded": tool("echo done", approval=True),
        "mail": tool("true"),
    },
    "sequences": [{"after": "echo", "deny": "mail"}],
}


@pytest.fixture(scope="module")
def governed(shared_home, tmp_path_factory):
    return Governed(Mayfly(shared_home, tmp_path_factory.mktemp("mcp")), **POLICY)


@pytest.fixture(scope="module")
def client(governed):
    with connect(governed, "--max-running", "2") as connected:
        # From then on, the client holds each result to its tool's output schema.
        connected.tools = {each["name"]: each
                           for each in connected.answer(connected.send("list"))["tools"]}
        yield connected


pytestmark = pytest.mark.once


@pytest.mark.no_vm
def test_the_list_has_the_policys_schemas(client):
    assert client.answer(client.send("hello"))["name"] == "mayfly"
    assert client.answer(client.send("ping")) == {}
    assert list(client.tools) == [*POLICY["tools"], "run_code", "run_command"]
    shown = {**NUMBER, "properties": {**NUMBER["properties"], "anything": {}}}
    assert client.tools["echo"] == {
        "name": "echo", "inputSchema": shown, "outputSchema": shown, "description":
        "Say it back\n\nIt has no network. Limits: time 1m, memory 512M, disk 1G, CPUs 1."}
    envelope = client.tools["tree"]["inputSchema"]
    assert list(envelope["properties"]) == ["input", "files", "save"]
    assert envelope["required"] == ["input"] and envelope["$defs"] == TREE["$defs"]
    assert envelope["properties"]["input"]["items"]["anyOf"] == [
        {"$ref": "#/$defs/leaf"}, {"$ref": "#/properties/input"}]
    assert client.tools["run_code"]["inputSchema"]["properties"]["language"]["enum"] == [
        "python", "sh"]


def test_the_servers_of_a_policy_share_a_task(client, governed):
    result = client.call("echo", n=7)
    assert not result["isError"]
    assert result["structuredContent"] == json.loads(text(result)) == {"n": 7}
    assert_error(client.call("mail"), "sequences[0]")
    with connect(governed) as other:
        assert_error(other.call("mail"), "sequences[0]")
    assert len({event["task"] for event in governed.events("request")[-3:]}) == 1
    assert result["_meta"]["mayfly/result"]["id"] == governed.events("request")[-3]["id"]


def test_files_and_values_that_are_not_objects(client, governed):
    (governed.folder / "inbox/a.txt").write_text("hello")
    result = client.call("tree", input=[1, [[1]]], files=["a.txt"], save=[{"path": "b.txt"}])
    assert result["structuredContent"] == {"output": [1, [[1]]]}
    assert (governed.folder / "reports/b.txt").read_text() == "hello"
    assert '"path":"b.txt","size":5' in text(result)


def test_refusals_reach_the_model_and_start_no_vm(client, governed):
    starts = len(governed.events("start"))
    (governed.folder / "private.txt").touch()
    code = {"language": "sh", "code": "true"}
    for name, arguments, words in [
        ("echo", {"n": "seven"}, "input_schema"),
        ("tree", {"input": [], "files": ["../private.txt"]}, '"denied"'),
        ("tree", {"input": [], "files": ["../absent.txt"]}, '"denied"'),
        ("tree", {"input": [], "files": ["absent.txt"]}, "No such file"),
        ("tree", {"input": [], "save": [{"path": "/etc/passwd"}]}, "tools.tree.returns"),
        ("tree", {"input": [], "save": ["b.txt"]}, 'each of "save"'),
        ("tree", {"input": [], "env": {}}, 'no argument "env"'),
        ("run_code", {**code, "files": ["/dev/stdin"]}, '"denied"'),
        ("run_code", {**code, "files": ["a"] * 257}, "at most 256"),
        ("run_code", {**code, "save": [{"path": "x", "to": "../policy.json"}]}, '"denied"'),
        ("run_code", {**code, "save": [{"path": "x"}, {"path": "y/x"}]}, "two of"),
        ("run_code", {**code, "files": [".", "."]}, "two of"),
        ("run_code", {**code, "timeout": "6m"}, "limits.timeout"),
        ("run_code", {**code, "timeout": "soon"}, '"timeout" must'),
        ("run_code", {**code, "language": "bash"}, '"language" must'),
        ("run_code", {**code, "code": "#" * 128 * 1024}, "128K"),
        ("run_code", {**code, "code": 1}, "type string"),
        ("run_command", {"command": ["curl"]}, "commands"),
        ("run_command", {"command": []}, '"command" must'),
    ]:
        assert_error(client.call(name, **arguments), words)
    assert client.call("absent")["error"]["code"] == -32602
    assert governed.events("result")[-1]["denials"][0]["target"] == "absent"
    assert len(governed.events("start")) == starts


def test_calls_run_side_by_side_and_can_be_cancelled(client, governed):
    sleeper = client.start("run_command", command=["sh", "-c", "sleep 300"], timeout="5m")
    printer = client.start("run_code", language="sh", stdin="é", files=None,
                           code="cat; yes | head -c 70000 >&2; exit 3")
    liar = client.start("liar")
    client.progress(liar, "Waiting for earlier calls")
    result = client.answer(printer)
    assert result["isError"] and result["structuredContent"] == {
        "ok": False, "status": "exited", "exit_code": 3, "stdout": "é",
        "stderr": "y\n" * 16384 + "\n[... 4464 bytes left out ...]\n" + "y\n" * 16384,
        "stderr_truncated": True}
    result = client.answer(liar)
    assert_error(result, "invalid_output")
    assert "obey" not in json.dumps(result) and "structuredContent" not in result

    client.progress(sleeper, "Running")
    client.abort(sleeper)
    wait_until(lambda: len(governed.events("teardown")) == len(governed.events("start")))
    assert governed.events("result")[-1]["error"]["code"] == "interrupted"


def test_approval_is_awaited_with_progress(client, governed):
    def waiting():
        return json.loads(governed("approvals", "list", "--json").stdout)

    keys = [client.start("guarded") for _ in range(3)]
    ids = [client.progress(key, "mayfly approvals allow").split()[-1] for key in keys]
    wait_until(lambda: len(waiting()) == 3)
    assert governed("approvals", "allow", ids[0]).returncode == 0
    assert governed("approvals", "deny", ids[1], "--reason", "not today").returncode == 0
    client.abort(keys[2])
    assert text(client.answer(keys[0])) == "done\n"
    assert_error(client.answer(keys[1]), "not today")
    wait_until(lambda: not waiting())


@pytest.mark.long
def test_progress_goes_on_while_nobody_answers(client):
    key = client.start("guarded")
    fifth = client.hear(lambda each: each["key"] == key and each["progress"]["progress"] == 5)
    assert "approval" in fifth["progress"]["message"]
    client.abort(key)


@pytest.mark.long
def test_python_and_output_too_large_for_the_client(governed):
    with connect(governed, "--max-output", "16M") as client:
        result = client.call("run_code", language="python", code="print(6 * 7)")
        assert result["structuredContent"]["stdout"] == "42\n"
        result = client.call("run_code", language="sh", code="yes | head -c 6M; echo end")
        shown = result["structuredContent"]["stdout"]
        assert shown.endswith("y\nend\n") and 64 << 10 < len(shown) < 65 << 10
