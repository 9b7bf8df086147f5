"""Standard streams, exit statuses and the result document."""

import base64
import hashlib
import os
import random
import socket
import subprocess
import threading
import time

import pytest
from harness import PATIENCE, assert_refused, descendants, wait_until

MIB = 1 << 20
SEQ = "".join(f"{number}\n" for number in range(1, 100001))


@pytest.mark.smoke
def test_result_document(mayfly):
    result = mayfly.result("printf 41; printf oops >&2; exit 7")
    usage, sandbox = result.pop("usage"), result.pop("sandbox")
    assert len(result.pop("id")) == 32
    assert result == {
        "returncode": 7, "ok": False, "status": "exited", "exit_code": 7, "signal": None,
        "limit": None, "stdout": "41", "stderr": "oops", "stdout_truncated": False,
        "stderr_truncated": False, "files": [], "file_errors": [], "denials": [], "error": None,
        "skipped": [], "skipped_omitted": 0,
    }
    assert 0 < usage["start_ms"] <= usage["wall_ms"]
    assert 0 <= usage["cpu_ms"] and MIB < usage["max_memory_bytes"] < 1024 * MIB
    assert sandbox["engine"] == os.environ["MAYFLY_ENGINE"]
    assert sandbox["start"] == ("snapshot" if sandbox["engine"] == "kvm" else "cold")
    assert sandbox["image"] == "default" and sandbox["image_digest"].startswith("sha256:")


def test_streams_and_status_stay_apart(mayfly):
    done = mayfly.sh("printf 41; printf oops >&2; exit 7")
    assert (done.stdout, done.stderr, done.returncode) == ("41", "oops", 7)


@pytest.mark.once
def test_text_split_across_reads_and_bytes_that_are_not_text(mayfly):
    result = mayfly.result(r"printf '\342\202'; sleep 1; printf '\254'; printf 'a\377\0b' >&2")
    assert result["ok"] and result["stdout"] == "€" and "stdout_base64" not in result
    assert result["stderr"] == "a\ufffd\0b"
    assert base64.b64decode(result["stderr_base64"]) == b"a\xff\0b"


def test_full_pipes(mayfly):
    done = mayfly.sh("seq 100000 >&2; seq 100000")
    assert len(SEQ) == 588895
    assert done.stdout == SEQ and done.stderr == SEQ


@pytest.mark.once
def test_one_destination_keeps_the_order_of_both_streams(mayfly):
    done = mayfly.sh("for n in 1 2 3; do echo o$n; echo e$n >&2; done", stderr=subprocess.STDOUT)
    assert done.stdout.split() == ["o1", "e1", "o2", "e2", "o3", "e3"]


@pytest.mark.once
def test_output_past_the_limit_is_drained_and_no_character_is_cut(mayfly):
    script = "yes € | tr -d '\\n' | head -c 3000000; printf %1024s >&2"
    result = mayfly.result(script, "--max-output", "1k")
    assert result["ok"] and result["stdout_truncated"] and not result["stderr_truncated"]
    assert result["stdout"] == "€" * 341 and result["stderr"] == " " * 1024


@pytest.mark.once
@pytest.mark.parametrize("holder", [
    "sleep 300 &",
    "setsid sh -c 'echo $$ >/sys/fs/cgroup/cgroup.procs; touch /out; exec sleep 300' &"
    "until [ -e /out ]; do sleep 0.1; done;",
], ids=["child", "child outside its group"])
def test_background_child_that_holds_the_pipe_is_not_waited_for(mayfly, holder):
    assert mayfly.output(f"{holder} echo up", "--timeout", "1h", timeout=200) == "up\n"


@pytest.mark.once
def test_stdin_that_stays_open_is_not_waited_for(mayfly):
    reader, writer = os.pipe()
    assert mayfly.output("echo ok", stdin=reader) == "ok\n"
    os.close(reader)
    os.close(writer)


@pytest.mark.once
def test_no_stdin(mayfly):
    assert mayfly.output("wc -c") == "0\n"
    assert mayfly.output("wc -c", "-n", input="unread") == "0\n"


def test_half_close(mayfly):
    assert mayfly.output("sleep 1; sort", input="b\na\n") == "a\nb\n"


@pytest.mark.long_on_kvm
def test_input_that_is_never_read_does_not_hold_up_the_end(mayfly):
    with open("/dev/zero") as endless:
        assert mayfly.output("head -c 5 | wc -c; sleep 1", stdin=endless) == "5\n"


@pytest.mark.once
def test_arguments_and_environment_arrive_unaltered(mayfly):
    odd = [b"", b"a b", b"new\nline", b"\xff\xfe", b"'\"\\$x", "é€😀".encode(), b"\x01\x7f",
           b"--json"]
    script = 'printf "%s\\0" "${#BIG}" "$ODD" "${EMPTY-unset}" "$LANG" "$@"'
    done = mayfly.run(
        "--env", "BIG=" + "x" * 20000, "--env", "ODD=first", b"--env=ODD=a=b\n\xff", "-e", "EMPTY=",
        "--env", "LANG=C", "--", "sh", "-c", script, "sh", *odd, "y" * 100000, text=False)
    assert done.stdout.split(b"\0") == [b"20000", b"a=b\n\xff", b"", b"C", *odd, b"y" * 100000, b""]


@pytest.mark.once
def test_death_by_signal(mayfly):
    result = mayfly.result("echo a; kill -TERM $$")
    assert (result["status"], result["signal"], result["exit_code"]) == ("signaled", 15, None)
    assert (result["stdout"], result["returncode"]) == ("a\n", 143)


@pytest.mark.once
@pytest.mark.parametrize("args, status, code, named", [
    (["no-such-tool"], 127, "command_not_found", "no-such-tool"),
    (["/etc/passwd"], 126, "not_executable", "/etc/passwd"),
    (["--workdir", "/no/where", "true"], 125, "bad_workdir", "/no/where"),
    (["--user", "nobody-here", "true"], 125, "bad_user", "nobody-here"),
], ids=lambda value: value if isinstance(value, str) and "_" in value else "")
def test_spawn_failure_is_named(mayfly, args, status, code, named):
    result = mayfly.json(*args)
    assert (result["status"], result["returncode"]) == ("spawn_failed", status)
    assert result["error"]["code"] == code and named in result["error"]["message"]
    assert result["exit_code"] is None and result["stderr"] == ""


@pytest.mark.once
def test_script_with_a_missing_interpreter(mayfly, tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\r\necho saved with CRLF\r\n")
    (tmp_path / "tool").chmod(0o755)
    assert_refused(mayfly.run("--in", "tool", "./tool"), "./tool", "interpreter", status=127)


@pytest.mark.long
def test_both_directions_with_readers_that_pause(mayfly):
    data = random.Random(1).randbytes(MIB) * 32
    script = "sleep 3; exec cat"
    with mayfly.popen("run", "--timeout", "5m", "sh", "-c", script, stdin=subprocess.PIPE,
                      text=False) as task:
        feeder = threading.Thread(target=lambda: (task.stdin.write(data), task.stdin.close()))
        feeder.start()
        received = task.stdout.read(MIB)
        time.sleep(3)
        received += task.stdout.read()
        feeder.join()
    assert task.returncode == 0 and len(received) == len(data) and received == data


@pytest.mark.once
def test_vm_is_not_kept_for_a_reader_that_pauses_at_the_end(mayfly):
    with mayfly.popen("run", "sh", "-c", "sleep 300 >&- 2>&- & seq 100000") as task:
        first = task.stdout.readline()
        wait_until(lambda: not descendants(task.pid))
        assert task.poll() is None and first + task.stdout.read() == SEQ
    assert task.returncode == 0


@pytest.mark.long
def test_large_stream(mayfly, tmp_path):
    data = random.Random(2).randbytes(MIB) * 256
    (tmp_path / "in").write_bytes(data)
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as sink:
        done = mayfly.run("--timeout", "10m", "cat", stdin=source, stdout=sink, timeout=700)
    assert done.returncode == 0
    assert hashlib.md5((tmp_path / "out").read_bytes()).digest() == hashlib.md5(data).digest()


@pytest.mark.once
@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_reader_that_leaves_gives_the_command_sigpipe(mayfly, kind):
    ends = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    task = mayfly.popen("run", "yes", stdout=ends[1])
    os.close(ends[1])
    assert os.read(ends[0], 4) == b"y\ny\n"
    os.close(ends[0])
    assert (task.communicate(timeout=PATIENCE)[1], task.returncode) == ("", 141)


@pytest.mark.once
def test_output_that_cannot_be_written_is_an_error(mayfly):
    with open("/dev/full", "w") as full:
        assert_refused(mayfly.sh("echo lost", stdout=full), "No space left")
