"""Volumes through the server: its two APIs, the pool, and pausing."""

import os
import time

import pytest
from e2b_api import Box
from harness import PATIENCE, assert_refused, wait_until
from native_api import Sandbox, shared_server
from policies import ENGINE, tool
from server import Server
from small_disk import on_tmpfs
from test_e2b_sdk import client
from volumes import archive_of, described, files_in, new_volume, session, succeed

POLICY = {"commands": ["sh"], "sessions": {"snapshots": {}}, "volumes": {},
          "limits": {"timeout": "10m"}}
TAR = {"Content-Type": "application/x-tar"}


def create(server, name, **options):
    reply = server.post("/v1/volumes", {"name": name, "size": "64M"}, **options)
    assert reply.status == 201, reply.body
    return reply.json


def output(server, script, path="/v1/run", **fields):
    result = server.post(path, {"command": ["sh", "-c", script], "timeout": "5m", **fields}).json
    assert result["ok"], result
    return result["stdout"]


@pytest.mark.no_vm
def test_a_volume_is_private_to_its_key(vmless_mayfly):
    policy = {**POLICY, "volumes": {"max": 1}, "tools": {"t": tool("true")}}
    with shared_server(vmless_mayfly, policy) as server:
        ours = server.post("/volumes", {"name": "data"}).json
        key_id = server.get("/v1/volumes/data").json["key_id"]
        assert server.post("/v1/volumes", {"name": "data"}).refusal == (409, "exists")
        assert server.post("/v1/volumes", {"name": "more"}).refusal == (429, "quota_exceeded")
        assert server.post("/v1/volumes", {"name": "../x"}).status == 400
        assert server.post("/v1/tools/t", {"volumes": ["data:/v"]}).status == 403

        bob = {"key": server.bob}
        assert server.get("/v1/volumes", **bob).json == {"volumes": []}
        assert server.get("/volumes", **bob).json == []
        for method, target in [("GET", "/v1/volumes/data"), ("DELETE", "/v1/volumes/data"),
                               ("GET", "/v1/volumes/data/export"),
                               ("POST", "/v1/volumes/data/import"),
                               ("GET", f"/volumes/{ours['volumeID']}"),
                               ("DELETE", f"/volumes/{ours['volumeID']}")]:
            assert server.request(method, target, **bob).status == 404
        assert server.request("DELETE", f"/v1/volumes/data?key_id={key_id}", **bob).status == 403
        assert server.post("/v1/sandboxes", {"volumes": ["data:/v"]}, **bob).status == 404
        assert server.sh("true", volumes=["data:/v"], **bob).refusal == (404, "not_found")
        assert_refused(vmless_mayfly.sh("true", "--volume", "data:/v"), "not found")

        theirs = server.post("/volumes", {"name": "data"}, **bob).json
        secret = theirs["token"].rpartition("/")[2]
        for token in (None, server.key, theirs["token"], f"{key_id}/data/{secret}",
                      f"{key_id}/data/", ours["token"][:-1]):
            content = f"/volumecontent/{ours['volumeID']}/dir?path=/"
            assert server.get(content, key=token).status == 401
        assert ours["token"].rpartition("/")[2] not in server.audit.read_text()
        assert ours["domain"].endswith(".invalid")

        admin = {"key": server.admin}
        assert len(server.get("/v1/volumes", **admin).json["volumes"]) == 2
        assert server.request("DELETE", f"/v1/volumes/data?key_id={key_id}", **admin).status == 204
        assert server.request("DELETE", "/v1/keys/bob", **admin).status < 300
        content = f"/volumecontent/{theirs['volumeID']}/dir?path=/"
        assert server.get(content, key=theirs["token"]).status == 401
        succeed(vmless_mayfly, "volume", "remove", "data", "--key", "bob")
        assert not described(vmless_mayfly, "data")


@pytest.mark.no_vm
def test_each_key_from_the_environment_has_its_own_volumes(fresh_mayfly):
    with Server(fresh_mayfly, POLICY, "--pool", 0, key="a" * 40) as server:
        first = server.post("/volumes", {"name": "data"}).json
    with Server(fresh_mayfly, POLICY, "--pool", 0, key="b" * 40) as server:
        assert server.get("/v1/volumes").json == {"volumes": []}
        assert server.sh("true", volumes=["data:/v"]).refusal == (404, "not_found")
        content = f"/volumecontent/{first['volumeID']}/dir?path=/"
        assert server.get(content, key=first["token"]).status == 401
        second = create(server, "data")
    assert_refused(fresh_mayfly("volume", "remove", "data", "--key", "default"), "several keys")
    succeed(fresh_mayfly, "volume", "remove", "data", "--key", second["key_id"])
    with Server(fresh_mayfly, POLICY, "--pool", 0, key="a" * 40) as server:
        assert server.get(f"/volumes/{first['volumeID']}").json == first


@pytest.mark.no_vm
def test_deletes_cannot_fill_the_audit_log(vmless_mayfly):
    with shared_server(vmless_mayfly, POLICY, "--audit-rate", "64K") as server:
        about = server.post("/volumes", {"name": "data"}).json
        server.write_policy({**POLICY, "volumes": {"read_only": ["data"]}})
        server.restart()
        content = f"/volumecontent/{about['volumeID']}/path?path=/{'x' * 4000}"
        for target, key in (content, about["token"]), ("/v1/volumes/data", server.key):
            wait_until(lambda: server.request("DELETE", target, key=key).status == 429)
        assert server.audit.stat().st_size < 128 * 1024


@pytest.mark.long
@pytest.mark.once
def test_revoking_a_key_stops_its_import(mayfly):
    with shared_server(mayfly, POLICY) as server:
        key_id = create(server, "revoked", key=server.bob)["key_id"]
        archive = archive_of({"late": b"x"})
        upload = server.send("POST", "/v1/volumes/revoked/import", archive[:-1],
                             {**TAR, "Content-Length": len(archive)}, server.bob)
        wait_until(lambda: described(mayfly, "revoked")["state"] == "in_use")
        assert server.request("DELETE", "/v1/keys/bob", key=server.admin).status < 300
        upload.send(archive[-1:])
        assert upload.getresponse().status == 401
    assert not files_in(succeed(mayfly, "volume", "export", "revoked", "-", "--key", key_id,
                                text=False))


@pytest.mark.long
@pytest.mark.once
def test_a_key_whose_volume_fills_the_host_pays_for_it_and_can_still_export(mayfly):
    with on_tmpfs(mayfly, "256M") as small, shared_server(small, POLICY) as server:
        assert server.post("/v1/volumes", {"name": "big"}).status == 201
        script = """python3 -c 'import os, time
for n in range(250): open(f"/v/{n}", "wb").write(b"y" * 2**20); os.sync(); time.sleep(0.1)'"""
        result = server.sh(script, volumes=["big:/v"], timeout="10m", disk="64M").json
        assert result["error"]["code"] == "disk_full"
        assert "over its share" in result["error"]["message"]
        assert server.sh("true").refusal == (429, "quota_exceeded")
        assert server.sh("yes | head -c 60M >a; sync", key=server.bob).json["ok"]
        assert files_in(server.get("/v1/volumes/big/export").body)["100"] == b"y" * 2**20


@pytest.mark.long
@pytest.mark.once
def test_another_volumes_growth_spares_a_paused_sandbox(mayfly):
    with on_tmpfs(mayfly, "256M") as small, shared_server(small, POLICY) as server:
        key_id = server.post("/v1/volumes", {"name": "big"}).json["key_id"]
        create(server, "a")
        paused = Sandbox(server, volumes=["a:/v"], disk="32M", memory="128M")
        writer = Sandbox(server, volumes=["big:/v"], disk="32M", memory="128M")
        assert server.post(f"{paused.path}/pause").status == 200
        with open(small.view / "volumes" / key_id / "big/disk", "r+b") as disk:
            os.posix_fallocate(disk.fileno(), 0, 130 << 20)
        wait_until(lambda: server.get(writer.path).status == 404)
        assert [each["id"] for each in server.logged("evicted")] == [writer.id]
        assert server.get(paused.path).json["state"] == "paused"
        assert server.request("DELETE", paused.path).status < 300


@pytest.mark.long
def test_pooled_vms_take_volumes_and_archives_pass_through(mayfly):
    with Server(mayfly, POLICY) as server:
        create(server, "pooled")
        files = {"a": os.urandom(3 << 20)}
        path = "/v1/volumes/pooled"
        assert server.post(f"{path}/import", archive_of(files, "gz"), headers=TAR).status == 200
        assert server.post(f"{path}/import", archive_of({}), headers=TAR).status == 409
        assert server.post(f"{path}/import?overwrite=true", b"text", headers=TAR).status == 400
        # An upload that breaks off where tar would see no fault.
        cut = server.send("POST", f"{path}/import?overwrite=true", archive_of({"b": b""})[:512],
                          {**TAR, "Content-Length": "10240"})
        wait_until(lambda: server.get(path).json["state"] == "in_use")
        cut.close()
        assert files_in(server.get(f"{path}/export").body) == files

        def append():
            time.sleep(1)
            files["log"] = files.get("log", b"") + b"x"
            result = server.sh("printf x >>/v/log", volumes=["pooled:/v"]).json
            assert result["ok"], result
            return result["sandbox"]["start"] == "pool"

        wait_until(append)
        assert files_in(server.get(f"{path}/export").body) == files
        wait_until(lambda: any('kind="volumes"' in line and float(line.split()[-1]) > 3 << 20
                               for line in server.get("/metrics").body.decode().splitlines())
                   or time.sleep(0.5))
        with Sandbox(server, volumes=["pooled:/v"]):
            assert server.sh("true", volumes=["pooled:/v:ro"]).refusal == (409, "conflict")
            assert server.request("DELETE", path).refusal == (409, "conflict")
        assert server.request("DELETE", path).status == 204


COUNTER = """exec 3>>/v/count; n=0
    while :; do n=$((n + 1)); echo $n >&3; echo $n >/v/f$((n % 50)); sleep 0.01; done"""
COUNTING = {"command": ["sh", "-c", COUNTER], "detach": True}
IS_WHOLE = "seq $(wc -l </v/count) | cmp - /v/count && cat /v/f* >/dev/null && wc -l </v/count"


@pytest.mark.long
def test_a_paused_sandbox_keeps_its_volume_and_goes_on_writing(mayfly):
    with Server(mayfly, POLICY, "--pool", 0) as server:
        create(server, "work")
        box = Sandbox(server, volumes=["work:/v"], lifetime="30m")
        assert server.post(f"{box.path}/exec", COUNTING).status < 300
        assert server.post(f"{box.path}/fork").refusal == (409, "conflict")
        counted = 0
        for _ in range(2):
            assert server.post(f"{box.path}/pause").status == 200
            server.restart()
            for mount in "work:/v", "work:/v:ro":
                refused = server.sh("true", volumes=[mount])
                assert refused.status == 409 and f"paused sandbox {box.id}" in refused.body.decode()
            assert server.request("DELETE", "/v1/volumes/work").status == 409
            assert server.post(f"{box.path}/fork").refusal == (409, "conflict")
            assert server.post(f"{box.path}/resume").status == 200
            more = f"until [ $(wc -l </v/count) -gt {counted + 20} ]; do sleep 0.1; done"
            counted = int(output(server, f"{more}; wc -l </v/count", f"{box.path}/exec"))
        assert server.post(f"{box.path}/pause").status == 200
        assert server.request("DELETE", box.path).status == 204
        assert int(output(server, IS_WHOLE, volumes=["work:/v:ro"])) >= counted


@pytest.mark.long
def test_an_idle_writer_keeps_its_volume_and_wakes_for_a_file_call(mayfly):
    with Server(mayfly, {**POLICY, "sessions": {"idle": "1s"}}, "--pool", 0) as server:
        about = server.post("/volumes", {"name": "idle"}).json
        file = f"/volumecontent/{about['volumeID']}/file?path=/note"

        def await_pause():
            wait_until(lambda: server.get(box.path).json["state"] == "paused")

        with Sandbox(server, volumes=["idle:/v"], lifetime="30m") as box:
            output(server, "echo old >/v/note", f"{box.path}/exec")
            await_pause()
            assert server.sh("true", volumes=["idle:/v"]).refusal == (409, "conflict")
            assert server.get(file, key=about["token"]).body == b"old\n"
            await_pause()
            written = server.request("PUT", f"{file}&force=true", b"new", key=about["token"])
            assert written.status == 201
            await_pause()
            assert output(server, "cat /v/note; echo er >>/v/note", f"{box.path}/exec") == "new"
            await_pause()
        assert output(server, "cat /v/note", volumes=["idle:/v:ro"]) == "newer\n"


@pytest.mark.long
def test_forks_share_a_read_only_volume_and_a_snapshot_has_none(mayfly):
    with Server(mayfly, POLICY, "--pool", 0) as server:
        create(server, "cache")
        output(server, "echo shared >/v/a", volumes=["cache:/v"])
        with Sandbox(server, volumes=["cache:/v:ro"]) as box:
            forked = server.post(f"{box.path}/fork")
            assert forked.status == 201, forked.body
            with Sandbox(server, about=forked.json["sandboxes"][0]) as fork:
                assert output(server, "cat /v/a", f"{fork.path}/exec") == "shared\n"
                assert server.audited(fork.id)["start"]["volumes"][0]["name"] == "cache"
                assert len(server.get("/v1/volumes/cache").json["sandboxes"]) == 2
                assert server.post(f"{fork.path}/pause").status == 200
                again = server.post(f"{fork.path}/fork").json["sandboxes"][0]
                with Sandbox(server, about=again) as second:
                    assert output(server, "cat /v/a", f"{second.path}/exec") == "shared\n"
            if ENGINE == "kvm":
                assert server.post(f"{box.path}/snapshots").refusal == (409, "conflict")
            snapshot = server.post(f"{box.path}/snapshots", {"disk_only": True}).json
        with Sandbox(server, **{"from": snapshot["id"]}) as copy:
            assert output(server, "ls -A /v", f"{copy.path}/exec") == ""


@pytest.mark.long
def test_a_fork_of_a_writers_disk_has_only_the_read_only_volumes(mayfly):
    shared, own = new_volume(mayfly), new_volume(mayfly)
    mayfly.output("echo shared >/v/a", "--volume", f"{shared}:/v")
    with session(mayfly, "--volume", f"{own}:/a", "--volume", f"{shared}:/b:ro") as box:
        succeed(mayfly, "exec", box, "--", "touch", "/a/own")
        assert_refused(mayfly("fork", box), own, "second writer", "--disk-only")
        fork = succeed(mayfly, "fork", "--disk-only", box).strip()
        seen = mayfly("exec", fork, "--", "sh", "-c", "ls /a; cat /b/a").stdout
        succeed(mayfly, "kill", fork)
        assert seen == "shared\n"
        # Its memory goes, but not what it had yet to sync.
        succeed(mayfly, "exec", box, "--", "touch", "/a/more")
        succeed(mayfly, "pause", "--disk-only", box)
        succeed(mayfly, "resume", box)
        assert succeed(mayfly, "exec", box, "--", "ls", "/a") == "more\nown\n"


@pytest.mark.kvm
@pytest.mark.long
def test_a_volume_that_changed_behind_a_pause_is_not_written(mayfly):
    with Server(mayfly, POLICY, "--pool", 0) as server:
        about = create(server, "moved")
        folder = mayfly.home / "volumes" / about["key_id"] / "moved"
        box = Sandbox(server, volumes=["moved:/v"], lifetime="30m")
        assert server.post(f"{box.path}/exec", COUNTING).status < 300
        output(server, "until [ -s /v/count ]; do sleep 0.1; done", f"{box.path}/exec")
        assert server.post(f"{box.path}/pause").status == 200
        assert "count" in files_in(server.get("/v1/volumes/moved/export").body)
        # As if the volume's folder had been restored from a backup.
        (folder / f"user-{box.id}").unlink()
        output(server, "echo new >/v/count", volumes=["moved:/v"])
        before = (folder / "disk").read_bytes()
        refused = server.post(f"{box.path}/resume")
        assert refused.status == 409 and b"has changed since" in refused.body
        assert (folder / "disk").read_bytes() == before
        assert server.post(f"{box.path}/resume", {"disk_only": True}).status == 200
        assert output(server, "cat /v/count", f"{box.path}/exec") == "new\n"


@pytest.mark.long
@pytest.mark.once
@pytest.mark.parametrize("scenario", ["files", "mounts"])
def test_e2bs_sdk(mayfly, scenario):
    with Server(mayfly, {"sessions": {}, "volumes": {}}) as server:
        with client(server, "e2b_volumes") as run:
            run(scenario)


@pytest.mark.once
def test_file_calls_stay_within_the_volume(mayfly):
    with Server(mayfly, POLICY, "--pool", 0) as server:
        about = server.post("/volumes", {"name": "links"}).json

        def call(method, noun, path, body=None):
            target = f"/volumecontent/{about['volumeID']}/{noun}?path={path}"
            return server.request(method, target, body, key=about["token"])

        with Box(server, volumeMounts=[{"name": "links", "path": "/v"}], timeout=PATIENCE) as box:
            box.sh("cd /v; ln -s /etc out; ln -s ../tmp up; mkdir tmp; mkfifo pipe")
            for path in "/out/passwd", "/../etc/passwd":
                assert call("GET", "file", path).status == 404
            assert call("GET", "file", "/pipe").status == 400
            assert call("DELETE", "path", "/").status == 400
            assert call("PUT", "file", "/up/new", b"in").status == 201
            assert call("DELETE", "path", "/out").status == 204
            assert box.sh("cat /v/tmp/new; ls /tmp /etc/passwd") == "in/etc/passwd\n\n/tmp:\n"
