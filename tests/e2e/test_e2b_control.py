"""Snapshots' names and denied addresses, through E2B's npm SDK."""

import pytest
from server import Server
from test_e2b_sdk import client


@pytest.mark.no_vm
def test_a_name_goes_to_the_newest_snapshot(vmless_mayfly):
    with Server(vmless_mayfly, {"sessions": {"snapshots": {"max": 2}}}, "--pool", 0) as server:
        with client(server, "e2b_control") as run:
            box = run("a_name_goes_to_the_newest_snapshot")
        native = server.post(f"/v1/sandboxes/{box}/snapshots", {"name": "work"})
        assert native.refusal == (409, "conflict")


@pytest.mark.once
def test_denied_addresses_narrow_the_grant(fresh_mayfly):
    policy = {"sessions": {}, "egress": [
        {"host": "a.test", "port": 81, "address": "127.0.0.1"},
        {"host": "x.b.test", "address": "127.0.0.2"},
        {"host": "*.b.test", "address": "127.0.0.3"},
        {"host": "fd00::1", "port": 82},
        {"host": "tool.test", "tools_only": True},
        {"host": "named.test"}]}
    with Server(fresh_mayfly, policy, "--pool", 0) as server, client(server, "e2b_control") as run:
        run("denied_addresses_narrow_the_grant")
