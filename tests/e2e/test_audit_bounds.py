"""Records stay small, whatever callers and guests put in them."""

import json

import pytest

from audit_logs import sha256, shown, verified
from egress_guest import governed
from policies import Governed
from server import Server
from upstreams import Server as Upstream
from upstreams import Web, pinned

LABELS = {f"k{number:02}": "v" * 1020 for number in range(64)}
LABEL_OPTIONS = [word for pair in LABELS.items() for word in ("--label", "=".join(pair))]

REQUESTS = """
import http.client, os, sys
proxy = http.client.HTTPConnection(os.environ["http_proxy"].split("/")[2])
for path in ["/" + "p" * 5000] + ["/item/%d" % n for n in range(1, int(sys.argv[2]))]:
    proxy.request("GET", "http://" + sys.argv[1] + path)
    proxy.getresponse().read()
"""


def digest(data):
    return {"size": len(data), "sha256": sha256(data)}


@pytest.mark.no_vm
@pytest.mark.parametrize("size", [1 << 20, pytest.param(60 << 20, marks=pytest.mark.long)])
def test_a_denied_request_leaves_a_small_record(mayfly, size):
    command = ["sh", "-c", "a" * size]
    with Server(mayfly, {}, "--pool", "0") as server:
        server.checks = False
        request = server.audited(server.post("/v1/run", {"command": command}).json["id"])["request"]
        assert server.audit.stat().st_size < 40_000
        assert request["command"][:2] == command[:2] and len(request["command"][2]) > 30_000
        assert request["cut"] == {
            "command": digest(json.dumps(command, separators=(",", ":")).encode())}


@pytest.mark.no_vm
def test_every_text_of_a_caller_is_bounded(mayfly):
    policy = Governed(mayfly, commands=["true"])
    text = "é\1\"" * 25_000
    for args in [["run", text], ["run", "true", *["x"] * 50_000], ["call", text],
                 *(["run", option, text, "false"] for option in ("--user", "--image", "--exclude")),
                 ["run", "--workdir", "/" + text, "false"], ["run", "--env", text + "=1", "false"]]:
        policy.log.touch()
        before = policy.log.stat().st_size
        policy(args[0], "--dry-run", *args[1:])
        assert policy.log.stat().st_size - before < 80_000, args[1][:20]
    [call] = [event for event in policy.events("request") if "tool" in event]
    assert text.startswith(call["tool"]) and call["cut"]["tool"] == digest(text.encode())
    verified(policy)


@pytest.mark.once
@pytest.mark.parametrize("count, task", [
    (30, "t"), (30, '"' * 256), pytest.param(1000, "t", marks=pytest.mark.long),
], ids=["short task", "long task", "many"])
def test_a_request_of_the_guest_adds_under_a_kilobyte(mayfly, count, task):
    with Upstream(Web) as web:
        policy = governed(mayfly, egress=[pinned("a.test", web)])
        result = policy.run("--task", task, "--timeout", "10m", *LABEL_OPTIONS,
                            "python3", "-c", REQUESTS, f"a.test:{web.port}", count)
    assert result["ok"], result
    events = policy.events()
    assert events[0]["labels"] == LABELS
    lines = policy.log.read_bytes().splitlines(keepends=True)
    assert sum(map(len, lines[1:])) < count * 900 + 5000 + 8 * len(task)
    first, second, *rest = policy.events("egress")
    assert len(rest) == count - 2 and second["path"] == "/item/1"
    assert second.get("task") == (task if task == "t" else None)
    assert first["cut"] == {"path": digest(b"/" + b"p" * 5000)}

    policy.run("--dry-run", "--task", "other", "true")
    for option in ["--label", "k63=" + LABELS["k63"]], ["--task", task], ["--id", result["id"]]:
        assert shown(policy, *option) == events
        assert len(shown(policy, *option, "--event", "egress_end")) == count
