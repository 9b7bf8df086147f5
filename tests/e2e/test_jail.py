"""The jail around the monitor and QEMU, and hosts that forbid some of its layers."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, PATIENCE, Mayfly, assert_refused, descendants, process_status
from libvirts import EMBEDDED
from policies import Governed

ENGINE = os.environ["MAYFLY_ENGINE"]
FORBID, JAILED, ATTEMPT = (BUILD / "tests" / name for name in ("forbid", "jailed", "attempt"))
LAYERS = ["seccomp", "privileges", "namespaces", "landlock"]
# A libvirt daemon's QEMU is in no jail of mayfly's, and the embedded driver's has no Landlock.
ENGINE_LAYERS = (LAYERS if ENGINE != "libvirt"
                 else LAYERS[:3] if os.environ.get("MAYFLY_CONNECT") == EMBEDDED else [])


def without(layers, mayfly, *args):
    """`mayfly ARGS` on a host that forbids `layers`."""
    return Mayfly(mayfly.home, mayfly.cwd, FORBID)(layers, mayfly.program, *args)


def mount_points(pid):
    """Maps each mount point of the process to its options."""
    rows = [line.split() for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines()]
    return {row[4]: row[5].split(",") for row in rows}


def assert_jailed(pid):
    for thread in os.listdir(f"/proc/{pid}/task"):
        status = process_status(f"{pid}/task/{thread}")
        if not status or status["Name"].startswith("kvm-"):
            continue  # a worker that has ended, or one of KVM's own
        assert (status["Seccomp"], status["NoNewPrivs"]) == ("2", "1")
        assert {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd", "CapAmb")} == {0}
        assert "0" not in status["Uid"].split() + status["Gid"].split() + status["Groups"].split()
    assert process_status(pid)["NSpid"].split()[1:][-1:] == ["1"]
    interfaces = Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]
    assert os.stat(f"/proc/{pid}/net/dev").st_ino != os.stat("/proc/self/net/dev").st_ino
    assert all(set(line.split()[1:]) == {"0"} for line in interfaces)
    assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"
    assert all("ro" in options for options in mount_points(pid).values())


def test_every_process_of_a_running_vm_is_jailed(mayfly):
    with mayfly.popen("run", "--timeout", PATIENCE, "--", "sh", "-c", "echo up; cat",
                      stdin=subprocess.PIPE) as task:
        assert task.stdout.readline() == "up\n"
        supervisor, *pids = descendants(task.pid)
        status = process_status(supervisor)
        assert (status["Seccomp"], status["NoNewPrivs"]) == ("2", "1")
        if ENGINE == "libvirt":  # test_libvirt.py has its helper and QEMU
            pids = [pid for pid in pids if process_status(pid)["Name"] == "mayfly-monitor"]
        assert len(pids) == (2 if ENGINE == "qemu" else 1)
        for pid in pids:
            assert_jailed(pid)
            shown = set(mount_points(pid)) - {"/"}
            if process_status(pid)["Name"] == "mayfly-monitor":
                assert not shown
            else:
                assert all(path.startswith(("/usr/", "/lib", "/proc/self/fd/")) for path in shown)


@pytest.fixture
def targets():
    """A file, a Unix socket, a UDP port and a process that any user could reach."""
    with tempfile.TemporaryDirectory() as folder, \
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local, \
            socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        file, path = Path(folder, "file"), Path(folder, "socket")
        file.touch()
        local.bind(str(path))
        udp.bind(("127.0.0.1", 0))
        for each in (Path(folder), file, path):
            each.chmod(0o777)
        yield [str(file), str(path), str(udp.getsockname()[1]), str(os.getpid())]


def reached(command, targets):
    done = subprocess.run([*command, ATTEMPT, *targets], capture_output=True, text=True,
                          timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


@pytest.mark.no_vm
def test_each_layer_holds_without_the_others(targets):
    everything = {"read", "write", "truncate", "chmod", "unix", "udp", "signal", "fork",
                  "environment", "exec", "limits"}
    assert reached([], targets) == everything
    bare = reached([FORBID, "namespaces,landlock", JAILED, "none"], targets)
    assert bare >= {"read", "write", "truncate", "unix", "udp", "fork"}

    assert reached([FORBID, "landlock", JAILED, "none"], targets) == {"fork", "exec", "limits"}
    assert not reached([FORBID, "namespaces", JAILED, "none"], targets) & {"read", "write"}
    assert reached([FORBID, "namespaces,landlock", JAILED, "qemu"], targets) == {"read"}
    assert reached([FORBID, "namespaces", JAILED, "qemu"], targets) == set()


@pytest.mark.no_vm
@pytest.mark.parametrize("name", ["monitor", "monitor_saving", "monitor_restoring",
                                  "monitor_vhost_user"])
def test_the_monitor_is_killed_for_a_call_outside_its_filter(name):
    def status(call):
        return subprocess.run([JAILED, "none", ATTEMPT, name, call], timeout=PATIENCE).returncode

    assert status("close") == 0
    for call in ("open", "socket", "sendmsg", "ioctl", "cpuid", "mmap", "tgkill"):
        assert status(call) == 128 + signal.SIGSYS, call


@pytest.mark.long_on_kvm
@pytest.mark.parametrize("forbidden, missing", [
    ("namespaces", "namespaces"), ("mounts", "namespaces"), ("landlock", "landlock"),
])
def test_a_forbidden_layer_is_reported_and_the_rest_apply(mayfly, forbidden, missing):
    report = json.loads(without(forbidden, mayfly, "doctor", "--json").stdout)
    assert report["ok"]
    assert [name for name, layer in report["jail"].items() if not layer["ok"]] == [missing]
    assert "other layers still apply" in report["jail"][missing]["detail"]
    done = without(forbidden, mayfly, "run", "--json", "--audit", "log", "--", "echo", "ran")
    result = json.loads(done.stdout)
    assert (done.returncode, result["stdout"], done.stderr) == (0, "ran\n", "")
    start = json.loads(mayfly("audit", "show", "log", "--event=start", "--json").stdout)
    assert result["sandbox"]["jail"] == start["jail"] \
        == [layer for layer in ENGINE_LAYERS if layer != missing]


def test_a_policy_gets_the_layers_that_it_requires(mayfly):
    result = Governed(mayfly, commands=["true"], jail=LAYERS).run("--", "true")
    assert result["sandbox"]["jail"] == ENGINE_LAYERS
    if ENGINE == "libvirt":
        assert (result["error"]["code"], result["usage"]["start_ms"]) == ("weak_jail", None)
    else:
        assert result["ok"]


@pytest.mark.no_vm
@pytest.mark.parametrize("forbidden, missing", [
    ("namespaces", "namespaces"), ("mounts", "namespaces"), ("landlock", "landlock"),
])
def test_nothing_runs_without_a_layer_that_the_policy_requires(mayfly, forbidden, missing):
    governed = Governed(mayfly, commands=["true"], jail=[missing])
    done = without(forbidden, mayfly, "run", "--json", "--policy", "policy.json", "--audit",
                   governed.log, "--", "true")
    result = json.loads(done.stdout)
    assert (done.returncode, result["sandbox"]["start"]) == (125, None)
    assert result["error"] == governed.events("result")[0]["error"]
    assert result["error"]["code"] == "weak_jail" and missing in result["error"]["message"]


@pytest.mark.no_vm
def test_nothing_runs_when_namespaces_have_run_out(mayfly):
    assert_refused(without("exhausted", mayfly, "run", "--", "true"), "has run out of them")


def test_only_qemu_needs_its_files_hidden(mayfly):
    done = without("namespaces,landlock", mayfly, "run", "--", "echo", "ran")
    if ENGINE == "qemu":
        assert_refused(done, "neither namespaces nor Landlock", "--allow-weak-jail")
        done = without("namespaces,landlock", mayfly, "run", "--allow-weak-jail", "--", "echo",
                       "ran")
    assert (done.returncode, done.stdout) == (0, "ran\n")


@pytest.mark.no_vm
def test_nothing_runs_without_seccomp(mayfly):
    assert_refused(without("seccomp", mayfly, "run", "--", "echo", "ran"), "seccomp")
    done = without("seccomp", mayfly, "doctor", "--json")
    assert done.returncode == 125
    assert not json.loads(done.stdout)["jail"]["seccomp"]["ok"]
