"""What users stored with a release still opens, whole.

released/COMMIT holds a policy, its audit key and a state folder, as that commit's mayfly wrote
them. Never edit them. The two binary files are made here: the rotated log is stored inflated, and
the image's blob is replaced.
"""

import gzip
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from harness import Mayfly
from oci import tool
from server import Server

pytestmark = pytest.mark.no_vm

RELEASED = Path(__file__).parent / "released/89cf0c1"
ROTATED = "audit.jsonl.000000000005"
AGENT_KEY = "e2b_9b006ab6013c00045f972726f740d652240395c3"
REVIEWER_KEY = "e2b_f26b57bbc5fb1d55113776dc1a9c01167b741f4a"
UNDER_POLICY = {"MAYFLY_POLICY": "policy.json", "API_TOKEN": "abcdefghijklmnop"}


@pytest.fixture
def mayfly(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "reports").mkdir()
    state = tmp_path / "state"
    (state / f"{ROTATED}.gz").write_bytes(gzip.compress((state / ROTATED).read_bytes()))
    (state / ROTATED).unlink()
    for path in state, *state.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    return Mayfly(state, tmp_path)


def succeeded(done):
    assert done.returncode == 0, (done.stdout, done.stderr)
    return done.stdout


def dry_run(mayfly, name, task):
    return json.loads(mayfly("call", name, "--task", task, "--dry-run", env=UNDER_POLICY).stdout)


def test_the_image_store(mayfly):
    (mayfly.cwd / "root").mkdir()
    tool("mksquashfs", mayfly.cwd / "root", mayfly.cwd / "root.sqfs")
    digest = hashlib.sha256((mayfly.cwd / "root.sqfs").read_bytes()).hexdigest()
    (mayfly.home / "images/blobs").mkdir()
    (mayfly.cwd / "root.sqfs").rename(mayfly.home / f"images/blobs/{digest}.sqfs")
    [path] = (mayfly.home / "images/names").iterdir()
    path.write_text(path.read_text().replace(json.loads(path.read_text())["digest"][7:], digest))

    stored = json.loads(path.read_text())
    [listed] = [each for each in json.loads(succeeded(mayfly("image", "list", "--json")))
                if each["name"] == "app:1"]
    assert stored.items() <= listed.items()
    # A dry run opens the image, and takes its command from the record.
    result = mayfly.json("--dry-run", "--image", "app:1", "--audit-key", "audit.key")
    assert (result["status"], result["sandbox"]["image_digest"]) == ("allowed", f"sha256:{digest}")


def test_the_policy(mayfly):
    succeeded(mayfly("policy", "check", "policy.json", env=UNDER_POLICY))
    assert dry_run(mayfly, "read-mail", "new")["status"] == "allowed"
    assert dry_run(mayfly, "unlisted", "new")["status"] == "denied"


def test_a_report_and_a_policy_from_the_audit_log(mayfly):
    report = succeeded(mayfly("audit", "report", "--task", "order-17", env=UNDER_POLICY))
    assert "chain holds" in report and "2 asked for, 1 started" in report
    suggested = succeeded(mayfly("policy", "suggest", "--task", "order-17", env=UNDER_POLICY))
    assert len(json.loads(suggested[suggested.index("\n{"):])["tools"]) == 1


def test_the_audit_log(mayfly):
    def verify():
        return succeeded(mayfly("audit", "verify", "--audit-key", "audit.key"))

    def shown(*filters):
        lines = succeeded(mayfly("audit", "show", "--json", *filters)).splitlines()
        return [json.loads(line) for line in lines]

    stored = [json.loads(line) for name in (ROTATED, "audit.jsonl")
              for line in (RELEASED / "state" / name).read_text().splitlines()]
    assert "records 1 to 21 are unbroken, keyed" in verify()
    assert shown() == stored
    assert shown("--label", "team=ops") == stored[9:16]

    # Today's mayfly carries the chain on, and keeps all of it through a rotation.
    assert dry_run(mayfly, "pay", "new")["status"] == "allowed"
    succeeded(mayfly("audit", "rotate", env=UNDER_POLICY))
    assert "records 1 to " in verify()
    assert len(shown()) > 24 and shown()[:21] == stored


def test_a_task_history(mayfly):
    assert [each["rule"] for each in dry_run(mayfly, "pay", "order-17")["denials"]] \
        == ["sequences[0]"]
    assert dry_run(mayfly, "pay", "nightly")["status"] == "allowed"


def test_the_keys_and_their_histories(mayfly):
    def listed():
        return json.loads(succeeded(mayfly("key", "list", "--json")))

    stored = json.loads((mayfly.home / "keys.json").read_text())["keys"]
    for key in stored:
        del key["sha256"]
    assert listed() == stored
    succeeded(mayfly("key", "create", "newcomer"))
    assert listed()[:2] == stored

    (mayfly.cwd / "policy.json").rename(mayfly.cwd / "released.json")
    with Server(mayfly, {"extends": "released.json"}, "--pool", 0, key=None,
                env={"API_TOKEN": "abcdefghijklmnop"}) as server:
        def pay(key):
            return server.post("/v1/tools/pay", {"task": "order-18", "dry_run": True}, key=key)

        assert [each["rule"] for each in pay(AGENT_KEY).json["denials"]] == ["sequences[0]"]
        assert server.get("/v1/approvals", key=REVIEWER_KEY).status == 200
        assert pay("e2b_" + "0" * 40).status == 401
