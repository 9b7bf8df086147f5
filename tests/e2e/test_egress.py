"""What gets through the broker and what does not. One guest serves most of these."""

import base64
import hashlib
import socket
import subprocess
from types import SimpleNamespace

import pytest
from egress_guest import Guest, denied, governed, request
from harness import Mayfly, process_status
from upstreams import BLOCK, Authority, Database, Git, Server, Web, pinned

TOKEN = "the-token-on-the-host"


@pytest.fixture(scope="module")
def world(tmp_path_factory, shared_home):
    folder = tmp_path_factory.mktemp("egress")
    tls = Authority(folder / "ca.pem").context("api.test", "open.test", "git.test")
    basic = "Basic " + base64.b64encode(f"task:{TOKEN}".encode()).decode()
    with (Server(Web) as plain, Server(Web, tls) as secure, Server(Database) as database,
          Server(Git, tls, root=str(folder), authorization=basic) as git, socket.socket() as deaf):
        deaf.bind(("127.0.0.1", 0))
        trusted = {"ca_file": "ca.pem"}
        # An emulated client takes seconds to read a system's roots.
        env = {"TOKEN": TOKEN, "SSL_CERT_FILE": str(Authority(folder / "usual.pem").path)}
        mayfly = governed(Mayfly(shared_home, folder), env, secrets={
            "api": {"from_env": "TOKEN"}, "git": {"from_env": "TOKEN", "basic_user": "task"},
        }, egress=[
            pinned("web.test", plain), pinned("*.wild.test", plain),
            pinned("narrow.test", plain, methods=["GET"], paths=["/v1/*"]),
            pinned("open.test", secure, **trusted),
            pinned("api.test", secure, paths=["/v1/*"], secret="api", guest_port=8443, **trusted),
            pinned("api.test", secure, paths=["/public/*"], **trusted),
            pinned("git.test", git, secret="git", **trusted),
            pinned("db.test", database, guest_port=5432),
            pinned("down.test", SimpleNamespace(port=deaf.getsockname()[1])),
            *({"host": host, "port": plain.port} for host in ("rebound.test", "127.0.0.1")),
        ])
        with Guest(mayfly) as guest:
            yield SimpleNamespace(
                folder=folder, guest=guest, plain=plain, secure=secure, git=git,
                web=f"web.test:{plain.port}", narrow=f"narrow.test:{plain.port}",
                api=f"api.test:{secure.port}", open=f"open.test:{secure.port}",
                down=f"down.test:{deaf.getsockname()[1]}")


@pytest.fixture
def guest(world):
    for server in world.plain, world.secure:
        server.seen.clear()
    return world.guest


@pytest.mark.long_on_kvm
def test_curl(world, guest):
    urls = f"http://{world.web}/a https://{world.open}/b https://{world.api}/v1/c"
    assert guest.sh(f"curl -sS {urls}") == "okokok"
    assert [seen["headers"]["Authorization"] for seen in world.secure.seen] == [
        None, f"Bearer {TOKEN}"]
    assert guest.sh("ls /sys/class/net") == "lo\n"


@pytest.mark.long_on_kvm
def test_urllib(world, guest):
    for url in f"http://{world.web}/a", f"https://{world.open}/b", f"https://{world.api}/v1/c":
        code = f"__import__('urllib.request').request.urlopen({url!r}).read().decode()"
        assert guest.eval(code) == "ok"
    assert world.secure.seen[-1]["headers"]["Authorization"] == f"Bearer {TOKEN}"


@pytest.mark.long_on_kvm
def test_git_clones_and_pushes_with_a_credential_that_it_lacks(world, guest):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@localhost", "-C", world.folder]
    for words in ("init -q -b main first", "-C first commit -q --allow-empty -m First",
                  "clone -q --bare first project.git"):
        subprocess.run([*git, *words.split()], check=True)
    assert guest.sh(f"""set -e; git clone -q https://git.test:{world.git.port}/project.git
        cd project; git -c user.name=A -c user.email=a@localhost commit -q --allow-empty -m Second
        git push -q""") == ""
    log = subprocess.check_output([*git, "-C", "project.git", "log", "--format=%s"], text=True)
    assert log.split() == ["Second", "First"]


def test_a_forwarded_port_carries_tcp_and_keeps_half_close(guest):
    for host in "db.test", "localhost":
        guest.start("", address=(host, 5432))
        assert guest.more("hello ") == "hello "
        assert guest.more(text="query", end=True) == "QUERY"
    assert guest.event(method="TCP")["rule"] == "egress[7]"


@pytest.mark.long_on_kvm
def test_an_event_stream_is_not_buffered(world, guest):
    guest.start(request("/v1/events?3", world.api), world.api, "api.test")
    for number in range(3):
        world.secure.go_on.release()
        assert f"data: {number}\n\n" in (text := guest.more(f"data: {number}\n\n"))
    assert (text + guest.more()).endswith("\r\n0\r\n\r\n")


@pytest.mark.long_on_kvm
def test_a_reader_that_stalls_holds_the_upstream_back(world, guest):
    guest.get(f"https://{world.api}/v1/warm")
    before = guest.broker_peak()
    guest.start(request("/v1/blocks?256", world.api), world.api, "api.test")
    assert guest.more("\r\n\r\n").startswith("HTTP/1.1 200")
    assert guest.sh(f"curl -sS http://{world.web}/blocks?2 | md5sum").split()[0] == (
        hashlib.md5(2 * BLOCK).hexdigest())
    assert guest.broker_peak() - before < 4 << 20
    guest.eval("held.clear()")
    number = guest.event(path="/v1/blocks")["request"]
    assert guest.event(event="egress_end", request=number)["received"] < 32 << 20


@pytest.mark.long
def test_256_mb_arrive_whole_in_flat_memory(world, guest):
    guest.get(f"https://{world.api}/v1/warm")
    before = guest.broker_peak()
    whole = hashlib.md5()
    for _ in range(256):
        whole.update(BLOCK)
    for url in f"http://{world.web}", f"https://{world.api}/v1":
        printed = guest.eval(f"sh('curl -sS {url}/blocks?256 | md5sum')", patience=1200)
        assert printed.split()[0] == whole.hexdigest()
    assert guest.broker_peak() - before < 4 << 20


@pytest.mark.once
def test_uploads(world, guest):
    digest = guest.sh("head -c 2000000 /dev/urandom | tee upload | sha256sum").split()[0]
    assert guest.sh(f"curl -sS --http1.1 -T upload https://{world.api}/v1/digest") == digest
    assert guest.sh(f"curl -sS -T - http://{world.web}/digest <upload") == digest
    assert world.secure.seen[0]["headers"]["Expect"] == "100-continue"
    assert world.plain.seen[0]["headers"]["Transfer-Encoding"] == "chunked"


@pytest.mark.once
def test_a_connection_is_kept_and_each_request_on_it_is_judged(world, guest):
    before = world.secure.connections
    texts = [f"{line} HTTP/1.1\r\nHost: {world.api}\r\n\r\n"
             for line in ("HEAD /v1/a", "GET /v1/b", "GET /public/c", "GET /admin")]
    answers = guest.send("".join(texts), world.api, "api.test").split("HTTP/1.1 ")[1:]
    assert [answer[:3] for answer in answers] == ["200", "200", "200", "403"]
    assert [bool(seen["headers"]["Authorization"]) for seen in world.secure.seen] == [1, 1, 0]
    assert world.secure.connections == before + 2


@pytest.mark.once
def test_more_clients_than_lanes_wait_their_turn(world, guest):
    answers = guest.crowd(request(f"http://{world.web}/", world.web), 260)
    assert [answer[-2:] for answer in answers] == ["ok"] * 260


@pytest.mark.once
def test_a_websocket(world, guest):
    guest.start(f"GET /v1/socket HTTP/1.1\r\nHost: {world.api}\r\nConnection: Upgrade\r\n"
                "Upgrade: websocket\r\n\r\n", world.api, "api.test")
    assert guest.more("\r\n\r\n").startswith("HTTP/1.1 101 ")
    assert guest.more(text="ping\n") == "PING\n"


@pytest.mark.once
def test_a_client_that_ignores_the_proxy_meets_the_same_rules(world, guest):
    direct = {"name": "api.test", "address": ("api.test", 8443)}
    assert guest.send(request("/v1/a", world.api), **direct).endswith("ok")
    assert denied(guest.send(request("/admin", world.api), **direct), "path")
    assert [seen["headers"]["Authorization"] for seen in world.secure.seen] == [f"Bearer {TOKEN}"]
    assert "Refused" in guest.send("", address=("127.0.0.1", world.plain.port))


@pytest.mark.once
def test_an_upstream_that_fails_is_not_taken_for_one_that_finished(world, guest):
    answer = guest.get(f"http://{world.down}/")
    assert answer.startswith("HTTP/1.1 502 ") and "Connection refused" in answer
    assert guest.get(f"http://{world.web}/cut").endswith("\r\n4\r\nhalf\r\n")


@pytest.mark.once
def test_a_denial_says_why_and_every_request_is_on_record(world, guest):
    for url, method, reason in [
        ("http://other.test/", "GET", "no rule allows this host"),
        ("https://other.test/", "GET", "no rule allows this host"),
        ("http://web.test/", "GET", "no rule allows this port"),
        (f"http://{world.narrow}/v1/x", "DELETE", "no rule allows this method"),
        (f"https://{world.api}/v2/x", "GET", "no rule allows this path"),
    ]:
        assert denied(guest.get(url, method), reason), url
    assert world.plain.seen == world.secure.seen == []
    assert guest.event(method="DELETE", path="/v1/x", verdict="deny")["target"] == world.narrow
    guest.get(f"https://{world.api}/v1/recorded?key=private")
    event = guest.event(path="/v1/recorded", verdict="allow", rule="egress[4]", secret="api")
    end = guest.event(event="egress_end", request=event["request"], id=event["id"])
    assert (end["status"], end["address"]) == (200, "127.0.0.1")
    assert end["sent"] > len("GET /v1/recorded") and end["received"] > len("HTTP/1.1 200 OK")
    assert "key=private" not in guest.log.read_text()

    whole_path = "/v1/".ljust(2048, "x")
    guest.get(f"https://{world.api}{whole_path}")
    assert "cut" not in guest.event(verdict="allow", path=whole_path)
    long_path = whole_path + "x"
    guest.get(f"https://{world.api}{long_path}")
    guest.event(verdict="allow", cut={"path": {
        "size": len(long_path), "sha256": hashlib.sha256(long_path.encode()).hexdigest()}})


@pytest.mark.once
def test_the_target_the_server_name_and_host_must_agree(world, guest):
    assert denied(guest.send(request("/v1/a", world.open), world.api, "api.test"), "Host header")
    assert denied(guest.send(request(f"http://{world.web}/", world.narrow)), "Host header")
    text = request(f"https://{world.open}/v1/a", world.open)
    assert denied(guest.send(text, world.api, "api.test"), "CONNECT target")
    assert denied(guest.send(request("/", world.narrow), world.web), "Host header")
    for target in world.api, world.open:
        assert guest.send(request("/v1/a", target), target, "other.test").startswith("[SSL")
        guest.event(target=target, reason="the TLS server name is not the CONNECT target")
    assert world.plain.seen == world.secure.seen == []


@pytest.mark.once
def test_names_have_one_form_and_match_on_label_boundaries(world, guest):
    port = world.plain.port
    for host in "WEB.Test.", "a.wild.test", "a.b.wild.test":
        assert guest.get(f"http://{host}:{port}/").endswith("ok")
    assert world.plain.seen[0]["headers"]["Host"] == world.web
    for host in "wild.test", "awild.test", "a.web.test", "web.test.other.test":
        assert denied(guest.get(f"http://{host}:{port}/"), "host"), host
    for host in "other.test\0.wild.test", "a%00.wild.test", "web.test..", "other.test@web.test":
        assert guest.get(f"http://{host}:{port}/").startswith("HTTP/1.1 400 "), host
        assert "HTTP/1.1 400 " in guest.send("", f"{host}:{port}"), host
    assert len(world.plain.seen) == 3


@pytest.mark.once
def test_only_an_allowed_name_is_resolved_once_and_its_address_is_checked(world, guest):
    port, before = world.plain.port, world.plain.connections
    assert denied(guest.get("http://stolen-data.other.test/"), "host")
    assert denied(guest.get(f"http://rebound.test:{port}/"), "private")
    for host in "127.0.0.1", "2130706433", "0x7f.1", "0177.0.0.1":
        assert denied(guest.get(f"http://{host}:{port}/"), "private"), host
    assert (world.folder / "lookups").read_text() == "rebound.test\n"
    assert world.plain.connections == before


@pytest.mark.once
def test_the_path_that_was_matched_is_the_one_sent(world, guest):
    for path in "/v1/../admin", "/v1/%2e%2E/admin", "/v1/..%2fadmin", "/v1/..;/admin", "/a?/v1/":
        assert denied(guest.get(f"http://{world.narrow}{path}"), "path"), path
    guest.get(f"http://{world.narrow}/admin/../%761/./a?b=/../%2f", "GET",
              "X-HTTP-Method-Override: DELETE", "x_http_method.override: DELETE",
              "Transfer_Encoding: chunked", "X_Mine: kept")
    [seen] = world.plain.seen
    assert seen["path"] == "/v1/a?b=/../%2f"
    assert seen["headers"].keys() == ["Host", "X_Mine"]


@pytest.mark.once
def test_ambiguous_framing_is_refused(world, guest):
    chunked = "Transfer-Encoding: chunked"
    for headers in (["Content-Length: 5"] * 2, ["Content-Length: 5", chunked], [chunked] * 2,
                    ["Content-Length: +5"], ["Content-Length : 5"], [f"Host: {world.web}"],
                    ["Transfer-Encoding: gzip, chunked"], ["A: " + "b" * 100000]):
        answer = guest.get(f"http://{world.web}/", "POST", *headers, body="0\r\n\r\n")
        assert answer.startswith("HTTP/1.1 400 "), headers[0][:40]
    assert world.plain.seen == []


@pytest.mark.once
def test_a_trailer_cannot_turn_a_body_into_a_request(world, guest):
    hidden = request("/admin", world.narrow)
    body = f"{len(hidden):x}\r\n{hidden}\r\n0\r\nTransfer-Encoding: other\r\n\r\n"
    guest.get(f"http://{world.web}/", "POST", "Transfer-Encoding: chunked", body=body)
    assert [(seen["path"], seen["body"]) for seen in world.plain.seen] == [("/", hidden.encode())]


@pytest.mark.once
def test_a_redirect_meets_the_policy_again(world, guest):
    redirect = f"curl -sSL https://{world.api}/v1/redirect?"
    assert guest.sh(f"{redirect}https://{world.open}/elsewhere") == "ok"
    assert world.secure.seen[-1]["headers"]["Authorization"] is None
    assert guest.sh(f"{redirect}http://other.test/") == "mayfly: denied: no rule allows this host\n"


@pytest.mark.once
def test_clients_are_told_of_the_proxy_and_its_ca(guest):
    env = guest.eval("dict(os.environ)")
    assert len({env[name] for name in "http_proxy https_proxy HTTP_PROXY HTTPS_PROXY".split()}) == 1
    [bundle] = {env[name] for name in """SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT
                                         GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS""".split()}
    assert "PRIVATE" not in guest.sh(f"cat {bundle}")
    assert "localhost" in env["NO_PROXY"] == env["no_proxy"] and env["NODE_USE_ENV_PROXY"] == "1"


@pytest.mark.once
def test_tls_is_ended_only_for_a_rule_that_needs_it(world, guest):
    for target, own in (world.open, False), (world.api, True):
        name = target.partition(":")[0]
        certificate = guest.eval(f"dial({target!r}, {name!r}).getpeercert(True).hex()")
        assert (b"mayfly task" in bytes.fromhex(certificate)) == own


@pytest.mark.once
def test_the_broker_is_jailed(guest):
    guest.eval("0")
    status = process_status(guest.child("mayfly-broker"))
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapEff"], 16)) == ("2", "1", 0)
    assert status["Uid"].split()[0] != "0" and len(status["NSpid"].split()) > 1
