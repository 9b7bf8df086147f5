"""The host's side of the tests of ports. The guest's servers are in port_guest.py."""

import contextlib
import json
import resource
import socket
from pathlib import Path

from harness import PATIENCE, wait_until

GUEST_COMMAND = ["python3", "-c", (Path(__file__).parent / "port_guest.py").read_text()]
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
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
