"""Writes audit logs with a sound chain, for events that would take real guests long to make."""

import json

from audit_logs import sealed
from harness import wait_until
from policies import finish

CALLER = {"user": "ann", "uid": 1000, "pid": 1}
LIMITS = {"timeout": "1m", "cpu_time": "none", "memory": "512M", "disk": "1G", "cpus": "1",
          "max_output": "16M"}


def write_log(path, records):
    previous = "0" * 64
    with path.open("wb") as log:
        for seq, record in enumerate(records, 1):
            line = {"time": "2026-01-31T09:30:00.000Z", **record, "version": 1, "seq": seq,
                    "prev": previous, "hash": ""}
            text = sealed(json.dumps(line, separators=(",", ":"), ensure_ascii=False).encode())
            previous = text[-67:-3].decode()
            log.write(text)


def run(number, *inside, task="t", command=("sh",), grants=(), **request):
    """The records of a run with no policy. `inside` are lists of those after its start."""
    context = {"id": f"{number:032x}", "caller": CALLER, "task": task}
    grants = [{"kind": kind, "target": target, "rule": kind + "s"}
              for kind, target in [("engine", "qemu"), ("image", "default"), *grants]]
    yield {"event": "request", **context, "command": command, **request}
    yield {"event": "decision", **context, "verdict": "allow", "rule": "no policy",
           "grants": grants, "limits": LIMITS}
    yield {"event": "start", **context, "command": command}
    for records in inside:
        yield from ({"event": record["event"], "id": context["id"], **record} for record in records)
    yield {"event": "result", **context, "ok": True, "status": "exited", "exit_code": 0}
    yield {"event": "teardown", **context}


def egress(number, target, method, path=None, verdict="allow", **more):
    first = {"event": "egress", "request": number, "target": target, "verdict": verdict,
             "method": method, **({"path": path} if path else {}), **more}
    end = {"event": "egress_end", "request": number, "sent": 10, "received": 20, "status": 200}
    return [first, end] if verdict == "allow" else [first]


def answered(governed, answer, *args, **options):
    """The result of a call that waits for approval, and gets this answer."""
    process = governed.popen(*args, **options)
    try:
        [request] = wait_until(lambda: process.poll() is not None or [
            each for each in json.loads(governed("approvals", "list", "--json").stdout)
            if each["caller"].get("pid") == process.pid])
        assert governed("approvals", answer, request["id"], "--reason", "checked").returncode == 0
        return finish(process)
    finally:
        process.kill()
        process.wait()
