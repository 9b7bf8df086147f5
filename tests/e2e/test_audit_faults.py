"""Each host write behind the audit log and the file of keys is made to fail, in turn."""

import gzip
import json
import shutil

import pytest

from audit_logs import backdate, fill, head_file, shown, verified
from faults import Faulty, spread
from harness import Mayfly, assert_refused
from policies import Governed
from small_disk import fill as fill_disk
from small_disk import on_tmpfs

FAULTS = ["enospc", "eio", "short", "torn", "full"]
DRY_RUN = ["run", "--json", "--dry-run", "true"]
EXPIRING = {"retention": "30d"}
ROTATING = {"rotate_size": "4K"}


def new_log(governed):
    pass


def short_log(governed):
    fill(governed, 1)


def long_log(governed):
    while not governed.log.exists() or governed.log.stat().st_size < 4096:
        fill(governed, 1)


def old_log(governed):
    fill(governed, 1)
    backdate(governed)


def torn_log(governed):
    fill(governed, 1)
    with governed.log.open("ab") as log:
        log.write(b'{"time":"20')


# The audit settings, how the log is prepared, and the command that meets the fault.
SCENES = {
    "first": ({}, new_log, DRY_RUN),
    "append": ({}, short_log, DRY_RUN),
    "torn": ({}, torn_log, DRY_RUN),
    "rotation": (ROTATING, long_log, DRY_RUN),
    "rotate": ({}, short_log, ["audit", "rotate"]),
    "expiry": (EXPIRING, old_log, ["audit", "rotate"]),
    "vm": ({}, short_log, ["run", "--json", "true"]),
}


def sweep(folder, fault, most, attempt):
    """Calls attempt(nth) with nth=0, which counts the calls, and then for `most` of those. Each
    starts with `folder` as it is now."""
    saved = shutil.copytree(folder, folder.with_name(folder.name + "-saved"))
    numbers = [nth for nth, call in enumerate(attempt(0).calls, 1)
               if fault != "short" or "write" in call.name]
    points = [numbers[i - 1] for i in spread(len(numbers), most)]
    injected = 0
    for nth in points:
        shutil.rmtree(folder)
        shutil.copytree(saved, folder)
        injected += attempt(nth).injected
    # A lone newline cannot be written short, and no scene writes more than one.
    assert 0 < injected >= len(points) - (fault == "short")
    print(f"{injected} points")


def sweep_log(mayfly, scene, fault, most):
    settings, prepare, command = SCENES[scene]
    folder = mayfly.cwd / "scene"
    folder.mkdir()
    # The log and its head both match this pattern, and nothing else in the state folder does.
    pattern = f"{folder}*/audit[.-]*" if scene == "vm" else f"{folder}*"
    governed = Governed(Mayfly(folder / "state", folder), commands=["*"], audit=settings)
    prepare(governed)
    before = shown(governed) if governed.log.exists() else []

    def attempt(nth):
        faulty = Faulty(governed.mayfly, pattern, fault, nth)
        done = faulty(*command, env=governed.env)
        seen = (nth, faulty.calls, done.stdout, done.stderr)
        assert done.returncode in ((0,) if nth == 0 or fault == "short" else (0, 125)), seen
        if command[0] == "run":
            result = json.loads(done.stdout)
            if result["ok"]:
                events = [record["event"] for record in shown(governed, "--id", result["id"])]
                assert {"request", "decision", "result"} <= set(events), seen
            else:
                assert result["error"]["code"] == (
                    "audit_error" if fault == "eio" else "disk_full"), seen
        elif done.returncode != 0:
            assert_refused(done, "Input/output" if fault == "eio" else "No space")

        # A torn line is put on record by the next append. Nothing else needs one.
        if before and scene != "torn" and fault not in ("torn", "full"):
            verified(governed)
        fill(governed, 1)
        assert governed("audit", "rotate").returncode == 0, seen
        first = verified(governed)["first"]
        assert first == (4 if scene == "expiry" else 1), seen
        assert all(record in shown(governed) for record in before[first - 1:]), seen
        assert head_file(governed).exists()
        for path in folder.glob("audit.jsonl.*"):
            assert path.suffix == ".gz" and gzip.decompress(path.read_bytes()), seen
        return faulty

    sweep(folder, fault, most, attempt)


def sweep_keys(mayfly, action, fault, most):
    folder = mayfly.cwd / "scene"
    folder.mkdir()
    mayfly = Mayfly(mayfly.cwd / "state", folder)
    env = {"MAYFLY_KEYS": "keys.json"}
    for name in "kept", "old":
        mayfly("key", "create", name, env=env)
    name, wanted = ("new", {"kept", "old", "new"}) if action == "create" else ("old", {"kept"})

    def attempt(nth):
        faulty = Faulty(mayfly, f"{folder}*", fault, nth)
        done = faulty("key", action, name, env=env)
        keys = json.loads(mayfly("key", "list", "--json", env=env).stdout)
        valid = {key["name"] for key in keys if "revoked" not in key}
        if done.returncode == 0 or "was changed" in done.stderr:
            assert valid == wanted
        else:
            assert_refused(done, "unchanged", "Input/output" if fault == "eio" else "disk is full")
            assert valid == {"kept", "old"} and fault != "short"
        assert done.returncode == 0 or not done.stdout
        return faulty

    sweep(folder, fault, most, attempt)


@pytest.mark.no_vm
@pytest.mark.parametrize("scene, fault", [("append", "full"), ("append", "torn"),
                                          ("rotation", "eio")])
def test_some_writes_of_the_log_fail(mayfly, scene, fault):
    sweep_log(mayfly, scene, fault, 4)


@pytest.mark.no_vm
def test_some_writes_of_the_keys_fail(mayfly):
    sweep_keys(mayfly, "revoke", "full", 3)


@pytest.mark.no_vm
def test_a_full_disk_stops_the_log_before_it_stops_a_revocation(mayfly):
    labels = [word for n in range(64) for word in ("--label", f"{n}=" + "v" * 1000)]
    with on_tmpfs(mayfly, "8m") as small:
        assert small("key", "create", "old").returncode == 0
        foreign = fill_disk(small)
        recorded = 0
        while (result := small.json("--dry-run", *labels, "true"))["ok"]:
            recorded += 1
        assert recorded > 10 and result["error"]["code"] == "disk_full"
        fill_disk(small)
        assert small("key", "revoke", "old").returncode == 0
        assert len(shown(small, "--status", "allowed")) == recorded
        verified(small)
        foreign.unlink()
        fill(small, 1)
        verified(small)


@pytest.mark.long
@pytest.mark.once
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("scene", SCENES)
def test_every_write_of_the_log_fails(mayfly, scene, fault):
    sweep_log(mayfly, scene, fault, 1000)


@pytest.mark.long
@pytest.mark.no_vm
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("action", ["create", "revoke"])
def test_every_write_of_the_keys_fails(mayfly, action, fault):
    sweep_keys(mayfly, action, fault, 1000)
