"""Choosing an engine, doctor, machine shapes and templates."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import zlib
from pathlib import Path

import pytest

from architecture import NATIVE
from harness import (BUILD, PATIENCE, Mayfly, assert_refused, descendants, is_running,
                     process_status, wait_until)

ENGINE = os.environ["MAYFLY_ENGINE"]
AUTO = {"MAYFLY_ENGINE": "auto"}


def with_dev_kvm(kind, mayfly, *args):
    """`mayfly ARGS` in a mount namespace where /dev/kvm is "missing" or "unreadable"."""
    script = "mount -t tmpfs dev /dev; touch /dev/null; "
    if kind == "unreadable":
        script += "touch /dev/kvm; chmod 0 /dev/kvm; "
    script += 'exec setpriv --bounding-set=-all "$@"'
    unshare = Mayfly(mayfly.home, mayfly.cwd, shutil.which("unshare"))
    return unshare("-rm", "sh", "-ec", script, "sh", mayfly.program, *args)


def held(pid):
    """The files that a process has open. One with no name is called #INODE."""
    return [path.resolve() for path in Path(f"/proc/{pid}/fd").iterdir()]


def holder(run, is_wanted):
    """Waits until a process of the run has such a file open, and returns its id."""
    def find():
        for pid in descendants(run.pid):
            with contextlib.suppress(OSError):
                if any(map(is_wanted, held(pid))):
                    return pid
        return None

    return wait_until(find)


def stop_build(run):
    """Stops the run's supervisor while it builds a template, and returns its id."""
    supervisor = holder(run, lambda path: "memfd:template" in path.name)
    wait_until(lambda: descendants(supervisor))
    os.kill(supervisor, signal.SIGSTOP)
    return supervisor


def templates(mayfly):
    return sorted((mayfly.home / "templates").glob("*"))


def pages_of(path):
    """A checksum for each page of a sparse file that is not all zeros."""
    pages = {}
    with open(path, "rb", buffering=0) as file:
        while file.tell() < path.stat().st_size:
            start = file.seek(file.tell(), os.SEEK_DATA)
            data = memoryview(file.read(1 << 20))
            for at in range(0, len(data), 4096):
                pages[start + at] = zlib.crc32(data[at:at + 4096])
    zeros = zlib.crc32(bytes(4096))
    return {offset: checksum for offset, checksum in pages.items() if checksum != zeros}


@pytest.mark.long_on_kvm
def test_auto_agrees_with_doctor(mayfly):
    report = json.loads(mayfly("doctor", "--json").stdout)
    assert report["ok"] and report["engines"][ENGINE]["ok"]
    assert all(finding["ok"] for finding in [*report["jail"].values(), *report["setup"].values()])
    assert report["auto"] == ("kvm" if report["engines"]["kvm"]["ok"] else "qemu")
    assert f"run on the {report['auto']} engine" in mayfly("doctor").stdout

    done = mayfly.run("--", "dmesg", env=AUTO)
    assert (NATIVE.sign_of_kvm in done.stdout) == (report["auto"] == "kvm")
    if report["auto"] == "kvm":
        assert done.stderr == ""
    else:
        assert_refused(done, "qemu engine", status=0)
        assert_refused(mayfly.run("--engine", "kvm", "--", "true"), "/dev/kvm")


@pytest.mark.no_vm
@pytest.mark.parametrize("kind, remedy", [("missing", "virtualisation"), ("unreadable", "usermod")])
def test_a_named_engine_never_falls_back(mayfly, kind, remedy):
    done = with_dev_kvm(kind, mayfly, "run", "--engine", "kvm", "--", "true")
    assert_refused(done, "/dev/kvm", remedy)
    report = json.loads(with_dev_kvm(kind, mayfly, "doctor", "--json").stdout)
    assert remedy in report["engines"]["kvm"]["detail"]


@pytest.mark.once
def test_qemu_may_be_found_through_a_link(mayfly, tmp_path):
    name = f"qemu-system-{os.environ.get('ARCH', os.uname().machine)}"
    (tmp_path / name).symlink_to(shutil.which(name))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert mayfly.output("echo ran", "--engine", "qemu", env=env) == "ran\n"


@pytest.mark.long_on_kvm
def test_several_cpus_and_memory_above_4_gib(mayfly):
    script = """
        nproc; grep -cwE 'vmx|svm' /proc/cpuinfo
        for cpu in 0 1 2; do taskset -c $cpu sh -c 'sleep 0.1; git version >/dev/null' || exit; done
        grep -c '^[0-9a-f]*-1[0-9a-f]\\{8\\} : System RAM' /proc/iomem
        sed -n 's/^MemTotal: *//p' /proc/meminfo
    """
    cpus, nested, high, total, _ = mayfly.output(script, "--cpus", 3, "--memory", "4200M").split()
    assert (cpus, nested, high) == ("3", "0", "1")
    assert 4000 << 10 < int(total) < 4200 << 10


def test_the_kernel_boots_without_a_warning_and_with_vectors(mayfly):
    script = f"cat /proc/sys/kernel/tainted; grep -cw {NATIVE.vectors} /proc/cpuinfo"
    assert mayfly.output(script).split() == ["0", "1"]


@pytest.mark.long_on_kvm
def test_racing_first_runs_share_one_template(fresh_mayfly):
    tasks = [fresh_mayfly.popen("run", "--json", "--", "true") for _ in range(3)]
    results = [json.loads(task.communicate(timeout=PATIENCE)[0]) for task in tasks]
    assert [result["ok"] for result in results] == [True] * 3
    start = "snapshot" if ENGINE == "kvm" else "cold"
    assert {result["sandbox"]["start"] for result in results} == {start}
    assert len(templates(fresh_mayfly)) == (ENGINE == "kvm")

    for template in templates(fresh_mayfly):
        before, pages = template.stat(), pages_of(template)
        fresh_mayfly.output("head -c 1000000 /dev/urandom > /file; sync")
        assert pages_of(template) == pages
        assert template.stat().st_ino == before.st_ino
        assert before.st_mode & 0o777 == 0o400

        # One that has been cut short is made again.
        template.chmod(0o600)
        os.truncate(template, 4096)
        assert fresh_mayfly.output("echo again") == "again\n"
        assert template.stat().st_size >> 16 == before.st_size >> 16  # its list of pages varies


@pytest.mark.long
@pytest.mark.kvm
def test_a_template_ends_with_the_pages_that_a_task_touches(fresh_mayfly):
    fresh_mayfly.output("true", "--memory", "96M", "--disk", "16M")
    [template] = templates(fresh_mayfly)
    with template.open("rb") as file:
        file.seek((112 << 20) + (512 << 10))
        words = memoryview(file.read()).cast("I")
    true, python = (words[at + 1:][:words[at]] for at in (0, 8192))
    for pages in true, python:
        assert 100 < sum(page >> 31 for page in pages) < len(pages) // 2
    assert len(true) + 500 < len(python) < 8191
    assert {page << 1 & 0xffffffff for page in true} < {page << 1 & 0xffffffff for page in python}


@pytest.mark.long
@pytest.mark.kvm
def test_a_template_that_is_slow_to_build_holds_up_no_other(fresh_mayfly):
    shape = ["--disk", "16M", "--memory"]
    with fresh_mayfly.popen("run", *shape, "80M", "true") as slow:
        supervisor = stop_build(slow)
        try:
            assert fresh_mayfly.output("echo past", *shape, "96M") == "past\n"
            assert len(templates(fresh_mayfly)) == 1
        finally:
            os.kill(supervisor, signal.SIGKILL)


@pytest.mark.long
@pytest.mark.kvm
def test_a_killed_build_leaves_nothing_and_a_waiter_takes_over(fresh_mayfly):
    command = "run", "--disk", "16M", "--memory", "80M", "echo", "built"
    with fresh_mayfly.popen(*command) as builder:
        supervisor = stop_build(builder)
        try:
            waiter = fresh_mayfly.popen(*command)
            holder(waiter, lambda path: path == fresh_mayfly.home / "templates")
            children = descendants(builder.pid)
            assert not templates(fresh_mayfly)
        finally:
            os.kill(supervisor, signal.SIGKILL)
    assert waiter.communicate(timeout=PATIENCE) == ("built\n", "")
    assert len(templates(fresh_mayfly)) == 1 and not any(map(is_running, children))


def test_a_cold_start_uses_no_template(fresh_mayfly):
    result = fresh_mayfly.result("echo hi > /file; cat /file", "--cold")
    assert (result["stdout"], result["sandbox"]["start"]) == ("hi\n", "cold")
    assert not templates(fresh_mayfly)


@pytest.mark.long_on_kvm
@pytest.mark.parametrize("damaged, words", [("vmlinux", "kernel"), ("initramfs", "failed to boot")])
def test_a_broken_installation_says_why(fresh_mayfly, tmp_path, damaged, words):
    shipped = tmp_path / "lib/mayfly"
    shipped.mkdir(parents=True)
    for file in (BUILD / "lib/mayfly").iterdir():
        (shipped / file.name).symlink_to(file)
    (shipped / damaged).unlink()
    copy = Mayfly(fresh_mayfly.home, tmp_path, shutil.copy(BUILD / "mayfly", tmp_path))
    assert_refused(copy.run("--", "true"), damaged, "missing")

    (shipped / damaged).write_bytes(b"not what it should be" * 1000)
    (shipped / damaged).chmod(0o644)
    assert_refused(copy.run("--", "true"), words)
    assert not templates(fresh_mayfly)


def test_a_killed_monitor_is_an_error(mayfly):
    with mayfly.popen("run", "--timeout", PATIENCE, "--", "sh", "-c", "echo up; cat",
                      stdin=subprocess.PIPE) as task:
        assert task.stdout.readline() == "up\n"
        [monitor] = [pid for pid in descendants(task.pid)
                     if process_status(pid)["Name"] == "mayfly-monitor"]
        os.kill(monitor, signal.SIGKILL)
        assert task.wait(PATIENCE) == 125
        assert task.stderr.read() == "mayfly: the VM's monitor failed: it was killed by signal 9\n"
