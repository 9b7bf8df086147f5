"""Who gets which egress: options, policies and tools; caps; and a company's proxy."""

import base64
import json
from pathlib import Path

import pytest
from egress_guest import Guest, denied, governed, request
from harness import assert_refused
from policies import assert_denied, tool
from upstreams import Authority, Proxy, Server, Web, pinned

pytestmark = pytest.mark.once

# bash alone is much quicker than curl in an emulated guest.
GET = r"""get() { exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}
    printf 'GET http://%s/ HTTP/1.0\r\n\r\n' $1 >&3; read -r _ status _ <&3; echo $status; }
"""


def fetching(*hosts):
    return ["bash", "-c", GET + "; ".join(f"get {host}" for host in hosts)]


@pytest.fixture
def web():
    with Server(Web) as server:
        yield server


def test_with_no_grant_there_is_no_proxy(mayfly):
    policy = governed(mayfly, egress=[{"host": "api.test"}],
                      tools={"t": tool("env; ls -A /dev")})
    seen = policy.call("t")["stdout"]
    assert "PATH=" in seen and "proxy" not in seen.lower() and ".mayfly" not in seen


def test_allow_narrows_a_policy_and_denials_are_in_the_result(mayfly, web):
    a, b = f"a.test:{web.port}", f"b.test:{web.port}"
    policy = governed(mayfly, egress=[pinned("*.test", web)])
    result = policy.run("--allow", a, *fetching(a, b, b, "a.test"))
    assert result["ok"] and result["stdout"].split() == ["200", "403", "403", "403"]
    assert result["denials"] == [
        {"kind": "egress", "target": b, "reason": "no rule allows this host"},
        {"kind": "egress", "target": "a.test:80", "reason": "no rule allows this port"}]
    assert [event["verdict"] for event in policy.events("egress")] == ["allow", *["deny"] * 3]
    assert policy.events("request")[0]["allow"] == [a]
    assert policy("audit", "verify").returncode == 0


def test_the_guest_trusts_its_own_ca_and_the_systems_roots(mayfly):
    env = governed(mayfly).env | {"MAYFLY_POLICY": ""}
    bundle = mayfly.output("cat $SSL_CERT_FILE; echo $no_proxy", "--allow", "a.test", "-e",
                           "no_proxy=mine", env=env)
    roots = Path("/etc/ssl/certs/ca-certificates.crt").read_text()
    assert bundle.count("BEGIN") == roots.count("BEGIN") + 1 and bundle.endswith("\nmine\n")


@pytest.mark.no_vm
def test_options_cannot_widen_a_policy(mayfly):
    policy = governed(mayfly, secrets={"s": {"from_env": "S"}},
                      egress=[{"host": "a.test", "port": 443, "secret": "s"}, {"host": "b.test"}],
                      tools={"t": tool("true", egress=[{"host": "b.test"}])})
    for option in ("--allow=c.test", "--allow=a.test:80", "--allow=b.test:22", "--allow=*.test",
                   "--secret=HOME@a.test", "--secret=s@b.test"):
        assert_denied(policy.run(option, "true"), "egress")
    assert_denied(policy.call("t", "--allow", "a.test"), "tools.t.egress")
    grants = policy.run("--dry-run", "--secret", "s@a.test", "true")["decision"]["grants"]
    assert grants[-2:] == [{"kind": "egress", "target": "a.test:443", "rule": "egress[0]"},
                           {"kind": "secret", "target": "s", "rule": "egress[0]"}]
    for host in "https://a.test", "a.test:0", "a.test/x", "*", "":
        assert_refused(mayfly.run("--allow", host, "true"), "HOST[:PORT]")


def test_a_tool_with_a_schema_cannot_speak_through_its_denials(mayfly, web):
    a, b = f"a.test:{web.port}", f"b.test:{web.port}"
    script = GET + f"echo [$(get {a}),$(get {b}),$(get obey-me.test)]"
    policy = governed(mayfly, egress=[pinned("a.test", web), pinned("b.test", web)], tools={
        "t": {"command": ["bash", "-c", script], "output_schema": {"type": "array"},
              "egress": [{"host": "a.test"}]}})
    result = policy.call("t")
    assert result["output"] == [200, 403, 403]
    assert [denial["target"] for denial in result["denials"]] == [b, "(in the audit log)"]
    assert policy.events("egress")[-1]["target"] == "obey-me.test:80"


@pytest.mark.long
def test_caps_and_the_idle_timeout(mayfly, web):
    host = f"a.test:{web.port}"
    rules = [pinned("a.test", web)]
    done = governed(mayfly, egress=rules, network={"max_requests": 2})(
        "run", "bash", "-c", fetching(host, host, host)[2] + "; false")
    assert done.stdout.split() == ["200", "200", "403"] and len(web.seen) == 2
    assert done.stderr.startswith(f"mayfly: denied egress to {host}: ")
    assert "network.max_requests" in done.stderr

    network = {"max_bytes": "1M", "idle_timeout": "3s"}
    with Guest(governed(mayfly, egress=rules, network=network)) as guest:
        # An upload is movement, though nothing comes back for longer than the timeout.
        guest.start(request(f"http://{host}/", host, "PUT", "Content-Length: 40"))
        guest.eval("[held[0].send(b'x') and __import__('time').sleep(0.1) for _ in range(40)]")
        assert guest.more().endswith("ok") and web.seen[-1]["body"] == b"x" * 40
        stalled = guest.get(f"http://{host}/events?1")
        assert stalled.startswith("HTTP/1.1 200") and not stalled.endswith("\r\n0\r\n\r\n")
        guest.event(event="egress_end", error="nothing moved for 3s")
        size = guest.eval(f"len(send({request(f'http://{host}/blocks?4', host)!r}))")
        assert 1 << 19 < size <= 1 << 20
        assert denied(guest.get(f"http://{host}/"), "network.max_bytes")


@pytest.mark.long
def test_a_flood_of_denials_ends_egress_and_bounds_the_log(mayfly):
    policy = governed(mayfly, egress=[{"host": "a.test"}])
    script = GET + "for i in {1..10100}; do get $i.test; [ $status = 403 ] || break; done"
    result = policy.run("--timeout", "20m", "bash", "-c", script, timeout=1500)
    assert result["status"] == "error" and "10000 of its requests" in result["error"]["message"]
    assert (len(result["denials"]), len(policy.events("egress"))) == (100, 10000)


def test_options_alone_behind_a_company_proxy_and_ca(mayfly, tmp_path):
    tls = Authority(tmp_path / "company.pem").context("api.test", "files.test")
    with Server(Web, tls) as api, Server(Proxy, target=api.port) as proxy:
        host = governed(mayfly)
        url = f"http://me:p%40ss@127.0.0.1:{proxy.port}"
        host.env.update(MAYFLY_POLICY="", KEY="the-real-key", http_proxy=url, https_proxy=url,
                        no_proxy="example,.inside.test", SSL_CERT_FILE="company.pem")
        with Guest(host, "--secret", "KEY@api.test", "--allow", "files.test",
                   "--allow", "*.inside.test", "--allow", "localhost") as guest:
            assert guest.sh("curl -sS https://api.test/ https://files.test/") == "okok"
            guest.get("https://api.test/", "GET", "X-Api-Key: " + guest.eval("os.environ['KEY']"))
            assert guest.send(request("/", "api.test"), name="api.test",
                              address=("api.test", 443)).endswith("ok")
            assert guest.get("http://files.test/plain").endswith("ok")
            assert denied(guest.get("http://other.test/"), "host")
            assert denied(guest.get("http://localhost/"), "private")
            assert denied(guest.get("http://a.inside.test/"), "private")
            assert "p%40ss" not in guest.sh("env")
    headers = [seen["headers"] for seen in api.seen]
    assert [(each["Authorization"], each["X-Api-Key"]) for each in headers] == [
        ("Bearer the-real-key", None), (None, None), (None, "the-real-key"),
        ("Bearer the-real-key", None)]
    assert [seen["path"] for seen in proxy.seen] == [
        "api.test:443", "files.test:443", "api.test:443", "api.test:443", "http://files.test/plain"]
    assert {seen["headers"]["Proxy-Authorization"] for seen in proxy.seen} == {
        "Basic " + base64.b64encode(b"me:p@ss").decode()}
    assert (tmp_path / "lookups").read_text() == "a.inside.test\n"


@pytest.mark.long
def test_a_built_image_keeps_nothing_of_its_egress(fresh_mayfly, web):
    host = f"a.test:{web.port}"
    policy = governed(fresh_mayfly, build=True,
                      egress=[pinned("a.test", web), {"host": "a.test", "port": 443}])
    script = fetching(host)[2] + " >/fetched; getent hosts a.test"
    done = policy("image", "build", "made", "--json", "--allow", host, "--allow", "a.test", "--",
                  "bash", "-c", script)
    assert json.loads(done.stdout)["ok"], done.stdout
    seen = fresh_mayfly.output("cat /fetched /etc/hosts; env; ls -A /dev", "--image", "made")
    assert seen.startswith("200\n")
    assert not any(word in seen for word in ("a.test", "proxy", ".mayfly"))


@pytest.mark.no_vm
def test_faults_in_a_policy_are_named(mayfly):
    done = governed(mayfly, network={"proxy": "ftp://me:hunter2@proxy.test"}, secrets={
        "none": {}, "two": {"from_env": "A", "from_file": "a"}, "ttl": {"from_env": "A", "ttl": 5},
        "host": {"from_env": "A", "header": "host"},
    }, egress=[{"host": "*.test", "port": 1, "guest_port": 1}, {"host": "localhost"}], tools={
        "wide": tool("true", egress=[{"host": "a.test", "address": "127.0.0.1"}]),
        "all": tool("true"),
    })("policy", "check")
    said = done.stdout + done.stderr
    assert done.returncode == 125 and "hunter2" not in said
    for words in ("network.proxy", "secrets.none", "secrets.two", "secrets.ttl", "guest_port",
                  "secrets.host.header", "tools.wide.egress"):
        assert words in said
