"""Version 1 of saved folders and of exports still opens, whole.

released/snapshots-1 holds the JSON of a paused sandbox and of a key's snapshot, as mayfly wrote it
in /tmp/saved. Never edit it. Each session.json is that section of the folder's `snapshot`. The
binary files are made here as docs/snapshot-format.md says, with none of the code under test.
"""

import hashlib
import json
import platform
import re
import shutil
import struct
import zlib
from pathlib import Path

import pytest
from e2b_api import Box
from harness import assert_refused
from saving import Host
from server import Server

pytestmark = pytest.mark.no_vm

RELEASED = Path(__file__).parent / "released/snapshots-1"
PAUSED = "c377e96d24be2080cb511d9cc3bcfc74"
SNAPSHOT = "0526b946ccc5e9c56813e19e3e325c90"
KEY = "e2b_5f0c1d7a9e3b48c2a6d4f8e0b1c3957d2e4a6b80"
GRANTED = json.loads((RELEASED / "policy.json").read_text())
SESSION = (RELEASED / "sandboxes" / PAUSED / "session.json").read_bytes()
# The vmless engine reads neither the image nor the disk.
IMAGE = b"an image"
DIGEST = "sha256:" + hashlib.sha256(IMAGE).hexdigest()
SMALL = {"memory": 128 << 20, "disk": 32 << 20, "cpus": 1}


def snapshot_file(vm, session):
    """It is disk-only, with one block."""
    sections = [b"d" * 4096, struct.pack("<3Q", 0, 4096, 8192), session, b"", b"", b""]
    machine = {"x86_64": 62, "aarch64": 183}[platform.machine()]
    rest = struct.pack("<3I2Q72s8x", 1, machine, vm["cpus"], vm["memory"], vm["disk"],
                       DIGEST.encode())
    rest += b"".join(struct.pack("<QI4x", len(each), zlib.crc32(each)) for each in sections)
    rest = rest.ljust(4096 - 20, b"\0")
    return 2 * (struct.pack("<16sI", b"mayfly-snapshot", zlib.crc32(rest)) + rest) + b"".join(
        sections)


def baseline_file():
    """One copy, to /task/src, of a folder whose file `a` has one line."""
    record = struct.Struct("<2Q52s2I4B").pack
    blob = hashlib.sha1(b"blob 4\0old\n").digest()
    index = (record(0, 0, b"", 8, 0, 2, 1, 0, 0) + b"task/src"
             + record(0, 4, blob, 1, 0, 1, 0, 1, 0) + b"a")
    return struct.pack("<8s2Q32s32s", b"mfbase1", 4, len(index), b"source",
                       hashlib.sha256(index).digest()) + b"old\n" + index


def export_file(snapshot):
    parts = {"snapshot": snapshot, "image": IMAGE, "baseline": baseline_file()}
    header = json.dumps({**SMALL, "image": "default", "user": None, "workdir": "/tmp",
                         "image_record": {"version": 1, "digest": DIGEST},
                         "sizes": {name: len(part) for name, part in parts.items()}}).encode()
    lines = b"mayfly snapshot 1\n%s\n%s\n" % (header, hashlib.sha256(header).hexdigest().encode())
    return lines + b"".join(part + hashlib.sha256(part).digest() for part in parts.values())


def signed(text):
    body = text[:text.rindex('"checksum"')]
    return f'{body}"checksum":"{hashlib.sha256(body.encode()).hexdigest()}"}}'


def restore(host, name):
    """Only the paths and the image's digest change."""
    folder = shutil.copytree(RELEASED / "sandboxes" / name, host.folder(name))
    spec = (folder / "spec.json").read_text()
    assert signed(spec) == spec
    spec = spec.replace("/tmp/saved/state", str(host.mayfly.home))
    spec = re.sub(r"sha256:\w+", DIGEST, spec.replace("/tmp/saved", str(host.mayfly.cwd)))
    for copy in "spec.json", "spec.spare":
        (folder / copy).write_text(signed(spec))
    (folder / "snapshot").write_bytes(
        snapshot_file(json.loads(spec)["vm"], (folder / "session.json").read_bytes()))
    (folder / "session.json").unlink()
    (folder / "image").write_bytes(IMAGE)
    (folder / "lock").touch()
    return folder


@pytest.fixture
def host(vmless_mayfly):
    host = Host(vmless_mayfly)
    host.mayfly = vmless_mayfly
    (host.mayfly.cwd / "src").mkdir()
    with host:
        yield host


def import_file(host, snapshot, *options):
    (host.mayfly.cwd / "src/file").write_bytes(export_file(snapshot))
    return host("snapshot", "import", *options, "moved", "src/file")


def test_a_paused_sandbox(host):
    (restore(host, PAUSED) / "baseline").write_bytes(baseline_file())
    about = host.about("work")
    assert (about["id"], about["state"], about["expires"]) == (PAUSED, "paused", None)
    assert (about["saved"]["damaged"], about["saved"]["memory"]) == (None, False)

    # Its grant still asks for api.test, which the vmless engine could not give it.
    host.policy(**GRANTED | {"egress": [{"host": "other.test"}]})
    assert_refused(host("resume", "work"), "denied", "api.test")
    host.ok("allow", "work")
    host.ok("resume", "work")
    assert host.sh("work", "echo $NAME; pwd; mkdir /task/src; echo new >/task/src/a") == (
        "kept\n/tmp")
    assert host.ok("diff", "work").endswith("-old\n+new")
    assert host.events(PAUSED, "request")[-1]["labels"] == {"team": "x"}


def test_a_keys_snapshot(host):
    folder = restore(host, SNAPSHOT)
    shutil.copy(folder / "note.json", folder / "note.spare")
    assert host.snapshots()["ready"]["saved"]["damaged"] is None
    with Server(host.mayfly, GRANTED, "--pool", 0, key=KEY) as server:
        assert server.get("/snapshots").json == [{"snapshotID": SNAPSHOT, "names": ["ready"]}]
        box = Box(server, templateID="ready", allow_internet_access=False)
        assert host.sh(box.id, "echo $NAME") == "kept"


@pytest.mark.parametrize("session, variable", [
    (SESSION, "kept"),
    (json.dumps(json.loads(SESSION) | {"agent_level": 1000}).encode(), "kept"),
    (b"{not JSON", "none"),
], ids=["as written", "a later agent", "a malformed session"])
def test_the_disk_of_an_export_opens(host, session, variable):
    assert import_file(host, snapshot_file(SMALL, session)).returncode == 0
    host.ok("snapshot", "salvage", "moved", "salvaged")
    for name in "moved", "salvaged":
        box = host.create("--from", name, "--disk-only")
        assert host.sh(box, "echo ${NAME-none}") == variable


def test_an_import_with_no_memory_is_checked_to_its_end(host):
    sound = snapshot_file(SMALL, SESSION)
    for damaged in sound[:-1] + b"x", sound + b"x":
        assert_refused(import_file(host, damaged), "damaged")
    assert host.folders() == []


def test_an_imported_image_needs_its_grant_at_every_start(host):
    granted = GRANTED | {"egress": []}
    policy = host.policy(**granted, build=True)
    assert import_file(host, snapshot_file(SMALL, SESSION), *policy).returncode == 0
    box = host.create(*policy, "--from", "moved")
    host.ok("snapshot", "create", box, "copy")
    host.ok("pause", "--disk-only", box)
    host.policy(**granted)
    for command in (["create", *policy, "--from", "moved"], ["create", *policy, "--from", "copy"],
                    ["resume", box], ["fork", box]):
        assert_refused(host(*command), "came with an imported snapshot")
    host.policy(**granted | {"images": ["*"]})
    host.ok("resume", box)
