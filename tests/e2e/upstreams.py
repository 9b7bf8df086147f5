"""Servers on loopback for the egress tests: a web service, its CA, a proxy, and a resolver."""

import contextlib
import datetime
import gzip
import hashlib
import http.server
import json
import os
import socket
import socketserver
import ssl
import subprocess
import threading
import urllib.parse
import zlib

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from harness import BUILD, PATIENCE

# 1 MiB, in which no part repeats.
BLOCK = hashlib.shake_128(b"block").digest(1 << 20)


class Authority:
    """A CA whose certificate is in `path`."""

    def __init__(self, path):
        self.path = path
        self.key = ec.generate_private_key(ec.SECP256R1())
        path.write_bytes(self._sign(path.name, self.key, x509.BasicConstraints(True, None)))

    def _sign(self, subject, key, extension):
        def name(text):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

        now, day = datetime.datetime.utcnow(), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(name(self.path.name), name(subject), key.public_key(),
                                          x509.random_serial_number(), now - day, now + day)
        signed = builder.add_extension(extension, critical=False).sign(self.key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    def context(self, *names):
        key = ec.generate_private_key(ec.SECP256R1())
        path = self.path.with_suffix(".server")
        path.write_bytes(
            self._sign("server", key, x509.SubjectAlternativeName(map(x509.DNSName, names)))
            + key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8,
                                serialization.NoEncryption()))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(path)
        return context


class Server(socketserver.ThreadingTCPServer):
    """Serves within a `with`. Handlers append to `seen`."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, handler, tls=None, **settings):
        super().__init__(("127.0.0.1", 0), handler)
        self.tls = tls
        self.port = self.server_address[1]
        self.seen = []
        self.connections = 0
        self.go_on = threading.Semaphore(0)
        vars(self).update(settings)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, address):
        self.connections += 1
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            with self.tls.wrap_socket(request, True) if self.tls else request.dup() as peer:
                super().finish_request(peer, address)


class Web(http.server.BaseHTTPRequestHandler):
    """A request whose last segment is NAME is answered by on_NAME(), or else by "ok"."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(parts)

    def do_GET(self):
        self.body = self.read_body()
        self.server.seen.append({"method": self.command, "path": self.path, "body": self.body,
                                 "headers": self.headers})
        url = urllib.parse.urlsplit(self.path)
        self.query = url.query
        getattr(self, "on_" + url.path.rpartition("/")[2], self.on_other)()

    do_POST = do_PUT = do_DELETE = do_HEAD = do_TRACE = do_GET

    def begin(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, body, status=200, **headers):
        self.begin(status, Content_Length=len(body), **headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def on_other(self):
        self.reply(b"ok")

    def on_digest(self):
        self.reply(hashlib.sha256(self.body).hexdigest().encode())

    def on_redirect(self):
        self.reply(b"", 302, Location=self.query)

    def on_blocks(self):
        self.begin(Content_Length=int(self.query) * len(BLOCK))
        for _ in range(int(self.query)):
            self.wfile.write(BLOCK)

    def on_cut(self):
        self.begin(Transfer_Encoding="chunked")
        self.chunk(b"half")
        self.close_connection = True

    def on_events(self):
        """Each event waits for the server's `go_on`."""
        self.begin(Transfer_Encoding="chunked", Content_Type="text/event-stream")
        for number in range(int(self.query)):
            self.server.go_on.acquire(timeout=PATIENCE)
            self.chunk(b"data: %d\n\n" % number)
        self.chunk(b"")

    def on_socket(self):
        self.begin(101, Connection="Upgrade", Upgrade="websocket")
        self.wfile.write(self.rfile.readline().upper())
        self.close_connection = True

    def on_part(self):
        """One range of the credential. The query may name it too."""
        body = f"<{self.headers['Authorization']}>".encode()
        asked = self.query or self.headers.get("Range", "").removeprefix("bytes=")
        if not asked:
            return self.reply(body)
        first, last = asked.split("-")
        part = body[int(first):int(last or len(body)) + 1]
        self.reply(part, 206,
                   Content_Range=f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}")

    def on_frame(self):
        """The credential in a WebSocket frame, whose end waits for the server's `go_on`."""
        self.begin(101, Connection="Upgrade", Upgrade="websocket")
        body = f"<{self.headers['Authorization']}".encode()
        self.wfile.write(b"\x01\x7e\0\x80" + b"a" * 128 + bytes([0, len(body)]) + body[:-9])
        self.server.go_on.acquire(timeout=PATIENCE)
        self.wfile.write(body[-9:])
        self.rfile.readline()
        self.close_connection = True

    def on_log(self):
        """After the server's `go_on`, the credential of the latest request."""
        self.begin(Transfer_Encoding="chunked")
        self.server.go_on.acquire(timeout=PATIENCE)
        self.chunk(f"<{self.server.seen[-1]['headers']['Authorization']}>\n".encode())
        self.chunk(b"")

    def on_stored(self):
        self.reply(self.server.stored.encode())

    def on_archive(self):
        """The server's `archive`, labelled as object stores label a .tar.gz."""
        whole = self.server.archive
        if not self.headers["Range"]:
            return self.reply(whole, Content_Encoding="gzip")
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.reply(whole[first:last + 1], 206, Content_Encoding="gzip",
                   Content_Range=f"bytes {first}-{last}/{len(whole)}")

    def on_echo(self):
        """Sends the credential back, in the way that the query names."""
        text = self.headers["Authorization"]
        body = f"<{text}>".encode()
        packers = {"gzip": gzip.compress, "deflate": zlib.compress, "br": bytes}
        if self.query in packers:
            self.reply(packers[self.query](body), Content_Encoding=self.query)
        elif self.query == "bytes":
            self.begin(Transfer_Encoding="chunked")
            self.chunk(body[:-9])
            self.server.go_on.acquire(timeout=PATIENCE)
            for byte in body[-9:]:
                self.chunk(bytes([byte]))
            self.chunk(b"")
        elif self.query == "escaped":
            escaped = json.dumps(text).replace("/", "\\/"), urllib.parse.quote(text, safe=" ")
            self.reply(" ".join(escaped).encode())
        else:
            self.reply(body, X_Echo=text)


class Git(Web):
    """The repositories in the server's `root`, for those who send its `authorization`."""

    def on_other(self):
        if self.headers["Authorization"] != self.server.authorization:
            return self.reply(b"", 401, WWW_Authenticate="Basic")
        env = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": self.server.root,
               "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "task", "REQUEST_METHOD": self.command,
               "PATH_INFO": self.path.partition("?")[0], "QUERY_STRING": self.query,
               "CONTENT_TYPE": self.headers["Content-Type"] or "",
               "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or ""}
        done = subprocess.run(["git", "http-backend"], env=env, input=self.body,
                              capture_output=True, check=True)
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        self.reply(body, **dict(line.split(": ", 1) for line in head.decode().split("\r\n")))


class Files(Web):
    """The server's `files`, by path."""

    def on_other(self):
        found = self.server.files.get(self.path)
        self.reply(found or b"", 200 if found else 404, Content_Type="text/html")


class Proxy(Web):
    """A company's proxy. Whatever host is named, a tunnel leads to the server's `target` port."""

    def do_CONNECT(self):
        self.server.seen.append({"method": "CONNECT", "path": self.path, "headers": self.headers})
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            self.begin()
            back = threading.Thread(target=pump, args=(far, self.connection))
            back.start()
            pump(self.connection, far)
            back.join()


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class Database(socketserver.StreamRequestHandler):
    """Speaks first, and answers only once its client has half-closed."""

    def handle(self):
        self.wfile.write(b"hello ")
        self.wfile.write(self.rfile.read().upper())


def pinned(host, server, **rule):
    """A rule for `host` that leads to `server`."""
    return {"host": host, "port": server.port, "address": "127.0.0.1", **rule}


def offline(folder):
    """Variables under which mayfly has no proxy, and every name resolves to 127.0.0.1.

    The names that were looked up are the lines of folder/lookups.
    """
    resolver = BUILD / "tests/resolver.so"
    assert resolver.exists(), "run make test-programs"
    (folder / "lookups").touch()
    proxies = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"]
    return {"LD_PRELOAD": str(resolver), "LOOKUPS": str(folder / "lookups"), "SSL_CERT_FILE": "",
            **dict.fromkeys(proxies + [name.upper() for name in proxies], "")}
