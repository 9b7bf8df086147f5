"""snapshot export and import: moving a snapshot, and files that lie."""

import hashlib
import json
import shutil
import stat

import pytest
from harness import Mayfly, assert_refused
from saving import COUNT_PROCESSES, LEAVE_PROCESS, SAVES_MEMORY, Host, flipped

pytestmark = pytest.mark.long
SECRET = "secret-of-the-host"
GRANT = {"sessions": {"snapshots": {}}, "inputs": ["files"], "outputs": ["files"]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A host whose snapshot `ready` has been exported to files/ready."""
    with Host(Mayfly(None, tmp_path_factory.mktemp("export")), "source") as host:
        for folder in "src", "files":
            (host.mayfly.cwd / folder).mkdir()
        (host.mayfly.cwd / "src/a").write_text("old\n")
        box = host.create("-e", "NAME=a-variable", "-w", "/tmp", "--in", "src:src", "--secret",
                          "TOKEN@api.test", "--task", "theirs", env={"TOKEN": SECRET})
        host.sh(box, f"echo new >src/a; {LEAVE_PROCESS}")
        host.id = host.ok("snapshot", "create", box, "ready")
        host.ok("kill", box)
        host.exported = host("snapshot", "export", "ready", "files/ready")
        host.file = host.mayfly.cwd / "files/ready"
        yield host


@pytest.fixture
def target(source, request):
    with Host(source.mayfly, request.node.name) as host:
        yield host


def forge(source, change, image=None):
    """Writes files/forged: the same file with another header or image, and right checksums."""
    with source.file.open("rb") as file, (source.file.parent / "forged").open("wb") as forged:
        magic, header, _ = file.readline(), json.loads(file.readline()), file.readline()
        parts = {name: file.read(size + 32)[:size] for name, size in header["sizes"].items()}
        parts["image"] = image or parts["image"]
        header["sizes"]["image"] = len(parts["image"])
        change(header)
        line = json.dumps(header).encode()
        forged.write(magic + line + b"\n" + hashlib.sha256(line).hexdigest().encode() + b"\n")
        for part in parts.values():
            forged.write(part + hashlib.sha256(part).digest())
    return "files/forged"


def test_it_moves_to_a_host_that_lacks_its_image(source, target):
    assert source.exported.returncode == 0 and '["NAME"]' in source.exported.stderr
    assert stat.S_IMODE(source.file.stat().st_mode) == 0o600
    assert SECRET.encode() not in source.file.read_bytes()
    assert source.events(source.id, "snapshot")[0]["file"] == str(source.file)

    renamed = forge(source, lambda header: header.update(image="registry.test/app:1"))
    imported = target.ok("snapshot", "import", "moved", renamed)
    assert (target.folder(imported) / "image").stat().st_nlink == 1
    assert target.events(imported, "snapshot")[0]["purpose"] == "import"
    box = target.create("--from", "moved")
    assert target.sh(box, f"cat src/a; echo $NAME ${{TOKEN-none}}; {COUNT_PROCESSES}") == (
        f"new\na-variable none\n{int(SAVES_MEMORY)}")
    assert "-old\n+new" in target.ok("diff", box)
    target.ok("pause", "--disk-only", box)
    assert target.about(box)["saved"]["size"] > (target.folder(box) / "image").stat().st_size
    assert (target.about(box)["image"], target.about(box)["task"]) == ("registry.test/app:1", None)


def test_a_disk_only_export_has_no_variables_and_can_be_piped(source, target):
    export = source.mayfly.popen("snapshot", "export", "--disk-only", "ready", "-", text=False)
    imported = target.ok("snapshot", "import", "piped", "-", stdin=export.stdout)
    assert (export.communicate()[1], export.returncode) == (b"", 0)
    assert b"a-variable" not in (target.folder(imported) / "snapshot").read_bytes()
    assert target.sh(target.create("--from", "piped"), "cat src/a; echo ${NAME-none}") == (
        "new\nnone")


@pytest.mark.once
def test_a_damaged_file_is_refused_and_leaves_nothing(source, target):
    copy = source.file.with_name("copy")
    size = shutil.copyfile(source.file, copy).stat().st_size
    for at in 0, 100 / size, 20000 / size, 0.9, 1:
        with flipped(copy, at):
            assert_refused(target("snapshot", "import", "s", copy), "damaged" if at else "is not")
    for length, said in (size + 1, "its end"), (size - 1, "cut short"), (0, "is not a file from"):
        with copy.open("r+b") as file:
            file.truncate(length)
        assert_refused(target("snapshot", "import", "s", copy), said)
    copy.write_bytes(b"mayfly snapshot 3\n")
    assert_refused(target("snapshot", "import", "s", copy), "later release")
    assert target.folders() == []

    with flipped(source.folder(source.id) / "snapshot", 0.2):
        assert_refused(source("snapshot", "export", "ready", copy), "damaged")
    assert copy.read_bytes() == b"mayfly snapshot 3\n" and not list(copy.parent.glob(".mayfly*"))


@pytest.mark.once
def test_a_file_gets_nothing_that_the_policy_does_not_grant(source, target):
    def attempt(file="files/ready", **policy):
        return target("snapshot", "import", *target.policy(**{**GRANT, **policy}), "s", file)

    def claim_digest(header):
        header["image_record"]["digest"] = "sha256:" + hashlib.sha256(b"other").hexdigest()

    assert_refused(attempt(sessions={}), "sessions.snapshots")
    assert_refused(attempt(sessions={"snapshots": {"max_size": "1K"}}), "max_size")
    assert_refused(attempt(inputs=["src"]), '"inputs"')
    assert_refused(attempt(limits={"memory": "64M"}), "limits.memory")
    small = forge(source, lambda header: header.update(memory=64 << 20))
    assert_refused(attempt(small, limits={"memory": "64M"}), "does not describe its VM")
    assert_refused(attempt(forge(source, lambda header: header.update(image="x"))), '"images"')
    assert_refused(attempt(forge(source, claim_digest, b"other")), "not this host's 'default'")
    assert_refused(attempt(forge(source, lambda _: None, b"other")), "does not have its digest")
    assert target.folders() == []

    def claim_all(header):
        claims = {"key_id": "forged", "audit": {"path": "forged"}, "policy": {"path": "forged"},
                  "settings": {"allow": ["forged"]}, "volumes": [{"name": "forged"}],
                  "publish": ["forged"], "task": "forged", "warm_up": ["forged"]}
        header.update(claims)
        header["image_record"].update(claims)

    for policy in ("--policy", "policy.json"), ():
        image = {} if policy else {"image": "elsewhere"}
        file = forge(source, lambda header: (claim_all(header), header.update(image)))
        imported = target.ok("snapshot", "import", *policy, f"s{len(policy)}", file)
        assert "forged" not in (target.folder(imported) / "spec.json").read_text()
    assert_refused(target("snapshot", "export", "s2", "outside"), '"outputs"')
    assert_refused(target("snapshot", "export", "--policy", "policy.json", "s0", "files/out"),
                   "was not created under the policy")
    target.ok("snapshot", "export", "s2", "files/out")
