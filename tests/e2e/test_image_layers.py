"""What tree a stack of layers gives."""

import bz2
import lzma
import random
import tarfile

import pytest

import oci
from harness import assert_refused
from oci import file, folder, hardlink, symlink, tar, tool

pytestmark = pytest.mark.no_vm


@pytest.fixture
def stack(fresh_mayfly, tmp_path_factory):
    """Imports layers, given as tars or lists of entries, and returns the record."""
    def run(*layers, **options):
        tars = [layer if isinstance(layer, bytes) else tar(*layer) for layer in layers]
        path = oci.layout(tmp_path_factory.mktemp("layout"), *tars, **options)
        return oci.stored(fresh_mayfly, "import", "test", path)
    return run


OLD = [folder("t"), file("t/x"), folder("t/d"), file("t/d/old"), file("t/d/sub/old")]
NEW = {"t": "/", "t/d": "/", "t/d/new": ""}

STACKS = {
    "opaque after its folder's new files": (
        [OLD, [file("t/.wh.x"), file("t/d/new"), file("t/d/.wh..wh..opq")]], NEW),
    "opaque before them": (
        [OLD, [file("t/d/.wh..wh..opq"), file("t/d/new"), file("t/.wh.x")]], NEW),
    "opaque reaches into a folder that the layer also has": (
        [OLD, [file("t/d/new"), file("t/.wh..wh..opq")]], NEW),
    "opaque root": ([OLD, [file("a"), file(".wh..wh..opq")]], {"a": ""}),
    "opaque makes its folder": ([[file("a/.wh..wh..opq")]], {"a": "/"}),
    "whiteout of a folder": ([OLD, [file(".wh.t"), file("a")]], {"a": ""}),
    "whiteout, then the folder again": ([OLD, [file(".wh.t"), file("t/d/new")]], NEW),
    "the folder, then its whiteout": ([OLD, [file("t/d/new"), file(".wh.t")]], NEW),
    "whiteout spares its own layer": ([[file("a", "1"), file(".wh.a")]], {"a": "1"}),
    "whiteout of nothing": ([[file("a"), file(".wh.b"), file("c/.wh.d")]], {"a": ""}),
    "whiteouts under a whiteout, as from kaniko": (
        [OLD, [file(".wh.t"), file("t/.wh.x"), file("t/d/.wh.old"), file("a")]], {"a": ""}),
    "whiteouts under what is now a file": ([OLD, [file("t", "1"), file("t/.wh.x")]], {"t": "1"}),
    "whiteouts under what is now a link": (
        [[file("a/x"), file("b/x")], [symlink("a", "b"), file("a/.wh.x")]],
        {"a": "-> b", "b": "/", "b/x": ""}),
    "whiteout of a link, not its target": (
        [[file("a/x"), symlink("l", "a")], [file(".wh.l")]], {"a": "/", "a/x": ""}),
    "whiteouts of any type": (
        [[file("a"), file("b"), file("c")], [folder(".wh.a"), hardlink(".wh.b", ".wh.a")]],
        {"c": ""}),
    "whiteouts of dots": (
        [[file("a/x")], [file("a/.wh.."), file("a/.wh..."), file("a/.wh.")]],
        {"a": "/", "a/x": ""}),
    "whiteout of the longest name": (
        [[file("a"), file("n" * 255)], [file(".wh." + "n" * 255)]], {"a": ""}),
    "overlayfs's own whiteout": (
        [[file("a"), file("b")], [oci.entry("a", tarfile.CHRTYPE)]], {"b": ""}),
    "a name that only holds .wh.": ([[file("a.wh.b")]], {"a.wh.b": ""}),
    "back in a later layer": ([[file("a", "1")], [file(".wh.a")], [file("a", "3")]], {"a": "3"}),
    "a file over a folder": ([OLD, [file("t", "1")]], {"t": "1"}),
    "a folder over a file": ([[file("t")], [folder("t"), file("t/d/new")]], NEW),
    "an implied folder over a file": ([[file("t")], [file("t/d/new")]], NEW),
    "a folder over a link": (
        [[folder("a"), symlink("l", "a")], [folder("l"), file("l/x")]],
        {"a": "/", "l": "/", "l/x": ""}),
    "a file over a link": (
        [[file("a", "1"), symlink("l", "a")], [file("l", "2")]], {"a": "1", "l": "2"}),
    "through a link": (
        [[folder("usr/lib"), symlink("lib", "usr/lib")], [file("lib/x")]],
        {"lib": "-> usr/lib", "usr": "/", "usr/lib": "/", "usr/lib/x": ""}),
    "through links that would lead out": (
        [[symlink("d/up", "../../.."), symlink("d/abs", "/e"), file("d/up/x"), file("d/abs/y")]],
        {"d": "/", "d/up": "-> ../../..", "d/abs": "-> /e", "x": "", "e": "/", "e/y": ""}),
    "spellings of a path": (
        [[folder("./"), folder("/"), file("./a"), file("/b"), file("c//./d"), file("c/../e")]],
        {"a": "", "b": "", "c": "/", "c/d": "", "e": ""}),
    "the last of two entries": ([[file("a", "1"), file("a", "2")]], {"a": "2"}),
    "a hard link into an earlier layer": (
        [[file("a", "1")], [hardlink("b", "./a")]], {"a": "1", "b": "= a"}),
    "a hard link outlives its first name": (
        [[file("a", "1"), hardlink("b", "/a")], [file(".wh.a")]], {"b": "1"}),
    "replacing one name of two": (
        [[file("a", "1"), hardlink("b", "a")], [file("a", "2")]], {"a": "2", "b": "1"}),
    "a hard link to itself, as from tar": ([[file("a", "1"), hardlink("a", "a")]], {"a": "1"}),
    "a hard link over the folder of its target": (
        [[file("d/a", "1"), hardlink("d", "d/a")]], {"d": "1"}),
    "hard links from AUFS": (
        [[file(".wh..wh.aufs"), folder(".wh..wh.plnk"), file(".wh..wh.plnk/1.2", "1"),
          hardlink("a", ".wh..wh.plnk/1.2")]], {"a": "1"}),
    "empty layers": ([b"", bytes(1024), [file("a")], bytes(10240)], {"a": ""}),
    "no end marker": ([tar(file("a", "1"))[:1024]], {"a": "1"}),
    "no padding, as from umoci": ([tar(file("a", "1"))[:513]], {"a": "1"}),
    "a global header, as from git": ([tar(file("a"), pax_headers={"comment": "x"})], {"a": ""}),
    "old type flags": (
        [[oci.entry("a", tarfile.AREGTYPE, b"1"), oci.entry("b", tarfile.CONTTYPE, b"2"),
          oci.entry("c/", tarfile.AREGTYPE)]], {"a": "1", "b": "2", "c": "/"}),
    "a first name like a compressor's magic": ([[file("BZh9")]], {"BZh9": ""}),
    "127 layers": ([[file("a", str(n))] for n in range(127)], {"a": "126"}),
}


@pytest.mark.parametrize("case", STACKS)
def test_stack(fresh_mayfly, stack, case):
    layers, expected = STACKS[case]
    assert oci.outline(fresh_mayfly, stack(*layers)) == expected


@pytest.mark.parametrize("entries, cause", [
    ([file("../a")], "leads out"),
    ([file("a/../../b")], "leads out"),
    ([hardlink("a", "../../etc/passwd")], "leads out"),
    ([hardlink("a", "/etc/passwd")], "not in the image"),
    ([folder("d"), hardlink("a", "d")], "a folder"),
    ([symlink("a", "a"), file("a/b")], "loop"),
    ([file("a"), file("a/b")], "not a folder"),
    ([file("a" * 256)], "longer than 255"),
    ([file(".wh." + "a" * 252 + "/b")], "longer than 255"),
    ([symlink("l", "./" * 2000), *[file("l/" * 40 + "a")] * 200], "too many symbolic links"),
    ([file("a", xattrs={f"user.{n}": "" for n in range(1001)})], "more than 1000 attributes"),
    ([file("a/" * 2100 + "b")], "longer than"),
    ([symlink("l", "a/" * 2000), file("l/" + "b/" * 100 + "c")], "nest"),
    ([symlink("a", "")], "target is empty"),
    ([symlink(".", "a")], "root is not a folder"),
    ([file("a", uid=2**32)], "out of range"),
    ([file("a", xattrs={"user.big": "x" * 70000})], "larger than Linux allows"),
    ([file("a\n\x1b[2J/../..")], "a??[2J"),
])
def test_impossible_entries_are_named(fresh_mayfly, tmp_path, entries, cause):
    path = oci.layout(tmp_path / "image", tar(*entries))
    assert_refused(fresh_mayfly("image", "import", "test", path), cause, "layer sha256:")
    assert oci.store_files(fresh_mayfly) == {}


def test_only_a_regular_file_has_content(fresh_mayfly, stack):
    """Go writes whatever size it is given for a link or a folder, and reads on as if it were 0."""
    entries, expected = [file("a", "1", mtime=0.5)], {"a": "1"}
    for n in range(150):
        entries += [oci.entry(f"h{n}", tarfile.LNKTYPE, linkname="a", size=512, mtime=0.5),
                    file(f"f{n}", "x" * 50 * n), folder(f"d{n}", pax_headers={"size": "4096"})]
        expected |= {f"h{n}": "= a", f"f{n}": "x" * 50 * n, f"d{n}": "/"}
    layer = b"".join(info.tobuf() + data + bytes(-len(data) % 512) for info, data in entries)
    record = stack(layer, pack=lambda data: oci.gz(data[:1700]) + oci.gz(data[1700:]))
    assert oci.outline(fresh_mayfly, record) == expected
    root = oci.stored(fresh_mayfly, "import", "root", "-", input=layer + bytes(1024))
    assert root["digest"] == record["digest"]


def test_metadata_survives(fresh_mayfly, stack):
    capability = "\1\0\0\2\0\x20" + "\0" * 14
    tree = oci.members(fresh_mayfly, stack([
        file("ping", "x", mode=0o4755, xattrs={"security.capability": capability, "user.e": ""}),
        file("owned", uid=4000000000, gid=70000, mode=0o2000, uname="root", mtime=1234.75),
        file("before", mtime=-5), file("after", mtime=2**40),
        folder("tmp", mode=0o1777, xattrs={"user.a": "1", "trusted.overlay.opaque": "y"}),
        symlink("link", "owned", uid=7, xattrs={"trusted.b": "2"}),
        oci.entry("disk", tarfile.BLKTYPE, devmajor=259, devminor=70000),
        oci.entry("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
        oci.entry("pipe", tarfile.FIFOTYPE),
    ]))
    ping, owned, tmp, link, disk = (tree[name][0] for name in "ping owned tmp link disk".split())
    assert ping.mode == 0o4755
    assert ping.pax_headers == {"SCHILY.xattr.security.capability": capability,
                                "SCHILY.xattr.user.e": ""}
    assert (owned.uid, owned.gid, owned.mode, owned.mtime) == (4000000000, 70000, 0o2000, 1234)
    assert (tree["before"][0].mtime, tree["after"][0].mtime) == (0, 2**32 - 1)
    assert (tmp.mode, tmp.pax_headers) == (0o1777, {"SCHILY.xattr.user.a": "1"})
    assert (link.uid, link.mode, link.pax_headers) == (7, 0o777, {"SCHILY.xattr.trusted.b": "2"})
    assert (disk.isblk(), disk.devmajor, disk.devminor) == (True, 259, 70000)
    assert tree["null"][0].ischr() and tree["pipe"][0].isfifo()


def test_a_folder_takes_its_last_stated_metadata(fresh_mayfly, stack):
    tree = oci.members(fresh_mayfly, stack(
        [folder("kept", 0o700, uid=5), folder("changed", xattrs={"user.a": "1"})],
        [file("kept/a"), file("changed/a"), folder("changed", 0o750, uid=6), file("implied/a")],
    ))
    found = [(tree[name][0].mode, tree[name][0].uid) for name in ("kept", "changed", "implied")]
    assert found == [(0o700, 5), (0o750, 6), (0o755, 0)]
    assert tree["changed"][0].pax_headers == {}


def test_the_order_of_attributes_makes_no_difference(stack):
    pairs = [(f"user.{n}", str(n)) for n in range(1000)]
    one, other = (stack([file("a", xattrs=dict(order))]) for order in (pairs, pairs[::-1]))
    assert one["digest"] == other["digest"]


def test_attributes_that_cannot_be_kept_are_reported(fresh_mayfly, tmp_path):
    path = oci.layout(tmp_path / "image", tar(file("a", xattrs={"com.apple.quarantine": "1"})))
    done = fresh_mayfly("image", "import", "test", path)
    assert_refused(done, "left out 1 ", status=0)


@pytest.mark.parametrize("count", [511, 512, 1536])
def test_attribute_tables_that_fill_their_blocks(fresh_mayfly, stack, count):
    record = stack([file(str(n), xattrs={"user.n": str(n)}) for n in range(count)])
    tree = oci.members(fresh_mayfly, record)
    assert len(tree) == count
    assert all(info.pax_headers["SCHILY.xattr.user.n"] == name for name, (info, _) in tree.items())


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_names_keep_their_bytes(fresh_mayfly, stack, format):
    names = ["caf\u00e9", "cafe\u0301", "\u65e5\u672c", "\U0001f600", "latin\udce9", "a b\n\\c",
             "-", "\u212a", "n" * 255, "Case", "case"]
    deep = "/".join(["d" * 200] * 10)
    entries = [file(name, "1") for name in names] + [symlink("l" + n[:99], n) for n in names]
    tree = oci.outline(fresh_mayfly, stack(tar(*entries, file(deep, "2"), format=format)))
    assert [(tree[name], tree["l" + name[:99]]) for name in names] == [
        ("1", "-> " + name) for name in names]
    assert tree[deep] == "2"


def test_contents_of_every_shape_read_back_with_another_tool(fresh_mayfly, stack, tmp_path):
    noise = random.Random(1).randbytes
    sizes = [0, 1, 4096, 65535, 65536, 65537, 131072, 1000000]
    files = {f"noise{size}": noise(size) for size in sizes}
    files |= {f"zeros{size}": bytes(size) for size in sizes}
    files |= {f"text{size}": (b"line\n" * size)[:size] for size in sizes}
    files |= {"holed": noise(70000) + bytes(200000) + noise(5)}
    files |= {f"many/{n:0100}": noise(n % 300) for n in range(3000)}
    record = stack([file(name, data) for name, data in files.items()])
    tool("unsquashfs", "-d", tmp_path / "out", oci.blob_of(fresh_mayfly, record))
    assert [name for name in files if (tmp_path / "out" / name).read_bytes() != files[name]] == []


@pytest.mark.parametrize("options", [
    ["--format=gnu"], ["--format=oldgnu"], ["--format=posix", "--sparse-version=0.0"],
    ["--format=posix", "--sparse-version=0.1"], ["--format=posix", "--sparse-version=1.0"],
])
def test_sparse_files_from_tar(fresh_mayfly, stack, tmp_path, options):
    with open(tmp_path / "lastlog", "wb") as sparse:
        for offset in (70000, 300000, 2000001):
            sparse.seek(offset)
            sparse.write(b"here")
        sparse.truncate(3000000)
    with open(tmp_path / "hole", "wb") as hole:
        hole.truncate(100000)
    layer = tool("tar", "-cS", *options, "-C", tmp_path, "lastlog", "hole")
    tree = oci.members(fresh_mayfly, stack(layer))
    assert tree["lastlog"][1] == (tmp_path / "lastlog").read_bytes()
    assert tree["hole"][1] == bytes(100000)


def test_a_huge_sparse_file_is_cheap(stack, tmp_path):
    with open(tmp_path / "lastlog", "wb") as sparse:
        sparse.seek(100 << 30)
        sparse.write(b"end")
    assert stack(tool("tar", "-cS", "-C", tmp_path, "lastlog"))["size"] < 1 << 20


def zstd(data):
    return tool("zstd", input=data)


SKIPPABLE = b"\x50\x2a\x4d\x18\4\0\0\0skip"


@pytest.mark.parametrize("pack", [
    oci.gz, zstd, lzma.compress, bz2.compress,
    lambda data: oci.gz(data[:700]) + oci.gz(b"") + oci.gz(data[700:]) + bytes(100),
    lambda data: SKIPPABLE + zstd(data[:700]) + zstd(data[700:]) + SKIPPABLE,
], ids=["gzip", "zstd", "xz", "bzip2", "gzip members", "zstd frames"])
def test_compression_makes_no_difference(stack, pack):
    layer = [file("a", random.Random(2).randbytes(300000)), file("b", "text" * 100000)]
    assert stack(layer, pack=pack)["digest"] == stack(layer, pack=bytes)["digest"]


def test_a_guest_can_read_nothing_that_was_deleted(fresh_mayfly, stack):
    noise = random.Random(3).randbytes
    secrets = [noise(100000), noise(50), noise(100000), noise(50), noise(50), noise(70000)]
    record = stack(
        [file("big", secrets[0]), file("small", secrets[1]), file("a", secrets[2]),
         file("neighbour", "kept"), file("d/in", secrets[3]), file("linked", secrets[5]),
         file("moved", secrets[4])],
        [file(".wh.big"), file(".wh.small"), file("a", "1"), file("d"), hardlink("too", "linked")],
        [file(".wh.moved"), file(".wh.too"), file(".wh.linked")])
    assert oci.outline(fresh_mayfly, record) == {"a": "1", "d": "", "neighbour": "kept"}
    stored = b"".join(path.read_bytes() for path in oci.layers_of(fresh_mayfly, record))
    shown = b"".join(oci.masked_layers(fresh_mayfly, record))
    for piece in (secret[at:at + 16] for secret in secrets for at in (20, len(secret) - 16)):
        assert piece in stored and piece not in shown


@pytest.mark.parametrize("change, layers", [
    (file(".wh.a"), 1), (file("a"), 1), (folder("d"), 1), (file(".wh.ping"), 2), (file("d/b"), 2)])
def test_a_deleted_attribute_is_in_no_layer(fresh_mayfly, stack, change, layers):
    """Attributes cannot be masked, so the layers are merged."""
    record = stack([file("a", xattrs={"user.token": "1"}), folder("d", xattrs={"trusted.a": "2"}),
                    file("ping", xattrs={"security.capability": "3"})], [change])
    assert len(record["layers"]) == layers


@pytest.mark.parametrize("count", [128, 129, 300])
def test_layers_that_the_guest_cannot_stack_are_merged(fresh_mayfly, stack, count):
    record = stack(*([file(f"f{n}", str(n)), file(f".wh.f{n - 2}"), file("last", str(n))]
                     for n in range(count)))
    assert len(record["layers"]) == 128
    assert oci.outline(fresh_mayfly, record) == {
        "last": str(count - 1), **{f"f{n}": str(n) for n in (count - 2, count - 1)}}


def test_many_layers_cannot_each_copy_one_large_file(fresh_mayfly, tmp_path):
    """A file that gains a name is copied into the layer that adds the name."""
    layers = [tar(file("big", b"x" * 1000000))] + [tar(hardlink(str(n), "big")) for n in range(9)]
    path = oci.layout(tmp_path / "image", *layers)
    assert_refused(fresh_mayfly("image", "import", "test", path, "--max-size", "2M"), "limit of")


@pytest.mark.parametrize("seed", range(4))
def test_the_mask_covers_what_is_hidden_and_nothing_else(fresh_mayfly, stack, tmp_path, seed):
    chance = random.Random(seed)
    layers, live, contents = [], {}, []
    for _ in range(8):
        layers.append([])
        for name in chance.sample("abcdefghijklmnop", 5):
            others = sorted(set(live) - {name})
            kind = chance.choice(["file"] * 4 + ["link", "whiteout"]) if others else "file"
            if kind == "file":
                live[name] = chance.randbytes(chance.choice([40, 5000, 30000, 65536, 150000]))
                contents.append(live[name])
                layers[-1].append(file(name, live[name]))
            elif kind == "link":
                target = chance.choice(others)
                live[name] = live[target]
                layers[-1].append(hardlink(name, target))
            else:
                live.pop(name, None)
                layers[-1].append(file(".wh." + name))
    record = stack(*layers)
    tree = oci.members(fresh_mayfly, record)
    masked = oci.masked_layers(fresh_mayfly, record)
    for index, layer in enumerate(masked):
        (tmp_path / str(index)).write_bytes(layer)
    assert {name: tool("rdsquashfs", "--cat", name, tmp_path / str(info.layer))
            for name, (info, _) in tree.items()} == live
    assert {name: tree[info.linkname or name][1] for name, (info, _) in tree.items()} == live
    assert sum(info.isreg() for info, _ in tree.values()) == len(set(live.values()))
    shown = b"".join(masked)
    assert {data for data in contents if data[10:30] in shown or data[-20:] in shown} == set(
        live.values())


@pytest.mark.parametrize("seed", range(8))
def test_random_stacks_agree_with_umoci(fresh_mayfly, tmp_path, seed):
    chance = random.Random(seed)

    def changes(prefix, first):
        for name in chance.sample("abcd", chance.randint(1, 4)):
            kind = chance.choice(["file", "link", "whiteout"] + ["folder"] * (3 - len(prefix) // 2))
            if kind == "folder":
                yield folder(prefix + name)
                if not first and chance.random() < 0.3:
                    yield file(f"{prefix}{name}/.wh..wh..opq")
                yield from changes(f"{prefix}{name}/", first)
            elif kind == "link":
                yield symlink(prefix + name, "nowhere")
            else:
                yield file(prefix + (".wh." if kind == "whiteout" else "") + name,
                           "" if kind == "whiteout" else str(chance.random()))

    layers = [tar(file("z"), *changes("", n == 0)) for n in range(6)]
    path = oci.layout(tmp_path / "image", *layers)
    tool("umoci", "raw", "unpack", "--rootless", "--image", f"{path}:latest", tmp_path / "root")
    ours = oci.stored(fresh_mayfly, "import", "ours", path)
    theirs = oci.stored(fresh_mayfly, "import", "theirs", tmp_path / "root")
    assert oci.outline(fresh_mayfly, ours) == oci.outline(fresh_mayfly, theirs)
