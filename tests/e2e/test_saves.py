"""What the commands that save a sandbox store, and what they refuse to start from."""

import contextlib
import json
import os
import platform
import shutil
import signal
import socket
import struct
import subprocess
import time
import zlib
from pathlib import Path

import pytest
from harness import arguments_of, assert_refused, descendants, is_running, wait_until
from upstreams import Server, Web, pinned

SMALL = "--memory", "128M", "--disk", "64M"
# Counts in memory alone, and tells its count when it is asked.
COUNTER = """mkfifo /ask /answer; echo kept >/file
    (n=0; while :; do read -r _ </ask; echo $((n += 1)) >/answer; done) >/dev/null 2>&1 &"""
COUNT = "echo >/ask; cat /answer"
ENGINE = os.environ.get("MAYFLY_ENGINE")


class Sandbox:
    def __init__(self, mayfly, *options):
        self.mayfly = mayfly
        self.id = self.must("create", *options).strip()
        self.folder = mayfly.home / "sandboxes" / self.id
        self.file = self.folder / "snapshot"

    def must(self, *words):
        done = self.mayfly(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def __call__(self, command, *options):
        return self.must(command, *options, self.id)

    def sh(self, script):
        return self.must("exec", self.id, "--", "sh", "-c", script).strip()

    def state(self):
        listed = json.loads(self.must("ps", "--json"))
        return {each["id"]: each["state"] for each in listed}[self.id]

    def refuses_to_resume(self, content, *words):
        self.file.unlink()
        self.file.write_bytes(content)
        assert_refused(self.mayfly("resume", self.id), *words)
        assert (self.state(), self.file.read_bytes()) == ("paused", content)


@pytest.fixture
def box(mayfly):
    box = Sandbox(mayfly, *SMALL)
    box.sh(COUNTER)
    yield box
    mayfly("kill", box.id)


def flipped(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1:]


def with_machine_state(content, change):
    """A snapshot whose machine's state has been changed, with checksums that are right."""
    header = bytearray(content[:4096])
    size, = struct.unpack_from("<Q", header, 208)
    state = change(content[-size:])
    struct.pack_into("<I", header, 216, zlib.crc32(state))
    struct.pack_into("<I", header, 16, zlib.crc32(header[20:]))
    return bytes(header) * 2 + content[8192:-size] + state


def supervisor_of(box):
    with socket.socket(socket.AF_UNIX) as control:
        folder = os.open(box.folder, os.O_PATH)
        control.connect(f"/proc/self/fd/{folder}/control")
        os.close(folder)
        return struct.unpack("3i", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


@pytest.mark.skipif(ENGINE == "kvm", reason="on kvm a paused sandbox has no process")
def test_a_frozen_sandbox_stands_still_and_its_files_outlast_its_supervisor(box):
    box.sh("(while :; do echo >>/dev/shm/ticks; done) >/dev/null 2>&1 &")
    assert box.sh(COUNT) == "1"
    box("pause")
    supervisor = supervisor_of(box)
    qemu, = (pid for pid in descendants(supervisor) if "qemu-system" in arguments_of(pid)[0])
    busy = cpu_ticks(qemu)
    time.sleep(1)
    assert box.state() == "paused" and cpu_ticks(qemu) - busy <= 5
    box("resume")
    assert box.sh(f"{COUNT}; echo later >>/file") == "2"
    before = time.time()
    assert before - 2 < float(box.sh("date +%s")) < time.time() + 1

    box("pause")
    os.kill(supervisor, signal.SIGKILL)
    wait_until(lambda: not is_running(qemu))
    box("resume", "--disk-only")
    assert box.sh("cat /file; ls /dev/shm").split() == ["kept", "later"]


@pytest.mark.long
@pytest.mark.once
def test_a_frozen_sandbox_outlasts_a_shutdown_in_any_order(box):
    for number, part in enumerate(["supervisor", "qemu-system", "monitor", "all"]):
        box.sh(f"echo {number} >/file")
        box("pause")
        supervisor = supervisor_of(box)
        family = [supervisor, *descendants(supervisor)]
        chosen = {"supervisor": [supervisor], "all": family}.get(part) or [
            pid for pid in family if part in arguments_of(pid)[0]]
        assert chosen
        for pid in chosen:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM if part in ("supervisor", "all") else signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, family)))
        assert box.state() == "paused"
        box("resume")
        assert box.sh("cat /file") == str(number)


@pytest.mark.kvm
def test_a_snapshot_is_small_and_outlasts_its_template(fresh_mayfly):
    box = Sandbox(fresh_mayfly, *SMALL)
    try:
        box.sh(COUNTER)
        box("pause")
        idle, base = box.file.stat().st_size, (box.folder / "base").stat()
        assert base.st_nlink == 2 and idle < base.st_blocks * 512 // 3
        shutil.rmtree(fresh_mayfly.home / "templates")
        box("resume")
        box.sh("head -c 8M /dev/urandom >/dev/shm/x; cksum /dev/shm/x >/sum")
        assert box.sh(COUNT) == "1"
        box("pause")
        assert 8 << 20 < box.file.stat().st_size - idle < 12 << 20
        assert (box.folder / "base").stat().st_ino == base.st_ino
        box("resume")
        assert box.sh(f"cksum /dev/shm/x | cmp - /sum && {{ {COUNT}; }}") == "2"
    finally:
        fresh_mayfly("kill", box.id)


@pytest.mark.kvm
def test_memory_that_cannot_be_used_is_refused_and_the_disk_still_boots(box):
    box("pause")
    sound = box.file.read_bytes()
    box.refuses_to_resume(flipped(sound, len(sound) - 100000), "damaged", "memory", "--disk-only")
    if platform.machine() == "x86_64":
        # The guest's CPUID has the maker's name, of which this is the first part.
        def of_another_maker(state):
            return state.replace(b"Auth", b"Else").replace(b"Genu", b"Else")
        box.refuses_to_resume(with_machine_state(sound, of_another_maker),
                              "incompatible processor", "--disk-only")
    box.refuses_to_resume(sound[:len(sound) - 100000], "damaged", "--disk-only")
    box("resume", "--disk-only")
    assert box.sh("cat /file") == "kept"


@pytest.mark.long
def test_egress_works_after_a_pause(mayfly, tmp_path):
    with Server(Web) as web:
        policy = tmp_path / "policy.json"
        policy.write_text(json.dumps({
            "version": 1, "commands": ["*"], "images": ["default"], "engines": [ENGINE],
            "sessions": {"snapshots": {"max": 9}}, "egress": [pinned("web.test", web)]}))
        box = Sandbox(mayfly, *SMALL, "--policy", policy, "--allow", f"web.test:{web.port}")
        try:
            box("pause")
            box("resume")
            url = f"http://web.test:{web.port}/"
            assert box.sh(f"curl -s -o /dev/null -w %{{http_code}} {url}") == "200"
        finally:
            mayfly("kill", box.id)


def write_disk(content, path):
    """Unpacks a snapshot's disk, by docs/snapshot-format.md."""
    size, = struct.unpack_from("<Q", content, 40)
    blocks, _, index = struct.unpack_from("<3Q", content, 128)
    with open(path, "wb") as disk:
        disk.truncate(size)
        for start, length, at in struct.iter_unpack("<3Q", content[8192 + blocks:][:index]):
            os.pwrite(disk.fileno(), content[at:at + length], start)


@pytest.mark.long
def test_the_disk_is_consistent_however_busy_the_guest(box, tmp_path):
    box.sh("""(n=0; while :; do d=/busy/$(((n += 1) % 9)); rm -rf $d; mkdir -p $d/a/b
        head -c $((n % 7 + 1))00000 /dev/urandom >$d/a/new; mv $d/a/new $d/a/b/file
        done) >/dev/null 2>&1 &
        until [ -d /busy/8 ]; do sleep 0.1; done""")
    for _ in range(3):
        snapshot = box.must("snapshot", "create", box.id, "busy").strip()
        write_disk((box.folder.parent / snapshot / "snapshot").read_bytes(), tmp_path / "disk")
        box.must("snapshot", "remove", snapshot)
        check = subprocess.run(["/sbin/e2fsck", "-fn", tmp_path / "disk"], capture_output=True)
        assert check.returncode == 0, check.stdout.decode()
        assert b"busy" in (tmp_path / "disk").read_bytes()


@pytest.mark.long
def test_a_damaged_disk_is_refused_but_can_be_salvaged(box):
    box("pause", "--disk-only")
    sound = box.file.read_bytes()
    box.refuses_to_resume(flipped(sound, sound.index(b"kept\n")), "damaged", "its disk")
    assert_refused(box.mayfly("resume", "--disk-only", box.id), "snapshot salvage")

    damaged = box.file.read_bytes()
    box.must("snapshot", "salvage", box.id, "rescued")
    box.must("snapshot", "salvage", "rescued", "again")
    copy = Sandbox(box.mayfly, "--from", "again")
    assert (copy.sh("cat /file"), box.file.read_bytes()) == ("jept", damaged)
    copy("kill")
    box.must("snapshot", "remove", "rescued", "again")

    disk_index = 8192 + struct.unpack_from("<Q", sound, 128)[0]
    box.refuses_to_resume(flipped(sound, disk_index), "its disk's index")
    assert_refused(box.mayfly("snapshot", "salvage", box.id, "rescued"), "its disk's index")
    later = bytearray(flipped(sound[:4096], 4000))
    struct.pack_into("<I", later, 16, zlib.crc32(later[20:]))
    box.refuses_to_resume(bytes(later) * 2 + sound[8192:], "later release")
    box.file.write_bytes(sound)
    box("resume")
    assert box.sh("cat /file") == "kept"
