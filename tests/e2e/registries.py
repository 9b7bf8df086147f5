"""Registries on loopback: Debian's real one, and a scripted one for what that cannot do."""

import base64
import contextlib
import http.server
import json
import re
import ssl
import subprocess
import threading
import time
import urllib.parse

import oci
from harness import BUILD, wait_until
from oci import tool

DOCKER_REGISTRY = BUILD / "tests/docker-registry"
USER, PASSWORD = "ada", "p\u00e4ss:w rd"
AUTH = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


def make_certificate(folder, address="127.0.0.1"):
    """A certificate for that address, and its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    tool("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2",
         "-subj", "/CN=test", "-addext", f"subjectAltName=IP:{address}",
         "-out", certificate, "-keyout", key)
    return certificate, key


@contextlib.contextmanager
def docker_registry(folder, storage, tls=None, **sections):
    """Runs docker-registry on a free port, and yields HOST:PORT."""
    listener = {"addr": "127.0.0.1:0"}
    if tls:
        listener["tls"] = {"certificate": str(tls[0]), "key": str(tls[1])}
    (folder / "registry.yml").write_text(json.dumps({
        "version": "0.1", "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": listener, **sections}))
    log = folder / "registry.log"
    with log.open("w") as output:
        server = subprocess.Popen([DOCKER_REGISTRY, "serve", folder / "registry.yml"],
                                  stdout=output, stderr=output)
    try:
        wait_until(lambda: "listening on" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        yield re.search(r"listening on ([0-9.:]+)", log.read_text())[1]
    finally:
        server.kill()
        server.wait()


def sign_token(tls, scope):
    """A JSON web token that docker-registry accepts for `scope`."""
    def encode(data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    kind, name, actions = scope.split(":")
    chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert(tls[0].read_text())).decode()]
    now = int(time.time())
    signed = encode({"typ": "JWT", "alg": "RS256", "x5c": chain}) + b"." + encode({
        "iss": "test", "aud": "the registry", "sub": USER, "exp": now + 600, "nbf": now - 60,
        "access": [{"type": kind, "name": name, "actions": actions.split(",")}]})
    signature = tool("openssl", "dgst", "-sha256", "-sign", tls[1], input=signed)
    return (signed + b"." + encode(signature)).decode()


class Request(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            # Like a real server, and unlike Python's, answer a TLS greeting at once.
            if self.rfile.peek(1)[:1] == b"\x16":
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def do_GET(self):
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.route, _, query = self.path.partition("?")
        self.fields = dict(urllib.parse.parse_qsl(form or query))
        self.server.seen.append(
            (self.route, self.headers.get("Authorization"), self.headers.get("Range")))
        self.server.answer(self)

    do_POST = do_GET

    def reply(self, status, body=b"", cut=None, **headers):
        """With `cut`, drops the connection after that many bytes of the body."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body[:cut])
        self.close_connection = cut is not None

    def content(self, layout):
        """What a registry that holds `layout` has at this address."""
        name = self.route.rpartition("/")[2]
        return layout.file_of({"digest": name} if ":" in name else layout.entries[-1]).read_bytes()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def scripted(answer, tls=None, host="127.0.0.1"):
    """A server that calls answer(request). It has `address`, and lists in `seen` each request's
    path, Authorization and Range."""
    with http.server.ThreadingHTTPServer((host, 0), Request) as server:
        server.answer, server.seen = answer, []
        server.address = f"{host}:{server.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def serving(layers, path, **options):
    """A layout of one image, for Request.content()."""
    layout = oci.Layout(path)
    layout.tag(layout.image(layers, **options))
    return layout
