"""What mayfly adds to E2B's API: policy, privacy, audit, egress, and answers to bad requests."""

import base64
import hashlib
import json
import os
import re
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from e2b_api import Box, envelope, messages, read_message
from harness import Mayfly, descendants, is_running, process_status, wait_until
from policies import tool
from server import Server
from soak import is_monitor
from upstreams import Authority, Web, pinned
from upstreams import Server as Upstream

TOKEN = "the-token-on-the-host"
TRAFFIC = "E2B-Traffic-Access-Token"
SEQUENCED = {"version": 1, "extends": "policy.json", "tools": {"read": tool("true")},
             "sequences": [{"after": "@run", "deny": "@run"}, {"after": "read", "approve": "@run"}]}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def memory(server):
    return int(process_status(server.process.pid)["VmRSS"].split()[0]) << 10


def new_key(mayfly, name, *options):
    done = mayfly("key", "create", name, "--keys", "keys.json", *options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def server(tmp_path_factory, shared_home):
    mayfly = Mayfly(shared_home, tmp_path_factory.mktemp("sessions"))
    for name, policy in ("policy.json", {"version": 1}), ("other.json", SEQUENCED):
        (mayfly.cwd / name).write_text(json.dumps(policy))
    other = new_key(mayfly, "other", "--policy", "other.json")
    tls = Authority(mayfly.cwd / "ca.pem").context("api.test")
    with Upstream(Web) as web, Upstream(Web, tls) as api:
        policy = {"sessions": {"max": 2, "lifetime": "30m"},
                  "secrets": {"api": {"from_env": "TOKEN", "guest_env": "TOKEN"}},
                  "egress": [pinned("web.test", web), pinned("second.test", web),
                             pinned("api.test", api, secret="api", ca_file="ca.pem")]}
        with Server(mayfly, policy, "--keys", "keys.json", env={"TOKEN": TOKEN}) as server:
            server.other, server.web, server.api = other, web, api
            yield server


@pytest.fixture(scope="module")
def box(server):
    wait_until(lambda: server.metric("mayfly_pool_ready") == 1)
    with Box(server, timeout=86400) as box:
        yield box


@pytest.fixture(scope="module")
def foreign(server, box):
    """The other key's, with no egress."""
    with Box(server, server.other, allow_internet_access=False,
             metadata={"mayfly.task": "chat"}) as foreign:
        yield foreign


@pytest.mark.smoke
def test_it_comes_from_the_pool_and_lasts_no_longer_than_the_policy_says(server, box):
    assert box.audited("start")[0]["start"] == "pool"
    assert server.post(f"{box.path}/timeout", {"timeout": 86400}).status == 204
    about = server.get(box.path).json
    lifetime = datetime.fromisoformat(about["endAt"]) - datetime.fromisoformat(about["startedAt"])
    assert lifetime.total_seconds() == pytest.approx(1800, abs=5)
    assert server.metric("mayfly_sessions") == 1


@pytest.mark.once
def test_it_is_private_to_its_key(server, box, foreign):
    for method, target in [("GET", ""), ("DELETE", ""), ("POST", "/connect"), ("POST", "/timeout"),
                           ("GET", "/metrics")]:
        assert server.request(method, box.path + target, key=server.other).json["code"] == 404
    for each in box, foreign:
        listed = server.get("/v2/sandboxes", key=each.key).json
        assert [about["sandboxID"] for about in listed] == [each.id]

    stolen = {"E2b-Sandbox-Id": box.id, TRAFFIC: foreign.about["trafficAccessToken"]}
    for method, target in [("GET", "/files?path=/etc/passwd"), ("POST", "/execute"),
                           ("GET", "/contexts"), ("POST", "/process.Process/List")]:
        assert foreign.request(method, target, headers=stolen).status == 401
        assert server.request(method, target, headers={"E2b-Sandbox-Id": box.id}).status == 401
    traffic = {"E2b-Sandbox-Id": box.id, TRAFFIC: box.about["trafficAccessToken"]}
    assert server.get("/contexts", headers=traffic).status == 200
    assert server.get("/files?path=/etc/passwd", headers=traffic).status == 401
    for log in server.audit, server.log_file:
        assert box.about["envdAccessToken"] not in log.read_text()


@pytest.mark.once
def test_all_that_it_does_is_on_record(server):
    with Box(server, envVars={"NAME": "a-private-value"}) as box:
        assert box.request("POST", "/files?path=in", b"content").status == 200
        assert box.sh("cat in; exit 3", envs={"OWN": "a-private-value"}) == "content"
        assert box.request("GET", "/files?path=in").body == b"content"
        running = box.start("sleep 1000")
        assert "start" in read_message(running)["event"]
    assert read_message(running)["error"]["code"] == "unavailable"

    assert [record["event"] for record in box.audited()] == [
        "request", "decision", "start", "file_call", "files", "command", "exit", "file_call",
        "files", "command", "exit", "close", "result", "teardown"]
    content = {"size": 7, "sha256": sha256(b"content")}
    transfers = box.audited("files")
    assert [(each["direction"], each["files"], each["complete"]) for each in transfers] == [
        (direction, [{**content, "path": "in"}], True) for direction in ("in", "out")]
    command, (ended, cut_off) = box.audited("command")[0], box.audited("exit")
    assert (command["command"], command["env"]) == (["sh", "-c", "cat in; exit 3"], ["OWN"])
    assert (ended["process"], ended["exit_code"], ended["stdout"]) == (1, 3, content)
    assert (command["process"], cut_off["error"]) == (1, "session_ended")
    assert box.audited("close")[0]["reason"] == "killed"
    assert box.audited("result")[0]["status"] == "closed"
    assert "a-private-value" not in server.audit.read_text()
    assert server.mayfly("audit", "verify", server.audit).returncode == 0


@pytest.mark.once
def test_the_policy_bounds_what_is_asked_for(server, box):
    def refusal(**order):
        answer = server.post("/v2/sandboxes", order).json
        return answer["code"], answer["message"]

    for order, code, words in [
        ({"metadata": {"mayfly.memory": "2G"}}, 403, "limits.memory"),
        ({"network": {"allowOut": ["elsewhere.test"]}}, 403, "elsewhere.test"),
        ({"metadata": {"mayfly.memory": "lots"}}, 400, "lots"),
        ({"metadata": {"n": 1}}, 400, "metadata"), ({"envVars": {"A=B": ""}}, 400, "A=B"),
        ({"secure": [{}]}, 400, "secure"), ({"timeout": -1}, 400, "timeout"),
        ({"templateID": 1}, 400, "templateID"),
    ]:
        answer = refusal(**order)
        assert answer[0] == code and words in answer[1], (order, answer)

    order = {"metadata": {"mayfly.memory": "256M"}, "timeout": 1200}
    retry = {"Idempotency-Key": "once"}
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(
            lambda _: server.post("/sandboxes", order, headers=retry).json, range(2))
    assert first == second and first["memoryMB"] == 256
    assert server.post("/sandboxes", {}, headers=retry).status == 409
    assert refusal() == (429, "denied: the policy's sessions.max of 2 are open already")
    assert server.request("DELETE", f"/sandboxes/{first['sandboxID']}").status == 204


@pytest.mark.once
def test_egress_and_secrets_follow_the_policy(server, box):
    port = server.web.port
    assert box.sh(f"curl -sS http://web.test:{port}/a") == "ok"
    assert box.sh(f"curl -sf http://elsewhere.test:{port}/b || printf no") == "no"
    assert [seen["path"] for seen in server.web.seen] == ["/a"]
    assert box.sh(f"curl -sS https://api.test:{server.api.port}/") == "ok"
    assert [seen["headers"]["Authorization"] for seen in server.api.seen] == [f"Bearer {TOKEN}"]
    assert box.sh("echo $TOKEN").startswith("mayfly-placeholder-")


@pytest.mark.once
def test_a_sandbox_can_narrow_its_egress(server, foreign):
    port = server.web.port
    script = f"for host in web second; do curl -sf http://$host.test:{port}/ || printf no; done"
    network = {"allowOut": [f"second.test:{port}"], "denyOut": ["0.0.0.0/0"]}
    with Box(server, network=network) as narrow:
        assert narrow.sh(script) == "nook"
    assert foreign.sh(script) == "nono"
    with Box(server, allowInternetAccess=False) as offline:
        assert offline.sh(script) == "nono"


@pytest.mark.once
def test_a_sequence_binds_a_session_that_was_open_already(server, foreign):
    def send_input(pid):
        message = {"process": {"pid": pid}, "input": {"stdin": "Cg=="}}
        return foreign.request("POST", "/process.Process/SendInput", message).status

    running = foreign.stream("/process.Process/Start", envelope({"process": {"cmd": "cat"}}))
    pid = read_message(running)["event"]["start"]["pid"]
    interpreter = int(foreign.cell("import os; os.getpid()"))
    assert (send_input(pid), send_input(interpreter)) == (200, 404)

    assert server.post("/v1/tools/read", {"task": "chat"}, key=server.other).json["ok"]
    error = read_message(foreign.start("true"))["error"]
    assert error["code"] == "permission_denied" and "has called 'read'" in error["message"]
    assert [send_input(pid), foreign.request("POST", "/execute", {"code": "1"}).status,
            foreign.request("POST", "/files?path=a", b"x").status] == [403] * 3
    assert [(each["verdict"], each["rule"]) for each in foreign.audited("decision")[1:]] == [
        ("deny", "sequences[1]")] * 4


@pytest.mark.once
@pytest.mark.long
def test_the_server_keeps_nothing_of_a_large_result(server, box):
    before = memory(server)
    assert box.cell("display('x' * (40 << 20)); 1") == "1"
    wait_until(lambda: memory(server) - before < 32 << 20)


@pytest.mark.once
def test_the_server_keeps_a_command_as_text(server, box):
    # As values, each of these would take 20M.
    before = memory(server)
    running = [box.start("sleep 1000", padding=[{}] * 25_000) for _ in range(6)]
    pids = [read_message(each)["event"]["start"]["pid"] for each in running]
    assert memory(server) - before < 64 << 20
    for pid in pids:
        box.request("POST", "/process.Process/SendSignal", {"process": {"pid": pid}, "signal": 9})


@pytest.mark.once
def test_a_client_that_stops_reading_holds_up_only_its_own_command(server, box):
    before = memory(server)
    stalled = box.start("touch progress; while head -c 1M /dev/zero; do echo >>progress; done")
    pid = read_message(stalled)["event"]["start"]["pid"]
    counts = [None]
    while len(counts) < 3 or counts[-1] != counts[-2]:
        counts.append(int(box.sh("sleep 1; wc -l <progress")))
    assert 0 < counts[-1] < 32 and memory(server) - before < 32 << 20
    message = {"process": {"pid": pid}, "signal": "SIGNAL_SIGTERM"}
    assert box.request("POST", "/process.Process/SendSignal", message).status == 200
    assert list(messages(stalled))[-2]["end"]["status"] == "signal: terminated"


def abandon_and_reconnect(server, box, script):
    """What a client gets of `script`, which runs while no client is connected: the pieces of
    output, each with the name of its stream."""
    def await_file(name):
        return f"until rm {name} 2>/dev/null; do sleep 0.1; done"

    running = box.start(f"{await_file('begin')}; {script}; touch written; {await_file('end')}")
    pid = read_message(running)["event"]["start"]["pid"]
    served = len(server.logged("request"))
    running.close()
    wait_until(lambda: any(each["path"].endswith("/Start")
                           for each in server.logged("request")[served:]))
    box.sh(f"touch begin; {await_file('written')}")
    again = box.connect(pid)
    assert read_message(again)["event"]["start"]["pid"] == pid
    box.sh("touch end")
    *events, end, _ = messages(again)
    assert end["end"]["exitCode"] == 0
    return [(stream, base64.b64decode(text))
            for event in events for stream, text in event["data"].items()]


@pytest.mark.once
def test_output_waits_for_the_next_client_and_a_gap_is_marked(server, box):
    assert sorted(abandon_and_reconnect(server, box, "echo out; echo err >&2")) == [
        ("stderr", b"err\n"), ("stdout", b"out\n")]

    (stream, gap), *rest = abandon_and_reconnect(server, box, "head -c 6M /dev/zero; echo last")
    dropped = re.fullmatch(rb"\n\[mayfly: (\d+) bytes of output were dropped\]\n", gap)
    assert stream == "stderr" and {stream for stream, _ in rest} == {"stdout"}
    assert b"".join(data for _, data in rest) == bytes((6 << 20) - int(dropped[1])) + b"last\n"


@pytest.mark.once
def test_a_command_whose_child_runs_out_of_memory_says_so(server):
    with Box(server, metadata={"mayfly.memory": "128M"}) as box:
        for script, code, status in [
            ("tail /dev/zero; exit $?", 137, "exit status 137 (out of memory)"),
            ("exec tail /dev/zero", -1, "signal: killed (out of memory)"),
            ("exit 137", 137, "exit status 137"),
        ]:
            end = list(messages(box.start(script)))[-2]["end"]
            assert (end["exitCode"], end["status"], end["error"]) == (code, status, status)


@pytest.mark.once
def test_watchers_that_are_polled(box):
    box.files("MakeDir", path="polled")
    watcher = box.files("CreateWatcher", path="polled").json
    box.request("POST", "/files?path=polled/a", b"x")
    assert box.server.post(f"{box.path}/timeout", {"timeout": 1200}).status == 204
    events = box.files("GetWatcherEvents", **watcher).json["events"]
    assert events[0] == {"name": "a", "type": "EVENT_TYPE_CREATE"}
    assert events[-1] == {"name": "a", "type": "EVENT_TYPE_WRITE"}
    assert box.files("GetWatcherEvents", watcher_id=watcher["watcherId"]).json == {"events": []}

    more = [box.files("CreateWatcher", path="polled") for _ in range(32)]
    assert [each.status for each in more] == [200] * 31 + [429]
    for each in [watcher, *(each.json for each in more[:-1])]:
        assert box.files("RemoveWatcher", **each).json == {}
    assert box.files("GetWatcherEvents", **watcher).json["code"] == "not_found"


@pytest.mark.once
def test_bad_requests_get_clear_answers(box):
    def command(**config):
        return envelope({"process": {"cmd": "true", **config}})

    for body, code, words in [
        (b"", "invalid_argument", "no message"), (b"\0\0", "invalid_argument", "cut short"),
        (command()[:-1], "invalid_argument", "cut short"),
        (envelope([]), "invalid_argument", "object"),
        (struct.pack(">BI", 0, 1 << 31), "invalid_argument", "limit"),
        (b"\1" + command()[1:], "unimplemented", "compressed"),
        (command(args=["a\0b"]), "invalid_argument", "NUL"),
        (command(args=["x" * (3 << 20)]), "invalid_argument", "2M"),
        (command(cmd="missing"), "invalid_argument", "command not found"),
    ]:
        error = read_message(box.stream("/process.Process/Start", body))["error"]
        assert error["code"] == code and words in error["message"], (body[:80], error)

    protobuf = {"Content-Type": "application/proto"}
    for reply, status in [
        (box.files("Remove"), 400), (box.files("Move", source="~"), 400),
        (box.files("Absent"), 501),
        (box.files("Stat", path="x" * 5000), 400), (box.files("ListDir", path="/etc/passwd"), 400),
        (box.request("POST", "/process.Process/List", b"", protobuf), 415),
        (box.request("GET", "/health", headers={"E2b-Sandbox-Port": "8080"}), 403),
        (box.request("GET", "/files"), 400), (box.request("POST", "/execute", {"code": 1}), 400),
    ]:
        assert reply.status == status and reply.json["message"], reply.body

    box.request("POST", "/files?path=kept", b"old")
    not_gzip = box.request("POST", "/files?path=kept", b"new", {"Content-Encoding": "gzip"})
    assert not_gzip.status == 400
    assert box.request("GET", "/files?path=kept").body == b"old"
    box.sh("sudo fallocate -l 2G ballast")
    assert box.request("POST", "/files?path=kept", bytes(4 << 20)).status == 507
    assert box.files("Remove", path="ballast").status == 200


@pytest.mark.once
def test_a_session_ends_with_its_vm_its_key_or_the_server(mayfly):
    key = new_key(mayfly, "passing")
    flags = "--keys", "keys.json", "--pool", 0, "--on-stop", "kill"
    with Server(mayfly, {"sessions": {}}, *flags) as server:
        crashed = Box(server)
        [monitor] = filter(is_monitor, descendants(server.process.pid))
        os.kill(monitor, signal.SIGKILL)
        assert wait_until(lambda: crashed.audited("result"))[0]["status"] == "error"
        assert crashed.request("GET", "/health").status == 502

        revoked, last = Box(server, key), Box(server)
        assert mayfly("key", "revoke", "passing", "--keys", "keys.json").returncode == 0
        server.reload()
        wait_until(lambda: revoked.audited("teardown"))
        assert last.sh("echo here") == "here\n"

        children = descendants(server.process.pid)
        server.process.terminate()
        assert server.process.wait() == 0
    assert children and not any(map(is_running, children))
    assert [box.audited("close")[0]["reason"] for box in (crashed, revoked, last)] == [
        "failed", "revoked", "shutdown"]
    assert last.audited("teardown")


@pytest.mark.no_vm
def test_what_the_newest_sdks_send_and_need(vmless_mayfly):
    with Server(vmless_mayfly, {"sessions": {}}, "--pool", 0) as server:
        for order, status in [({"cpuCount": 0}, 400), ({"memoryMB": -1}, 400),
                              ({"memoryMB": 1 << 20}, 403), ({"pausedRetentionSeconds": 3600}, 501),
                              ({"network": {"exposeLocalhostPorts": "no"}}, 400),
                              ({"network": {"exposeLocalhostPorts": False}}, 501)]:
            assert server.post("/v2/sandboxes", order).status == status, order
        with Box(server, memoryMB=192, allow_internet_access=False,
                 network={"exposeLocalhostPorts": True}) as box:
            about = server.get(box.path).json
            for each in about, *server.get("/v2/sandboxes").json:
                assert (each["memoryMB"], each["pausedRetentionSeconds"], each["expiresAt"]) == (
                    192, None, None)
            assert (about["network"], about["allowInternetAccess"]) == (
                {"denyOut": ["0.0.0.0/0"]}, False)
            assert [server.post(f"{box.path}/connect", {"memoryMB": size}).status
                    for size in (192, 256)] == [200, 501]
        gone = box.request("GET", "/health").json["message"]
        assert "was not found" in gone and "sandbox was killed or reached its end of life" in gone


@pytest.mark.no_vm
def test_a_policy_without_sessions_grants_none(mayfly):
    with Server(mayfly, {"commands": ["*"]}, "--pool", 0) as server:
        assert server.post("/v2/sandboxes", {}).json == {
            "code": 403, "message": 'denied: a session needs "sessions" in the policy'}
    assert '"verdict":"deny"' in server.audit.read_text()
