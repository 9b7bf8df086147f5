"""A state folder that fills: who is stopped, what they are told, and what goes on working."""

import contextlib
import glob
import json
import os
import random
import resource
import subprocess

import pytest

from e2b_api import Box, messages
from harness import PATIENCE, assert_refused, descendants, wait_until
from server import Server
from small_disk import IS_ROOT, MIB, fill, free_space, on_tmpfs

SMALL = ("--memory", "256M", "--timeout", PATIENCE)
FLOOD = "yes | head -c 400000000 >big"
REREAD = "sync; echo 3 >/proc/sys/vm/drop_caches; cksum <file | cmp - sum && echo intact"
OVERLAYFS = 'cd "$0"; mkdir l u w; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none "$0"'


def evict_files(pid, folder):
    """Has the host write out, and then forget, the files in `folder` that a task has open."""
    subprocess.run(["sync", "--file-system", folder], stderr=subprocess.DEVNULL)
    for link in (link for each in descendants(pid) for link in glob.glob(f"/proc/{each}/fd/*")):
        with contextlib.suppress(FileNotFoundError):
            if os.stat(link).st_dev == folder.stat().st_dev:
                with open(link, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def small(mayfly):
    with on_tmpfs(mayfly, "100m") as small:
        yield small


def test_the_sandbox_that_fills_the_folder_ends_and_its_neighbour_does_not(small, tmp_path):
    script = f"""echo up; read -r _; head -c 4000000 /dev/urandom >file; cksum <file >sum
                 {REREAD}"""
    with small.popen("run", *SMALL, "--", "sh", "-c", script, stdin=subprocess.PIPE) as neighbour:
        assert neighbour.stdout.readline() == "up\n"
        before = free_space(small)
        result = small.result(FLOOD, *SMALL, "--out", "big")
        assert (result["ok"], result["status"], result["returncode"]) == (False, "error", 125)
        assert result["error"]["code"] == "disk_full"
        assert "state folder" in result["error"]["message"]
        assert not (tmp_path / "big").exists()
        assert b'"disk_full"' in (small.view / "audit.jsonl").read_bytes()
        assert free_space(small) > before - MIB
        assert neighbour.communicate("go\n", timeout=PATIENCE) == ("intact\n", "")


@pytest.mark.once
def test_a_session_that_fills_the_folder_is_told_why_it_ended(small):
    with Server(small, {"sessions": {"max": 1}}, "--pool", 0) as server, Box(server) as box:
        *_, last = messages(box.start(f"{FLOOD}; sync"))
        assert last["error"]["code"] == "resource_exhausted", last
        assert "state folder" in last["error"]["message"]
        [result] = wait_until(lambda: box.audited("result"))
        assert "disk_full" in json.dumps(result)


@pytest.mark.long_on_kvm
def test_a_folder_that_another_program_has_filled(small):
    """A running guest's memory needs no more room, and no new one starts until there is some."""
    script = "echo up; read -r _; exec python3 -Bc 'print(len(b\"x\" * (150 << 20)))'"
    with small.popen("run", *SMALL, "--", "sh", "-c", f"sync; {script}",
                     stdin=subprocess.PIPE) as running:
        assert running.stdout.readline() == "up\n"
        foreign = fill(small, leave=3 * MIB)
        error = small.result("true", *SMALL)["error"]
        assert error["code"] == "disk_full" and "mke2fs" not in error["message"]
        assert free_space(small) == 3 * MIB
        report = json.loads(small("doctor", "--json").stdout)
        assert "No space left" in report["setup"]["state"]["detail"]
        foreign.write_bytes(b"")
        fill(small, leave=8 * MIB)
        assert running.communicate("go\n", timeout=PATIENCE) == (f"{150 << 20}\n", "")
        assert free_space(small) > 7 * MIB
    foreign.unlink()
    assert small.output("echo again", *SMALL) == "again\n"


@pytest.mark.long
@pytest.mark.once
@pytest.mark.skipif(not IS_ROOT, reason="only root can make a loop device")
@pytest.mark.parametrize("on_top", ["true", OVERLAYFS], ids=["ext4", "overlayfs"])
def test_a_write_that_the_host_loses_later(mayfly, tmp_path, on_top):
    """As on a thinly provisioned volume: the file system has room, and its device does not. With
    dioread_lock, ext4 goes on after that, and the lost blocks read as zeros."""
    thin = 'truncate -s 500M "$0/thin"; mke2fs -qt ext4 -b4096 -N64 -O ^has_journal "$0/thin"; ' \
        f'fallocate -l 5M "$0/thin"; mount -o loop,dioread_lock "$0/thin" "$0"; {on_top}'
    script = f"yes | head -c 60000000 >file; cksum <file >sum; sync; echo up; read -r _; {REREAD}"
    with on_tmpfs(mayfly, "30m", then=thin) as small, \
            small.popen("run", *SMALL, "--cold", "--audit", tmp_path / "log", "--", "sh", "-c",
                        script, stdin=subprocess.PIPE) as task:
        if task.stdout.readline():
            evict_files(task.pid, small.view)
        output, errors = task.communicate("go\n", timeout=PATIENCE)
        assert (task.returncode, output) == (125, "") and "the sandbox ended because" in errors


@pytest.mark.no_vm
def test_an_image_leaves_the_kept_room(mayfly, tmp_path):
    """It would fit, but for the room that is kept."""
    (tmp_path / "root").mkdir()
    (tmp_path / "root/file").write_bytes(random.randbytes(2 * MIB))
    with on_tmpfs(mayfly, "100m") as small:
        foreign = fill(small, leave=8 * MIB)
        assert_refused(small("image", "import", "a", "root"), "No space left", "state folder")
        assert free_space(small) == 8 * MIB
        foreign.unlink()
        assert small("image", "import", "a", "root").returncode == 0


@pytest.mark.no_vm
def test_a_limit_on_file_size_is_named(fresh_mayfly):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))

    assert_refused(fresh_mayfly.run("--", "true", preexec_fn=limit), "File too large", "limit")
