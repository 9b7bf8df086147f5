"""Volumes from the command line: what lasts, who may have it, and what a crash leaves."""

import json
import os
import random
import subprocess
import time

import pytest
from faults import Faulty
from harness import assert_refused
from policies import Governed, assert_denied
from small_disk import MIB, free_space, on_tmpfs
from volumes import archive_of, described, files_in, kill_all, new_volume, session, succeed

# Each transaction moves a row's worth between two tables, and is printed once it is committed.
LEDGER = """
import os, sqlite3, sys
db = sqlite3.connect("/v/ledger.db", isolation_level=None)
db.executescript(f'''pragma journal_mode = {sys.argv[1]}; pragma synchronous = extra; begin;
    create table if not exists rows (n integer primary key, body);
    create table if not exists total as select 0 as n; commit''')
assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
[(count, last)] = db.execute("select count(*), coalesce(max(n), 0) from rows")
assert [(count,)] == [(last,)] == db.execute("select n from total").fetchall()
while True:
    print(last, flush=True)
    last += 1
    db.execute("begin")
    db.execute("insert into rows values (?, ?)", (last, os.urandom(last * 997 % 30000)))
    db.execute("update total set n = n + 1")
    db.execute("commit")
"""


def test_what_a_run_wrote_and_never_synced_is_there_for_the_next(mayfly):
    name = new_volume(mayfly, "--size", "16M")
    wrote = mayfly.sh("ls -A /v; echo kept >/v/note; head -c 20M /dev/zero >/v/big",
                      "--volume", f"{name}:/v", "--user", "user")
    assert (wrote.returncode, wrote.stdout) == (1, "") and "No space left" in wrote.stderr
    disk = mayfly.home / "volumes/local" / name / "disk"
    before = disk.read_bytes()
    assert len(before) == 16 * MIB
    # Root may lift the guest's own protection, and still changes nothing.
    script = """cat /data/note; grep -c '^/dev/vdc1 /data ext4 ro,' /proc/mounts; ! touch /data/new
        blockdev --setrw /dev/vdc1; ! dd if=/dev/zero of=/dev/vdc bs=4k count=1 oflag=direct"""
    assert mayfly.output(script, "--volume", f"{name}:/data:ro") == "kept\n1\n"
    assert disk.read_bytes() == before


@pytest.mark.long
@pytest.mark.parametrize("ending", ["kill", "expiry", "timeout"])
def test_every_orderly_end_keeps_what_was_not_synced(mayfly, ending):
    mount = "--volume", f"{new_volume(mayfly)}:/v"
    script = "head -c 30M /dev/urandom | tee /v/data | cksum; while :; do date >>/v/log; done"
    if ending == "timeout":
        done = mayfly.sh(script, *mount, "--timeout", "20s")
        assert done.returncode == 124
        written = done.stdout
    else:
        with session(mayfly, *mount, "--lifetime", "25s" if ending == "expiry" else "1h") as box:
            succeed(mayfly, "exec", "-d", box, "--", "sh", "-c", script)
            while not (written := succeed(mayfly, "logs", box)):
                time.sleep(0.2)
            if ending == "expiry":
                succeed(mayfly, "logs", "-f", box)
    # A volume with anything left in its journal would be mounted from an overlay.
    check = "cksum </v/data; grep -q '^/dev/vdc1 /v ' /proc/mounts"
    assert mayfly.output(check, mount[0], mount[1] + ":ro") == written


@pytest.mark.long
def test_one_writer_or_many_readers(mayfly):
    name, inner = new_volume(mayfly), new_volume(mayfly)
    writer, reader = ("--volume", f"{name}:/v"), ("--volume", f"{name}:/v:ro")
    with session(mayfly, "--volume", f"{inner}:/v/inner", *writer) as box:
        succeed(mayfly, "exec", box, "--", "sh", "-c", "echo 1 >/v/a; echo 2 >/v/inner/b")
        assert described(mayfly, name)["sandboxes"] == [
            {"id": box, "state": "running", "read_only": False}]
        for attempt in (mayfly.sh("true", *writer), mayfly.sh("true", *reader),
                        mayfly("volume", "remove", name)):
            assert_refused(attempt, "in use by the running sandbox", box)
    with session(mayfly, *reader) as box:
        assert mayfly.output("ls /v /v/inner", *reader) == "/v:\na\ninner\n\n/v/inner:\n"
        assert_refused(mayfly.sh("true", *writer), "in use", box)
    assert mayfly.output("cat /b/b", "--volume", f"{inner}:/b") == "2\n"
    assert described(mayfly, name)["state"] == "free"
    succeed(mayfly, "volume", "remove", name)
    succeed(mayfly, "volume", "create", name)
    assert mayfly.output("ls -A /v; ! head -c 200M /dev/vdc1 | grep -aq inner", *writer) == ""


@pytest.mark.long
def test_readers_see_what_a_writer_had_synced_when_it_crashed(mayfly):
    name = new_volume(mayfly)
    script = "mkdir /v/d; echo synced >/v/d/f; sync /v/d/f /v/d /v; echo done; sleep 600"
    with mayfly.popen("run", "--volume", f"{name}:/v", "--", "sh", "-c", script) as run:
        assert run.stdout.readline() == "done\n"
        kill_all(run)
    changed = (mayfly.home / "volumes/local" / name / "disk").stat().st_mtime_ns
    with session(mayfly, "--volume", f"{name}:/v:ro") as box:
        check = "cat /v/d/f; grep -q '^/dev/mapper/.* /v ' /proc/mounts && ! mount -o remount,rw /v"
        assert succeed(mayfly, "exec", box, "--", "sh", "-c", check) == "synced\n"
        exported = succeed(mayfly, "volume", "export", name, "-", text=False)
    assert files_in(exported) == {"d/f": b"synced\n"}
    assert (mayfly.home / "volumes/local" / name / "disk").stat().st_mtime_ns == changed


@pytest.mark.long
@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_loses_no_commit_when_every_process_is_killed(mayfly, journal):
    name = new_volume(mayfly)
    chance = random.Random(journal)
    committed = 0
    command = "run", "--volume", f"{name}:/v", "--timeout", "10m", "--", "python3", "-c", LEDGER
    for turn in range(12):
        with mayfly.popen(*command, journal) as run:
            # One kill in three comes early, when the journal may be being replayed.
            if turn % 3 != 1:
                assert int(run.stdout.readline() or run.stderr.read()) >= committed
                committed = int(run.stdout.readline())
            time.sleep(chance.uniform(0, 1.5))
            kill_all(run)
            committed = max([committed, *map(int, run.stdout.read().split("\n")[:-1])])
    assert committed >= 8


@pytest.mark.long
def test_a_sync_that_the_host_fails_is_not_reported_as_done(mayfly):
    name = new_volume(mayfly)
    mayfly.output("true", "--volume", f"{name}:/v")

    def run_with_fault(number):
        faulty = Faulty(mayfly, f"*/{name}/disk", "eio", number)
        result = faulty.result("date >/v/a; sync /v/a && echo synced", "--volume", f"{name}:/v")
        return result, [call.name for call in faulty.calls]

    result, calls = run_with_fault(0)
    assert result["ok"] and calls[-1] == "fdatasync"
    result, _ = run_with_fault(len(calls) - 2)
    assert (result["status"], result["stdout"]) == ("error", "synced\n")
    assert "may be lost" in result["error"]["message"]
    result, _ = run_with_fault(calls.index("fdatasync") + 1)
    assert (result["status"], result["stdout"]) == ("error", "")


@pytest.mark.long
@pytest.mark.once
def test_a_full_host_ends_the_writer_and_keeps_what_was_synced(mayfly):
    with on_tmpfs(mayfly, "96M") as small:
        name = new_volume(small)
        result = small.result("echo kept >/v/a; sync; cat /dev/urandom >/v/b",
                              "--volume", f"{name}:/v", "--timeout", "5m", "--disk", "16M")
        assert result["error"]["code"] == "disk_full" and free_space(small) > 4 * MIB
        assert small.output("cat /v/a", "--volume", f"{name}:/v:ro", "--disk", "16M") == "kept\n"


@pytest.mark.long
def test_an_export_and_an_import_keep_every_attribute(mayfly, tmp_path):
    name = new_volume(mayfly)
    make = r"""cd /v; mkdir -m 750 'd é'; echo a >'d é/f'; ln 'd é/f' hard; ln -s /none link
        mkfifo pipe; truncate -s 5G sparse; echo end >>sparse; echo >.hidden; echo >-x
        chown -h 12:34 hard link .; chmod 4755 hard; touch -d '2001-02-03 04:05:06.789' hard
        python3 -c 'import os; os.setxattr("hard", "user.k", b"v")'"""
    show = r"""cd /v; stat -c '%u %g %a' .; tail -c 4 sparse
        find . -mindepth 1 -printf '%p %y %m %U %G %n %s %T@ %l\n' | sort
        python3 -c 'import os; print(os.getxattr("hard", "user.k"))'"""
    shown = mayfly.output(f"{make}\n{show}", "--volume", f"{name}:/v")
    succeed(mayfly, "volume", "export", name, "all.tar.gz")
    assert (tmp_path / "all.tar.gz").read_bytes()[:2] == b"\x1f\x8b"
    succeed(mayfly, "volume", "import", f"{name}-copy", "all.tar.gz", "--size", "64M")
    assert mayfly.output(show, "--volume", f"{name}-copy:/v:ro") == shown


@pytest.mark.long
@pytest.mark.once
def test_an_import_loses_nothing(mayfly):
    name = new_volume(mayfly, "--size", "16M")

    def import_(data, *flags, into=name):
        done = mayfly("volume", "import", into, "-", *flags, input=data, text=False)
        return subprocess.CompletedProcess([], done.returncode, None, done.stderr.decode())

    for compression in "", "gz", "xz", "bz2":
        files = {f"as-{compression}": b"content"}
        assert import_(archive_of(files, compression), "--overwrite").returncode == 0
    assert_refused(import_(archive_of({"b": b""})), "not empty")
    large = {"b": os.urandom(MIB)}
    for data, words in [(archive_of(large)[:MIB // 2], "EOF"), (b"", "no bytes"),
                        (archive_of({"a": bytes(9728), "b": b""})[:10240], "cut short"),
                        (archive_of(large, "gz")[:-4], "unexpected end"),
                        (b"PK\3\4", "must be tar"), (archive_of({"../out": b""}), "'..'"),
                        (archive_of({"b": bytes(20 * MIB)}, "gz"), "does not fit")]:
        assert_refused(import_(data, "--overwrite"), words)
    assert files_in(succeed(mayfly, "volume", "export", name, "-", text=False)) == files
    assert_refused(import_(b"text", into=f"{name}-new"), "tar")
    assert not described(mayfly, f"{name}-new")


@pytest.mark.long
@pytest.mark.once
def test_a_damaged_file_system_is_refused_and_left(mayfly):
    name = new_volume(mayfly, "--size", "16M")
    mayfly.output("true", "--volume", f"{name}:/v")
    disk = mayfly.home / "volumes/local" / name / "disk"
    with disk.open("r+b") as file:
        file.write(b"\xff" * 4096)
    before = disk.read_bytes()
    os.truncate(disk, 17 * MIB)
    assert_refused(mayfly.sh("true", "--volume", f"{name}:/v"), name, "damaged")
    assert disk.read_bytes() == before
    os.truncate(disk, MIB)
    assert_refused(mayfly.sh("true", "--volume", f"{name}:/v"), name, "cut short")


@pytest.mark.no_vm
def test_bad_names_sizes_and_mounts_are_refused(fresh_mayfly):
    mayfly = fresh_mayfly
    succeed(mayfly, "volume", "create", "a")
    for args, words in [(["a"], "already"), (["../b"], "not a volume's name"), ([".lock"], "name"),
                        (["b" * 65], "name"), (["b", "--size", "1M"], "from 16M to 1T"),
                        (["b", "--size", "2T"], "from 16M to 1T")]:
        assert_refused(mayfly("volume", "create", *args), words)
    for mounts, words in [(["./src:/src"], "never a folder of the host"), (["/etc:/e"], "--in"),
                          (["a"], "NAME:GUEST"), (["a:v"], "absolute"), (["a:/v:z"], "[:ro]"),
                          (["a:/"], "cannot be mounted"), (["a:/v/../proc"], "cannot be mounted"),
                          (["b:/v"], "'b' was not found"), (["a:/v", "a:/w:ro"], "two mounts"),
                          (["a:/v", "b:/v/"], "two mounts"),
                          ([f"v{n}:/{n}" for n in range(9)], "at most 8")]:
        assert_refused(mayfly.sh("true", "--dry-run", *(f"--volume={m}" for m in mounts)), words)
    assert_refused(mayfly("volume", "remove", ".."), "not found")
    assert succeed(mayfly, "volume", "list", "-q") == "a\n"


@pytest.mark.no_vm
def test_the_stored_format(fresh_mayfly):
    mayfly = fresh_mayfly
    record = mayfly.home / "volumes/local/old/volume.json"
    record.parent.mkdir(0o700, parents=True)
    first = {"version": 1, "id": "0" * 32, "name": "old", "key": None, "key_id": None,
             "size": 16 * MIB, "created": 10**18, "token": "t"}
    record.write_text(json.dumps(first))
    assert described(mayfly, "old") == {
        "id": "0" * 32, "name": "old", "key": None, "key_id": None, "size": 16 * MIB, "used": 0,
        "created": "2001-09-09T01:46:40.000Z", "state": "free", "sandboxes": []}
    for text, words in [(json.dumps({**first, "version": 2}), "later release"), ("{", "damaged"),
                        (json.dumps({**first, "key_id": "other"}), "damaged")]:
        record.write_text(text)
        assert_refused(mayfly.sh("true", "--dry-run", "--volume", "old:/v"), words)
        assert described(mayfly, "old")["state"] == "unreadable" and record.read_text() == text
    succeed(mayfly, "volume", "remove", "old")
    assert [path.name for path in record.parent.parent.iterdir()] == [".lock"]


@pytest.mark.no_vm
def test_a_policy_grants_limits_and_records(fresh_mayfly):
    succeed(fresh_mayfly, "volume", "create", "cache", "--size", "100M")
    governed = Governed(fresh_mayfly, commands=["true"])
    assert_refused(governed("volume", "create", "a"), 'needs "volumes"')
    assert_denied(governed.run("--volume", "cache:/v:ro", "true"), "volumes")

    rules = {"max": 3, "max_size": "300M", "allow": ["work-*"], "read_only": ["cache"]}
    governed = Governed(fresh_mayfly, commands=["true"], volumes=rules)
    assert governed.run("--dry-run", "--volume", "cache:/v:ro", "true")["status"] == "allowed"
    assert_denied(governed.run("--volume", "cache:/v", "true"), "volumes.read_only")
    assert_denied(governed.run("--volume", "absent:/v", "true"), "volumes.allow")
    assert_refused(governed("volume", "remove", "cache"), "volumes.read_only")
    assert_refused(governed("volume", "export", "cache", "elsewhere.tar"), '"outputs"')
    assert_refused(governed("volume", "import", "work-1", "policy.json"), '"inputs"')
    assert_refused(governed("volume", "create", "work-1", "--size", "201M"), "volumes.max_size")
    assert governed.result("volume", "create", "work-1", "--json")["size"] == 100 * MIB
    succeed(governed, "volume", "create", "work-2", "--size", "16M")
    assert_refused(governed("volume", "create", "work-3", "--size", "16M"), "volumes.max ")
    succeed(governed, "volume", "remove", "work-2")
    events = governed.events("volume")
    assert [(each["action"], each["name"], each["error"]) for each in events] == [
        ("create", "a", "denied"), ("remove", "cache", "denied"),
        ("export", "cache", "denied"), ("import", "work-1", "denied"),
        ("create", "work-1", "quota_exceeded"), ("create", "work-1", None),
        ("create", "work-2", None), ("create", "work-3", "quota_exceeded"),
        ("remove", "work-2", None)]
    assert governed.events("request")[0]["volumes"] == ["cache:/v:ro"]
