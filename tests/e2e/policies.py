"""Policies and audit logs for tests."""

import json
import os

from harness import Mayfly

ENGINE = os.environ.get("MAYFLY_ENGINE", "qemu")
ENGINES = ["kvm", "qemu"] + ["libvirt"] * (ENGINE == "libvirt")


def tool(script, **settings):
    return {"command": ["sh", "-c", script], **settings}


class Governed:
    """mayfly in a folder with a policy, an inbox, a reports folder and an audit log of its own."""

    def __init__(self, mayfly: Mayfly, **policy):
        self.mayfly = mayfly
        self.folder = mayfly.cwd
        self.log = self.folder / "audit.jsonl"
        self.env = {"MAYFLY_POLICY": "policy.json", "MAYFLY_AUDIT": str(self.log)}
        # Histories are in the state folder, which tests share.
        self.task = str(self.folder)
        for name in "inbox", "reports":
            (self.folder / name).mkdir(exist_ok=True)
        (self.folder / "policy.json").write_text(json.dumps({
            "version": 1, "engines": ENGINES, "images": ["default"],
            "inputs": ["inbox"], "outputs": ["reports"], **policy,
        }))

    def __call__(self, *args, env=None, **options):
        return self.mayfly(*args, env={**self.env, **(env or {})}, **options)

    def popen(self, *args, **options):
        return self.mayfly.popen(*args, env=self.env, **options)

    def result(self, *args, **options):
        done = self(*args, text=False, **options)
        assert done.stderr == b""
        return {**json.loads(done.stdout.decode()), "returncode": done.returncode}

    def call(self, *args, **options):
        return self.result("call", *args, **options)

    def run(self, *args, **options):
        return self.result("run", "--json", *args, **options)

    def events(self, event=None):
        records = map(json.loads, self.log.read_bytes().splitlines())
        return [record for record in records if event in (None, record["event"])]


def finish(process):
    """The result of a call that was started with popen()."""
    out, _ = process.communicate(timeout=300)
    return {**json.loads(out), "returncode": process.returncode}


def assert_denied(result, rule, code="denied"):
    assert (result["returncode"], result["status"], result["ok"]) == (125, "denied", False), result
    assert result["error"]["code"] == code and rule in result["error"]["message"]
    assert [denial["rule"] for denial in result["denials"]] == [rule]
    assert result["sandbox"]["start"] is None
