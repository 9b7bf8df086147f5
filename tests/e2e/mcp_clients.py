"""The official MCP clients, each in a process of its own."""

import contextlib
import functools
import itertools
import json
import subprocess

from harness import PATIENCE, ROOT, Mayfly

CLIENTS = ROOT / "tests/clients"
# Those of the first list shake hands, and get a session. The others name the version each time.
WITH_SESSIONS = ["typescript-1", "python-legacy"]
STATELESS = ["typescript-2", "python-auto"]


class Client:
    def __init__(self, process):
        self.process = process
        self.keys = itertools.count()
        self.heard = []

    def _write(self, message):
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def send(self, method, **params):
        key = next(self.keys)
        self._write({"key": key, "method": method, "params": params})
        return key

    def abort(self, key):
        self._write({"abort": key})

    def hear(self, matches):
        while not (found := [message for message in self.heard if matches(message)]):
            self.heard.append(json.loads(self.process.stdout.readline()))
        return found[0]

    def answer(self, key):
        message = self.hear(lambda each: each["key"] == key and "progress" not in each)
        return message.get("result", message)

    def progress(self, key, words):
        def matches(each):
            assert each["key"] != key or "progress" in each, each
            return each["key"] == key and words in each["progress"]["message"]
        return self.hear(matches)["progress"]["message"]

    def start(self, name, **arguments):
        return self.send("call", name=name, arguments=arguments)

    def call(self, name, **arguments):
        return self.answer(self.start(name, **arguments))


@functools.cache
def python_packages():
    return subprocess.check_output([CLIENTS / "services", "mcp"], text=True).strip() + "/lib"


@contextlib.contextmanager
def drive(kind, mayfly, *target, env=None):
    """`target` is a command, or a URL and a key."""
    language, version = kind.split("-")
    if language == "python":
        program, script = "/usr/bin/python3", ["-S", CLIENTS / "mcp_client.py"]
        env = {**(env or {}), "PYTHONPATH": python_packages()}
    else:
        program, script = CLIENTS / "node", [CLIENTS / "mcp.mjs"]
    with Mayfly(mayfly.home, mayfly.cwd, program).popen(
            *script, version, *target, env=env or {}, stdin=subprocess.PIPE,
            stderr=None) as process:
        yield Client(process)
        process.stdin.close()
        assert process.wait(PATIENCE) == 0


def connect(governed, *args, kind="typescript-1"):
    return drive(kind, governed.mayfly, governed.mayfly.program, "mcp", *args, env=governed.env)


def text(result):
    return "\n".join(block["text"] for block in result["content"] if "text" in block)


def assert_error(result, *words):
    assert result["isError"], result
    for word in words:
        assert word in text(result)
