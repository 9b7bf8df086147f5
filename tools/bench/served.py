"""A `mayfly serve` on loopback, and a client that adds as little to its times as it can."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from timing import MAYFLY, Contender

KEY = "e2b_" + "be" * 20
POOL = 2


class Client:
    def __init__(self, address: str, image: str, pid: int) -> None:
        self.pid = pid
        self.image = image
        host, _, port = address.rpartition(":")
        self.address = host, int(port)

    def request(self, line: str, body: object = None, headers: str = "") -> tuple[float, bytes]:
        """The seconds from connecting to the end of the answer, and its body."""
        text = "" if body is None else json.dumps(body)
        message = (f"{line} HTTP/1.0\r\nX-API-KEY: {KEY}\r\nContent-Type: application/json\r\n"
                   f"{headers}Content-Length: {len(text)}\r\n\r\n{text}").encode()
        answer = b""
        with socket.socket() as connection:
            start = time.perf_counter()
            connection.connect(self.address)
            connection.sendall(message)
            while data := connection.recv(1 << 16):
                answer += data
            elapsed = time.perf_counter() - start
        if not answer.startswith(b"2", len("HTTP/1.1 ")):
            sys.exit(f"{line} failed:\n{answer.decode(errors='replace')}")
        return elapsed, answer.partition(b"\r\n\r\n")[2]

    def pooled(self) -> int:
        metrics = self.request("GET /metrics")[1]
        return int(metrics.partition(b"\nmayfly_pool_ready ")[2].split()[0])

    def settle(self, pooled: int) -> None:
        """Waits out the teardown and the refill, so that they slow no other contender."""
        while self.pooled() < pooled:
            time.sleep(0.1)

    def run(self, command: list[str]) -> Contender:
        def contender() -> float:
            self.settle(POOL)
            elapsed, body = self.request("POST /v1/run", {"command": command})
            result = json.loads(body)
            assert result["ok"] and result["sandbox"]["start"] == "pool", result
            self.settle(POOL)
            return elapsed

        return contender

    def cell(self, code: str) -> Contender:
        """From asking for a new session to the end of its first cell."""
        def contender() -> float:
            self.settle(POOL)
            creating, body = self.request("POST /v2/sandboxes", {"templateID": self.image})
            name, token = (json.loads(body)[key] for key in ("sandboxID", "envdAccessToken"))
            running, events = self.request("POST /execute", {"code": code},
                                           f"E2b-Sandbox-Id: {name}\r\nX-Access-Token: {token}\r\n")
            assert b"end_of_execution" in events and b'"error"' not in events, events
            self.request(f"DELETE /sandboxes/{name}")
            self.settle(POOL)
            return creating + running

        return contender


@contextlib.contextmanager
def serve(engine: str, image: str = "default", *options: str, sessions: int = 4,
          program: str = MAYFLY) -> Iterator[Client]:
    """The server's sessions end with it, unless `options` say otherwise."""
    home = Path(os.environ["MAYFLY_HOME"])
    (home / "policy.json").write_text(json.dumps({
        "version": 1, "engines": [engine], "images": [image], "commands": ["*"],
        "sessions": {"max": sessions, "lifetime": "1h"}}))
    usual = {"--listen": "127.0.0.1:0", "--policy": str(home / "policy.json"), "--engine": engine,
             "--pool": str(POOL), "--on-stop": "kill"}
    words = [word for pair in usual.items() if pair[0] not in options for word in pair]
    with open(home / "log", "w") as log, open(home / "log") as logged:
        server = subprocess.Popen([program, "serve", *words, *options], stdout=log, stderr=log,
                                  env={**os.environ, "MAYFLY_API_KEY": KEY})
        try:
            while '"listening"' not in (line := logged.readline()):
                if not line and server.poll() is not None:
                    sys.exit(f"mayfly serve failed:\n{(home / 'log').read_text()}")
                time.sleep(0.01)
            yield Client(json.loads(line)["address"], image, server.pid)
        except AssertionError:
            sys.stderr.write(logged.read()[-2000:])
            raise
        finally:
            server.terminate()
            server.wait()
