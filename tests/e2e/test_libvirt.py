"""What only the libvirt engine does. These name their libvirt, whatever the pass's engine."""

import contextlib
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import xml.etree.ElementTree as xml
from pathlib import Path

import pytest

from harness import (BUILD, PATIENCE, Mayfly, arguments_of, assert_refused, descendants,
                     is_running, process_status, wait_until)
from libvirts import ABSENT, EMBEDDED, QEMU_USER, Libvirtd
from policies import Governed
from server import Server
from test_isolation import NOBODY, unprivileged  # noqa: F401
from test_jail import mount_points, without
from verifying import having, only, verify

pytestmark = pytest.mark.libvirt

IS_ROOT = os.getuid() == 0
# XML, and options of QEMU's.
AWKWARD = "<a b='é'>&amp;\",x=on{name}"


@pytest.fixture(autouse=True)
def place(monkeypatch):
    """Where domains get their folders. Nothing may stay there."""
    with tempfile.TemporaryDirectory(prefix=AWKWARD, dir="/tmp") as name:
        os.chmod(name, 0o1777)
        monkeypatch.setenv("MAYFLY_LIBVIRT_DIR", name)
        yield Path(name)
        wait_until(lambda: not os.listdir(name), seconds=60)


@pytest.fixture(params=["daemon", "embedded"])
def uri(request):
    return EMBEDDED if request.param == "embedded" else request.getfixturevalue("libvirtd").uri


@contextlib.contextmanager
def running(mayfly, uri):
    with mayfly.popen("run", "--connect", uri, "--timeout", "none", "--", "sh", "-c",
                      "echo up; cat", stdin=subprocess.PIPE) as task:
        assert task.stdout.readline() == "up\n", task.stderr.read()
        yield task


def named(name, task):
    return [pid for pid in descendants(task.pid) if name in arguments_of(pid)[0]]


def supervisor_of(task):
    return descendants(task.pid)[0]


def open_files(pid):
    return {os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()}


def await_end(pids):
    wait_until(lambda: not any(map(is_running, pids)), seconds=60)


def test_a_task_is_a_transient_domain_with_nothing_named(mayfly, libvirtd, place):
    with running(mayfly, libvirtd.uri) as first, running(mayfly, libvirtd.uri) as task:
        assert libvirtd.domains("--transient") == ["mayfly-1", "mayfly-2"]
        assert first.communicate(timeout=PATIENCE) == ("", "")
        assert libvirtd.domains() == ["mayfly-2"]

        domain = xml.fromstring(libvirtd.virsh("dumpxml", "mayfly-2"))
        assert domain.findtext("title").endswith(f" {supervisor_of(task)}")
        assert {device.tag for device in domain.find("devices")}.isdisjoint(
            {"interface", "vsock", "filesystem", "graphics", "channel", "hostdev"})
        assert Path(domain.findtext("os/kernel")).parent.parent == place
        assert not [path for path in place.rglob("*") if not path.is_dir()]

        [qemu] = named("qemu-system", task)
        [monitor] = named("mayfly-monitor", task)
        for pid, start in (qemu, "/memfd:"), (monitor, str(mayfly.home)):
            files = [name for name in open_files(pid) if name.startswith(start)]
            assert files and all(name.endswith(" (deleted)") for name in files)
        assert not any(name.startswith(str(mayfly.home)) for name in open_files(qemu))
        assert int(process_status(qemu)["Uid"].split()[0]) == (os.getuid() or QEMU_USER)
    assert libvirtd.domains() == [] and not is_running(qemu) and not os.listdir(place)


def test_the_result_the_log_and_doctor_say_what_confines_it(mayfly, uri):
    log = mayfly.cwd / "audit.jsonl"
    result = mayfly.result("ls /sys/class/net; dmesg | grep -c 'detected: KVM'", "--connect", uri,
                           "--audit", log)
    report = json.loads(mayfly("doctor", "--json", "--connect", uri).stdout)
    has_kvm = report["engines"]["kvm"]["ok"]
    expected = {
        "accelerator": "kvm" if has_kvm else "tcg",
        "confinement": ["namespaces"] * (uri == EMBEDDED) + ["user"] * IS_ROOT + ["seccomp"],
        "driver": "embedded" if uri == EMBEDDED else "system" if IS_ROOT else "session",
        "domain": "mayfly-1",
    }
    [start] = [line for line in map(json.loads, log.read_text().splitlines())
               if line["event"] == "start"]
    for said in result["sandbox"], start, report["engines"]["libvirt"]:
        assert {key: said[key] for key in expected} == expected
    assert result["sandbox"]["engine"] == "libvirt" and report["auto"] != "libvirt"
    assert result["stdout"].split()[0] == "lo" and len(result["stdout"].split()) == 2
    assert has_kvm or result["stdout"].split()[1] == "0"
    assert ("AppArmor" in report["engines"]["libvirt"]["detail"]) == (uri != EMBEDDED)


def test_verify_finds_qemu_and_says_whether_it_is_kept_apart(mayfly, uri):
    report = verify(mayfly, "--connect", uri, *only("jail.seccomp", "jail.namespaces", "cleanup"))
    passed = having(report, "pass")
    assert "qemu-system" in passed["jail.seccomp"]
    assert {"cleanup.killed", "cleanup.normal"} < set(passed)
    assert "qemu-system" in report["by_id"]["jail.namespaces"]["observed"]
    assert ("jail.namespaces" in passed) == (uri == EMBEDDED)
    assert ("namespaces" in report["subject"]["confinement"]) == (uri == EMBEDDED)


@pytest.mark.parametrize("victims", ["supervisor", "helper", "supervisor and helper",
                                     "supervisor and helpers"])
def test_kill_9_leaves_nothing(mayfly, libvirtd, uri, place, victims):
    with running(mayfly, uri) as task:
        family = descendants(task.pid)
        assert len(named("qemu-system", task)) == 1
        doomed = ([task.pid] * ("supervisor" in victims)
                  + named("mayfly-libvirt", task)[:("helper" in victims) + ("helpers" in victims)])
        for number in signal.SIGSTOP, signal.SIGKILL:  # so that neither sees the other go
            for pid in doomed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        assert task.wait(PATIENCE) == (125 if victims == "helper" else -signal.SIGKILL)
    await_end(family)
    wait_until(lambda: not libvirtd.domains(), seconds=60)
    if "helpers" in victims and uri != EMBEDDED and IS_ROOT:
        [folder] = place.iterdir()
        assert not os.listdir(folder)
        assert mayfly("doctor", "--connect", uri).returncode == 0
    assert not os.listdir(place)


@contextlib.contextmanager
def starting(mayfly, libvirtd, place):
    """A task whose QEMU libvirt has started, but which has yet to open anything."""
    with libvirtd.holding_qemu() as is_held:
        task = mayfly.popen("run", "--connect", libvirtd.uri, "--", "echo", "ran")
        wait_until(is_held)
        [path] = place.glob("*/socket")
        yield task, path


@pytest.mark.parametrize("victim", ["supervisor", "helper"])
def test_kill_9_while_the_files_have_names(mayfly, libvirtd, place, victim):
    with starting(mayfly, libvirtd, place) as (task, _):
        family = descendants(task.pid)
        os.kill(supervisor_of(task) if victim == "supervisor" else named("mayfly-libvirt", task)[0],
                signal.SIGKILL)
        assert task.communicate(timeout=PATIENCE)[0] == "" and task.returncode != 0
    await_end(family)
    wait_until(lambda: not libvirtd.domains(), seconds=60)
    assert not os.listdir(place)


def test_kill_9_while_the_embedded_driver_examines_qemu(fresh_mayfly):
    with fresh_mayfly.popen("run", "--connect", EMBEDDED, "--", "sleep", "600") as task:
        family = wait_until(lambda: named("qemu-system", task)) + descendants(task.pid)
        task.kill()
    await_end(family)


def test_only_qemu_may_use_the_socket(mayfly, libvirtd, place):
    with socket.socket(socket.AF_UNIX) as other:
        with starting(mayfly, libvirtd, place) as (task, path):
            assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid) == (
                0o600, os.getuid() or QEMU_USER)
            assert stat.S_IMODE(path.parent.stat().st_mode) == 0o711
            other.connect(str(path))
        stdout, stderr = task.communicate(timeout=PATIENCE)
        assert (task.returncode, stdout) == (125, "") and "other than QEMU" in stderr
        assert other.recv(1) == b""
    assert libvirtd.domains() == []


def test_a_domain_outlives_a_crashed_daemon_but_not_its_task(mayfly, libvirtd):
    with running(mayfly, libvirtd.uri) as task:
        family = descendants(task.pid)
        libvirtd.process.kill()
        libvirtd.process.wait()
        libvirtd.start()
        assert libvirtd.domains() == ["mayfly-1"]
        print("still here", file=task.stdin, flush=True)
        assert task.stdout.readline() == "still here\n"
        task.kill()
    await_end(family)
    assert libvirtd.domains() == []


@pytest.mark.skipif(not IS_ROOT, reason="only the system's daemon keeps a folder for each domain")
def test_the_next_start_removes_a_domain_that_lost_everything(mayfly, libvirtd):
    with running(mayfly, libvirtd.uri) as task:
        family = descendants(task.pid)
        libvirtd.process.kill()
        libvirtd.process.wait()
        doomed = *named("mayfly-libvirt", task), supervisor_of(task), task.pid
        for number in signal.SIGSTOP, signal.SIGKILL:  # so that none sees another go
            for pid in doomed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
    libvirtd.start()
    assert libvirtd.domains() == ["mayfly-1"]
    assert mayfly("doctor", "--connect", libvirtd.uri).returncode == 0
    await_end(family)


def test_a_domain_that_the_operator_destroys_fails_its_task(mayfly, libvirtd):
    with running(mayfly, libvirtd.uri) as task:
        libvirtd.virsh("destroy", "mayfly-1")
        assert task.wait(PATIENCE) == 125 and "the VM stopped" in task.stderr.read()


def test_the_embedded_driver_is_jailed_with_its_qemu(mayfly):
    with running(mayfly, EMBEDDED) as task:
        [qemu] = named("qemu-system", task)
        status, mounts = process_status(qemu), mount_points(qemu)
        assert status["Uid"].split()[0] != "0" and int(status["CapPrm"], 16) == 0
        assert len(status["NSpid"].split()) > len(process_status("self")["NSpid"].split())
        assert os.stat(f"/proc/{qemu}/net/dev").st_ino != os.stat("/proc/self/net/dev").st_ino
        assert int(status["Seccomp_filters"]) == int(process_status("self")["Seccomp_filters"]) + 2
        # The monitor serves the disks, so QEMU has no way to write the image.
        assert not any(fd.samefile(BUILD / "lib/mayfly/default.sqfs")
                       for fd in Path(f"/proc/{qemu}/fd").iterdir())
        assert {"kvm", "tcg,tb-size=128"} & set(arguments_of(qemu))
        assert [path for path, options in mounts.items() if "ro" not in options] == ["/run"]
        assert all(path == "/" or path.startswith(
            ("/usr/", "/lib", "/sys/devices/system/", "/dev", "/proc", "/run"))
            for path in mounts)
    kept = mayfly.home / "libvirt/capabilities.xml"
    before = kept.stat()
    assert mayfly("doctor", "--connect", EMBEDDED).returncode == 0
    assert kept.stat().st_mtime_ns == before.st_mtime_ns
    assert_refused(without("namespaces", mayfly, "run", "--connect", EMBEDDED, "--", "true"),
                   "needs namespaces", "--connect")


def test_the_embedded_driver_reads_the_settings_in_its_root(mayfly, tmp_path):
    (tmp_path / "a root/etc").mkdir(parents=True)
    (tmp_path / "a root/etc/qemu.conf").write_text('max_files = "many"\n')
    for mode, words in (0o777, "user's own"), (0o700, "max_files"):
        (tmp_path / "a root").chmod(mode)
        done = mayfly.run("--connect", f"{EMBEDDED}?root={tmp_path}/a%20root", "--", "true")
        assert_refused(done, words)


def test_the_default_is_the_users_daemon_and_then_the_embedded_driver(
        unprivileged, mayfly):  # noqa: F811
    theirs, identity = unprivileged
    with Libvirtd(NOBODY if IS_ROOT else None) as daemon:
        env = {"MAYFLY_CONNECT": "", "LIBVIRT_DEFAULT_URI": "",
               "XDG_RUNTIME_DIR": str(daemon.folder / "run")}

        def run(*options):
            return theirs.json("--engine", "libvirt", *options, "--", "true", env=env, **identity)

        def sandbox(*options):
            result = run(*options)
            assert result["ok"], result
            return result["sandbox"]["driver"], result["sandbox"]["confinement"]

        named = json.loads(mayfly("doctor", "--json", "--connect", daemon.uri).stdout)
        assert named["ok"] and named["engines"]["libvirt"]["confinement"] == ["seccomp"]
        if not named["engines"]["kvm"]["ok"]:
            assert run()["error"]["code"] == "weak_jail"
        assert sandbox("--allow-weak-jail") == ("session", ["seccomp"])
        daemon.process.kill()
        daemon.process.wait()
        assert daemon.socket.exists() and sandbox() == ("embedded", ["namespaces", "seccomp"])
        daemon.start()


def test_a_uri_that_is_not_local_is_refused(mayfly, tmp_path):
    script = tmp_path / "command"
    script.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    script.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as server:
        here = f"127.0.0.1:{server.getsockname()[1]}"
        for text in [f"qemu+tcp://{here}/system", f"qemu+ssh://{here}/system?command={script}",
                     f"qemu+ext:///system?command={script}", f"{ABSENT}&command={script}", "alias"]:
            assert_refused(mayfly.run("--connect", text, "--", "true"), "--connect", "not a local")
            for name in "MAYFLY_CONNECT", "LIBVIRT_DEFAULT_URI":
                done = mayfly.run("--engine", "libvirt", "--", "true",
                                  env={"MAYFLY_CONNECT": "", name: text})
                assert_refused(done, name, "not a local")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not (tmp_path / "ran").exists()


def test_refusals(mayfly, libvirtd, place):
    for command in ["run"], ["call", "x"], ["mcp"], ["verify"], ["serve"], ["image", "build", "x"]:
        done = mayfly(*command, "--engine", "qemu", "--connect", ABSENT)
        assert done.returncode == 125 and "for the libvirt engine" in done.stdout + done.stderr
    assert_refused(mayfly.run("--connect", ABSENT, "--", "true"), "/nonexistent", "running?")
    assert mayfly("doctor", "--connect", ABSENT).returncode == 125
    place.chmod(0o777)
    for folder, words in [("here", "absolute"), ("/" + "x" * 80, "at most"), (place, "replace"),
                          ("/nonexistent", "MAYFLY_LIBVIRT_DIR")]:
        assert_refused(mayfly.run("--connect", libvirtd.uri, "--", "true",
                                  env={"MAYFLY_LIBVIRT_DIR": folder}), words)
    governed = Governed(mayfly, commands=["true"], engines=["kvm", "qemu"])
    assert_refused(governed("run", "--connect", libvirtd.uri, "--", "true"), "engines")


def test_a_server_pools_domains_and_no_client_chooses_the_uri(mayfly, libvirtd):
    policy = {"engines": ["libvirt"], "commands": ["sh"]}
    with Server(mayfly, policy, "--connect", libvirtd.uri) as server:
        server.await_metric("mayfly_pool_ready", 1)
        assert libvirtd.domains() == ["mayfly-1"]
        sandbox = server.sh("true").json["sandbox"]
        assert (sandbox["start"], sandbox["domain"]) == ("pool", "mayfly-1")
        reply = server.sh("true", connect=EMBEDDED)
        assert reply.status == 400 and "connect" in reply.body.decode()
    wait_until(lambda: not libvirtd.domains(), seconds=60)


def test_a_host_without_libvirt_runs_the_other_engines(mayfly, libvirtd):
    helper = BUILD / "lib/mayfly/mayfly-libvirt"
    for program in mayfly.program, *helper.parent.glob("mayfly-*"):
        needs = subprocess.run(["readelf", "-d", program], capture_output=True, text=True).stdout
        assert ("libvirt.so" in needs) == (program == helper), program

    libraries = subprocess.run(["ldd", helper], capture_output=True, text=True).stdout.split()
    library = libraries[libraries.index("libvirt.so.0") + 2]
    unshare = Mayfly(mayfly.home, mayfly.cwd, shutil.which("unshare"))

    def bare(*args):
        return unshare("-m" if IS_ROOT else "-cm", "--keep-caps", "sh", "-ec",
                       'mount --bind /dev/null "$0"; exec "$@"', library, mayfly.program, *args,
                       env={"MAYFLY_CONNECT": libvirtd.uri})

    assert_refused(bare("run", "--engine", "libvirt", "--", "true"), "install libvirt0")
    report = json.loads(bare("doctor", "--json").stdout)
    assert report["ok"] and not report["engines"]["libvirt"]["ok"]
