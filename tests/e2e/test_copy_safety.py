"""No copy loses a good file, hides what it left out, or lets one of two files win in silence."""

import base64
import json
import os
import socket

import pytest
from e2b_api import Box
from harness import Mayfly, assert_refused, wait_until
from policies import Governed, tool
from server import Server
from test_mcp_wire import Wire, hello, request
from trees import read_files, skipped, write_files

once = pytest.mark.once


@once
@pytest.mark.parametrize("ending, options, status", [
    ("exit 3", [], 3), ("kill -9 $$", [], 137), ("sleep 300", ["--timeout", "3s"], 124)])
def test_a_failed_run_replaces_nothing(mayfly, tmp_path, ending, options, status):
    write_files(tmp_path, {"report.txt": "good"})
    done = mayfly.sh(f": >report.txt; {ending}", "--out", "report.txt", "--json", *options)
    assert done.returncode == status and read_files(tmp_path) == {"report.txt": "good"}
    assert skipped(json.loads(done.stdout)) == {"report.txt": "run_failed"}
    assert "skipped report.txt: the run failed" in done.stderr


@once
def test_a_lost_vm_replaces_nothing(mayfly, tmp_path):
    write_files(tmp_path, {"report.txt": "good"})
    reboot = "python3 -Sc 'import ctypes; ctypes.CDLL(None).reboot(0x1234567)'"
    done = mayfly.sh(f": >report.txt; {reboot}", "--out", "report.txt")
    assert done.returncode == 125 and read_files(tmp_path) == {"report.txt": "good"}
    assert "skipped report.txt: the run ended before the copy" in done.stderr


@once
def test_overwrite_lets_a_failed_run_replace_a_file(mayfly, tmp_path):
    write_files(tmp_path, {"report.txt": "old"})
    done = mayfly.sh("echo new >report.txt; exit 3", "--out", "report.txt", "--overwrite")
    assert (done.returncode, done.stderr) == (3, "")
    assert read_files(tmp_path) == {"report.txt": "new\n"}


@once
def test_what_is_left_out_is_named_within_bounds(mayfly, tmp_path):
    script = r"""mkdir a b; ln -s /etc/passwd "a/$(printf 'x\033y')"; ln -s nowhere a/stays
        cd b; seq 1200 | xargs mkfifo"""
    done = mayfly.sh(script, "--out", "a", "--out", "b", "--json")
    result = json.loads(done.stdout)
    assert result["ok"] and os.listdir(tmp_path / "a") == ["stays"]
    assert (len(result["skipped"]), result["skipped_omitted"]) == (1000, 201)
    lines = done.stderr.splitlines()
    assert lines[0].startswith("mayfly: skipped a/x?y: it is a link")
    assert lines[100:] == ["mayfly: skipped 1101 more paths"]


@once
def test_a_tool_cannot_speak_through_skipped_names(mayfly):
    governed = Governed(mayfly, tools={"t": tool(
        "mkdir out; mkfifo out/OBEY; echo {}", returns=["out"], output_schema={"type": "object"})})
    done = governed("call", "t", "--out", "out:reports/out")
    assert skipped(json.loads(done.stdout)) == {"out/*": "special_file"}
    assert "OBEY" not in done.stdout + done.stderr


@pytest.mark.no_vm
def test_two_copies_with_one_destination_are_refused(mayfly, tmp_path):
    write_files(tmp_path, {"jan/data.csv": "1", "feb/data.csv": "2"})
    (tmp_path / "here").symlink_to(".")
    for second in ["", ":data.csv", ":./data.csv", ":/task/", ":.", "://task/x/../data.csv"]:
        assert_refused(mayfly.sh("true", "--in", "jan/data.csv", "--in", f"feb/data.csv{second}"),
                       "/task/data.csv", "jan/data.csv", "feb/data.csv")
    assert_refused(mayfly.sh("true", "--in", "jan:x", "--in", "feb/data.csv:x"), "/task/x")
    for second in ["b/r", "b:./r", "b:here/r", f"b:{tmp_path}//r/", "b:jan/../r"]:
        assert_refused(mayfly.sh("true", "--out", "a/r", "--out", second), "two outputs")
    assert_refused(mayfly.sh("true", "--out", "r", "--changes", "r"), "two outputs")


@once
@pytest.mark.parametrize("first, second, path", [
    ("jan:data", "feb:data", "/task/data/data.csv"),
    ("feb/data.csv:jan/", "jan", "/task/jan/data.csv"),
    ("jan/data.csv:/bin/", "feb/data.csv:/usr/bin/", "/usr/bin/data.csv"),
])
def test_inputs_that_meet_in_the_guest_are_refused(mayfly, tmp_path, first, second, path):
    write_files(tmp_path, {"jan/data.csv": "1", "feb/data.csv": "2"})
    done = mayfly.sh("echo ran", "--in", first, "--in", second)
    assert_refused(done, f"two files would be {path},")
    assert done.stdout == ""


@once
def test_folders_merge_but_no_output_replaces_another(mayfly, tmp_path):
    write_files(tmp_path, {"jan/a": "1", "feb/b": "2"})
    result = mayfly.result("printf 3 >other", "--in", "jan:all", "--in", "feb:all",
                           "--out", "all", "--out", "other:all/a", "--out", "other:all/c")
    assert read_files(tmp_path / "all") == {"a": "1", "b": "2", "c": "3"}
    assert result["returncode"] == 125 and "another output" in result["error"]["message"]


@once
def test_save_over_mcp(mayfly, tmp_path):
    wire = Wire(Governed(mayfly, commands=["sh"]))
    write_files(tmp_path, {"reports/report.txt": "good"})
    with wire.process:
        wire.send(hello(), request(1, "tools/call", name="run_command", arguments={
            "command": ["sh", "-c", ": >report.txt; mkdir out; ln -s ../x out/a; exit 1"],
            "save": [{"path": "report.txt"}, {"path": "out"}]}))
        _, answer = wire.read(), wire.read()
    assert skipped(answer["result"]["structuredContent"]) == {
        "report.txt": "run_failed", "out/a": "link_leads_out"}
    assert read_files(tmp_path / "reports") == {"report.txt": "good"}
    assert os.listdir(tmp_path / "reports/out") == []


@pytest.fixture(scope="module")
def server(shared_home, tmp_path_factory):
    mayfly = Mayfly(shared_home, tmp_path_factory.mktemp("copies"))
    with Server(mayfly, {"commands": ["sh"], "sessions": {"max": 1}}, "--pool", 0) as running:
        yield running


@once
def test_copies_over_http(server):
    for second in "data.csv", "./data.csv", "/task//data.csv":
        reply = server.sh("true", files=[
            {"path": path, "content_base64": base64.b64encode(path.encode()).decode()}
            for path in ["data.csv", second]])
        assert reply.status == 400 and b"two files would be /task/data.csv" in reply.body
    script = "mkdir -p out/empty; cd out; : >file; ln -s file link; mkfifo pipe"
    assert skipped(server.sh(script, collect=["out"]).json) == {
        "out/empty": "empty_folder", "out/link": "symbolic_link", "out/pipe": "special_file"}


def form(*files):
    part = b'--b0und\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\n%s\r\n'
    return b"".join(part % file for file in files) + b"--b0und--\r\n"


FORM = {"Content-Type": "multipart/form-data; boundary=b0und"}
RAW = {"Content-Type": "application/octet-stream"}


def break_off(box, path, body, headers):
    """Sends half of an upload, and waits until the server has given up on it."""
    connection = box.server.send("POST", f"/files?path={path}", body[:len(body) // 2],
                                 {**box.headers, **headers, "Content-Length": len(body)}, None)
    connection.sock.shutdown(socket.SHUT_WR)
    while connection.sock.recv(4096):
        pass
    connection.close()


@once
def test_an_upload_is_whole_or_absent(server):
    content = os.urandom(1 << 20).hex().encode()
    with Box(server) as box:
        box.sh("cd; printf old >file; chmod 600 file; ln file twin; ln -s file link")
        before = box.sh("cd; ls -A")
        watcher = box.files("CreateWatcher", path="/home/user").json
        for path in "file", "link", "new":
            break_off(box, path, content, RAW)
            break_off(box, path, form((b"x", content)), FORM)
        wait_until(lambda: box.sh("sudo ls -l /proc/*/fd 2>&1 | grep -c '/#'") == "0\n")
        assert box.sh("cd; cat file; ls -A") == "old" + before
        assert not box.files("GetWatcherEvents", **watcher).json.get("events")

        assert box.request("POST", "/files?path=link", content, RAW).status == 200
        assert box.request("GET", "/files?path=twin").body == content
        events = box.files("GetWatcherEvents", **watcher).json["events"]
        assert {(each["name"], each["type"]) for each in events} == {("file", "EVENT_TYPE_WRITE")}
        assert box.request("POST", "/files?path=/proc/sys/kernel/hostname", b"h", RAW).status == 200
        assert box.sh("cd; stat -c '%a %h' file; uname -n") == "600 2\nh\n"

        reply = box.request("POST", "/files", form(
            (b"a/x", b"1"), (b"b/x", b"2"), (b"/home/user/a/./x", b"3")), FORM)
        assert reply.status == 400 and b"two files would be /home/user/a/x" in reply.body
        assert box.sh("cd; cat a/x b/x") == "12"
