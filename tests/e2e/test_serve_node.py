"""`serve --node`: what a cluster's proxy relies on. tests/release/cluster has the cluster."""

import base64
import hashlib
import re

import pytest
from e2b_api import Box
from harness import assert_refused
from policies import tool
from server import Server

pytestmark = pytest.mark.once

NODE = "n" + "7" * 23
TAGGED = NODE + "-[0-9a-f]{32}"


def signed(box, path, operation):
    text = f"{path}:{operation}::{box.about['envdAccessToken']}"
    signature = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return f"?path={path}&signature=v1_" + signature.rstrip("=").replace("+", "%2B")


def test_a_sandbox_can_be_traced_to_its_node(mayfly):
    flags = "--pool", 0, "--node", NODE, "--sandbox-domain", "boxes.test:8443"
    with Server(mayfly, {"sessions": {}}, *flags) as server:
        with Box(server) as box:
            assert re.fullmatch(TAGGED, box.id) and len(f"49983-{box.id}") == 63
            assert re.fullmatch(NODE + "-[0-9a-f]{64}", box.about["envdAccessToken"])
            assert box.about["domain"] == "boxes.test:8443"
            assert box.sh("echo hello") == "hello\n" and box.audited("command")
            assert server.get("/sandboxes/" + box.id.partition("-")[2]).status == 404

            for operation, status in ("read", 204), ("write", 204), ("other", 404):
                asked = server.get("/files/signer" + signed(box, "/tmp/a", operation), key=None)
                assert (asked.status, asked.headers["Mayfly-Node"]) == (status, NODE)
            assert server.get("/files" + signed(box, "/tmp/a", "read"), key=None).status == 404
            assert server.get("/files/signer", key=None).status == 404
        assert server.get("/files/signer" + signed(box, "/tmp/a", "read"), key=None).status == 404


@pytest.mark.no_vm
def test_a_run_and_its_approval_have_the_tag(mayfly):
    policy = {"tools": {"pay": tool("true", approval=True)}}
    with Server(mayfly, policy, "--pool", 0, "--node", NODE) as server:
        pending = server.post("/v1/tools/pay", {"task": "any"}).json
        assert re.fullmatch(TAGGED, pending["id"]) and pending["url"].endswith(pending["id"])
        assert [each["id"] for each in server.get("/v1/approvals").json["approvals"]] == [
            pending["id"]]
        assert mayfly("approvals", "deny", pending["id"]).returncode == 0
        result = server.get(pending["url"] + "?wait=5m").json
        assert (result["id"], result["error"]["code"]) == (pending["id"], "approval_denied")


@pytest.mark.no_vm
def test_a_task_that_rules_go_by_belongs_to_one_node(mayfly):
    policy = {"sessions": {}, "tools": {"read": tool("true"), "pay": tool("true")},
              "sequences": [{"after": "read", "deny": "pay"}]}
    with Server(mayfly, policy, "--pool", 0, "--node", "a1") as server:
        for task in "order", "b2-order", "a1", "a10-order":
            refused = server.post("/v1/tools/pay", {"task": task})
            assert refused.refusal == (400, "bad_request") and b"'a1-'" in refused.body
            refused = server.post("/sandboxes", {"metadata": {"mayfly.task": task}})
            assert refused.status == 400 and b"'a1-'" in refused.body
        assert server.post("/v1/tools/pay", {"task": "a1-order", "dry_run": True}).json["ok"]


@pytest.mark.no_vm
def test_a_lone_server_has_no_tag(mayfly):
    with Server(mayfly, {"commands": ["sh"]}, "--pool", 0) as server:
        reply = server.sh("true", dry_run=True)
        assert re.fullmatch("[0-9a-f]{32}", reply.json["id"]) and "Mayfly-Node" not in reply.headers


@pytest.mark.no_vm
@pytest.mark.parametrize("flag, value", [
    *(("--node", name) for name in ("", "a-b", "A", "a.b", NODE + "x")),
    *(("--sandbox-domain", name) for name in ("https://a", "a/b", "a:", ":1", "a:1x", "a" * 190))])
def test_bad_names_are_refused(mayfly, flag, value):
    assert_refused(mayfly("serve", flag, value), flag)
