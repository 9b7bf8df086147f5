"""Pausing, forking and snapshots through E2B's routes, and warm templates."""

import base64
import fcntl
import json
import os
import struct
from ast import literal_eval
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b_api import Box, messages, plant, read_message
from harness import PATIENCE, Mayfly, assert_refused, descendants, wait_until
from saving import COUNT_PROCESSES, LEAVE_PROCESS
from server import Server
from upstreams import Authority, Web, pinned
from upstreams import Server as Upstream

BOOT_ID = "/proc/sys/kernel/random/boot_id"
DRAWS = f"(random.random(), ssl.RAND_bytes(8), os.urandom(8), open('{BOOT_ID}').read())"


def assert_all_differ(draws):
    for column in zip(*draws):
        assert len(set(column)) == len(draws), draws


@pytest.fixture(scope="module")
def server(tmp_path_factory, shared_home):
    mayfly = Mayfly(shared_home, tmp_path_factory.mktemp("snapshots"))
    other = mayfly("key", "create", "other", "--keys", "keys.json").stdout.strip()
    tls = Authority(mayfly.cwd / "ca.pem").context("api.test")
    with Upstream(Web) as web, Upstream(Web, tls) as api:
        policy = {"images": ["*"], "sessions": {"max": 3, "snapshots": {"max": 1}},
                  "secrets": {"api": {"from_env": "TOKEN", "guest_env": "TOKEN"}},
                  "egress": [pinned("web.test", web, guest_port=8000),
                             pinned("api.test", api, secret="api", ca_file="ca.pem")]}
        with Server(mayfly, policy, "--keys", "keys.json", "--pool", 0,
                    env={"TOKEN": "on-the-host"}) as server:
            server.other, server.web, server.api = other, web, api
            yield server


@pytest.fixture(scope="module")
def box(server):
    with Box(server, envVars={"NAME": "kept"}) as box:
        box.cell("import os, random, ssl; state = ['parent']; ssl.RAND_bytes(1)")
        yield box


@pytest.mark.kvm
def test_pause_and_resume(server, box):
    fetch = f"curl -sS http://web.test:{server.web.port}/"
    assert box.sh(fetch) == "ok"
    expected = box.cell("random.seed(1); random.Random(1).random()")
    waiting = box.start("until [ -e go ]; do sleep 1; done; echo $NAME; exit 5")
    pid = read_message(waiting)["event"]["start"]["pid"]

    assert server.post(f"{box.path}/pause").status == 204
    assert read_message(waiting)["error"]["code"] == "unavailable"
    assert descendants(server.process.pid) == []
    assert [each["state"] for each in server.get("/v2/sandboxes").json] == ["paused"]
    assert [server.post(f"{box.path}/pause").status, box.request("GET", "/health").status] == [
        409, 502]
    for target in "/connect", "/fork":
        assert server.post(box.path + target, key=server.other).status == 404

    with ThreadPoolExecutor() as threads:
        statuses = threads.map(
            lambda _: server.post(f"{box.path}/connect", {"timeout": 1200}).status, range(2))
    assert sorted(statuses) == [200, 201]
    again = box.connect(pid)
    assert read_message(again)["event"]["start"]["pid"] == pid
    assert box.sh(f"touch go; {fetch}") == "ok"
    *_, data, end, _ = messages(again)
    assert (base64.b64decode(data["data"]["stdout"]), end["end"]["exitCode"]) == (b"kept\n", 5)
    assert box.cell("random.random()") == expected

    assert [(each["purpose"], each["size"] > 0) for each in box.audited("snapshot")] == [
        ("pause", True)]
    assert [each.get("resumes") for each in box.audited("request")] == [None, box.id]
    assert [each["reason"] for each in box.audited("close")] == ["paused"]


@pytest.mark.kvm
def test_a_snapshot_or_fork_leaves_the_original_untouched(mayfly):
    identity = "echo $TOKEN; cksum <$SSL_CERT_FILE"
    tls = Authority(mayfly.cwd / "ca.pem").context("api.test")
    with Upstream(Web, tls) as api:
        url = f"https://api.test:{api.port}"
        policy = {"sessions": {"snapshots": {}}, "network": {"max_requests": 3},
                  "secrets": {"api": {"from_env": "TOKEN", "guest_env": "TOKEN"}},
                  "egress": [pinned("api.test", api, secret="api", ca_file="ca.pem")]}
        status = f"curl -s -o /dev/null -w '%{{http_code}} ' {url}/;"
        with Server(mayfly, policy, "--pool", 0, env={"TOKEN": "on-the-host"}) as server, \
                Box(server) as box:
            before = box.sh(f"mkdir watched; {identity}")
            watcher = box.files("CreateWatcher", path="watched").json
            # This download is still under way during both saves.
            download = box.start(f"curl -sS '{url}/events?2'; echo $? >ended; cat ended")
            wait_until(lambda: api.seen)
            assert server.post(f"{box.path}/snapshots", {"name": "kept"}).status == 201
            api.go_on.release()
            [forked] = server.post(f"{box.path}/fork", {"count": 1, "timeout": 1200}).json
            api.go_on.release()

            output = b"".join(base64.b64decode(text) for event in messages(download)
                              for text in event.get("data", {}).values())
            assert output == b"data: 0\n\ndata: 1\n\n0\n"
            assert box.sh(f"touch watched/a; {identity}") == before
            assert box.files("GetWatcherEvents", **watcher).json["events"][0]["name"] == "a"
            assert box.sh(status * 3) == "200 200 403 " and len(api.seen) == 3

            # In the fork the download was cut, and egress starts afresh.
            with Box(server, about=forked["sandbox"]) as fork:
                ended, fetched, *own = fork.sh(
                    f"until [ -s ended ]; do sleep 0.1; done; cat ended; {status} {identity}"
                ).split()
                assert (ended != "0", fetched) == (True, "200")
                assert own[0] != before.split()[0] and own[1] != before.split()[1]


@pytest.mark.long
@pytest.mark.kvm
def test_forks_diverge(server, box):
    counting = box.start("seq 600000; until [ -e done ]; do sleep 1; done")
    assert "start" in read_message(counting)["event"]
    outcomes = server.post(f"{box.path}/fork", {"count": 3, "timeout": 1200}).json
    assert outcomes[2]["error"]["code"] == 429
    a, b = (Box(server, about=each["sandbox"]) for each in outcomes[:2])
    with a, b:
        family = box, a, b
        assert_all_differ([(each.id, each.about["envdAccessToken"]) for each in family])
        assert_all_differ([literal_eval(each.cell(f"{DRAWS} + (os.environ['TOKEN'],)"))
                           for each in family])
        assert a.cell("state.append('a'); open('own', 'w').close(); len(state)") == "2"
        assert [each.cell("state, os.path.exists('own')") for each in (box, b)] == [
            "(['parent'], False)"] * 2
        assert a.sh(f"curl -sS https://api.test:{server.api.port}/") == "ok"
        assert server.api.seen[0]["headers"]["Authorization"] == "Bearer on-the-host"
        assert a.audited("request")[0]["resumes"] == box.id

    box.files("MakeDir", path="done")
    *events, end, _ = messages(counting)
    output = b"".join(base64.b64decode(event["data"]["stdout"]) for event in events)
    assert end["end"]["exitCode"] == 0
    assert output == b"".join(b"%d\n" % number for number in range(1, 600001))


@pytest.mark.long
@pytest.mark.kvm
def test_named_snapshots_and_their_cap(server, box):
    kept = server.post(f"{box.path}/snapshots", {"name": "ready"}).json
    assert server.get(f"/snapshots?sandboxID={box.id}").json == [kept]
    assert server.get("/snapshots", key=server.other).json == []
    assert server.post("/v2/sandboxes", {"templateID": "ready"}, key=server.other).status == 400
    assert server.request("DELETE", "/templates/ready", key=server.other).status == 404

    refused = server.post(f"{box.path}/pause").json
    assert refused["code"] == 429 and "sessions.snapshots.max" in refused["message"]
    assert box.cell("state.append('later'); len(state)") == "2"
    with Box(server, templateID="ready", envVars={"MORE": "new"}) as copy:
        assert copy.cell("state, os.environ['NAME'], os.environ['MORE']") == (
            "(['parent'], 'kept', 'new')")
    assert server.request("DELETE", f"/templates/{kept['snapshotID']}").status == 204
    assert server.audited(kept["snapshotID"])["discard"]["reason"] == "removed"
    assert server.get("/snapshots").json == []


@pytest.mark.long
@pytest.mark.kvm
def test_a_timeout_can_pause_and_what_is_paused_expires(mayfly):
    with Server(mayfly, {"sessions": {"snapshots": {"lifetime": "1s"}}}, "--pool", 0) as server:
        box = Box(server, autoPause=True, timeout=1)
        assert wait_until(lambda: box.audited("discard"))[0]["reason"] == "expired"
        assert wait_until(lambda: box.audited("close"))[0]["reason"] == "paused"
        assert server.post(f"{box.path}/connect").status == 404

        server.write_policy({"sessions": {"snapshots": {"max_size": "1M"}}})
        server.reload()
        box = Box(server)
        box.sh("head -c 2M /dev/urandom >data")
        assert "max_size of 1M" in server.post(f"{box.path}/pause").json["message"]
        assert box.sh("echo still here") == "still here\n"


@pytest.mark.kvm
def test_a_save_blocks_no_listing_and_connect_outlasts_a_pause(server, box):
    def is_saving():
        return (server.mayfly.home / "sandboxes" / box.id / "snapshot.partial").exists()

    # A save ends by locking the store, so it cannot end while this lock is held.
    store = os.open(server.mayfly.home / "sandboxes.lock", os.O_RDWR | os.O_CREAT, 0o600)
    with ThreadPoolExecutor() as threads:
        try:
            fcntl.lockf(store, fcntl.LOCK_EX)
            pause = threads.submit(server.post, f"{box.path}/pause")
            wait_until(lambda: is_saving() or pause.done())
            connect = threads.submit(server.post, f"{box.path}/connect", {"timeout": 1200})
            assert [each["state"] for each in server.get("/v2/sandboxes").json] == ["running"]
            assert server.get(box.path).json["sandboxID"] == box.id
            assert server.get(f"{box.path}/metrics").json
            assert not pause.done() and not connect.done()
        finally:
            os.close(store)
        assert (pause.result().status, connect.result().status) == (204, 201)
    assert box.sh("echo $NAME") == "kept\n"


@pytest.mark.long
@pytest.mark.kvm
def test_a_timeout_pauses_beyond_the_quota_and_a_restart_keeps_it(fresh_mayfly):
    def await_paused(box):
        wait_until(lambda: box.audited("teardown"))
        server.await_metric("mayfly_sessions", 0)
        assert server.get(box.path).json["state"] == "paused"
        return box

    policy = {"sessions": {"max": 1, "snapshots": {"max": 1}}}
    with Server(fresh_mayfly, policy, "--pool", 0) as server:
        boxes = [await_paused(Box(server, autoPause=True, timeout=1, envVars={"NAME": name}))
                 for name in ("within", "beyond")]
        refused = server.post("/v2/sandboxes", {"autoPause": True}).json
        assert refused["code"] == 429 and "sessions.snapshots" in refused["message"]
        server.leaves_sessions = True
    with Server(fresh_mayfly, policy, "--pool", 0, "--on-stop", "kill",
                key=server.key) as server:
        assert server.post(f"{boxes[1].path}/connect").status == 201
        assert Box(server, about=boxes[1].about).sh("echo $NAME") == "beyond\n"
        server.process.terminate()
        assert server.process.wait() == 0
    assert [each["reason"] for each in boxes[0].audited("discard")] == ["shutdown"]
    assert [each["reason"] for each in boxes[1].audited("close")] == ["paused", "shutdown"]
    assert server.stored_sessions() == []


@pytest.mark.once
def test_emulation_pauses_in_place_and_copies_the_disk(server):
    with Box(server) as box:
        box.sh(f"echo kept >note; {LEAVE_PROCESS}")
        refused = server.post(f"{box.path}/snapshots", {"memory": True})
        assert refused.status == 501 and "needs the kvm engine" in refused.json["message"]
        assert server.post(f"{box.path}/pause").status == 204
        assert (server.get(box.path).json["state"], box.request("GET", "/health").status) == (
            "paused", 502)
        [forked] = server.post(f"{box.path}/fork").json
        assert server.post(f"{box.path}/connect").status == 201
        with Box(server, about=forked["sandbox"]) as fork:
            assert [each.sh(f"cat note; {COUNT_PROCESSES}") for each in (box, fork)] == [
                "kept\n1\n", "kept\n0\n"]


@pytest.mark.no_vm
def test_an_image_records_its_warm_up(fresh_mayfly, tmp_path):
    def store(*options):
        return fresh_mayfly("image", "import", "--json", "warm", "root", *options)

    (tmp_path / "root/bin").mkdir(parents=True)
    record = json.loads(store("--set-warm-up", "true", "--set-warm-imports", "a.b, c").stdout)
    assert (record["warm_up"], record["warm_imports"]) == (["/bin/sh", "-c", "true"], "a.b, c")
    assert "warm_imports" not in json.loads(store("--set-warm-imports", "").stdout)
    assert_refused(store("--set-warm-imports", "a;b"), "a;b", "modules")


def rehearsed_pages(box):
    """How many the newest template lists after `true`, and after Python: see monitor/control.h."""
    about = box.server.request("GET", box.path).json
    newest = max((box.server.mayfly.home / "templates").iterdir(), key=lambda f: f.stat().st_mtime)
    sets = ((about["diskSizeMB"] + about["memoryMB"]) << 20) + (512 << 10)
    with newest.open("rb") as template:
        template.seek(sets)
        return struct.unpack_from("<I32764xI", template.read())


@pytest.mark.long
@pytest.mark.kvm
def test_a_warm_template(server):
    script = f"cat {BOOT_ID} >/warmed; env >/seen; setsid sleep 1234 >/dev/null 2>&1 &"
    plant(server.mayfly, "warm", warm_imports="random, ssl", warm_up=["sh", "-c", script])
    seen = []
    for name in "one", "two":
        with Box(server, templateID="warm", envVars={"NAME": name}) as box:
            assert box.cell("import os, sys; 'ssl' in sys.modules, os.environ['NAME']") == repr(
                (True, name))
            assert box.audited("command") == []
            after_true, after_a_cell = rehearsed_pages(box)
            assert 0 < after_true < after_a_cell
            draws = literal_eval(box.cell(f"import random, ssl; {DRAWS}"))
            seen.append((box.sh("cat /warmed"), draws))
            assert box.sh("grep -ic proxy /seen; grep -l '123[4]' /proc/*/cmdline 2>&-") == "0\n"
    assert seen[0][0] == seen[1][0] != seen[0][1][-1]
    assert_all_differ([draws for _, draws in seen])


@pytest.mark.kvm
@pytest.mark.long
def test_those_who_wait_for_a_warm_up_share_its_failure(fresh_mayfly):
    plant(fresh_mayfly, "warm", warm_up=["sh", "-c", f"cat {BOOT_ID} >&2; exit 3"])
    command = "run", "--image", "warm", "--memory", "96M", "--disk", "16M", "true"
    racing = [fresh_mayfly.popen(*command) for _ in range(3)]
    [failure] = {each.communicate(timeout=PATIENCE)[1] for each in racing}
    later = fresh_mayfly(*command).stderr
    assert "status 3" in failure and "status 3" in later and later != failure
    assert not list((fresh_mayfly.home / "templates").iterdir())


@pytest.mark.kvm
@pytest.mark.long
def test_a_warm_up_serves_runs_too_and_can_fail(fresh_mayfly):
    plant(fresh_mayfly, "warm", warm_up=["sh", "-c", "echo once >/warmed"])
    assert fresh_mayfly.output("cat /warmed", "--image", "warm") == "once\n"
    plant(fresh_mayfly, "warm", warm_up=["sh", "-c", "echo the cause >&2; exit 3"])
    assert_refused(fresh_mayfly.sh("true", "--image", "warm"), "warm-up", "status 3", "the cause")
    plant(fresh_mayfly, "warm", warm_imports="absent")
    with Server(fresh_mayfly, {"images": ["warm"], "sessions": {}}, "--pool", 0) as server:
        refusal = server.post("/v2/sandboxes", {"templateID": "warm"}).json
        assert "cannot import absent" in refusal["message"]
