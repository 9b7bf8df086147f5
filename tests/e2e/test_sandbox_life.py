"""How things end: a command's process tree, a sandbox's egress, and a pull that is cancelled."""

import base64
import contextlib
import json
import os
import signal
import threading
from pathlib import Path

import oci
import pytest
import registries
from e2b_api import STREAM, Box, envelope, messages, read_message
from harness import BUILD, Mayfly, arguments_of, descendants, wait_until
from server import Server
from soak import spawner_of
from upstreams import Server as Upstream
from upstreams import Web, pinned

# Each leaves the command's process group in its own way, and is named `sleep NUMBER`.
TREE = """
    timeout 900 sleep {0} &
    setsid sleep {0} >/dev/null 2>&1 &
    (setsid sh -c 'sleep {0} &' &)
    own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/inner
    mkdir $own; setsid sh -c "echo 0 >$own/cgroup.procs; exec sleep {0}" &
    timeout 900 sleep {0}; echo done"""
TREE_SLEEPS = 5
# Each process starts the next in a new session, and exits.
FORK_LOOP = "hop() { echo >>/tmp/hops; setsid sh -c \"$HOP; hop\" & }"


@pytest.fixture(scope="module")
def server(tmp_path_factory, shared_home):
    mayfly = Mayfly(shared_home, tmp_path_factory.mktemp("life"))
    with Upstream(Web) as web:
        policy = {"sessions": {"snapshots": {"max": 1}},
                  "egress": [pinned("web.test", web, guest_port=8000)]}
        with Server(mayfly, policy, "--pool", 0) as server:
            server.web = web
            yield server


@pytest.fixture(scope="module")
def box(server):
    with new_box(server) as box:
        yield box


def new_box(server):
    box = Box(server, metadata={"mayfly.memory": "96M"})
    box.headers["Authorization"] = "Basic " + base64.b64encode(b"root:").decode()
    return box


class Command:
    def __init__(self, box, script, timeout_ms=None, **config):
        process = {"cmd": "sh", "args": ["-c", script], **config}
        headers = {**box.headers, **STREAM}
        if timeout_ms:
            headers["Connect-Timeout-Ms"] = str(timeout_ms)
        self.box = box
        self.stream = box.server.send("POST", "/process.Process/Start",
                                      envelope({"process": process}), headers, None).getresponse()
        self.pid = read_message(self.stream)["event"]["start"]["pid"]

    def call(self, method, **message):
        reply = self.box.request("POST", f"/process.Process/{method}",
                                 {"process": {"pid": self.pid}, **message})
        assert reply.status == 200, reply.body

    def signal(self, number):
        self.call("SendSignal", signal=int(number))

    def read(self):
        return base64.b64decode(read_message(self.stream)["event"]["data"]["stdout"]).decode()

    def finish(self):
        """The rest of its stdout, and its end event or the stream's error."""
        *events, last = messages(self.stream)
        pieces = (each.get("data", {}).get("stdout", "") for each in events)
        output = b"".join(map(base64.b64decode, pieces)).decode()
        return output, last.get("error") or events[-1]["end"]


def await_sleeps(box, number, count):
    script = f"grep -lsaPz '^{number}$' /proc/[0-9]*/cmdline | xargs -r grep -lsa ^sleep | wc -l"
    wait_until(lambda: int(box.sh(script)) == count, 60)


@pytest.mark.once
def test_out_of_memory_is_named_only_for_the_command_that_lost_a_process(box):
    bystander = Command(box, "read -r line; exit 137")
    end = Command(box, "dd if=/dev/zero of=/dev/null bs=1G count=1; exit $?").finish()[1]
    assert end["exitCode"] == 137
    assert "out of memory" in end["status"] and "out of memory" in end["error"]
    bystander.call("CloseStdin")
    assert bystander.finish()[1]["status"] == "exit status 137"


@pytest.mark.once
def test_a_kill_or_a_timeout_ends_the_whole_tree_and_no_other(box):
    bystander = Command(box, "setsid sleep 700 & read -r line; echo alive")
    for number in signal.SIGKILL, signal.SIGTERM:
        command = Command(box, TREE.format(701))
        await_sleeps(box, 701, TREE_SLEEPS)
        command.signal(number)
        output, end = command.finish()
        assert (output, end["status"]) == ("", f"signal: {signal.strsignal(number).lower()}")
        await_sleeps(box, 701, 0)

    output, error = Command(box, TREE.format(702), timeout_ms=2000).finish()
    assert (output, error["code"]) == ("", "deadline_exceeded")
    await_sleeps(box, 702, 0)

    await_sleeps(box, 700, 1)
    bystander.call("CloseStdin")
    assert bystander.finish()[0] == "alive\n"


@pytest.mark.once
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_fork_loop_does_not_outrun_the_signal(box, number):
    command = Command(box, 'cut -d: -f3 /proc/self/cgroup; eval "$HOP"; hop; hop; sleep 703',
                      envs={"HOP": FORK_LOOP})
    group = "/sys/fs/cgroup" + command.read().strip()
    box.sh(": >/tmp/hops; until [ $(wc -l </tmp/hops) -gt 5 ]; do sleep 0.1; done")
    command.signal(number)
    command.finish()
    # The empty control group is removed when a later command ends.
    wait_until(lambda: box.sh(f"test -e {group} || echo gone") == "gone\n", 60)


@pytest.mark.once
def test_sigterm_can_be_handled_and_other_signals_stay_in_the_process_group(box):
    command = Command(box, """
        trap 'echo usr1' USR1; trap 'sleep 0.2 && echo cleaned up; exit 3' TERM
        setsid sleep 704 &
        while :; do wait; done""")
    await_sleeps(box, 704, 1)
    command.signal(signal.SIGUSR1)
    assert command.read() == "usr1\n"
    await_sleeps(box, 704, 1)
    command.signal(signal.SIGTERM)
    output, end = command.finish()
    assert (output, end["exitCode"]) == ("cleaned up\n", 3)
    await_sleeps(box, 704, 0)


@pytest.mark.once
def test_stop_reaches_what_a_command_left_running(mayfly):
    def leave(name, streams=">/dev/null 2>&1"):
        """Leaves a daemon that holds a lock for as long as it lives."""
        return (f"setsid flock /{name} sh -c 'touch /{name}.up; sleep 700' {streams} &"
                f"until [ -e /{name}.up ]; do sleep 0.1; done")

    def gone(name):
        return f"start 9 flock -w 60 /{name} echo {name} gone", "end 9"

    done = Mayfly(mayfly.home, mayfly.cwd, BUILD / "tests/agent_steps")(
        f"start 1 {leave('kept')}", "end 1",
        f"start 2 {leave('stopped')}", "end 2", f"start 3 {leave('termed')}", "end 3",
        "stop 2", *gone("stopped"), "term 3", *gone("termed"),
        f"start 2 {leave('holder', '')}", "exit 2", "move 2", "stop 2", "end 2", *gone("holder"),
        f"start 2 {leave('moved', '')}; wait",
        "start 9 until [ -e /moved.up ]; do sleep 0.1; done", "end 9",
        "stop 2", "move 2", "end 2", *gone("moved"),
        # Number 1 now names another command.
        "start 1 true", "end 1", "stop 1", "start 9 flock -w 0.3 /kept true || echo kept", "end 9")
    assert done.stdout.splitlines() == ["stopped gone", "termed gone", "holder gone", "signal 9",
                                        "moved gone", "kept"], done.stderr


# Holds one connection to the proxy and one to a forwarded port, and then tries new ones.
CLIENTS = """
    exec 3<>/dev/tcp/127.0.0.1/61080 4<>/dev/tcp/127.0.0.1/8000
    curl -sS localhost:8000 -H 'Host: web.test'; cat <&3; cat <&4
    for port in 61080 8000; do
        while (: </dev/tcp/127.0.0.1/$port) 2>/dev/null; do sleep 0.1; done; echo refused
    done"""


def start_clients(box):
    clients = Command(box, CLIENTS, cmd="bash")
    assert clients.read() == "ok"
    return clients


def egress_end(box):
    (record,) = wait_until(lambda: box.audited("egress_ended"), 60)
    return record["error"], record["message"]


@pytest.mark.once
@pytest.mark.parametrize("program", ["mayfly-broker", "mayfly-gateway"])
def test_when_egress_dies_connections_fail_and_the_sandbox_runs_on(server, program):
    others = descendants(server.process.pid)
    with new_box(server) as box:
        clients = start_clients(box)
        victim = next(pid for pid in descendants(server.process.pid)
                      if pid not in others and arguments_of(pid)[0].endswith(program))
        os.kill(victim, signal.SIGKILL)
        code, message = egress_end(box)
        assert code == "host_error" and program in message
        assert clients.finish()[0] == "refused\nrefused\n"
        assert box.sh("curl -s http://web.test/; echo $?") == "7\n"
    shown = server.mayfly("audit", "show", "--audit", server.audit, "--event", "egress_ended")
    assert box.id[:8] in shown.stdout, shown.stderr


@pytest.mark.long
@pytest.mark.once
def test_after_10000_denials_connections_fail_and_the_sandbox_runs_on(server):
    with new_box(server) as box:
        clients = start_clients(box)
        box.sh("curl -so /dev/null 'http://denied.test/[1-10010]' >/dev/null")
        code, message = egress_end(box)
        assert code == "too_large" and "10000" in message
        assert [each["verdict"] for each in box.audited("egress")].count("deny") == 10000
        assert clients.finish()[0].endswith("refused\nrefused\n")
        assert box.sh("curl -s http://web.test/; echo $?") == "7\n"


@pytest.mark.kvm
def test_a_restored_sandbox_has_new_egress_and_its_trees_can_be_killed(server):
    with new_box(server) as box:
        command = Command(box, TREE.format(705))
        clients = Command(box, "exec 3<>/dev/tcp/127.0.0.1/8000; echo; cat <&3; touch /ended",
                          cmd="bash")
        clients.read()
        await_sleeps(box, 705, TREE_SLEEPS)
        assert server.post(f"{box.path}/pause").status == 204
        assert server.post(f"{box.path}/connect", {"timeout": 1200}).status == 201
        assert box.sh("until [ -e /ended ]; do sleep 0.1; done;"
                      f"curl -sS http://web.test:{server.web.port}/") == "ok"
        command.signal(signal.SIGKILL)
        await_sleeps(box, 705, 0)


class Pulls:
    """Runs whose image comes from a registry that stalls within its layer, until `release`."""

    def __init__(self, server, registry, release):
        self.server, self.registry, self.release = server, registry, release
        self.connections = []

    def start(self, waiting):
        """Starts a run, and returns its id once `waiting` runs pull or wait for the pull."""
        known = len(self.ids())
        body = {"command": ["sh"], "image": f"{self.registry.address}/app:1", "async": True}
        self.connections.append(self.server.send("POST", "/v1/run", body))
        run = wait_until(lambda: self.ids()[known:], 60)[0]
        wait_until(lambda: self.lock_users() == waiting and self.downloads(), 60)
        return run

    def ids(self):
        lines = self.server.audit.read_bytes().split(b"\n") if self.server.audit.exists() else []
        return [each["id"] for each in map(json.loads, lines[:-1]) if each["event"] == "decision"]

    def lock_users(self):
        count = 0
        spawner = spawner_of(self.server.process.pid)
        for link in Path(f"/proc/{spawner}/fd").iterdir():
            with contextlib.suppress(OSError):
                count += "/images/pulling-" in os.readlink(link)
        return count

    def downloads(self):
        return self.registry.stalls

    def error_of(self, run):
        result = wait_until(lambda: self.server.audited(run).get("result"), 60)
        return result["error"]["code"]

    def files_left(self):
        return [path for path in (self.server.mayfly.home / "images").rglob("*") if path.is_file()]


@pytest.fixture
def pulls(fresh_mayfly, tmp_path):
    layer = oci.tar(oci.file("noise", os.urandom(100000)))
    layout = registries.serving([layer], tmp_path / "layout")
    release = threading.Event()

    def answer(request):
        data = request.content(layout)
        if len(data) < 100000:
            return request.reply(200, data)
        request.server.stalls += 1
        request.reply(200, data, 50000)
        release.wait()
        request.wfile.write(bytes(len(data) - 50000))

    policy = {"images": ["*"], "pull": True, "commands": ["sh"]}
    with registries.scripted(answer) as registry, Server(
            fresh_mayfly.forbidding("hiding"), policy, "--pool", 0, "--drain-timeout", "1s",
            env={"DOCKER_CONFIG": str(tmp_path)}) as server:
        registry.stalls = 0
        yield Pulls(server, registry, release)
        release.set()


@pytest.mark.no_vm
def test_a_cancel_or_a_drain_stops_a_pull_and_the_wait_for_one(pulls):
    server = pulls.server
    first, second, third = (pulls.start(waiting) for waiting in (1, 2, 3))
    assert server.request("DELETE", f"/v1/runs/{second}").status < 300
    assert (pulls.error_of(second), pulls.downloads()) == ("interrupted", 1)

    # The run that still waits does not share the cancel. It takes over the pull.
    assert server.request("DELETE", f"/v1/runs/{first}").status < 300
    assert pulls.error_of(first) == "interrupted"
    wait_until(lambda: pulls.downloads() == 2, 60)
    fourth = pulls.start(2)
    helpers = descendants(server.process.pid)

    server.process.terminate()
    assert server.process.wait(60) == 0
    assert [pulls.error_of(third), pulls.error_of(fourth)] == ["interrupted"] * 2
    assert helpers and not any(Path(f"/proc/{pid}").exists() for pid in helpers)
    assert pulls.files_left() == []


@pytest.mark.no_vm
def test_runs_that_wait_for_a_pull_share_its_failure(pulls):
    runs = [pulls.start(waiting) for waiting in (1, 2, 3)]
    pulls.release.set()
    assert {pulls.error_of(run) for run in runs} == {"bad_image"}
    assert (pulls.downloads(), pulls.files_left()) == (1, [])

    # The failure is not remembered for later runs.
    assert pulls.error_of(pulls.start(0)) == "bad_image"
    assert pulls.downloads() == 2
