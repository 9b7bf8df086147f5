"""Guests whose kernel or agent is hostile. Each costs its own VM, and a neighbour runs on."""

import json
import os
import struct
import subprocess
import time

import pytest

from harness import (BUILD, PATIENCE, Mayfly, assert_refused, descendants, is_running,
                     process_status)
from installing import installation

on_kvm = pytest.mark.kvm  # under qemu, the registers are QEMU's and not ours


@pytest.fixture(scope="module")
def neighbour(shared_home):
    with Mayfly(shared_home, None).popen("run", "--timeout", "none", "--", "cat",
                                         stdin=subprocess.PIPE) as task:
        yield task
        assert task.communicate(timeout=PATIENCE) == ("", "") and task.returncode == 0


@pytest.fixture(autouse=True)
def neighbour_still_answers(neighbour):
    yield
    print("hello", file=neighbour.stdin, flush=True)
    assert neighbour.stdout.readline() == "hello\n"


def watch(task):
    """Waits for mayfly, checks that it left no process and stayed small, and returns its output."""
    children, peak, deadline = set(), 0, time.monotonic() + PATIENCE
    while True:
        children.update(descendants(task.pid))
        peak = max(peak, int(process_status(task.pid).get("VmHWM", "0").split()[0]))
        try:
            streams = task.communicate(timeout=0.5)
            break
        except subprocess.TimeoutExpired:
            if time.monotonic() > deadline:
                task.kill()
    assert task.returncode >= 0 and not any(map(is_running, children))
    assert peak < 32 << 10
    return subprocess.CompletedProcess(task.args, task.returncode, *streams)


BROKE = "the guest broke its machine's rules: "
LIVED = "failed to boot: it is still running"


@pytest.mark.parametrize("defect, words", [
    ("nothing", LIVED),
    ("range_past_region", BROKE + "a descriptor points outside memory"),
    ("range_that_wraps", BROKE + "a descriptor points outside memory"),
    ("head_out_of_range", BROKE + "a descriptor index is out of range"),
    ("head_twice", LIVED),
    ("endless_chain", BROKE + "a descriptor chain is too long"),
    ("index_that_wraps", BROKE + "a virtqueue offers more chains than it holds"),
    ("lengths_that_overflow", BROKE + "a descriptor chain holds too many bytes"),
    ("short_packet", BROKE + "a vsock packet is shorter than it says"),
    ("console_flood", LIVED),
    ("nesting", "failed to boot: nesting is off"),
    *(pytest.param(defect, BROKE + words, marks=on_kvm) for defect, words in [
        ("queue_resized", "a queue was changed while in use"),
        ("queue_that_is_missing", "a queue that does not exist was notified"),
        ("config_out_of_range", "a read is outside a device's configuration"),
        ("wide_access", "a device register was read with the wrong width"),
        ("device_that_is_missing", "it used hardware that it does not have"),
    ]),
], ids=lambda value: "" if " " in value else value)
def test_a_hostile_kernel(shared_home, tmp_path, defect, words):
    slot = b"name of the defect".ljust(32, b"\0")
    kernel = (BUILD / "tests/defects").read_bytes().replace(slot, defect.encode().ljust(32, b"\0"))
    mayfly = installation(tmp_path, shared_home, "vmlinux", kernel)
    done = watch(mayfly.popen("run", "--cold", "--memory", "4G", "--disk", "8M", "--", "true"))
    assert_refused(done, words)


# The frames of vmm/protocol/protocol.h

def frame(kind, payload=b"", process=0):
    return struct.pack("<III", len(payload), kind, process) + payload


def exited(**claim):
    return frame(27, json.dumps({"oom_kills": 0, **claim}).encode(), 1)


def entry(kind, name, *content, target=b"", mode=0o755):
    return b"".join([frame(48, struct.pack("<HHIqQ", kind, mode, 0, 0, 0) + name + b"\0" + target
                           + b"\0"), *content])


FILE, FOLDER, SYMLINK, HARD_LINK = 1, 2, 3, 4
WELCOME, PONG, END = frame(2, struct.pack("<I", 1)), frame(4), frame(51)
STARTED = WELCOME + frame(18, struct.pack("<I", 7), 1)
STREAM_ENDS = frame(20, process=1) + frame(21, process=1)
SUCCEEDED = STARTED + exited(exit_code=0) + STREAM_ENDS
DATA = frame(49, b"text")


@pytest.fixture(scope="module")
def rogue(shared_home, tmp_path_factory):
    """Runs mayfly, in a folder, with an agent that sends the given bytes. Returns the result."""
    folder = tmp_path_factory.mktemp("rogue")
    subprocess.run(["objcopy", "--strip-all", BUILD / "tests/rogue_agent", folder / "init"],
                   check=True)
    initramfs = subprocess.run(["cpio", "--quiet", "-o", "-H", "newc"], input=b"init", cwd=folder,
                               stdout=subprocess.PIPE, check=True).stdout
    mayfly = installation(folder, shared_home, "initramfs", initramfs)

    def run(cwd, script, *options):
        done = watch(mayfly.popen("run", "--json", "--memory", "64M", "--disk", "8M", *options,
                                  "--", *(part.hex() for part in script), cwd=cwd, text=False))
        assert done.stderr == b"" and b"\033" not in done.stdout
        return {**json.loads(done.stdout.decode()), "returncode": done.returncode}
    return run


def assert_failed(result, code, words):
    assert (result["returncode"], result["ok"], result["status"]) == (125, False, "error")
    assert result["error"]["code"] == code and words in result["error"]["message"]


@pytest.mark.once
@pytest.mark.parametrize("sent, code, words", [
    (struct.pack("<III", 0xFFFFFFFF, 2, 0), "guest_protocol", "too large"),
    (frame(2, struct.pack("<I", 2)), "guest_protocol", "another version"),
    (WELCOME + exited(exit_code=0) + STREAM_ENDS, "guest_protocol", "out of place"),
    (STARTED + frame(20, b"text", 2), "guest_protocol", "unknown process"),
    (STARTED + STREAM_ENDS + frame(20, b"text", 1), "guest_protocol", "without credit"),
    (STARTED + frame(27, b"[" * 5000, 1), "guest_protocol", "malformed"),
    (STARTED + exited(exit_code=256) + STREAM_ENDS, "guest_protocol", "malformed"),
    (WELCOME + frame(5, b'{"code": "denied", "message": "\\u001b[2Jno\\n"}', 1), "guest_error",
     "?[2Jno?"),
], ids=["oversized", "version", "out of order", "stranger", "after the end", "nested", "exit code",
        "posing as the host"])
def test_a_bad_frame(rogue, tmp_path, sent, code, words):
    assert_failed(rogue(tmp_path, [sent]), code, words)


@pytest.mark.long_on_kvm
def test_endless_output_is_cut_off(rogue, tmp_path):
    flood = frame(20, b"x" * 60000, 1)
    result = rogue(tmp_path, [STARTED, flood], "--timeout", "1s", "--max-output", "1K")
    assert result["stdout"] == "x" * 1024 and result["stdout_truncated"]
    if result["status"] != "timed_out":
        assert_failed(result, "guest_protocol", "without credit")


@pytest.mark.long
def test_endless_chatter_does_not_put_off_the_deadline(rogue, tmp_path):
    result = rogue(tmp_path, [STARTED, PONG * 10], "--timeout", "100ms")
    assert (result["status"], result["returncode"]) == ("timed_out", 124)


ROOT = entry(FOLDER, b"")
SECRET = entry(FILE, b"secret", DATA, END)
BAD = "guest_protocol"


@pytest.mark.once
@pytest.mark.parametrize("tree, repeated, code, words", [
    (entry(FOLDER, b"..", SECRET, END), b"", BAD, "illegal"),
    (entry(FILE, b"../secret", DATA, END), b"", BAD, "illegal"),
    (entry(SYMLINK, b"a", END, target=b"..") + entry(FOLDER, b"a", SECRET, END), b"", BAD, "order"),
    (entry(HARD_LINK, b"a", END, target=b"../secret"), b"", BAD, "outside the copy"),
    (entry(FILE, b"a", END, mode=0o4755), b"", BAD, "malformed"),
    (entry(FILE, b"a"), DATA * 100, "too_large", "larger than the disk"),
    (b"", entry(FOLDER, b"a"), "too_large", "256 folders"),
], ids=["parent", "slash", "by a link", "hard link", "setuid", "endless file", "endless depth"])
def test_a_hostile_tree(rogue, tmp_path, tree, repeated, code, words):
    (tmp_path / "secret").write_text("kept")
    script = [SUCCEEDED, b"", ROOT + tree + (b"" if repeated else END), repeated]
    result = rogue(tmp_path, script, "--out", "out")
    assert (result["returncode"], result["ok"]) == (125, False)
    assert result["error"]["code"] == code and words in result["error"]["message"]
    assert sorted(os.listdir(tmp_path)) == ["out", "secret"]
    assert ((tmp_path / "secret").read_text(), (tmp_path / "secret").stat().st_nlink) == ("kept", 1)
    assert not [name for _, _, names in os.walk(tmp_path / "out") for name in names]


@pytest.mark.once
def test_odd_names_stay_names(rogue, tmp_path):
    names = sorted([b"\033[2J\n", b"-rf", b"$(a)", b"..\\a", b"\xff\xfe", b"n" * 255])
    tree = b"".join(entry(FILE, name, DATA, END, mode=0o777) for name in names)
    result = rogue(tmp_path, [SUCCEEDED, b"", ROOT + tree + END], "--out", "out")
    assert result["ok"] and len(result["files"]) == len(names)
    assert sorted(os.listdir(bytes(tmp_path / "out"))) == names
    assert {file.stat().st_mode & 0o7777 for file in (tmp_path / "out").iterdir()} == {0o775}
