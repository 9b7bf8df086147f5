"""`mayfly policy suggest`: the task passes again under its policy, and one step more is denied."""

import json
import random
import re
import shutil

import pytest
from audit_logs import fill
from harness import assert_refused
from native_api import Sandbox, shared_server
from policies import Governed, assert_denied, tool
from ports import free_ports
from task_logs import answered, egress, run, write_log
from upstreams import Authority, Server, Web, offline, pinned

NO_POLICY = {"MAYFLY_POLICY": ""}


def suggested(governed, *args, task=None):
    """The policy and its comments. It is saved in another folder, and checked there."""
    done = governed("policy", "suggest", "--task", task or governed.task, *args)
    assert done.returncode == 0, done.stderr
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e]", done.stdout + done.stderr)
    (governed.folder / "narrow").mkdir(exist_ok=True)
    (governed.folder / "narrow/policy.json").write_text(done.stdout)
    assert governed("policy", "check", "narrow/policy.json").returncode == 0
    comments, brace, rest = done.stdout.partition("\n{")
    assert all(line.startswith("//") for line in comments.split("\n"))
    assert all(line.removeprefix("mayfly: ") in comments for line in done.stderr.splitlines())
    return json.loads(brace + rest), comments


def narrow(governed):
    governed.env["MAYFLY_POLICY"] = "narrow/policy.json"


@pytest.mark.no_vm
@pytest.mark.parametrize("env", [{}, NO_POLICY], ids=["wide policy", "no policy"])
def test_commands_limits_and_files(vmless_mayfly, tmp_path, env):
    governed = Governed(vmless_mayfly, commands=["*"], images=["*"], pull=True, build=True,
                        allow_weak_jail=True, limits={"timeout": "1h", "memory": "4G", "cpus": 4},
                        sessions={"ports": {"allow": "*", "public": True}}, volumes={})
    governed.env.update(env)
    for name in "a", "b", "vars":
        (tmp_path / "inbox" / name).write_text("A=1")
    [port] = free_ports(1)

    def task():
        options = "--task", governed.task, "--memory", "256M"
        assert governed.run(*options, "--in", "inbox/a", "--out", "c:reports/c", "--timeout", "3m",
                            "cp", "a", "c")["ok"]
        assert governed.run(*options, "--env-file", "inbox/vars", "-p", f"{port}:3000",
                            "true")["ok"]
        assert governed.run(*options, "--dry-run", "true")["ok"]

    task()
    governed.run("--task", governed.task, "--dry-run", "--cpus", "2", "rm")
    governed.run("--task", "another", "ls")
    policy, _ = suggested(governed)
    assert policy == {
        "version": 1, "engines": ["qemu"], "images": ["default"], "commands": ["cp", "true"],
        "limits": {"timeout": "3m", "memory": "256M", "disk": "1G", "cpus": 1, "max_output": "16M"},
        "inputs": [str(tmp_path / "inbox/a"), str(tmp_path / "inbox/vars")],
        "outputs": [str(tmp_path / "reports/c")],
        "sessions": {"max": 0, "ports": {"allow": [3000]}}}

    narrow(governed)
    task()
    for rule, *beyond in [
            ("commands", "ls"), ("images", "--image", "other", "true"),
            ("engines", "--engine", "kvm", "true"),
            ("allow_weak_jail", "--allow-weak-jail", "true"),
            ("limits.timeout", "--timeout", "181s", "true"), ("limits.cpus", "--cpus", "2", "true"),
            ("limits.memory", "--memory", "257M", "true"), ("limits.disk", "--disk", "2G", "true"),
            ("limits.max_output", "--max-output", "17M", "true"),
            ("inputs", "--in", "inbox/b", "true"), ("outputs", "--out", "c:reports/d", "true"),
            ("sessions.ports.allow", "-p", f"{port}:3001", "true"),
            ("sessions.ports.public", "-p", f"0.0.0.0:{port}:3000", "true"),
            ("volumes", "--volume", "v:/v", "true"), ("egress", "--allow", "a.test", "true")]:
        assert_denied(governed.run("--dry-run", *beyond), rule)
    assert_refused(governed("create"), "sessions")


@pytest.mark.no_vm
def test_tools_keep_their_definitions_and_every_restriction(vmless_mayfly, tmp_path):
    (tmp_path / "own.txt").write_text("7")
    schema = {"type": "number", "multipleOf": 0.01}
    kept = {"jail": ["seccomp"], "tasks": {"max_calls": 90, "expire": "2d"},
            "approvals": {"timeout": "9m"}}
    governed = Governed(vmless_mayfly, **kept, limits={"memory": "2G"}, commands=["*"], tools={
        "read": tool("mkdir pages; cat /opt/tool/own.txt", files=["own.txt"], env={"A": "b=c"},
                     accepts=["*.csv", "*.pdf"], requires=["*"], returns=["pages/", "log"],
                     output_schema=schema, limits={"memory": "1G"}, max_calls=9),
        "pay": tool("cat", approval=True), "mail": tool("cat"), "unused": tool("cat"),
        "wire": tool("cat", approval=True),
    }, sequences=[{"after": ["read", "unused"], "deny": ["mail", "@run"]},
                  {"after": "unused", "deny": "pay"}], audit={"retention": "5400s"})
    (tmp_path / "inbox/a.pdf").touch()

    def task(name):
        assert governed.call("mail", "--task", name)["ok"]
        assert governed.call("read", "--task", name, "--in", "inbox/a.pdf",
                             "--out", "pages:reports/pages")["output"] == 7
        assert_denied(governed.call("mail", "--task", name), "sequences[0]")
        assert answered(governed, "allow", "call", "pay", "--task", name)["ok"]

    task("first")
    assert not answered(governed, "deny", "call", "wire", "--task", "first")["ok"]
    assert not governed.run("--task", "first", "curl")["ok"]
    policy, comments = suggested(governed, task="first")
    assert list(policy["tools"]) == ["mail", "read", "pay"] and "commands" not in policy
    assert policy.items() >= kept.items()
    assert policy["sequences"] == [{"after": ["read"], "deny": ["mail", "@run"]}]
    read = policy["tools"]["read"]
    assert (read["accepts"], read["returns"], read["env"], read["output_schema"]) == (
        ["*.pdf"], ["/task/pages/"], {"A": "b=c"}, schema)
    assert (read["requires"], read["max_calls"]) == (["*"], 9)
    for denied in "the tool mail: ", "the tool wire: refused by", "the command curl: ":
        assert denied in comments

    narrow(governed)
    task("second")
    given = "--task", "third", "--in", "inbox/a.pdf"
    assert_denied(governed.call("wire", "--task", "third"), "tools")
    assert_denied(governed.call("read", *given[:3], "inbox/a.pdf:a.csv"), "tools.read.accepts")
    assert_denied(governed.call("read", *given, "--out", "log:reports/pages"), "tools.read.returns")
    assert_denied(governed.call("pay", *given[:2], "--memory", "1G"), "tools.pay.limits.memory")

    # The definitions are in the first policy, and nothing is guessed without it.
    governed.env.update(NO_POLICY)
    shutil.move(tmp_path / "policy.json", tmp_path / "moved.json")
    assert_refused(governed("policy", "suggest", "--task", "first"), "policy.json", "--policy")
    assert suggested(governed, "--policy", "moved.json", task="first") == (policy, comments)
    Governed(vmless_mayfly, tools={"mail": tool("cat")})
    assert_refused(governed("policy", "suggest", "--task", "first"), "the tool 'read'", "lacks")


@pytest.mark.no_vm
@pytest.mark.parametrize("env", [{}, NO_POLICY], ids=["wide policy", "no policy"])
def test_sessions(vmless_mayfly, tmp_path, env):
    governed = Governed(vmless_mayfly, limits={"max_output": "64M"},
                        sessions={"lifetime": "1d", "snapshots": {}})
    governed.env.update(env)
    (tmp_path / "inbox/a").write_text("1")

    def succeed(*args):
        done = governed(*args)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def create():
        return succeed("create", "--task", governed.task, "--lifetime", "20m")

    def task():
        boxes = create(), create()
        succeed("cp", "inbox/a", f"{boxes[0]}:/tmp/a")
        succeed("exec", "--max-output", "20M", boxes[0], "--", "true")
        succeed("kill", *boxes)
        succeed("kill", create())

    task()
    policy, _ = suggested(governed)
    assert policy["sessions"] == {"max": 2, "lifetime": "20m"} and "commands" not in policy
    assert (policy["inputs"], policy["limits"]["max_output"]) == ([f"{tmp_path}/inbox/a"], "20M")

    narrow(governed)
    task()
    assert_refused(governed("create", "--lifetime", "21m"), "sessions.lifetime")
    boxes = create(), create()
    assert_refused(governed("create"), "sessions.max")
    assert_refused(governed("pause", boxes[0]), "sessions.snapshots")
    assert_refused(governed("cp", f"{boxes[0]}:/tmp", "reports/x"), "outputs")
    assert_refused(governed("exec", "--max-output", "21M", boxes[0], "--", "true"), "max_output")
    assert "has not ended" in suggested(governed, "--policy", "narrow/policy.json")[1]


@pytest.mark.no_vm
def test_saves(vmless_mayfly, tmp_path):
    governed = Governed(vmless_mayfly, sessions={"snapshots": {}})

    def succeed(*args):
        done = governed(*args)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def task():
        box = succeed("create", "--task", governed.task)
        succeed("snapshot", "create", box, "one")
        succeed("pause", box)
        succeed("resume", box)
        succeed("kill", box, succeed("fork", box))
        succeed("snapshot", "remove", "one")

    task()
    sessions = suggested(governed)[0]["sessions"]
    assert (sessions["max"], sessions["snapshots"]["max"]) == (2, 3)
    narrow(governed)
    task()
    box = succeed("create")
    for name in "abc":
        succeed("snapshot", "create", box, name)
    assert_refused(governed("snapshot", "create", box, "d"), "sessions.snapshots.max")


@pytest.mark.no_vm
def test_a_webhook_keeps_only_its_own_host(mayfly):
    rule = {"host": "*.hooks.test", "secret_from_env": "SIGNING"}
    governed = Governed(mayfly, webhooks=[rule])
    governed.env["SIGNING"] = "whsec_" + "A" * 32
    records = list(run(1, grants=[("webhook", "a.hooks.test:443")]))
    records[1].update(policy=str(governed.folder / "policy.json"), policy_sha256="0")
    write_log(governed.log, records)
    policy, comments = suggested(governed, task="t")
    assert policy["webhooks"] == [{**rule, "host": "a.hooks.test", "port": 443}]
    assert "not the policy that every call ran under" in comments


@pytest.mark.no_vm
def test_one_keys_task_does_not_widen_anothers(vmless_mayfly):
    governed = Governed(vmless_mayfly)
    wide = {"commands": ["*"], "sessions": {"snapshots": {"lifetime": "1d"}}}
    with shared_server(vmless_mayfly, wide) as server:
        assert server.post("/v1/run", {"command": ["true"], "task": "t"}).json["ok"]
        with Sandbox(server, key=server.bob, task="t") as box:
            assert box.post("pause").status == 200
        assert_refused(governed("policy", "suggest", "--task", "t"), "--key", "ann", "bob")
        policy, _ = suggested(governed, "--key", "ann", task="t")
        assert policy["commands"] == ["true"] and "sessions" not in policy
        policy, _ = suggested(governed, "--key", "bob", task="t")
        assert policy["sessions"]["snapshots"] == {"max": 1, "max_size": "64M", "lifetime": "1d"}
        assert governed.run("--task", "t", "ls")["ok"]
        policy, comments = suggested(governed, task="t")
        assert policy["commands"] == ["ls"] and "--key" in comments


@pytest.mark.no_vm
def test_a_guest_cannot_widen_the_policy(mayfly):
    governed = Governed(mayfly)
    escapes = ['\n"commands": ["*"],', "\r}", "\u2028x", '*/ "pull": true, /*', "\x1b[2J\u202e"]
    used = [("a.test:80", "GET", path) for path in
            ("/ok", "/*", "/v1/*/x", "*", "/caf??", "/a/..%2Fb", "/a b", '/"],"x":["\\')]
    used += [("a.test:80", "*", "/any"), ("*.test:80", "GET", "/"), ("*:443", "CONNECT"),
             ("a.test", "GET", "/no-port"), ("(unreadable)", "TCP")]
    late = egress(97, "late.test:443", "CONNECT")
    write_log(governed.log, [
        *run(1, *(egress(number, *each) for number, each in enumerate(used)),
             *(egress(50, text, "GET", "/" + text, "deny", reason=text) for text in escapes),
             egress(96, "a.test:80", "GET", "/long", cut={"path": {"size": 300}}),
             [late[0], *egress(97, "late.test:443", "CONNECT", verdict="deny"), late[1]]),
        *run(2, command=["*"], grants=[("image", "python:*"), ("input", "(a pipe)")]),
        *run(3, command=[escapes[0]])])
    policy, comments = suggested(governed, task="t")
    assert set(policy) == {"version", "engines", "images", "limits", "commands", "egress"}
    assert (policy["images"], policy["commands"]) == (["default"], ["sh", escapes[0]])
    assert policy["egress"] == [
        {"host": "a.test", "port": 80, "methods": ["GET"], "paths": ["/ok", '/"],"x":["\\']}]
    for said in "GET a.test:80/v1/*/x", "the command *", "start of its path", "late.test":
        assert said in comments


@pytest.mark.no_vm
def test_rules_match_exactly_the_requests_that_were_made(mayfly):
    governed = Governed(mayfly)
    choose = random.Random(20).choice
    for _ in range(10):
        made = {(choose(["a.test", "b.test"]), choose([80, 8080]), choose(["GET", "PUT"]),
                 choose(["/", "/a", "/a/b", "/%2A"])) for _ in range(12)}
        write_log(governed.log, run(1, *(egress(number, f"{host}:{port}", method, path)
                                         for number, (host, port, method, path)
                                         in enumerate(2 * sorted(made)))))
        granted = [(rule["host"], rule["port"], method, path)
                   for rule in suggested(governed, task="t")[0]["egress"]
                   for method in rule["methods"] for path in rule["paths"]]
        assert sorted(granted) == sorted(made)


@pytest.mark.no_vm
def test_nothing_is_suggested_from_a_log_that_is_broken_or_lacking(mayfly):
    governed = Governed(mayfly, commands=["true"])

    def assert_nothing(*words):
        done = governed("policy", "suggest", "--task", "t")
        assert_refused(done, *words)
        assert done.stdout == ""

    whole = list(run(1))
    write_log(governed.log, whole)
    governed.log.write_text(governed.log.read_text().replace('["sh"]', '["rm"]'))
    assert_nothing("fails its check", "line 1 was changed")
    write_log(governed.log, whole[2:])
    assert_nothing("lacks the beginning")
    write_log(governed.log, [whole[0], {**whole[1], "grants": None}, *whole[2:]])
    assert_nothing("earlier release")
    write_log(governed.log, [whole[0], {**whole[1], "cut": {"grants": {}}}, *whole[2:]])
    assert_nothing("too many paths")
    write_log(governed.log, run(1, task="other"))
    assert_nothing("no record of the task")
    fill(governed, 1, "--task", "t")
    assert_nothing("nothing ran")


@pytest.fixture
def hosts(tmp_path):
    authority = Authority(tmp_path / "ca.pem")
    with Server(Web, authority.context("api.test", "pass.test")) as secure, Server(Web) as plain:
        yield secure, plain


def fetch(*requests):
    """A script that prints the status of each "METHOD URL", or 000 if it does not connect."""
    return "; ".join(f"curl -sk -o /dev/null -w '%{{http_code}} ' -X {each}"
                     for each in requests) + "; true"


@pytest.mark.once
@pytest.mark.long
def test_hosts_methods_paths_and_secrets(mayfly, tmp_path, hosts):
    secure, plain = hosts
    api, web = f"https://api.test:{secure.port}", f"http://web.test:{plain.port}"
    tunnel = f"https://pass.test:{secure.port}"
    governed = Governed(
        mayfly, commands=["*"], limits={"timeout": "10m"},
        secrets={"api": {"from_env": "TOKEN", "header": "X-Key"}, "spare": {"from_env": "TOKEN"},
                 "bank": {"from_env": "BANK"}},
        egress=[pinned("api.test", secure, paths=["/v1/*"], secret="api", ca_file="ca.pem"),
                pinned("api.test", secure, paths=["/open/*", "/pay"], ca_file="ca.pem"),
                pinned("web.test", plain), pinned("pass.test", secure), pinned("idle.test", plain)],
        tools={"pay": tool(fetch(f"POST {api}/pay"), limits={"timeout": "5m"},
                           egress=[{"host": "api.test", "paths": ["/pay"], "secret": "bank"}])})
    governed.env.update(offline(tmp_path), TOKEN="the-token", BANK="the-bank")
    used = [f"GET {api}/v1/a?page=1", f"POST {api}/v1/b", f"GET {api}/open/c", f"GET {web}/d",
            f"GET {web}/e --noproxy '*'", f"GET {tunnel}/f", f"GET {api}/admin",
            "GET http://thief.test/"]

    def task(*more):
        secure.seen.clear()
        paid = governed.call("pay", "--task", governed.task)
        done = governed.run("--task", governed.task, "--timeout", "5m",
                            "sh", "-c", fetch(*used, *more))
        assert [(seen["path"], seen["headers"]["X-Key"], seen["headers"]["Authorization"])
                for seen in secure.seen[:4]] == [
            ("/pay", None, "Bearer the-bank"), ("/v1/a?page=1", "the-token", None),
            ("/v1/b", "the-token", None), ("/open/c", None, None)]
        return (paid["stdout"] + done["stdout"]).split()

    expected = ["200"] * 7 + ["403"] * 2
    assert task() == expected
    policy, comments = suggested(governed)
    assert "the-token" not in json.dumps(policy) and set(policy["secrets"]) == {"api", "bank"}
    assert [rule["host"] for rule in policy["egress"] if "methods" not in rule] == ["pass.test"]
    assert "/admin" in comments and "thief.test" in comments and "passed unread" in comments
    assert "/admin" not in json.dumps(policy) and "thief" not in json.dumps(policy)

    narrow(governed)
    beyond = [f"POST {api}/v1/a", f"GET {api}/v1/b", f"GET {api}/v1/a/x", f"GET {web}/x",
              f"PUT {web}/d", f"GET http://idle.test:{plain.port}/d",
              f"GET http://web.test:{secure.port}/d"]
    assert task(*beyond, f"POST {api}/pay") == expected + ["403"] * (len(beyond) + 1)


REQUEST_EACH = r"""
import os, socket, sys
host, _, port = os.environ["http_proxy"].split("/")[2].partition(":")
for path in sys.argv[2:]:
    with socket.create_connection((host, port)) as proxy:
        proxy.sendall(os.fsencode(f"GET http://{sys.argv[1]}{path} HTTP/1.0\r\n\r\n"))
        print(proxy.makefile("rb").read().split()[1].decode())
"""


@pytest.mark.once
@pytest.mark.long
def test_long_paths_and_those_beyond_ascii(mayfly, tmp_path, hosts):
    _, plain = hosts
    governed = Governed(mayfly, commands=["*"], limits={"timeout": "10m"},
                        egress=[pinned("web.test", plain)])
    governed.env.update(offline(tmp_path))
    paths = ["/" + "a" * 2047, "/caf\u00e9", "/caf%C3%A8", "/\u202e\U0001f600"]

    def statuses(*more, task=governed.task):
        return governed.run("--task", task, "--timeout", "5m", "python3", "-c", REQUEST_EACH,
                            f"web.test:{plain.port}", *more)["stdout"].split()

    assert statuses(*paths) == ["200"] * 4
    assert suggested(governed)[0]["egress"][0]["paths"] == paths
    narrow(governed)
    assert statuses(*paths, paths[0][:-1] + "b", "/caf\u00e8") == ["200"] * 4 + ["403"] * 2

    # The room for long paths runs out, so that a guest cannot fill the log faster with them.
    statuses(*["/" + "b" * 2047] * 130, task="many")
    cut = ["cut" in each for each in governed.events("egress") if each["task"] == "many"]
    assert cut == [False] * 128 + [True] * 2


@pytest.mark.no_vm
def test_commands_and_tools_gain_nothing_from_each_other(vmless_mayfly):
    governed = Governed(vmless_mayfly, commands=["sh"], secrets={"key": {"from_env": "TOKEN"}},
                        tools={"t": tool("true", egress="policy")}, egress=[{"host": "*.test"}])
    governed.env["TOKEN"] = "the-token"
    records = [*run(1, egress(1, "a.test:443", "GET", "/a", secret="key")),
               *run(2, egress(1, "a.test:443", "GET", "/a"), egress(2, "b.test:80", "PUT", "/b"),
                    tool="t")]
    for record in records:
        if record["event"] == "decision":
            record.update(policy=str(governed.folder / "policy.json"), policy_sha256="0")
    write_log(governed.log, records)
    policy, _ = suggested(governed, task="t")
    assert [(rule["host"], rule.get("tools_only"), rule.get("secret")) for rule in policy["egress"]
            ] == [("a.test", True, None), ("b.test", True, None), ("a.test", None, "key")]
    governed.log.unlink()
    narrow(governed)
    assert governed.call("t", "--dry-run", "--allow", "b.test:80")["ok"]
    assert_denied(governed.run("--dry-run", "--allow", "b.test:80", "sh"), "egress")


@pytest.mark.once
@pytest.mark.long
def test_hosts_secrets_and_volumes_with_no_policy(fresh_mayfly, tmp_path, hosts):
    secure, _ = hosts
    target = f"api.test:{secure.port}"
    governed = Governed(fresh_mayfly)
    governed.env.update(offline(tmp_path), **NO_POLICY, TOKEN="the-token",
                        SSL_CERT_FILE=str(tmp_path / "ca.pem"))
    for name in "work", "cache", "other":
        assert governed("volume", "create", name, "--size", "64M").returncode == 0

    def task(*more):
        return governed.run(
            "--task", governed.task, "--timeout", "5m", "--secret", f"TOKEN@{target}",
            "--allow", f"{target}=127.0.0.1", "--allow", "*.unused.test", "--volume", "work:/w",
            "--volume", "cache:/c:ro",
            "sh", "-c", fetch(f"GET https://{target}/a", *more))["stdout"]

    assert task() == "200 "
    policy, _ = suggested(governed)
    assert policy["secrets"] == {"TOKEN": {"from_env": "TOKEN", "guest_env": "TOKEN"}}
    assert policy["volumes"] == {"max": 2, "max_size": "128M", "allow": ["work"],
                                 "read_only": ["cache"]}
    narrow(governed)
    assert task(f"GET https://{target}/b", "GET http://a.unused.test/") == "200 403 403 "
    assert [seen["headers"]["Authorization"] for seen in secure.seen] == ["Bearer the-token"] * 2
    assert_denied(governed.run("--volume", "cache:/c", "sh"), "volumes.read_only")
    assert_denied(governed.run("--volume", "other:/o:ro", "sh"), "volumes.allow")
    assert_denied(governed.run("--secret", "TOKEN@a.unused.test", "sh"), "egress")


@pytest.mark.once
@pytest.mark.long
def test_a_dockerfiles_build(fresh_mayfly, tmp_path):
    governed = Governed(fresh_mayfly)
    governed.env.update(NO_POLICY)
    (tmp_path / "inbox/Dockerfile").write_text("FROM default\nRUN echo 1 >/one\n")

    def build(*options):
        return governed("image", "build", "app", "--task", governed.task, "--no-cache", *options,
                        "inbox")

    assert build().returncode == 0
    policy, _ = suggested(governed)
    assert policy["build"] and (policy["images"], policy["commands"]) == (["default"], ["/bin/sh"])
    narrow(governed)
    assert build().returncode == 0
    (tmp_path / "Dockerfile").write_text("FROM default\n")
    assert '"inputs"' in build("-f", "Dockerfile").stderr
