"""The head, which shows that the end of an audit log was cut off."""

import re
import shutil
from pathlib import Path

import pytest

from audit_logs import backdate, fill, head_file, sha256, shown, verified
from harness import Mayfly, assert_refused
from policies import Governed

no_vm = pytest.mark.no_vm


@pytest.fixture
def governed(mayfly):
    return Governed(mayfly, commands=["*"])


def keep_lines(log, count):
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:count]))


def restart_host(governed):
    """Makes the head one that was written before the host last started."""
    slots = []
    for line in head_file(governed).read_text().splitlines():
        version, generation, _, *marks, _ = line.split()
        text = " ".join([version, generation, "another-boot", *marks, ""])
        slots.append((text + sha256(text.encode())).ljust(len(line)) + "\n")
    head_file(governed).write_text("".join(slots))


@no_vm
@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("cut", [
    lambda log: keep_lines(log, -1), lambda log: keep_lines(log, -3),
    lambda log: log.write_bytes(log.read_bytes()[:-40]), lambda log: log.write_bytes(b""),
    Path.unlink,
], ids=["a record", "a run", "in a line", "emptied", "removed"])
def test_a_cut_fails_for_good(governed, cut, rotated):
    fill(governed, 1)
    if rotated:
        governed("audit", "rotate")
    fill(governed, 1)
    head = verified(governed)
    assert head["end_checked"]
    cut(governed.log)
    assert_refused(governed("audit", "verify"))
    fill(governed, 3)
    assert governed("audit", "rotate").returncode == 0
    [event] = shown(governed, "--event", "cut")
    assert (event["head_seq"], event["head_hash"]) == (head["records"], head["head"])
    assert_refused(governed("audit", "verify"))
    head_file(governed).unlink()
    assert_refused(governed("audit", "verify"))


@no_vm
def test_another_log_cannot_stand_in(governed, tmp_path):
    fill(governed, 1)
    fill(governed, 2, "--audit", "other")
    governed.log.unlink()
    governed.log.symlink_to("other")
    assert_refused(governed("audit", "verify"), "line 3", "replaced")
    (tmp_path / "other").replace(governed.log)
    assert_refused(governed("audit", "verify"), "line 3", "replaced")
    fill(governed, 1)
    assert_refused(governed("audit", "verify"), "line 7", "truncated or rewritten")


@no_vm
def test_a_head_that_is_behind_or_absent_is_no_alarm(governed, fresh_mayfly, tmp_path):
    fill(governed, 1)
    earlier = head_file(governed).read_bytes()
    fill(governed, 1)
    head_file(governed).write_bytes(earlier)
    verified(governed)
    fill(governed, 1)

    # Another state folder shares the log, and rotates it.
    elsewhere = Governed(Mayfly(fresh_mayfly.home, tmp_path), commands=["*"])
    assert not verified(elsewhere)["end_checked"]
    fill(elsewhere, 1)
    elsewhere("audit", "rotate")
    verified(governed)
    fill(governed, 1)
    assert verified(governed)["records"] == verified(elsewhere)["records"] == 16

    (tmp_path / "copy").mkdir()
    for path in tmp_path.glob("audit.jsonl*"):
        shutil.copy(path, tmp_path / "copy")
    fill(governed, 1)
    assert "the end is not checked" in governed("audit", "verify", "copy/audit.jsonl").stdout
    assert verified(governed, "copy/audit.jsonl")["records"] == 16


@no_vm
def test_the_head_moves_with_its_state_folder(tmp_path):
    before, after = (Mayfly(tmp_path / name, tmp_path) for name in ("before", "after"))
    fill(before, 1)
    before.home.rename(after.home)
    assert verified(after)["end_checked"]
    keep_lines(after.home / "audit.jsonl", -1)
    assert_refused(after("audit", "verify"), "truncated")


@no_vm
def test_a_log_with_no_head_gets_one(governed):
    fill(governed, 1)
    backdate(governed)
    assert not verified(governed)["end_checked"]
    fill(governed, 1)
    keep_lines(governed.log, -1)
    assert_refused(governed("audit", "verify"), "truncated", "record 6", "audit reset")


@no_vm
def test_a_damaged_head_is_not_taken_for_none(governed):
    fill(governed, 1)
    head = head_file(governed)
    head.write_text(re.sub("[a-f]", "0", head.read_text()))
    assert_refused(governed("audit", "verify"), "damaged", str(head))
    assert_refused(governed("run", "--dry-run", "true"), "damaged")
    assert governed("audit", "reset").returncode == 0
    fill(governed, 1)


@pytest.mark.once
def test_a_power_cut_may_take_only_what_was_not_synced(governed):
    assert governed.run("true")["ok"]
    restart_host(governed)
    whole, head = governed.log.read_bytes(), head_file(governed).read_bytes()
    assert verified(governed)["unsynced"] == 0
    keep_lines(governed.log, 2)
    assert verified(governed)["unsynced"] == 3
    fill(governed, 1)
    assert verified(governed)["unsynced"] == 3

    governed.log.write_bytes(whole)
    head_file(governed).write_bytes(head)
    keep_lines(governed.log, 1)
    assert_refused(governed("audit", "verify"), "truncated", "record 2")
    fill(governed, 1)
    assert_refused(governed("audit", "verify"), "truncated")


@no_vm
def test_reset_sets_the_log_aside_and_starts_afresh(governed, tmp_path):
    fill(governed, 1)
    governed("audit", "rotate")
    fill(governed, 1)
    last = verified(governed)["head"]
    keep_lines(governed.log, -1)
    (tmp_path / "key").write_text("k" * 32)
    folder = Path(governed("audit", "reset", "--audit-key", "key").stdout.strip())
    assert verified(governed, folder / "audit.jsonl")["records"] == 6
    fill(governed, 1, "--audit-key", "key")
    assert verified(governed, "--audit-key", "key")["records"] == 4
    first = governed.events()[0]
    assert (first["event"], first["head_hash"], first["moved_to"]) == ("reset", last, str(folder))

    (tmp_path / "notes").write_text("my notes")
    assert_refused(governed("audit", "reset", "notes"), "something else")
