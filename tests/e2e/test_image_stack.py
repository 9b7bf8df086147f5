"""An image of several layers, in a VM: its disk, the pool, snapshots and exports."""

import hashlib
import json
import random

import pytest

import oci
from harness import Mayfly, assert_refused
from oci import busybox, file, tar
from saving import COUNT_PROCESSES, LEAVE_PROCESS, SAVES_MEMORY, Host, flipped
from server import Server

TOOLS = busybox("cat", "grep", "ls", "setsid", "sleep", "wc")
# Random bytes do not compress, so a layer's file holds them as they are. A small file shares its
# block with its neighbours, and a large one has blocks of its own.
CONTENT = {name: random.Random(name).randbytes(size) for name, size in {
    "kept": 300, "deleted": 300, "replaced": 300, "large": 3000000, "hidden/file": 300}.items()}
LAYERS = [
    tar(*TOOLS, *(file(f"data/{name}", data) for name, data in CONTENT.items())),
    tar(file("data/.wh.deleted"), file("data/replaced", "second\n"), file("etc/step", "2\n")),
    tar(file("data/.wh.large"), file("data/hidden/.wh..wh..opq"), file("etc/step", "3\n")),
]
LOOK = "cat /etc/step /data/replaced; ls /data /data/hidden; ls /dev/vda?*"
SEEN = ["3", "second", "/data:", "hidden", "kept", "replaced", "/data/hidden:",
        "/dev/vda1", "/dev/vda2", "/dev/vda3"]


def add_image(mayfly, layers=LAYERS):
    return oci.stored(mayfly, "import", "app",
                      oci.layout(mayfly.cwd / f"{mayfly.home.name}.layout", *layers))


def found_in(data):
    """The names of the files of which `data` holds any piece."""
    return {name for name, whole in CONTENT.items() if any(
        whole[at:at + 16] in data for at in range(0, len(whole) - 16, len(whole) // 20))}


def assert_masked(host, box):
    done = host("exec", box, "--", "cat", "/dev/vda", text=False)
    assert (done.returncode, found_in(done.stdout)) == (0, {"kept"})


def test_root_cannot_read_what_a_later_layer_hides(fresh_mayfly):
    add_image(fresh_mayfly)
    blobs = b"".join(path.read_bytes() for path in fresh_mayfly.home.glob("images/blobs/*.sqfs"))
    assert found_in(blobs) == set(CONTENT)

    done = fresh_mayfly.sh(f"({LOOK}) >&2; cat /data/kept /dev/vda", "--image", "app", text=False)
    assert (done.returncode, done.stderr.decode().split()) == (0, SEEN)
    kept, disk = done.stdout[:300], done.stdout[300:]
    assert kept == CONTENT["kept"] and found_in(disk) == {"kept"}
    for blob in fresh_mayfly.home.glob("images/blobs/*.sqfs"):
        assert bytes.fromhex(blob.stem) not in disk and blob.stem.encode() not in disk


@pytest.mark.long
def test_the_most_layers_boot_in_a_small_guest(fresh_mayfly):
    add_image(fresh_mayfly, [tar(*TOOLS), *(
        tar(file("top", str(n)), file(f"each/{n}", str(n))) for n in range(2, 129))])
    script = "cat /top /each/2; echo; ls /each | wc -l; ls /dev/vda?* | wc -l"
    assert fresh_mayfly.output(script, "--image", "app", "--memory", "128M").split() == [
        "1282", "127", "128"]


@pytest.mark.long
def test_the_pool_keeps_vms_of_a_layered_image(fresh_mayfly):
    add_image(fresh_mayfly)
    with Server(fresh_mayfly, {"images": ["app"], "commands": ["*"]}, "--pool", 1) as server:
        for _ in range(2):
            server.await_metric("mayfly_pool_ready", 1)
            result = server.sh(LOOK, image="app").json
            assert (result["sandbox"]["start"], result["stdout"].split()) == ("pool", SEEN)


@pytest.mark.long
@pytest.mark.once
def test_a_confined_servers_sandbox_links_its_layers_and_outlives_them(fresh_mayfly):
    add_image(fresh_mayfly)
    policy = {"images": ["app"], "commands": ["*"], "sessions": {"snapshots": {}}}
    with Server(fresh_mayfly, policy, "--pool", 0) as server:
        box = server.post("/v1/sandboxes", {"image": "app"}).json["id"]
        layers = list(fresh_mayfly.home.glob(f"sandboxes/{box}/*.sqfs"))
        assert [path.stat().st_nlink for path in layers] == [2, 2, 2]
        assert fresh_mayfly("image", "remove", "app").returncode == 0
        for action, body in ("pause", {"disk_only": True}), ("resume", {}), ("fork", {}):
            assert server.post(f"/v1/sandboxes/{box}/{action}", body).status < 300
        fork, = {path.name for path in fresh_mayfly.home.glob("sandboxes/*")} - {box}
        result = server.post(f"/v1/sandboxes/{fork}/exec", {"command": ["sh", "-c", LOOK]}).json
        assert result["stdout"].split() == SEEN
        assert [path.stat().st_nlink for path in layers] == [2, 2, 2]


@pytest.mark.long
def test_sandboxes_and_snapshots_outlive_their_image(mayfly):
    with Host(mayfly) as host:
        add_image(host.mayfly)
        running, paused = host.create("--image", "app"), host.create("--image", "app")
        host.sh(paused, f"echo mine >/data/kept; {LEAVE_PROCESS}")
        host.ok("snapshot", "create", paused, "ready")
        host.ok("pause", "--disk-only", paused)
        host.ok("image", "remove", "app")
        host.ok("image", "prune")
        assert not list(host.mayfly.home.glob("images/blobs/*"))

        assert host.sh(running, LOOK).split() == SEEN
        fork = host.ok("fork", running)
        host.ok("kill", running)
        host.ok("pause", "--disk-only", fork)
        for box in fork, paused:
            host.ok("resume", box)
            assert host.sh(box, LOOK).split() == SEEN
        copy = host.create("--from", "ready")
        assert host.sh(copy, f"cat /data/kept; {COUNT_PROCESSES}") == f"mine\n{int(SAVES_MEMORY)}"
        assert_masked(host, copy)
        layers = host.mayfly.home.glob("sandboxes/*/*.sqfs")
        assert len({path.stat().st_ino for path in layers}) == 3


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A host whose snapshot `ready`, of the layered image, has been exported to files/ready."""
    with Host(Mayfly(None, tmp_path_factory.mktemp("stack")), "source") as host:
        add_image(host.mayfly)
        box = host.create("--image", "app")
        host.id = host.ok("snapshot", "create", box, "ready")
        host.ok("kill", box)
        (host.mayfly.cwd / "files").mkdir()
        host.ok("snapshot", "export", "ready", "files/ready")
        host.file = host.mayfly.cwd / "files/ready"
        yield host


@pytest.fixture
def target(source, request):
    with Host(source.mayfly, request.node.name) as host:
        yield host


def forge(source, change):
    """Writes files/forged, with right checksums. `change` gets the header and the list of parts."""
    with source.file.open("rb") as export:
        assert export.readline() == b"mayfly snapshot 2\n"
        header, _ = json.loads(export.readline()), export.readline()
        parts = [export.read(size + 32)[:size]
                 for size in [*header["sizes"].values(), *header["layers"]]]
        assert export.read() == b""
    change(header, parts)
    line = json.dumps(header).encode()
    (source.file.parent / "forged").write_bytes(
        b"mayfly snapshot %d\n%s\n%s\n" % (1 + ("layers" in header), line,
                                           hashlib.sha256(line).hexdigest().encode())
        + b"".join(part + hashlib.sha256(part).digest() for part in parts))
    return "files/forged"


@pytest.mark.long
def test_an_export_brings_its_layers_but_not_what_they_hide(source, target):
    assert found_in(source.file.read_bytes()) == {"kept"}
    imported = target.ok("snapshot", "import", "moved", forge(source, lambda header, parts: None))
    layers = list(target.folder(imported).glob("*.sqfs"))
    assert len(layers) == 3
    assert target.snapshots()["moved"]["saved"]["size"] >= sum(
        path.stat().st_size for path in layers) + (
        target.folder(imported) / "snapshot").stat().st_blocks * 512
    box = target.create("--from", "moved")
    assert target.sh(box, LOOK).split() == SEEN
    assert_masked(target, box)


@pytest.mark.long
def test_an_import_shares_the_layers_of_the_same_local_image(source, target):
    record = add_image(target.mayfly)
    imported = target.ok("snapshot", "import", "moved", source.file)
    layers = list(target.folder(imported).glob("*.sqfs"))
    assert len(layers) == 3
    assert all(path.samefile(target.mayfly.home / "images/blobs" / path.name) for path in layers)
    box = target.create("--from", "moved")
    assert target.sh(box, LOOK).split() == SEEN
    assert target.events(box, "start")[0]["image_digest"] == record["digest"]


@pytest.mark.long
@pytest.mark.once
def test_an_export_that_lies_about_its_layers_is_refused(source, target):
    def attempt(change, *options):
        return target("snapshot", "import", *options, "s", forge(source, change))

    def alter_layer(header, parts):
        parts[-1] = parts[-1][:-1] + b"x"

    def drop_layer(header, parts):
        del header["layers"][-1], parts[-1]

    def claim_to_be_flat(header, parts):
        del header["layers"], parts[3:]

    def understate(header, parts):
        header["layers"][0] = 4096

    assert_refused(attempt(alter_layer), "does not have its digest")
    for change in drop_layer, claim_to_be_flat, understate:
        assert_refused(attempt(change), "does not describe its image")
    assert_refused(attempt(lambda header, _: header.update(layers=[4096] * 129)), "number of")
    assert_refused(attempt(lambda header, _: header.update(layers=[33 << 30] * 2)), "out of range")
    but_for_layers = source.file.stat().st_size - len(TOOLS[0][1]) // 4
    policy = target.policy(images=["*"], inputs=["files"],
                           sessions={"snapshots": {"max_size": but_for_layers}})
    assert_refused(attempt(lambda header, parts: None, *policy), "max_size")
    assert target.folders() == []


@pytest.mark.long
@pytest.mark.once
def test_a_damaged_or_missing_layer_is_found_before_a_start(source, target):
    folder = target.folder(target.ok("snapshot", "import", "moved", source.file))
    layer = next(folder.glob("*.sqfs"))
    with flipped(layer, 0.5):
        assert_refused(target("create", "--from", "moved"), "image is damaged")
        assert_refused(target("snapshot", "export", "--disk-only", "moved", "files/no"), "damaged")
    target.create("--from", "moved")
    layer.unlink()
    assert_refused(target("create", "--from", "moved"), layer.name, "missing")
