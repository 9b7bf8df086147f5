"""create, exec, cp, ps, logs and kill: sandboxes that outlive the command that started them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from datetime import datetime
from operator import itemgetter

import pytest
from harness import (PATIENCE, Mayfly, arguments_of, assert_refused, descendants, is_running,
                     wait_until)
from oci import NOBODY
from policies import Governed, assert_denied, tool
from server import Server
from test_terminal import Terminal
from trees import read_files, write_files

# Runs a command, prints its status, and adopts what it leaves running. Exits once that has gone.
ADOPTER = """import ctypes, os, subprocess, sys
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
done = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True)
print(done.returncode, done.stdout.strip(), flush=True)
try:
    while True:
        os.wait()
except ChildProcessError:
    pass
"""


class Sandbox:
    """`mayfly create ARGS`, for `with`. It knows the processes that belong to the sandbox."""

    def __init__(self, mayfly, *args, env=None):
        self.mayfly = mayfly
        self.log = mayfly.cwd / "audit.jsonl"
        self.adopter = Mayfly(mayfly.home, mayfly.cwd, sys.executable).popen(
            "-c", ADOPTER, mayfly.program, "create", "--audit", self.log, *args, env=env or {})
        status, _, self.id = self.adopter.stdout.readline().strip().partition(" ")
        assert status == "0", self.adopter.communicate()[1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.mayfly("kill", self.id)
        self.assert_gone()

    def assert_gone(self):
        self.adopter.communicate(timeout=PATIENCE)
        assert not (self.mayfly.home / "sandboxes" / self.id).exists()

    def processes(self):
        return descendants(self.adopter.pid)

    def sh(self, script, *args, **options):
        return self.mayfly("exec", *args, self.id, "--", "sh", "-c", script, **options)

    def output(self, script, *args, **options):
        return succeeded(self.sh(script, *args, **options))

    def events(self, event):
        return [record for record in map(json.loads, self.log.read_text().splitlines())
                if record.get("id") == self.id and record["event"] == event]


def succeeded(done):
    assert done.returncode == 0, (done.stdout, done.stderr)
    return done.stdout


def listed(mayfly):
    return {each["id"]: each for each in json.loads(succeeded(mayfly("ps", "--json")))}


def lifetime(entry):
    created, expires = (datetime.fromisoformat(entry[key]) for key in ("created", "expires"))
    return (expires - created).total_seconds()


def sleepers(box, seconds):
    """How many processes in the guest are `sleep SECONDS`."""
    return box.output("cat /proc/[0-9]*/cmdline 2>/dev/null; true").count(f"sleep\0{seconds}\0")


@pytest.mark.smoke
def test_a_coding_agents_loop(mayfly, tmp_path):
    write_files(tmp_path, {"repo/main.py": "print('old')\n", "repo/.git/HEAD": "ours\n",
                           "vars": "FROM_FILE=1\n"})
    name = f"loop-{os.getpid()}"
    with Sandbox(mayfly, "--name", name, "-e", "KEPT=yes", "--env-file", "vars") as box:
        entry = listed(mayfly)[box.id]
        assert (entry["name"], entry["state"], entry["image"]) == (name, "running", "default")
        assert entry["key"] is None and entry["task"] is None
        assert 3599 < lifetime(entry) < 3600 + PATIENCE

        assert succeeded(mayfly("cp", "repo", f"{name}:/task")) == ""
        assert succeeded(mayfly("exec", "-w", "repo", name, "python3", "main.py")) == "old\n"
        box.output("sed -i s/old/new/ main.py; echo theirs >.git/HEAD; ln -s /etc/passwd out",
                   "-w", "/task/repo")
        assert box.output("echo $KEPT $FROM_FILE $OWN; cat", "-e", "OWN=2", input="in") == \
            "yes 1 2\nin"
        assert box.output("echo started; echo warned >&2; exec sleep 901", "-d") == ""
        wait_until(lambda: mayfly("logs", name).stderr == "warned\n")
        assert succeeded(mayfly("logs", box.id[:-2])) == "started\n"
        assert sleepers(box, 901) == 1

        done = mayfly("cp", f"{name}:repo/.", "repo")
        assert done.returncode == 0 and done.stderr.count("mayfly: skipped") == 2, done.stderr
        assert read_files(tmp_path / "repo") == {"main.py": "print('new')\n", ".git/HEAD": "ours\n"}
        assert not (tmp_path / "repo/out").is_symlink()

        done = mayfly("kill", "no-such-sandbox", name)
        assert_refused(done, "no-such-sandbox")
        assert done.stdout == f"{name}\n"
        box.assert_gone()
    assert box.id not in listed(mayfly)
    assert_refused(box.sh("true"), box.id)
    assert len(box.events("command")) == 5
    assert [event["reason"] for event in box.events("close")] == ["killed"]
    assert [event["status"] for event in box.events("result")] == ["closed"]
    succeeded(mayfly("audit", "verify", box.log))


@pytest.fixture(scope="module")
def box(shared_home, tmp_path_factory):
    """One sandbox for the tests that only use it."""
    mayfly = Mayfly(shared_home, tmp_path_factory.mktemp("box"))
    with Sandbox(mayfly, "--name", f"shared-{os.getpid()}", "--task", "né\u202eab") as started:
        yield started


@pytest.mark.once
def test_exec_has_the_statuses_and_result_of_run(mayfly, box, tmp_path):
    done = box.sh("echo out; echo err >&2; exit 7")
    assert (done.returncode, done.stdout, done.stderr) == (7, "out\n", "err\n")
    assert box.sh("kill -TERM $$").returncode == 128 + signal.SIGTERM
    assert_refused(mayfly("exec", box.id, "nonesuch"), "nonesuch", status=127)
    assert_refused(mayfly("exec", box.id, "/etc/passwd"), "/etc/passwd", status=126)
    assert_refused(box.sh("true", "-w", "/absent"), "/absent")
    assert_refused(box.sh("true", "-u", "absent"), "absent")
    assert_refused(box.sh("true", "-e", "BARE"), "NAME=VALUE")
    assert_refused(box.sh("setsid sleep 902 & sleep 902", "--timeout", "1s"), "--timeout 1s",
                   status=124)
    wait_until(lambda: sleepers(box, 902) == 0)

    (tmp_path / "vars").write_text("A=file\nB=file\n")
    assert box.output("echo $(id -un) $PWD $A $B; cat", "-u", "user", "-w", "/tmp", "-e",
                      "A=option", "--env-file", tmp_path / "vars", "-n", input="unread") == \
        "user /tmp option file\n"
    data = os.urandom(1 << 20)
    assert box.output("cat", "-i", input=data, text=False) == data
    result = json.loads(box.sh("echo 123456; exit 3", "--json", "--max-output", "4").stdout)
    assert [result[key] for key in ("id", "status", "exit_code", "stdout", "stdout_truncated")] == \
        [box.id, "exited", 3, "1234", True]
    assert json.loads(box.output("true", "--json", "-d"))["ok"]
    assert_refused(mayfly("exec", "-d", box.id, "nonesuch"), "nonesuch", status=127)


@pytest.mark.once
def test_exec_with_a_terminal(mayfly, box):
    script = """trap 'stty size' WINCH; trap 'exit 3' INT
        echo "$TERM $(stty size)"; read -r line; echo "got $line"; while :; do sleep 0.1; done"""
    with Terminal(mayfly, "-it", box.id, "sh", "-c", script, command="exec") as terminal:
        terminal.expect(b"xterm 31 97\r\n")
        os.write(terminal.master, b"hellp\x7fo\r")
        terminal.expect(b"got hello\r\n")
        terminal.resize(40, 120)
        terminal.expect(b"40 120\r\n")
        os.write(terminal.master, b"\x03")
        assert terminal.task.wait(PATIENCE) == 3 and terminal.is_restored()
    with Terminal(mayfly, "-i", box.id, "wc", "-c", command="exec") as terminal:
        os.write(terminal.master, b"abc\n\x04")
        terminal.expect(b"4\r\n")
        assert terminal.task.wait(PATIENCE) == 0


@pytest.mark.once
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_command_ends_with_its_client(mayfly, box, number):
    script = "setsid sleep 903 & echo up; sleep 903"
    with mayfly.popen("exec", box.id, "sh", "-c", script) as client:
        assert client.stdout.readline() == "up\n"
        client.send_signal(number)
        assert client.wait(PATIENCE) == -number
    wait_until(lambda: sleepers(box, 903) == 0)


@pytest.mark.once
def test_where_a_copy_lands(mayfly, box, tmp_path):
    cases = [("f", "new", "new"), ("f", "file", "file"), ("f", "dir", "dir/f"),
             ("f", "dir/", "dir/f"), ("f", ".", "f"), ("d", "new", "new/f"),
             ("d/", "new/", "new/f"), ("d", "dir", "dir/d/f"), ("d/", "dir/.", "dir/d/f"),
             ("d/.", "dir", "dir/f"), ("a:b", "dir", "dir/a:b"),
             ("f", "new/", None), ("f", "file/", None), ("d", "file", None), ("f/", "new", None),
             ("absent", "dir", None)]
    before = {"file": "old", "dir/kept": "old"}
    write_files(tmp_path / "all", {f"from/{name}": "copied" for name in ("f", "d/f", "a:b")})
    for number in range(len(cases)):
        write_files(tmp_path / f"all/to/{number}", before)
    succeeded(mayfly("cp", "all", f"{box.id}:/task/all"))

    for number, (source, destination, landing) in enumerate(cases):
        source, destination = f"all/from/{source}", f"all/to/{number}/{destination}"
        for operands in (source, f"{box.id}:{destination}"), (f"{box.id}:{source}", destination):
            done = mayfly("cp", *operands)
            assert done.returncode == (0 if landing else 125), (operands, done.stderr)
            assert bool(done.stderr) != bool(landing)
    succeeded(mayfly("cp", f"{box.id}:all/to", "guest"))
    for number, case in enumerate(cases):
        for side in "all/to", "guest":
            expected = {**before, case[2]: "copied"} if case[2] else before
            assert read_files(tmp_path / side / str(number)) == expected, (side, case)

    succeeded(mayfly("cp", "--exclude", "d", f"{box.id}:all/from", "./x:y"))
    assert sorted(read_files(tmp_path / "x:y")) == ["a:b", "f"]
    succeeded(mayfly("cp", "./x:y/f", f"{box.id}:/bin"))
    assert box.output("test -L /bin && cat /usr/bin/f") == "copied"
    (tmp_path / "link").symlink_to("x:y/f")
    assert_refused(mayfly("cp", f"{box.id}:all/to/0/file", "link"), "symbolic link")
    done = mayfly("cp", "--json", "--overwrite", f"{box.id}:all/from/f", ".")
    result = json.loads(succeeded(done))
    assert result["ok"] and [file["size"] for file in result["files"]] == [6]


@pytest.mark.once
def test_ps_and_names(mayfly, box):
    name = listed(mayfly)[box.id]["name"]
    titles, *rows = succeeded(mayfly("ps")).splitlines()
    [row] = [row for row in rows if box.id in row]
    assert row.split()[:7] == [box.id, name, "running", "session", "default", "-", "né\\u202eab"]
    assert row[titles.index("CREATED"):].startswith(listed(mayfly)[box.id]["created"])
    assert box.id in succeeded(mayfly("ps", "-q")).split()
    assert_refused(mayfly("create", "--name", name), name)
    for word in "", ".", "..", f"../sandboxes/{box.id}", f"{box.id}/":
        assert_refused(mayfly("logs", word))


@pytest.mark.once
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_cannot_use_the_control_socket(box):
    folder = box.mayfly.home / "sandboxes" / box.id
    assert folder.stat().st_mode & 0o077 == 0
    # Even if the modes let it connect, the supervisor hangs up before it reads a request.
    script = """import socket, sys
peer = socket.socket(socket.AF_UNIX)
peer.settimeout(5)
peer.connect(f"/proc/self/fd/{sys.argv[1]}")
while peer.recv(4096):
    pass"""
    mode = (folder / "control").stat().st_mode
    (folder / "control").chmod(0o666)
    control = os.open(folder / "control", os.O_PATH)
    try:
        subprocess.run(["/usr/bin/python3", "-c", script, str(control)], pass_fds=[control],
                       user=NOBODY, group=NOBODY, extra_groups=[], cwd="/", check=True)
    finally:
        os.close(control)
        (folder / "control").chmod(mode)
    assert box.output("echo alive") == "alive\n"


@pytest.mark.once
def test_logs_mark_a_gap_in_a_state_folder_with_a_long_path(tmp_path):
    mayfly = Mayfly(tmp_path.joinpath(*["long" * 50] * 5), tmp_path)
    with Sandbox(mayfly) as box:
        box.output("echo unlogged")
        box.output("echo first; head -c 6000000 /dev/zero; echo last", "-d")
        wait_until(lambda: box.events("exit")[1:])
        done = mayfly("logs", box.id)
        assert done.stdout.endswith("\0last\n") and "first" not in done.stdout
        assert str(6000011 - len(done.stdout)) in done.stderr and "dropped" in done.stderr
        with mayfly.popen("logs", "-f", box.id) as follower:
            assert follower.stdout.readline() == done.stdout
            box.output("echo later", "-d")
            assert follower.stdout.readline() == "later\n"
            succeeded(mayfly("kill", box.id))
            assert follower.wait(PATIENCE) == 0


def test_a_sandbox_ends_at_its_own_deadline(mayfly):
    with Sandbox(mayfly, "--lifetime", "2s") as box:
        box.assert_gone()
        assert [event["reason"] for event in box.events("close")] == ["expired"]
        assert len(box.events("result")) == len(box.events("teardown")) == 1


def test_a_run_dies_with_its_caller(mayfly, tmp_path):
    with mayfly.popen("run", "--audit", "audit.jsonl", "sh", "-c", "echo up; sleep 900") as run:
        assert run.stdout.readline() == "up\n"
        processes = descendants(run.pid)
        run.kill()
    assert processes
    wait_until(lambda: not any(map(is_running, processes)))


def kill_one_process(mayfly, choose):
    """Starts a sandbox that has every kind of process, and kills choose(their ids) while a command
    runs. Returns how many processes there were."""
    with Sandbox(mayfly, "--secret", "TOKEN@api.invalid", env={"TOKEN": "t" * 20}) as box:
        processes = box.processes()
        victim = choose(processes)
        name = arguments_of(victim)[0]
        survives = name in ("mayfly-broker", "mayfly-gateway")
        with mayfly.popen("exec", box.id, "sh", "-c", "echo up; read -r line; exit 5",
                          stdin=subprocess.PIPE) as client:
            assert client.stdout.readline() == "up\n"
            os.kill(victim, signal.SIGKILL)
            wait_until(lambda: box.events("egress_ended") if survives else box.adopter.poll() == 0)
            client.communicate("\n", PATIENCE)
        assert (client.returncode, box.id in listed(mayfly)) == (5 if survives else 125, survives)
        if not survives:
            assert [event["status"] for event in box.events("result")] == ["error"], name
    succeeded(mayfly("audit", "verify", box.log))
    return len(processes)


@pytest.mark.once
def test_a_dead_monitor_ends_only_its_sandbox(mayfly, box):
    kill_one_process(mayfly, lambda ids: next(
        each for each in ids if arguments_of(each)[0] == "mayfly-monitor"))
    assert box.output("echo alive") == "alive\n"


@pytest.mark.long
def test_killing_any_process_harms_only_its_sandbox(mayfly, box):
    count = kill_one_process(mayfly, itemgetter(0))
    assert count >= 5
    for number in range(1, count):
        kill_one_process(mayfly, itemgetter(number))
    assert box.output("echo alive") == "alive\n"


@pytest.mark.once
def test_a_secret_stays_out_and_ps_reports_a_crash_once(fresh_mayfly, tmp_path):
    secret = {"TOKEN": "t" * 20}
    with Sandbox(fresh_mayfly, "--secret", "TOKEN@api.invalid", env=secret) as box:
        (tmp_path / "vars").write_text("TOKEN")
        assert_refused(box.sh("true", "--env-file", "vars", env=secret), "line 1", "secret")
        os.kill(box.processes()[0], signal.SIGKILL)
        box.adopter.wait(PATIENCE)
        done = fresh_mayfly("ps", "--json")
        assert (done.returncode, done.stdout) == (0, "[]\n")
        assert box.id in done.stderr and "crashed" in done.stderr
        assert fresh_mayfly("ps").stderr == ""


@pytest.mark.once
def test_a_policy_governs_a_sandbox(fresh_mayfly, tmp_path):
    governed = Governed(fresh_mayfly, sessions={"max": 1, "lifetime": "20m"},
                        tools={"read-mail": tool("true")},
                        sequences=[{"after": "read-mail", "deny": "@run"}])
    write_files(tmp_path, {"inbox/a": "a", "inbox/vars": "A=1", "private": "B=2"})
    task = "--task", governed.task
    with Sandbox(fresh_mayfly, "--policy", "policy.json", *task, "--env-file", "inbox/vars") as box:
        assert 1199 < lifetime(listed(fresh_mayfly)[box.id]) < 1200 + PATIENCE
        assert_denied(governed.result("create", "--json", *task), "sessions.max")

        # The sandbox's own policy holds, though these commands name none.
        succeeded(fresh_mayfly("cp", "inbox/a", f"{box.id}:"))
        succeeded(fresh_mayfly("cp", f"{box.id}:a", "reports"))
        assert read_files(tmp_path / "reports") == {"a": "a"}
        assert box.output("echo $A; ls", "--env-file", "inbox/vars") == "1\na\n"
        for path in "private", "absent", "policy.json":
            assert_refused(fresh_mayfly("cp", path, f"{box.id}:"), "denied")
            assert_refused(box.sh("true", "--env-file", path), "denied")
        assert_refused(fresh_mayfly("cp", f"{box.id}:a", "inbox/b"), "denied", "outputs")
        (tmp_path / "inbox/vars").write_text("HOME")
        assert_refused(box.sh("true", "--env-file", "inbox/vars"), "line 1", "policy")
        assert [event["verdict"] for event in box.events("decision")].count("deny") == 7
        assert len(box.events("files")) >= 2

        # A caller under another policy is denied, on record, before the guest hears of it.
        calls = len(box.events("file_call"))
        (tmp_path / "other.json").write_text((tmp_path / "policy.json").read_text())
        assert_refused(fresh_mayfly("cp", "--policy", "other.json", "inbox/a", f"{box.id}:"),
                       "denied")
        assert box.events("decision")[-1]["rule"] == "sessions"
        assert len(box.events("file_call")) == calls

        # The sandbox keeps the policy that it began with.
        kept = (tmp_path / "policy.json").read_text()
        (tmp_path / "policy.json").write_text('{"version": 1, "inputs": ["."]}')
        assert_refused(fresh_mayfly("cp", "private", f"{box.id}:"), "denied")
        succeeded(fresh_mayfly("cp", "inbox/a", f"{box.id}:"))
        (tmp_path / "policy.json").write_text(kept)

        assert governed.call("read-mail", *task)["ok"]
        assert_refused(box.sh("true"), "sequences")
        assert_refused(fresh_mayfly("cp", f"{box.id}:a", "reports/b"), "sequences")
    succeeded(governed("audit", "verify"))


@pytest.mark.no_vm
def test_a_policy_must_grant_sessions(fresh_mayfly):
    governed = Governed(fresh_mayfly, commands=["*"])
    assert_denied(governed.result("create", "--json"), "sessions")
    governed = Governed(fresh_mayfly, sessions={"lifetime": "20m"})
    assert_denied(governed.result("create", "--json", "--lifetime", "21m"), "sessions.lifetime")
    assert_denied(governed.result("create", "--json", "--in", "policy.json"), "inputs")
    assert succeeded(governed("create", "--dry-run", "--lifetime", "20m")).startswith("allow")
    assert listed(fresh_mayfly) == {}


@pytest.mark.once
def test_an_operator_sees_and_ends_a_servers_work(mayfly):
    with Server(mayfly, {"sessions": {}, "commands": ["*"]}, "--pool", "0") as server:
        session = server.post("/sandboxes", {}).json["sandboxID"]
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(mayfly, "kill", session)
            pending = server.sh("sleep 900", {"Prefer": "respond-async"})
            run = pending.json["id"]
            wait_until(lambda: "start" in server.audited(run))
            entries = listed(mayfly)
            assert [entries[each]["kind"] for each in (session, run)] == ["session", "run"]
            assert entries[session]["key"] and entries[run]["key"] == entries[session]["key"]
            assert succeeded(mayfly("exec", session, "echo", "hello")) == "hello\n"
            assert server.audited(session)["command"]["by"]["uid"] == os.geteuid()
            assert_refused(mayfly("kill", session[:2]), "no sandbox")
            assert_refused(mayfly("exec", run, "true"))
            assert succeeded(mayfly("kill", session, run)).split() == [session, run]
        assert server.get(f"/sandboxes/{session}").status == 404
        assert not server.outcome(pending).json["ok"]
        wait_until(lambda: not {session, run} & set(listed(mayfly)))
        assert server.audited(session)["close"]["reason"] == "killed"


@pytest.mark.no_vm
@pytest.mark.parametrize("line, said", [
    ("create python:3", "--image"),
    ("create --out a", "mayfly cp"),
    ("create --timeout 5m", "--lifetime"),
    ("create -t", "mayfly exec"),
    ("create --lifetime 0", "--lifetime"),
    ("create --name a/b", "letters"),
    ("create --name a:b", "letters"),
    ("create --name=-a", "letters"),
    ("exec", "needs a SANDBOX"),
    ("exec a", "no command"),
    ("exec --memory 1G a true", "unknown option --memory"),
    ("exec absent true", "'absent'"),
    ("cp a b", "SANDBOX:PATH"),
    ("cp ./a:b /c:d", "SANDBOX:PATH"),
    ("cp a:b c:d", "SANDBOX:PATH"),
    ("cp a:b -", "mayfly exec"),
    ("cp a:b", "usage"),
    ("logs", "needs a SANDBOX"),
    ("kill", "needs a SANDBOX"),
])
def test_bad_usage(fresh_mayfly, line, said):
    assert_refused(fresh_mayfly(*line.split()), said)
