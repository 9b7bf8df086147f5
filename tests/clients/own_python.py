"""Scenarios for the Python client: own_python.py NAME [ARGUMENT...]. own_typescript.mjs has the
same ones, and tests/e2e/test_own_clients.py runs both."""

import asyncio
import contextlib
import io
import multiprocessing
import os
import pickle
import signal
import ssl
import sys
import tarfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import mayfly

BINARY = bytes(range(256))
ODD = "a b+c&d=%41?#é\u2028'\"$(x)"


def sh(script):
    return ["sh", "-c", script]


def raised(kind, function, *args, **options):
    try:
        function(*args, **options)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def until(condition):
    while not (value := condition()):
        time.sleep(0.05)
    return value


def runs():
    assert "/site/mayfly/" in mayfly.__file__
    assert mayfly.run(["python3", "-c", "print(6 * 7)"]).stdout == "42\n"
    result = mayfly.run(sh('cat; printf %s "$A" >&2; exit 3'), stdin=BINARY, env={"A": ODD})
    assert (result.ok, result.exit_code) == (False, 3)
    assert (result.stdout_bytes, result.stderr) == (BINARY, ODD)
    assert raised(mayfly.CommandFailed, result.check).result is result
    assert mayfly.run(["sleep", "60"], timeout=timedelta(milliseconds=50)).status == "timed_out"
    assert mayfly.run(["absent"]).error["code"] == "command_not_found"
    assert "timeot" in str(raised(mayfly.BadRequest, mayfly.run, ["true"], timeot=1))
    raised(TypeError, mayfly.run, "echo hello")

    result = mayfly.run(sh("mkdir out; cp -p project/run out; cat a b >out/c"), collect=["out"],
                        files={"a": "é", "b": BINARY, "project": Path("project")})
    assert result.read("out/c") == "é".encode() + BINARY
    assert len(result.save("saved").paths) == 2 and os.access("saved/out/run", os.X_OK)
    assert mayfly.run(["cat", "run"], files=["project/run"]).stdout == "#!/bin/sh\n"

    stream = mayfly.stream(sh("printf '\\377a\u2028b'; echo e >&2; exit 4"))
    outputs = list(stream)
    assert b"".join(o.data for o in outputs if o.stream == "stdout") == b"\xffa\xe2\x80\xa8b"
    assert [o.text for o in outputs if o.stream == "stderr"] == ["e\n"]
    assert stream.result.exit_code == 4


def sandboxes():
    client = mayfly.Client()
    with client.sandbox(name="work", labels={"k": ODD}) as box:
        assert client.get_sandbox("work").info.labels == {"k": ODD}
        raised(mayfly.Conflict, client.sandbox, name="work")
        box.write(ODD, BINARY)
        box.write("d/stream", io.BytesIO(BINARY * 4000))
        assert box.read(ODD) == box.exec(["cat", ODD]).stdout_bytes == BINARY
        assert box.read("d/stream") == BINARY * 4000
        raised(mayfly.NotFound, box.read, "absent")
        for name in ("work/logs", "..", ""):
            raised(mayfly.BadRequest, client.get_sandbox, name)
        raised(mayfly.NotFound, client.get_sandbox, "work?x")

        box.upload("project", exclude=["*.pyc", "/cache/", "**/[!k]?.tmp"])
        print(box.exec(sh("cd project; find . -printf '%p %y %m %l\\n' | sort")).stdout, end="")
        saved = box.download("./project/", "back")
        assert Path("back/large").read_bytes() == Path("project/large").read_bytes()
        assert os.access("back/run", os.X_OK) and not Path("back/.git").exists()
        assert {each.reason for each in saved.skipped} == {"symbolic_link", "empty_folder",
                                                           "git_data"}
        assert box.download(ODD, "back").paths[0].read_bytes() == BINARY
        raised(mayfly.NotFound, box.download, "absent", "back")

        for _ in box.stream(sh("echo $$ >pid; echo up; exec sleep 600")):
            break
        until(lambda: not box.exec(sh("kill -0 $(cat pid)")).ok)
        run = box.start(sh("echo up; sleep 600"))
        until(lambda: run.logs().stdout == "up\n")
        raised(TimeoutError, run.wait, 0.01)
        run.cancel()
        assert run.wait().status == "cancelled"

        assert box.request(3000).status_code == 502
        box.exec(["python3", "-m", "http.server", "-b", "127.0.0.1", "3000"], detach=True)
        until(lambda: box.request(3000).status_code == 200)
        assert box.request(3000, "/project/run").text == "#!/bin/sh\n"
        assert box.port(3000).token not in repr(box.port(3000))
        assert next(iter(box.follow_logs())).text and "GET /project/run" in box.logs().stderr
        before = box.info.expires
        box.extend("2h")
        assert box.info.expires > before
    assert client.sandboxes() == []
    raised(mayfly.NotFound, box.exec, ["true"])
    box.kill()


def tools():
    with mayfly.Client(policy="policy.json") as client:
        assert {tool.name: tool.approval for tool in client.tools()}["pay"]
        first = client.task("first")
        assert first.call("echo", {"snake_case": ODD}).output == {"snake_case": ODD}
        assert first.call("echo").output == {}
        assert raised(mayfly.InvalidInput, first.call, "echo", []).code == "schema_mismatch"
        assert raised(mayfly.ToolFailed, first.call, "fail").result.exit_code == 1
        denied = pickle.loads(pickle.dumps(raised(mayfly.Denied, client.run, ["id"], task="t")))
        assert (denied.denial.kind, denied.denial.target, denied.denial.rule) == (
            "command", "id", "commands")
        assert raised(mayfly.Denied, client.sandbox, memory="8G", task="t").denial.rule == (
            "limits.memory")
        assert raised(mayfly.Denied, list, client.stream(["id"], task="t")).denial.target == "id"
        assert "volumes" in raised(mayfly.Denied, client.create_volume, "v").denial.reason

        task = client.task(ODD)
        assert task.call("pay", 5, on_approval=lambda asked: asked.input == "5").output == 5
        raised(mayfly.ApprovalDenied, task.call, "pay", on_approval=lambda _: False)
        raised(TypeError, task.call, "pay", on_approval=lambda _: "no")
        run = task.start_call("pay", 6)
        assert run.state == "awaiting_approval"
        assert [each.id for each in task.approvals()] == [run.id]
        assert client.task("other").approvals() == []
        client.deny(run.id, "too much")
        assert "too much" in str(raised(mayfly.ApprovalDenied, run.wait))

        task.call("read")
        assert raised(mayfly.Denied, task.call, "pay").denial.rule == "sequences[0]"
        raised(ValueError, task.call, "pay", task="clean")
        assert task.audit_page(limit=1).more
        assert [record["status"] for record in task.audit(event="result", limit=2)] == [
            "exited", "denied", "cancelled", "denied", "exited", "denied"]


def saved_state():
    client = mayfly.Client()
    client.create_volume("data", "32M")
    with client.sandbox(volumes=["data:/data"]) as box:
        box.write("/data/kept", "on the volume")
    client.export_volume("data", "data.tar")
    assert tarfile.open("data.tar").extractfile("./kept").read() == b"on the volume"
    client.create_volume("copy", "32M")
    client.import_volume("copy", "data.tar")
    client.remove_volume("data")
    with client.sandbox() as box:
        box.write("a", "1")
        box.pause()
        assert box.info.state == "paused"
        raised(mayfly.Conflict, box.read, "a")
        box.resume()
        [fork] = box.fork()
        fork.write("a", "2")
        assert (box.read_text("a"), fork.read_text("a")) == ("1", "2")
        assert fork.snapshot("base").source == fork.id
    client.close()
    with mayfly.Client() as later:
        assert later.sandboxes() == [] and [each.name for each in later.volumes()] == ["copy"]
        assert later.sandbox(snapshot="base").read("a") == b"2"
        assert later.run(["cat", "/c/kept"], volumes=["copy:/c:ro"]).stdout == "on the volume"
        later.remove_snapshot("base")
        assert later.snapshots() == []


def egress(grant):
    fetch = ["curl", "-fsS", f"http://{grant.partition('=')[0]}/"]
    assert mayfly.Client(allow=[grant]).run(fetch).stdout == "hello"
    with mayfly.Sandbox(secret=["TOKEN@api.test"]) as box:
        assert box.exec(["printenv", "TOKEN"]).stdout.startswith("mayfly-placeholder-")
        assert not box.exec(fetch).ok
        box.allow([grant])
        assert box.exec(fetch).stdout == "hello"


def hold(ending):
    """Leaves a sandbox that runs, one that is paused, a snapshot and a run. Then reads a line."""
    client = mayfly.Client()
    box = client.sandbox(name="work")
    box.snapshot()
    client.sandbox().pause()
    client.start(["sleep", "600"])
    if ending == "forked" and os.fork() == 0:
        os.read(0, 1)
        os._exit(0)
    try:
        print(box.id, flush=True)
        sys.stdin.readline()
    except KeyboardInterrupt:
        assert box.exec(["true"]).ok
        print("survived", flush=True)
        raise
    assert len(client.sandboxes()) == 2 and box.exec(["true"]).ok


def cannot_start():
    error = raised(mayfly.ServerError, mayfly.Client, policy="absent.json")
    assert error.code == "bad_policy" and "absent.json" in str(error)
    assert "--absent" in str(raised(mayfly.ServerError, mayfly.Client, server_options=["--absent"]))
    raised(ValueError, mayfly.Client, key="k")
    raised(ValueError, mayfly.Client, "http://127.0.0.1:1", policy="policy.json")
    os.environ["PATH"] = "/absent"
    assert "PATH" in str(raised(mayfly.ServerError, mayfly.run, ["true"]))


def unreliable():
    """Each kind of answer is lost once."""
    with mayfly.Sandbox() as box:
        assert box.exec(sh("echo once >>log; sleep 0.2; cat log")).stdout == "once\n"
        raised(mayfly.ConnectionFailed, list, box.stream(sh("echo stream >>log")))
        assert box.read("log") == b"once\nstream\n"
        assert len(mayfly.Client().sandboxes()) == 1


def secure():
    assert raised(mayfly.ConnectionFailed, mayfly.run, ["true"]).code == "bad_certificate"
    client = mayfly.Client(ssl_context=ssl.create_default_context(cafile="cert.pem"))
    first, again = (client.run(["sleep", "0"], idempotency_key=ODD) for _ in range(2))
    assert first.ok and first.id == again.id


def interrupted():
    client = mayfly.Client()
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    raised(KeyboardInterrupt, client.run, ["sleep", "600"], timeout=600)
    until(lambda: [record["status"] for record in client.audit(event="result")] == ["cancelled"])


def interrupted_early():
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    raised(KeyboardInterrupt, mayfly.run, ["sleep", "600"], timeout=600)


def broken_upload():
    """The first upload of the large file breaks off."""
    with mayfly.Sandbox() as box:
        box.write("project/large", "old")
        raised(mayfly.ConnectionFailed, box.upload, "project")
        assert box.read("project/large") == b"old"


def inline_policy():
    own = {"command": ["cat", "/opt/tool/run"], "files": [Path("project/run")]}
    policy = {"version": 1, "extends": "policy.json", "description": ODD * 9000,
              "tools": {"own": own}}
    with mayfly.Client(policy=policy) as client:
        assert client.call("own", task="inline").stdout == "#!/bin/sh\n"
        raised(mayfly.Denied, client.run, ["id"])
    assert "version" in str(raised(mayfly.ServerError, mayfly.Client, policy={}))
    assert "--absent" in str(
        raised(mayfly.ServerError, mayfly.Client, policy=policy, server_options=["--absent"]))


def pull(image):
    result = mayfly.run(["/bin/busybox", "echo", "pulled"], image=image, timeout=300)
    assert result.stdout == "pulled\n", result


def misled(url, key):
    """Against a server that is not mayfly. Prints all that could be logged."""
    client = mayfly.Client(url, f"\ufeff{key}\r\n", retries=0)
    errors = [raised(mayfly.ServerError, client.call, "redirect"),
              raised(mayfly.ServerError, client.call, "html"),
              raised(mayfly.ConnectionFailed, client.call, "hang-up"),
              raised(mayfly.ConnectionFailed, list, client.stream(["cut"])),
              raised(ValueError, mayfly.Client, url, f"{key}\nX: y"),
              raised(ValueError, mayfly.Client, url.replace("//", f"//u:{key}@")),
              raised(ValueError, mayfly.Client, key, url)]
    print(client, vars(client), *(vars(each) for each in errors))
    for error in errors:
        traceback.print_exception(error, file=sys.stdout)
    for path in ("../escaped", "a/../../escaped", "out/escaped"):
        raised(mayfly.UnsafePath, client.call("files", [path]).save, "saved")
    client.call("files", ["/absolute", "link", "sub/.GIT/config", "p/*", "p/*"]).save("saved")


def asynchronous():
    async def approve(_):
        return True

    async def main():
        async with mayfly.AsyncClient(policy="policy.json") as client:
            assert (await client.task("t").call("pay", 1, on_approval=approve)).output == 1
            assert [record async for record in client.audit(event="approval")]
        async with mayfly.AsyncSandbox() as box:
            # Each waits for the other.
            await box.exec(["mkfifo", "pipe"])
            read, _ = await asyncio.gather(box.exec(["cat", "pipe"]), box.exec(sh("echo 1 >pipe")))
            assert read.stdout == "1\n"
            await box.write("a", io.BytesIO(BINARY))
            await box.upload("project")
            await box.download("a", "a")
            assert Path("a").read_bytes() == BINARY
            async with box.stream(["cat", "project/run"]) as stream:
                assert [output.text async for output in stream] == ["#!/bin/sh\n"]
            sleeper = asyncio.create_task(box.exec(sh("echo $$ >pid; exec sleep 600"), timeout=600))
            while not (await box.exec(["test", "-s", "pid"])).ok:
                pass
            sleeper.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await sleeper
            while (await box.exec(sh("kill -0 $(cat pid)"))).ok:
                pass
        # As in a notebook, whose cells run in an event loop.
        assert [output.text for output in mayfly.stream(["echo"])] == ["\n"]
        return await mayfly.AsyncSandbox()

    assert asyncio.run(asyncio.run(main()).exec(["true"])).ok
    public = {kind: {name for name in dir(kind) if name[0] != "_"} for kind in (
        mayfly.Client, mayfly.AsyncClient, mayfly.Sandbox, mayfly.AsyncSandbox)}
    assert public[mayfly.Client] == public[mayfly.AsyncClient]
    assert public[mayfly.Sandbox] == public[mayfly.AsyncSandbox]


def echo(number):
    return int(mayfly.run(["echo", str(number)]).stdout)


def threads_and_forks():
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(echo, range(16))) == list(range(16))
    with mayfly.Sandbox() as box:
        with multiprocessing.get_context("fork").Pool(2) as processes:
            assert processes.map(echo, range(4)) == list(range(4))
        if os.fork() == 0:
            box.write("a", "from the child")
            sys.exit()
        assert os.wait()[1] == 0 and box.read("a") == b"from the child"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
