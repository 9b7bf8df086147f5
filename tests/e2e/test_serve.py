"""The native API: commands, tools and files."""

import base64
import gzip
import hashlib
import json

import pytest

from harness import Mayfly, wait_until
from policies import ENGINE, tool
from server import OPENAPI, Server, check_schema, resolve

BINARY = bytes(range(256)) * 1500
POLICY = {
    "commands": ["sh", "missing"],
    "tools": {
        "digest": tool(
            'mkdir pages; echo one >pages/INJECTED; ln -s INJECTED pages/INJECTED-link; '
            'echo made >report.txt; printf \'{"input": %s, "files": "%s"}\' "$(cat)" '
            '"$(cd in && sha256sum -- * | sha256sum | cut -c-64)"',
            description="Hashes its files", accepts=["*.bin"],
            returns=["pages", "report.txt", "sometimes.txt"],
            input_schema={"type": "object", "properties": {"n": {"maximum": 9.5}}},
            output_schema={"type": "object", "required": ["files"]}),
        "fail": tool("echo secret >&2; exit 3"),
    },
}


@pytest.fixture(scope="module")
def server(shared_home, tmp_path_factory):
    mayfly = Mayfly(shared_home, tmp_path_factory.mktemp("serve"))
    with Server(mayfly, POLICY, "--max-body", "2M") as running:
        yield running


def encoded(data):
    return base64.b64encode(data).decode()


def contents(result):
    return {file["path"]: base64.b64decode(file["content_base64"]) for file in result["files"]}


def form(*parts):
    """A multipart body and its headers, from (disposition, content) pairs."""
    body = b"".join(b"--b0und\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part
                    for part in parts)
    return {"body": body + b"--b0und--\r\n",
            "headers": {"Content-Type": 'multipart/form-data; boundary="b0und"'}}


def test_a_command_gets_its_input_and_returns_its_files(server):
    reply = server.sh(
        "cat; bin/hello; id -un >&2; mkdir -p out/deep; cp data out/deep/copy; : >out/empty; "
        "ln out/deep/copy out/linked; ln -s /etc/passwd out/symlink; : >out/x.tmp; exit 7",
        stdin_base64=encoded(b"\xff\0in "), env={"WHO": "wörld", "N": 5}, user="user",
        workdir="/tmp", exclude=["*.tmp"], collect=["out", "nothing"], labels={"suite": "e2e"},
        files=[{"path": "data", "content_base64": encoded(BINARY)},
               {"path": "bin/hello", "content": '#!/bin/sh\necho "$WHO$N"', "executable": True}])
    result = reply.json
    assert (reply.status, result["ok"], result["exit_code"]) == (200, False, 7), result
    assert base64.b64decode(result["stdout_base64"]) == b"\xff\0in " + "wörld5\n".encode()
    assert result["stderr"] == "user\n"
    assert contents(result) == {"out/deep/copy": BINARY, "out/empty": b"", "out/linked": BINARY}
    assert [(each["path"], each["code"]) for each in result["file_errors"]] == [
        ("nothing", "output_missing")]

    events = wait_until(lambda: "teardown" in (found := server.audited(result["id"])) and found)
    assert list(events) == ["request", "decision", "files", "start", "result", "teardown"]
    assert events["request"]["caller"]["key"] == "default"
    assert events["request"]["caller"]["peer"].startswith("127.0.0.1:")
    assert events["request"]["labels"] == {"suite": "e2e"}
    assert events["request"]["inputs"][0] == {"host": "(the caller)", "guest": "data"}
    assert server.key not in server.audit.read_text() + server.log_file.read_text()


def test_pooled_vms_are_fresh_and_distinct(server):
    seen = []
    for _ in range(2):
        server.await_metric("mayfly_pool_ready", 1)
        result = server.sh("ls /mark; touch /mark; head -c16 /dev/urandom | od -x; "
                           "cat /proc/sys/kernel/random/boot_id; date +%F").json
        assert result["sandbox"]["start"] == "pool" and result["sandbox"]["engine"] == ENGINE
        assert "No such file" in result["stderr"]
        assert server.audited(result["id"])["start"]["start"] == "pool"
        seen.append(result["stdout"].splitlines())
    assert seen[0][0] != seen[1][0] and seen[0][2] != seen[1][2]
    assert server.metric('mayfly_run_start_seconds_count{start="pool"}') >= 2


@pytest.mark.once
def test_changes_come_back_and_what_is_too_large_does_not(server):
    files = [{"path": f"repo/{name}", "content": name} for name in ("same", "edited", "removed")]
    result = server.sh("cd repo; echo x >>edited; rm removed; echo new >added; truncate -s 3M /big",
                       files=files, changes="repo", collect=["/big"]).json
    assert contents(result) == {"repo/added": b"new\n", "repo/edited": b"editedx\n"}
    assert {each["path"]: each["change"] for each in result["changes"]} == {
        "added": "added", "edited": "modified", "removed": "deleted"}
    assert result["error"]["code"] == "too_large" and "--max-body" in result["error"]["message"]


@pytest.mark.once
def test_limits_and_a_missing_program_are_results(server):
    timed = server.sh("echo 0123456789; sleep 600", timeout=2.5, max_output=4)
    assert (timed.status, timed.json["status"], timed.json["stdout"]) == (200, "timed_out", "0123")
    missing = server.post("/v1/run", {"command": ["missing"]})
    assert (missing.status, missing.json["status"]) == (200, "spawn_failed")


@pytest.mark.once
def test_a_tool_takes_a_form(server):
    tricky = b"\r\n--b0un\r\n-" + BINARY + b"\r\n"
    reply = server.post("/v1/tools/digest", **form(
        (b'name="input"', b'{"n": 1}'), (b'name="task"', b""),
        (b'name="data"; filename="a b.bin"', tricky), (b'name="data"; filename="empty.bin"', b"")))
    listing = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n"
                      for name, data in [("a b.bin", tricky), ("empty.bin", b"")])
    assert reply.status == 200, reply.body
    assert reply.json["output"] == {"input": {"n": 1},
                                    "files": hashlib.sha256(listing.encode()).hexdigest()}
    assert contents(reply.json) == {"pages/*": b"one\n", "report.txt": b"made\n"}
    assert b"INJECTED" not in reply.body


@pytest.mark.once
def test_a_tool_that_is_not_ok_is_422(server):
    failed = server.post("/v1/tools/fail")
    assert (failed.status, failed.json["exit_code"], failed.json["stderr"]) == (422, 3, "")
    invalid = server.post("/v1/tools/digest", {"input": {"n": 10}})
    assert (invalid.status, invalid.json["status"]) == (422, "invalid_input")


@pytest.mark.no_vm
@pytest.mark.parametrize("target, body, rule", [
    ("run", {"command": ["python3"]}, "commands"),
    ("run", {"command": ["python3"], "async": True}, "commands"),
    ("run", {"command": ["python3"], "stream": True}, "commands"),
    ("run", {"command": ["sh"], "memory": "200G"}, "limits.memory"),
    ("run", {"command": ["sh"], "timeout": "none"}, "limits.timeout"),
    ("run", {"command": ["sh"], "image": "other"}, "images"),
    ("run", {"command": ["sh"], "allow": ["example.test"]}, "egress"),
    ("run", {"command": ["sh"], "webhook": "https://hooks.test/"}, "webhooks"),
    ("tools/other", {}, "tools"),
    ("tools/digest", {"env": {"A": "b"}}, "tools"),
    ("tools/digest", {"files": [{"path": "a.sh", "content": ""}]}, "tools.digest.accepts"),
    ("tools/digest", {"files": [{"path": "/opt/a.bin", "content": ""}]}, "tools.digest.accepts"),
    ("tools/digest", {"files": [{"path": "../a.bin", "content": ""}]}, "tools.digest.accepts"),
    ("tools/digest", {"collect": ["/etc/passwd"]}, "tools.digest.returns"),
])
def test_the_policy_denies_on_record(server, target, body, rule):
    reply = server.post(f"/v1/{target}", body)
    assert (reply.status, reply.json["status"]) == (403, "denied"), reply.body
    assert [denial["rule"] for denial in reply.json["denials"]] == [rule]
    assert server.audited(reply.json["id"])["decision"]["verdict"] == "deny"


@pytest.mark.no_vm
@pytest.mark.parametrize("body, words", [
    (b"{", "JSON"), (b"[]", "object"), (b"", "command"), (b"[" * 100000, "deep"),
    (b'{"command": ["sh"], "command": ["sh"]}', "duplicate"), (b'{"stdin": "\xff"}', "UTF-8"),
    ({"command": "sh"}, "array"), ({"command": ["a\0b"]}, "NUL"), ({"command": []}, "command"),
    ({"comand": ["sh"]}, "comand"), ({"policy": "/dev/null"}, "policy"), ({"in": ["/etc"]}, "'in'"),
    ({"cpus": 1.5}, "cpus"), ({"timeout": -1}, "timeout"), ({"memory": {}}, "memory"),
    ({"env": {"A=B": "c"}}, "A=B"), ({"env": {"A": None}}, "'A'"), ({"async": "yes"}, "true"),
    ({"files": [{"path": "a", "content_base64": "a!b"}]}, "base64"),
    ({"files": [{"path": "a"}]}, "content"), ({"files": [3]}, "path"),
    ({"stdin": "a", "stdin_base64": "YQ=="}, "both"), ({"engine": "other"}, "only"),
    ({"command": ["sh"], "files": [{"path": "", "content": ""}]}, "empty"),
    ({"command": ["sh"], "stream": True, "async": True}, "stream"),
    ({"command": ["sh"], "memory": "1M"}, "memory"), ({"command": ["sh"], "task": "a\nb"}, "task"),
    ({"command": ["sh"], "allow": ["a b"]}, "a b"),
    ({"command": ["sh"], "webhook": "file:///tmp/x"}, "https"),
    ({"command": ["sh"], "webhook": "https://user@hooks.test/"}, "no user"),
], ids=lambda value: str(value)[:40])
def test_a_bad_request_is_400_and_names_the_cause(server, body, words):
    reply = server.post("/v1/run", body)
    assert reply.status == 400 and words in reply.json["error"]["message"], reply.body


@pytest.mark.no_vm
def test_the_remedy_is_one_that_a_request_can_take(server):
    reply = server.post("/v1/tools/digest", {"files": [{"path": "a.bin", "content": ""}] * 2})
    assert reply.json["error"]["message"].endswith("give one of them another name"), reply.body


@pytest.mark.no_vm
def test_other_ordinary_spellings_read_the_same(server):
    plain = json.dumps({"command": ["sh"], "dry_run": True, "cpu_time": "2s"}).encode()
    for request in [
        {"body": b"\xef\xbb\xbf" + plain + b"\r\n"},
        {"body": plain.replace(b"_", b"-").replace(b"}", b', "env": null}')},
        {"body": gzip.compress(plain[:9]) + gzip.compress(plain[9:]),
         "headers": {"Content-Encoding": "gzip"}},
        {"body": iter([plain[:9], plain[9:]])},
        {"body": plain, "headers": {"x-api-key": server.key}, "key": None},
        {"body": plain, "headers": {"authorization": f"bearer  {server.key}"}, "key": None},
        form((b"name=command", b'["sh"]'), (b"name=dry_run", b"true"), (b"name=cpu_time", b"2")),
    ]:
        reply = server.post("/v1/run", **request)
        assert (reply.status, reply.json.get("status")) == (200, "allowed"), reply.body
        assert reply.json["decision"]["limits"]["cpu_time"] == "2s"


@pytest.mark.no_vm
def test_bodies_are_bounded_and_whole(server):
    spaces = b" " * (3 << 20)
    zipped = {"Content-Encoding": "gzip"}
    for body, headers in [(spaces, {}), (iter([spaces]), {}), (gzip.compress(spaces), zipped),
                          (None, {"Content-Length": str(1 << 40)}),
                          (None, {"Content-Length": str(3 << 20), "Expect": "100-continue"})]:
        assert server.post("/v1/run", body, headers=headers).refusal == (413, "too_large")
    cut = form((b'name="input"', b"{}"))
    for request in [{"body": gzip.compress(b"{}")[:-3], "headers": zipped},
                    {"body": b"{}", "headers": zipped},
                    {"body": b"{}", "headers": {"Content-Encoding": "br"}},
                    {**cut, "body": cut["body"][:-8]},
                    {**cut, "headers": {"Content-Type": "multipart/form-data"}}]:
        assert server.post("/v1/tools/fail", **request).refusal == (400, "bad_request")


@pytest.mark.no_vm
def test_every_documented_route_exists_and_needs_a_key(server):
    assert server.get("/openapi.json").json == OPENAPI
    for path, operations in OPENAPI["paths"].items():
        target = path.replace("{", "").replace("}", "")
        for method, operation in operations.items():
            for key in None, "wrong", server.key[:-1]:
                status = server.request(method.upper(), target, key=key).status
                assert status == (200 if operation.get("security") == [] else 401)
            assert b"no such route" not in server.request(method.upper(), target).body
        refused = server.request("PATCH", target)
        assert refused.status == 405
        assert sorted(refused.headers["Allow"].lower().split(", ")) == sorted(operations)
    assert server.get("/v1/nothing").refusal == (404, "not_found")
    assert server.get("/v1/runs/id?wait=1%00").status == 400


@pytest.mark.no_vm
@pytest.mark.parametrize("target, name", [("run", "RunRequest"), ("tools/digest", "ToolRequest")])
def test_every_documented_field_is_known(server, target, name):
    for field in resolve(OPENAPI["components"]["schemas"][name])["properties"]:
        body = json.dumps({"dry_run": True, field: None, "last": 1}).encode()
        assert "no field 'last'" in server.post(f"/v1/{target}", body).json["error"]["message"]


@pytest.mark.no_vm
def test_the_check_against_the_document_can_fail(server):
    result = server.post("/v1/run", {"command": ["sh"], "dry_run": True}).json
    with pytest.raises(Exception, match="surprise"):
        check_schema({"$ref": "#/components/schemas/Result"}, {**result, "surprise": 1})


@pytest.mark.no_vm
def test_tools_are_listed_with_their_schemas(server):
    listed = {each["name"]: each for each in server.get("/v1/tools").json["tools"]}
    assert listed["digest"]["input_schema"] == POLICY["tools"]["digest"]["input_schema"]
    assert listed["fail"]["output_schema"] is None
