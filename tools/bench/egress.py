"""Measures what the broker adds: one client calls one server from the host, and from a guest.

The guest's figures include its being a guest, which in the lab is most of the difference.
"""

import argparse
import http.server
import json
import os
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

MAYFLY = Path(__file__).resolve().parents[2] / "build/mayfly"
CLIENT = ["/usr/bin/python3", "-c", Path(__file__).with_name("egress_client.py").read_text()]
BLOCK = memoryview(os.urandom(1 << 20))
START_ROUNDS = 7


class Sizes(http.server.BaseHTTPRequestHandler):
    """Answers /N with N bytes."""

    protocol_version = "HTTP/1.1"

    def setup(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().setup()

    def do_GET(self) -> None:
        size = int(self.path.rpartition("/")[2])
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
        for sent in range(0, size, len(BLOCK)):
            self.wfile.write(BLOCK[:size - sent])


def serve(secure: bool) -> int:
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Sizes)
    if secure:
        output(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
                "-nodes", "-subj", "/CN=bench", "-addext", "subjectAltName=IP:127.0.0.1",
                "-out", "ca.pem", "-keyout", "key.pem"])
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("ca.pem", "key.pem")
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def output(argv: list[str]) -> str:
    env = {"PATH": os.environ["PATH"], "MAYFLY_HOME": os.path.abspath("home"),
           "SSL_CERT_FILE": "ca.pem", "TOKEN": "the-benchmark's-token"}
    done = subprocess.run(argv, env=env, input="", capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{argv[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def in_guest(engine: str, rules: list[dict[str, object]], *words: str) -> str:
    Path("policy.json").write_text(json.dumps({
        "version": 1, "engines": [engine], "images": ["default"], "commands": ["*"],
        "limits": {"timeout": "20m"}, "secrets": {"token": {"from_env": "TOKEN"}},
        "egress": [{"host": "127.0.0.1", "address": "127.0.0.1", **rule} for rule in rules]}))
    return output([str(MAYFLY), "run", "--policy", "policy.json", "--timeout", "20m", *words])


def compare_requests(engine: str, sizes: list[str]) -> None:
    plain, secure = serve(False), serve(True)
    routes: dict[str, dict[str, object]] = {
        "HTTP": {"port": plain},
        "HTTPS, tunnelled": {"port": secure},
        "HTTPS, with a secret": {"port": secure, "secret": "token"}}
    print(f"{'':22}{'New connection, ms':>27}{'Kept connection, ms':>27}{'Download, MiB/s':>27}")
    print(f"{'Route':22}" + "".join(f"{'Direct':>9}{'Broker':>9}{last:>9}"
                                    for last in ("Added", "Added", "Ratio")))
    for name, rule in routes.items():
        scheme = "http" if rule["port"] == plain else "https"
        client = [*CLIENT, f"{scheme}://127.0.0.1:{rule['port']}", *sizes]
        direct = map(float, output(client).split())
        *times, rates = zip(direct, map(float, in_guest(engine, [rule], *client).split()))
        print(f"{name:22}" + "".join(f"{a:9.2f}{b:9.2f}{b - a:9.2f}" for a, b in times)
              + f"{rates[0]:9.1f}{rates[1]:9.1f}{rates[1] / rates[0]:9.2f}", flush=True)


def compare_starts(engine: str) -> None:
    def start_ms(rules: list[dict[str, object]]) -> float:
        return float(json.loads(in_guest(engine, rules, "--json", "true"))["usage"]["start_ms"])

    rounds = [(start_ms([]), start_ms([{}])) for _ in range(START_ROUNDS)]
    without, with_egress = map(statistics.median, zip(*rounds))
    print(f"\nA run starts in {without:.1f} ms with no egress, and {with_egress:.1f} ms with it")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="kvm")
    parser.add_argument("--requests", type=int, default=50)
    parser.add_argument("--mib", type=int, default=32, help="the size of the download")
    options = parser.parse_args()

    print(f"Egress on the {options.engine} engine: medians of {options.requests} requests, "
          f"and one download of {options.mib} MiB\n")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        compare_requests(options.engine, [str(options.requests), str(options.mib)])
        compare_starts(options.engine)


if __name__ == "__main__":
    main()
