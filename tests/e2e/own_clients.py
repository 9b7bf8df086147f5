"""Installs mayfly's own clients outside the checkout, and runs programs that use them."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading

from harness import PATIENCE, ROOT, Mayfly

SOURCES = ROOT / "tools/clients"
SCENARIOS = {"python": "own_python.py", "node": "own_typescript.mjs"}
PYTHON = "/usr/bin/python3"
NODE = ROOT / "tests/clients/node"


def tool(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout.strip()


def install_wheel(folder):
    """Returns the PYTHONPATH."""
    packages = tool(ROOT / "tests/clients/pinned", ROOT / "tests/clients/httpx.txt")
    pip = [PYTHON, "-m", "pip", "--disable-pip-version-check"]
    tool(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", "--wheel-dir", folder,
         SOURCES / "python", env={**os.environ, "PYTHONPATH": packages})
    tool(*pip, "install", "--no-index", "--no-deps", "--target", folder / "site",
         *folder.glob("*.whl"))
    return f"{folder / 'site'}:{packages}"


def install_tarball(folder):
    (folder / "package.json").write_text("{}")
    npm = ["npm", "--offline", "--no-audit", "--no-fund", "--cache", folder / "npm-cache"]
    tool(*npm, "install", "./" + tool(*npm, "pack", SOURCES / "typescript", cwd=folder), cwd=folder)


class Programs:
    """Runs programs in one language, with `mayfly`'s folders and its command on PATH."""

    def __init__(self, language, mayfly: Mayfly, installed, python_path):
        self.language = language
        self.mayfly = mayfly
        self.runner = Mayfly(mayfly.home, mayfly.cwd, PYTHON if language == "python" else NODE)
        self.sockets = mayfly.home.parent / "t"
        self.sockets.mkdir(exist_ok=True)
        self.env = {"PATH": f"{mayfly.program.parent}:/usr/bin:/bin", "PYTHONPATH": python_path,
                    "TMPDIR": str(self.sockets), "MAYFLY_ENGINE": os.environ["MAYFLY_ENGINE"]}
        (mayfly.cwd / "node_modules").symlink_to(installed / "node_modules")
        shutil.copy(ROOT / "tests/clients" / SCENARIOS[language], mayfly.cwd)

    def start(self, *words, env=None, **options):
        return self.runner.popen(*words, env={**self.env, **(env or {})}, **options)

    def scenario(self, name, *words, **options):
        """Starts a function of the language's file of scenarios."""
        return self.start(SCENARIOS[self.language], name, *words, **options)

    def passes(self, name, *words, **options):
        return finish(self.scenario(name, *words, **options))


def finish(program):
    try:
        output, errors = program.communicate(timeout=PATIENCE)
    finally:
        program.kill()
    assert program.returncode == 0 and not errors, errors
    return output


@contextlib.contextmanager
def mock_server(answer):
    """Serves on loopback. answer(request) gives (status, headers, body), or None to hang up.
    Yields the URL and the list of requests."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle_any(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            if not (reply := answer(self)):
                return self.connection.shutdown(socket.SHUT_RDWR)
            status, headers, body = reply
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = do_DELETE = do_CONNECT = handle_any

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def forward(request, address):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(request.command, request.path, request.body, dict(request.headers))
        response = connection.getresponse()
        return response.status, {}, response.read()
