"""A sandbox's grant changes while it runs: by `mayfly allow`, the native API and E2B's."""

import socketserver
import threading

import pytest
from egress_guest import governed
from harness import PATIENCE, Mayfly, wait_until
from native_api import Sandbox, shared_server
from policies import tool
from upstreams import Authority, Server, Web, offline, pinned

CURL = "env -i curl -sf --max-time 100"


class Stream(socketserver.BaseRequestHandler):
    """Greets, and then echoes until its client leaves."""

    def handle(self):
        ended = threading.Event()
        self.server.seen.append(ended)
        try:
            self.request.sendall(b"hello\n")
            while data := self.request.recv(100):
                self.request.sendall(data)
        finally:
            ended.set()


class Box:
    """A sandbox of the command line's, within a `with`."""

    def __init__(self, mayfly, *command):
        self.mayfly = mayfly
        self.id = self.must(*command).strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.mayfly("kill", self.id)

    def must(self, *args):
        done = self.mayfly(*args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def allow(self, *hosts):
        self.must("allow", self.id, *hosts)

    def sh(self, script):
        return self.must("exec", self.id, "--", "bash", "-c", script)


def reached(box, web):
    """Which of a.test and b.test answer."""
    return box.sh(f"for h in a b; do {CURL} -o /dev/null $h.test:{web.port} && printf $h; done; :")


@pytest.fixture(scope="module")
def web():
    with Server(Web) as server:
        yield server


@pytest.mark.once
def test_with_no_policy_it_opens_narrows_and_closes(mayfly, web):
    def run(*args):
        return mayfly(*args, env=offline(mayfly.cwd))

    with Server(Stream) as stream, Box(run, "create") as box:
        assert box.sh("echo $https_proxy; getent hosts a.test; :") == "\n"
        a, b = (f"{name}.test:{stream.port}=127.0.0.1" for name in "ab")
        box.allow(a, b, f"a.test:{web.port}=127.0.0.1")
        assert reached(box, web) == "a"
        for name in "ab":
            box.must("exec", "-d", box.id, "--", "bash", "-c",
                     f"cat </dev/tcp/{name}.test/{stream.port} >{name}; echo ended >>{name}")
            wait_until(lambda: box.sh(f"cat {name}; :") == "hello\n")

        box.allow(b)
        assert stream.seen[0].wait(PATIENCE)
        wait_until(lambda: box.sh("cat a") == "hello\nended\n")
        assert not stream.seen[1].is_set() and box.sh("cat b") == "hello\n"
        assert reached(box, web) == ""

        box.allow()
        assert stream.seen[1].wait(PATIENCE)
        assert box.sh("getent hosts b.test; :") == ""
        assert "is not HOST[:PORT]" in run("allow", box.id, "http://a.test/").stderr
    assert (mayfly.cwd / "lookups").read_text() == ""


@pytest.mark.long
def test_it_stays_within_the_policy_and_outlasts_a_pause_and_a_fork(fresh_mayfly, web):
    a, b = (f"{name}.test:{web.port}" for name in "ab")
    rules = [pinned("a.test", web), pinned("b.test", web)]
    settings = {"sessions": {"max": 3, "snapshots": {}}}
    policy = governed(fresh_mayfly, egress=rules, **settings)
    with Box(policy, "create", "--allow", a) as box:
        for wide in "c.test", "a.test", "*.test", f"{b}=127.0.0.2":
            done = policy("allow", box.id, b, wide)
            assert done.returncode == 125 and "denied" in done.stderr and wide in done.stderr
        assert [event["verdict"] for event in policy.events("decision")[1:]] == ["deny"] * 4
        assert reached(box, web) == "a"

        box.allow(b)
        with Box(policy, "fork", box.id) as fork:
            assert reached(fork, web) == "b"
            with Box(policy, "fork", fork.id) as second:
                assert reached(second, web) == "b"
        for how in [], ["--disk-only"]:
            box.must("pause", *how, box.id)
            box.must("resume", box.id)
            assert reached(box, web) == "b"

        for how in [], ["--disk-only"]:
            box.must("pause", *how, box.id)
            box.allow()
            box.must("resume", box.id)
            assert reached(box, web) == ""
            box.allow(a, b)
            assert reached(box, web) == "ab"
        assert [event["allow"] for event in policy.events("allow")] == [[b], *[[], [a, b]] * 2]

        # Neither a rule that has gone since, nor one that is new, can be used.
        governed(fresh_mayfly, egress=[rules[0], pinned("c.test", web)], **settings)
        for host in b, f"c.test:{web.port}":
            assert "denied" in policy("allow", box.id, host).stderr
        (policy.folder / "policy.json").unlink()
        assert fresh_mayfly("allow", box.id).returncode == 0
        assert fresh_mayfly("exec", box.id, "--", "getent", "hosts", "a.test").returncode == 2

        assert fresh_mayfly("pause", "--disk-only", box.id).returncode == 0
        governed(fresh_mayfly, egress=rules, **settings)
        (fresh_mayfly.home / "sandboxes" / box.id / "grant.json").write_text("{}")
        assert "grant.json is damaged" in policy("resume", box.id).stderr


@pytest.mark.long
def test_a_copy_trusts_only_its_own_ca(fresh_mayfly):
    count = "grep -c '^# Added by mayfly' /etc/ssl/certs/ca-certificates.crt; :"
    with Server(Web, Authority(fresh_mayfly.cwd / "ca.pem").context("api.test")) as api:
        policy = governed(fresh_mayfly, sessions={"max": 2, "snapshots": {}},
                          egress=[pinned("api.test", api, methods=["GET"], ca_file="ca.pem")])
        with Box(policy, "create") as box:
            first = box.sh("sudo sh -c 'sed -n 2p $SSL_CERT_FILE'").strip()
            assert len(first) == 64 and box.sh(count) == "1\n"
            with Box(policy, "fork", box.id) as fork:
                assert fork.sh(f"{CURL} https://api.test:{api.port}/; {count}") == "ok1\n"
                assert fork.sh(f"grep -rlF '{first}' /etc; :") == ""
            box.allow()
            with Box(policy, "fork", box.id) as fork:
                assert fork.sh(f"grep -rlF '{first}' /etc; {count}") == "0\n"


@pytest.mark.long
@pytest.mark.once
def test_once_its_task_is_restricted_it_can_only_be_closed(mayfly, web):
    policy = governed(mayfly, sessions={"max": 100}, tools={"read": tool("echo 1")},
                      egress=[pinned("a.test", web), pinned("b.test", web)],
                      sequences=[{"after": "read", "deny": "@run"}])
    with Box(policy, "create", "--task", policy.task, "--allow", f"a.test:{web.port}") as box:
        assert policy.call("read", "--task", policy.task)["ok"]
        assert "sequences" in policy("allow", box.id, f"b.test:{web.port}").stderr
        box.allow()
    assert [event["allow"] for event in policy.events("allow")] == [[]]


@pytest.mark.long
@pytest.mark.once
def test_a_secret_that_cannot_be_read_fails_only_its_requests(mayfly, web):
    with Server(Web, Authority(mayfly.cwd / "ca.pem").context("api.test")) as api:
        rules = [pinned("a.test", web), pinned("api.test", web),
                 pinned("api.test", api, secret="s", ca_file="ca.pem")]
        policy = governed(mayfly, sessions={"max": 100}, secrets={"s": {"from_env": "UNSET"}},
                          egress=rules)
        with Box(policy, "create", "--allow", f"api.test:{web.port}") as box:
            assert box.sh(f"{CURL} api.test:{web.port}") == "ok"
            box.allow(f"a.test:{web.port}", f"api.test:{api.port}")
            assert " 502 " in box.sh(f"curl -sI https://api.test:{api.port}/")
            assert reached(box, web) == "a" and api.seen == []
            assert policy.events("allow")[0]["secrets"] == ["s"]

            # The gateway follows the folder, though the supervisor has been told nothing.
            folder = mayfly.home / "sandboxes" / box.id
            (folder / "new").write_text('{"hosts": []}')
            (folder / "new").rename(folder / "grant.json")
            assert reached(box, web) == ""

            governed(mayfly, sessions={"max": 100}, egress=[pinned("api.test", api)])
            assert "have changed" in policy("allow", box.id, f"api.test:{api.port}").stderr
            governed(mayfly, sessions={"max": 100}, secrets={"s": {"from_env": "OTHER"}},
                     egress=rules)
            assert "have changed" in policy("allow", box.id, f"api.test:{api.port}").stderr
            box.allow(f"a.test:{web.port}")


@pytest.mark.long
@pytest.mark.once
def test_both_apis_change_it_and_a_secret_follows(shared_home, tmp_path, web):
    mayfly = Mayfly(shared_home, tmp_path)
    (tmp_path / "token").write_text("the-secret")
    with Server(Web, Authority(tmp_path / "ca.pem").context("api.test")) as api:
        policy = {"commands": ["sh"], "sessions": {"max": 2},
                  "secrets": {"s": {"from_file": "token", "guest_env": "TOKEN"}},
                  "egress": [pinned("a.test", web), pinned("b.test", web),
                             pinned("api.test", api, secret="s", ca_file="ca.pem")]}
        with shared_server(mayfly, policy) as server:
            made = server.post("/sandboxes", {"allow_internet_access": False, "timeout": 3600})
            with Sandbox(server, about={"id": made.json["sandboxID"]}) as box:
                check_both_apis(server, box, web)
                assert box.sh("echo $TOKEN").startswith("mayfly-placeholder-")
                assert box.sh(f"{CURL} https://api.test:{api.port}/") == "ok"
                assert api.seen[0]["headers"]["Authorization"] == "Bearer the-secret"
                assert box.post("allow", allow=[]).status == 200
                assert box.sh("echo $TOKEN") == "\n"
            assert server.audited(box.id)["allow"]["by"]["key"] == "ann"


def check_both_apis(server, box, web):
    """Ends with all that the policy grants."""
    def update(key=server.key, **body):
        return server.request("PUT", f"/sandboxes/{box.id}/network", body, key=key).status

    a, b = (f"{name}.test:{web.port}" for name in "ab")
    assert box.post("allow", allow=["c.test"]).refusal == (403, "denied")
    for body in {}, {"allow": a}, {"allow": [1]}, {"allow": ["a b"]}, {"allow": [a] * 1001}:
        assert box.post("allow", **body).status == 400
    assert box.request("POST", "/allow", {"allow": [a]}, key=server.bob).status == 404
    assert [update(server.bob), update(allowOut=["c.test"]), update(denyOut=["a.test"]),
            update(rules={"a.test": [{}]})] == [404, 403, 400, 501]
    assert reached(box, web) == ""

    assert box.post("allow", allow=[a]).json["id"] == box.id
    assert reached(box, web) == "a"
    for body, hosts in [({"allowOut": [b], "denyOut": ["0.0.0.0/0"]}, "b"),
                        ({"denyOut": ["0.0.0.0/0"]}, ""), ({"allowOut": ["0.0.0.0/0"]}, "ab"),
                        ({"denyOut": ["127.0.0.0/8"]}, ""), ({"denyOut": ["192.0.2.1"]}, "ab"),
                        ({"allow_internet_access": False}, ""), ({}, "ab")]:
        assert (update(**body), reached(box, web)) == (204, hosts)
