"""Host reads and writes that fail behind a disk, a template or a snapshot. No outcome may be a
success with wrong data."""

import collections
import hashlib
import os
import random
import shutil

import pytest

from faults import Faulty, spread
from harness import BUILD, Mayfly

DATA = random.Random(1).randbytes(3 << 20)
SHAPE = ("--memory", "96M", "--disk", "16M")
FORGET = "sync; echo 3 >/proc/sys/vm/drop_caches"
FAULTS = ("enospc", "eio", "short", "torn", "read")
CODES = {"enospc": "disk_full", "edquot": "disk_full", "torn": "disk_full"}
CAUSES = {"enospc": "No space left", "torn": "No space left", "edquot": "quota exceeded",
          "eio": "Input/output error", "read": "Input/output error"}


def copy_through_the_disk(mayfly, pattern, fault, nth):
    """Runs a task whose output has been to the host's disk and back. Returns the command, and how
    the task ended."""
    (mayfly.cwd / "in").write_bytes(DATA)
    out = mayfly.cwd / "out"
    out.unlink(missing_ok=True)
    faulty = Faulty(mayfly, pattern, fault, nth)
    result = faulty.result(f"{FORGET}; cp in out; {FORGET}; sha256sum <out", *SHAPE,
                           "--in", "in", "--out", "out")
    where = (fault, nth, [call for call in faulty.calls if call.faulted][:1], result)
    if result["ok"]:
        assert fault == "short" or not faulty.injected or pattern.endswith("templates/*"), where
        assert result["stdout"].split()[0] == hashlib.sha256(DATA).hexdigest(), where
        assert out.read_bytes() == DATA, where
        return faulty, "right" if faulty.injected else "not reached"
    assert faulty.injected and fault != "short" and not out.exists(), where
    assert result["error"]["code"] == CODES.get(fault, "host_error"), where
    assert CAUSES[fault] in result["error"]["message"], where
    return faulty, result["error"]["code"]


def through_scratch(mayfly, fault, nth):
    return copy_through_the_disk(mayfly, f"{mayfly.home}/[.#]*", fault, nth)


def through_template(mayfly, fault, nth):
    """Whatever a failed build leaves must not harm the next run."""
    shutil.rmtree(mayfly.home / "templates", ignore_errors=True)
    faulty, outcome = copy_through_the_disk(mayfly, f"{mayfly.home}/templates/*", fault, nth)
    if outcome not in ("right", "not reached") and os.listdir(mayfly.home / "templates"):
        assert through_scratch(mayfly, "eio", 0)[1] == "not reached"
    return faulty, outcome


def through_snapshot(mayfly, fault, nth):
    """Either the snapshot resumes with all of its data, or the VM that was not saved runs on."""
    program = Mayfly(mayfly.home, mayfly.cwd, BUILD / "tests/snapshots")
    faulty = Faulty(program, f"{mayfly.home}/[.#]*", fault, nth)
    start = "head -c 3000000 /dev/urandom | tee /dev/shm/file >/file; cksum </file >/sum; sync"
    check = f"{FORGET}; cmp /file /dev/shm/file && cksum </file | cmp - /sum && echo intact"
    done = faulty(start, "try", check)
    where = (fault, nth, [call for call in faulty.calls if call.faulted][:1], done)
    if done.returncode == 0:
        assert (done.stdout.split()[1:], done.stderr) == (["intact"], ""), where
        return faulty, done.stdout.split()[0] if faulty.injected else "not reached"
    assert faulty.injected and fault != "short" and CAUSES[fault] in done.stderr, where
    return faulty, "ended"


def sweep(attempt, mayfly, fault, most):
    """Prints how many of the calls were tried, and what came of them."""
    count = len(attempt(mayfly, fault, 0)[0].calls)
    outcomes = collections.Counter(attempt(mayfly, fault, nth)[1] for nth in spread(count, most))
    print(f"\n{attempt.__name__} {fault}: {count} calls, {dict(outcomes)}")
    assert set(outcomes) - {"not reached"}


@pytest.mark.long_on_kvm
def test_a_failed_write_or_read_ends_the_sandbox_and_a_short_write_is_finished(mayfly):
    faulty, _ = through_scratch(mayfly, "short", 0)
    late = len(faulty.calls) * 3 // 4
    assert through_scratch(mayfly, "short", late)[1] == "right"
    assert through_scratch(mayfly, "edquot", late)[1] == "disk_full"
    assert through_scratch(mayfly, "read", 3)[1] == "host_error"


@pytest.mark.no_vm
@pytest.mark.parametrize("fault", ["enospc", "eio", "torn"])
def test_a_disk_that_cannot_be_formatted(fresh_mayfly, fault):
    fresh_mayfly.home.mkdir(mode=0o700)
    for nth in 1, 2, 3, 4:
        result = Faulty(fresh_mayfly, f"{fresh_mayfly.home}/[.#]*", fault, nth).json(
            "--cold", "--", "true")
        assert result["error"]["code"] == CODES.get(fault, "host_error")
        assert CAUSES[fault] in result["error"]["message"]


@pytest.mark.long
@pytest.mark.kvm
def test_a_template_that_cannot_be_stored_is_not_kept(fresh_mayfly):
    assert through_template(fresh_mayfly, "torn", 20)[1] == "disk_full"
    assert os.listdir(fresh_mayfly.home / "templates") == []


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_every_call_on_a_scratch_disk(mayfly, fault):
    sweep(through_scratch, mayfly, fault, int(os.environ.get("MAYFLY_SWEEP_MAX", 1000)))


@pytest.mark.long
@pytest.mark.kvm
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("attempt", [through_template, through_snapshot])
def test_calls_on_a_template_and_a_snapshot(fresh_mayfly, attempt, fault):
    """Each takes many hundreds of writes from one loop, so the first, the last and some between."""
    sweep(attempt, fresh_mayfly, fault, int(os.environ.get("MAYFLY_SWEEP_MAX", 25)))
