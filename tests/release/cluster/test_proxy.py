"""The proxy's own files in nginx, before stand-ins for nodes. That covers what a real node on the
qemu engine cannot be made to do: keep snapshots, or break off at a chosen moment."""

import contextlib
import http.client
import io
import json
import shutil
import ssl
import subprocess
import threading
import urllib.parse

import network
import pytest
import registries
from cluster import MAYFLY, Endpoint
from e2b_api import STREAM, read_message
from harness import PATIENCE, Mayfly, wait_until
from network import WORK
from nomad import DEPLOY
from ports import GRANT, TOKEN, Site, assert_events_work, assert_websocket_works
from server import Server

PORT = 9443
HEX = "0123456789abcdef" * 2


class Request(registries.Request):
    do_DELETE = registries.Request.do_GET

    def do_POST(self):
        """Leaves the body to the test."""
        self.route = self.path.partition("?")[0]
        self.server.seen.append((self.route, None, None))
        self.server.answer(self)

    do_PUT = do_POST

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))


def echo(request):
    body = request.body() if request.command in ("POST", "PUT") else b""
    request.reply(200, {"node": request.server.name, "target": request.path, "size": len(body)})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("proxy")
    shutil.copytree(DEPLOY / "proxy", made / "local")
    (made / "secrets").mkdir()
    network.make_certificate(made / "secrets", "proxy", "IP:127.0.0.1")
    for name in "node", "impostor":
        network.make_certificate(made / "secrets", name, "DNS:mayfly-node")
    return made


@pytest.fixture
def start(folder):
    """Gives the proxy for nodes that are NAME=ANSWER. With None, one refuses connections. A real
    node is given by its address."""
    def stand_in(name, answer):
        stem = folder / "secrets" / ("impostor" if name == "impostor" else "node")
        node = stack.enter_context(registries.scripted(answer, (f"{stem}.crt", f"{stem}.key")))
        node.RequestHandlerClass, node.name = Request, name
        return node

    def start(**answers):
        nodes = {name: stand_in(name, answer) for name, answer in answers.items()
                 if callable(answer)}
        places = {name: nodes[name].address if name in nodes else answer or "127.0.0.1:9"
                  for name, answer in answers.items()}
        lines = {name: f"server {place} max_fails=0;" for name, place in places.items()}
        every = " ".join(lines.values())
        local = folder / "local"
        (local / "listen.conf").write_text(f"listen 127.0.0.1:{PORT} ssl;")
        (local / "nodes.js").write_text(f"export default {json.dumps(sorted(answers))};")
        (local / "nodes.conf").write_text(
            "".join(f"upstream node-{name} {{ {line} }}" for name, line in lines.items())
            + f"upstream any {{ zone any 1m; {every} }}"
            + f"upstream keyed {{ hash $http_idempotency_key consistent; {every} }}")
        with (WORK / "nginx.log").open("w") as log:
            nginx = subprocess.Popen(
                ["nginx", "-e", "stderr", "-p", local, "-c", "nginx.conf", "-g",
                 "load_module /usr/lib/nginx/modules/ngx_http_js_module.so; user root;"],
                stdout=log, stderr=log)
        stack.callback(nginx.wait)
        stack.callback(nginx.terminate)
        wait_until(lambda: nginx.poll() is not None or network.listens("127.0.0.1", PORT))
        proxy = Endpoint(f"127.0.0.1:{PORT}", folder / "secrets/proxy.crt", "key")
        proxy.nodes = nodes
        return proxy

    with contextlib.ExitStack() as stack:
        yield start
    assert "exited on signal" not in (WORK / "nginx.log").read_text()


def test_what_a_node_owns_goes_to_it(start):
    proxy = start(a=echo, b=echo, c=echo)
    box = f"b-{HEX}"
    paths = [f"/sandboxes/{box}/{call}" for call in ("fork", "pause", "snapshots", "connect")] + [
        f"/v2/sandboxes/{box}/connect", f"/v1/runs/{box}/cancel", f"/v1/approvals/{box}/allow",
        f"/v1/sandboxes/{box}/exec"]
    requests = [("POST", path, {}, {"Mayfly-Node": "a"}) for path in paths] + [
        ("DELETE", f"/templates/{box}", None, {}),
        ("DELETE", f"/v1/snapshots/{box}", None, {}),
        ("GET", f"/v1/sandboxes/{box}/files?path=a", None, {}),
        ("POST", "/v1/sandboxes", {"from": box}, {}),
        ("GET", "/v1/audit?task=t", None, {"Mayfly-Node": "b"}),
        ("POST", "/v2/sandboxes", {"templateID": box}, {}),
        ("POST", "/sandboxes", {"templateID": box}, {"Idempotency-Key": "1"}),
        ("GET", "/files?path=a%2F%20b+%26", None, {"E2b-Sandbox-Id": box}),
        ("GET", "/health", None, {"X-Access-Token": box + HEX}),
        ("GET", "/files?signature=x", None, {"Host": f"49983-{box}.example.test:443"}),
        ("GET", "/v1/runs", None, {"Mayfly-Node": "b"})]
    for method, target, body, headers in requests * 3:
        assert proxy.request(method, target, body, headers).json == {
            "node": "b", "target": target, "size": len(json.dumps(body)) if body is not None else 0}
    assert proxy.nodes["a"].seen == proxy.nodes["c"].seen == []


def test_a_guests_port_on_a_real_node(start, folder, tmp_path):
    stem = folder / "secrets/node"
    with Server(Mayfly(tmp_path / "state", tmp_path, MAYFLY), GRANT, "--pool", 0, "--node", "b",
                "--tls-cert", f"{stem}.crt", "--tls-key", f"{stem}.key",
                "--sandbox-domain", "boxes.test") as node:
        proxy = start(a=echo, b=node.address)
        proxy.key, proxy.mayfly = node.key, node.mayfly
        site = Site(proxy, about=proxy.post("/sandboxes", {"timeout": 1200},
                                            headers={"Mayfly-Node": "b"}).json)
        for target in f"/sandboxes/a-{HEX}", "/nodes", "/a%2Fb//../c?d=%26":
            for headers in {}, site.naming_headers():
                assert site.seen(target, headers)["line"] == f"GET {target} HTTP/1.1"
        seen = site.seen("/", {"X-API-KEY": node.key}, "POST", bytes(3 << 20))
        assert seen["fields"]["host"] == site.host()
        assert node.key not in seen["head"] and site.token not in seen["head"]
        assert site.fetch("/", {TOKEN: None}).status == 403
        link = site.fetch(f"/?mayfly_token={site.token}", {TOKEN: None, "Accept": "text/html"})
        assert link.headers["Location"] == f"//{site.host()}/"
        assert site.raw("HTTP/1.1 200 X\r\nX-Accel-Redirect: /nodes\r\n\r\nown").body == b"own"
        for naming in {"Host": site.host()}, site.naming_headers():
            site.headers = {TOKEN: site.token, **naming}
            assert_websocket_works(site)
            assert_events_work(site)
        assert proxy.nodes["a"].seen == []
    assert site.token not in (WORK / "nginx.log").read_text()


def keeper(*names):
    def answer(request):
        if request.route != "/snapshots":
            return echo(request)
        assert request.headers["Authorization"] == "Bearer key"
        return request.reply(200, [{}] if request.fields["name"] in names else [])

    return answer


def test_a_snapshot_is_found_by_its_name(start):
    odd = "é a&b=%41/+#"
    proxy = start(a=keeper("twice"), b=keeper("mine", odd, "twice"), c=keeper())
    for name in ["mine", odd] * 3:
        assert proxy.post("/sandboxes", {"templateID": name}).json["node"] == "b"
        assert proxy.request("DELETE", "/templates/" + urllib.parse.quote(name)).json["node"] == "b"
    assert proxy.post("/sandboxes", {"templateID": "twice"}).json["code"] == 409
    spread = [proxy.post("/sandboxes", {"templateID": "data"}).json["node"] for _ in range(3)]
    assert sorted(spread) == ["a", "b", "c"]


def test_the_native_api_finds_what_has_a_name(start):
    def holder(*names):
        def answer(request):
            if request.command == "GET" and request.route == "/v1/sandboxes":
                return request.reply(200, {"sandboxes": list(names), "next": None})
            if request.command == "GET" and request.route.count("/") == 3:
                return request.reply(200 if request.route.split("/")[3] in names else 404, {})
            return keeper(*names)(request)

        return answer

    proxy = start(a=holder("twice"), b=holder("mine", "twice"), c=holder())
    for _ in range(3):
        assert proxy.post("/v1/sandboxes/mine/exec", bytes(3 << 20)).json == {
            "node": "b", "target": "/v1/sandboxes/mine/exec", "size": 3 << 20}
        assert proxy.post("/v1/sandboxes", {"from": "mine"}).json["node"] == "b"
        assert proxy.request("DELETE", "/v1/snapshots/mine").json["node"] == "b"
    assert proxy.post("/v1/sandboxes/twice/exec", {}).refusal == (409, "conflict")
    assert proxy.get("/v1/sandboxes/none").status == 404
    assert proxy.post("/v1/sandboxes", bytes(3 << 20)).json["size"] == 3 << 20
    assert proxy.get("/v1/sandboxes").json == {
        "sandboxes": ["twice", "mine", "twice"], "next": None}
    for target in "/v1/sandboxes?limit=1", "/v1/audit", "/v1/keys":
        assert proxy.get(target).refusal == (400, "bad_request")


def test_whatever_names_a_volume_goes_to_its_node(start):
    def holder(*names):
        def answer(request):
            if request.command != "GET" or request.route.count("/") > 3:
                return echo(request)
            if request.route.endswith("/volumes"):
                return request.reply(200, {"volumes": names} if "v1" in request.route else [*names])
            name = request.fields.get("key_id", "") + request.route.split("/")[-1]
            return request.reply(200 if name in names else 404, {})

        return answer

    proxy = start(a=holder("other"), b=holder("_v", "k_w"), c=holder())
    for method, target, body in 3 * [
            ("POST", "/v1/volumes/_v/import", bytes(3 << 20)),
            ("GET", "/v1/volumes/_v/export", None),
            ("DELETE", "/v1/volumes/_w?key_id=k", None), ("DELETE", f"/volumes/b-{HEX}", None),
            ("PUT", f"/volumecontent/b-{HEX}/file?path=a", b"a"),
            ("POST", "/volumes", {"name": "_v"}), ("POST", "/v1/volumes", {"name": "_v"}),
            ("POST", "/v1/run", {"volumes": ["_v:/v"]}),
            ("POST", "/v1/sandboxes", {"volume": "_v:/v"}),
            ("POST", "/sandboxes", {"volumeMounts": [{"name": "_v", "path": "/v"}]})]:
        reply = proxy.request(method, target, body).json
        assert (reply["node"], reply["target"], reply["size"] > 0) == ("b", target, bool(body))
    assert len({proxy.post("/volumes", {"name": "new"}).json["node"] for _ in range(3)}) == 3
    assert proxy.get("/volumes").json == proxy.get("/v1/volumes").json["volumes"] == [
        "other", "_v", "k_w"]


def test_no_node_is_asked_about_an_image_or_a_body_that_is_not_json(start):
    proxy = start(a=echo)
    pinned = f"a@sha256:{HEX * 2}"
    for body in {}, {"templateID": "base"}, {"templateID": pinned}, b"{", b"null", b"":
        assert proxy.post("/sandboxes", body).status == 200
    assert {path for path, _, _ in proxy.nodes["a"].seen} == {"/sandboxes"}
    assert proxy.post("/sandboxes", b" " * 2**20).json["size"] == 2**20
    for body in b" " * (2**20 + 1), iter([b" " * 2**16] * 17):
        assert proxy.post("/sandboxes", body).json["code"] == 413


def test_an_upload_streams_to_the_node_that_signed_it_and_to_no_other(start):
    begun = threading.Event()

    def owner(request):
        if request.route == "/files/signer":
            signed = request.fields == {"path": "a b", "signature": "v1_+"}
            return request.reply(204 if signed else 404)
        first = request.rfile.read(1)
        begun.set()
        return request.reply(200, first + request.rfile.read(1))

    def upload():
        yield b"1"
        assert begun.wait(PATIENCE)
        yield b"2"

    proxy = start(a=lambda request: request.reply(404), b=None, c=owner)
    reply = proxy.post("/files?path=a+b&signature=v1_%2B", upload(), headers={"Content-Length": 2})
    assert reply.body == b"12"
    assert [path for path, _, _ in proxy.nodes["a"].seen] == ["/files/signer"]
    unknown = proxy.get("/files?signature=other")
    assert unknown.status == 502 and "the node b could not be reached" in unknown.json["message"]
    wait_until(lambda: (WORK / "nginx.log").read_text().count('"path":"/files"') == 2)
    assert "v1_" not in (WORK / "nginx.log").read_text()


def hang_up(request):
    request.body()
    request.close_connection = True


@pytest.mark.parametrize("method, path, body, headers", [
    ("POST", "/v1/run", {}, {}), ("POST", "/v1/run", None, {}), ("POST", "/sandboxes", {}, {}),
    ("POST", "/v1/tools/pay", {}, {"Idempotency-Key": "1"}), ("DELETE", "/v1/runs/old", None, {})])
def test_a_request_that_was_sent_is_never_sent_again(start, method, path, body, headers):
    proxy = start(a=hang_up, b=hang_up)
    reply = proxy.request(method, path, body, headers)
    assert (reply.status, reply.headers["Should-Retry"]) == (502, "false")
    assert b"may have run" in reply.body
    assert sum(len(node.seen) for node in proxy.nodes.values()) == 1


def test_an_answer_that_breaks_off_does_not_look_whole(start):
    def cut_short(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
        request.close_connection = True

    with pytest.raises((http.client.IncompleteRead, ssl.SSLEOFError)):
        start(a=cut_short).get("/v1/tools")


def test_new_work_passes_over_a_node_that_is_down_unless_it_has_a_key(start):
    proxy = start(a=None, b=echo)
    for path in ["/v1/run", "/sandboxes"] * 2 + ["/v1/run"]:
        assert proxy.post(path, b"{}" + b" " * 100_000).json["size"] == 100_002
    keyed = [proxy.post("/v1/run", {}, headers={"Idempotency-Key": str(n)}) for n in range(40)]
    assert {reply.status for reply in keyed} == {200, 503}


def test_a_node_without_the_certificate_is_sent_nothing(start):
    proxy = start(impostor=echo)
    assert proxy.post("/v1/run", {}).refusal == (503, "node_unreachable")
    assert proxy.nodes["impostor"].seen == []


@pytest.mark.parametrize("node, native, control, words", [
    ("down", (503, "node_unreachable"), 503, "the node down could not be reached"),
    ("gone", (410, "node_gone"), 404, "the node gone has left the cluster")])
def test_errors_have_the_form_of_their_api(start, node, native, control, words):
    proxy = start(a=echo, down=None)
    box = f"{node}-{HEX}"
    header = {"E2b-Sandbox-Id": box}
    reply = proxy.get(f"/v1/runs/{box}")
    assert reply.refusal == native and words in reply.json["error"]["message"]
    assert reply.headers.get_all("Content-Type") == ["application/json"]
    assert ("Retry-After" in reply.headers) == (node == "down")
    for reply, status, code in (
            (proxy.get(f"/sandboxes/{box}"), control, control),
            (proxy.post("/sandboxes", {"templateID": box}), control, control),
            (proxy.post("/files", b"x" * 3_000_000, headers=header), 502, 502),
            (proxy.post("/filesystem.Filesystem/Stat", {}, headers=header), 502, "unavailable")):
        assert (reply.status, reply.json["code"]) == (status, code)
        assert words in reply.json["message"]
        assert ("was not found" in reply.json["message"]) == (node == "gone")
    reply = proxy.post("/process.Process/Start", b"", headers={**header, **STREAM})
    assert (reply.status, reply.headers["Content-Type"]) == (200, STREAM["Content-Type"])
    assert reply.body[0] == 2, "it must be marked as the stream's last message"
    assert words in read_message(io.BytesIO(reply.body))["error"]["message"]
    assert proxy.nodes["a"].seen == []


def test_a_client_cannot_name_an_address_or_an_inner_route(start):
    proxy = start(a=echo)
    for name in proxy.nodes["a"].address, "a/b", '"', "A":
        assert proxy.get("/healthz", headers={"Mayfly-Node": name}).refusal == (400, "bad_request")
    assert [proxy.get(path).status for path in ("/_node/a/healthz", "/_signer")] == [404, 404]
    assert proxy.nodes["a"].seen == []


def lister(count):
    def answer(request):
        first, limit = int(request.fields.get("nextToken", 0)), int(request.fields["limit"])
        last = min(first + limit, count)
        request.reply(200, [f"{request.server.name}{n}é" for n in range(first, last)],
                      **({"X_Next_Token": last} if last < count else {}))

    return answer


@pytest.mark.parametrize("limit", [1, 2, 3, 100])
def test_pages_hold_each_item_once(start, limit):
    proxy = start(a=lister(3), b=lister(0), c=lister(1), d=lister(4))
    items, cursor = [], ""
    while cursor is not None:
        page = proxy.get(f"/v2/sandboxes?limit={limit}" + (cursor and f"&nextToken={cursor}"))
        assert 0 < len(page.json) <= limit
        items += page.json
        cursor = page.headers["X-Next-Token"]
    assert items == [f"{item}é" for item in "a0 a1 a2 c0 d0 d1 d2 d3".split()]
    assert proxy.get("/v2/sandboxes?nextToken=%0A").json["code"] == 400


def test_a_listing_is_whole_or_refused(start):
    reply = start(a=lambda request: request.reply(200, {"runs": [1]}), b=None).get("/v1/runs")
    assert reply.refusal == (503, "node_unreachable") and b"the node b" in reply.body


def test_one_address_cannot_flood_every_node(start):
    connection = start(a=echo).connect()

    def is_refused():
        connection.request("GET", "/v2/sandboxes?nextToken=bad")
        return json.load(connection.getresponse())["code"] == 429

    wait_until(lambda: any(is_refused() for _ in range(500)))
