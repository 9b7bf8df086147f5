"""Limits on time, memory and disk, and tasks that run into them."""

import os
import time

import pytest
from harness import PATIENCE, assert_refused, descendants, process_status

MIB = 1 << 20
SMALL = ("--memory", "256M", "--timeout", "4m")
# What the host may use beyond --memory, for mayfly and all its children. See docs/guest.md.
OVERHEAD = {"kvm": 32 * MIB, "qemu": 192 * MIB, "libvirt": 256 * MIB}


def peak_memory(task):
    """Follows a task to its end, and returns the sum of its processes' peak resident sizes."""
    peaks = {}
    pids = [task.pid]
    for turn in range(PATIENCE * 5):
        if turn < 10 or turn % 10 == 0:
            pids = [task.pid, *descendants(task.pid)]
        for pid in pids:
            status = process_status(pid)
            if "VmHWM" in status:
                peaks[pid] = int(status["VmHWM"].split()[0]) * 1024
        if task.poll() is not None:
            assert len(peaks) > 1
            return sum(peaks.values())
        time.sleep(0.2)
    task.kill()
    pytest.fail("the task never ended")


def test_timeout_kills_the_whole_pipeline_and_keeps_output(mayfly, tmp_path):
    script = "trap '' TERM; echo begun; echo draft >report; sleep 100 | cat"
    result = mayfly.result(script, "--timeout", "2s", "--out", "report")
    assert (result["status"], result["returncode"]) == ("timed_out", 124)
    assert result["limit"] == "timeout"
    assert (result["stdout"], result["exit_code"], result["error"]) == ("begun\n", None, None)
    assert result["usage"]["wall_ms"] - result["usage"]["start_ms"] >= 1999
    assert (tmp_path / "report").read_text() == "draft\n"


def test_cpu_time_counts_work_and_not_sleep(mayfly):
    result = mayfly.result("sleep 3; echo rested; while :; do :; done", "--cpu-time", "2s")
    assert (result["status"], result["returncode"]) == ("timed_out", 124)
    assert result["limit"] == "cpu_time"
    assert result["stdout"] == "rested\n" and result["usage"]["cpu_ms"] >= 2000


@pytest.mark.once
def test_timeout_holds_when_nothing_reads_the_output(mayfly):
    reader, writer = os.pipe()
    assert_refused(mayfly.run("--timeout", "1s", "yes", stdout=writer), "timed out", status=124)
    os.close(reader)
    os.close(writer)


@pytest.mark.long_on_kvm
def test_out_of_memory_is_named(mayfly):
    hog = "print('before', flush=True); hog = b'x' * (1 << 30)"
    result = mayfly.json(*SMALL, "--", "python3", "-c", hog)
    assert (result["status"], result["returncode"]) == ("out_of_memory", 137)
    assert (result["stdout"], result["exit_code"]) == ("before\n", None)


@pytest.mark.once
@pytest.mark.parametrize("script, status", [("exit 137", "exited"), ("kill -9 $$", "signaled")])
def test_other_137s_are_not_out_of_memory(mayfly, script, status):
    result = mayfly.result(script, *SMALL)
    assert (result["status"], result["returncode"]) == (status, 137)


@pytest.mark.long
@pytest.mark.once
def test_hog_under_a_shell(mayfly):
    hog = "dd if=/dev/zero of=/dev/null bs=200M count=1 2>/dev/null"
    done = mayfly.sh(f"exec 2>&-; {hog}; exit $?", "--memory", "64M")
    assert_refused(done, "out of memory", "64M", status=137)
    result = mayfly.result(f"{hog} || echo survived", "--memory", "64M")
    assert result["ok"] and result["stdout"] == "survived\n" and result["usage"]["oom_kills"] == 1


WRITE_400_MB = "dd if=/dev/zero of=big bs=1000000 count=400 status=none && stat -c %s big"


@pytest.mark.long
def test_a_task_can_write_more_than_its_memory(mayfly):
    assert mayfly.output(WRITE_400_MB, *SMALL, "--disk", "1G") == "400000000\n"


@pytest.mark.long_on_kvm
def test_full_disk_says_so_and_files_still_come_back(mayfly, tmp_path):
    result = mayfly.result(f"echo kept >note; {WRITE_400_MB}", *SMALL, "--disk", "64M",
                           "--out", "note")
    assert (result["status"], result["exit_code"]) == ("exited", 1)
    assert "No space left" in result["stderr"]
    assert (tmp_path / "note").read_text() == "kept\n"


@pytest.mark.long_on_kvm
def test_shape(mayfly):
    cpus, memory, disk = mayfly.output(
        "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo; df --output=size / | tail -1",
        "--cpus", "2", "--memory", "1gib", "--disk", "3GB").split()
    assert int(cpus) == 2 and 0.9 < int(memory) / 2**20 <= 1 and 0.9 < int(disk) / (3 << 20) <= 1


@pytest.mark.long
@pytest.mark.parametrize("script, timeout, status", [
    ("exec bash -c 'f() { f | f & }; f 2>&-; read -t 300 <> <(:)'", "5s", 124),
    ("exec tail /dev/zero", "4m", 137),
    ("exec cat /dev/zero >/dev/shm/a & cat /dev/zero >big", "4m", 1),
    ("exec yes", "3s", 124),
], ids=["fork bomb", "memory hog", "disk filler", "endless printer"])
def test_runaway_task_ends_and_the_host_stays_bounded(mayfly, tmp_path, script, timeout, status):
    shape = ("--memory", "128M", "--disk", "192M")
    if os.environ["MAYFLY_ENGINE"] == "kvm":
        mayfly.output("true", *shape)  # so that making the template is not counted
    with open(tmp_path / "result", "w") as result:
        task = mayfly.popen("run", "--json", *shape, "--timeout", timeout, "--max-output", "1M",
                            "--out", "/etc/hostname", "sh", "-c", script, stdout=result)
        peak = peak_memory(task)
    assert task.returncode == status, (tmp_path / "result").read_text()[-1000:]
    assert (tmp_path / "hostname").read_text() == "mayfly\n"
    assert peak < 128 * MIB + OVERHEAD[os.environ["MAYFLY_ENGINE"]]
