"""The audit log. Most records here come from dry runs, which write three lines and boot nothing."""

import gzip
import json
import os
import re
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from audit_logs import backdate, fill, head_file, sealed, sha256, shown, verified
from harness import assert_refused
from policies import ENGINE, Governed, tool

once = pytest.mark.once
no_vm = pytest.mark.no_vm


@pytest.fixture
def governed(mayfly):
    return Governed(mayfly, commands=["*"])


@pytest.mark.once
def test_a_run_is_recorded_from_request_to_teardown(governed, tmp_path):
    (tmp_path / "inbox/a").write_text("in")
    done = governed("run", "--task", governed.task, "--label", "team=a=b", "--env", "KEY=hunter2",
                    "--in", "inbox/a", "--out", "b:reports/b",
                    "sh", "-c", "printf out >b; tr a-z A-Z; exit 3", input="quiet")
    assert (done.returncode, done.stdout) == (3, "QUIET")
    events = governed.events()
    assert [event["event"] for event in events] == [
        "request", "decision", "files", "start", "files", "result", "teardown"]
    request, decision, files_in, start, files_out, result, _ = events
    for event in events:
        assert (event["id"], event["task"], event["labels"], event["caller"]["uid"]) == (
            request["id"], governed.task, {"team": "a=b"}, os.getuid())
    assert request["env"] == ["KEY"] and request["command"][0] == "sh"
    assert (decision["verdict"], decision["rule"], decision["policy_sha256"]) == (
        "allow", "commands[0]", sha256((tmp_path / "policy.json").read_bytes()))
    assert files_in["files"] == [{"path": "/task/a", "size": 2, "sha256": sha256(b"in")}]
    assert files_out["files"] == [{"path": "b", "size": 3, "sha256": sha256(b"out")}]
    assert start["engine"] == ENGINE and start["image_digest"].startswith("sha256:")
    assert (result["exit_code"], result["stdin"], result["stdout"]) == (
        3, {"size": 5, "sha256": sha256(b"quiet")}, {"size": 5, "sha256": sha256(b"QUIET")})
    assert not re.search("hunter2|quiet", governed.log.read_text(), re.I)
    assert verified(governed)["head"] == events[-1]["hash"]


@no_vm
def test_there_is_a_private_log_by_default(fresh_mayfly):
    assert_refused(fresh_mayfly("audit", "verify"), "audit.jsonl", "No such file")
    fill(fresh_mayfly, 1)
    assert (fresh_mayfly.home / "audit.jsonl").stat().st_mode & 0o777 == 0o600
    assert verified(fresh_mayfly)["records"] == 3


@once
def test_full_text_is_recorded_and_shown_safely(mayfly):
    script = r"printf '\033]0;x\007\302\233\342\200\256\377\n'"
    governed = Governed(mayfly, audit={"input": "full", "output": "full"},
                        tools={"t": tool(script)})
    governed.call("t", "--input", '{"a": 1}')
    assert governed.events("request")[0]["input"]["text"] == '{"a": 1}'
    assert governed.events("result")[0]["stdout"]["text"] == "\x1b]0;x\x07\x9b\u202e\ufffd\n"
    for args in [], ["--json"]:
        text = governed("audit", "show", *args).stdout
        assert r"\u001b]0;x\u0007\u009b\u202e" in text
        assert text.replace("\n", "").isprintable() and text.count("\n") == len(governed.events())


@no_vm
def test_show_filters(governed):
    fill(governed, 1, "--task", "a", "--label", "k=v")
    denied = governed.call("none", "--task", "b")

    def numbers(*args):
        return [record["seq"] for record in shown(governed, *args)]

    assert numbers("--since", "1h") == [1, 2, 3, 4, 5, 6]
    assert numbers("--task", "a") == numbers("--label", "k=v") == [1, 2, 3]
    assert numbers("--tool", "none") == numbers("--id", denied["id"]) == [4, 5, 6]
    assert numbers("--event", "decision") == [2, 5]
    assert numbers("--status", "denied") == numbers("--task", "b", "--event", "result") == [6]
    assert numbers("--until", "2020-01-01") == numbers("--since", "2200-01-01 10:00+01:00") == []
    moment = governed.events()[5]["time"]
    assert 6 in numbers("--since", moment, "--until", moment)
    backdate(governed)
    assert len(numbers("--since", "2020-01-01", "--until", "2020-01-01")) == 6
    assert numbers("--until", "2019-12-31") == numbers("--since", "2020-01-02") == []

    fill(governed, 1, "--audit", "other")
    assert numbers("--audit", "other") == numbers("other") == [1, 2, 3]


@no_vm
def test_a_filter_that_nothing_could_pass_is_refused(governed):
    fill(governed, 1)
    for args, cause in [
        (["--status", "denid"], "did you mean 'denied'"), (["--status", "DENIED"], "'denied'"),
        (["--status", "200"], "timed_out"), (["--status", ""], "no status"),
        (["--event", "egres"], "did you mean 'egress'"), (["--id", "3F2A!"], "the start of one"),
        (["--event", "decision", "--status", "denied"], "selects results"),
        (["--task", ""], "task id"), (["--tool", ""], "--tool"), (["--label", "k"], "KEY=VALUE"),
        (["--label", "=v"], "KEY=VALUE"), (["--since", "2020"], "not a time"),
        (["--until", ""], "not a time"), (["--until", "2026-02-30"], "not a time"),
        (["--since", "1h", "--until", "2h"], "later than"), (["--audit", "a", "b"], "once"),
    ]:
        assert_refused(governed("audit", "show", *args), cause)


@no_vm
@pytest.mark.parametrize("args", [["--label", "a"], ["--label", "a=1", "--label", "a=2"],
                                  ["--task", "a\nb"], ["--task", ""], ["--task", "a" * 257]])
def test_bad_names_are_refused(governed, args):
    assert_refused(governed("run", *args, "true"), args[0][2:])


@no_vm
def test_without_a_log_nothing_runs(governed, tmp_path):
    (tmp_path / "notes").write_text("my notes")
    os.mkfifo(tmp_path / "fifo")
    for path in "/dev/full", "/dev/null", "none/log", "inbox", "notes", "fifo":
        result = governed.run("--audit", path, "true")
        assert (result["returncode"], result["error"]["code"]) == (125, "audit_error")
        assert path in result["error"]["message"] and result["sandbox"]["start"] is None
    assert (tmp_path / "notes").read_text() == "my notes"


@no_vm
def test_a_write_that_does_not_fit_is_taken_back(governed):
    fill(governed, 1)
    before = governed.log.read_bytes()

    def leave_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 100,) * 2)

    result = governed.run("true", preexec_fn=leave_little_room, restore_signals=False)
    assert result["error"]["code"] == "audit_error" and result["sandbox"]["start"] is None
    assert governed.log.read_bytes() == before


@no_vm
def test_verify_names_the_first_line_that_was_touched(governed):
    fill(governed, 2)
    lines = governed.log.read_bytes().splitlines(keepends=True)
    assert [sealed(line) for line in lines] == lines

    def assert_names(number, changed, word):
        governed.log.write_bytes(b"".join(changed))
        assert_refused(governed("audit", "verify"), f": line {number} ", word)

    for i, line in enumerate(lines):
        before, after = lines[:i], lines[i + 1:]
        edited = line.replace(b'"uid":', b'"uid":1')
        assert_names(i + 1, [*before, edited, *after], "changed")
        assert_names(i + 1, [*before, line[:-1] + b" \n", *after], "changed")
        assert_names(i + 1, [*before, b"\n", line, *after], "added")
        assert_names(i + 2, [*before, line, line, *after], "repeated")
        if after:
            assert_names(i + 1, [*before, *after], "removed")
            assert_names(i + 1, [*before, after[0], line, *after[1:]], "reordered")
            assert_names(i + 1, [*before, sealed(edited), *after], "changed")


@no_vm
def test_truncation_shows_against_a_head_kept_elsewhere(governed):
    fill(governed, 1)
    short = governed.log.read_bytes()
    fill(governed, 1)
    [head] = re.findall("head: (.*)", governed("audit", "verify").stdout)
    fill(governed, 1)
    verified(governed, "--head", head)
    governed.log.write_bytes(short)
    head_file(governed).unlink()
    assert_refused(governed("audit", "verify", "--head", head), "truncated")
    governed.log.write_bytes(b"")
    assert_refused(governed("audit", "verify"), "no records")


@no_vm
@pytest.mark.parametrize("key", [b"k" * 32, b"long" * 40])
def test_a_keyed_log_cannot_be_forged_without_its_key(governed, tmp_path, key):
    (tmp_path / "key").write_bytes(key + b"\r\n")
    (tmp_path / "other").write_bytes(key + b"x")
    fill(governed, 1, "--audit-key", "key")
    lines = governed.log.read_bytes().splitlines(keepends=True)
    assert [sealed(line, key) for line in lines] == lines
    assert verified(governed, "--audit-key", "key")["keyed"]
    assert_refused(governed("audit", "verify"), "keyed")
    assert_refused(governed("audit", "verify", "--audit-key", "other"), "another key")
    assert_refused(governed("run", "true"), "keyed")
    assert_refused(governed("run", "--audit-key", "/dev/null", "true"), "under 16 bytes")
    governed.log.write_bytes(b"".join([*lines[:-1], sealed(lines[-1].replace(b"true", b"null"))]))
    assert_refused(governed("audit", "verify", "--audit-key", "key"), "line 3 was changed")
    governed.log.unlink()
    fill(governed, 1)
    assert_refused(governed("audit", "verify", "--audit-key", "key"), "line 1", "no key")


@no_vm
def test_an_audit_key_is_the_same_however_it_was_saved(governed, tmp_path):
    key = "0123456789abcdef" * 4
    forms = [f"\ufeff{key}\r\n".encode(), key.encode(), f"  {key} \t\n\n".encode(),
             f"{key}\r\n".encode("utf-16")]
    for form in forms:
        (tmp_path / "key").write_bytes(form)
        fill(governed, 1, "--audit-key", "key")
        assert verified(governed, "--audit-key", "key")["keyed"]
    lines = governed.log.read_bytes().splitlines(keepends=True)
    assert [sealed(line, key.encode()) for line in lines] == lines


@no_vm
def test_a_log_that_was_sealed_with_the_blanks_around_its_key_goes_on(governed, tmp_path):
    exact = b"\xef\xbb\xbf" + b"k" * 32 + b" "
    (tmp_path / "key").write_bytes(exact + b"\r\n")
    fill(governed, 1)
    backdate(governed, exact)
    fill(governed, 1, "--audit-key", "key")
    assert verified(governed, "--audit-key", "key")["records"] == 6
    lines = governed.log.read_bytes().splitlines(keepends=True)
    assert [sealed(line, exact) for line in lines] == lines


@no_vm
@pytest.mark.parametrize("damage, line", [
    (lambda data: data[:-40], 3),
    (lambda data: data[:5], 1),
    (lambda data: data + bytes(40000), 4),
    (lambda data: data[:-40] + b'\n{"time":"20', 3),
], ids=["cut", "first", "zeros", "twice"])
def test_a_torn_line_is_reported_and_the_log_goes_on(governed, damage, line):
    fill(governed, 1)
    torn = damage(governed.log.read_bytes())
    governed.log.write_bytes(torn)
    # A write that a crash tears has not reached the head.
    head_file(governed).unlink()
    assert_refused(governed("audit", "verify"), f"line {line} ")
    fill(governed, 1)
    assert governed.log.read_bytes().startswith(torn)
    assert [each["line"] for each in verified(governed)["torn"]] == [line]
    assert f"line {line} was torn" in governed("audit", "verify").stdout
    assert f"line {line} is torn" in governed("audit", "show").stderr
    governed.log.write_bytes(torn[:-1] + b"!" + governed.log.read_bytes()[len(torn):])
    assert_refused(governed("audit", "verify"), f"line {line} was changed")


@no_vm
@pytest.mark.parametrize("forge, line", [
    (lambda data: data + b'{"time":"2026-01-01","event":"approval","by":"\\"{"}', 4),
    (lambda data: data.replace(b"allow", b"deny").replace(b"\n", b" \n"), 1),
    (lambda data: data.replace(b"}\n", b"\n"), 1),
], ids=["added", "rewritten", "all cut"])
def test_a_forgery_does_not_pass_for_a_torn_line(mayfly, tmp_path, forge, line):
    (tmp_path / "key").write_text("k" * 32)
    governed = Governed(mayfly, commands=["*"], audit={"key_file": "key"})
    fill(governed, 1)
    governed.log.write_bytes(forge(governed.log.read_bytes()))
    fill(governed, 1)
    assert_refused(governed("audit", "verify"), f"line {line} was changed")


@no_vm
def test_a_new_log_does_not_replace_the_files_of_the_one_before(governed, tmp_path):
    fill(governed, 1)
    governed("audit", "rotate")
    [archive] = tmp_path.glob("audit.jsonl.*")
    kept = archive.read_bytes()
    governed.log.unlink()
    head_file(governed).unlink()
    fill(governed, 1)
    assert_refused(governed("audit", "rotate"), "an earlier log")
    assert archive.read_bytes() == kept


@once
@pytest.mark.long
def test_no_output_keeps_a_result_off_the_record(mayfly):
    governed = Governed(mayfly, commands=["*"], limits={"timeout": "4m"},
                        audit={"output": "full", "rotate_size": "1G"})
    assert governed.run("--max-output", "1K", "--timeout", "4m", "sh", "-c",
                        "head -c 8M /dev/zero; head -c 8M /dev/zero >&2")["ok"]
    assert [event["event"] for event in governed.events()][-2:] == ["result", "teardown"]
    verified(governed)


@no_vm
def test_a_later_format_is_left_alone(governed):
    fill(governed, 1)
    later = governed.log.read_bytes().replace(b'"version":1', b'"version":2')
    governed.log.write_bytes(later)
    assert_refused(governed("run", "true"), "version 2")
    assert governed.log.read_bytes() == later


@no_vm
def test_many_writers_rotate_one_chain(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["*"], audit={"rotate_size": "16K"})
    writers = [governed.popen("run", "--dry-run", "true", stdout=subprocess.DEVNULL, stderr=None)
               for _ in range(100)]
    writers[0].wait()
    verified(governed)
    assert [writer.wait() for writer in writers] == [0] * 100
    archives = sorted(tmp_path.glob("audit.jsonl.*"))
    assert len(archives) > 5 and all(path.suffix == ".gz" for path in archives)
    assert verified(governed)["records"] == 300 + len(archives)
    assert len({result["id"] for result in shown(governed, "--event", "result")}) == 100

    last = json.loads(gzip.decompress(archives[0].read_bytes()).splitlines()[-1])
    verified(governed, archives[1], "--after", last["hash"])
    archives[3].write_bytes(archives[3].read_bytes()[:-30])
    assert_refused(governed("audit", "verify"), archives[3].name, "damaged")
    archives[1].unlink()
    assert_refused(governed("audit", "verify"), archives[2].name, "line 1", "removed")


@no_vm
def test_retention_is_the_only_way_for_records_to_go(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["*"])
    for turn in range(3):
        fill(governed, 1)
        if turn == 0:
            backdate(governed)
        assert governed("audit", "rotate").returncode == 0
    first, second, _ = sorted(tmp_path.glob("audit.jsonl.*"))
    # Neither a file's time nor a forged record's makes it old.
    genuine = second.read_bytes()
    second.write_bytes(gzip.compress(
        re.sub(rb'"time":"[\d-]+', b'"time":"2020-01-01', gzip.decompress(genuine))))
    for path in tmp_path.glob("audit.jsonl.*"):
        os.utime(path, (0, 0))
    for period in "90", "90 ", "6m", "0d":
        assert_refused(governed("audit", "rotate", "--retention", period), "90d")
    governed("audit", "rotate", "--retention", "30d")
    assert not first.exists() and second.exists()
    second.write_bytes(genuine)
    assert verified(governed)["first"] == 4
    second.unlink()
    assert_refused(governed("audit", "verify"), "records 4 to 7 were removed")


@no_vm
def test_a_quiet_log_expires_too(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["*"], audit={"retention": "30d"})
    fill(governed, 1)
    backdate(governed)
    fill(governed, 1)
    assert verified(governed)["first"] == 4 and not list(tmp_path.glob("audit.jsonl.*"))


@no_vm
@pytest.mark.parametrize("settings, kept", [
    ({"retention": "36000d"}, True), ({}, True), (None, True), ({"retention": "400d"}, False),
], ids=["longer", "for ever", "no policy", "outlived"])
def test_a_record_outlasts_the_shorter_period_of_another_policy(mayfly, settings, kept):
    brief = {"commands": ["*"], "audit": {"retention": "1h"}}
    fill(Governed(mayfly, **brief), 1)
    other = Governed(mayfly, commands=["*"], audit=settings or {})
    if settings is None:
        del other.env["MAYFLY_POLICY"]
    fill(other, 1)
    governed = Governed(mayfly, **brief)
    fill(governed, 1)
    backdate(governed)
    fill(governed, 1)
    assert governed("audit", "rotate").returncode == 0
    assert (verified(governed)["first"] == 1) == kept
    # The operator's own order covers what has no period, and shortens none.
    assert governed("audit", "rotate", "--retention", "30d").returncode == 0
    assert (verified(governed)["first"] == 1) == (kept and bool(settings))


@no_vm
def test_a_file_does_not_expire_for_having_lost_the_records_that_kept_it(mayfly, tmp_path):
    for period in "30d", "36000d", "30d":
        governed = Governed(mayfly, commands=["*"], audit={"retention": period})
        fill(governed, 1)
    backdate(governed)
    assert governed("audit", "rotate").returncode == 0
    [archive] = tmp_path.glob("audit.jsonl.*")
    lines = gzip.decompress(archive.read_bytes()).splitlines(keepends=True)
    archive.write_bytes(gzip.compress(b"".join(lines[:3] + lines[6:])))
    os.utime(archive, (0, 0))
    assert governed("audit", "rotate").returncode == 0
    assert archive.exists()


@no_vm
def test_expiry_does_not_cover_up_a_file_that_was_deleted(governed, tmp_path):
    def expire():
        assert governed("audit", "rotate", "--retention", "1ms").returncode == 0

    for _ in range(3):
        fill(governed, 1)
        governed("audit", "rotate")
    oldest = min(tmp_path.glob("audit.jsonl.*"))
    moved = oldest.rename(tmp_path / "moved")
    expire()
    assert_refused(governed("audit", "verify"), "records 1 to 3 were removed")
    moved.rename(oldest)
    for _ in range(2):
        last = verified(governed)["first"]
        fill(governed, 1)
        governed("audit", "rotate")
        expire()
        assert verified(governed)["first"] > last


@no_vm
def test_files_that_expire_while_verify_reads_are_no_alarm(governed, tmp_path):
    for _ in range(2):
        fill(governed, 1)
        governed("audit", "rotate")
    oldest = min(tmp_path.glob("audit.jsonl.*"))
    content = oldest.read_bytes()
    # A pipe under the oldest file's uncompressed name holds `verify` there.
    pipe = oldest.with_suffix("")
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        verifying = pool.submit(verified, governed)
        with pipe.open("wb") as writer:
            pipe.unlink()
            assert governed("audit", "rotate", "--retention", "1ms").returncode == 0
            writer.write(content)
        assert verifying.result() == verified(governed)
    assert not oldest.exists()


@no_vm
def test_a_crash_in_mid_rotation_loses_and_repeats_nothing(governed, tmp_path):
    fill(governed, 1)
    os.link(governed.log, tmp_path / "audit.jsonl.000000000003")
    fill(governed, 1)
    assert verified(governed)["records"] == 6
    governed("audit", "rotate")
    assert verified(governed)["records"] == 7


@once
def test_a_task_cannot_flood_the_log_with_file_names(mayfly, tmp_path):
    governed = Governed(mayfly, commands=["*"], audit={"rotate_size": "1G"})
    deep = tmp_path.joinpath("inbox", *["\1" * 250] * 14)
    deep.mkdir(parents=True)
    for number in range(900):
        (deep / str(number)).touch()
    assert governed.run("--in", "inbox", "true")["ok"]
    [event] = governed.events("files")
    assert len(event["files"]) + event["omitted"]["count"] == 900
    assert governed.log.stat().st_size < 17 << 20
