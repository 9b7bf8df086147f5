"""What a guest cannot see, and what does not outlive it."""

import os
import shutil
import signal
import socket
import tempfile
import time
from pathlib import Path

import pytest
from harness import BUILD, PATIENCE, Mayfly, descendants, is_running, wait_until
from libvirts import EMBEDDED

# The kernel ends a jail at once, but a libvirt daemon has to be asked.
DYING_TIME = 60 if os.environ["MAYFLY_ENGINE"] == "libvirt" else 2
NOBODY = 65534


def test_no_host_file_or_variable(mayfly, tmp_path):
    (tmp_path / "canary-file").write_text("canary-text")
    script = f"""env | sort; cat /proc/cmdline /proc/1/environ /proc/mounts /proc/partitions >&2
        for path in {tmp_path} {mayfly.home} {BUILD}; do test -e $path && echo sees $path; done
        ls -A /task /tmp /sys/block"""
    done = mayfly.sh(script, env={"CANARY": "canary-value", "HOME": "/canary-home"})
    assert done.stdout.split() == [
        "HOME=/root", "HOSTNAME=mayfly", "LANG=C.UTF-8",
        "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "PWD=/task",
        "/sys/block:", "vda", "vdb", "vdc", "/task:", "/tmp:",
    ]
    assert "overlay" in done.stderr and "canary" not in done.stderr


def test_no_network(mayfly):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        script = f"ls /sys/class/net; tail -n +2 /proc/net/route; : </dev/tcp/127.0.0.1/{port}"
        done = mayfly.run("bash", "-c", script)
        assert done.stdout == "lo\n" and "Connection refused" in done.stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.long_on_kvm
def test_nothing_survives_to_the_next_task(mayfly):
    places = "/task/mark /tmp/mark /etc/mark /dev/shm/mark"
    look = f"""ls {places} 2>&-; hostname; pgrep -c sleep; head -c 4 /dev/vda; echo
        test -e /usr/bin/tac && echo tac; head -c 8M /dev/vdb | grep -ac left-by-the-first; true"""
    leave = f"""for place in {places}; do echo left-by-the-first >$place; done; hostname changed
        sleep 300 >&- 2>&- & rm /usr/bin/tac; sync; echo XXXX | dd of=/dev/vda conv=fsync 2>&-"""
    shape = ("--disk", "8M")
    first = mayfly.output(f"{leave}; {look}", *shape).split()
    assert first[:7] == [*sorted(places.split()), "changed", "1", "hsqs"] and int(first[7]) > 0
    assert mayfly.output(look, *shape).split() == ["mayfly", "0", "hsqs", "tac", "0"]


def test_clones_share_no_randomness(mayfly):
    script = "od -An -N16 -tx1 /dev/urandom; cat /proc/sys/kernel/random/boot_id /proc/self/maps"
    runs = 20 if os.environ["MAYFLY_ENGINE"] == "kvm" else 3
    outputs = [mayfly.output(script).split("\n", 2) for _ in range(runs)]
    for values in zip(*outputs):
        assert len(set(values)) == runs


@pytest.mark.parametrize("runs", [3, pytest.param(200, marks=pytest.mark.long)])
def test_timers_fire_in_every_clone(mayfly, runs):
    for _ in range(runs):
        assert mayfly.output("sleep 0.2; echo woke") == "woke\n"


@pytest.mark.parametrize("age", [3, pytest.param(30, marks=pytest.mark.long)])
def test_clock_is_the_hosts(mayfly, age):
    mayfly.output("true")
    time.sleep(age)
    with mayfly.popen("run", "sh", "-c", "date +%s.%N") as task:
        guest = float(task.stdout.readline())
        assert abs(time.time() - guest) < 2


def files_under(*folders):
    return {path for folder in folders for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_vm_dies_with_its_caller(mayfly, tmp_path, name):
    mayfly.output("true")
    before = files_under(tmp_path, mayfly.home / "templates")
    task = mayfly.popen("run", "--out", "/etc:new/etc", "sh", "-c", "echo up; exec sleep 300",
                        env={"TMPDIR": str(tmp_path)})
    assert task.stdout.readline() == "up\n"
    family = descendants(task.pid)
    assert family
    task.send_signal(signal.Signals[name])
    wait_until(lambda: not any(map(is_running, [task.pid, *family])), seconds=DYING_TIME)
    assert task.communicate() == ("", "") and task.returncode == -signal.Signals[name]
    assert files_under(tmp_path, mayfly.home / "templates") == before


def test_signal_during_the_start_still_gives_a_result(fresh_mayfly):
    task = fresh_mayfly.popen("run", "--json", "sleep", "300")
    family = wait_until(lambda: descendants(task.pid))
    task.terminate()
    stdout, _ = task.communicate(timeout=PATIENCE)
    assert task.returncode == -signal.SIGTERM
    # A template that is being made cannot be cancelled, and is simply abandoned.
    assert '"code":"interrupted"' in stdout or os.environ["MAYFLY_ENGINE"] == "kvm"
    wait_until(lambda: not any(map(is_running, family)), seconds=DYING_TIME)


@pytest.fixture
def unprivileged():
    """A copy of the build that any user can reach, and what it takes to run it as one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(BUILD / "mayfly", folder)
        shutil.copytree(BUILD / "lib", folder / "lib")
        identity = {}
        if os.getuid() == 0:
            os.chown(folder, NOBODY, NOBODY)
            groups = [os.stat("/dev/kvm").st_gid] if os.path.exists("/dev/kvm") else []
            identity = {"user": NOBODY, "group": NOBODY, "extra_groups": groups}
        yield Mayfly(folder / "state", folder, folder / "mayfly"), identity


@pytest.mark.long_on_kvm
def test_user_who_is_not_root(unprivileged):
    mayfly, identity = unprivileged
    (mayfly.cwd / "data").write_text("in")
    identity["env"] = {"MAYFLY_CONNECT": EMBEDDED}  # the suite's daemon may be root's
    script = "install -D -m 400 data out/shut/data; chmod 500 out/shut; id -u"
    assert mayfly.output(script, "--in", "data", "--out", "out", **identity) == "0\n"
    copy = mayfly.cwd / "out/shut/data"
    assert copy.read_text() == "in" and copy.stat().st_uid == identity.get("user", os.getuid())
    assert copy.parent.stat().st_mode & 0o777 == 0o500
