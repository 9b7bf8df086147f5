"""The clients in tools/clients, as a wheel and a tarball, and their private server."""

import base64
import json
import os
import random
import shutil
import signal
import subprocess
import threading

import manual
import oci
import pytest
from harness import PATIENCE, ROOT, Mayfly, arguments_of, descendants, is_running, wait_until
from own_clients import (
    NODE, PYTHON, SOURCES, Programs, finish, forward, install_tarball, install_wheel, mock_server,
    tool,
)
from policies import ENGINES
from registries import scripted, serving
from server import Server, UnixConnection
from trees import write_files

LANGUAGES = ["python", "node"]
only_python = pytest.mark.parametrize("language", ["python"])
POLICY = {
    "version": 1, "engines": ENGINES, "images": ["default"], "commands": ["sleep"], "sessions": {},
    "tools": {"echo": {"command": ["cat"], "input_schema": {"type": "object"}},
              "fail": {"command": ["false"]}, "read": {"command": ["true"]},
              "pay": {"command": ["cat"], "approval": True}},
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    install_tarball(folder)
    return folder, install_wheel(folder)


@pytest.fixture(params=LANGUAGES)
def language(request):
    return request.param


@pytest.fixture
def programs(language, vmless_mayfly, installed):
    folder = vmless_mayfly.cwd
    (folder / "policy.json").write_text(json.dumps(POLICY))
    write_files(folder / "project", {
        "run": "#!/bin/sh\n", ".git/HEAD": "", "a.pyc": "", "cache/a": "", "ab.tmp": "",
        "sub/cache/k1.tmp": "", "sub/b.pyc": "", "sub/ab.tmp": ""})
    (folder / "project/large").write_bytes(random.Random(1).randbytes(5 << 20))
    for name in ("run", "large"):
        (folder / "project" / name).chmod(0o755)
    (folder / "project/empty").mkdir()
    (folder / "project/link").symlink_to("../policy.json")
    os.mkfifo(folder / "project/fifo")
    return Programs(language, vmless_mayfly, *installed)


@pytest.fixture
def real_programs(language, fresh_mayfly, installed):
    return Programs(language, fresh_mayfly, *installed)


def environment(server, url=None):
    return {"MAYFLY_URL": url or server.url, "MAYFLY_API_KEY": server.key}


def listed(mayfly, *command):
    return json.loads(mayfly(*command, "--json").stdout)


@pytest.mark.no_vm
def test_runs_need_no_server(programs):
    programs.passes("runs")


@pytest.mark.no_vm
def test_sandboxes_take_commands_files_and_requests(programs):
    assert programs.passes("sandboxes").splitlines() == [
        ". d 755 ", "./.git d 755 ", "./.git/HEAD f 644 ", "./empty d 755 ", "./large f 755 ",
        "./link l 777 ../policy.json", "./run f 755 ", "./sub d 755 ", "./sub/cache d 755 ",
        "./sub/cache/k1.tmp f 644 "]


@pytest.mark.no_vm
def test_tools_approvals_tasks_and_denials(programs):
    rules = {**POLICY, "sequences": [{"after": "read", "deny": "pay"}]}
    (programs.mayfly.cwd / "policy.json").write_text(json.dumps(rules))
    programs.passes("tools")


@pytest.mark.no_vm
@only_python
@pytest.mark.parametrize("scenario", ["asynchronous", "threads_and_forks"])
def test_python_programs_do_many_things_at_once(programs, scenario):
    programs.passes(scenario)
    wait_until(lambda: not any(programs.sockets.iterdir()))


@pytest.mark.long
@pytest.mark.no_vm
@only_python
@pytest.mark.parametrize("scenario", ["asynchronous", "threads_and_forks"])
def test_they_do_so_over_tcp(programs, scenario):
    with Server(programs.mayfly, {**POLICY, "commands": ["echo"]}) as server:
        programs.passes(scenario, env=environment(server))


@pytest.mark.no_vm
def test_a_server_that_cannot_start_says_why(programs):
    programs.passes("cannot_start")
    wait_until(lambda: not any(programs.sockets.iterdir()))


def hold(programs, ending="", **options):
    """Returns a program that has a private server, and the ids of its processes."""
    program = programs.scenario("hold", ending, stdin=subprocess.PIPE, start_new_session=True,
                                **options)
    assert program.stdout.readline(), program.stderr.read()
    below = descendants(program.pid)
    return program, [pid for pid in below if "python" not in arguments_of(pid)[0]]


def servers_among(pids):
    """The watchdog and the server."""
    return [pid for pid in pids if "--private" in arguments_of(pid)]


def assert_nothing_is_left(programs, pids):
    wait_until(lambda: not any(map(is_running, pids)))
    assert listed(programs.mayfly, "ps") == [] and len(listed(programs.mayfly, "snapshot", "list"))
    assert not [*programs.sockets.iterdir(), *programs.mayfly.home.glob("runs/*")]


@pytest.mark.no_vm
@pytest.mark.parametrize("language, ending", [
    *((language, ending) for language in LANGUAGES for ending in ("exit", "killed", "ctrl-c")),
    ("python", "forked"), ("python", "server killed")])
def test_a_private_server_ends_with_its_program(programs, ending):
    program, pids = hold(programs, ending)
    with program:
        [folder] = programs.sockets.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
        if ending == "exit":
            print(file=program.stdin, flush=True)
            assert program.wait(PATIENCE) == 0
        elif ending == "ctrl-c":
            os.killpg(program.pid, signal.SIGINT)
            assert program.stdout.readline() == "survived\n"
        else:
            os.kill(servers_among(pids)[1] if ending == "server killed" else program.pid, 9)
        assert_nothing_is_left(programs, pids)
        program.kill()


@pytest.mark.long
@pytest.mark.no_vm
@only_python
def test_private_servers_end_only_their_own_sandboxes_and_orphans(programs):
    mayfly = programs.mayfly
    orphaning, pids = hold(programs)
    with orphaning, Server(mayfly, POLICY) as server:
        for sent in (signal.SIGSTOP, signal.SIGKILL):
            for pid in servers_among(pids):
                os.kill(pid, sent)
        orphaning.kill()
        others = {mayfly("create", "--name", "work").stdout.strip(),
                  server.post("/v1/sandboxes", {"name": "work"}).json["id"]}
        settings = {"MAYFLY_API_KEY": server.key, "TMPDIR": "/" + "long" * 30}
        for program, _ in [hold(programs, env=settings), hold(programs)]:
            print(file=program.stdin, flush=True)
            finish(program)
        assert {each["id"] for each in listed(mayfly, "ps")} == others
        assert server.post("/v1/sandboxes/work/exec", {"command": ["true"]}).json["ok"]


@pytest.mark.no_vm
def test_with_no_policy_only_the_native_api_is_served(vmless_mayfly):
    with vmless_mayfly.popen("serve", "--private", "--pool", 0, stdin=subprocess.PIPE) as server:
        report = json.loads(server.stdout.readline())

        def status(method, path, key=report["key"], body="{}"):
            connection = UnixConnection(report["url"].removeprefix("unix:"))
            headers = {"Host": "x", "X-API-KEY": key, "Content-Type": "application/json"}
            connection.request(method, path, body if method == "POST" else None, headers)
            return connection.getresponse().status

        assert [status("POST", path) for path in ("/sandboxes", "/mcp", "/v1/keys")] == [403] * 3
        assert [status("GET", path) for path in ("/v1/keys", "/v1/tools", "/metrics")] == [200] * 3
        hooked = '{"webhook": "https://a.test", "command": ["true"]}'
        assert status("POST", "/v1/run", body=hooked) == 400
        assert status("POST", "/v1/sandboxes", report["approver_key"]) == 403
        assert status("GET", "/v1/tools", "wrong") == 401
        server.communicate(timeout=PATIENCE)
    assert server.returncode == 0


@pytest.mark.no_vm
def test_lost_answers_never_run_a_command_twice(programs):
    lost = set()

    def lose_first(request):
        reply = forward(request, server.address)
        kind = request.command, request.path.count("/"), request.body
        is_first = kind not in lost
        lost.add(kind)
        return None if is_first and (b"{" in request.body or "/runs/" in request.path) else reply

    with Server(programs.mayfly, POLICY) as server, mock_server(lose_first) as (url, requests):
        programs.passes("unreliable", env=environment(server, url))
    keys = [each.headers["Idempotency-Key"] for each in requests if each.command == "POST"]
    assert keys == [keys[0], keys[0], keys[2], keys[2], None] and keys[0] != keys[2]


@pytest.mark.long
@pytest.mark.no_vm
def test_a_servers_certificate_is_checked(programs):
    tool("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-addext",
         "subjectAltName=IP:127.0.0.1", "-out", "cert.pem", "-keyout", "key.pem",
         cwd=programs.mayfly.cwd)
    flags = ["--tls-cert", "cert.pem", "--tls-key", "key.pem"]
    with Server(programs.mayfly, POLICY, *flags) as server:
        programs.passes("secure", env=environment(server, f"https://{server.address}"))


@pytest.mark.long
@pytest.mark.no_vm
def test_an_interrupted_caller_cancels_its_stored_run(programs):
    with Server(programs.mayfly, {**POLICY, "limits": {"timeout": 600}}) as server, mock_server(
            lambda request: forward(request, server.address)) as (url, requests):
        program = programs.scenario("interrupted", env=environment(server, url))
        wait_until(lambda: len(requests) == 2 or program.poll() is not None)
        program.send_signal(signal.SIGUSR1)
        finish(program)


@pytest.mark.long
@pytest.mark.no_vm
@pytest.mark.parametrize("is_accepted", [True, False], ids=["accepted", "on its way"])
def test_a_caller_that_has_no_id_yet_cancels_by_its_key(programs, is_accepted):
    held, released, statuses = threading.Event(), threading.Event(), []

    def delay(request):
        if request.path != "/v1/run":
            return forward(request, server.address)
        reply = is_accepted and forward(request, server.address)
        held.set()
        released.wait(PATIENCE)
        statuses.append((reply or forward(request, server.address))[0])

    with Server(programs.mayfly, {**POLICY, "limits": {"timeout": 600}}) as server, mock_server(
            delay) as (url, _):
        program = programs.scenario("interrupted_early", env=environment(server, url))
        assert held.wait(PATIENCE)
        program.send_signal(signal.SIGUSR1)
        finish(program)
        released.set()
        assert wait_until(lambda: statuses) == [202 if is_accepted else 409]
        results = server.get("/v1/audit?event=result").json["records"]
        assert [each["status"] for each in results] == ["cancelled"] * is_accepted
        assert len(server.get("/v1/runs").json["runs"]) == is_accepted
        assert server.post("/v1/run/cancel").status == 400
        for _ in range(2):
            assert server.post("/v1/run/cancel", headers={"Idempotency-Key": "k"}).status == 204


@pytest.mark.long
@pytest.mark.no_vm
def test_a_broken_upload_leaves_the_old_file(programs):
    def drop_large(request):
        is_large = request.command == "PUT" and request.body != b"old"
        return None if is_large else forward(request, server.address)

    with Server(programs.mayfly, POLICY) as server, mock_server(drop_large) as (url, _):
        programs.passes("broken_upload", env=environment(server, url))


@pytest.mark.no_vm
def test_a_policy_need_not_be_a_file(programs):
    programs.passes("inline_policy")
    suggested = programs.mayfly("policy", "suggest", "--task", "inline")
    assert str(programs.mayfly.cwd / "project/run") in suggested.stdout, suggested.stderr
    assert {path.stat().st_mode & 0o777 for path in programs.mayfly.home.glob("policies/*")} == {
        0o600}


@pytest.mark.long
@pytest.mark.once
@only_python
def test_a_private_server_pulls_an_image(real_programs, tmp_path):
    layout = serving([oci.tar(*oci.busybox())], tmp_path / "layout")
    with scripted(lambda request: request.reply(200, request.content(layout))) as registry:
        real_programs.passes("pull", f"{registry.address}/app:1",
                             env={"DOCKER_CONFIG": str(tmp_path)})


@pytest.mark.no_vm
def test_keys_and_files_stay_where_they_belong(programs):
    key, folder = "e2b_" + "5ec" * 13, programs.mayfly.cwd

    def mislead(request):
        if request.path == "/v1/tools/files":
            files = [{"path": path, "content_base64": base64.b64encode(b"new").decode()}
                     for path in json.loads(request.body)["input"]]
            return 200, {}, {"id": "1", "status": "exited", "files": files, "skipped": [],
                             "denials": [], "usage": {}, "sandbox": {}}
        return {"/v1/tools/redirect": (307, {"Location": elsewhere}, b""),
                "/v1/tools/html": (200, {}, b"<html>"),
                "/v1/run": (200, {}, b'{"event":"keepalive"}\n')}.get(request.path)

    write_files(folder, {"outside/file": "old"})
    (folder / "saved").mkdir()
    (folder / "saved/out").symlink_to("../outside")
    (folder / "saved/link").symlink_to("../outside/file")
    with mock_server(lambda _: None) as (elsewhere, strays), mock_server(mislead) as (url, seen):
        proxies = {name: elsewhere for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY")}
        shown = programs.passes("misled", url, key, env=proxies)
    assert not strays and "redirect" in shown and key not in shown
    assert {each.headers["Authorization"] for each in seen} == {f"Bearer {key}"}
    assert (folder / "outside/file").read_text() == "old" and not [*folder.rglob("escaped")]
    assert sorted(str(path.relative_to(folder / "saved")) for path in folder.glob("saved/**/*")
                  if path.is_file()) == ["absolute", "link", "p/*", "p/*.4"]


@pytest.mark.no_vm
@pytest.mark.parametrize("entries, complaint", [
    ([{"path": "../a", "content": ""}], "'..'"), ([{"path": "/a", "folder": True}], "empty"),
    ([{"path": "a", "folder": True}, {"path": "a", "content": ""}], "twice"),
    ([{"path": "a/b", "content": ""}, {"path": "a", "link": "/etc"}], "not a folder"),
    ([{"path": "a", "link": "b", "content": ""}], "only"), ([{"path": "a"}], "content"),
    ([{"path": "a", "link": "b" * 5000}], "too long"), ([1], "path"),
])
def test_a_folder_that_is_no_tree_is_refused(folder_server, entries, complaint):
    reply = folder_server.post(
        "/v1/run", {"command": ["sleep", "0"], "files": [{"path": "d", "entries": entries}]})
    assert reply.status == 400 and complaint in reply.json["error"]["message"]


@pytest.fixture(scope="module")
def folder_server(tmp_path_factory):
    mayfly = Mayfly(tmp_path_factory.mktemp("state") / "mayfly", tmp_path_factory.mktemp("work"))
    with Server(mayfly, POLICY, "--pool", 0) as server:
        yield server


@pytest.mark.long
def test_saved_state_lasts_between_programs(real_programs):
    real_programs.passes("saved_state")
    assert [each["name"] for each in listed(real_programs.mayfly, "volume", "list")] == ["copy"]


@pytest.mark.long
@pytest.mark.once
def test_a_private_server_grants_egress_and_secrets(real_programs):
    with mock_server(lambda _: (200, {}, b"hello")) as (url, _):
        grant = f"site.test:{url.rpartition(':')[2]}=127.0.0.1"
        real_programs.passes("egress", grant, env={"TOKEN": "a-secret"})


@pytest.mark.long
@pytest.mark.once
def test_the_manuals_examples_work(real_programs, language):
    folder = real_programs.mayfly.cwd
    (folder / "tools").symlink_to(ROOT / "tools")
    tool(PYTHON, ROOT / "tools/examples/invoice/make_invoice.py", folder / "invoice.pdf")
    write_files(folder, {"project/main.py": "old = 1\n"})
    blocks = list(manual.blocks("docs/sdk.md"))
    write_files(folder, {each.detail: each.text for each in blocks if each.note == "file"})
    wanted, words = ("python", ["-c"]) if language == "python" else (
        "js", ["--input-type=module", "-e"])
    examples = [pair for pair in zip(blocks, blocks[1:]) if pair[0].language == wanted]
    assert len(examples) == sum(each.language == wanted for each in blocks) > 0
    (folder / "server").mkdir()
    elsewhere = Mayfly(real_programs.mayfly.home, folder / "server")
    with Server(elsewhere, POLICY, "--pool", 0) as server:
        for code, shown in examples:
            env = environment(server) if "MAYFLY_URL" in code.text else {}
            printed = finish(real_programs.start(*words, code.text, env=env))
            assert shown.note == "output" and manual.matches(shown.text, printed), code.place


@pytest.mark.long
@pytest.mark.no_vm
def test_the_clients_install_from_a_fresh_clone(tmp_path):
    for name in tool("git", "ls-files", "tools/clients", cwd=ROOT).splitlines():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    tool(PYTHON, "-m", "pip", "install", "--target", "site", "./tools/clients/python", cwd=tmp_path)
    tool(PYTHON, "-S", "-c", "import mayfly; mayfly.AsyncClient", env={"PYTHONPATH": "site"},
         cwd=tmp_path)
    assert (tmp_path / "site/mayfly/py.typed").exists()
    (tmp_path / "package.json").write_text("{}")
    tool("npm", "install", "--no-audit", "./tools/clients/typescript", cwd=tmp_path)
    tool(NODE, "--input-type=module", "-e", "import { run } from 'mayfly'", cwd=tmp_path)


@pytest.mark.no_vm
def test_the_clients_have_mayflys_version(mayfly):
    version = mayfly("--version").stdout.split()[1]
    assert f'version = "{version}"' in (SOURCES / "python/pyproject.toml").read_text()
    assert json.loads((SOURCES / "typescript/package.json").read_text())["version"] == version
