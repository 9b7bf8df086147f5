"""HTTP/2 and gRPC meet the same rules as HTTP/1.1, whichever of them each side speaks."""

import gzip
import hashlib
from types import SimpleNamespace

import hpack
import pytest
from egress_guest import Guest, governed
from h2.errors import ErrorCodes
from harness import Mayfly, wait_until
from http2_peers import Client, Web2, frame, message
from upstreams import BLOCK, Authority, Proxy, Server, Web, pinned

pytestmark = pytest.mark.once

TOKEN = "the-token-on-the-host"
MASKED = "Bearer " + "*" * len(TOKEN)
GRPC = ("content-type", "application/grpc"), ("te", "trailers")
DATA, HEADERS, RESET, SETTINGS, WINDOW, CONTINUATION = 0, 1, 3, 4, 8, 9


@pytest.fixture(scope="module")
def world(tmp_path_factory, shared_home):
    folder = tmp_path_factory.mktemp("http2")
    authority = Authority(folder / "ca.pem")
    only_http2 = authority.context("new.test")
    only_http2.set_alpn_protocols(["h2"])
    with (Server(Web2, only_http2) as new, Server(Web, authority.context("old.test")) as old,
          Server(Web2) as plain):
        rule = {"methods": ["GET", "POST", "PUT", "LIST"], "paths": ["/v1/*"]}
        secret = {"secret": "api", "ca_file": "ca.pem"}
        env = {"TOKEN": TOKEN, "SSL_CERT_FILE": str(authority.path)}
        mayfly = governed(
            Mayfly(shared_home, folder), env, secrets={"api": {"from_env": "TOKEN"}},
            egress=[pinned("new.test", new, **rule, **secret), pinned("plain.test", plain, **rule),
                    pinned("old.test", old, **rule, **secret)])
        with Guest(mayfly) as guest:
            yield SimpleNamespace(guest=guest, new=new, old=old, plain=plain, targets={
                new: f"new.test:{new.port}", old: f"old.test:{old.port}"})
    assert TOKEN not in mayfly.log.read_text()


@pytest.fixture
def client(world):
    world.new.seen.clear()
    return Client(world.guest, world.targets[world.new])


def test_each_side_speaks_its_own_version(world):
    digest = world.guest.sh("head -c 700000 /dev/urandom | tee upload | sha256sum").split()[0]
    for option, server in ("http2", world.new), ("http2", world.old), ("http1.1", world.new):
        url, curl = f"https://{world.targets[server]}/v1", f"curl -sS --{option}"
        printed = world.guest.sh(f"""{curl} -i {url}/echo --next --{option} -T upload {url}/digest \
            --next --{option} -T - {url}/digest <upload""")
        assert f"HTTP/{option[4:]} 200 " in printed
        assert f"x-echo: {MASKED}\n".lower() in printed.lower()
        assert printed.endswith(f"<{MASKED}>{digest}{digest}")
    assert world.new.seen[-1].headers["authorization"] == f"Bearer {TOKEN}"
    assert world.old.seen[-1]["headers"]["Authorization"] == f"Bearer {TOKEN}"


def test_each_stream_is_judged_and_recorded(world, client):
    before = world.new.connections
    allowed = [client.start(f"/v1/x/../{n}", ("x-http-method-override", "DELETE"), method="LIST")
               for n in range(20)]
    refused = {
        "this path": client.start("/admin"),
        "this method": client.start("/v1/a", method="DELETE"),
        "ambiguous": client.start("/v1/..%2fadmin"),
        "Host header is not": client.start("/v1/a", authority="other.test"),
    }
    large = client.start("/v1/a", *((f"x-{n}", "a") for n in range(300)))
    client.wait(*allowed, *refused.values(), large)
    assert {(each.headers[":status"], each.body) for each in allowed} == {("200", b"ok")}
    for reason, stream in refused.items():
        assert stream.headers[":status"] == "403" and reason in stream.headers["mayfly-reason"]
    assert large.headers[":status"] == "400" and b"too many" in large.body
    assert {seen.headers[":path"] for seen in world.new.seen} == {f"/v1/{n}" for n in range(20)}
    assert not any("x-http-method-override" in seen.headers for seen in world.new.seen)
    assert world.new.connections == before + 1
    event = world.guest.event(method="LIST", path="/v1/19", verdict="allow", secret="api")
    end = world.guest.event(event="egress_end", request=event["request"])
    assert end["status"] == 200 and end["sent"] > 0 < end["received"] and "error" not in end
    world.guest.event(method="DELETE", verdict="deny")


def test_streams_to_an_http1_server_run_at_once_and_smuggle_nothing(world):
    client = Client(world.guest, world.targets[world.old])
    waiting = client.start("/v1/events?1")
    assert client.ask("/v1/a", ("cookie", "a=1"), ("cookie", "b=2")).body == b"ok"
    assert world.old.seen[-1]["headers"].get_all("Cookie") == ["a=1; b=2"]
    world.old.go_on.release()
    assert client.wait(waiting).body == b"data: 0\n\n"
    assert client.ask("/v1/cut").reset == ErrorCodes.INTERNAL_ERROR
    before, hidden = len(world.old.seen), "GET /admin HTTP/1.1\r\n\r\n"
    for stream in (client.start("/v1/a", ("a", f"b\r\n\r\n{hidden}")),
                   client.start("/v1/a HTTP/1.1"), client.start("/v1/a", method="GET /admin"),
                   client.start("/v1/a", ("transfer-encoding", "chunked"), body=b"0\r\n\r\n"),
                   client.start("/v1/a", ("content-length", "0"), body=hidden.encode())):
        assert client.wait(stream).reset == ErrorCodes.PROTOCOL_ERROR
    assert client.ask("/v1/last").body == b"ok"
    assert [seen["path"] for seen in world.old.seen[before:]] == ["/v1/last"]


def test_grpc_streams_both_ways_and_keeps_its_trailers(world, client):
    chat = client.start("/v1/chat", *GRPC, method="POST", end=False)
    for word in b"one", b"two":
        # The answer ends in a word, which would be held back if it did not also end a message.
        client.h2.send_data(chat.id, message(word))
        client.until(lambda: chat.body.endswith(message(word + MASKED.encode())))
    client.h2.end_stream(chat.id)
    assert client.wait(chat).trailers == {"grpc-status": "0", "x-echo": MASKED}
    assert world.new.seen[0].headers["te"] == "trailers"
    missing = client.ask("/v1/missing", *GRPC, method="POST", body=message(b""))
    assert missing.lone and missing.headers["grpc-status"] == "5"
    denied = client.ask("/admin", *GRPC, method="POST", end=False)
    assert denied.lone and denied.headers["grpc-status"] == "7"
    assert denied.headers["grpc-message"] == "mayfly: denied: no rule allows this path"
    answer = world.guest.get(f"https://{client.target}/v1/chat", "POST", "TE: trailers")
    assert answer.endswith(f"0\r\ngrpc-status: 0\r\nx-echo: {MASKED}\r\n\r\n")


def test_a_compressed_message_is_unchanged_or_cut_off(world, client):
    accepts = "grpc-accept-encoding", "gzip"
    clean = client.ask("/v1/packed", *GRPC, accepts, method="POST", body=b"text")
    assert clean.body[0] == 1 and gzip.decompress(clean.body[5:]) == b"text"
    assert world.new.seen[0].headers[accepts[0]] == "identity"
    echoed = client.ask("/v1/packed", *GRPC, method="POST", body=b"?")
    assert echoed.reset == ErrorCodes.INTERNAL_ERROR and len(echoed.body) <= 5


def test_http2_with_no_tls(world):
    client = Client(world.guest, f"plain.test:{world.plain.port}", secure=False)
    assert client.ask("/v1/a").body == b"ok" and client.ask("/a").headers[":status"] == "403"
    assert [seen.headers[":scheme"] for seen in world.plain.seen] == ["http"]


@pytest.mark.long
def test_http2_with_no_tls_is_tunnelled_through_an_upstream_proxy(mayfly):
    with Server(Web2) as web, Server(Proxy, target=web.port) as proxy:
        policy = governed(mayfly, {"http_proxy": f"http://127.0.0.1:{proxy.port}",
                                   "https_proxy": f"http://127.0.0.1:{proxy.port}"},
                          egress=[{"host": "plain.test", "methods": ["GET"]}])
        result = policy.run("curl", "-sS", "--noproxy", "*", "--http2-prior-knowledge",
                            "http://plain.test/a")
    assert result["stdout"] == "ok", result
    assert [(seen["method"], seen["path"]) for seen in proxy.seen] == [("CONNECT", "plain.test:80")]


def test_a_stalled_stream_holds_back_only_itself_and_can_be_cancelled(world, client):
    client.h2.increment_flow_control_window(1 << 30)
    stalled = client.start("/v1/blocks", reads=False)
    client.until(lambda: len(stalled.body) == 65535)
    for _ in range(5):
        assert client.ask("/v1/a").body == b"ok"
    assert world.new.seen[0].sent < 1 << 19
    client.h2.reset_stream(stalled.id, ErrorCodes.CANCEL)
    client.flush()
    wait_until(lambda: world.new.seen[0].reset == ErrorCodes.CANCEL)


@pytest.mark.long
def test_large_downloads_arrive_whole_in_flat_memory(world):
    url, whole = f"https://{world.targets[world.new]}/v1", hashlib.md5(BLOCK * 32).hexdigest()
    world.guest.sh(f"curl {url}/")
    before = world.guest.broker_peak()
    for option in "--http2", "--http1.1":
        assert world.guest.sh(f"curl -sS {option} {f'{url}/blocks ' * 4}| md5sum")[:32] == whole
    assert world.guest.broker_peak() - before < 12 << 20


def test_an_upstream_that_fails_is_not_taken_for_one_that_finished(world, client):
    assert client.ask("/v1/cut").reset == ErrorCodes.INTERNAL_ERROR
    broken = client.ask("/v1/garbage")
    assert broken.headers[":status"] == "502" and b"malformed" in broken.body
    assert client.ask("/v1/a").body == b"ok"
    answer = world.guest.get(f"https://{client.target}/v1/cut")
    assert not answer.endswith("0\r\n\r\n")


def head(target, path="/v1/never"):
    fields = {":method": "GET", ":scheme": "https", ":authority": target, ":path": path}
    return hpack.Encoder().encode([(*field, True) for field in fields.items()])


def test_malformed_frames_and_floods_end_only_their_connection(world, client):
    target, block = client.target, head(client.target)
    assert client.ask("/v1/a").body == b"ok"
    world.guest.eval("globals().update(bystander=held[0])")
    before = world.guest.broker_peak()
    for raw, code in [
        (frame(HEADERS, 5, 1, b"\xff" * 9), ErrorCodes.COMPRESSION_ERROR),
        (frame(DATA, 0, 0, b"a"), ErrorCodes.PROTOCOL_ERROR),
        (frame(SETTINGS, 0, 0, b"a"), ErrorCodes.FRAME_SIZE_ERROR),
        (frame(WINDOW, 0, 0, b"\x7f\xff\xff\xff"), ErrorCodes.FLOW_CONTROL_ERROR),
        (frame(HEADERS, 0, 1, block) + frame(CONTINUATION, 0, 1) * 50,
         ErrorCodes.ENHANCE_YOUR_CALM),
        (b"".join(frame(HEADERS, 5, n, block) + frame(RESET, 0, n, bytes(4))
                  for n in range(1, 6000, 2)), ErrorCodes.INTERNAL_ERROR),
    ]:
        assert Client(world.guest, target).last_goaway(raw) == code
    no_preface = Client(world.guest, target)
    no_preface.h2.clear_outbound_data_buffer()
    assert no_preface.last_goaway(b"GET / HTTP/1.1\r\n\r\n") == ErrorCodes.PROTOCOL_ERROR
    assert world.guest.broker_peak() - before < 8 << 20
    world.guest.event(reason="the guest's HTTP/2 is malformed: too many streams were reset")
    world.guest.eval("held.__setitem__(0, globals().pop('bystander'))")
    assert client.ask("/v1/a").body == b"ok"


def test_streams_past_the_limit_are_refused(world, client):
    streams = [client.start("/v1/never") for _ in range(101)]
    assert client.wait(streams[-1]).reset == ErrorCodes.REFUSED_STREAM
    wait_until(lambda: len(world.new.seen) == 100)
    world.guest.eval("held.clear()")
    wait_until(lambda: all(seen.reset == ErrorCodes.CANCEL for seen in world.new.seen))
