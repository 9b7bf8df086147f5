"""Layers that images share, the build cache, private images, and `mayfly image prune`."""

import json
import os
import random
import re
import shutil
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import oci
from catalogues import catalogue
from harness import BUILD, assert_refused
from oci import busybox, file, folder, hardlink, symlink, tar, tool

no_vm = pytest.mark.no_vm
noise = random.Random(1).randbytes
BASE = tar(file("big", noise(2000000)), *(file(f"etc/{n}", noise(3000)) for n in range(100)))
MIDDLE = tar(file("middle", noise(100000)), file("etc/7", "changed"))
SMALL = 16 << 10  # what a layer of one small file may cost, with its records


@pytest.fixture
def mayfly(fresh_mayfly, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return fresh_mayfly


def top(text):
    return tar(file("top", text))


def imported(mayfly, name, *layers):
    return oci.stored(mayfly, "import", name, oci.layout(mayfly.cwd / f"layout-{name}", *layers))


def blobs(mayfly):
    return set((mayfly.home / "images/blobs").iterdir())


def files_of(mayfly, record):
    return {oci.blob_of(mayfly, record), *oci.layers_of(mayfly, record)}


class Builder:
    """Runs tests/programs/image_steps.c."""

    def __init__(self, mayfly, owner="", quota=0, program=BUILD / "tests/image_steps"):
        self.cwd = mayfly.cwd
        self.argv = [program, owner, str(quota)]
        self.env = {**os.environ, "MAYFLY_HOME": str(mayfly.home)}

    def start(self, name, base, *steps):
        paths = ["-" if step is None else self.cwd / oci.digest(step) for step in steps]
        for path, step in zip(paths, steps):
            if step is not None and not path.exists():
                path.write_bytes(step)
        return subprocess.Popen([*self.argv, "build", name, base, *paths], env=self.env, text=True,
                                stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                                stderr=subprocess.STDOUT)

    def lines(self, *args):
        return self.start(*args).communicate()[0].splitlines()

    def build(self, *args):
        """The record. What became of each step is in `fates`."""
        *self.fates, last = self.lines(*args)
        assert last.startswith("{"), last
        return json.loads(last)

    def usage(self):
        return int(tool(*self.argv, "usage", env=self.env))


@no_vm
def test_ten_images_on_one_base_store_it_once(mayfly):
    base = imported(mayfly, "base", BASE)
    before = oci.store_size(mayfly)
    records = [imported(mayfly, f"app{n}", BASE, top(str(n))) for n in range(10)]
    assert oci.store_size(mayfly) - before < 10 * SMALL
    assert {record["layers"][0]["digest"] for record in records} == {base["digest"]}
    assert all(record["size"] == sum(path.stat().st_size for path in files_of(mayfly, record))
               for record in records)

    listed = {each["name"]: each for each in oci.stored(mayfly, "list")}
    assert listed["app3"]["shared_size"] == listed["base"]["shared_size"] == base["size"]
    rows = [line.split() for line in mayfly("image", "list").stdout.splitlines()]
    assert (rows[0][-1], rows[1][-1], rows[2][-2:]) == ("SHARED", "-", ["2.2", "MiB"])

    assert mayfly("image", "remove", "base", *(f"app{n}" for n in range(9))).returncode == 0
    assert blobs(mayfly) == files_of(mayfly, records[9])
    assert oci.outline(mayfly, records[9])["top"] == "9"


@no_vm
def test_a_damaged_layer_is_refused_until_it_is_imported_again(mayfly):
    record = imported(mayfly, "app", BASE, top("1"))
    lowest = oci.layers_of(mayfly, record)[0]
    lowest.chmod(0o644)
    os.truncate(lowest, 4096)
    assert_refused(mayfly.run("--image", "app", "--", "true"), "damaged", "again")
    lowest.write_bytes(bytes(record["layers"][0]["size"]))
    assert_refused(mayfly("image", "export", "app", "app.tar"), "no longer has its digest")
    imported(mayfly, "other", BASE)
    assert oci.digest(lowest.read_bytes()) == record["layers"][0]["digest"]


def layers_fetched(mayfly, server, name, *layers):
    """Pulls an image, and says which of `layers` came from the registry."""
    server.fetched.clear()
    record = oci.stored(mayfly, "pull", f"{server.address}/{name}")
    expected = oci.stored(mayfly, "import", "expected", server.layouts[name].path)
    assert record["digest"] == expected["digest"]
    return [oci.digest(oci.gz(layer)) in server.fetched for layer in layers]


@no_vm
def test_a_pull_fetches_only_the_layers_that_the_store_lacks(mayfly, tmp_path):
    one, two, other = [BASE, MIDDLE, top("1")], [BASE, MIDDLE, top("2")], [top("1"), MIDDLE]
    with catalogue(tmp_path, one=one, two=two, base=[BASE], other=other) as server:
        assert layers_fetched(mayfly, server, "one", *one) == [True, True, True]
        assert layers_fetched(mayfly, server, "two", *two) == [False, False, True]
        assert layers_fetched(mayfly, server, "base", BASE) == [False]
        # What a layer stores depends on those below it.
        assert layers_fetched(mayfly, server, "other", *other) == [True, True]
        newer = server.layouts["one"]
        newer.tag(newer.image([BASE, top("3")]), "newer")
        record = oci.stored(mayfly, "pull", f"{server.address}/one")
        assert oci.digest(oci.gz(BASE)) not in server.fetched
        assert oci.outline(mayfly, record)["top"] == "3"


@no_vm
def test_a_pull_does_not_reuse_a_damaged_layer(mayfly, tmp_path):
    with catalogue(tmp_path, one=[BASE, top("1")], two=[BASE, top("2")]) as server:
        lowest = oci.layers_of(mayfly, oci.stored(mayfly, "pull", f"{server.address}/one"))[0]
        lowest.chmod(0o644)
        with open(lowest, "r+b") as damaged:
            damaged.seek(5000)
            damaged.write(b"damage")
        assert layers_fetched(mayfly, server, "two", BASE) == [True]


@no_vm
def test_naming_a_digest_does_not_get_its_layer(mayfly, tmp_path):
    """The thieves' manifests list a blob that they lack. One registry even claims to have it."""
    image, blob = [BASE, MIDDLE], {"digest": oci.digest(oci.gz(MIDDLE))}
    with catalogue(tmp_path / "a", private=image, thief=image) as server, \
            catalogue(tmp_path / "b", private=image) as liar:
        oci.stored(mayfly, "pull", f"{server.address}/private")
        before = oci.store_files(mayfly)
        server.layouts["thief"].file_of(blob).unlink()
        assert_refused(mayfly("image", "pull", f"{server.address}/thief"), "404")
        liar.layouts["private"].file_of(blob).write_bytes(b"")
        assert_refused(mayfly("image", "pull", f"{liar.address}/private"), "digest")
        liar.layouts["private"].file_of(blob).unlink()
        assert_refused(mayfly("image", "import", "thief", liar.layouts["private"].path), "missing")
    assert oci.store_files(mayfly) == before


@no_vm
def test_a_pull_outlives_the_removal_of_what_it_reuses(mayfly, tmp_path):
    stalled, release = threading.Event(), threading.Event()
    with catalogue(tmp_path, one=[BASE], two=[BASE, MIDDLE]) as server:
        oci.stored(mayfly, "pull", f"{server.address}/one")
        answer = server.answer

        def stall(request):
            if request.route.endswith(oci.digest(oci.gz(MIDDLE))):
                stalled.set()
                release.wait(60)
            answer(request)

        server.answer = stall
        with mayfly.popen("image", "pull", "--json", f"{server.address}/two") as puller:
            assert stalled.wait(60)
            assert mayfly("image", "remove", f"{server.address}/one").returncode == 0
            oci.stored(mayfly, "prune")
            assert blobs(mayfly) == set()
            release.set()
            record = json.loads(puller.communicate()[0])
    assert record["digest"] == imported(mayfly, "expected", BASE, MIDDLE)["digest"]


@no_vm
def test_a_step_costs_about_its_file(mayfly):
    base, builder = imported(mayfly, "base", BASE), Builder(mayfly)
    for step, cost in [(top("1"), 0), (tar(file("new", noise(500000))), 500000),
                       (tar(file(".wh.big")), 0), (tar(file("etc/50", "1")), 64 << 10)]:
        before = oci.store_size(mayfly)
        builder.build("app", "base", step)
        assert oci.store_size(mayfly) - before < cost + SMALL
    assert builder.build("app", "base", tar(file(".wh.absent")))["digest"] == base["digest"]


@no_vm
@pytest.mark.long
def test_a_step_on_default_copies_no_large_neighbour(mayfly):
    """Replaces the program that follows each of those over 1 MiB."""
    listing = tool("rdsquashfs", "--list", "usr/bin", BUILD / "lib/mayfly/default.sqfs").decode()
    rows = [line.split() for line in listing.splitlines() if line.startswith("-")]
    names = [row[-1] for before, row in zip(rows, rows[1:])
             if before[-2].endswith("M") and not row[-2].endswith("M")]
    assert len(names) > 3
    for name in names:
        record = Builder(mayfly).build("app", "default", tar(file(f"usr/bin/{name}", "1")))
        assert record["layers"][1]["size"] < (64 << 10) + SMALL, name


@no_vm
def test_no_block_is_stored_larger_than_it_is(mayfly):
    """Linux cannot read such a block, and lz4 makes one of a few random bytes."""
    sizes = [1, 12, 13, 100, *(block + tail for block in (4096, 65536) for tail in (-1, 0, 1, 13))]
    layers = [tar(*(file(f"{name}{size}", noise(size)) for size in sizes if size < limit))
              for name, limit in [("a", 1 << 20), ("b", 5000), ("c", 2)]]
    for number, layer in enumerate(oci.layers_of(mayfly, imported(mayfly, "app", *layers))):
        tool("unsquashfs", "-d", mayfly.cwd / f"unpacked{number}", layer)
        for path in (mayfly.cwd / f"unpacked{number}").iterdir():
            inode = tool("rdsquashfs", "--stat", path.name, layer)
            words = re.findall(rb"Block #\d+ size: (\d+)", inode)
            assert sum(map(int, words)) <= path.stat().st_size == int(path.name[1:])


@no_vm
def test_a_squashfs_does_not_bring_a_whiteout(mayfly, tmp_path):
    """Overlayfs would list the name of a device 0:0, and then not find it."""
    kept = [file("d/kept"), oci.entry("d/null", tarfile.CHRTYPE, devmajor=1, devminor=3)]
    entries = tar(*kept, oci.entry("d/zero", tarfile.CHRTYPE))
    tool("tar2sqfs", tmp_path / "flat", input=entries)
    stored = oci.blob_of(mayfly, oci.stored(mayfly, "import", "app", "flat"))
    assert list(oci.tar_members(tool("sqfs2tar", stored))) == ["d", "d/kept", "d/null"]


@no_vm
def test_steps_give_the_digest_of_an_import_of_their_layers(mayfly):
    steps = [BASE, MIDDLE, tar(symlink("l", "etc"), hardlink("h", "etc/1")),
             tar(file("l/.wh.2"), file("l/new"), file(".wh.big")), tar(file("etc/.wh..wh..opq"))]
    assert Builder(mayfly).build("app", "", *steps)["digest"] == imported(
        mayfly, "expected", *steps)["digest"]


@no_vm
def test_steps_on_a_full_stack_merge_with_its_top(mayfly):
    layers = [tar(file(f"f{n}", str(n))) for n in range(128)]
    imported(mayfly, "base", *layers)
    record = Builder(mayfly).build("app", "base", tar(file(".wh.f127"), file(".wh.f3"), file("a")),
                                   tar(folder("f4"), file("b")))
    assert len(record["layers"]) == 128
    assert oci.outline(mayfly, record) == {
        **{f"f{n}": str(n) for n in range(127) if n != 3}, "f4": "/", "a": "", "b": ""}


@no_vm
def test_the_empty_image_can_have_a_name(mayfly):
    assert oci.outline(mayfly, Builder(mayfly).build("empty", "")) == {}


def write_flat_image(path, **files):
    """As a recipe makes one: equal files share their data, and a large file ends in a fragment."""
    tool("tar2sqfs", "-f", "-c", "lz4", "-b", "65536", path,
         input=tar(*(file(name, data) for name, data in files.items())))
    return oci.digest(path.read_bytes())


@no_vm
def test_an_image_of_version_1_is_one_layer(mayfly, tmp_path):
    twin, secret, large = noise(200000), noise(100), noise(70000)
    digest = write_flat_image(tmp_path / "flat", one=twin, two=twin, secret=secret, large=large)
    old = {"version": 1, "name": "old", "origin": "import", "digest": digest, "user": "app",
           "size": (tmp_path / "flat").stat().st_size}
    for name in "blobs", "names":
        (mayfly.home / "images" / name).mkdir(parents=True)
    shutil.copy(tmp_path / "flat", oci.blob_of(mayfly, old))
    (mayfly.home / f"images/names/{oci.digest(b'old')[7:]}.json").write_text(json.dumps(old))

    record = Builder(mayfly).build("new", "old", tar(file(".wh.one"), file(".wh.secret")))
    assert (record["layers"][0]["digest"], record["user"]) == (digest, "app")
    masked = oci.masked_layers(mayfly, record)
    assert secret not in b"".join(masked)
    for name, (info, _) in oci.members(mayfly, record).items():
        (tmp_path / "masked").write_bytes(masked[info.layer])
        assert tool("rdsquashfs", "--cat", name, tmp_path / "masked") == {
            "two": twin, "large": large}[name]

    assert mayfly("image", "export", "old", "old.tar").returncode == 0
    again = oci.stored(mayfly, "import", "again", "old.tar")
    assert oci.outline(mayfly, again) == oci.outline(mayfly, old) and again["user"] == "app"
    oci.stored(mayfly, "prune")
    assert old.items() <= oci.stored(mayfly, "list")[-1].items()


@no_vm
def test_an_image_outlives_the_default_that_it_was_built_on(mayfly, tmp_path):
    shipped = tmp_path / "lib/mayfly"
    shipped.mkdir(parents=True)
    oci.link_or_copy(BUILD / "lib/mayfly/mayfly-convert", shipped / "mayfly-convert")
    builder = Builder(mayfly, program=shutil.copy(BUILD / "tests/image_steps", tmp_path))

    def install(release):
        digest = write_flat_image(tmp_path / "flat", release=release)
        (shipped / "default.sqfs").write_bytes((tmp_path / "flat").read_bytes())  # in place
        (shipped / "default.json").write_text(json.dumps({"version": 1, "digest": digest}))

    install("1")
    first, second = (builder.build(name, "default", top(name)) for name in ("a", "b"))
    assert first["layers"][0] == second["layers"][0]
    install("2")
    newer = builder.build("c", "default", top("c"))
    oci.stored(mayfly, "prune")
    assert oci.outline(mayfly, first) == {"release": "1", "top": "a"}
    assert oci.outline(mayfly, newer) == {"release": "2", "top": "c"}


@no_vm
def test_prune_frees_the_build_cache_and_nothing_else(mayfly):
    assert oci.stored(mayfly, "prune") == {"freed": 0, "steps": 0}
    assert not (mayfly.home / "images").exists()
    builder = Builder(mayfly)
    builder.build("app", "", BASE, MIDDLE)
    record = builder.build("app", "", BASE, top("1"))
    assert builder.fates == ["cached", "applied"]
    unused = sum(path.stat().st_size for path in blobs(mayfly) - files_of(mayfly, record))
    assert unused > 100000 and oci.stored(mayfly, "prune") == {"freed": unused, "steps": 3}
    assert blobs(mayfly) == files_of(mayfly, record)
    assert builder.build("app", "", BASE, top("1"))["digest"] == record["digest"]
    assert builder.fates == ["applied", "applied"]
    assert mayfly("image", "prune").stdout == "Freed 0.0 KiB, and forgot 2 cached build steps\n"


@no_vm
def test_prune_frees_nothing_while_a_record_is_damaged(mayfly):
    imported(mayfly, "app", BASE, MIDDLE)
    before = blobs(mayfly)
    [path] = (mayfly.home / "images/names").iterdir()
    path.unlink()
    path.write_text("{")
    assert_refused(mayfly("image", "prune"), path.name, "remove it")
    assert blobs(mayfly) == before


@no_vm
def test_a_build_outlives_a_prune(mayfly):
    with Builder(mayfly).start("app", "", BASE, MIDDLE, None, top("1")) as build:
        assert [build.stdout.readline() for _ in range(2)] == ["applied\n"] * 2
        oci.stored(mayfly, "prune")
        assert blobs(mayfly) == set()
        record = json.loads(build.communicate("\n")[0].splitlines()[-1])
    assert blobs(mayfly) == files_of(mayfly, record)
    assert record["digest"] == imported(mayfly, "expected", BASE, MIDDLE, top("1"))["digest"]


@no_vm
def test_builds_removals_and_prunes_at_once(mayfly):
    digests = {text: Builder(mayfly).build("a", "", MIDDLE, top(text))["digest"] for text in "xy"}

    def churn(seed):
        chance = random.Random(seed)
        for _ in range(8):
            text = chance.choice("xy")
            assert Builder(mayfly).build(text, "", MIDDLE, top(text))["digest"] == digests[text]
            mayfly("image", "remove", chance.choice("axy"))
            oci.stored(mayfly, "prune")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert blobs(mayfly) == {path for record in oci.stored(mayfly, "list")[1:]
                             for path in files_of(mayfly, record)}


@no_vm
def test_each_owner_has_its_own_names_and_cache(mayfly):
    first, second = Builder(mayfly, "first"), Builder(mayfly, "second")
    first.build("app", "", MIDDLE, top("1"))
    second.build("app", "", MIDDLE, top("2"))
    assert second.fates == ["applied", "applied"]
    assert oci.names(mayfly) == ["default"]
    assert_refused(mayfly.run("--image", "app", "--", "true"), "no image named 'app'")
    assert_refused(mayfly("image", "remove", "app"), "no image named 'app'")
    assert "app (key first)" in mayfly("image", "list").stdout

    assert mayfly("image", "remove", "--key", "first", "app").returncode == 0
    oci.stored(mayfly, "prune")
    [kept] = oci.stored(mayfly, "list")[1:]
    assert (kept["owner"], oci.outline(mayfly, kept)["top"]) == ("second", "2")
    assert (first.usage(), second.usage()) == (0, kept["size"])
    assert mayfly("image", "export", "--key", "second", "app", "app.tar").returncode == 0


@no_vm
def test_a_quota_counts_what_only_its_owner_keeps(mayfly):
    base, owner = imported(mayfly, "base", BASE), Builder(mayfly, "key", quota=500000)
    steps = [tar(file("data", noise(200000))) for _ in range(4)]
    assert owner.build("a", "base", steps[0])["size"] - base["size"] == owner.usage()
    # The cache of these replaced images gives way.
    for step in steps[1:]:
        owner.build("a", "base", step)
        assert owner.usage() <= 500000
    owner.build("b", "base", steps[0])
    before = oci.store_files(mayfly)
    assert owner.lines("c", "base", steps[1])[-1].startswith("quota_exceeded: ")
    assert oci.store_files(mayfly) == before


@pytest.mark.long
@pytest.mark.once
def test_a_build_on_default_costs_about_its_file(mayfly):
    def build(name, base, script):
        done = mayfly("image", "build", name, "--from", base, "--", "sh", "-c", script)
        assert done.returncode == 0, done.stderr
        return oci.store_size(mayfly)

    before = build("first", "default", "head -c 100 /dev/urandom >/secret")
    assert build("second", "default", "echo 2 >/two") - before < 4 * SMALL
    assert build("third", "first", "rm /secret; echo 3 >/three") - before < 8 * SMALL
    assert mayfly.output("cat /three /secret /two 2>&-; python3 -c 'print(4)'", "--image",
                         "third") == "3\n4\n"


@pytest.mark.long
@pytest.mark.once
def test_a_build_keeps_its_hard_links_to_a_lower_layers_files(mayfly):
    imported(mayfly, "base", tar(*busybox("ln", "mv"), file("t/a", "1"), file("t/d/b", "2")),
             tar(file("t/d/in/c", "3"), file("t/d/same/e", "4")))
    script = "cd /t; ln a a2; mv d m; ln m/b m/b2; ln m/in/c z"
    done = mayfly("image", "build", "app", "--from", "base", "--json", "--", "sh", "-ec", script)
    tree = oci.outline(mayfly, json.loads(done.stdout)["built"])
    assert {path: kept for path, kept in tree.items() if path[:2] == "t/" and kept != "/"} == {
        "t/a": "1", "t/a2": "= t/a", "t/m/b": "2", "t/m/b2": "= t/m/b", "t/m/in/c": "3",
        "t/z": "= t/m/in/c", "t/m/same/e": "4"}


@pytest.mark.long
@pytest.mark.once
@pytest.mark.parametrize("seed", range(3))
def test_the_guest_sees_the_tree_of_a_flat_image(mayfly, tmp_path, seed):
    """umoci applies the layers for the flat image."""
    chance = random.Random(seed)
    layers = [tar(*busybox("find", "sort", "stat", "md5sum"), folder("t"), symlink("l", "t"))]

    def changes(prefix):
        for name in chance.sample("abcd", chance.randint(1, 4)):
            folders = ["folder"] * (4 - len(prefix) // 2)
            kind = chance.choice(["file", "links", "whiteout", *folders])
            mode = chance.choice([0o700, 0o755])
            if kind == "folder":
                yield folder(prefix + name, mode)
                if chance.random() < 0.3:
                    yield file(f"{prefix}{name}/.wh..wh..opq")
                yield from changes(f"{prefix}{name}/")
            elif kind == "whiteout":
                yield file(f"{prefix}.wh.{name}")
            else:
                size = chance.choice([10, 5000, 70000])
                yield file(prefix + name, chance.randbytes(size), mode=mode)
                if kind == "links":
                    yield hardlink(f"t/link{chance.randrange(4)}", prefix + name)

    layers += [tar(*changes(chance.choice(["t/", "l/"]))) for _ in range(12)]
    assert len(imported(mayfly, "layered", *layers)["layers"]) > 8
    tool("umoci", "raw", "unpack", "--rootless", "--image", "layout-layered:latest", "root",
         cwd=tmp_path)
    oci.stored(mayfly, "import", "flat", "root")
    script = """find /t -type d -exec stat -c '%n %a' {} + | sort
                find /t ! -type d -exec stat -c '%n %a %h' {} + -exec md5sum {} + | sort"""
    seen = mayfly.output(script, "--image", "layered")
    assert seen == mayfly.output(script, "--image", "flat") and seen.count("\n") > 10


@pytest.mark.once
def test_guest_root_cannot_read_a_deleted_file_from_the_disk(mayfly):
    secrets = {name: noise(size) for name, size in [("small", 60), ("large", 100000), ("kept", 60)]}
    imported(mayfly, "app", tar(*busybox("cat"), *(file(*each) for each in secrets.items())),
             tar(file(".wh.small"), file("large", "1")))
    disk = mayfly.run("--image", "app", "--", "cat", "/dev/vda", text=False).stdout
    assert {name for name, data in secrets.items() if data[20:40] in disk} == {"kept"}
