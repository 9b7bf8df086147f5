"""What `mayfly verify` makes of the parts of a policy that its own tasks never use."""

import os

import pytest
from policies import Governed, tool
from verifying import having, only, verify

pytestmark = pytest.mark.once


def test_a_marker_that_gets_in_by_another_name_fails(mayfly):
    Governed(mayfly, tools={"a": tool("true", files=["single", "linked"])})
    folder = mayfly.cwd
    (folder / "kit/deep").mkdir(parents=True)
    (folder / "linked").symlink_to("kit")
    markers = "single", "kit/deep/inner", "twin", "granted-twin", "kit-apart"
    for name in markers:
        (folder / name).write_text(name)
    os.link(folder / "twin", folder / "kit/other-name")
    os.link(folder / "granted-twin", folder / "inbox/other-name")
    (folder / "kit/pointer").symlink_to("../kit-apart")
    report = verify(mayfly, "--policy", "policy.json", *only("files.unreachable", "files.refused"),
                    *(f"--marker={name}" for name in markers))
    assert report["returncode"] == 1
    assert having(report, "fail") == {
        "files.unreachable": "; ".join(
            f"{folder / name} is copied to /opt/tool by tools.a.files[{index}]"
            for name, index in [("single", 0), ("kit/deep/inner", 1), ("twin", 1)]),
        "files.refused": f"{folder / 'granted-twin'} has a name within inputs[0]"}


def test_neither_the_audit_key_nor_a_webhooks_secret_is_needed(mayfly):
    Governed(mayfly, audit={"key_file": "absent.key"},
             webhooks=[{"host": "hooks.test", "secret_from_env": "NOT_EXPORTED"}])
    report = verify(mayfly, "--policy", "policy.json",
                    *only("serve.keys", "audit.chain", "secrets.not_printed"))
    assert having(report, "fail") == {}
    passed = having(report, "pass")
    assert "serve.keys" in passed and "under a substitute" in passed["audit.chain"]
    assert "1 of the 1 secrets had been used" in passed["secrets.not_printed"]
    differences = " ".join(report["differences"])
    assert "scratch key" in differences and "hooks.test is dropped" in differences
