"""The sandbox that lasts between MCP calls, its file tools, and what commands bring back."""

import base64
import contextlib
import json
import random
import struct
import time

import pytest
from harness import wait_until
from mcp_clients import STATELESS, WITH_SESSIONS, assert_error, connect, drive, text
from policies import Governed, tool
from server import Server


def png(side=1, size=40):
    return (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1, side)
            + random.Random(size).randbytes(size))


def coded(data):
    return base64.b64encode(data).decode()


def stdout(result):
    assert not result["isError"], result
    return result["structuredContent"]["stdout"]


def running(mayfly):
    return [each["id"] for each in json.loads(mayfly("ps", "--json").stdout)]


@pytest.fixture
def governed(vmless_mayfly):
    return Governed(vmless_mayfly, sessions={}, commands=["sh"], tools={
        "log": tool("seq 100000; seq 100000 >&2", limits={"max_output": "1K"}),
        "quiet": tool("seq 100000 >&2; seq 100000", limits={"max_output": "1K"},
                      output_schema={"type": "object"})})


@pytest.fixture
def client(governed):
    with connect(governed) as connected:
        connected.answer(connected.send("list"))
        yield connected


@pytest.mark.no_vm
@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("kind", [WITH_SESSIONS[0], *(
    pytest.param(kind, marks=pytest.mark.long) for kind in WITH_SESSIONS[1:] + STATELESS)])
def test_each_official_client_works_in_a_sandbox(vmless_mayfly, kind, transport):
    policy = {"sessions": {}, "tools": {"pay": tool("cat", approval=True)}}
    needs_id = transport == "http" and kind in STATELESS
    with contextlib.ExitStack() as stack:
        if transport == "http":
            server = stack.enter_context(Server(vmless_mayfly, policy, "--pool", 0))
            connection = drive(kind, vmless_mayfly, server.url + "/mcp", server.key)
        else:
            connection = connect(Governed(vmless_mayfly, **policy), kind=kind)
        with connection as client:
            tools = {each["name"]: each for each in client.answer(client.send("list"))["tools"]}
            assert ("sandbox" in tools["shell"]["inputSchema"]["required"]) == needs_id
            which = {"sandbox": "new"} if needs_id else {}
            first = client.call("shell", command="echo 1 >a", **which)
            assert running(vmless_mayfly) == [first["structuredContent"]["sandbox"]]
            which = {"sandbox": first["structuredContent"]["sandbox"]} if needs_id else {}
            assert stdout(client.call("shell", command="cat a", **which)) == "1\n"
            picture = coded(png(size=2 << 20))
            client.call("write_file", path="p.png", content_base64=picture, **which)
            assert client.call("read_file", path="p.png", **which)["content"] == [
                {"type": "image", "mimeType": "image/png", "data": picture}]

            key = client.start("pay", sum=5)
            asked = client.progress(key, "approvals allow").split()[-1]
            assert vmless_mayfly("approvals", "allow", asked).returncode == 0
            assert client.answer(key)["structuredContent"] == {"sum": 5}

            key = client.start("shell", command="sleep 600 & echo $! >pid; wait", timeout="20m",
                               **which)
            wait_until(lambda: not client.call("shell", command="test -s pid", **which)["isError"])
            client.abort(key)
            wait_until(lambda: client.call("shell", command="kill -0 $(<pid)", **which)["isError"])
            assert client.call("absent")["error"]["code"] == -32602
            if needs_id:
                assert "destroyed" in text(client.call("end_sandbox", **which))
        wait_until(lambda: not running(vmless_mayfly))


@pytest.mark.no_vm
def test_files_are_read_by_the_page(client):
    lines = [f"línea {number}\n" for number in range(1, 20001)]
    wrote = client.call("write_file", path="deep/er/a.txt", content="".join(lines))
    assert "/task/deep/er/a.txt" in text(wrote) and "started the new sandbox" in text(wrote)
    pages, offset = [], 1
    while offset:
        page, *note = client.call("read_file", path="deep/er/a.txt", offset=offset)["content"]
        pages.append(page["text"])
        offset = note and int(note[0]["text"].split()[-1].rstrip(".]"))
    assert len(pages) == 4 and "".join(pages) == "".join(lines)
    assert text(client.call("read_file", path="/task/deep/er/a.txt", offset=3, limit=2)) == (
        'línea 3\nlínea 4\n\n[These are lines 3 to 4. For more, give "offset": 5.]')

    for content, words in [(b"", "empty"), (b"no newline", "no newline"), (b"caf\xe9", "caf\ufffd"),
                           ("é".encode() * 40000, "é\n[Line 1 is cut at 64K"),
                           (b"a\0b", "neither UTF-8"), (png(8001), "8000 pixels"),
                           (png(size=4 << 20), "scale it down")]:
        client.call("write_file", path="f", content_base64=coded(content))
        assert words in text(client.call("read_file", path="f"))
    for head, kind in [(b"\xff\xd8\xff\xe0", "jpeg"), (b"GIF89a", "gif"),
                       (b"RIFF\0\0\0\0WEBP", "webp")]:
        client.call("write_file", path="f", content_base64=coded(head + bytes(30)))
        assert client.call("read_file", path="f")["content"][0]["mimeType"] == f"image/{kind}"

    client.call("shell", command="ln -s f link; : >$'two\\nlines'; mkdir none; "
                                 "mkdir /tmp/many; cd /tmp/many; touch {1..1001}")
    assert text(client.call("list_files", depth=2)).splitlines() == [
        "deep/", "deep/er/", "f (42 bytes)", "link -> /task/f", "none/",
        r"two\u000alines (0 bytes)"]
    assert text(client.call("list_files", path="none/")) == "[The folder is empty.]\n"
    assert text(client.call("list_files", path="/tmp/many")).endswith("first 1000 entries.]\n")
    for name, arguments, words in [
        ("read_file", {"path": "absent"}, "No such file"), ("read_file", {}, '"path" must'),
        ("read_file", {"path": "deep"}, "directory"), ("read_file", {"path": "a\0b"}, '"path"'),
        ("read_file", {"path": "link", "offset": 0}, "from 1"),
        ("read_file", {"path": "link", "offset": "2"}, "integer"),
        ("read_file", {"path": "deep/er/a.txt", "offset": 20001}, "ends before"),
        ("write_file", {"path": "f"}, "either"), ("list_files", {"path": "f"}, "Not a directory"),
        ("write_file", {"path": "f", "content_base64": "!"}, "content_base64"),
        ("shell", {"command": "true", "sandbox": "new"}, 'no argument "sandbox"'),
    ]:
        assert_error(client.call(name, **arguments), words)


@pytest.mark.no_vm
def test_edits_are_exact_and_none_is_lost(client):
    def edited(before, **arguments):
        client.call("write_file", path="f", content_base64=coded(before))
        result = client.call("edit_file", path="f", **arguments)
        after = base64.b64decode(stdout(client.call("shell", command="base64 f")))
        assert result["isError"] == (after == before)
        return text(result) if result["isError"] else after

    assert edited(b"\xef\xbb\xbfa\xff b", old_text="b", new_text="") == b"\xef\xbb\xbfa\xff "
    assert edited(b"a\r\nb\r\nc\r\n", old_text="a\nb", new_text="x\ny\n") == b"x\r\ny\r\n\r\nc\r\n"
    assert edited(b"a\r\nb\nc", old_text="b\nc", new_text="d\ne") == b"a\r\nd\ne"
    assert edited(b"a a a", old_text="a", new_text="aa", replace_all=True) == b"aa aa aa"
    assert "more than once" in edited(b"aaa", old_text="aa", new_text="b")
    assert "not in the file" in edited(b"", old_text="a", new_text="b")
    assert "may not be empty" in edited(b"a", old_text="", new_text="b")
    assert "over 8M" in edited(b"a" * 9000, old_text="a", new_text="b" * 1000, replace_all=True)

    client.call("shell", command="seq -f 'echo old%g.' 12 >s; chmod +x s")
    keys = [client.start("edit_file", path="s", old_text=f"old{n}.", new_text=f"new{n}")
            for n in range(1, 13)]
    assert not any(client.answer(key)["isError"] for key in keys)
    assert stdout(client.call("shell", command="./s")).split() == [f"new{n}" for n in range(1, 13)]


@pytest.mark.no_vm
def test_one_sandbox_lasts_and_the_model_hears_when_it_has_gone(client, governed):
    keys = [client.start("shell", command="echo x >>log") for _ in range(4)]
    results = [client.answer(key)["structuredContent"] for key in keys]
    assert sum("note" in each for each in results) == 1
    [first] = running(governed)
    assert stdout(client.call("shell", command="sleep 600 & echo $! >pid; wc -l <log")) == "4\n"
    assert stdout(client.call("shell", command="kill -0 $(<pid)")) == ""
    assert client.call("shell", command="sleep 600", timeout="50ms")["structuredContent"][
        "status"] == "timed_out"

    assert governed("kill", first).returncode == 0
    assert_error(client.call("write_file", path="a", content=""), "expired or was stopped before")
    assert not running(governed)
    key = client.start("shell", command="sleep 600")
    client.progress(key, "Running")
    assert governed("kill", *running(governed)).returncode == 0
    assert_error(client.answer(key), "stopped during this call")
    assert "new sandbox" in text(client.call("list_files"))
    assert "destroyed" in text(client.call("end_sandbox")) and not running(governed)
    assert "no sandbox" in text(client.call("end_sandbox"))


@pytest.mark.no_vm
def test_the_policys_lifetime_ends_a_sandbox(vmless_mayfly):
    with connect(Governed(vmless_mayfly, sessions={"lifetime": "1s"})) as client:
        assert_error(client.call("shell", command="sleep 600"), "expired", "at most 1s")


@pytest.mark.no_vm
def test_a_sandbox_needs_its_grant_and_obeys_the_tasks_rules(vmless_mayfly):
    with connect(Governed(vmless_mayfly, commands=["*"])) as client:
        assert client.call("shell", command="true")["error"]["code"] == -32602
    with connect(Governed(vmless_mayfly, sessions={}, tools={"mail": tool("true")},
                          sequences=[{"after": "mail", "deny": "@run"}])) as client:
        assert stdout(client.call("shell", command="echo 1")) == "1\n"
        assert not client.call("mail")["isError"]
        assert_error(client.call("shell", command="echo 1"), "sequences[0]")
        assert_error(client.call("write_file", path="a", content=""), "sequences[0]")
        assert_error(client.call("read_file", path="/bin/sh"), "sequences[0]")
        assert_error(client.call("list_files"), "sequences[0]")
        assert not client.call("end_sandbox")["isError"]
        assert_error(client.call("shell", command="echo 1"), "sequences[0]")


@pytest.mark.no_vm
def test_the_shell_reaches_none_of_the_policys_own_files(vmless_mayfly):
    folder = vmless_mayfly.cwd
    for name in "token", "tool.sh":
        (folder / name).write_text("the operator's")
    governed = Governed(vmless_mayfly, sessions={}, inputs=["."], outputs=["."],
                        secrets={"TOKEN": {"from_file": "token"}},
                        tools={"t": tool("true", files=["tool.sh"], env={"PRIVATE": "operator's"})})
    with connect(governed) as client:
        assert "operator" not in stdout(client.call("shell", command="env; cat /task/*/*; true"))
        for name in "token", "audit.jsonl", ".":
            assert_error(client.call("shell", command="true", files=[name]), "belongs to mayfly")
        for name in "token", "tool.sh", "policy.json":
            assert_error(client.call("shell", command="echo >x", save=[{"path": "x", "to": name}]),
                         "belongs to mayfly")
    assert (folder / "tool.sh").read_text() == "the operator's"


@pytest.mark.no_vm
def test_long_output_keeps_its_head_and_its_tail(client):
    whole = "€" * 70000 + "\n3 failed\n"
    for name, arguments in [("shell", {"command": "cat"}),
                            ("run_command", {"command": ["sh", "-c", "cat"]})]:
        head, gap, tail = stdout(client.call(name, stdin=whole, **arguments)).split("\n", 2)
        assert whole.startswith(head) and whole.endswith(tail) and len(tail) > 10000
        missing = len(whole.encode()) - len((head + tail).encode())
        assert gap == f"[... {missing} bytes left out ...]"
    assert stdout(client.call("shell", command="cat", stdin="x" * 65536)) == "x" * 65536
    shown = text(client.call("log"))
    assert shown.startswith("1\n2\n") and shown.endswith("\n100000\n") and "stderr" not in shown
    withheld = client.call("quiet")
    assert withheld["isError"] and "99999" not in json.dumps(withheld["content"])


@pytest.mark.no_vm
@pytest.mark.parametrize("name", ["shell", "run_command"])
def test_a_folder_can_be_saved_again(client, governed, name):
    def save(script):
        script = "mkdir -p out/sub; ln -sf sub/a out/link; " + script
        return client.call(name, command=script if name == "shell" else ["sh", "-c", script],
                           save=[{"path": "out"}])

    saved = governed.folder / "reports/out"
    assert not save("echo 1 >out/sub/a; echo 1 >out/b")["isError"]
    result = save("echo 2 >out/sub/a")
    assert not result["isError"] and "skipped" not in result["structuredContent"], result
    assert [(saved / path).read_text() for path in ("link", "b")] == ["2\n", "1\n"]
    result = save("echo 3 >out/sub/a; exit 1")
    assert (saved / "sub/a").read_text() == "2\n" and "--overwrite" not in text(result)


@pytest.mark.no_vm
def test_a_command_brings_back_pictures_and_files(client, governed):
    (governed.folder / "inbox/p.png").write_bytes(png())
    assert stdout(client.call("shell", command="ls", files=["p.png"])) == "p.png\n"
    result = client.call("run_code", language="sh", files=["p.png"], save=[{"path": "t"}],
                         collect=["p.png", "d"],
                         code=r"mkdir d; echo hi >t; cp t d; printf '\377' >'d/u v'; "
                              "truncate -s 4M d/w")
    assert result["content"][1:] == [
        {"type": "image", "mimeType": "image/png", "data": coded(png())},
        {"type": "text", "text": "d/t:\nhi\n"},
        {"type": "resource", "resource": {"uri": "mayfly:///d/u%20v", "blob": "/w==",
                                          "mimeType": "application/octet-stream"}},
        {"type": "text", "text": "d/w:\nleft out, since an answer holds at most 3840K of files"}]


@pytest.mark.long
def test_a_real_vm_goes_idle_and_wakes_with_its_files(fresh_mayfly):
    governed = Governed(fresh_mayfly, sessions={"idle": "2s", "snapshots": {}})
    with connect(governed) as client:
        client.call("write_file", path="a.py", content="print(6 * 7)")
        client.call("shell", command="sleep 900 >log 2>&1 & echo $! >pid")
        [box] = running(governed)
        wait_until(lambda: "paused" in governed("ps").stdout or time.sleep(0.2))
        result = client.call("shell", command="kill -0 $(<pid) && python3 a.py")
        assert (stdout(result), result["structuredContent"]["sandbox"]) == ("42\n", box)
    assert not running(governed)
