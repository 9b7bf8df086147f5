"""pause, resume, fork, snapshot and create --from, on every engine."""

import fcntl
import itertools
import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b_api import Box
from faults import Faulty
from harness import BUILD, VMLESS, Mayfly, assert_refused, wait_until
from policies import tool
from saving import COUNT_PROCESSES, LEAVE_PROCESS, SAVES_MEMORY, Host, flipped
from server import Server

STATE = f"cat note; echo $NAME; pwd; {COUNT_PROCESSES}"


def state(note="first", processes=1):
    return f"{note}\nkept\n/tmp\n{int(processes)}"


def create(host, *args):
    box = host.create("--name", "work", "-e", "NAME=kept", "-w", "/tmp", *args)
    host.sh(box, f"echo first >note; {LEAVE_PROCESS}")
    return box


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()
            if path.name not in ("control", "usage", "image", "base")}


@pytest.fixture
def host(mayfly):
    with Host(mayfly) as host:
        yield host


@pytest.mark.long_on_kvm
def test_a_pause_keeps_processes_and_a_disk_only_one_keeps_files(host):
    box = create(host)
    assert host.ok("pause", "work", "work") == "work\nwork"
    about = host.about(box)
    assert (about["state"], about["expires"], about["saved"]["memory"]) == ("paused", None, True)
    assert about["saved"]["frozen"] == bool(host.supervisors(box)) == (not SAVES_MEMORY)
    assert_refused(host("exec", box, "true"), "is paused: resume it first")
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: host.ok("resume", box), range(3)))
    assert host.sh(box, STATE) == state()
    assert not (host.folder(box) / "snapshot").exists()

    host.ok("pause", "--disk-only", box)
    assert not host.supervisors(box) and "paused/disk" in host.ok("ps")
    host.ok("resume", box, "--lifetime", "2h")
    assert host.sh(box, STATE) == state(processes=0)
    assert [(each["purpose"], each["disk_only"], "uid" in each["by"])
            for each in host.events(box, "snapshot")] == [
        ("pause", not SAVES_MEMORY, True), ("pause", True, True)]
    assert len(host.events(box, "start") + host.events(box, "resume")) == 3


@pytest.mark.long
def test_forks_and_snapshots_are_separate_copies(host):
    (host.mayfly.cwd / "src").mkdir()
    (host.mayfly.cwd / "src/a").write_text("old\n")
    box = create(host, "--in", "src:src", "--label", "team=x")
    host.sh(box, "echo new >src/a")
    forked = host("fork", box, "--count", 2)
    assert ("not its processes" in forked.stderr) != SAVES_MEMORY
    first, second = forked.stdout.split()
    host.sh(first, "echo own >note")
    assert [host.sh(each, STATE) for each in (box, first, second)] == [
        state(), state("own", SAVES_MEMORY), state(processes=SAVES_MEMORY)]
    draws = "cat /proc/sys/kernel/random/boot_id; od -An -N16 -x /dev/urandom"
    assert len({line for each in (box, first, second)
                for line in host.sh(each, draws).splitlines()}) == 6
    assert host.events(first, "request")[0]["labels"] == {"team": "x"}
    assert "-old\n+new" in host.ok("diff", second)

    kept = host.ok("snapshot", "create", first, "ready")
    assert_refused(host("snapshot", "create", box, "ready"), "named 'ready' already")
    assert_refused(host("snapshot", "create", box, "../x"), "a snapshot's name is")
    host.ok("pause", first)
    host.ok("snapshot", "create", first, "files", "--disk-only")
    host.ok("kill", box, first, second)
    assert {name: (each["source"], each["saved"]["memory"], each["expires"])
            for name, each in host.snapshots().items()} == {
        "ready": (first, SAVES_MEMORY, None), "files": (first, False, None)}
    assert_refused(host("create", "--from", "ready", "--memory", "1G"), "a snapshot sets the VM")
    assert_refused(host("exec", "ready", "true"), "no sandbox 'ready'")
    copies = [host.create("--from", name) for name in ("ready", "files")]
    host.ok("snapshot", "remove", "ready")
    assert [host.sh(each, STATE) for each in copies] == [state("own", SAVES_MEMORY),
                                                         state("own", 0)]
    assert host.events(kept, "discard")[0]["reason"] == "removed"


@pytest.mark.long
def test_a_paused_sandbox_outlasts_a_crash_and_an_upgrade_of_its_image(host, tmp_path):
    # The copy is on another file system, so its image cannot be linked.
    installed = Mayfly(host.mayfly.home, tmp_path, f"/dev/shm/mayfly-{tmp_path.parent.name}/mayfly")
    tree = host.mayfly.cwd / installed.program[:-len("/mayfly")]
    try:
        shutil.copytree(BUILD / "lib", tree / "lib", ignore=shutil.ignore_patterns("data.*"))
        shutil.copy(BUILD / "mayfly", tree)
        usual, host.mayfly = host.mayfly, installed
        box = create(host)
        (tree / "lib/mayfly/default.sqfs").unlink()
        host.ok("pause", box)
        host.crash(box)
    finally:
        host.mayfly = usual
        shutil.rmtree(tree)
    shutil.rmtree(host.mayfly.home / "templates", ignore_errors=True)
    assert (host.folder(box) / "image").stat().st_nlink == 1
    resumed = host("resume", box)
    assert ("not its processes" in resumed.stderr) != SAVES_MEMORY
    assert host.sh(box, STATE) == state(processes=SAVES_MEMORY)


@pytest.mark.long
def test_what_is_damaged_is_refused_and_left_intact(host):
    box = create(host)
    host.ok("pause", box)
    host.crash(box)
    folder = host.folder(box)
    for name, at in ("snapshot", 0), ("snapshot", 0.5), ("state.json", 0.3), ("spec.json", 0.3):
        with flipped(folder / name, at):
            before = contents(folder)
            assert host.about("work")["saved"]["damaged"] == (name if "json" in name else None)
            for command in ["resume", "work"], ["fork", "work"], ["snapshot", "create", box, "s"]:
                assert_refused(host(*command), "damaged" if at else "snapshot")
            assert contents(folder) == before and host.folders() == [folder]
    (folder / "spec.json").write_bytes(b"")
    assert_refused(host("resume", "work"), "spec.json", "--disk-only")
    host.ok("resume", "--disk-only", "work")
    assert host.sh(box, STATE) == state(processes=0)

    host.ok("pause", "--disk-only", box)
    for name in "spec.json", "spec.spare", "state.json", "lock":
        (folder / name).unlink()
    assert "paused/damaged" in host.ok("ps") and (folder / "snapshot").exists()
    assert_refused(host("resume", "--disk-only", box), "and so is its spare")


@pytest.fixture
def vmless(vmless_mayfly):
    host = Host(vmless_mayfly)
    host.mayfly = vmless_mayfly
    with host:
        yield host


@pytest.mark.no_vm
def test_a_frozen_sandbox_resumes_only_under_a_policy_that_still_grants_it(vmless):
    granted = {"engines": ["qemu"], "sessions": {"max": 1, "snapshots": {}}, "outputs": ["out"]}
    box = vmless.create(*vmless.policy(**granted))
    vmless.ok("pause", box)
    for change, said in (({"images": ["other"]}, '"images"'), ({"sessions": {}}, "snapshots"),
                         ({"outputs": []}, "outputs changed"),
                         ({"sessions": {"snapshots": {}, "lifetime": "1m"}}, "lifetime changed")):
        vmless.policy(**granted | change)
        assert_refused(vmless("resume", box), said)
        assert vmless.about(box)["saved"]["frozen"]
    vmless.policy(**granted, commands=["ls"])
    vmless.ok("resume", box)
    assert len(vmless.events(box, "resume")) == 1


@pytest.mark.no_vm
def test_a_frozen_sandbox_keeps_no_network_setting_or_secret_that_has_changed(vmless_mayfly):
    granted = {"sessions": {"snapshots": {}}, "secrets": {"s": {"from_env": "FIRST"}},
               "egress": [{"host": "api.test", "secret": "s"}],
               "network": {"proxy": "http://user:password@127.0.0.1:9"}}
    env = dict.fromkeys(["FIRST", "SECOND"], "a-long-secret")
    with Server(vmless_mayfly, granted, "--pool", 0, env=env) as server:
        box = Box(server, allow_internet_access=False)
        assert server.post(f"{box.path}/pause").status == 204
        assert "password" not in (vmless_mayfly.home / f"sandboxes/{box.id}/spec.json").read_text()
        for key, value in (("network", granted["network"] | {"max_requests": 1}), ("network", {}),
                           ("secrets", {"s": {"from_env": "SECOND"}}),
                           ("secrets", {"s": {"from_env": "FIRST", "header": "X-Key"}})):
            server.write_policy(granted | {key: value})
            server.restart()
            refused = server.post(f"{box.path}/connect")
            assert refused.status == 403 and f"{key} changed" in refused.json["message"]
        server.write_policy(granted | {"commands": ["ls"]})
        server.restart()
        assert server.post(f"{box.path}/connect").status == 201


@pytest.mark.no_vm
def test_a_key_keeps_what_has_a_damaged_note(vmless_mayfly):
    with Server(vmless_mayfly, {"sessions": {"snapshots": {}}}, "--pool", 0) as server:
        box = Box(server)
        assert server.post(f"{box.path}/snapshots", {"name": "kept"}).status == 201
        assert server.post(f"{box.path}/pause").status == 204
        for note in vmless_mayfly.home.glob("sandboxes/*/note.json"):
            note.write_bytes(b"")
        server.restart()
        assert server.post(f"{box.path}/connect").status == 201
        assert server.request("DELETE", "/templates/kept").status == 204


@pytest.mark.no_vm
def test_a_servers_policy_refuses_a_resume_but_removes_nothing(vmless_mayfly):
    granted = {"sessions": {"snapshots": {}}}
    with Server(vmless_mayfly, granted, "--pool", 0) as server:
        box = Box(server)
        kept = server.post(f"{box.path}/snapshots", {"name": "kept"}).json
        assert server.post(f"{box.path}/pause").status == 204
        server.write_policy({"sessions": {}})
        server.restart()
        assert server.post(f"{box.path}/connect").status == 403
        server.write_policy(granted | {"commands": ["ls"]})
        server.reload()
        assert server.get("/snapshots").json == [kept]
        assert server.post(f"{box.path}/connect").status == 201
        assert server.request("DELETE", "/templates/kept").status == 204


@pytest.mark.no_vm
def test_a_snapshot_takes_no_files_past_a_rule_over_its_task(vmless):
    policy = vmless.policy(engines=["qemu"], sessions={"snapshots": {}},
                           tools={"read": tool("true")},
                           sequences=[{"after": "read", "deny": "@run"}])
    vmless.ok("snapshot", "create", vmless.create(*policy, "--task", "first"), "kept")
    vmless.create(*policy, "--task", "second", "--from", "kept")
    vmless.ok("call", *policy, "--task", "first", "read")
    assert_refused(vmless("create", *policy, "--task", "third", "--from", "kept"), "denied", "read")
    assert_refused(vmless("snapshot", "export", "kept", "-"), "denied", "read")


@pytest.mark.no_vm
def test_a_shutdown_during_a_pause_leaves_it_paused(vmless):
    box = vmless.create()
    # A save ends by taking this lock.
    with open(vmless.mayfly.home / "sandboxes.lock", "a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        pause = vmless.mayfly.popen("pause", "--disk-only", box)
        wait_until((vmless.folder(box) / "snapshot.partial").exists)
        [supervisor] = vmless.supervisors(box)
        os.kill(supervisor, signal.SIGTERM)
        status = Path(f"/proc/{supervisor}/status")
        wait_until(lambda: re.search(r"ShdPnd:\s0+\n", status.read_text()))
    assert (pause.communicate()[1], vmless.about(box)["state"]) == ("", "paused")
    vmless.ok("resume", box)


@pytest.mark.no_vm
def test_a_pause_stands_whichever_write_to_the_log_fails(vmless):
    """The sandbox is made and paused by one command, so that its supervisor suffers the fault."""
    script = 'box=$("$0" create) || exit; "$0" pause --disk-only $box >&2 && echo $box || ' \
        '"$0" kill $box >&2'
    shell = Mayfly(vmless.mayfly.home, vmless.mayfly.cwd, "sh")
    paused_despite_fault = 0
    for nth in itertools.count(1):
        faulty = Faulty(shell, "*/audit.jsonl", "eio", nth)
        box = faulty("-c", script, VMLESS, env={"MAYFLY_ENGINE": "qemu"}).stdout.strip()
        if box:
            assert vmless.about(box)["state"] == "paused"
        if not faulty.injected:
            break
        paused_despite_fault += bool(box)
    assert paused_despite_fault


@pytest.mark.no_vm
def test_an_image_that_has_changed_is_refused(vmless):
    box = vmless.create()
    vmless.ok("pause", "--disk-only", box)
    image = vmless.folder(box) / "image"
    image.unlink()
    image.write_bytes(b"another")
    assert_refused(vmless("resume", box), "image is damaged", "--disk-only")
    shutil.copyfile(BUILD / "lib/mayfly/default.sqfs", image)
    vmless.ok("resume", box)


@pytest.mark.long
@pytest.mark.once
def test_a_policy_grants_it_and_is_applied_again(host):
    plain = host.policy("plain.json", sessions={})
    ungranted = host.create(*plain)
    for command in ["pause"], ["fork"], ["snapshot", "create"]:
        done = host(*command, ungranted, *["s"] * (len(command) - 1))
        assert_refused(done, "sessions.snapshots")
    assert [each["error"] for each in host.events(ungranted, "snapshot")] == ["denied"] * 3
    assert_refused(host("create", *plain, "--idle", "1m"), "sessions.snapshots")
    host.ok("kill", ungranted)

    sessions = {"max": 1, "snapshots": {"max": 2}}
    policy = host.policy(sessions=sessions)
    box = create(host, *policy)
    assert_refused(host("fork", box), "sessions.max")
    assert_refused(host("pause", *plain, box), "was not created under the policy")
    host.ok("snapshot", "create", box, "one")
    host.ok("pause", "--disk-only", *policy, box)
    assert_refused(host("snapshot", "create", box, "two"), "sessions.snapshots.max")
    assert_refused(host("create", *plain, "--from", "one"), "was not created under the policy")
    assert_refused(host("resume", box, "--lifetime", "9h"), "sessions.lifetime")
    host.policy(sessions=sessions, limits={"memory": "64M"})
    assert_refused(host("resume", box), "limits.memory")

    host.policy(sessions={"snapshots": {"lifetime": "1s"}})
    host.ok("resume", box)
    assert host.sh(box, "cat note") == "first"
    host.ok("pause", box)
    wait_until(lambda: not host.about(box))
    assert host.events(box, "discard")[0]["reason"] == "expired"
    assert json.loads(host.ok("snapshot", "list", "--json"))[0]["name"] == "one"
