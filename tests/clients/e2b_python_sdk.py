"""E2B's Python SDKs, sync and async. tests/e2e/test_e2b_python.py runs each test_ function with
every pinned version, and each newest_ function with the newest alone."""

import asyncio
import contextlib
import functools
import io
import os
import random
import time
from datetime import datetime, timedelta, timezone
from urllib.parse import urlsplit

import e2b
import httpx
from e2b import (CommandExitException, FileNotFoundException, FileType, PtySize, SandboxException,
                 SandboxNotFoundException, SandboxQuery, SandboxState, TimeoutException, Volume)
from e2b_code_interpreter import AsyncSandbox, Sandbox

# Only there to turn a hang into a failure: guests are emulated, and hosts are busy.
PATIENCE = 300
PATIENT = {"request_timeout": PATIENCE}
SMALL = {"mayfly.memory": "128M", "mayfly.disk": "64M"}
ECHO_HOST = """exec python3 -c '
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers["Host"].encode())
http.server.HTTPServer(("", 8000), Handler).serve_forever()'"""


def create(template=None, metadata=None, **options):
    return Sandbox.create(template, **{"timeout": 3600, **options, **PATIENT},
                          metadata={**SMALL, **(metadata or {})})


@functools.cache
def shared():
    return create(metadata={"mayfly.memory": "256M", "role": "a b&c=é"}, envs={"LEVEL": "sandbox"},
                  timeout=2400)


def sh(box, script, **options):
    return box.commands.run(script, timeout=PATIENCE, **options).stdout


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "still waiting"
        time.sleep(0.1)
    return value


@contextlib.contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def drain(pages):
    items = []
    while pages.has_next:
        items += pages.next_items()
    return items


def ids(query=None, **options):
    return [each.sandbox_id for each in drain(Sandbox.list(query, **options))]


def visit(box, port, **headers):
    scheme = urlsplit(os.environ["E2B_API_URL"]).scheme
    return httpx.get(f"{scheme}://{box.get_host(port)}", headers=headers, timeout=PATIENCE)


def test_info_and_connect():
    box = shared()
    info = box.get_info()
    assert (info.state, info.memory_mb, info.metadata["role"]) == (
        SandboxState.RUNNING, 256, "a b&c=é")
    assert info.started_at <= datetime.now(timezone.utc) < info.end_at
    again = Sandbox.connect(box.sandbox_id, timeout=10, **PATIENT)
    assert again.is_running() and again.get_info().end_at == info.end_at
    box.connect(timeout=3000)
    assert box.get_info().end_at > info.end_at
    assert ids(SandboxQuery({"role": "a b&c=é"}, [SandboxState.RUNNING])) == [box.sandbox_id]
    assert not Sandbox.kill("absent")
    with raises(SandboxNotFoundException):
        Sandbox.connect("absent")


def test_commands():
    box = shared()
    assert sh(box, "echo $LEVEL $USER $PWD") == "sandbox user /home/user\n"
    assert sh(box, "echo $LEVEL $USER $PWD", envs={"LEVEL": "command"}, user="root",
              cwd="/tmp") == "command root /tmp\n"
    assert sh(box, r"printf 'é\xe2'") == "é\ufffd"
    with raises(CommandExitException, "code 3 and error:\nwhy"):
        sh(box, "echo why >&2; exit 3")
    with raises(TimeoutException):
        box.commands.run("sleep 600", timeout=1)

    cat = box.commands.run("cat", background=True, stdin=True, timeout=0)
    cat.disconnect()
    assert cat.pid in [each.pid for each in box.commands.list()]
    follower = box.commands.connect(cat.pid, timeout=0)
    box.commands.send_stdin(cat.pid, "fed")
    assert next(iter(follower))[0] == "fed"
    assert box.commands.kill(cat.pid)
    with raises(CommandExitException):
        follower.wait()
    assert not box.commands.kill(cat.pid)
    with raises(e2b.NotFoundException):
        box.commands.connect(cat.pid)


def newest_streamed_input():
    box = shared()
    counter = box.commands.run("wc -c", background=True, stdin=True, timeout=0)
    box.commands.stream_input(counter.pid, (b"x" * 100_000 for _ in range(5)))
    with raises(TimeoutException):
        box.commands.stream_input(counter.pid, (time.sleep(2) or "" for _ in range(2)), timeout=1)
    counter.close_stdin()
    assert counter.wait().stdout == "500000\n"
    with raises(e2b.NotFoundException):
        box.commands.stream_input(counter.pid, ["late"])


async def newest_streamed_input_with_async():
    box, echoes = await AsyncSandbox.connect(shared().sandbox_id, **PATIENT), asyncio.Queue()
    cat = await box.commands.run("cat", True, stdin=True, on_stdout=echoes.put_nowait, timeout=0)
    async with box.commands.stream_input(cat.pid, timeout=0) as stream:
        for word in "one", "two":
            await stream.send(word)
            assert await asyncio.wait_for(echoes.get(), PATIENCE) == word
    assert await cat.kill()


def test_terminals():
    box, shown = shared(), []
    terminal = box.pty.create(PtySize(rows=24, cols=80), envs={"WORD": "typed"}, timeout=0)
    terminal.disconnect()
    terminal = box.pty.connect(terminal.pid, timeout=0)
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"echo $WORD $(stty size); exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"typed 30 100" in b"".join(shown)
    assert not box.pty.kill(terminal.pid)


def test_files():
    files, data = shared().files, random.Random(1).randbytes(1 << 20)
    assert files.write("tree/a/é 1.bin", io.BytesIO(data)).path == "/home/user/tree/a/é 1.bin"
    assert files.read("tree/a/é 1.bin", "bytes") == data
    assert b"".join(files.read("tree/a/é 1.bin", "stream")) == data
    files.write_files([{"path": "tree/b", "data": "text"}, {"path": "tree/empty", "data": ""}])
    files.write("tree/packed", "z" * 9999, gzip=True, metadata={"by": "test"})
    assert [files.read(f"tree/{name}", gzip=True) for name in ("b", "empty", "packed")] == [
        "text", "", "z" * 9999]
    assert [(each.name, each.type) for each in files.list("tree", depth=2)][:3] == [
        ("a", FileType.DIR), ("é 1.bin", FileType.FILE), ("b", FileType.FILE)]
    info = files.rename("tree/packed", "tree/moved")
    assert (info.size, info.mode, info.permissions, info.owner, info.metadata) == (
        9999, 0o644, "-rw-r--r--", "user", {"by": "test"})
    assert (files.make_dir("tree/new"), files.make_dir("tree/new")) == (True, False)
    sh(shared(), "ln -s b link", cwd="tree")
    link, folder = files.get_info("tree/link"), files.get_info("tree/new")
    assert link.symlink_target == "/home/user/tree/b" and folder.size > 0
    assert len(files.read("/proc/sys/kernel/random/boot_id")) == 37
    files.remove("tree")
    files.remove("tree")
    assert not files.exists("tree")
    for call in files.read, files.get_info, files.watch_dir:
        with raises(FileNotFoundException):
            call("tree")


def test_watchers():
    files = shared().files
    files.make_dir("watched/below")
    watcher = files.watch_dir("watched", recursive=True, include_entry=True)
    files.write("watched/below/new", "text")
    events = watcher.get_new_events()
    assert [(each.type.value, each.name) for each in events] == [
        (kind, "below/new") for kind in ("create", "chmod", "write")]
    assert events[-1].entry.path == "/home/user/watched/below/new"
    files.make_dir("watched/later")
    files.write("watched/later/new", "text")
    assert ("write", "later/new") in [(each.type.value, each.name)
                                      for each in watcher.get_new_events()]
    watcher.stop()
    with raises(SandboxException):
        files.watch_dir("watched/below/new")


def test_signed_urls():
    box = shared()
    url = box.upload_url("signed", "root", 600)
    sent = httpx.post(url, files={"file": b"text"}, timeout=PATIENCE)
    assert sent.json() == [{"name": "signed", "path": "/root/signed", "type": "file"}]
    assert httpx.get(box.download_url("signed", "root"), timeout=PATIENCE).text == "text"
    late = httpx.get(box.download_url("signed", "root", -60))
    assert (late.status_code, late.json()) == (
        401, {"code": 401, "message": "signature is already expired"})


def test_git():
    git = shared().git
    git.configure_user("Ann", "ann@example.org")
    git.init("/tmp/origin", bare=True, initial_branch="main")
    git.init("/tmp/work", initial_branch="main")
    shared().files.write("/tmp/work/note", "text")
    assert [each.name for each in git.status("/tmp/work").file_status] == ["note"]
    git.add("/tmp/work")
    git.commit("/tmp/work", "Add a note")
    git.remote_add("/tmp/work", "origin", "/tmp/origin")
    git.push("/tmp/work", "origin", "main")
    git.clone("/tmp/origin", "/tmp/clone")
    assert shared().files.read("/tmp/clone/note") == "text"
    assert git.branches("/tmp/clone").current_branch == "main"


def test_metrics():
    box = shared()
    first = until(box.get_metrics)[0]
    assert 0 < first.mem_used < first.mem_total == 256 << 20 and first.cpu_count == 1
    assert box.get_metrics(start=first.timestamp, end=datetime.now())[0] == first
    assert box.get_metrics(end=first.timestamp - timedelta(minutes=1)) == []


def test_cells():
    box = shared()
    run = functools.partial(box.run_code, timeout=PATIENCE)
    assert run("x = 6; print('set')").logs.stdout == ["set\n"]
    assert run("x * 7").text == "42"
    assert run("1 / 0").error.name == "ZeroDivisionError"
    assert run("import os; os.environ['LEVEL']", envs={"LEVEL": "cell"}).text == "cell"
    with raises(TimeoutException):
        box.run_code("import time; time.sleep(600)", timeout=2)
    assert run("x").text == "6"

    context = box.create_code_context(cwd="/root", **PATIENT)
    assert vars(box.list_code_contexts()[-1]) == vars(context)
    assert run("import os; y = os.getcwd(); y", context=context).text == "/root"
    box.restart_code_context(context)
    assert run("y", context=context).error.name == "NameError"
    box.remove_code_context(context)
    assert context.id not in [each.id for each in box.list_code_contexts()]


async def test_async_calls():
    box = await AsyncSandbox.connect(shared().sandbox_id, **PATIENT)
    assert (await box.get_info()).state == SandboxState.RUNNING
    assert box.sandbox_id in [each.sandbox_id for each in await AsyncSandbox.list().next_items()]
    results = await asyncio.gather(*(box.commands.run(f"echo {n}", timeout=0) for n in range(4)))
    assert [each.stdout for each in results] == ["0\n", "1\n", "2\n", "3\n"]
    assert (await box.run_code("6 * 7", timeout=PATIENCE)).text == "42"

    await box.files.make_dir("streamed")
    events = asyncio.Queue()
    watcher = await box.files.watch_dir("streamed", events.put_nowait, timeout=0)
    await box.files.write("streamed/new", b"\0\xff")
    assert (await events.get()).name == "new"
    await watcher.stop()
    assert await box.files.read("streamed/new", "bytes") == b"\0\xff"

    shown = []
    terminal = await box.pty.create(PtySize(rows=24, cols=80), shown.append, timeout=0)
    await box.pty.send_stdin(terminal.pid, b"echo $((6 * 7)); exit\n")
    await terminal.wait()
    assert b"42" in b"".join(shown)


async def test_a_kill_ends_what_is_under_way():
    box = await AsyncSandbox.create(timeout=3600, metadata=SMALL, **PATIENT)
    command = await box.commands.run("sleep 600", background=True, timeout=0)
    begun = asyncio.Event()
    cell = asyncio.create_task(box.run_code("import time; print(flush=True); time.sleep(600)",
                                            on_stdout=lambda _: begun.set(), timeout=PATIENCE))
    await begun.wait()
    assert await box.kill()
    with raises(TimeoutException, "sandbox was killed or reached its end of life"):
        await command.wait()
    with raises(TimeoutException, "killed while the request was in progress"):
        await cell
    assert not await box.is_running()
    gone = visit(box, 8000)
    assert (gone.status_code, gone.json()["message"]) == (502, "The sandbox was not found")


def test_ports_and_egress():
    host = os.environ["GRANTED_HOST"]
    fetch = f"curl -sf --max-time 100 http://{host}/ || true"
    network = {"allow_public_traffic": False, "mask_request_host": "inner:${PORT}",
               "deny_out": ["0.0.0.0/0"]}
    with create(network=network) as box:
        token = {"E2B-Traffic-Access-Token": box.traffic_access_token}
        closed = visit(box, 8000, **token).json()
        assert closed == {"code": 502, "message": "The sandbox is running but port is not open",
                          "sandboxId": box.sandbox_id, "port": 8000}
        box.commands.run(ECHO_HOST, background=True, timeout=0)
        until(lambda: visit(box, 8000, **token).text == "inner:8000")
        assert visit(box, 8000).status_code == 403

        assert (box.get_info().network, sh(box, fetch)) == (network, "")
        box.update_network({"allow_out": [host], "deny_out": ["0.0.0.0/0"]})
        assert (box.get_info().network, sh(box, fetch)) == ({**network, "allow_out": [host]}, "ok")


def test_pauses_forks_and_snapshots():
    label = {"family": "pauses"}
    with create(metadata=label, envs={"LEVEL": "kept"}) as box:
        box.files.write("note", "original")
        sleeper = box.commands.run("sleep 3600", background=True, timeout=0)
        box.pause()
        assert (box.is_running(), box.get_info().state) == (False, SandboxState.PAUSED)
        assert ids(SandboxQuery(label, [SandboxState.PAUSED])) == [box.sandbox_id]
        box.connect(timeout=3600, **PATIENT)
        assert [each.pid for each in box.commands.list()] == [sleeper.pid]
        assert sh(box, "echo $LEVEL") == "kept\n"

        snapshot = box.create_snapshot(name="ready", **PATIENT)
        assert snapshot.names == ["ready"] and drain(box.list_snapshots()) == [snapshot]
        with create("ready", label) as copy:
            assert copy.files.read("note") == "original"
            pages = Sandbox.list(SandboxQuery(label), limit=1)
            assert [(pages.next_items()[0].sandbox_id, pages.has_next) for _ in range(2)] == [
                (copy.sandbox_id, True), (box.sandbox_id, False)]
        assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]


def newest_forks_and_the_file_system_alone():
    def boot(box):
        return box.files.read("/proc/sys/kernel/random/boot_id")

    lifecycle = {"on_timeout": {"action": "pause", "mode": "filesystem"}}
    with create(metadata={"family": "forks"}, lifecycle=lifecycle) as box:
        box.files.write("note", "original")
        [fork] = box.fork(timeout=3600, **PATIENT)
        with fork:
            assert fork.files.read("note") == "original"
            family = SandboxQuery({"family": "forks"})
            assert ids(family, order="asc") == [box.sandbox_id, fork.sandbox_id]
            family.started_after = fork.get_info().started_at
            assert ids(family) == [fork.sandbox_id]
            family.template = fork.get_info().template_id
            assert (ids(family), ids(SandboxQuery(template="absent"))) == ([fork.sandbox_id], [])

        first = boot(box)
        assert box.get_info().paused_expires_at is None
        box.set_timeout(0)
        until(lambda: box.get_info().state == SandboxState.PAUSED)
        info = box.get_info()
        assert info.lifecycle == {"on_timeout": "pause", "auto_resume": False,
                                  "paused_retention": 86400}
        assert info.paused_expires_at > info.started_at + timedelta(days=1)
        assert not box.pause()
        with raises(SandboxException, "size"):
            box.connect(on_resume={"action": "reboot", "memory_mb": 512})
        box.connect(timeout=3600, **PATIENT)
        assert box.files.read("note") == "original" and boot(box) != first


def newest_sizes_and_mcp():
    with Sandbox.create(cpu_count=2, memory_mb=192, allow_internet_access=False, **PATIENT) as box:
        info = box.get_info()
        assert (info.cpu_count, info.memory_mb, info.allow_internet_access) == (2, 192, False)
        assert sh(box, "nproc") == "2\n"
    # The SDK starts the gateway itself, and this image has none.
    with raises(SandboxException, "Failed to start MCP gateway"):
        create("base", {"family": "mcp"}, mcp={"duckduckgo": {}})
    assert ids(SandboxQuery({"family": "mcp"})) == []
    with raises(SandboxException, "501"):
        create(network={"expose_localhost_ports": False})


def test_volumes():
    volume = Volume.create("notes")
    assert [each.name for each in Volume.list()] == ["notes"]
    volume.make_dir("/a/b", force=True, **PATIENT)
    volume.write_file("/a/b/note", io.BytesIO(b"first"), uid=1000, mode=0o600)
    volume.write_file("/a/b/note", "before", force=True)
    info = volume.update_metadata("/a/b/note", gid=7)
    assert (info.uid, info.gid, info.mode, info.type.value) == (1000, 7, 0o600, "file")
    with raises(e2b.exceptions.VolumeException):
        volume.write_file("/a/b/note", "refused", force=False)
    with create(volume_mounts={"/mnt/notes": volume}) as box:
        sh(box, "printf ', during' >>/mnt/notes/a/b/note")
    assert Volume.connect(volume.volume_id).read_file("/a/b/note", **PATIENT) == "before, during"
    volume.remove("/a")
    assert volume.list("/") == [] and not volume.exists("/a")
    assert [Volume.destroy(volume.volume_id) for _ in range(2)] == [True, False]
