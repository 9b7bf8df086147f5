"""Each sandbox's cgroup. Only the lab's cgroups are changed: elsewhere they are not ours."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from e2b_api import Box
from harness import Mayfly, assert_refused, descendants, wait_until
from server import Server
from upstreams import Server as Upstream
from upstreams import Web, pinned
from usage import MIB, SharedServer

TOP = Path("/sys/fs/cgroup")
IS_LAB = any(line.startswith("checkout ") and " 9p " in line
             for line in Path("/proc/mounts").read_text().splitlines())
NO_VM = {"MAYFLY_ENGINE": "qemu"}


class InCgroup(Mayfly):
    """The command, started in `group`, as a service manager would start it."""

    def __init__(self, mayfly, group):
        super().__init__(mayfly.home, mayfly.cwd, mayfly.program)
        self.group = group

    def _prepare(self, args, options):
        enter = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self.group]
        return [*(enter if args[0] in ("serve", "doctor") else []),
                *super()._prepare(args, options)]


@pytest.fixture
def group(tmp_path):
    """An empty cgroup that has every controller, and is not marked as delegated."""
    if not IS_LAB:
        pytest.skip("this changes cgroups, so it runs only under tools/lab")
    if not (TOP / "cgroup.procs").exists():
        subprocess.run(["mount", "-t", "cgroup2", "none", TOP], check=True)
    (TOP / "cgroup.subtree_control").write_text("+cpuset +cpu +io +memory +pids")
    (made := TOP / tmp_path.name).mkdir()
    yield made
    (made / "cgroup.kill").write_text("1")


def group_of(pid):
    return TOP / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def members(group):
    """The names of the processes in a cgroup. KVM's kernel threads are listed as 0."""
    pids = set((group / "cgroup.procs").read_text().split()) - {"0"}
    return sorted(Path(f"/proc/{pid}/comm").read_text().strip() for pid in pids)


def find(group, box):
    [found] = wait_until(lambda: list(group.glob(f"sandboxes/*/{box.id}")))
    return found


def finding(mayfly, *flags):
    return json.loads(mayfly("doctor", "--json", *flags).stdout)["limits"]["cgroup"]


@pytest.mark.no_vm
def test_a_server_says_why_it_has_no_cgroup(vmless_mayfly, tmp_path):
    with Server(vmless_mayfly, {"commands": ["sh"]}) as server:
        [line] = server.logged("listening")
        assert line["cgroup"] is None and "cgroup" in line["no_cgroup"]
        assert server.sh("true").json["ok"]
    serve = ("serve", "--policy", "policy.json", "--listen", "127.0.0.1:0")
    for flags in ("--cgroup", tmp_path), ("--max-disk-rate", "1M"):
        assert_refused(vmless_mayfly(*serve, *flags, env={"MAYFLY_API_KEY": server.key}), flags[0])
    assert finding(vmless_mayfly, "--cgroup", "none")["ok"] is False


@pytest.mark.kvm
def test_a_sandbox_has_its_own_cgroup_until_it_ends(mayfly, group):
    os.setxattr(group, "user.delegate", b"1")
    with Upstream(Web) as web, SharedServer(InCgroup(mayfly, group), "--pool", 1, memory="128M",
                                            policy={"egress": [pinned("web.test", web)]}) as server:
        assert server.logged("listening")[0]["cgroup"] == str(group)
        assert group_of(server.process.pid) == group / "server"
        server.await_metric("mayfly_pool_ready", 1)
        [pooled] = [each for each in group.glob("sandboxes/pool/*/") if members(each)]
        assert members(pooled) == ["mayfly-monitor", "mayfly-supervis"]

        box = Box(server, key=server.keys["ann"])
        assert box.audited("start")[0]["start"] == "pool"
        own = find(group, box)
        assert own.parent.name == box.audited("start")[0]["caller"]["key_id"]
        wait_until(lambda: len(members(own)) == 5)
        assert members(own) == ["mayfly-broker", "mayfly-gateway", "mayfly-monitor",
                                "mayfly-recorder", "mayfly-supervis"]
        assert group_of(server.process.pid) == group / "server"
        assert 128 * MIB < int((own / "memory.max").read_text()) < 4096 * MIB
        assert [(own / name).read_text() for name in ("cpu.weight", "pids.max", "io.weight")] == [
            "100\n", "1024\n", "default 100\n"]

        # A cgroup that has controllers takes no process, so the next server starts in its child.
        server.mayfly.group = group / "server"
        server.restart(signal.SIGKILL)
        assert box.sh("echo still here") == "still here\n" and len(members(own)) == 5
        assert server.request("DELETE", box.path, key=box.key).status == 204
        wait_until(lambda: not own.parent.exists() and not pooled.exists())


@pytest.mark.kvm
@pytest.mark.long
def test_only_a_delegated_cgroup_is_touched_and_crashes_leave_none(vmless_mayfly, group):
    inside = InCgroup(vmless_mayfly, group)
    with Server(inside, {}, "--pool", 0, env=NO_VM) as server:
        assert "not delegated" in server.logged("listening")[0]["no_cgroup"]
        os.setxattr(group, "user.delegate", b"1")
        with Server(inside, {}, "--pool", 0, env=NO_VM) as second:
            assert "other programs" in second.logged("listening")[0]["no_cgroup"]
    assert not list(group.glob("*/")) and (group / "cgroup.subtree_control").read_text() == ""

    with SharedServer(vmless_mayfly, "--cgroup", group, env=NO_VM) as server:
        assert group_of(server.process.pid) == group_of(os.getpid())
        own = find(group, Box(server, key=server.keys["ann"]))
        for pid in descendants(server.process.pid):
            assert group_of(pid) == own
        os.kill(int((own / "cgroup.procs").read_text().split()[0]), signal.SIGKILL)
        wait_until(lambda: not own.exists())

        server.sh("sleep 600", {"Prefer": "respond-async"}, timeout="10m")
        wait_until(lambda: list(group.glob("sandboxes/*/*/")))
        server.restart(signal.SIGKILL)
        wait_until(lambda: not list(group.glob("sandboxes/*/")))


@pytest.mark.kvm
@pytest.mark.long
def test_doctor_finds_a_delegated_cgroup_and_changes_nothing(mayfly, group):
    os.setxattr(group, "user.delegate", b"1")
    found = finding(InCgroup(mayfly, group))
    assert found["ok"] and str(group) in found["detail"] and not list(group.glob("*/"))
    assert "not a cgroup that can be delegated" in finding(mayfly, "--cgroup", TOP)["detail"]


@pytest.mark.kvm
@pytest.mark.long
def test_cpu_time_is_shared_by_key(vmless_mayfly, group):
    """All on one CPU. By sandbox, Bob would get a thirteenth of it."""
    def cpu_time(box):
        return int((find(group, box).parent / "cpu.stat").read_text().split()[1])

    with SharedServer(InCgroup(vmless_mayfly, group), "--cgroup", group, env=NO_VM) as server:
        (group / "cpuset.cpus").write_text("0")
        boxes = [Box(server, key=server.keys[name]) for name in ["bob"] + ["ann"] * 12]
        streams = [box.start("until [ -e /shared/go ]; do sleep 1; done; while :; do :; done")
                   for box in boxes]
        (vmless_mayfly.home / "shared/go").touch()
        began = cpu_time(boxes[0])
        wait_until(lambda: cpu_time(boxes[0]) > began + 2e6)
        before = [cpu_time(box) for box in boxes[:2]]
        wait_until(lambda: cpu_time(boxes[1]) > before[1] + 5e6)
        bobs, anns = (cpu_time(box) - then for box, then in zip(boxes, before))
        print(f"Bob's one sandbox had {bobs / anns:.2f} times the CPU time of Ann's twelve")
        assert bobs > anns / 2 and len(streams) == 13
