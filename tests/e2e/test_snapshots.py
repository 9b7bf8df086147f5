"""Saving a running VM and resuming it, at the engine's interface."""

import pytest
from architecture import NATIVE
from harness import BUILD, Mayfly


@pytest.fixture
def snapshots(mayfly):
    return Mayfly(mayfly.home, mayfly.cwd, BUILD / "tests/snapshots")


@pytest.mark.kvm
def test_copies_keep_processes_memory_and_disk_and_then_diverge(snapshots):
    start = """mkfifo /ask /answer; head -c 3000000 /dev/urandom >/file; cksum /file >/sum
        (n=0; while :; do read -r _ </ask; echo $((n += 1)) >/answer; done) >/dev/null 2>&1 &"""
    count = """sync; echo 3 >/proc/sys/vm/drop_caches; cksum /file | cmp - /sum
        taskset -c 1 sleep 0.05; echo >/ask; cat /answer"""
    change = "head -c 9999 /dev/urandom >>/file; cksum /file >/sum; " + count
    done = snapshots(start, count, "sealed", count, "save", count,
                     "resume", change, "resume", change, "save", "resume", count,
                     "flatten", "resume", count)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split() == ["1", "not_saved", "2", "3", "3", "3", "4", "4"]


@pytest.mark.kvm
def test_a_snapshot_cannot_name_other_registers(snapshots):
    swap = f"swap {NATIVE.saved_register:x} {NATIVE.forbidden_register:x}"
    done = snapshots("save", "resume", "echo sound", swap, "resume", "echo damaged")
    assert (done.returncode, done.stdout) == (1, "sound\n")
    assert "damaged" in done.stderr


def test_the_disk_alone_boots_with_what_was_not_yet_written_back(snapshots):
    write = """head -c 3000000 /dev/urandom >/file; cksum /file >>/sums
        rm /etc/passwd; touch /dev/shm/x"""
    check = """cksum /file | cmp - /sums; ls /etc/passwd /dev/shm 2>/dev/null
        echo >>/boots; wc -l </boots"""
    done = snapshots(write, "save", "freeze", "echo later >/sums", "boot", check,
                     "save", "boot", check)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split() == ["/dev/shm:", "1", "/dev/shm:", "2"]
