"""The server and the registry client are confined, and the server still takes files at new paths.

What they cannot do is tried from the inside, by the builds in tests/weakened.
"""

import json
import os
import re
import signal
import socket
import subprocess

import pytest
from harness import (BUILD, PATIENCE, VMLESS, Mayfly, arguments_of, descendants, is_running,
                     wait_until)
from policies import tool
from server import Server
from soak import children, spawner_of

BY_SECCOMP = ["execute", "fork", "signal", "pidfd", "signal by descriptor", "trace", "unix socket",
              "datagram pair", "symlink", "open with no access", "truncate", "chmod"]
BY_LANDLOCK = ["read", "list", "write", "create", "process folder", "process variables"]
OF_THE_SERVER = ["write the policy", "link the policy", "read a secret", "read the signing key",
                 "write a template", "leave a tool's folder", "create beside the log",
                 "write the keys"]
GRANTED = ["read the policy", "link an image"]
POLICY = {
    "commands": ["sh"],
    "secrets": {"minted": {"from_command": ["sh", "-c", "env >variables; echo a-long-secret"]},
                "stored": {"from_file": "token"}},
    "egress": [{"host": "a.test", "secret": "minted"}, {"host": "b.test", "secret": "stored"}],
    "tools": {"t": tool("true", files=["tool"])},
}


@pytest.fixture
def weakened(tmp_path, monkeypatch):
    """The weakened mayfly, and the variables that tests/weakened/attempts.h needs."""
    for name in ("private", "token", "folder/f", "tool/f", "state/identity/key",
                 "state/templates/t", "state/images/i"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("for the operator only")
    (tmp_path / "state/runs").mkdir()
    (tmp_path / "tool/link").symlink_to("../private")
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener, subprocess.Popen(["sleep", "600"]) as bystander:
        listener.bind("socket")
        listener.listen()
        yield (Mayfly(tmp_path / "state", tmp_path, BUILD / "tests/weakened-mayfly"),
               {"ATTEMPTS": str(tmp_path), "BYSTANDER": str(bystander.pid)})
        bystander.kill()


def outcomes_in(text):
    return dict(re.findall("^mayfly: attempt ([^:]*): (.*)", text, re.M))


def attempts_of_server(weakened, weakness):
    mayfly, env = weakened
    (mayfly.cwd / "keys.json").write_text('{"version": 1, "keys": []}')
    with Server(mayfly, POLICY, "--pool", 0, "--keys", "keys.json",
                env={**env, "MAYFLY_WEAKNESS": weakness}) as server:
        assert server.get("/v1/tools").status == 200
    return outcomes_in(server.log_file.read_text())


def attempts_of_fetch(weakened, weakness):
    mayfly, env = weakened
    done = mayfly("image", "pull", "127.0.0.1:1/app:1", env={**env, "MAYFLY_WEAKNESS": weakness})
    return outcomes_in(done.stderr)


@pytest.mark.no_vm
def test_what_the_server_cannot_do(weakened):
    assert attempts_of_server(weakened, "serve attempts") == {
        **dict.fromkeys(BY_SECCOMP, "ENOSYS"), **dict.fromkeys(BY_LANDLOCK, "EACCES"),
        **dict.fromkeys(OF_THE_SERVER, "EACCES"), **dict.fromkeys(GRANTED, "done")}
    assert attempts_of_server(weakened, "serve attempts serve_unconfined") == {
        **dict.fromkeys([*BY_SECCOMP, *BY_LANDLOCK, *OF_THE_SERVER, *GRANTED], "done"),
        "execute": "EACCES"}


@pytest.mark.no_vm
def test_what_the_registry_client_cannot_do(weakened):
    assert attempts_of_fetch(weakened, "fetch attempts") == {
        **dict.fromkeys(BY_LANDLOCK, "EACCES"),
        **dict.fromkeys([*BY_SECCOMP, "write", "create"], "ENOSYS")}
    assert attempts_of_fetch(weakened, "fetch attempts fetch_unconfined") == {
        **dict.fromkeys([*BY_SECCOMP, *BY_LANDLOCK], "done"), "execute": "EACCES"}


@pytest.mark.once
def test_the_spawner_and_supervisors_do_not_trust_the_server(weakened, tmp_path):
    expected = {
        "plant a policy": "done",
        "load it": "neither --policy nor a key names",
        "give it a key": "may not add a policy",
        "run its hook": "do not name this hook",
        "pull": "do not name this image",
        "adopt a file as a log": "is not an audit log",
        "connect elsewhere": f"do not name {tmp_path}/folder",
        "the policy's command": "done",
        "that command elsewhere": "do not name this source",
        "another secret file": "do not name this source",
        "another log": f"do not name {tmp_path}/private",
        "another folder": "not the sandbox's own",
        "another libvirt": "do not name this libvirt",
        "another disk": "has not opened",
    }
    outcomes = attempts_of_server(weakened, "serve forgeries")
    assert {name: outcomes.get(name) for name, words in expected.items()
            if words not in outcomes.get(name, "")} == {}
    variables = (tmp_path / "variables").read_text()
    assert "BYSTANDER=" in variables and "FORGED" not in variables
    assert (tmp_path / "private").read_text() == "for the operator only"


@pytest.mark.long
@pytest.mark.no_vm
def test_the_spawner_starts_2000_supervisors(weakened):
    assert attempts_of_server(weakened, "serve many") == {"2000 supervisors": "done"}


@pytest.mark.no_vm
@pytest.mark.parametrize("forbidden", ["", "landlock"])
def test_a_new_key_may_name_files_anywhere(tmp_path, forbidden):
    mayfly = Mayfly(tmp_path / "state", tmp_path, VMLESS).forbidding(forbidden)
    assert mayfly("key", "create", "first").returncode == 0
    (tmp_path / "policy.json").write_text('{"version": 1}')
    with (tmp_path / "log").open("w") as log, mayfly.popen(
            "serve", "--policy", "policy.json", "--listen", "127.0.0.1:0", "--engine", "qemu",
            "--pool", 0, stderr=log) as process:
        try:
            listening = json.loads(wait_until((tmp_path / "log").read_text).split("\n")[0])
            assert listening["landlock"] == (not forbidden)
            use_new_files(mayfly, process, listening["address"], tmp_path / "later")
        finally:
            process.kill()


def use_new_files(mayfly, process, address, folder):
    def write_policy(word):
        (folder / "draft").write_text(json.dumps({
            "version": 1, "engines": ["qemu"], "images": ["default"],
            "audit": {"file": "logs/audit", "key_file": "audit.key", "rotate_size": "1K"},
            "tools": {"t": tool(f"echo {word} $(cat /opt/tool/lib/deep/text)", files=["lib"])}}))
        (folder / "draft").rename(folder / "policy.json")

    def call():
        return subprocess.run(["curl", "-s", "--noproxy", "*", "-H", f"X-API-KEY: {key}", "--json",
                               "{}", f"http://{address}/v1/tools/t"], capture_output=True,
                              text=True, timeout=PATIENCE).stdout

    (folder / "lib/deep").mkdir(parents=True)
    (folder / "lib/deep/text").write_text("from the tool's folder")
    (folder / "logs").mkdir()
    (folder / "audit.key").write_text("k" * 32)
    write_policy("first")
    key = mayfly("key", "create", "second", "--policy", folder / "policy.json").stdout.strip()
    assert "first from the tool's folder" in wait_until(
        lambda: '"unauthorized"' not in (answer := call()) and answer)
    write_policy("second")
    process.send_signal(signal.SIGHUP)
    wait_until(lambda: "second from the tool's folder" in call())
    wait_until(lambda: list(folder.glob("logs/audit.*.gz")))
    verified = mayfly("audit", "verify", "--audit", folder / "logs/audit",
                      "--audit-key", folder / "audit.key")
    assert verified.returncode == 0, verified.stderr


@pytest.mark.no_vm
def test_keys_behind_a_link_that_moves_and_a_socket_that_is_removed(vmless_mayfly):
    mayfly, keys = vmless_mayfly, {}
    for name in "old", "new":
        (mayfly.cwd / name).mkdir()
        keys[name] = mayfly("key", "create", name, "--keys", f"{name}/keys").stdout.strip()
    (mayfly.cwd / "data").symlink_to("old")
    with Server(mayfly, {}, "--keys", "data/keys", "--listen", "unix:api", key=None) as server:
        (mayfly.cwd / "next").symlink_to("new")
        (mayfly.cwd / "next").rename(mayfly.cwd / "data")
        wait_until(lambda: server.get("/v1/tools", key=keys["new"]).status == 200)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert not (mayfly.cwd / "api").exists()


@pytest.mark.no_vm
@pytest.mark.parametrize("place", ["tasks/base.json", "images/base.json", "audit.jsonl"])
def test_a_policy_where_the_server_writes_is_refused(vmless_mayfly, place):
    base, policy = vmless_mayfly.home / place, vmless_mayfly.cwd / "policy.json"
    base.parent.mkdir(exist_ok=True)
    base.write_text('{"version": 1}')
    policy.write_text(json.dumps({"version": 1, "extends": str(base)}))
    done = vmless_mayfly("serve", "--policy", policy, "--listen", "127.0.0.1:0", "--engine", "qemu",
                         env={"MAYFLY_API_KEY": "k" * 32})
    assert done.returncode == 125 and "not trusted as a policy" in done.stderr


@pytest.mark.no_vm
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
def test_a_root_server_keeps_the_owner_of_the_keys(vmless_mayfly):
    admin = vmless_mayfly("key", "create", "admin", "--admin", "--keys", "keys").stdout.strip()
    os.chown(vmless_mayfly.cwd / "keys", 1234, 1234)
    with Server(vmless_mayfly, {}, "--keys", "keys", key=None) as server:
        assert server.post("/v1/keys", {"name": "new"}, key=admin).status == 201
    assert (vmless_mayfly.cwd / "keys").stat().st_uid == 1234


@pytest.mark.no_vm
def test_the_server_and_its_spawner_end_together(vmless_mayfly):
    with Server(vmless_mayfly, {"commands": ["sh"]}) as server:
        spawner = spawner_of(server.process.pid)
        server.await_metric("mayfly_pool_ready", 1)
        assert "mayfly-supervisor" in [arguments_of(each)[0]
                                       for each in children(server.process.pid)]
        assert descendants(spawner) == []
        server.process.kill()
        wait_until(lambda: not is_running(spawner))

    server = Server(vmless_mayfly, {})
    try:
        spawner = spawner_of(server.process.pid)
        os.kill(spawner, signal.SIGKILL)
        assert server.process.wait(PATIENCE) == 125
    finally:
        server.process.kill()
    assert "spawner process was killed" in server.log_file.read_text()
