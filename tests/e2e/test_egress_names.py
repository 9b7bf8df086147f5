"""Egress for programs that know of no proxy: the guest's resolver, and connections by name."""

import socketserver
import struct

import pytest
from egress_guest import Guest, governed, request
from harness import Mayfly
from upstreams import Authority, Server, Web, pinned

pytestmark = pytest.mark.once

RESOLVER = ("198.18.0.1", 53)
# Reserved for documentation. The rules pin them to loopback, so nothing is sent to them.
FOUR, SIX = "192.0.2.7", "2001:db8::7"


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(self.server.greeting)
        while data := self.request.recv(65536):
            self.server.seen.append(data)
            self.request.sendall(data)


def query(name, kind=1, number=7):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack(">6H", number, 0x100, 1, 0, 0, 0) + labels + struct.pack(">BHH", 0, kind, 1)


@pytest.fixture(scope="module")
def guest(shared_home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    tls = Authority(folder / "company.pem").context("api.test", "plain.test")
    with (Server(Web) as web, Server(Web, tls) as secure, Server(Echo, greeting=b"") as echo,
          Server(Echo, greeting=b"220 hello\r\n") as greeter):
        rules = [pinned("api.test", secure, secret="s", ca_file="company.pem"),
                 pinned("plain.test", secure, ca_file="company.pem"), pinned("*.wild.test", web),
                 pinned("db.test", echo), pinned("db.test", greeter), pinned(FOUR, greeter),
                 pinned(SIX, greeter), pinned("mapped.test", greeter, guest_port=2525),
                 {"host": "site.test", "address": "127.0.0.1"}]
        policy = governed(Mayfly(shared_home, folder), {"TOKEN": "the-secret"}, egress=rules,
                          secrets={"s": {"from_env": "TOKEN"}})
        with Guest(policy) as made:
            vars(made).update(web=web, secure=secure, echo=echo, greeter=greeter, policy=policy)
            yield made
        assert (folder / "lookups").read_text() == ""


def denials(guest, target):
    return [(event["method"], event["reason"]) for event in guest.policy.events("egress")
            if event["verdict"] == "deny" and event["target"] == target]


def test_a_wildcard_resolves_and_connects_on_its_port(guest):
    for name in "a.wild.test", "B.c.Wild.test.":
        text = request("/", f"{name}:{guest.web.port}")
        assert guest.send(text, address=(name, guest.web.port)).endswith("\r\n\r\nok")
    first, second = guest.eval("[socket.gethostbyname(f'{x}.wild.test') for x in 'ab']")
    assert first != second and first.startswith("198.18.")
    assert guest.eval(f"socket.gethostbyaddr({first!r})[0]") == "a.wild.test"


@pytest.mark.parametrize("host", ["db.test", FOUR, SIX])
def test_a_server_may_speak_first(guest, host):
    guest.start("", address=(host, guest.greeter.port))
    assert guest.more("\n") == "220 hello\r\n"
    assert guest.more(text="QUIT", end=True) == "QUIT"


@pytest.mark.parametrize("text", ["\0\0\0\x08\x04\xd2\x16/", "PING\r\n", "no line end"])
def test_a_client_may_speak_any_protocol(guest, text):
    guest.start(text, address=("db.test", guest.echo.port))
    assert guest.more(text) == text


def test_a_guest_port_is_at_localhost_and_under_its_name(guest):
    for host in "localhost", "mapped.test":
        guest.start("", address=(host, 2525))
        assert guest.more("\n") == "220 hello\r\n"


def test_another_name_fails_and_is_one_denial(guest):
    assert "Name or service not known" in guest.eval("socket.getaddrinfo('other.test', 80)")
    guest.event(target="other.test")
    assert denials(guest, "other.test") == [("DNS", "no rule allows this host")]


def test_another_port_is_reset_and_is_a_denial(guest):
    assert "ConnectionResetError" in guest.send("", address=("db.test", 22))
    guest.event(target="db.test:22")
    assert denials(guest, "db.test:22") == [("TCP", "no rule allows this port")]


def test_a_granted_host_is_no_way_to_another_site_on_its_server(guest):
    address = "a.wild.test", guest.web.port
    before = len(guest.web.seen), len(guest.secure.seen)
    for start in "", "\r\n":
        assert " 403 " in guest.send(start + request("/", "other.test"), address=address)
    assert "Error" in guest.send("x", name="other.test", address=("plain.test", guest.secure.port))
    assert (len(guest.web.seen), len(guest.secure.seen)) == before

    guest.start("GE", address=("db.test", guest.echo.port))
    assert guest.more("GE") == "GE"
    guest.start("GE", address=address)
    guest.eval("__import__('time').sleep(2)")
    assert "200" not in guest.more(text=request("/", "other.test")[2:])
    assert len(guest.web.seen) == before[0]


@pytest.mark.parametrize("text", ["GET /\r\nHost: other.test\r\n\r\n", "\0\1\r\n\r\n",
                                  "GET\x1c/\x1cHTTP/1.1\r\nHost: other.test\r\n\r\n"])
def test_port_80_takes_only_what_the_broker_can_parse(guest, text):
    assert guest.send(text, address=("site.test", 80))[:11] == "HTTP/1.1 40"


def test_a_name_that_is_retried_does_not_use_up_the_denials(guest):
    replies = guest.ask("tcp", RESOLVER, [query("retried.test")] * 300)
    assert {bytes.fromhex(reply)[3] & 15 for reply in replies} == {3}
    guest.eval("socket.gethostbyname('last.test')")
    guest.event(target="last.test")
    assert 1 <= len(denials(guest, "retried.test")) <= 205


def test_tls_is_trusted_with_no_variable(guest):
    urls = " ".join(f"https://{host}.test:{guest.secure.port}/" for host in ("api", "plain"))
    assert guest.sh(f"sudo -u user env -i curl -sS {urls}") == "okok"
    assert [seen["headers"]["Authorization"] for seen in guest.secure.seen[-2:]] == [
        "Bearer the-secret", None]


def test_the_guests_own_servers_are_as_with_no_grant(guest):
    """One listens on every address, at a granted port's number. Another has port 53."""
    port = guest.web.port
    guest.eval(f"own.append(socket.create_server(('', {port})))")
    guest.eval("own.append(socket.socket(type=socket.SOCK_DGRAM)) or own[1].bind(('', 53))")
    guest.sh("echo '127.0.0.9 added.test' >>/etc/hosts")
    assert guest.send(request("/", "d.wild.test"), address=("d.wild.test", port)).endswith("ok")

    def heard():
        return guest.eval("read(own[0].accept()[0], '\\r\\n\\r\\n')")

    for host in "mayfly", "localhost", "app.localhost", "0.0.0.0", "127.0.0.2", "added.test":
        guest.start("direct\r\n\r\n", address=(host, port))
        assert heard() == "direct\r\n\r\n"
        guest.start(f"GET http://{host}:{port}/a?b HTTP/1.1\r\nA: b\r\n\r\n")
        assert heard() == "GET /a?b HTTP/1.1\r\nConnection: close\r\nA: b\r\n\r\n"
        guest.start("tunnelled\r\n\r\n", f"{host}:{port}")
        assert heard() == "tunnelled\r\n\r\n"
        assert denials(guest, host) == []


@pytest.mark.parametrize("over", ["udp", "tcp"])
def test_malformed_dns_harms_only_that_query(guest, over):
    good = query("db.test")
    messages = [good[:-5], good[:12] + b"\xc0\x0c\0\1\0\1", good[:2] + b"\x28" + good[3:], good,
                query("db.test", 28), query("_x._tcp.db.test", 33), query("a/b.test")]
    replies = [bytes.fromhex(reply) for reply in guest.ask(over, RESOLVER, messages)]
    assert [(reply[3] & 15, reply[7]) for reply in replies] == [
        (1, 0), (1, 0), (4, 0), (0, 1), (0, 0), (0, 0), (3, 0)]
