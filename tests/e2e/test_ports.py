"""`-p`: TCP from a port of the host to a server in the guest."""

import contextlib
import hashlib
import json
import random
import socket
import time

import pytest
from harness import assert_refused, wait_until
from policies import Governed, assert_denied, tool
from port_guest import DIGEST, ECHO, ENDLESS, SPEAKS_FIRST, STUCK, WEB, WEB_ON_IPV6
from ports import (GUEST_COMMAND, allow_many_descriptors, count_descriptors, dial, fill_and_reset,
                   free_ports, guest_state, read_all, read_exactly, request_text, start_servers)

CLOSED = 3999


@contextlib.contextmanager
def published(mayfly, *options, guest_ports=(*range(WEB, STUCK + 1), CLOSED)):
    """A sandbox with port_guest.py's servers. Gives its id, and the host's port for each."""
    ports = dict(zip(guest_ports, free_ports(len(guest_ports))))
    flags = [word for guest, host in ports.items() for word in ("-p", f"{host}:{guest}")]
    done = mayfly("create", *flags, *options)
    assert done.returncode == 0, done.stderr
    sandbox = done.stdout.strip()
    try:
        start_servers(mayfly, sandbox)
        yield sandbox, ports
    finally:
        mayfly("kill", sandbox)


def assert_echoes(connection, text=b"ping"):
    connection.sendall(text)
    assert read_exactly(connection, len(text)) == text


def assert_reset(port):
    with pytest.raises(ConnectionResetError), dial(port) as connection:
        connection.recv(1)


def test_streams_keep_their_meaning(mayfly):
    with published(mayfly) as (sandbox, ports):
        assert guest_state(ports[WEB]) == guest_state(ports[WEB_ON_IPV6])
        assert_reset(ports[CLOSED])

        data = random.Random(1).randbytes(3 << 20)
        with dial(ports[DIGEST]) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert read_all(connection).decode() == hashlib.sha256(data).hexdigest()

        with dial(ports[SPEAKS_FIRST]) as connection:
            assert read_all(connection) == b"hello"
            connection.sendall(b"after its end")
        assert wait_until(lambda: guest_state(ports[WEB])["heard"]) == "after its end"

        # A copy forks the agent, which must not keep the connection open.
        connection = dial(ports[ECHO])
        assert_echoes(connection)
        assert mayfly("cp", f"{sandbox}:/etc/passwd", "passwd").returncode == 0
        assert_echoes(connection)
    with pytest.raises(ConnectionResetError), connection:
        connection.recv(1)
    with pytest.raises(ConnectionRefusedError):
        dial(ports[ECHO])


@pytest.mark.long
@pytest.mark.parametrize("pause", [[], ["--disk-only"]])
def test_across_a_snapshot_and_a_pause(mayfly, pause):
    with published(mayfly, guest_ports=(WEB, ECHO)) as (sandbox, ports), dial(ports[ECHO]) as old:
        assert_echoes(old)
        fork = mayfly("fork", sandbox)
        assert fork.returncode == 0, fork.stderr
        listed = {each["id"]: each for each in json.loads(mayfly("ps", "--json").stdout)}
        assert "ports" not in listed[fork.stdout.strip()]
        mayfly("kill", fork.stdout.strip())
        assert_echoes(old)

        assert mayfly("pause", *pause, sandbox).returncode == 0
        with pytest.raises(ConnectionResetError):
            old.recv(1)
        with pytest.raises(ConnectionError), dial(ports[ECHO]) as new:
            new.recv(1)
        if pause:
            with socket.create_server(("127.0.0.1", ports[ECHO])):
                assert_refused(mayfly("resume", sandbox), "cannot publish", "in use")

        assert mayfly("resume", sandbox).returncode == 0
        if pause:
            assert mayfly("exec", "-d", sandbox, "--", *GUEST_COMMAND).returncode == 0
            wait_until(lambda: mayfly("logs", sandbox).stdout.count("ready") == 2)
        wait_until(lambda: guest_state(ports[WEB])["open"] == 0)
        with dial(ports[ECHO]) as new:
            assert_echoes(new)


@pytest.mark.no_vm
def test_a_rule_over_its_task_closes_it(vmless_mayfly):
    def is_closed():
        with contextlib.suppress(ConnectionResetError), dial(ports[ECHO]) as connection:
            return assert_echoes(connection)
        return True

    governed = Governed(vmless_mayfly, sessions={"ports": {"allow": [ECHO]}},
                        tools={"read": tool("echo 1")},
                        sequences=[{"after": ["read"], "deny": ["@run"]}])
    with published(governed, "--task", "t", guest_ports=(ECHO,)) as (_, ports):
        assert not is_closed()
        assert governed.call("read", "--task", "t")["ok"]
        wait_until(is_closed)
        assert all(is_closed() for _ in range(20))
    assert [each["verdict"] for each in governed.events("decision")].count("deny") == 1


@pytest.mark.no_vm
def test_a_slow_reader_and_a_stuck_server_hold_up_only_themselves(vmless_mayfly):
    def settled():
        before = guest_state(ports[WEB])["sent"]
        time.sleep(0.2)
        return before == guest_state(ports[WEB])["sent"] and before

    with published(vmless_mayfly) as (_, ports), contextlib.ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(dial(ports[STUCK]))
        slow = stack.enter_context(dial(ports[ENDLESS]))
        sent = wait_until(settled)
        assert sent < 64 << 20
        size = sent + (8 << 20)
        assert read_exactly(slow, size) == bytes(range(256)) * (size // 256)


@pytest.mark.no_vm
def test_a_reset_is_seen_while_the_guest_does_not_read(vmless_mayfly):
    with published(vmless_mayfly) as (sandbox, ports):
        guest_state(ports[WEB])
        before = count_descriptors(vmless_mayfly, sandbox)
        for _ in range(2):
            connection = dial(ports[WEB])
            connection.sendall(request_text("/deaf", {"Host": "guest"}))
            fill_and_reset(connection)
        wait_until(lambda: count_descriptors(vmless_mayfly, sandbox) <= before)


@pytest.mark.no_vm
def test_a_runs_last_bytes_arrive(vmless_mayfly):
    [port] = free_ports(1)
    script = ("import socket; s = socket.create_server(('127.0.0.1', 80 << 8)); print(flush=True);"
              "s.accept()[0].sendall(bytes(4 << 20))")
    with vmless_mayfly.popen("run", f"--publish=[::1]:{port}:20480/tcp", "--audit", "log", "--",
                             "python3", "-c", script) as run:
        run.stdout.readline()
        with dial(port, "::1") as connection:
            assert len(read_all(connection)) == 4 << 20
    assert run.returncode == 0
    records = map(json.loads, (vmless_mayfly.cwd / "log").read_text().splitlines())
    [traffic] = [record for record in records if record["event"] == "port_traffic"]
    assert (traffic["bytes_out"], traffic["peers"]) == (4 << 20, {"::1": 1})


@pytest.mark.no_vm
def test_it_listens_where_it_was_told_and_the_log_stays_small(vmless_mayfly):
    governed = Governed(vmless_mayfly, sessions={"ports": {"allow": "*"}})
    with published(governed, guest_ports=(ECHO, CLOSED)) as (_, ports):
        [listed] = json.loads(governed("ps", "--json").stdout)
        assert listed["ports"] == [f"127.0.0.1:{host}:{guest}" for guest, host in ports.items()]
        with pytest.raises(ConnectionRefusedError):
            dial(ports[ECHO], "127.0.0.2")
        assert_refused(governed("create", "-p", f"{ports[ECHO]}:80"), "cannot publish", "in use")
        for _ in range(100):
            with dial(ports[ECHO]) as connection:
                assert_echoes(connection)
            assert_reset(ports[CLOSED])
        [first] = governed.events("port")
        assert (first["port"], first["peer"], first["verdict"]) == (ECHO, "127.0.0.1", "allow")
    summaries = governed.events("port_traffic")
    totals = [sum(each[name] for each in summaries)
              for name in ("connections", "refused", "bytes_in", "bytes_out")]
    assert totals == [100, 100, 400, 400] and len(summaries) < 5
    assert governed("audit", "verify").returncode == 0


@pytest.mark.no_vm
@pytest.mark.parametrize("text", ["80", "0:80", "80:0", "65536:80", "80:80/udp", "1-2:1-2", "a:b",
                                  "example.org:80:80", "::1:80:80", "[1.2.3.4]:80:80", "+80:80"])
def test_what_is_not_a_port_is_refused(mayfly, text):
    assert_refused(mayfly.run("-p", text, "true"), "--publish", text)


@pytest.mark.no_vm
@pytest.mark.parametrize("ports, text, rule", [
    (None, "8000:3000", "sessions.ports.allow"),
    ({"allow": [3001], "public": True}, "3001:3000", "sessions.ports.allow"),
    ({"allow": [3000]}, "0.0.0.0:8000:3000", "sessions.ports.public"),
    ({"allow": ["*"]}, "[::]:8000:3000", "sessions.ports.public"),
    ({"allow": [3000]}, "localhost:8000:3000", None),
    ({"allow": "*", "public": True}, "0.0.0.0:8000:3000", None),
])
def test_a_policy_must_grant_it(mayfly, ports, text, rule):
    governed = Governed(mayfly, commands=["true"], sessions={"ports": ports} if ports else {})
    for command in ["run", "--json", "--dry-run", "-p", text, "true"], [
            "create", "--json", "--dry-run", "-p", text]:
        result = governed.result(*command)
        if rule:
            assert_denied(result, rule)
        else:
            assert {"kind": "port", "target": text, "rule": "sessions.ports.allow"} in (
                result["decision"]["grants"])


@pytest.mark.no_vm
def test_a_run_can_publish_where_no_session_is_granted(mayfly):
    governed = Governed(mayfly, commands=["true"], sessions={"max": 0, "ports": {"allow": [3000]}})
    assert governed("run", "--dry-run", "-p", "8000:3000", "true").returncode == 0
    assert_denied(governed.result("create", "--json", "--dry-run"), "sessions")


@pytest.mark.long
@pytest.mark.no_vm
def test_a_crowd_that_does_not_read_holds_little_memory(vmless_mayfly):
    def is_stalled():
        before = guest_state(ports[WEB])["sent"]
        time.sleep(1)
        return before == guest_state(ports[WEB])["sent"] > 0

    with published(vmless_mayfly) as (_, ports), contextlib.ExitStack() as stack:
        for _ in range(128):
            assert_echoes(stack.enter_context(dial(ports[ECHO])))
        late = stack.enter_context(dial(ports[ENDLESS]))
        wait_until(is_stalled)
        [queued] = [int(row[4].split(":")[0], 16) for row in map(str.split, open("/proc/net/tcp"))
                    if row[1].endswith(f":{ports[ENDLESS]:04X}") and row[3] == "01"]
        assert 0 < queued < 128 << 10
        assert read_exactly(late, 4 << 20) == bytes(range(256)) * (4 << 12)


@pytest.mark.long
def test_a_thousand_connections_beside_two_hundred_of_egress(mayfly):
    """Egress goes to a server on the host's loopback, through a rule's `guest_port`."""
    hold_egress = ("import socket, time\n"
                   "held = [socket.create_connection(('127.0.0.1', 5000)) for _ in range(200)]\n"
                   "for each in held: each.sendall(b'out')\n"
                   "time.sleep(3600)")
    allow_many_descriptors()
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=256))
        upstream.settimeout(300)
        governed = Governed(mayfly, sessions={"ports": {"allow": "*"}}, egress=[
            {"host": "db.test", "port": upstream.getsockname()[1], "address": "127.0.0.1",
             "guest_port": 5000}])
        sandbox, ports = stack.enter_context(published(governed, guest_ports=(WEB, ECHO, 5000)))
        assert governed("exec", "-d", sandbox, "--", "python3", "-c", hold_egress).returncode == 0
        outward = [stack.enter_context(upstream.accept()[0]) for _ in range(200)]
        inward = [stack.enter_context(dial(ports[ECHO])) for _ in range(1000)]
        for number, connection in enumerate(inward):
            connection.sendall(b"%4d" % number)
        assert [int(read_exactly(each, 4)) for each in inward] == list(range(1000))
        assert {read_exactly(each, 3) for each in outward} == {b"out"}
        assert guest_state(ports[WEB])["open"] == 1000
        assert governed("exec", sandbox, "--", "echo", "alive").stdout == "alive\n"

        # Nobody outside may borrow the sandbox's egress.
        assert_reset(ports[5000])
        verdicts = [(each["port"], each["verdict"]) for each in governed.events("port")]
        assert (5000, "deny") in verdicts
        for connection in inward:
            connection.close()
        wait_until(lambda: guest_state(ports[WEB])["open"] == 0)
