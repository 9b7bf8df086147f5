"""Bad requests and broken guests: each gives one clear line, and never a hang."""

import pytest
from harness import assert_refused

# The task puts the agent in a frozen control group. The kernel runs on, and nothing answers.
FREEZE_AGENT = """cd /sys/fs/cgroup; mkdir ice; echo 1 >ice/cgroup.procs; echo frozen; sleep 1
    echo 1 >ice/cgroup.freeze; sleep 1000"""


@pytest.mark.no_vm
@pytest.mark.parametrize("args, words", [
    ("--image nonesuch", ["nonesuch"]),
    ("--engine warp", ["warp"]),
    ("--bogus", ["--bogus"]),
    ("--mem 1G", ["--mem"]),
    ("--timeout", ["--timeout", "needs a value"]),
    ("--timeout soon", ["--timeout", "soon"]),
    ("--timeout 0", ["--timeout"]),
    ("--cpu-time -1", ["--cpu-time"]),
    ("--memory 12Q", ["--memory", "12Q"]),
    ("--memory 1M", ["memory"]),
    ("--disk 0", ["--disk"]),
    ("--cpus 1.5", ["--cpus", "1.5"]),
    ("--cpus 99999999999999999999", ["--cpus"]),
    ("--max-output 1G", ["--max-output", "128M"]),
    ("--env TOKEN", ["TOKEN", "NAME=VALUE"]),
    ("--overwrite=yes", ["--overwrite", "no value"]),
    ("--user=", ["--user", "empty"]),
    ("--in absent.csv", ["absent.csv", "No such file"]),
    ("--in /dev/zero", ["/dev/zero", "not a file"]),
    ("--in .:", ["empty"]),
    ("--out /", ["GUEST:HOST"]),
    ("--out a:/dev/null", ["/dev/null"]),
    ("--out a/report --out b/report", ["two outputs", "report"]),
    ("--out a:new/../b", ["new/../b"]),
])
def test_bad_request(mayfly, tmp_path, args, words):
    assert_refused(mayfly.run(*args.split(), "--", "true"), *words)
    done = mayfly.run(*args.split(), "-n", "--json", "--", "true")
    assert '"status":"error"' in done.stdout and (done.returncode, done.stderr) == (125, "")
    assert not list(tmp_path.iterdir())


@pytest.mark.no_vm
def test_no_command(mayfly):
    assert_refused(mayfly.run(), "no command")


@pytest.mark.no_vm
def test_help_lists_the_options(mayfly):
    done = mayfly.run("--help")
    assert done.returncode == 0 and "--out GUEST[:HOST]" in done.stdout


@pytest.mark.parametrize("key, words", [("c", "panic"), ("b", "stopped")], ids=["panic", "reboot"])
def test_guest_that_dies(mayfly, key, words):
    script = f"""echo before; echo '<0>my own words' >/dev/kmsg; sleep 1
        echo {key} >/proc/sysrq-trigger; sleep 1000"""
    done = mayfly.sh(script, "--timeout", "none")
    assert_refused(done, words)
    assert done.stdout == "before\n" and "my own words" not in done.stderr


@pytest.mark.long
def test_guest_that_stops_answering(mayfly):
    tasks = [mayfly.popen("run", *args, "sh", "-c", FREEZE_AGENT)
             for args in (["-t"], ["--timeout", "5s"])]
    unlimited, limited = ((*task.communicate(timeout=200), task.returncode) for task in tasks)
    assert unlimited == ("frozen\n", "mayfly: the guest stopped answering\n", 125)
    assert limited == ("frozen\n", "mayfly: the command timed out (--timeout 5s)\n", 124)


@pytest.mark.once
def test_agent_outlasts_a_task_that_wrecks_the_guest(mayfly, tmp_path):
    script = """sleep 300 & kill -9 -1; kill -9 1; kill -STOP 1
        rm -rf /dev/* /etc /bin /sbin /lib64 /usr/bin 2>&-; echo last >/task/words; echo done"""
    result = mayfly.result(script, "--out", "words", "--timeout", "4m")
    assert result["ok"] and result["stdout"] == "done\n"
    assert (tmp_path / "words").read_text() == "last\n"


@pytest.mark.long
def test_removing_everything(mayfly, tmp_path):
    script = "rm -rf --no-preserve-root / 2>&-; echo /usr/*; echo last >/words"
    assert mayfly.output(script, "--out", "/words", "--timeout", "5m") == "/usr/*\n"
    assert (tmp_path / "words").read_text() == "last\n"
