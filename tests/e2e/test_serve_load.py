"""The server under load, with slow clients, and at its start and end."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

from harness import PATIENCE, assert_refused, descendants, is_running, process_status, wait_until
from server import Server
from soak import is_monitor, soak

SHELL = {"commands": ["sh"], "limits": {"timeout": "10m"}}
FOREVER = {"timeout": "10m", "async": True}
DRY = {"command": ["sh"], "dry_run": True}


def await_state(server, pending, state):
    wait_until(lambda: server.get(pending.json["url"]).json.get("state") == state)


@pytest.mark.long
def test_a_short_soak(mayfly):
    soak(mayfly, runs=16, clients=4, kill_share=7, retention="4s")


@pytest.mark.once
def test_memory_admits_then_queues_then_refuses(mayfly):
    with Server(mayfly, {**SHELL, "limits": {"timeout": "10m", "memory": "1G"}},
                "--max-memory", "512M", "--queue", "1") as server:
        first = server.sh("sleep 600", **FOREVER)
        second = server.sh("echo mine", **FOREVER)
        await_state(server, first, "running")
        third = server.sh("true", {"Idempotency-Key": "k"})
        assert third.refusal == (429, "overloaded")
        assert server.get(second.json["url"]).json["state"] == "queued"
        assert server.metric("mayfly_vms_queued") == 1
        assert server.metric("mayfly_memory_reserved_bytes") == 512 << 20
        assert "--max-memory" in server.sh("true", memory="1G").json["error"]["message"]

        assert server.post(first.json["url"] + "/cancel").json["state"] == "finished"
        assert server.outcome(second).json["stdout"] == "mine\n"
        assert server.metric("mayfly_memory_reserved_bytes") == 0


@pytest.mark.once
def test_a_wait_in_the_queue_ends_and_can_be_retried(mayfly):
    with Server(mayfly, SHELL, "--max-memory", "512M", "--queue-timeout", "200ms") as server:
        first = server.sh("sleep 600", **FOREVER)
        late = server.sh("true", {"Idempotency-Key": "k"})
        assert late.refusal == (429, "overloaded") and late.json["sandbox"]["start"] is None
        assert server.request("DELETE", first.json["url"]).status == 204
        assert server.sh("true", {"Idempotency-Key": "k"}).json["ok"]


@pytest.mark.once
def test_slow_clients_are_cut_off_and_slow_tasks_are_not(mayfly):
    def is_closed(client, drip):
        try:
            client.send(drip)
            return client.recv(1) == b""
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    with Server(mayfly, SHELL, "--client-timeout", "2s") as server:
        host, port = server.address.split(":")
        slow = server.send("POST", "/v1/run", {"command": ["sh", "-c", "sleep 4"]})
        head = b"POST /v1/run HTTP/1.1\r\nHost: x\r\nX-API-KEY: %s\r\n" % server.key.encode()
        clients = []
        for start, drip in [(b"", b""), (head + b"X-Slow: ", b"x"),
                            (head + b"Content-Length: 999999\r\n\r\n", b" ")]:
            clients.append((socket.create_connection((host, int(port))), drip))
            clients[-1][0].sendall(start)
            clients[-1][0].setblocking(False)
        wait_until(lambda: all([is_closed(*client) for client in clients]), 60)
        assert json.load(slow.getresponse())["ok"]
        assert server.request("GET", "/nothing", headers={"X-Big": "x" * 70000}).status == 431


@pytest.mark.once
def test_results_that_are_not_read_stop_their_keys_new_work(mayfly):
    with Server(mayfly, SHELL, "--max-stored", "1M", "--pool", "0",
                "--listen", "unix:api") as server:
        pending = server.sh("truncate -s 2M big", collect=["big"], **FOREVER)
        whole = server.outcome(pending)
        assert len(whole.body) > 2 << 20
        stalled = server.send("GET", pending.json["url"]).getresponse()
        wait_until(lambda: server.post("/v1/run", DRY).status == 429)
        assert server.get(pending.json["url"]).body == whole.body == stalled.read()
        wait_until(lambda: server.post("/v1/run", DRY).status == 200)


@pytest.mark.once
def test_sigterm_finishes_what_runs_and_takes_no_more(mayfly):
    with Server(mayfly, SHELL) as server:
        held = server.sh("sleep 600", **FOREVER)
        waiting = server.send("POST", "/v1/run", {"command": ["sh", "-c", "sleep 1; echo done"]})
        server.await_metric("mayfly_vms_running", 2)
        server.process.terminate()
        wait_until(lambda: server.get("/healthz").status == 503)
        assert server.sh("true").refusal == (503, "draining")
        assert json.load(waiting.getresponse())["stdout"] == "done\n"
        assert server.get(held.json["url"]).status == 202

        processes = descendants(server.process.pid)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert server.audited(held.json["id"])["result"]["error"]["code"] == "interrupted"
        wait_until(lambda: not any(map(is_running, processes)))


@pytest.mark.once
def test_a_drain_has_a_deadline_and_tells_the_client(mayfly):
    with Server(mayfly, SHELL, "--pool", "0", "--drain-timeout", "100ms") as server:
        waiting = server.send("POST", "/v1/run", {"command": ["sh", "-c", "sleep 600"]})
        server.await_metric("mayfly_vms_running", 1)
        server.process.terminate()
        assert json.load(waiting.getresponse())["error"]["code"] == "interrupted"
        assert server.process.wait(PATIENCE) == 0


def test_kill_9_leaves_no_vm_and_a_restart_replays_nothing(mayfly):
    with Server(mayfly.forbidding("hiding"), SHELL, "--listen", "unix:api.sock") as server:
        held = server.sh("sleep 600", **FOREVER)
        await_state(server, held, "running")
        server.await_metric("mayfly_pool_ready", 1)
        processes = descendants(server.process.pid)
        assert sum(map(is_monitor, processes)) == 2
        # Not the port, a client, the audit log, or anything of the other VM's.
        own = [{os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()}
               for pid in (server.process.pid, *filter(is_monitor, processes))]
        for one, other in (0, 1), (0, 2), (1, 2):
            assert not [name for name in own[one] & own[other]
                        if re.search("socket|pipe|deleted|audit", name)]
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, processes)))
    before = server.audit.read_bytes()
    with Server(mayfly, SHELL, "--listen", "unix:api.sock", "--pool", "0") as server:
        assert server.get(held.json["url"]).status == 404
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    # The restart adds only how the run ended.
    after = server.audit.read_bytes()
    assert after.startswith(before) and not (mayfly.cwd / "api.sock").exists()
    added = [json.loads(line) for line in after[len(before):].splitlines()]
    assert [(each["id"], each["event"], each.get("status")) for each in added] == [
        (held.json["id"], "result", "error"), (held.json["id"], "teardown", None)]


@pytest.mark.long
@pytest.mark.once
def test_the_pool_replaces_a_dead_vm_and_learns_a_size(mayfly):
    with Server(mayfly, SHELL) as server:
        server.await_metric("mayfly_pool_ready", 1)
        [monitor] = filter(is_monitor, descendants(server.process.pid))
        os.kill(monitor, signal.SIGKILL)
        wait_until(lambda: not is_running(monitor))
        assert server.sh("true").json["ok"]
        wait_until(lambda: not process_status(monitor))

        for _ in range(2):
            assert server.sh("true", memory="128M").json["sandbox"]["start"] != "pool"
        server.await_metric("mayfly_pool_ready", 2)
        result = server.sh("grep MemTotal /proc/meminfo", memory="128M").json
        assert result["sandbox"]["start"] == "pool" and int(result["stdout"].split()[1]) < 128 << 10


@pytest.mark.once
def test_tls(mayfly):
    subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test",
                    "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key.pem",
                    "-out", "cert.pem"], cwd=mayfly.cwd, check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=mayfly.cwd / "cert.pem")
    flags = ["--tls-cert", "cert.pem", "--tls-key", "key.pem"]
    with Server(mayfly, SHELL, *flags, tls=trust) as server:
        events = server.sh("cat", stdin="x" * 500000, stream=True).events
        assert sum(len(event.get("data", "")) for event in events) == 500000
        server.tls = None
        with pytest.raises((OSError, http.client.HTTPException)):
            server.get("/healthz")
    assert_refused(mayfly("serve", "--policy", "policy.json", "--listen", ":0", "--tls-cert",
                          "cert.pem", "--tls-key", "cert.pem", env={"MAYFLY_API_KEY": "k"}),
                   "certificate and key")


@pytest.mark.no_vm
def test_it_refuses_to_start_unsafely(mayfly):
    def serve(*flags, key="k"):
        return mayfly("serve", "--engine", "qemu", "--pool", "0", *flags,
                      env={"MAYFLY_API_KEY": key})

    (mayfly.cwd / "p.json").write_text('{"version": 1}')
    (mayfly.cwd / "keys.json").write_text('{"version": 1, "keys": []}')
    assert_refused(serve("--policy", "p.json", key=""), "no API key")
    assert_refused(serve("--policy", "p.json", "--keys", "keys.json", key=""), "no API key")
    assert_refused(serve(), "no policy")
    assert_refused(serve("--queue", "-1"), "--queue")
    assert_refused(serve("--policy", "p.json", "--listen", "nowhere"), "HOST:PORT")
    assert_refused(serve("--tls-key", "p.json"), "--tls-cert")
    # No machine has this address, so nothing is exposed even if the guard fails.
    remote = ["--policy", "p.json", "--listen", "192.0.2.1:0"]
    assert_refused(serve(*remote), "--expose-emulation")
    assert_refused(serve(*remote, "--expose-emulation"), "cannot listen")
    assert "127.0.0.1:8080" in serve("--help").stdout


@pytest.mark.no_vm
def test_metrics_and_logs_hold_no_clients_text(mayfly):
    with Server(mayfly, SHELL, "--pool", "0") as server:
        server.post("/v1/run", DRY)
        server.get('/v1/runs/a%0A"%1B%FF?signature=hidden')
        wait_until(lambda: len(server.logged("request")) == 2)
        page = server.get("/metrics").body.decode()
        sample = r'mayfly_\w+(\{\w+="[^"]*"(,\w+="[^"]*")*\})? [0-9.]+'
        assert all(re.fullmatch(f"# (HELP|TYPE) .+|{sample}", line) for line in page.splitlines())
        assert 'mayfly_http_requests_total{route="/v1/runs/{id}",status="404"} 1\n' in page
        assert 'mayfly_run_seconds_bucket{le="+Inf"} 1\n' in page
        assert {entry["path"] for entry in server.logged("request")} == {
            "/v1/run", '/v1/runs/a\n"\x1b\ufffd'}
        assert "hidden" not in server.log_file.read_text()


@pytest.mark.no_vm
def test_a_log_that_nobody_reads_does_not_stop_the_server(mayfly):
    def get(target):
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request("GET", target, headers={"X-API-KEY": "k"})
            return connection.getresponse().read()

    (mayfly.cwd / "p.json").write_text('{"version": 1}')
    with mayfly.popen("serve", "--policy", "p.json", "--listen", ":0",
                      env={"MAYFLY_API_KEY": "k"}) as process:
        try:
            address = json.loads(process.stderr.readline())["address"]
            wait_until(lambda: all(get("/" + "x" * 200) for _ in range(50))
                       and b"mayfly_log_lines_dropped_total" in get("/metrics"), 60)
        finally:
            process.kill()
