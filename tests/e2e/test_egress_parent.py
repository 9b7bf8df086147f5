"""Egress through a company's proxy that speaks TLS or SOCKS."""

import base64
import hashlib
import os
import select
import socket
import socketserver
import struct

import pytest
from egress_guest import governed
from upstreams import BLOCK, Authority, Proxy, Server, Web

pytestmark = pytest.mark.once
LOGIN = "me:p%40ss@"


def relay(near, port):
    """Copies both ways in one thread, as a TLS socket needs, until either side ends."""
    with socket.create_connection(("127.0.0.1", port)) as far:
        while True:
            for source in select.select([near, far], [], [])[0]:
                if not (data := source.recv(65536)):
                    return
                (far if source is near else near).sendall(data)


class TlsProxy(Proxy):
    def do_CONNECT(self):
        self.server.seen.append({"method": "CONNECT", "path": self.path, "headers": self.headers})
        self.close_connection = True
        self.begin()
        relay(self.connection, self.server.target)


class Socks(socketserver.StreamRequestHandler):
    """SOCKS 4a and 5. Whatever host is named, a port leads to its entry in `targets`."""

    def counted(self):
        return self.rfile.read(self.rfile.read(1)[0]).decode()

    def terminated(self):
        return b"".join(iter(lambda: self.rfile.read(1).strip(b"\0"), b"")).decode()

    def handle(self):
        if self.rfile.read(1) == b"\4":
            _, port, _ = struct.unpack("!BHI", self.rfile.read(7))
            login, host = self.terminated(), self.terminated()
            self.wfile.write(b"\0\x5a" + bytes(6))
        else:
            assert "\2" in self.counted()
            self.wfile.write(b"\5\2")
            assert self.rfile.read(1) == b"\1"
            login = f"{self.counted()}:{self.counted()}"
            if login != "me:p@ss":
                return self.wfile.write(b"\1\1")
            self.wfile.write(b"\1\0")
            assert self.rfile.read(4) == b"\5\1\0\3"
            host, port = self.counted(), int.from_bytes(self.rfile.read(2))
            self.wfile.write(b"\5\0\0\3\5proxy\0\1")
        self.server.seen.append((login, host, port))
        relay(self.connection, self.server.targets[port])


@pytest.fixture
def company(tmp_path):
    return Authority(tmp_path / "company.pem")


def run_behind(mayfly, script, **variables):
    host = governed(mayfly)
    host.env.update(MAYFLY_POLICY="", KEY="the-real-key", SSL_CERT_FILE="company.pem", **variables)
    return host.run("--secret", "KEY@api.test", "--allow", "files.test", "--allow",
                    "files.test:8443", "--timeout", "5m", "--", "sh", "-c", script)


def test_an_https_proxy_carries_large_transfers_both_ways(mayfly, company):
    with (Server(Web, company.context("api.test", "files.test")) as web,
          Server(TlsProxy, company.context("proxy.test"), target=web.port) as proxy):
        url = f"https://{LOGIN}proxy.test:{proxy.port}"
        result = run_behind(mayfly, """
            curl -sS 'https://files.test/blocks?3' >big && sha256sum <big
            curl -sS --data-binary @big https://api.test/digest; echo
            curl -sS http://files.test/plain
        """, https_proxy=url, http_proxy=url)
    digest = hashlib.sha256(BLOCK * 3).hexdigest()
    assert result["stdout"].split() == [digest, "-", digest, "ok"], result
    assert [seen["path"] for seen in proxy.seen] == [
        "files.test:443", "api.test:443", "http://files.test/plain"]
    assert {seen["headers"]["Proxy-Authorization"] for seen in proxy.seen} == {
        "Basic " + base64.b64encode(b"me:p@ss").decode()}
    assert web.seen[1]["headers"]["Authorization"] == "Bearer the-real-key"


def test_socks_proxies_get_names_and_no_proxy_may_name_a_port(mayfly, company, tmp_path):
    with (Server(Web, company.context("api.test")) as secure, Server(Web) as plain,
          Server(Socks, targets={443: secure.port, 80: plain.port}) as proxy):
        proxies = {"all_proxy": f"socks5h://{LOGIN}127.0.0.1:{proxy.port}",
                   "http_proxy": f"socks4a://me@127.0.0.1:{proxy.port}"}
        result = run_behind(mayfly, """
            curl -sS https://api.test/ http://files.test/plain; echo
            curl -sS http://files.test:8443/
        """, no_proxy="files.test:8443", **proxies)
    # Dialled directly, the name resolves to loopback, which is refused.
    assert result["stdout"].startswith("okok\n") and "private" in result["stdout"], result
    assert proxy.seen == [("me:p@ss", "api.test", 443), ("me", "files.test", 80)]
    assert plain.seen[0]["path"] == "/plain"
    assert (tmp_path / "lookups").read_text() == "files.test\n"


def test_a_socks_proxy_that_takes_addresses_is_asked_for_no_private_one(mayfly, company):
    with Server(Socks, targets={}) as proxy:
        result = run_behind(mayfly, "curl -sS http://files.test/ https://api.test/",
                            ALL_PROXY=f"socks5://{LOGIN}127.0.0.1:{proxy.port}",
                            http_proxy=f"socks4://127.0.0.1:{proxy.port}")
    assert ["private" in denial["reason"] for denial in result["denials"]] == [True, True], result
    assert not proxy.seen


class Unfinished(Proxy):
    """Answers with no length, and then ends the connection as the path says."""

    def do_GET(self):
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nhalf")
        if self.path.endswith("broken"):
            os.write(self.connection.fileno(), b"this is no TLS record")


def test_a_body_that_an_https_proxy_cuts_off_is_not_taken_for_whole(mayfly, company):
    with Server(Unfinished, company.context("proxy.test")) as proxy:
        result = run_behind(mayfly, """
            for end in whole broken; do
                curl -sf http://files.test/$end >/dev/null && echo $end
            done; :
        """, http_proxy=f"https://proxy.test:{proxy.port}")
    assert result["stdout"] == "whole\n", result


def test_a_proxy_that_is_not_trusted_or_refuses_the_login_is_named(mayfly, company):
    with (Server(TlsProxy, company.context("other.test"), target=0) as impostor,
          Server(Socks, targets={}) as socks):
        result = run_behind(mayfly, "curl -sS http://files.test/ https://api.test/",
                            http_proxy=f"https://{LOGIN}proxy.test:{impostor.port}",
                            https_proxy=f"socks5h://me:hunter2@127.0.0.1:{socks.port}")
    assert "the upstream proxy: TLS failed: hostname mismatch" in result["stdout"]
    assert "the upstream proxy: it refused the user or password" in result["stdout"]
    assert not impostor.seen and "hunter2" not in str(result)
