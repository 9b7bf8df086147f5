"""The sources of `mayfly image import`, and what it refuses."""

import json
import os
import random
import socket
import tarfile
import zlib

import pytest

import oci
from harness import assert_refused
from oci import ARCH, FOREIGN, file, folder, symlink, tar, tool

pytestmark = pytest.mark.once

NOISE = random.Random(1).randbytes(200000)
LAYERS = [tar(file("a", "1"), file("b", NOISE)), tar(file(".wh.b"), file("c", "3"))]
TREE = {"a": "1", "c": "3"}
CONFIG = {"Env": ["PATH=/opt/bin", "A=b=c"], "User": "app:staff", "WorkingDir": "/srv/app",
          "Entrypoint": ["/init", "--"], "Cmd": ["serve", ""]}
SETTINGS = {"env": CONFIG["Env"], "user": "app:staff", "workdir": "/srv/app",
            "entrypoint": ["/init", "--"], "cmd": ["serve", ""]}


@pytest.fixture
def mayfly(fresh_mayfly):
    return fresh_mayfly


@pytest.fixture
def image(tmp_path):
    return oci.layout(tmp_path / "image", *LAYERS, config=CONFIG)


def settings(record):
    return {key: record[key] for key in SETTINGS if key in record}


def assert_is_the_image(mayfly, record):
    assert (oci.outline(mayfly, record), settings(record)) == (TREE, SETTINGS)


def skopeo(source, destination, *options):
    tool("skopeo", "--insecure-policy", "copy", *options, source, destination)


def refused(mayfly, path, *words, options=()):
    """An import over an existing name is refused, and changes nothing."""
    oci.stored(mayfly, "import", "test", "-", input=tar(file("earlier")))
    before = oci.store_files(mayfly)
    assert_refused(mayfly("image", "import", "test", path, *options), *words)
    assert oci.store_files(mayfly) == before


def written(path, data):
    path.write_bytes(data)
    return path


@pytest.mark.no_vm
@pytest.mark.parametrize("transport, options", [
    ("oci", []), ("oci", ["--dest-compress-format", "zstd"]), ("oci-archive", []),
    ("oci", ["--dest-compress-format", "zstd:chunked"]),
    ("docker-archive", []), ("dir", []), ("dir", ["--format", "v2s2"]),
])
def test_what_skopeo_writes(mayfly, tmp_path, transport, options):
    plain = oci.layout(tmp_path / "plain", *LAYERS, config=CONFIG, pack=bytes)
    skopeo(f"oci:{plain}", f"{transport}:{tmp_path}/copy", *options)
    assert_is_the_image(mayfly, oci.stored(mayfly, "import", "test", "copy"))


@pytest.mark.no_vm
def test_what_umoci_writes(mayfly, tmp_path):
    (tmp_path / "a").write_text("1")
    for command in ("init --layout image", "new --image image:v1",
                    "insert --rootless --image image:v1 a /d/gone",
                    "insert --rootless --image image:v1 a /d/kept",
                    "insert --rootless --image image:v1 --whiteout /d/gone",
                    "config --image image:v1 --config.user app --config.env A=1"):
        tool("umoci", *command.split(), cwd=tmp_path)
    record = oci.stored(mayfly, "import", "test", "image")
    assert oci.outline(mayfly, record) == {"d": "/", "d/kept": "1"}
    assert settings(record) == {"user": "app", "env": ["A=1"]}


@pytest.mark.no_vm
@pytest.mark.parametrize("options", [["-C", "image", "."], ["image"], ["-z", "image"],
                                     ["--zstd", "image"], ["-J", "image"], ["-j", "image"]])
def test_a_layout_packed_with_tar(mayfly, image, tmp_path, options):
    tool("tar", "-cf", "packed", *options, cwd=tmp_path)
    assert_is_the_image(mayfly, oci.stored(mayfly, "import", "test", "packed"))
    piped = (tmp_path / "packed").read_bytes()
    assert_is_the_image(mayfly, oci.stored(mayfly, "import", "piped", "-", input=piped))


def docker_save(layers, tags=("app:1",), **fields):
    """Entries and a manifest, as from Docker before version 25: a repeated layer is a link."""
    config = json.dumps(oci.config_for(layers, CONFIG, **fields)).encode()
    name = oci.digest(config)[7:]
    paths = [f"{name[:8]}{n}/layer.tar" for n in range(len(layers))]
    entries = [
        file(path, layer) if layers.index(layer) == n
        else symlink(path, "../" + paths[layers.index(layer)])
        for n, (path, layer) in enumerate(zip(paths, layers))
    ]
    manifest = {"Config": name + ".json", "RepoTags": list(tags), "Layers": paths}
    return [*entries, file(name + ".json", config)], manifest


def saved(*images):
    entries = [entry for each, _ in images for entry in each]
    return tar(*entries, file("manifest.json", json.dumps([manifest for _, manifest in images])))


@pytest.mark.no_vm
def test_docker_save_with_a_repeated_layer(mayfly, tmp_path):
    written(tmp_path / "saved", saved(docker_save(LAYERS * 2)))
    assert_is_the_image(mayfly, oci.stored(mayfly, "import", "test", "saved"))
    (tmp_path / "unpacked").mkdir()
    tool("tar", "-xf", "saved", "-C", "unpacked", cwd=tmp_path)
    assert_is_the_image(mayfly, oci.stored(mayfly, "import", "test", "unpacked"))


@pytest.mark.no_vm
def test_docker_save_of_several_platforms(mayfly, tmp_path):
    made = oci.Layout(tmp_path / "image")
    other = made.image([tar(file("other"))], architecture=FOREIGN)
    made.tag(made.index(**{f"linux_{FOREIGN}": other, f"linux_{ARCH}": made.image(LAYERS, CONFIG)}))
    parts = made.read(other)
    (made.path / "manifest.json").write_text(json.dumps([{
        "Config": str(made.file_of(parts["config"]).relative_to(made.path)), "RepoTags": None,
        "Layers": [str(made.file_of(parts["layers"][0]).relative_to(made.path))]}]))
    assert_is_the_image(mayfly, oci.stored(mayfly, "import", "test", "image"))


@pytest.mark.no_vm
@pytest.mark.parametrize("form", ["oci", "docker"])
def test_several_images_need_choosing(mayfly, tmp_path, form):
    layers = {tag: [tar(file("tag", tag))] for tag in ("1", "2")}
    if form == "oci":
        made = oci.Layout(tmp_path / "both")
        for tag in layers:
            made.tag(made.image(layers[tag]), tag)
    else:
        written(tmp_path / "both", saved(*(docker_save(layers[t], [f"app:{t}"]) for t in layers)))
    refused(mayfly, "both", "several images", "2", "--select")
    refused(mayfly, "both", "'3'", options=["--select", "3"])
    for args in (["test", "--select", "2"], ["app:2"], ["x", "--select=docker.io/library/app:2"]):
        assert oci.outline(mayfly, oci.stored(mayfly, "import", *args, "both")) == {"tag": "2"}


@pytest.mark.no_vm
def test_the_best_platform_is_chosen(mayfly, tmp_path):
    made = oci.Layout(tmp_path / "image")
    absent = {"mediaType": oci.MANIFEST, "digest": oci.digest(b"absent"), "size": 6}
    made.tag(made.index(**{
        "unknown_unknown": absent, f"windows_{ARCH}": absent, f"linux_{FOREIGN}": absent,
        "linux_386": absent, f"linux_{ARCH}_v9": absent,
        f"linux_{ARCH}": made.image(LAYERS, CONFIG)}))
    assert_is_the_image(mayfly, oci.stored(mayfly, "import", "test", "image"))


@pytest.mark.no_vm
def test_a_wrong_architecture(mayfly, tmp_path):
    words = ("wrong architecture", FOREIGN, f"linux/{ARCH}")
    refused(mayfly, oci.layout(tmp_path / "one", *LAYERS, architecture=FOREIGN), *words)
    refused(mayfly, oci.layout(tmp_path / "windows", *LAYERS, os="windows"), "windows/")
    refused(mayfly, written(tmp_path / "saved", saved(docker_save(LAYERS, architecture=FOREIGN))),
            *words)
    made = oci.Layout(tmp_path / "index")
    refused(mayfly, made.tag(made.index(**{f"linux_{FOREIGN}": made.image(LAYERS)})), *words)
    shell = b"\x7fELF\2\2\1" + bytes(9) + b"\0\2\0\x16" + bytes(100)
    root = tar(file("usr/bin/dash", shell), symlink("usr/bin/sh", "dash"),
               symlink("bin", "usr/bin"))
    refused(mayfly, written(tmp_path / "root", root), *words)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1:]


@pytest.mark.no_vm
@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
@pytest.mark.parametrize("damage, cause", [
    (lambda data: flip(data, 0), "corrupt"), (lambda data: flip(data, len(data) // 2), "corrupt"),
    (lambda data: data[:-9], "corrupt"), (lambda data: data + b" ", "corrupt"),
    (lambda data: b"", "corrupt"), (None, "missing"),
])
def test_a_damaged_blob(mayfly, tmp_path, part, damage, cause):
    made = oci.Layout(tmp_path / "image")
    manifest = made.image(LAYERS)
    made.tag(manifest)
    parts = made.read(manifest)
    blob = made.file_of(
        {"manifest": manifest, "config": parts["config"], "layer": parts["layers"][0]}[part])
    if damage:
        blob.write_bytes(damage(blob.read_bytes()))
    else:
        blob.unlink()
    refused(mayfly, made.path, cause, blob.name)


GOOD_SAVE = saved(docker_save(LAYERS))


@pytest.mark.no_vm
@pytest.mark.parametrize("data, cause", [
    (b"", "empty"),
    (b"FROM debian\n" * 100, "not a tar"),
    (bytes(10240), "no files"),
    (LAYERS[0][:1024], "cut short"),
    (LAYERS[0][:5000], "cut short"),
    (flip(LAYERS[0], 1030), "corrupt"),
    (LAYERS[0][:1024] + bytes(4096) + LAYERS[0][5120:], "corrupt"),
    (oci.gz(LAYERS[0])[:-4], "cut short"),
    (flip(oci.gz(LAYERS[0]), 100000), "gzip data is corrupt"),
    (flip(GOOD_SAVE, 100000), "digest"),
    (GOOD_SAVE.replace(b"app:staff", b"root:root"), "digest"),
    (GOOD_SAVE[:100000], "cut short"),
    (GOOD_SAVE.replace(b'"RepoTags":', b'"RepoTags";'), "manifest.json"),
    (tar(file("oci-layout", "{}")), "index.json"),
    (tar(file("oci-layout", "{}"), file("index.json", '{"manifests": []}')), "lists no image"),
    (tar(file("oci-layout", "{}"), file("index.json", '{"manifests": [null]}')), "lists no image"),
    (tar(file("oci-layout", "{}"), file("index.json", " " * 9000000)), "8 MiB"),
    (b"hsqs" + bytes(24) + b"\4" + bytes(5000), "SquashFS"),
], ids=lambda value: value if isinstance(value, str) else "")
def test_a_damaged_file(mayfly, tmp_path, data, cause):
    refused(mayfly, written(tmp_path / "input", data), "input", cause)


@pytest.mark.no_vm
def test_root_tars_joined_end_to_end(mayfly):
    joined = tar(file("a", "1")) + tar(file("c", "3"))
    assert oci.outline(mayfly, oci.stored(mayfly, "import", "test", "-", input=joined)) == TREE


@pytest.mark.no_vm
def test_a_layout_cannot_name_files_outside_it(mayfly, tmp_path):
    made = oci.Layout(tmp_path / "image")
    manifest = made.image(LAYERS)
    made.tag(manifest)
    blob = made.file_of(manifest)
    blob.rename(tmp_path / "outside")
    blob.symlink_to(tmp_path / "outside")
    refused(mayfly, made.path, "missing")
    blob.unlink()
    os.mkfifo(blob)
    refused(mayfly, made.path, "missing")
    made.entries.clear()
    refused(mayfly, made.tag({**manifest, "digest": "sha256:../../../outside"}), "not a SHA-256")


def bomb(size):
    """A gzip of a tar of one file of zeros."""
    header = file("zeros", size=size)[0].tobuf(tarfile.GNU_FORMAT)
    zeros = zlib.compress(bytes(16 << 20), 9, 31)
    return oci.gz(header) + zeros * (size >> 24) + oci.gz(bytes(1024))


def test_a_decompression_bomb(mayfly, tmp_path):
    refused(mayfly, oci.layout(tmp_path / "image", bomb(32 << 30), pack=bytes), "bomb")
    refused(mayfly, written(tmp_path / "root", bomb(32 << 30)), "bomb", "--max-size")
    header = file("a", size=1 << 40)[0].tobuf(tarfile.GNU_FORMAT)
    refused(mayfly, oci.layout(tmp_path / "huge", header), "limit of 64G")


@pytest.mark.no_vm
def test_a_bomb_of_one_layer_listed_many_times(mayfly, tmp_path):
    made = oci.Layout(tmp_path / "image")
    manifest = made.read(made.image([tar(file("a", NOISE), file("zeros", bytes(16 << 20)))],
                                    pack=lambda data: tool("zstd", input=data)))
    manifest["layers"] *= 100
    refused(mayfly, made.tag(made.blob(manifest, oci.MANIFEST)), "bomb")


@pytest.mark.no_vm
def test_holes_too_small_to_stay_holes_count_as_data(mayfly, tmp_path):
    holed = {"GNU.sparse.size": "65535", "GNU.sparse.map": "65535,0"}
    layer = tar(*(file(str(n), pax_headers=holed) for n in range(100)))
    refused(mayfly, written(tmp_path / "root", layer), "limit of 1M", options=["--max-size", "1M"])


def test_max_size_replaces_the_limits(mayfly, image, tmp_path):
    refused(mayfly, image, "limit of 100K", options=["--max-size", "100K"])
    path = oci.layout(tmp_path / "zeros", bomb(1280 << 20), pack=bytes)
    assert oci.stored(mayfly, "import", "test", path, "--max-size", "2G")["files"] == 2


@pytest.mark.no_vm
@pytest.mark.parametrize("config, expected", [
    (None, {}),
    ({"Env": None, "Cmd": [], "Entrypoint": None, "User": "", "WorkingDir": ""}, {}),
    ({"cmd": "serve", "WORKINGDIR": "srv"}, {"cmd": ["serve"], "workdir": "/srv"}),
    ({"Env": ["A=1", "BARE", "=x", "B=", "A=\u00e9\n"]}, {"env": ["A=\u00e9\n", "B="]}),
    ({"Env": ["BIG=" + "x" * 100000]}, {"env": ["BIG=" + "x" * 100000]}),
])
def test_config_forms(mayfly, tmp_path, config, expected):
    path = oci.layout(tmp_path / "image", *LAYERS, config=config)
    assert settings(oci.stored(mayfly, "import", "test", path)) == expected


@pytest.mark.no_vm
@pytest.mark.parametrize("config, cause", [
    ({"Env": [1]}, "env"), ({"Cmd": ["a\0b"]}, "cmd"), ({"User": 0}, "user"),
    ({"Env": ["A=" + "x" * 2000000]}, "limit"),
])
def test_a_bad_config(mayfly, tmp_path, config, cause):
    refused(mayfly, oci.layout(tmp_path / "image", *LAYERS, config=config), cause)


@pytest.mark.no_vm
def test_settings_from_the_command_line(mayfly, image):
    record = oci.stored(mayfly, "import", "test", image, "--set-env", "A=2", "--set-env=B=3",
                        "--set-user", "", "--set-workdir", "/w", "--set-entrypoint", '["a b"]',
                        "--set-cmd", "echo $A")
    assert settings(record) == {"env": ["PATH=/opt/bin", "A=2", "B=3"], "workdir": "/w",
                                "entrypoint": ["a b"], "cmd": ["/bin/sh", "-c", "echo $A"]}


def make_root(root):
    (root / "private/empty").mkdir(parents=True)
    (root / "private/key").write_bytes(NOISE)
    (root / "private/key").chmod(0o600)
    (root / "private").chmod(0o700)
    os.link(root / "private/key", root / "second")
    os.setxattr(root / "second", "user.note", b"a\0\nb")
    os.utime(root / "second", (0, 1234567890))
    (root / "outside").symlink_to("/etc")
    (root / "manifest.json").write_text('{"name": "a web app"}')
    (root / ".wh.kept").touch()
    (root / "caf\udce9 \u00e9").touch()
    os.mkfifo(root / "pipe")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"/proc/self/fd/{(place := os.open(root, os.O_PATH))}/socket")
        os.close(place)
    root.chmod(0o700)


@pytest.fixture
def unprivileged():
    with oci.unprivileged() as mayfly:
        yield mayfly


@pytest.mark.no_vm
def test_a_root_folder_by_an_ordinary_user(unprivileged):
    root = unprivileged.cwd / "root"
    make_root(root)
    unprivileged.give(root, *(path for path in root.rglob("*") if "outside" not in path.parts[:-1]))
    tree = oci.members(unprivileged, oci.stored(unprivileged, "import", "test", "root"))
    assert sorted(tree) == [".wh.kept", "caf\udce9 \u00e9", "manifest.json", "outside", "pipe",
                            "private", "private/empty", "private/key", "second"]
    assert {(info.uid, info.gid) for info, _ in tree.values()} == {(0, 0)}
    key, data = tree["private/key"]
    assert (key.mode, key.mtime, data) == (0o600, 1234567890, NOISE)
    assert key.pax_headers == {"SCHILY.xattr.user.note": "a\0\nb"}
    assert (tree["second"][0].linkname, tree["outside"][0].linkname) == ("private/key", "/etc")

    (root / "second").chmod(0)
    assert_refused(unprivileged("image", "import", "test", "root"), "Permission denied")


@pytest.mark.no_vm
def test_a_root_folder_equals_its_tar_and_its_squashfs(mayfly, tmp_path):
    make_root(tmp_path / "root")
    owner = []
    if os.geteuid() == 0:
        os.chown(tmp_path / "root/second", 1000, 3000000)
    else:
        owner = ["--owner=0", "--group=0"]
    tool("tar", "-cf", "root.tar", "--xattrs", "--format=posix", *owner, "-C", "root", ".",
         cwd=tmp_path)
    record = oci.stored(mayfly, "import", "folder", "root")
    assert oci.stored(mayfly, "import", "tar", "root.tar")["digest"] == record["digest"]
    ours = oci.blob_of(mayfly, record)
    assert oci.stored(mayfly, "import", "ours", ours)["digest"] == record["digest"]
    tool("sqfstar", "-comp", "zstd", "theirs.sqfs", input=tool("sqfs2tar", ours), cwd=tmp_path)
    theirs = oci.stored(mayfly, "import", "theirs", "theirs.sqfs")
    assert oci.outline(mayfly, theirs) == oci.outline(mayfly, record)


@pytest.mark.parametrize("name", ["Dockerfile", "containerfile", "Dockerfile.dev", "api.Dockerfile",
                                  ".dockerignore", "compose.yaml", "docker/Dockerfile"])
def test_a_build_context_is_no_root_folder(mayfly, tmp_path, name):
    for path in name, "bin/start", "etc/app.conf":
        (tmp_path / "app" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "app" / path).write_text("FROM scratch\n")
    tool("tar", "-cf", "app.tar", "-C", "app", ".", cwd=tmp_path)
    for source in "app", "app.tar":
        refused(mayfly, source, name, "build context", "mayfly image build")
    (tmp_path / "app/bin/sh").symlink_to("/bin/start")
    assert name in oci.members(mayfly, oci.stored(mayfly, "import", "test", "app"))


@pytest.mark.no_vm
def test_sparse_files_in_a_root_folder(mayfly, tmp_path):
    (tmp_path / "root").mkdir()
    shapes = {"hole": [], "start": [0], "end": [2999996], "between": [70000, 300000, 2000001],
              "more than a header lists": range(0, 10010 * 8192, 8192)}
    for name, offsets in shapes.items():
        with open(tmp_path / "root" / name, "wb") as sparse:
            sparse.truncate(3000000)
            for offset in offsets:
                os.pwrite(sparse.fileno(), b"here", offset)
    tree = oci.members(mayfly, oci.stored(mayfly, "import", "test", "root"))
    assert all(tree[name][1] == (tmp_path / "root" / name).read_bytes() for name in shapes)
    os.truncate(tmp_path / "root/between", 100 << 30)
    assert oci.stored(mayfly, "import", "test", "root")["size"] < 1 << 20


@pytest.mark.no_vm
def test_a_mount_point_in_a_root_folder_stays_empty(mayfly, tmp_path):
    (tmp_path / "root/proc").mkdir(parents=True)
    script = 'mount -t tmpfs none root/proc && touch root/proc/a && "$0" image import t root --json'
    done = oci.with_own_mounts(mayfly, script, mayfly.home)
    assert_refused(done, "proc is a mount point", status=0)
    assert oci.outline(mayfly, json.loads(done.stdout)) == {"proc": "/"}


@pytest.mark.no_vm
def test_a_squashfs_that_denies_having_its_attributes(mayfly, tmp_path):
    record = oci.stored(mayfly, "import", "seed", "-", input=tar(file("a", xattrs={"user.a": "1"})))
    data = bytearray(oci.blob_of(mayfly, record).read_bytes())
    data[25] |= 2
    refused(mayfly, written(tmp_path / "input", data), "SquashFS data is corrupt")


@pytest.mark.no_vm
def test_a_squashfs_that_points_where_it_should_not(mayfly, tmp_path):
    layer = tar(file("d/first", "1"), folder("d/other"))
    tool("sqfstar", "-noI", "-noF", "good", input=layer, cwd=tmp_path)
    good = (tmp_path / "good").read_bytes()
    inodes = int.from_bytes(good[64:72], "little") + 2
    tail, entry = inodes + 24, good.index(b"other") - 8
    root = good[32:34]
    for at, patch in [(tail, b"\xff" * 4), (entry, root), (entry + 8, b"../ab")]:
        data = good[:at] + patch + good[at + len(patch):]
        refused(mayfly, written(tmp_path / "input", data), "SquashFS data is corrupt")


@pytest.mark.no_vm
def test_damaged_input_never_crashes_the_converter(mayfly, tmp_path):
    chance = random.Random(4)
    layer = tar(folder("d", xattrs={"user.a": "1"}), file("d/" + "n" * 150, "text" * 20000),
                symlink("l", "d"), oci.hardlink("h", "l/" + "n" * 150))
    squashfs = oci.blob_of(mayfly, oci.stored(mayfly, "import", "seed", "-", input=layer))
    for sample in (layer[:4096], squashfs.read_bytes()[:1024], GOOD_SAVE[-10240:]):
        for _ in range(25):
            data = flip(sample, chance.randrange(len(sample)))
            done = mayfly("image", "import", "test", written(tmp_path / "input", data))
            assert done.returncode in (0, 125) and "abnormally" not in done.stderr, done.stderr
