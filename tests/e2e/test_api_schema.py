"""Schemathesis sends what openapi.json allows and what it forbids, and holds the answers to it."""

import re
import subprocess

import pytest
from harness import PATIENCE, ROOT
from native_api import Sandbox, shared_server
from policies import tool
from server import OPENAPI

pytestmark = pytest.mark.long

# The policy grants no pull, egress or webhook, so no generated value can make the server dial. It
# cannot limit a session's commands, so `exec` is tried only in a real VM.
POLICY = {"commands": ["true"], "sessions": {"max": 50, "lifetime": "20m"},
          "limits": {"timeout": "5s"}, "tools": {"echo": tool("cat")}}

CONFIG = """
[checks]
# A schema cannot say which users, paths or sizes exist, so a 400 may follow data that it allows.
# Instead, each test requires that its operations have succeeded at least once.
positive_data_acceptance.enabled = false

# These share their fields with forms, so they also take "true" for true and "2" for 2.
[[operations]]
include-operation-id = ["run", "callTool", "createSandbox", "exec"]
checks.negative_data_rejection.enabled = false

# Following would last as long as the sandbox.
[[operations]]
include-operation-id = "getSandboxLogs"
parameters = { follow = "false" }
"""


def check(server, key, *options, config=""):
    (server.mayfly.cwd / "schemathesis.toml").write_text(CONFIG + config)
    done = subprocess.run(
        [ROOT / "tests/clients/schemathesis", "run", ROOT / "vmm/server/api/native/openapi.json",
         "--url", server.url, "--header", f"Authorization: Bearer {key}",
         "--seed", "1", "--max-examples", "20", "--max-redirects", "0", "--no-shrink",
         "--request-timeout", str(PATIENCE), "--suppress-health-check", "all", *options],
        cwd=server.mayfly.cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout


def succeeded(server):
    """The operations that have had a 2xx answer."""
    good = {(each["method"].lower(), each["path"]) for each in server.logged("request")
            if each["status"] < 300}
    return {operation["operationId"]
            for path, operations in OPENAPI["paths"].items()
            for method, operation in operations.items()
            if any(method == sent and re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", path), target)
                   for sent, target in good)}


@pytest.mark.no_vm
def test_as_an_ordinary_key(vmless_mayfly):
    with shared_server(vmless_mayfly, POLICY, "--max-memory", "64G") as server:
        check(server, server.key, "--exclude-operation-id", "exec")
        assert '"event":"command"' not in server.audit.read_text()
        assert succeeded(server) >= {
            "run", "getRun", "getRunLogs", "createSandbox", "getSandbox", "listSandboxes",
            "getSandboxLogs",
            "writeFile", "extendSandbox", "killSandbox", "listKeys", "readAudit"}


@pytest.mark.no_vm
def test_volumes(vmless_mayfly):
    wanted = {"createVolume", "listVolumes", "getVolume", "deleteVolume"}
    with shared_server(vmless_mayfly, POLICY | {"volumes": {}}) as server:
        assert server.post("/v1/volumes", {"name": "made", "size": "16M"}).status == 201
        for operation in "getVolume", "deleteVolume":
            check(server, server.key, "--include-operation-id", operation,
                  "--phases", "coverage,fuzzing", config='[parameters]\nname = "made"\n')
        check(server, server.key, "--include-operation-id-regex", "|".join(wanted))
        assert succeeded(server) >= wanted


@pytest.mark.no_vm
def test_pauses_and_copies(vmless_mayfly):
    saving = {"pauseSandbox", "resumeSandbox", "forkSandbox", "createSnapshot"}
    policy = POLICY | {"sessions": {"max": 20, "snapshots": {}}}
    with shared_server(vmless_mayfly, policy, "--max-memory", "64G") as server, \
            Sandbox(server) as box:
        check(server, server.key, "--include-operation-id-regex", "|".join(saving),
              "--phases", "examples,coverage,fuzzing", config=f'[parameters]\nid = "{box.id}"\n')
        check(server, server.key, "--include-path-regex", "^/v1/snapshots")
        assert succeeded(server) >= saving | {"listSnapshots"}


@pytest.mark.no_vm
def test_as_an_admin(vmless_mayfly):
    """Revocation comes last, since it may revoke the caller."""
    with shared_server(vmless_mayfly, POLICY) as server, Sandbox(server):
        check(server, server.admin, "--include-operation-id-regex",
              "^(list.*|createKey|readAudit|getSandbox|killSandbox)$")
        check(server, server.admin, "--include-path-regex", "^/v1/keys")
        assert succeeded(server) >= {"listSandboxes", "createKey", "revokeKey", "readAudit"}


@pytest.mark.once
def test_commands_in_a_sandbox(mayfly):
    with shared_server(mayfly, POLICY) as server, Sandbox(server) as box:
        check(server, server.key, "--include-operation-id", "exec",
              "--phases", "examples,coverage,fuzzing", config=f'[parameters]\nid = "{box.id}"\n')
        assert succeeded(server) >= {"exec"}
