"""E2B's template API: through the SDKs, whose scenarios are in tests/clients, and directly."""

import hashlib
import json
import os
import random
import signal
import subprocess
import time

import pytest

import oci
import registries
from e2b_api import Box
from harness import PATIENCE, wait_until
from native_api import create_key, write_policy
from oci import busybox, file, tar
from registries import AUTH, PASSWORD, USER, scripted
from server import OWN_KEY, Server
from test_e2b_sdk import CLIENTS, client
from test_image_pull import guarded_by

pytestmark = pytest.mark.once

POLICY = {"images": ["default", "busybox"], "sessions": {}, "build": True,
          "limits": {"timeout": "20m", "memory": "1G", "cpus": 2}}
TOOLS = tar(*busybox("cat", "chown", "grep", "id", "mkdir", "sleep", "stat"))
FOREVER = {"type": "RUN", "args": ["echo running; sleep 9999"]}


def serve(mayfly, *flags, env=None, **policy):
    oci.stored(mayfly, "import", "busybox", "-", input=TOOLS)
    return Server(mayfly, POLICY | policy, "--pool", 0, *flags, env=env)


class Build:
    """One that has been requested."""

    def __init__(self, server, name, key=OWN_KEY, **fields):
        self.server, self.key = server, key
        self.reply = server.post("/v3/templates", {"name": name, **fields}, key=key)
        self.template = f"/templates/{self.reply.json.get('templateID')}"
        self.path = f"{self.template}/builds/{self.reply.json.get('buildID')}"

    def link(self, data):
        name = hashlib.sha256(data).hexdigest()
        return self.server.get(f"{self.template}/files/{name}", key=self.key).json

    def upload(self, data):
        return self.server.request("PUT", self.link(data)["url"], data, key=None)

    def start(self, *steps, **order):
        order = order if {"fromImage", "fromTemplate"} & {*order} else {
            "fromImage": "busybox", **order}
        started = self.server.post(f"/v2{self.path}", {"steps": steps, **order}, key=self.key)
        assert started.status == 202, started.body
        return self

    def status(self, offset=0):
        return self.server.get(f"{self.path}/status?logsOffset={offset}", key=self.key).json

    def await_line(self, line):
        wait_until(lambda: line in self.status()["logs"] or time.sleep(0.2))
        return self

    def failure(self):
        """Waits for the end. Returns its reason's message, or None if it is ready."""
        wait_until(lambda: self.status()["status"] != "building" or time.sleep(0.2))
        return self.status().get("reason", {}).get("message")


def copy_of(data, source="a"):
    return {"type": "COPY", "args": [source, "/a"], "filesHash": hashlib.sha256(data).hexdigest()}


def events(server, name):
    records = map(json.loads, server.audit.read_bytes().split(b"\n")[:-1])
    return [record for record in records if record["event"] == name]


def kept_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("scenario", [
    "a_server_is_running_when_the_sandbox_is_returned",
    *(pytest.param(name, marks=pytest.mark.long) for name in [
        "steps_mean_what_they_do_on_e2b", "a_dockerfile_on_an_image_with_only_busybox",
        "skipping_the_cache", "a_failure_names_its_step", "tags", "an_older_sdk"])])
def test_the_npm_sdk(fresh_mayfly, scenario):
    with serve(fresh_mayfly) as server, client(server, "e2b_templates") as run:
        run(scenario)


@pytest.mark.long
def test_the_python_sdk(fresh_mayfly):
    with serve(fresh_mayfly) as server:
        env = {name: value for name, value in os.environ.items() if not name.startswith("E2B_")}
        env |= {"E2B_API_URL": server.url, "E2B_SANDBOX_URL": server.url, "no_proxy": "127.0.0.1",
                "E2B_API_KEY": server.key, "E2B_DOMAIN": "e2b.invalid"}
        subprocess.run([CLIENTS / "e2b_python", CLIENTS / "e2b_templates.py"], env=env, check=True,
                       cwd=fresh_mayfly.cwd, timeout=4 * PATIENCE)


@pytest.mark.no_vm
def test_it_needs_a_grant(fresh_mayfly):
    with serve(fresh_mayfly, build=False) as server:
        refused = Build(server, "app").reply
        assert refused.status == 403 and '"build": true' in refused.json["message"]
        assert [event["action"] for event in events(server, "template")] == ["denied"]
        assert server.get("/v2/templates").json == []


@pytest.mark.no_vm
def test_bad_requests(fresh_mayfly):
    with serve(fresh_mayfly, sessions={"templates": {"max": 2}}) as server:
        for name, fields, status in [
            ("../x", {}, 400), ("", {}, 400), ("a:", {}, 400), ("a" * 129, {}, 400),
            ("a", {"tags": [1]}, 400), ("a", {"memoryMB": 2048}, 403),
            ("a", {"cpuCount": -1}, 400), ("a", {"maxCpuCount": 4}, 501),
        ]:
            assert Build(server, name, **fields).reply.status == status, (name, fields)
        build = Build(server, "App")
        assert build.reply.json["names"] == ["app"] and build.status()["status"] == "waiting"
        for order, status in [
            ({"fromImage": None}, 400), ({"fromTemplate": "b"}, 400), ({"fromImage": "a b"}, 400),
            ({"steps": [{"type": "ADD", "args": ["a"]}]}, 400), ({"steps": [1]}, 400),
            ({"steps": [{"type": "RUN"}]}, 400), ({"steps": [FOREVER] * 1001}, 413),
            ({"steps": [{"type": "COPY", "args": ["a", "b"], "filesHash": "../turn"}]}, 400),
            ({"fromImageRegistry": {"type": "aws"}}, 501), ({"startCmd": "x" * 20000}, 413),
        ]:
            reply = server.post(f"/v2{build.path}", {"fromImage": "busybox", **order})
            assert reply.status == status, (order, reply.body)
        assert "were not uploaded" in build.start(copy_of(b"absent")).failure()
        assert server.post(f"/v2{build.path}", {"fromImage": "busybox"}).status == 409
        # The name whose build failed gives way, but those that wait do not.
        assert [Build(server, name).reply.status for name in "bcd"] == [202, 202, 429]


@pytest.mark.no_vm
def test_uploads(fresh_mayfly):
    with serve(fresh_mayfly, sessions={"templates": {"max_size": "2M"}}) as server:
        build = Build(server, "app")
        first, second = b"1" * 600000, b"2" * 600000
        url = build.link(first)["url"]
        for wrong in [url[:-1], url.replace("expires=", "expires=1"), url.replace("key=", "key=x"),
                      url.replace(hashlib.sha256(first).hexdigest(), "0" * 64)]:
            assert server.request("PUT", wrong, b"x", key=None).status == 401
        assert not build.link(first)["present"]
        assert build.upload(first).status == 200 and build.link(first)["present"]
        assert [build.upload(data).status for data in (first, second, first * 2)] == [200, 429, 413]
        for old in fresh_mayfly.home.glob("e2b/*/uploads/*"):
            os.utime(old, (0, 0))
        assert build.upload(second).status == 200 and not build.link(first)["present"]
        assert server.request("DELETE", build.template).status == 204
        assert [*fresh_mayfly.home.glob("e2b/*/uploads/*")] == []


@pytest.mark.no_vm
def test_a_base_needs_the_policys_grant(fresh_mayfly):
    with scripted(lambda request: request.reply(404)) as registry, \
            serve(fresh_mayfly, images=[f"{registry.address}/team/*"]) as server:
        own = {"type": "registry", "username": USER, "password": PASSWORD}
        for order, cause in [
            ({"fromImage": "busybox"}, '"images"'), ({"fromTemplate": "busybox"}, "not found"),
            ({"fromImage": f"{registry.address}/other/app"}, '"images"'),
            ({"fromImage": f"{registry.address}/other/app", "fromImageRegistry": own}, '"images"'),
            ({"fromImage": f"{registry.address}/team/app"}, '"pull"'),
            ({"fromImage": f"{registry.address}/team/app", "fromImageRegistry": own}, '"pull"'),
        ]:
            build = Build(server, "app").start(**order)
            assert cause in build.failure() and build.status()["reason"]["step"] == "base"
    assert registry.seen == []


@pytest.mark.no_vm
def test_a_redirect_does_not_borrow_the_operators_credentials(fresh_mayfly, tmp_path):
    layout = registries.serving([TOOLS], tmp_path / "image")

    def redirect(request):
        request.reply(307, Location=f"http://{private.address}{request.path}")

    with scripted(guarded_by(AUTH, layout)) as private, scripted(redirect) as granted:
        (tmp_path / "config.json").write_text(json.dumps(
            {"auths": {private.address: {"auth": AUTH}, granted.address: {"auth": AUTH}}}))
        with serve(fresh_mayfly, env={"DOCKER_CONFIG": str(tmp_path)}, pull=True,
                   images=[f"{granted.address}/*"]) as server:
            name = f"{granted.address}/app"
            assert "401" in Build(server, "app").start(fromImage=name).failure()
            assert {auth for _, auth, _ in private.seen} == {None}

            granted.answer = guarded_by(AUTH, layout)
            wrong = {"type": "registry", "username": USER, "password": "wrong"}
            build = Build(server, "app").start(fromImage=name, fromImageRegistry=wrong)
            assert "refused the credentials" in build.failure()
            assert "Basic " + AUTH not in {auth for _, auth, _ in granted.seen}


@pytest.mark.long
def test_all_is_private_to_a_key(fresh_mayfly, tmp_path):
    layout = registries.serving([TOOLS], tmp_path / "image")
    with scripted(guarded_by(AUTH, layout)) as registry:
        policy = POLICY | {"images": ["busybox", f"{registry.address}/*"], "pull": True}
        path = write_policy(fresh_mayfly, "other.json", **policy)
        other = create_key(fresh_mayfly, "other", "--policy", path)
        with serve(fresh_mayfly, "--keys", "keys.json", **policy) as server:
            data = tar(file("a", "mine"))
            base = f"{registry.address}/app"
            own = {"type": "registry", "username": USER, "password": PASSWORD}
            marker = {"type": "RUN", "args": ["echo ran; cat /proc/*/environ >~/seen; true"]}
            build = Build(server, "app")
            build.upload(data)
            build.start(copy_of(data), marker, fromImage=base, fromImageRegistry=own)
            assert build.failure() is None
            with Box(server, templateID="app") as box:
                assert box.sh("cat /a") == "mine"
                assert "w rd" not in box.sh("cat ~/seen")
            for secret in b"w rd", AUTH.encode():
                assert secret not in kept_bytes(fresh_mayfly.home) + server.audit.read_bytes()
                assert secret not in server.log_file.read_bytes()
            assert oci.names(fresh_mayfly) == ["default", "busybox"]

            ids = build.reply.json
            for target in [build.template, f"{build.path}/status", f"{build.template}/tags",
                           "/templates/aliases/app", f"{build.template}/files/{'0' * 64}"]:
                assert server.get(target, key=other).status == 404, target
            assert server.request("DELETE", build.template, key=other).status == 404
            for name in "app", ids["templateID"], ids["buildID"]:
                assert server.post("/sandboxes", {"templateID": name}, key=other).status == 403
            theirs = Build(server, "app", key=other)
            assert theirs.template != build.template and not theirs.link(data)["present"]
            assert "needs credentials" in theirs.start(fromImage=base).failure()
            for key in OWN_KEY, other:
                again = Build(server, "second", key=key).start(marker)
                assert again.failure() is None and "ran" in again.status()["logs"]


@pytest.mark.long
def test_the_quota_and_what_a_deletion_frees(fresh_mayfly):
    with serve(fresh_mayfly, sessions={"templates": {"max_size": "5M"}}) as server:
        def build_noise(name):
            data = tar(file("a", random.Random(name).randbytes(2000000)))
            build = Build(server, name)
            assert build.upload(data).status == 200
            return build.start(copy_of(data)).failure()

        assert [build_noise("a"), build_noise("b")] == [None, None]
        assert "5M" in build_noise("c").replace(".0 MiB", "M")
        assert server.request("DELETE", "/templates/a").status == 204
        assert build_noise("c") is None


@pytest.mark.long
def test_builds_count_against_capacity_and_can_be_cancelled(fresh_mayfly):
    with serve(fresh_mayfly) as server:
        first = Build(server, "a", memoryMB=200).start(FOREVER).await_line("running")
        assert server.metric("mayfly_memory_reserved_bytes") == 200 << 20
        queued = Build(server, "b").start(FOREVER)
        queued.await_line("Waiting for this key's earlier builds")
        assert server.request("DELETE", first.path).status == 204
        assert first.failure() == "the build was cancelled"
        queued.await_line("running")
        newer = Build(server, "b").start(FOREVER).await_line("running")
        assert "replaced" in queued.failure()
        assert server.request("DELETE", newer.template).status == 204
        server.await_metric("mayfly_memory_reserved_bytes", 0)
        assert [each["action"] for each in events(server, "template") if each["name"] == "b"] == [
            "requested", "start", "requested", "cancelled", "start", "cancelled", "delete"]

        last = Build(server, "c").start(FOREVER).await_line("running")
        server.write_policy(POLICY | {"build": False})
        server.reload()
        assert "may no longer build" in last.failure()


@pytest.mark.long
def test_a_build_ends_at_its_timeout(fresh_mayfly):
    with serve(fresh_mayfly, sessions={"templates": {"timeout": "1s"}}) as server:
        assert "sessions.templates.timeout" in Build(server, "a").start(FOREVER).failure()


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_fails_builds_and_keeps_templates(fresh_mayfly, number):
    with serve(fresh_mayfly) as server:
        assert Build(server, "a").start(startCmd="echo up >>~/log", readyCmd="test -s ~/log"
                                        ).failure() is None
        running = Build(server, "a").start(FOREVER).await_line("running")
        queued = Build(server, "b").start(FOREVER)
        server.restart(number)
        for build in running, queued:
            assert build.status()["reason"]["message"] == "the server stopped during the build"
        assert "running" in running.status()["logs"]
        wait_until(lambda: json.loads(fresh_mayfly("ps", "--json").stdout) == [])
        order = {"templateID": "a", "timeout": 1200}
        same = [server.post("/sandboxes", order, headers={"Idempotency-Key": "k"}) for _ in "12"]
        with Box(server, about=same[1].json) as box:
            assert box.id == same[0].json["sandboxID"] and box.sh("cat ~/log") == "up\n"


@pytest.mark.long
def test_a_templates_sandbox_can_be_copied_and_outlives_it(fresh_mayfly):
    with serve(fresh_mayfly, sessions={"snapshots": {}}) as server:
        assert Build(server, "a").start({"type": "RUN", "args": ["echo x >f"]}).failure() is None
        with Box(server, templateID="a") as box:
            assert server.request("DELETE", "/templates/a").status == 204
            assert fresh_mayfly("image", "prune").returncode == 0
            assert server.post(f"{box.path}/pause", {"memory": False}).status == 204
            assert server.post(f"{box.path}/connect", {"timeout": 1200}).status == 201
            assert box.sh("cat f") == "x\n"
