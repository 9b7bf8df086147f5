"""Secrets reach their upstreams and nothing else."""

import base64
import contextlib
import gzip
import hashlib
import json
import os
import secrets
import socket
import time
import urllib.parse
import zlib
from pathlib import Path
from types import SimpleNamespace

import jwt
import pytest
from egress_guest import Guest, denied, governed, request
from harness import Mayfly, assert_refused, descendants, is_running, wait_until
from policies import ENGINE, assert_denied, tool
from server import Server as MayflyServer
from upstreams import BLOCK, Authority, Server, Web, offline, pinned

# Made afresh, so that no file holds it. URLs and JSON escape its end.
CANARY = secrets.token_hex(12) + '/+"z'
BASIC = base64.b64encode(f"task:{CANARY}".encode()).decode()
MINT = """#!/bin/sh
[ ! -e broken ] || { echo minted-in-vain; echo minted-in-vain >&2; exit 3; }
{ cat; echo; } >>asked; echo "minted-$(wc -l <asked)"
"""
MINT_WITH_DAEMONS = """
sleep 600 & echo $! >>daemons
setsid sleep 600 & echo $! >>daemons
(trap '' TERM HUP; setsid sleep 600 & echo $! >>daemons)
echo minted
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    authority = Authority(folder / "ca.pem")
    with (Server(Web, authority.context("api.test")) as api, Server(Web) as plain,
          Server(Web, Authority(folder / "rogue.pem").context("api.test")) as rogue):
        def rule(secret, server=api, host="api.test", **more):
            return pinned(host, server, secret=secret, ca_file=str(authority.path), **more)

        yield SimpleNamespace(api=api, plain=plain, rogue=rogue, rule=rule, ca=authority.path,
                              url=f"https://api.test:{api.port}")


@pytest.fixture(scope="module")
def world(tmp_path_factory, shared_home, servers):
    """A guest in which the first segment of a path chooses the secret."""
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "token.txt").write_bytes(b"\xef\xbb\xbffrom-a-file\r\n")
    (folder / "wide.txt").write_text(" from-powershell\r\n", "utf-16")
    (folder / "mint").write_text(MINT)
    (folder / "mint").chmod(0o755)
    sources = {
        "env": {"from_env": "TOKEN", "guest_env": "API_TOKEN"},
        "basic": {"from_env": "TOKEN", "basic_user": "task"},
        "file": {"from_file": "token.txt", "header": "X-Api-Key"},
        "wide": {"from_file": "wide.txt"},
        "account": {"from_env": "ACCOUNT"},
        "login": {"from_env": "LOGIN"},
        "brief": {"from_command": ["./mint"], "ttl": "1ms", "format": "Token {}"},
    }
    env = {"TOKEN": CANARY, "ACCOUNT": "\ufeff acct\u00a0\r\n", "LOGIN": "acct:PASSWORD"}
    mayfly = governed(Mayfly(shared_home, folder), env, secrets=sources, egress=[
        *(servers.rule(name, paths=[f"/{name}/*"]) for name in sources),
        servers.rule("env", servers.plain), servers.rule("env", servers.rogue),
        servers.rule("env", host="misnamed.test"),
    ], audit={"output": "full"})
    with Guest(mayfly, "--memory", "128M", "--disk", "16M", "--label", "team=a") as guest:
        yield SimpleNamespace(guest=guest, mayfly=mayfly, folder=folder)
    assert CANARY[:24] not in mayfly.log.read_text() + guest.stderr


def last_header(server, name="Authorization"):
    return server.seen[-1]["headers"].get_all(name)


@pytest.mark.once
def test_the_header_is_set_by_rule_and_nothing_is_substituted(world, servers):
    placeholder = world.guest.eval("os.environ['API_TOKEN']")
    world.guest.get(f"{servers.url}/env/{placeholder}", "POST", "Authorization: mine",
                    "authorization: too", f"X-Other: {placeholder}", "Connection: Authorization",
                    f"Content-Length: {len(placeholder)}", body=placeholder)
    seen = servers.api.seen[-1]
    assert last_header(servers.api) == [f"Bearer {CANARY}"]
    assert seen["path"][5:] == seen["body"].decode() == seen["headers"]["X-Other"] == placeholder
    world.guest.get(f"{servers.url}/basic/")
    assert last_header(servers.api) == [f"Basic {BASIC}"]
    world.guest.get(f"{servers.url}/file/")
    assert last_header(servers.api, "X-Api-Key") == ["from-a-file"]
    assert last_header(servers.api) is None
    for name, value in ("wide", "from-powershell"), ("account", "acct"):
        world.guest.get(f"{servers.url}/{name}/")
        assert last_header(servers.api) == [f"Bearer {value}"]


@pytest.mark.once
def test_a_secret_that_contains_another_is_masked_whole(world, servers):
    masked = f"Bearer {'*' * len('acct:PASSWORD')}"
    answer = world.guest.get(f"{servers.url}/login/echo")
    assert f"X-Echo: {masked}\r\n" in answer and answer.endswith(f"<{masked}>")
    # The first chunk ends inside the longer secret, after the shorter one.
    servers.api.go_on.release()
    assert world.guest.sh(f"curl -sS {servers.url}/login/echo?bytes") == f"<{masked}>"


@pytest.mark.once
def test_a_compressed_response_is_unchanged_or_cut_off(world, servers):
    guest, url = world.guest, f"{servers.url}/env/archive"
    archive = servers.api.archive = gzip.compress(BLOCK[:200000] + bytes(20 << 20), 1)
    for option, part in ("", archive), ("-r 0-999", archive[:1000]):
        digest = guest.sh(f"curl -sS {option} {url} | sha256sum")
        assert digest.split()[0] == hashlib.sha256(part).hexdigest()
    head = guest.sh(f"curl -sS -D- -o /dev/null {url}")
    assert "content-encoding: gzip" in head.lower()
    assert guest.get(url, "GET", "Range: bytes=9000-9999").startswith("HTTP/1.1 502 ")

    before = BLOCK[:70000] + b"A line of text.\n" * 200000
    servers.api.archive = gzip.compress(before + CANARY.encode() + b"\n")
    head = guest.sh(f"curl -s --http1.1 -D- -o /tmp/cut {url}; echo $?")
    assert "HTTP/1.1 200 OK" in head and head.split()[-1] != "0"
    text = zlib.decompressobj(31).decompress(base64.b64decode(guest.sh("base64 /tmp/cut")))
    assert text and before.startswith(text)
    # The length would show how well the secret compresses with a guess at it.
    assert "Content-Length" not in head
    wait_until(lambda: "the compressed response holds a secret" in guest.log.read_text())


@pytest.mark.once
def test_a_secret_goes_only_over_verified_tls(world, servers):
    before = len(servers.api.seen)
    guest, plain = world.guest, f"api.test:{servers.plain.port}"
    assert denied(guest.get(f"http://{plain}/"), "only over https")
    assert denied(guest.send(request("/", plain), plain), "only over https")
    assert denied(guest.get(f"{servers.url}/env/", "TRACE"), "TRACE")
    for host, reason in ((f"api.test:{servers.rogue.port}", "unable to get local issuer"),
                         (f"misnamed.test:{servers.api.port}", "hostname mismatch")):
        answer = guest.get(f"https://{host}/")
        assert answer.startswith("HTTP/1.1 502 ") and reason in answer
    assert servers.plain.seen == servers.rogue.seen == servers.api.seen[before:] == []


@pytest.mark.once
def test_a_secret_cannot_be_fetched_in_ranges(world, servers):
    def fetch(asked, query=""):
        return world.guest.get(f"{servers.url}/env/part?{query}", "GET", f"Range: bytes={asked}")

    whole = f"<Bearer {'*' * len(CANARY)}>"
    for first, last in (0, 9), (10, 10), (20, len(whole) - 1):
        head, _, body = fetch(f"{first}-{last}").partition("\r\n\r\n")
        assert head.startswith("HTTP/1.1 206 ") and body == whole[first:last + 1]
        assert f"Content-Range: bytes {first}-{last}/{len(whole)}\r\n" in head
    assert fetch(f"{len(whole)}-").startswith("HTTP/1.1 416 ")
    assert fetch("8-9,10-11").endswith(whole)
    assert fetch("8-9", query="8-9").startswith("HTTP/1.1 502 ")


@pytest.mark.once
def test_a_websocket_frame_is_scrubbed_however_it_arrives(world, servers):
    host = servers.url[8:]
    world.guest.start(f"GET /env/frame HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\n"
                      "Upgrade: websocket\r\n\r\n", host, "api.test")
    assert world.guest.more("<Bearer ").endswith("<Bearer ")
    servers.api.go_on.release()
    assert world.guest.more("*" * len(CANARY)) == "*" * len(CANARY)
    world.guest.eval("held.clear()")


@pytest.mark.once
def test_a_secret_that_is_renewed_during_a_response_is_masked_in_it(world, servers):
    host = servers.url[8:]
    world.guest.start(request("/env/log", host), host, "api.test")
    assert world.guest.more("\r\n\r\n").startswith("HTTP/1.1 200 ")
    assert world.guest.sh(f"curl -sS {servers.url}/brief/") == "ok"
    servers.api.go_on.release()
    assert "<Token ********>" in world.guest.more()


@pytest.mark.once
def test_a_command_mints_a_secret_again_when_its_ttl_ends(world, servers):
    values = []
    for _ in range(2):
        time.sleep(0.01)
        world.guest.get(f"{servers.url}/brief/")
        values += last_header(servers.api)
    runs = (world.folder / "asked").read_text().splitlines()
    assert values == [f"Token minted-{len(runs) - 1}", f"Token minted-{len(runs)}"]
    asked = json.loads(runs[0])
    start = world.guest.event(event="start")
    assert (asked["secret"], asked["labels"]) == ("brief", {"team": "a"})
    assert all(asked[key] == start[key] for key in ("id", "caller", "image_digest"))

    (world.folder / "broken").touch()
    time.sleep(0.01)
    before = len(servers.api.seen)
    answer = world.guest.get(f"{servers.url}/brief/")
    assert answer.startswith("HTTP/1.1 502 ") and "could not be renewed" in answer
    assert len(servers.api.seen) == before
    done = world.mayfly("run", "true")
    assert_refused(done, "the secret 'brief'", "exited with 3")
    assert "in-vain" not in answer + done.stderr + world.mayfly.log.read_text()


def writable_memory(pid):
    """The mappings of a process, among which is its guest's memory."""
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if line.split()[1].startswith("rw-") and "kvm-vcpu" not in line:
                yield os.pread(memory.fileno(), end - start, start)


def unnamed_files(pid):
    """Among them is its guest's scratch disk."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).endswith("(deleted)") and "memfd:" not in os.readlink(link):
                yield link.read_bytes()


@pytest.mark.long_on_kvm
def test_an_echoed_secret_is_nowhere_in_the_guest(world, servers):
    guest, url = world.guest, servers.url
    mask = "*" * len(CANARY)
    answers = [guest.get(f"{url}/env/echo?{way}") for way in ("plain", "gzip", "deflate")]
    assert answers[0].endswith(f"<Bearer {mask}>") and f"X-Echo: Bearer {mask}\r\n" in answers[0]
    assert [answer.partition("\r\n\r\n")[2] for answer in answers[1:]] == ["", ""]
    assert last_header(servers.api) == [f"Bearer {CANARY}"]
    assert last_header(servers.api, "Accept-Encoding") == ["identity"]
    answers += [guest.get(f"{url}/env/echo?escaped"), guest.get(f"{url}/basic/echo")]
    assert "*" * len(urllib.parse.quote(CANARY, safe="")) in answers[3]
    assert f"<Basic {'*' * len(BASIC)}>" in answers[4]
    assert guest.get(f"{url}/env/echo?br").startswith("HTTP/1.1 502 ")

    # The upstream stops in the middle of the secret until the guest has what came before it.
    guest.start(request("/env/echo?bytes", url[8:]), url[8:], "api.test")
    assert guest.more("<Bearer \r\n").endswith("<Bearer \r\n")
    servers.api.go_on.release()
    assert mask in guest.more()

    placeholder = guest.eval("os.environ['API_TOKEN']").encode()
    assert guest.sh(f"{{ env; curl -sS {url}/env/echo; }} >kept && sync") == ""
    for pid in guest.process.pid, *descendants(guest.process.pid):
        assert CANARY[:24].encode() not in Path(f"/proc/{pid}/cmdline").read_bytes()
        limits = Path(f"/proc/{pid}/limits").read_text()
        assert limits.partition("Max core file size")[2].split()[0] in ("0", "1")
    assert CANARY[:24] not in guest.log.read_text()

    if ENGINE == "kvm" and os.geteuid() != 0:
        pytest.skip("only root can read the monitor's memory")
    holder = guest.child("mayfly-monitor" if ENGINE == "kvm" else "qemu")
    sought = placeholder, CANARY[:24].encode(), BASIC.encode()
    for parts in writable_memory(holder), unnamed_files(guest.child("mayfly-monitor")):
        assert {text for part in parts for text in sought if text in part} == {placeholder}


@pytest.mark.long_on_kvm
def test_another_task_can_use_neither_the_placeholder_nor_the_ca(world, servers, mayfly):
    """The second task's rule has no secret, though its policy and environment do."""
    placeholder = world.guest.eval("os.environ['API_TOKEN']")
    (mayfly.cwd / "first.pem").write_text(world.guest.sh("cat $SSL_CERT_FILE"))
    second = governed(
        mayfly, {"TOKEN": CANARY}, inputs=["first.pem"],
        secrets={"env": {"from_env": "TOKEN", "guest_env": "API_TOKEN"}},
        egress=[servers.rule("env", paths=["/env/*"]),
                pinned("api.test", servers.api, ca_file=str(servers.ca))])
    servers.api.stored = CANARY  # as the first task might have left it
    result = second.run("--in", "first.pem", "sh", "-c", f"""echo $API_TOKEN
        curl -sS {servers.url}/stored {servers.url}/env/echo \\
            --next -H 'Authorization: {placeholder}' {servers.url}/
        mkdir none; curl -s --cacert first.pem --capath none {servers.url}/env/""")
    own, answers = result["stdout"].split("\n")
    assert own != placeholder and own.startswith("mayfly-placeholder-")
    assert answers == "{0}<Bearer {0}>ok".format("*" * len(CANARY)) and result["exit_code"] == 60
    assert last_header(servers.api) == [placeholder]
    assert CANARY[:24] not in json.dumps(result) + second.log.read_text()


@pytest.mark.smoke
@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.once)])
def test_nothing_outlives_the_task(mayfly, servers, killed):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rule = pinned("db.test", SimpleNamespace(port=listener.getsockname()[1]), guest_port=5432)
        policy = governed(mayfly, egress=[rule, servers.rule("minted")],
                          secrets={"minted": {"from_command": ["sh", "-c", MINT_WITH_DAEMONS]}})
        script = "exec 3<>/dev/tcp/db.test/5432; sleep 600 >&- 2>&- & read line <&3"
        with policy.popen("run", "--timeout", "5m", "bash", "-c", script) as task:
            listener.settimeout(300)
            peer, _ = listener.accept()
            children = descendants(task.pid)
            daemons = set(map(int, (mayfly.cwd / "daemons").read_text().split()))
            adopted = daemons <= set(children)
            task.kill() if killed else peer.sendall(b"go\n")
        assert len(daemons) == 3 and adopted
        assert killed or not any(map(is_running, daemons))
        peer.settimeout(300)
        with peer:
            assert peer.recv(1) == b""
    wait_until(lambda: not any(map(is_running, children)))
    if not killed:
        assert task.returncode == 0
        assert [event["event"] for event in policy.events()][-4:] == [
            "egress", "egress_end", "result", "teardown"]


@pytest.mark.once
def test_an_identity_token_verifies_against_the_published_key(mayfly, servers):
    policy = governed(
        mayfly, secrets={"me": {"from_identity": "https://api.test"}}, egress=[servers.rule("me")],
        network={"issuer": "https://mayfly.test"},
        tools={"fetch": tool(f"curl -sS {servers.url}/echo", limits={"timeout": "4m"},
                             egress="policy")})
    result = policy.call("fetch", "--task", policy.task)
    ended = time.time()
    [header] = last_header(servers.api)
    token = header.removeprefix("Bearer ")
    assert result["stdout"] == f"<Bearer {'*' * len(token)}>"

    [key] = jwt.PyJWKSet.from_json(mayfly("jwks").stdout).keys
    assert jwt.get_unverified_header(token)["kid"] == key.key_id
    claims = jwt.decode(token, key.key, ["RS256"], audience="https://api.test",
                        issuer="https://mayfly.test")
    assert {name: claims[name] for name in ("sub", "id", "task", "tool", "image_digest")} == {
        "sub": "tool:fetch", "id": result["id"], "task": policy.task, "tool": "fetch",
        "image_digest": result["sandbox"]["image_digest"]}
    assert claims["iat"] < claims["exp"] <= ended + 30 and "key" not in claims
    [other] = jwt.PyJWKSet.from_json(Mayfly(mayfly.cwd / "home", mayfly.cwd)("jwks").stdout).keys
    with pytest.raises(jwt.InvalidSignatureError):
        jwt.decode(token, other.key, ["RS256"], audience="https://api.test")
    assert (mayfly.home / "identity/key.pem").stat().st_mode & 0o077 == 0


@pytest.mark.once
def test_an_identity_token_names_the_callers_key_and_survives_a_rotation(fresh_mayfly, servers):
    policy = {"commands": ["*"], "secrets": {"me": {"from_identity": "api"}},
              "egress": [servers.rule("me")]}
    with MayflyServer(fresh_mayfly, policy, "--pool", 0, env=offline(fresh_mayfly.cwd)) as server:
        result = server.sh(f"curl -sS {servers.url}/").json
        caller = server.audited(result["id"])["request"]["caller"]
    token = last_header(servers.api)[0].removeprefix("Bearer ")
    new, old = jwt.PyJWKSet.from_json(fresh_mayfly("jwks", "--rotate").stdout).keys
    assert new.key_id != old.key_id == jwt.get_unverified_header(token)["kid"]
    claims = jwt.decode(token, old.key, ["RS256"], audience="api", options={"verify_exp": False})
    assert (claims["key"], claims["key_id"]) == (caller["key"], caller["key_id"])
    assert claims["exp"] - claims["iat"] <= 30


@pytest.mark.once
@pytest.mark.long
def test_a_running_task_follows_a_rotation(fresh_mayfly, servers):
    def signing_key():
        guest.get(f"{servers.url}/")
        time.sleep(0.5)
        return jwt.get_unverified_header(last_header(servers.api)[0].split()[1])["kid"]

    policy = governed(fresh_mayfly, secrets={"me": {"from_identity": "api"}},
                      egress=[servers.rule("me")])
    with Guest(policy) as guest:
        before = signing_key()
        new, old = json.loads(fresh_mayfly("jwks", "--rotate").stdout)["keys"]
        assert before == old["kid"]
        wait_until(lambda: signing_key() == new["kid"])


@pytest.mark.no_vm
def test_the_key_set_overlaps_at_rotation(fresh_mayfly):
    def ids(*options):
        return [key["kid"] for key in json.loads(fresh_mayfly("jwks", *options).stdout)["keys"]]

    folder = fresh_mayfly.home / "identity"
    [first] = ids()
    signing, second = ids("--prepare")
    assert signing == first != second and ids("--prepare") == ids() == [first, second]
    assert ids("--rotate") == ids() == [second, first]
    (folder / "key.pem").unlink()
    third, *old = ids()
    assert old == [second, first]

    record = json.loads((folder / "public.json").read_text())
    assert time.time() < record["old"][1]["until"] <= time.time() + 3600
    record["old"][1]["until"] -= 3600
    (folder / "public.json").write_text(json.dumps(record))
    assert ids() == [third, second]

    (folder / "next.pem").write_text("not a key")
    assert_refused(fresh_mayfly("jwks", "--rotate"), "next.pem")
    (folder / "next.pem").unlink()
    assert ids() == [third, second]
    [fourth] = ids("--rotate", "--drop-old")
    assert fourth != third and ids() == [fourth]
    assert all(path.stat().st_mode & 0o077 == 0 for path in folder.iterdir())


@pytest.mark.once
def test_a_secrets_file_cannot_be_copied_in(mayfly):
    policy = governed(mayfly, secrets={"s": {"from_file": "inbox/token"}})
    (mayfly.cwd / "inbox/token").write_text(CANARY)
    for path in "inbox", "inbox/token":
        assert_denied(policy.run("--in", path, "true"), "inputs")


@pytest.mark.once
def test_a_secret_that_cannot_be_used_stops_the_task(mayfly):
    env = governed(mayfly).env | {"MAYFLY_POLICY": "", "TWO": "line\nbreak", "FEW": "abc"}
    for name, words in (("UNSET", "UNSET is not set"), ("TWO", "not one line"),
                        ("FEW", "too short to mask")):
        done = mayfly.run("--secret", f"{name}@api.test", "echo", "ran", env=env)
        assert_refused(done, words)
        assert done.stdout == "" and "break" not in done.stderr
    done = mayfly.run("--secret", f"TOKEN={CANARY}@api.test", "true")
    assert_refused(done, "NAME@HOST")
    assert CANARY[:24] not in done.stderr
