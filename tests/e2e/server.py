"""Runs `mayfly serve` on loopback. Every answer of the native API is held to openapi.json."""

import contextlib
import functools
import http.client
import json
import re
import secrets
import shutil
import signal
import socket
import time
from dataclasses import dataclass

from harness import PATIENCE, ROOT, Mayfly, wait_until
from policies import ENGINE, ENGINES

OPENAPI = json.loads((ROOT / "vmm/server/api/native/openapi.json").read_text())
OWN_KEY = object()


def resolve(node):
    while "$ref" in node:
        node = functools.reduce(lambda at, name: at[name], node["$ref"].split("/")[1:], OPENAPI)
    return node


def check_schema(schema, value):
    import jsonschema  # slow to load in the lab, so only when it is needed

    jsonschema.Draft202012Validator({**schema, "components": OPENAPI["components"]}).validate(value)


def find_operation(method, target):
    for path, operations in OPENAPI["paths"].items():
        if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", path), target.partition("?")[0]):
            return operations.get(method.lower())
    return None


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @functools.cached_property
    def json(self):
        return json.loads(self.body.decode())

    @property
    def events(self):
        lines = self.body.decode().split("\n")
        return [json.loads(line.removeprefix("data: ")) for line in lines if line.endswith("}")]

    @property
    def refusal(self):
        return self.status, self.json["error"]["code"]

    def check(self, operation, sent):
        assert str(self.status) in operation["responses"], (self.status, self.body)
        described = resolve(operation["responses"][str(self.status)])
        for name in described.get("headers", {}):
            assert name in self.headers
        if sent is not None and self.status < 300:
            check_schema(operation["requestBody"]["content"]["application/json"]["schema"], sent)
        if "content" not in described:
            assert self.body == b""
            return
        kind = self.headers.get_content_type()
        if kind in ("application/octet-stream", "application/x-tar"):
            assert kind in described["content"]
            return
        values = ([self.json] if kind == "application/json"
                  else [self.body.decode()] if kind == "text/plain" else self.events)
        for value in values:
            check_schema(described["content"][kind]["schema"], value)


class UnixConnection(http.client.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(PATIENCE)
        self.sock.connect(self.host)


class Server:
    """A server in mayfly's working folder, for `with`. `policy` adds to one that grants the engines
    and the default image. `key` may be None, for a server that has only a file of keys. By default
    it is new, so that servers which share a state folder do not take over each other's sessions."""

    def __init__(self, mayfly: Mayfly, policy, *flags, key=OWN_KEY, env=None, tls=None):
        self.mayfly = mayfly
        self.key = key = f"e2b_{secrets.token_hex(20)}" if key is OWN_KEY else key
        self.tls = tls
        self.leaves_sessions = False
        # Slow in the lab, and the same on every engine.
        self.checks = ENGINE != "kvm"
        self.audit = mayfly.cwd / "audit.jsonl"
        self.log_file = mayfly.cwd / "serve.log"
        self.write_policy(policy)
        usual = {"--listen": "127.0.0.1:0", "--pool": 1, "--max-memory": "8G"}
        usual = [word for pair in usual.items() if pair[0] not in flags for word in pair]
        self.flags = [*usual, *flags]
        self.env = {"MAYFLY_ENGINE": ENGINE, "MAYFLY_API_KEY": key or "", **(env or {})}
        self.log_file.write_text("")
        self.start()
        self.address = self.logged("listening")[0]["address"]
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.flags[self.flags.index("--listen") + 1] = self.address

    def start(self):
        """Starts the process. After stop(), it has the same options and address as before."""
        def is_listening():
            with self.log_file.open("rb") as log:
                log.seek(logged_before)
                return re.search(rb'"listening".*\n', log.read())

        logged_before = self.log_file.stat().st_size
        with self.log_file.open("a") as log:
            self.process = self.mayfly.popen(
                "serve", "--policy", "policy.json", "--audit", self.audit, *self.flags,
                env=self.env, stdout=log, stderr=log)
        wait_until(lambda: self.process.poll() is not None or is_listening())
        assert self.process.poll() is None, self.log_file.read_text()[-2000:]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        assert self.process.wait(PATIENCE) == (-number if number == signal.SIGKILL else 0)

    def restart(self, number=signal.SIGTERM):
        self.stop(number)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        """Sessions and approvals outlive their server, so end them, unless `leaves_sessions`."""
        crashed = self.process.poll() not in (None, 0, -signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        if not self.leaves_sessions:
            self.end_sessions()
            for call in self.mayfly.home.glob("approvals/*"):
                if self.audit.is_file() and self.audited(call.name):
                    call.unlink(missing_ok=True)
        assert not crashed, (self.process.returncode, self.log_file.read_text()[-2000:])

    def end_sessions(self):
        """`mayfly kill` does not take snapshots, so those are removed as folders."""
        if left := self.stored_sessions():
            self.mayfly("kill", *left)
        for name in self.stored_sessions():
            shutil.rmtree(self.mayfly.home / "sandboxes" / name, ignore_errors=True)

    def stored_sessions(self):
        """The ids of the sessions and snapshots in the state folder that use this audit log."""
        found = []
        for path in self.mayfly.home.glob("sandboxes/*/spec.json"):
            with contextlib.suppress(FileNotFoundError):
                spec = json.loads(path.read_bytes())
                if spec.get("session") and spec["audit"]["path"] == str(self.audit.resolve()):
                    found.append(spec["id"])
        return found

    def write_policy(self, policy, name="policy.json"):
        (self.mayfly.cwd / name).write_text(json.dumps(
            {"version": 1, "engines": ENGINES, "images": ["default"], **policy}))

    def logged(self, event):
        lines = self.log_file.read_text().split("\n")[:-1]
        records = [json.loads(line) for line in lines if not line.startswith("mayfly: ")]
        return [record for record in records if record["event"] == event]

    def audited(self, run_id):
        """One run's events in the audit log, by name."""
        records = map(json.loads, self.audit.read_bytes().split(b"\n")[:-1])
        return {record["event"]: record for record in records if record.get("id") == run_id}

    def reload(self, event="reloaded"):
        before = len(self.logged(event))
        self.process.send_signal(signal.SIGHUP)
        return wait_until(lambda: self.logged(event)[before:])[0]

    def connect(self):
        if self.address.startswith("unix:"):
            return UnixConnection(str(self.mayfly.cwd / self.address.removeprefix("unix:")))
        if self.tls:
            return http.client.HTTPSConnection(self.address, timeout=PATIENCE, context=self.tls)
        return http.client.HTTPConnection(self.address, timeout=PATIENCE)

    def send(self, method, target, body=None, headers=None, key=OWN_KEY):
        """The connection, with the request sent. A dict is sent as JSON."""
        key = self.key if key is OWN_KEY else key
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        if isinstance(body, dict):
            body = json.dumps(body).encode()
            headers.setdefault("Content-Type", "application/json")
        connection = self.connect()
        connection.request(method, target.removeprefix(self.url), body, headers)
        return connection

    def request(self, method, target, body=None, headers=None, key=OWN_KEY):
        connection = self.send(method, target, body, headers, key)
        response = connection.getresponse()
        reply = Reply(response.status, response.headers, response.read())
        connection.close()
        if self.checks and (operation := find_operation(method, target.removeprefix(self.url))):
            reply.check(operation, body if isinstance(body, dict) else None)
        return reply

    def get(self, target, **options):
        return self.request("GET", target, **options)

    def post(self, target, body=None, **options):
        return self.request("POST", target, body, **options)

    def sh(self, script, headers=None, key=OWN_KEY, **fields):
        body = {"command": ["sh", "-c", script], **fields}
        return self.post("/v1/run", body, headers=headers, key=key)

    def outcome(self, pending, **options):
        """The final answer to a request that got 202."""
        assert pending.status == 202, pending.body
        return self.get(pending.headers["Location"] + "?wait=5m", **options)

    def metric(self, name, **options):
        lines = self.get("/metrics", **options).body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + " "))

    def await_metric(self, name, value):
        """Polls gently, since in the lab a request takes time from the VMs."""
        wait_until(lambda: self.metric(name) == value or time.sleep(0.2))
