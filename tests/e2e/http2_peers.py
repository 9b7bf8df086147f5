"""HTTP/2 for the egress tests: a server, and a client whose bytes pass through a guest."""

import gzip
import hashlib
import socketserver
from types import SimpleNamespace

import h2.config
import h2.connection
import h2.events
from upstreams import BLOCK

IN_GUEST = """
def dial_http2(target, secure):
    import ssl
    held[:] = [dial(target)]
    if secure:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        held[0] = context.wrap_socket(held[0], server_hostname=target.partition(":")[0])
"""


def message(payload, compressed=False):
    """One of gRPC's."""
    payload = gzip.compress(payload) if compressed else payload
    return bytes([compressed]) + len(payload).to_bytes(4, "big") + payload


def frame(kind, flags=0, stream=0, payload=b""):
    return (len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big")
            + payload)


class Web2(socketserver.BaseRequestHandler):
    """Speaks only HTTP/2. A request whose last segment is NAME is answered by on_NAME(), or else by
    "ok". One for /chat has each piece of its body answered at once."""

    def handle(self):
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(False, "latin-1"))
        self.h2.initiate_connection()
        self.requests, self.unsent = {}, {}
        self.request.sendall(self.h2.data_to_send())
        while data := self.request.recv(65536):
            for event in self.h2.receive_data(data):
                self.take(event)
            self.send_bodies()
            self.request.sendall(self.h2.data_to_send())

    def take(self, event):
        if isinstance(event, h2.events.RequestReceived):
            headers = dict(event.headers)
            self.requests[event.stream_id] = seen = SimpleNamespace(
                id=event.stream_id, headers=headers, body=b"", sent=0, reset=None,
                name=headers[":path"].rpartition("/")[2],
                credential=headers.get("authorization", "").encode())
            self.server.seen.append(seen)
            if seen.name == "chat":
                self.begin(seen, "application/grpc")
        seen = self.requests.get(getattr(event, "stream_id", None))
        if isinstance(event, h2.events.DataReceived):
            self.h2.acknowledge_received_data(event.flow_controlled_length, seen.id)
            seen.body += event.data
            if seen.name == "chat" and event.data:
                self.h2.send_data(seen.id, message(event.data[5:] + seen.credential))
        elif isinstance(event, h2.events.StreamEnded):
            getattr(self, "on_" + seen.name, self.on_other)(seen)
        elif isinstance(event, h2.events.StreamReset) and seen:
            seen.reset = event.error_code
            self.unsent.pop(seen.id, None)

    def send_bodies(self):
        for number, body in list(self.unsent.items()):
            seen = self.requests[number]
            while room := min(self.h2.local_flow_control_window(number), 16384,
                              len(body) - seen.sent):
                self.h2.send_data(number, body[seen.sent:seen.sent + room])
                seen.sent += room
            if seen.sent == len(body):
                self.h2.end_stream(number)
                del self.unsent[number]

    def begin(self, seen, kind="text/plain", *headers, end=False):
        self.h2.send_headers(seen.id, [(":status", "200"), ("content-type", kind), *headers], end)

    def reply(self, seen, body, *headers):
        self.begin(seen, "text/plain", *headers)
        self.unsent[seen.id] = body

    def on_other(self, seen):
        self.reply(seen, b"ok")

    def on_digest(self, seen):
        self.reply(seen, hashlib.sha256(seen.body).hexdigest().encode())

    def on_blocks(self, seen):
        self.reply(seen, BLOCK * 8)

    def on_echo(self, seen):
        self.reply(seen, b"<%s>" % seen.credential, ("x-echo", seen.credential))

    def on_chat(self, seen):
        self.h2.send_headers(seen.id, [("grpc-status", "0"), ("x-echo", seen.credential)], True)

    def on_missing(self, seen):
        self.begin(seen, "application/grpc", ("grpc-status", "5"), end=True)

    def on_packed(self, seen):
        """The request's body, and then the credential if the body asks for it, compressed."""
        self.begin(seen, "application/grpc", ("grpc-encoding", "gzip"))
        self.unsent[seen.id] = message(seen.body.replace(b"?", seen.credential), True)

    def on_cut(self, seen):
        self.begin(seen)
        self.h2.send_data(seen.id, b"half\n")
        self.h2.reset_stream(seen.id, 2)

    def on_garbage(self, seen):
        self.request.sendall(frame(1, 4, seen.id, b"\xff" * 9))

    def on_never(self, seen):
        pass


class Client:
    """One connection from the guest to `target`. It sends whatever headers it is given."""

    def __init__(self, guest, target, secure=True):
        self.guest, self.target, self.streams, self.goaway = guest, target, {}, None
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(
            True, "latin-1", validate_outbound_headers=False, normalize_outbound_headers=False,
            normalize_inbound_headers=False))
        self.h2.initiate_connection()
        guest.eval(f"exec({IN_GUEST!r}, globals()) or dial_http2({target!r}, {secure})")

    def flush(self, raw=b""):
        assert self.guest.eval(f"held[0].sendall({self.h2.data_to_send() + raw!r})") is None

    def start(self, path, *headers, method="GET", body=None, end=True, reads=True, authority=None):
        stream = SimpleNamespace(id=self.h2.get_next_available_stream_id(), headers={}, body=b"",
                                 trailers={}, ended=False, reset=None, reads=reads, lone=False)
        self.streams[stream.id] = stream
        self.h2.send_headers(stream.id, [
            (":method", method), (":scheme", "https"), (":authority", authority or self.target),
            (":path", path), *headers], end and body is None)
        if body is not None:
            self.h2.send_data(stream.id, body, end)
        return stream

    def take(self, event):
        stream = self.streams.get(getattr(event, "stream_id", None))
        if isinstance(event, h2.events.ResponseReceived):
            stream.headers, stream.lone = dict(event.headers), bool(event.stream_ended)
        elif isinstance(event, h2.events.TrailersReceived):
            stream.trailers = dict(event.headers)
        elif isinstance(event, h2.events.DataReceived):
            stream.body += event.data
            if stream.reads:
                self.h2.acknowledge_received_data(event.flow_controlled_length, stream.id)
        elif isinstance(event, h2.events.StreamEnded):
            stream.ended = True
        elif isinstance(event, h2.events.StreamReset):
            stream.reset = event.error_code
        elif isinstance(event, h2.events.ConnectionTerminated):
            self.goaway = event.error_code

    def until(self, condition):
        while not condition():
            self.flush()
            data = self.guest.eval("held[0].recv(1 << 20).hex()")
            assert data, "the connection ended"
            for event in self.h2.receive_data(bytes.fromhex(data)):
                self.take(event)

    def wait(self, *streams):
        self.until(lambda: all(each.ended or each.reset is not None for each in streams))
        return streams[0]

    def ask(self, *args, **options):
        return self.wait(self.start(*args, **options))

    def last_goaway(self, raw):
        """Sends the bytes, reads until the broker hangs up, and returns its GOAWAY's code."""
        self.flush(raw)
        data, code = self.guest.more().encode("latin-1"), None
        while len(data) >= 9:
            size = 9 + int.from_bytes(data[:3], "big")
            code = int.from_bytes(data[13:17], "big") if data[3] == 7 else code
            data = data[size:]
        return code
