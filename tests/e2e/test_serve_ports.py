"""Guests' ports through `mayfly serve`: E2B's getHost(), and its counterpart in the native API."""

import contextlib
import gzip
import hashlib
import http.client
import json
import random
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from e2b_api import Box
from harness import VMLESS, Mayfly, wait_until
from native_api import Sandbox, shared_server
from port_guest import ECHO, WEB, WEB_ON_IPV6
from ports import (GRANT, TOKEN, WEBSOCKET, Site, allow_many_descriptors, assert_events_work,
                   assert_websocket_works, count_descriptors, fill_and_reset, read_all,
                   read_exactly, read_head, start_servers)
from server import Server

PUBLIC = {"sessions": {"ports": {"allow": [WEB], "public": True}}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ports")
    with shared_server(Mayfly(folder / "state", folder, VMLESS), GRANT) as server:
        yield Site(server)


def vmless_server(mayfly, policy, *flags, **options):
    return Server(mayfly, policy, "--pool", 0, *flags, env={"MAYFLY_ENGINE": "qemu"}, **options)


@pytest.mark.no_vm
def test_a_request_arrives_as_it_was_sent(site):
    assert site.host() == f"3000-{site.box.id}.mayfly.localhost:{site.server.address.split(':')[1]}"
    target = "/a%2Fb/../c?x=%26+y&&z"
    seen = site.seen(target, {"Authorization": "Bearer app", "Cookie": "a=1; b=2"}, "PATCH")
    assert seen["line"] == f"PATCH {target} HTTP/1.1"
    assert [seen["fields"][name] for name in ("host", "authorization", "cookie")] == [
        site.host(), "Bearer app", "a=1; b=2"]
    assert site.seen("/", {"Host": site.host(WEB_ON_IPV6).upper()})["line"] == "GET / HTTP/1.1"
    assert site.seen("/", {"Host": f"3000-{site.box.id}.boxes.example.org"})

    packed = gzip.compress(random.Random(1).randbytes(3 << 20), 1)
    for body in packed, iter([packed[:5], packed[5:]]):
        seen = site.seen("/", {"Content-Encoding": "gzip", "Expect": "100-continue"}, "PUT", body)
        assert seen["sha256"] == hashlib.sha256(packed).hexdigest()
    # This server answers as it reads.
    assert site.fetch("/mirror", method="POST", body=packed * 4).body == packed * 4


@pytest.mark.no_vm
def test_a_response_arrives_as_it_was_sent(site):
    response = site.raw("HTTP/1.1 103 Hints\r\n\r\n"
                        "HTTP/1.1 418 Tea\r\nLink: a\r\nLink: b\r\nEmpty:\r\n"
                        "Cache-Control: max-age=9\r\nTransfer-Encoding: chunked\r\n\r\n"
                        "2\r\nhi\r\n0\r\n\r\nHTTP/1.1 200 Smuggled\r\n\r\n")
    assert (response.status, response.body) == (418, b"hi")
    assert [response.headers.get_all(name) for name in ("Link", "Cache-Control", "Empty")] == [
        ["a", "b"], ["max-age=9"], [""]]
    assert site.raw("HTTP/1.0 200 OK\r\n\r\nto the end").body == b"to the end"

    # None of these has a body, so the connection must be in step for the next.
    connection = site.server.connect()
    for method, status, field in [("HEAD", 200, "Content-Length: 7\r\n"), ("HEAD", 200, ""),
                                  ("GET", 204, ""), ("GET", 304, "Content-Length: 7\r\n"),
                                  ("GET", 304, ""), ("GET", 200, "Content-Length: 0\r\n")]:
        connection.request(method, "/raw?" + quote(f"HTTP/1.1 {status} X\r\n{field}\r\n"),
                           headers=site.headers)
        response = connection.getresponse()
        assert (response.status, response.read()) == (status, b"")
    connection.close()


@pytest.mark.no_vm
def test_a_bad_response_is_never_taken_for_a_good_one(site):
    for text in ["", "SSH-2.0\r\n", "HTTP/1.1 101 X\r\nUpgrade: h2c\r\nConnection: upgrade\r\n\r\n",
                 "HTTP/1.1 200 X\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
                 "HTTP/1.1 100 X\r\n\r\n" * 20, f"HTTP/1.1 200 X\r\nA: {'a' * 40_000}\r\n\r\n"]:
        assert site.raw(text).status == 502, text
    for framing in "Content-Length: 9\r\n\r\nabc", "Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n":
        with contextlib.suppress(http.client.IncompleteRead):
            assert site.raw("HTTP/1.1 200 X\r\n" + framing).status == 502


@pytest.mark.no_vm
def test_websockets_and_event_streams(site):
    assert_websocket_works(site)
    assert_events_work(site)
    wait_until(lambda: site.seen()["state"]["open"] == 0)
    assert "upgrade" not in site.seen("/", {"Upgrade": "h2c", "Connection": "Upgrade"})["fields"]


@pytest.mark.no_vm
def test_only_the_sandboxs_tokens_open_a_granted_port(site):
    server = site.server
    own = server.get(f"/v1/sandboxes/{site.box.id}/ports/{WEB}").json
    with Box(server, key=server.bob) as other:
        for headers in [{}, {TOKEN: other.about["trafficAccessToken"]}, {TOKEN: site.token[:-1]},
                        {TOKEN: ""}, {"X-API-KEY": server.key}, {"X-API-KEY": server.bob},
                        {"Cookie": f"mayfly_token={site.token}"},
                        {TOKEN: own["token"], "Host": site.host(WEB_ON_IPV6)}]:
            assert site.fetch("/", {TOKEN: None, **headers}).status == 403, headers
    assert server.get(f"/v1/sandboxes/{site.box.id}/ports/{WEB}", key=server.bob).status == 404
    assert server.get(f"/v1/sandboxes/{site.box.id}/ports/22").refusal == (403, "denied")
    assert site.seen("/", {TOKEN: own["token"], "Host": own["host"]})
    assert site.seen("/", {TOKEN: None, "X-Access-Token": site.box.about["envdAccessToken"]})
    # A port's own token runs no code.
    assert server.post("/execute", {"code": "1"}, key=None,
                       headers={"E2b-Sandbox-Id": site.box.id, TOKEN: own["token"]}).status == 401

    for _ in range(3):
        assert site.fetch("/", {"Host": site.host(3002)}).status == 403
    verdicts = [each["verdict"] for each in site.box.audited("port") if each["port"] == 3002]
    assert verdicts == ["deny"]
    assert json.loads(site.fetch("/", {"Host": site.host(3999)}).body) == {
        "code": 502, "message": "The sandbox is running but port is not open",
        "sandboxId": site.box.id, "port": 3999}
    gone = site.fetch("/", {"Host": f"3000-{other.id}.localhost"})
    assert (gone.status, json.loads(gone.body)["message"]) == (502, "The sandbox was not found")
    assert site.fetch("/", {"Host": site.host(70000)}).status == 400


@pytest.mark.no_vm
def test_no_key_or_token_reaches_the_guest(site):
    server, access = site.server, site.box.about["envdAccessToken"]
    own = server.get(f"/v1/sandboxes/{site.box.id}/ports/{WEB}").json["token"]
    seen = site.seen(f"/?a=1&mayfly_token={site.token}&b=2", {
        "Authorization": f"bearer  {server.key}", "X-API-KEY": server.bob, "X-Access-Token": access,
        "Cookie": f"a=1; mayfly_token={own};b=2", "Referer": f"http://x/?mayfly_token={own}",
        "Proxy-Authorization": server.key, "X-Other": site.token})
    assert seen["line"] == "GET /?a=1&b=2 HTTP/1.1" and seen["fields"]["cookie"] == "a=1; b=2"
    for secret in server.key, server.bob, access, site.token, own:
        assert secret not in seen["head"] and secret not in server.log_file.read_text()
    assert site.fetch(f"/?mayfly%5Ftoken={site.token}").status == 400
    assert site.fetch("/", {"Service-Worker": "script"}).status == 403


@pytest.mark.no_vm
def test_no_spelling_of_a_key_reaches_the_guest(site):
    key = site.server.key
    for value in f"Bearer {key} ", f"Bearer\t{key}", f"bearer  {key}\t", f"{key} ":
        for name in "Authorization", "X-API-KEY":
            assert key not in site.seen("/", {name: value})["head"]


@pytest.mark.no_vm
def test_a_redirect_cannot_take_a_credential_elsewhere(site):
    """This client follows none of them."""
    def status(location, name="Location", query="", **headers):
        text = f"HTTP/1.1 302 X\r\n{name}: {location}\r\nContent-Length: 0\r\n\r\n"
        return site.fetch(f"/raw?{quote(text)}{query}", headers).status

    own = site.host()
    for location in "/", "/a:b//c", "a/b:c", "../a", "?a=b:c", f"//{own}", f"HTTP://{own}/a":
        assert status(location) == 302, location
    for location in ("http://a.test/", "//a.test", "/\\a.test", "\\/a.test", "/\t/a.test",
                     "http:a.test", "ht\ttp://a.test", f"//{own}@a.test", f"http://{own}.a.test",
                     f"http://{site.host(WEB_ON_IPV6)}/"):
        assert status(location) == status(location, "URI") == 502, location
    assert status("//a.test\r\nLocation: /", "URI") == 502
    # Joined by a comma, these make the port's own host a user name.
    for name in "Location", "URI":
        assert status(f"http://{own}\r\n{name.lower()}: a@a.test/", name) == 502
    assert status(f"//{own}", **site.naming_headers()) == 502
    by_query = {"query": f"&mayfly_token={site.token}", TOKEN: None}
    assert status("//a.test", **by_query) == 302
    assert status("//a.test", **by_query, Authorization=f"Bearer {site.server.key}") == 502


@pytest.mark.no_vm
def test_a_cookie_counts_only_for_its_own_pages_over_plain_http(site):
    token = site.server.get(f"/v1/sandboxes/{site.box.id}/ports/{WEB}").json["token"]
    for page, accept, status in [(site.host(), "*/*", 200), ("a.test", "*/*", 403),
                                 ("a.test", "text/html", 200)]:
        assert site.fetch("/", {TOKEN: None, "Cookie": f"mayfly_token={token}", "Accept": accept,
                                "Referer": f"http://{page}/"}).status == status


@pytest.mark.no_vm
def test_a_body_that_ends_with_its_sandbox_does_not_look_whole(site):
    other = Site(site.server)
    with other.open("/events", {}) as connection:
        read_head(connection)
        other.box.__exit__()
        assert read_all(connection) == b"9\r\ndata: 1\n\n\r\n"


@pytest.mark.long
@pytest.mark.no_vm
def test_a_client_that_has_left_holds_nothing(vmless_mayfly):
    with vmless_server(vmless_mayfly, GRANT) as server:
        site = Site(server)
        site.seen()
        before = count_descriptors(vmless_mayfly, site.box.id)
        for _ in range(5):
            fill_and_reset(site.open("/deaf", {"Content-Length": 1 << 30}))
        wait_until(lambda: server.metric("mayfly_connections") < 3)
        wait_until(lambda: count_descriptors(vmless_mayfly, site.box.id) <= before)


@pytest.mark.no_vm
def test_a_browser_trades_a_link_for_a_cookie(site):
    response = site.fetch(f"//x/y?a=1&mayfly_token={site.token}",
                          {TOKEN: None, "Accept": "text/html"})
    assert (response.status, response.headers["Location"]) == (302, f"//{site.host()}//x/y?a=1")
    cookie, *attributes = response.headers["Set-Cookie"].split("; ")
    assert attributes == ["Path=/", "HttpOnly", "SameSite=Lax"] and site.token not in cookie
    for headers, status in [
        ({}, 200), ({"Cookie": f"mayfly_token=tossed; {cookie}"}, 200),
        ({"Origin": f"http://{site.host()}"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 200),
        ({"Origin": f"http://{site.host(1)}"}, 403), ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"}, 403),
        ({"Host": site.host(WEB_ON_IPV6)}, 403),
    ]:
        assert site.fetch("/", {TOKEN: None, "Cookie": cookie, **headers}).status == status, headers


@pytest.mark.no_vm
def test_guests_and_the_api_share_no_origin(site):
    server = site.server
    assert site.seen("/v1/sandboxes", {"X-API-KEY": server.key})["line"].startswith("GET /v1/")
    assert site.seen("/health", {"E2b-Sandbox-Port": "49983"})["line"].startswith("GET /health")
    assert server.get("/healthz", headers={"Host": "10-0-0-1.example.org"}).json["ok"]

    hostile = ("HTTP/1.1 200 X\r\nSet-Cookie: a=1;  domain=localhost; Path=/\r\n"
               "Set-Cookie: mayfly_token=x\r\nX-Accel-Redirect: /v1/keys\r\nMayfly-Node: x\r\n"
               "Cache-Control: public\r\nAccess-Control-Allow-Origin: *\r\n\r\n<script>")
    by_host = site.raw(hostile).headers
    assert by_host.get_all("Set-Cookie") == ["a=1; Path=/"]
    assert "X-Accel-Redirect" not in by_host and "Mayfly-Node" not in by_host
    named = {"Host": server.address, "E2b-Sandbox-Id": site.box.id, "E2b-Sandbox-Port": str(WEB)}
    by_header = site.raw(hostile, headers=named).headers
    assert by_header.get_all("Cache-Control") == ["no-store"]
    assert by_header["Content-Security-Policy"].startswith("sandbox;")
    assert "Set-Cookie" not in by_header and "Access-Control-Allow-Origin" not in by_header
    assert site.seen("/", named)["fields"]["host"] == "localhost:3000"


@pytest.mark.no_vm
def test_public_ports_and_a_policy_that_narrows(vmless_mayfly):
    with vmless_server(vmless_mayfly, PUBLIC, "--sandbox-domain", "boxes.example.org") as server:
        site = Site(server, network={"maskRequestHost": "localhost:${PORT}"})
        private = Site(server, network={"allowPublicTraffic": False})
        assert site.seen("/", {TOKEN: None})["fields"]["host"] == "localhost:3000"
        assert site.fetch("/", {TOKEN: None, "Host": site.host(WEB_ON_IPV6)}).status == 403
        assert private.fetch("/", {TOKEN: None}).status == 403 and private.seen()
        with Sandbox(server) as native:
            start_servers(vmless_mayfly, native.id)
            about = server.get(f"{native.path}/ports/{WEB}").json
            assert about["public"] and about["url"] == f"http://3000-{native.id}.boxes.example.org/"
            assert site.seen("/", {TOKEN: None, "Host": about["host"]})

        server.write_policy(GRANT)
        server.reload()
        assert site.fetch("/", {TOKEN: None}).status == 403 and site.seen()
        assert server.post("/sandboxes", {"network": {"allowPublicTraffic": True}}).status == 403


@pytest.mark.long
@pytest.mark.no_vm
def test_a_stream_ends_with_its_grant_and_tokens_outlast_the_server(vmless_mayfly):
    with vmless_server(vmless_mayfly, PUBLIC) as server:
        site = Site(server)
        with site.open("/websocket", {**WEBSOCKET, TOKEN: "none"}) as stream:
            assert read_head(stream).startswith("HTTP/1.1 101 ")
            server.write_policy(GRANT)
            server.reload()
            assert read_all(stream) == b"first"
        with site.open("/websocket", WEBSOCKET) as stream:
            assert read_head(stream).startswith("HTTP/1.1 101 ")
            server.restart()
        assert site.seen()


@pytest.mark.no_vm
def test_open_connections_are_charged_to_the_key(vmless_mayfly):
    with vmless_server(vmless_mayfly, GRANT, "--max-connections", 8) as server:
        site = Site(server)
        with contextlib.ExitStack() as stack:
            heads = [read_head(stack.enter_context(site.open("/websocket", WEBSOCKET)))
                     for _ in range(10)]
            statuses = [head.split()[1] for head in heads]
            assert statuses[-1] == "429" and 6 <= statuses.count("101") <= 8
        wait_until(lambda: site.fetch().status == 200)


@pytest.mark.no_vm
def test_over_tls(vmless_mayfly):
    subprocess.run(["openssl", "req", "-x509", "-newkey", "ec",
                    "-pkeyopt", "ec_paramgen_curve:P-256",
                    "-nodes", "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1",
                    "-keyout", "key", "-out", "crt"], cwd=vmless_mayfly.cwd, check=True,
                   capture_output=True)
    context = ssl.create_default_context(cafile=vmless_mayfly.cwd / "crt")
    with vmless_server(vmless_mayfly, GRANT, "--tls-cert", "crt", "--tls-key", "key",
                       "--client-timeout", "3s", tls=context) as server:
        site = Site(server)
        assert_websocket_works(site)
        response = site.fetch(f"/?mayfly_token={site.token}", {"Sec-Fetch-Mode": "navigate"})
        assert response.headers["Set-Cookie"].endswith("SameSite=None; Secure; Partitioned")

        # The server is left with bytes for clients that will never read them.
        with contextlib.ExitStack() as stack:
            stalled = [stack.enter_context(site.open("/flood", WEBSOCKET)) for _ in range(4)]
            wait_until(lambda: (sent := site.seen()["state"]["sent"]) and not time.sleep(1)
                       and sent == site.seen()["state"]["sent"])
            for connection in stalled:
                connection.shutdown(socket.SHUT_WR)
            wait_until(lambda: server.metric("mayfly_connections") < 3)


@pytest.mark.long
def test_each_protocol_by_name_and_by_headers(mayfly):
    with Server(mayfly, GRANT, "--pool", 0) as server:
        site = Site(server)
        for port in WEB, WEB_ON_IPV6:
            for naming in {"Host": site.host(port)}, site.naming_headers(port):
                site.headers = {TOKEN: site.token, **naming}
                assert site.seen("/page")["line"] == "GET /page HTTP/1.1"
                assert_websocket_works(site)
                assert_events_work(site)
                wait_until(lambda: site.seen()["state"]["open"] == 0)
        site.box.__exit__()


@pytest.mark.long
@pytest.mark.parametrize("idle", [True, False], ids=["idle", "autoResume"])
def test_a_request_wakes_a_sandbox(fresh_mayfly, idle):
    def state():
        return server.get(site.box.path).json["state"]

    def await_pause():
        if not idle:
            assert server.post(f"{site.box.path}/timeout", {"timeout": 0}).status == 204
        wait_until(lambda: state() == "paused")

    sessions = {**GRANT["sessions"], "snapshots": {}, **({"idle": "2s"} if idle else {})}
    order = {} if idle else {"autoPause": True, "autoResume": {"enabled": True}}
    with shared_server(fresh_mayfly, {"sessions": sessions}) as server:
        site = Site(server, metadata={"mayfly.memory": "128M", "mayfly.disk": "32M"}, **order)
        site.seen()
        await_pause()
        assert site.fetch("/", {TOKEN: "wrong"}).status == 403
        assert site.fetch("/", {"Host": site.host(ECHO)}).status == 403
        assert state() == "paused"
        with ThreadPoolExecutor(8) as threads:
            assert set(threads.map(lambda _: site.fetch().status, range(8))) == {200}

        await_pause()
        with site.open("/websocket", WEBSOCKET) as connection:
            assert read_head(connection).startswith("HTTP/1.1 101 ")
            time.sleep(5)
            assert state() == "running"
            connection.sendall(b"later")
            assert read_exactly(connection, 10) == b"firstlater"
        if idle:
            await_pause()
            assert server.post(f"{site.box.path}/pause").status == 204
            assert site.fetch().status == 502 and state() == "paused"
        site.box.__exit__()


@pytest.mark.long
def test_a_thousand_websockets_at_once(mayfly):
    allow_many_descriptors()
    with Server(mayfly, GRANT, "--pool", 0) as server, contextlib.ExitStack() as stack:
        site = Site(server)
        connections = [stack.enter_context(site.open("/websocket", WEBSOCKET)) for _ in range(1000)]
        for number, connection in enumerate(connections):
            assert read_head(connection).startswith("HTTP/1.1 101 ")
            connection.sendall(b"%4d" % number)
        assert [int(read_exactly(each, 9)[5:]) for each in connections] == list(range(1000))
        assert site.seen()["state"]["open"] == 1000
        site.box.__exit__()
        assert {read_all(each) for each in connections} == {b""}
        wait_until(lambda: server.metric("mayfly_connections") < 10)
