"""The host's side of the tests of ports. The guest's servers are in port_guest.py."""

import contextlib
import json
import os
import random
import resource
import socket
import struct
from pathlib import Path
from urllib.parse import quote

import pytest
from e2b_api import Box
from harness import PATIENCE, wait_until
from port_guest import WEB, WEB_ON_IPV6
from saving import Host

GUEST_COMMAND = ["python3", "-c", (Path(__file__).parent / "port_guest.py").read_text()]
GRANT = {"sessions": {"ports": {"allow": [WEB, WEB_ON_IPV6, 3999]}}}
TOKEN = "E2B-Traffic-Access-Token"
WEBSOCKET = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13",
             "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ=="}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def dial(port, host="127.0.0.1"):
    return socket.create_connection((host, port), PATIENCE)


def read_exactly(connection, size):
    data = b""
    while len(data) < size and (piece := connection.recv(size - len(data))):
        data += piece
    return data


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def read_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    return head.decode()


def request_text(target, headers):
    lines = [f"GET {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def guest_state(port):
    """What the guest's servers have seen, through a port that is published for its web server."""
    with dial(port) as connection:
        connection.sendall(request_text("/", {"Host": "guest"}))
        return json.loads(read_all(connection).partition(b"\r\n\r\n")[2])["state"]


def start_servers(mayfly, sandbox):
    assert mayfly("exec", "-d", sandbox, "--", *GUEST_COMMAND).returncode == 0
    wait_until(lambda: "ready" in mayfly("logs", sandbox).stdout)


def allow_many_descriptors():
    """The server allows fewer connections if descriptors are short, as the lab's 4,096 are."""
    hard = max(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 14)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))


class Site:
    """A new sandbox of E2B's API, with port_guest.py's servers in it."""

    def __init__(self, server, **order):
        self.server = server
        self.box = Box(server, **order)
        self.token = self.box.about["trafficAccessToken"]
        self.headers = {"Host": self.host(), TOKEN: self.token}
        start_servers(server.mayfly, self.box.id)

    def host(self, port=WEB):
        return f"{port}-{self.box.id}.{self.box.about['domain']}"

    def naming_headers(self, port=WEB):
        """What names a port at the API's own address."""
        return {"Host": self.server.address, "E2b-Sandbox-Id": self.box.id,
                "E2b-Sandbox-Port": str(port)}

    def fetch(self, target="/", headers=None, method="GET", body=None):
        """A header that is given as None is left out."""
        merged = {**self.headers, **(headers or {})}
        connection = self.server.send(method, target, body, key=None, headers={
            name: value for name, value in merged.items() if value is not None})
        with contextlib.closing(connection):
            response = connection.getresponse()
            response.body = response.read()
        return response

    def seen(self, *args, **options):
        """What the guest's server received."""
        response = self.fetch(*args, **options)
        assert response.status == 200, response.body
        return json.loads(response.body)

    def raw(self, text, **options):
        """The response to a request that the guest answers with exactly `text`."""
        return self.fetch("/raw?" + quote(text), **options)

    def open(self, target, headers, early=b""):
        connection = self.server.connect()
        connection.connect()
        connection.sock.sendall(request_text(target, {**self.headers, **headers}) + early)
        return connection.sock


def assert_websocket_works(site):
    with site.open("/websocket", WEBSOCKET, early=b"early") as connection:
        head = read_head(connection)
        assert head.startswith("HTTP/1.1 101 ") and "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=" in head
        assert read_exactly(connection, 10) == b"firstearly"
        for size in 1, 100_000:
            data = random.Random(size).randbytes(size)
            connection.sendall(data)
            assert read_exactly(connection, size) == data
    wait_until(lambda: site.seen()["state"]["open"] == 0)


def assert_events_work(site):
    """The first event arrives while the stream is still open."""
    with site.open("/events", {}) as connection:
        assert "text/event-stream" in read_head(connection)
        assert read_exactly(connection, 14) == b"9\r\ndata: 1\n\n\r\n"


def fill_and_reset(connection):
    """Sends until nothing more is taken, and then breaks the connection."""
    connection.settimeout(1)
    with connection, pytest.raises(TimeoutError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        for _ in range(1000):
            connection.sendall(bytes(1 << 20))


def count_descriptors(mayfly, sandbox):
    """Those that its supervisor has open."""
    [supervisor] = Host(mayfly, mayfly.home).supervisors(sandbox)
    return len(os.listdir(f"/proc/{supervisor}/fd"))
