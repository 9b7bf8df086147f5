"""`mayfly image export`."""

import json
import os
import pty
import random
import signal
import subprocess
import tarfile
import tempfile

import pytest

import oci
from harness import all_shown, assert_refused, descendants, is_running, wait_until
from oci import file, folder, hardlink, symlink, tar, tool

pytestmark = pytest.mark.no_vm

noise = random.Random(1).randbytes
SECRET = noise(100)
BASE = tar(
    folder("d", 0o1750, uid=4000000000, gid=70000, xattrs={"user.a b%": "\0\xff"}),
    file("d/big", noise(300000) + bytes(200000) + b"end", mode=0o4755, mtime=2**32 - 1),
    hardlink("d/too", "d/big"), file("empty"), file("latin\udce9 \u65e5\n", "1"),
    file("/".join(["n" * 255] * 4), "2"), symlink("link", "t" * 300),
    oci.entry("disk", tarfile.BLKTYPE, devmajor=259, devminor=70000),
    oci.entry("pipe", tarfile.FIFOTYPE))
LAYERS = [tar(file("a", "1"), file("secret", SECRET), file("d/old"), file("e/old"), file("f")),
          tar(file(".wh.secret"), file("d/.wh..wh..opq"), file("d/new", "2"), file(".wh.e")),
          tar(file("e/new"), file("f/in"), hardlink("b", "a"))]
CONFIG = {
    "Env": ["A=1"], "Entrypoint": ["sh", "-c"], "Cmd": ["true"], "User": "app:1",
    "WorkingDir": "/w", "Labels": {"a": "\u65e5"}, "ExposedPorts": {"80/tcp": {}},
    "Volumes": {"/v": {}}, "Shell": ["bash", "-c"], "StopSignal": "SIGINT", "OnBuild": ["RUN x"],
    "Healthcheck": {"Test": ["CMD", "true"], "Interval": 30000000000, "Retries": 3}}


@pytest.fixture
def mayfly(fresh_mayfly):
    return fresh_mayfly


def exported(mayfly, *layers, name="app", **options):
    """Imports the layers, and exports them as app.tar. Returns the record."""
    path = oci.layout(mayfly.cwd / f"layout{random.random()}", *layers, **options)
    record = oci.stored(mayfly, "import", name, path)
    done = mayfly("image", "export", name, "app.tar")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    return record


def inspected(mayfly, *options):
    return json.loads(tool("skopeo", "inspect", *options, "oci-archive:app.tar", cwd=mayfly.cwd))


def test_a_round_trip_keeps_the_digest_and_the_settings(mayfly):
    history = [{"created": "2020-01-02T03:04:05Z", "created_by": "ADD base"},
               {"created_by": "ENV A=1", "empty_layer": True}, {"comment": "top"}]
    record = exported(mayfly, BASE, tar(file("d/more")), config=CONFIG, history=history, author="A")
    config = inspected(mayfly, "--config", "--raw")
    assert (config["config"], config["history"], config["author"]) == (CONFIG, history, "A")
    assert (config["architecture"], len(config["rootfs"]["diff_ids"])) == (oci.ARCH, 2)
    again = oci.stored(mayfly, "import", "again", "app.tar")
    differing = {key for key in {*record, *again} if record.get(key) != again.get(key)}
    assert differing - {"created"} == {"name", "manifest_digest"}


def test_other_tools_unpack_the_same_tree(mayfly, tmp_path):
    record = exported(mayfly, *LAYERS, name="team/app:1")
    assert SECRET not in (tmp_path / "app.tar").read_bytes()
    tool("skopeo", "--insecure-policy", "copy", "oci-archive:app.tar:1", "oci:copy:1", cwd=tmp_path)
    tool("umoci", "raw", "unpack", "--rootless", "--image", "copy:1", "root", cwd=tmp_path)
    for source in "root", "app.tar":
        assert oci.outline(mayfly, oci.stored(mayfly, "import", "again", source)) == oci.outline(
            mayfly, record)


@pytest.fixture
def podman(tmp_path):
    """Runs podman with a store of its own. It refuses a long path for its runroot."""
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        yield lambda *args: tool(
            "podman", "--root", tmp_path / "root", "--runroot", short, "--tmpdir", short,
            "--storage-driver", "vfs", "--events-backend", "none", "--cgroup-manager", "cgroupfs",
            *args)


@pytest.mark.long
def test_podman_loads_it(mayfly, podman, tmp_path):
    with open(tmp_path / "lastlog", "wb") as sparse:
        sparse.seek(70 << 20)
        sparse.write(b"end")
    exported(mayfly, *LAYERS, tool("tar", "-cS", "-C", tmp_path, "lastlog"), name="team/app:1",
             config=CONFIG)
    podman("load", "-i", tmp_path / "app.tar")
    [image] = json.loads(podman("image", "inspect", "team/app:1"))
    assert (image["Config"]["Labels"], len(image["RootFS"]["Layers"])) == (CONFIG["Labels"], 4)
    [unpacked] = (tmp_path / "root/vfs/dir").glob("*/lastlog")
    assert unpacked.read_bytes() == (tmp_path / "lastlog").read_bytes()
    assert sorted(str(path.relative_to(unpacked.parent)) for path in unpacked.parent.rglob("*")
                  if path.is_file()) == ["a", "b", "d/new", "e/new", "f/in", "lastlog"]


def test_images_on_one_base_export_the_same_layer(mayfly):
    layers = []
    for text in "12":
        exported(mayfly, BASE, tar(folder("d", 0o700, xattrs={"user.a b%": "\0\xff"}),
                                   file("d/top", text)))
        layers.append(inspected(mayfly)["Layers"])
    assert layers[0][0] == layers[1][0] and layers[0][1] != layers[1][1]


@pytest.mark.parametrize("entries", [0, 1, 5])
def test_the_history_has_an_entry_for_each_layer(mayfly, entries):
    exported(mayfly, *LAYERS, tar(), history=[{"created_by": str(n)} for n in range(entries)])
    config = inspected(mayfly, "--config")
    assert sum(not entry.get("empty_layer") for entry in config["history"]) == 3


def test_settings_that_running_does_not_need_are_never_refused(mayfly, tmp_path):
    config = {"Labels": {"a": 1, "b": "2"}, "Volumes": [], "Shell": [1], "Healthcheck": "x"}
    exported(mayfly, BASE, config=config, history=[7], author=[])
    assert inspected(mayfly, "--config", "--raw")["config"] == {"Labels": {"b": "2"}}
    path = oci.layout(tmp_path / "long", BASE, history=[{"created_by": "x" * 2000000}])
    assert_refused(mayfly("image", "import", "long", path), "left out", "history", status=0)


def test_a_huge_sparse_file_stays_sparse(mayfly, tmp_path):
    with open(tmp_path / "lastlog", "wb") as sparse:
        for offset in (70000, 5 << 30):
            sparse.seek(offset)
            sparse.write(b"here")
        sparse.truncate(10 << 30)
    record = exported(mayfly, tool("tar", "-cS", "-C", tmp_path, "lastlog"))
    assert (tmp_path / "app.tar").stat().st_size < 1 << 20
    assert oci.stored(mayfly, "import", "again", "app.tar")["digest"] == record["digest"]


@pytest.mark.long
def test_default(mayfly, tmp_path):
    assert mayfly("image", "export", "default", "app.tar").returncode == 0
    assert inspected(mayfly)["Env"] == oci.stored(mayfly, "list")[0]["env"]
    direct = oci.stored(mayfly, "import", "direct", oci.BUILD / "lib/mayfly/default.sqfs")
    assert oci.stored(mayfly, "import", "again", "app.tar")["digest"] == direct["digest"]


def test_standard_output_and_links(mayfly, tmp_path):
    exported(mayfly, BASE)
    expected = (tmp_path / "app.tar").read_bytes()
    for path in "-", "/dev/stdout":
        assert mayfly("image", "export", "app", path, text=False).stdout == expected
    (tmp_path / "link").symlink_to("target")
    assert mayfly("image", "export", "app", "link").returncode == 0
    assert (tmp_path / "target").read_bytes() == expected


@pytest.mark.parametrize("args, cause", [
    (["absent", "app.tar"], "no image named 'absent'"), (["app", "."], "is a folder"),
    (["app", "missing/app.tar"], "No such file"), (["app", "/dev/full"], "No space"),
    (["odd", "app.tar"], "for a whiteout"), (["app"], "usage")])
def test_a_refusal_leaves_the_file_alone(mayfly, tmp_path, args, cause):
    exported(mayfly, BASE)
    oci.stored(mayfly, "import", "odd", "-", input=tar(file(".wh.a")))
    before = (sorted(tmp_path.iterdir()), (tmp_path / "app.tar").read_bytes())
    assert_refused(mayfly("image", "export", *args), cause)
    assert (sorted(tmp_path.iterdir()), (tmp_path / "app.tar").read_bytes()) == before


def test_progress_on_a_terminal_which_gets_no_archive(mayfly):
    exported(mayfly, BASE)
    ours, theirs = pty.openpty()
    assert mayfly("image", "export", "app", "-", stdout=theirs).returncode == 125
    mayfly("image", "export", "app", "app.tar", stderr=theirs, env={"TERM": "xterm"})
    drawn = all_shown(ours, theirs)
    assert drawn.startswith(b"\rmayfly: Exporting app") and drawn.endswith(b"\r\x1b[K")
    assert b"% of " in drawn


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_killed_export_leaves_nothing(mayfly, tmp_path, number):
    (tmp_path / "out").mkdir()
    with mayfly.popen("image", "export", "default", "out/app.tar",
                      stdin=subprocess.DEVNULL) as exporter:
        wait_until(lambda: descendants(exporter.pid), 60)
        [converter] = descendants(exporter.pid)
        exporter.send_signal(number)
    wait_until(lambda: not is_running(converter), 20)
    assert (os.listdir(tmp_path / "out"), oci.store_files(mayfly)) == ([], {})
