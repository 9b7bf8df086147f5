"""The store: names, removal, damage, and use by several at once."""

import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import oci
from harness import assert_refused, descendants, is_running, process_status, wait_until
from oci import file, tar

pytestmark = pytest.mark.no_vm

BIG = tar(file("noise", random.Random(1).randbytes(3000000)))


@pytest.fixture
def mayfly(fresh_mayfly):
    return fresh_mayfly


def add(mayfly, name, text="1"):
    return oci.stored(mayfly, "import", name, "-", input=tar(file("a", text)))


def blobs(mayfly):
    return sorted((mayfly.home / "images/blobs").iterdir())


def test_listing(mayfly):
    assert oci.names(mayfly) == ["default"] and not mayfly.home.exists()
    record = add(mayfly, "b")
    add(mayfly, "a:1")
    assert oci.digest(oci.blob_of(mayfly, record).read_bytes()) == record["digest"]
    assert mayfly.home.stat().st_mode & 0o777 == 0o700
    listed = oci.stored(mayfly, "list")
    assert [each["name"] for each in listed] == ["default", "a:1", "b"] and listed[2] == record
    assert mayfly("image", "list").stdout.splitlines()[3].split() == [
        "b", record["digest"][:19], "4.0", "KiB", "import", record["created"]]


def test_spellings_of_a_name_are_one_image(mayfly):
    for name in ("app", "app:latest", "library/app", "docker.io/library/app:latest"):
        assert add(mayfly, name, name)["name"] == "app"
    assert len(blobs(mayfly)) == 1
    assert mayfly("image", "remove", "index.docker.io/app").returncode == 0
    assert oci.store_files(mayfly) == {}


@pytest.mark.parametrize("args, cause", [
    (["import", "default", "."], "ships with mayfly"),
    (["import", "docker.io/library/default:latest", "."], "ships with mayfly"),
    (["remove", "default"], "ships with mayfly"),
    (["import", "../escape", "."], "not an image name"),
    (["import", "", "."], "not an image name"),
    (["import", "a@sha256:" + "0" * 64, "."], "only a pulled image"),
    (["import", "a", "missing.tar"], "missing.tar: No such file"),
    (["import", "a", "/dev/zero"], "device"),
    (["import", "a"], "usage"),
    (["import", "a", ".", "--plain-http"], "unknown option --plain-http"),
    (["import", "a", ".", "-x"], "unknown option -x"),
    (["import", "a", ".", "--select"], "--select needs a value"),
    (["import", "a", ".", "--max-size", "lots"], "--max-size"),
    (["import", "a", ".", "--set-env", "A"], "NAME=VALUE"),
    (["import", "a", ".", "--set-cmd", "[1]"], "array of strings"),
    (["build", "default", "--", "true"], "ships with mayfly"),
    (["build", "a"], "not a recipe"),
    (["remove", "absent"], "no image named 'absent'"),
    (["frobnicate"], "unknown command"),
    ([], "no command"),
])
def test_bad_usage(mayfly, args, cause):
    assert_refused(mayfly("image", *args), cause)
    assert oci.store_files(mayfly) == {}


@pytest.mark.parametrize("command",
                         ["import", "pull", "list", "remove", "build", "export", "prune"])
def test_help(mayfly, command):
    assert f"\n  {command} " in mayfly("image", "--help").stdout
    assert mayfly("image", command, "--help").stdout.startswith(f"Usage: mayfly image {command} ")


def test_a_file_and_its_templates_go_with_its_last_name(mayfly):
    shared, other = add(mayfly, "a"), add(mayfly, "c", "2")
    assert add(mayfly, "b")["digest"] == shared["digest"] and len(blobs(mayfly)) == 2
    templates = mayfly.home / "templates"
    templates.mkdir()
    unrelated = ["f" * 64 + "-x"]
    for name in [shared["digest"][7:] + "-x", shared["digest"][7:] + "-y.memory",
                 other["digest"][7:] + "-x", *unrelated]:
        (templates / name).touch()

    assert mayfly("image", "remove", "a").returncode == 0
    assert (len(blobs(mayfly)), len(os.listdir(templates))) == (2, 4)
    assert_refused(mayfly("image", "remove", "absent", "b"), "'absent'")
    assert (blobs(mayfly), len(os.listdir(templates))) == ([oci.blob_of(mayfly, other)], 2)
    replaced = add(mayfly, "c", "3")
    assert (blobs(mayfly), os.listdir(templates)) == ([oci.blob_of(mayfly, replaced)], unrelated)


@pytest.mark.parametrize("damage, cause", [
    (lambda record: "{", "damaged"),
    (lambda record: json.dumps({**record, "version": 3}), "later release"),
])
def test_an_unreadable_record_loses_nothing_and_can_be_removed(mayfly, damage, cause):
    record = add(mayfly, "a")
    [path] = (mayfly.home / "images/names").iterdir()
    path.unlink()
    path.write_text(damage(record))
    add(mayfly, "b", "2")
    assert oci.blob_of(mayfly, record).exists()
    assert_refused(mayfly.run("--image", "a", "--", "true"), "'a'", cause)
    [listed] = [each for each in oci.stored(mayfly, "list") if cause in each.get("error", "")]
    assert mayfly("image", "remove", listed["name"]).returncode == 0
    assert oci.names(mayfly) == ["default", "b"] and not oci.blob_of(mayfly, record).exists()


def test_a_damaged_file_is_refused_until_it_is_imported_again(mayfly):
    blob = oci.blob_of(mayfly, record := add(mayfly, "a"))
    blob.chmod(0o644)
    os.truncate(blob, 100)
    assert_refused(mayfly.run("--image", "a", "--", "true"), "changed size", "again")
    blob.unlink()
    assert_refused(mayfly.run("--image", "a", "--", "true"), "No such file", "again")
    add(mayfly, "a")
    assert oci.digest(blob.read_bytes()) == record["digest"]


def test_imports_and_removals_at_once(mayfly):
    digests = {text: add(mayfly, "a", text)["digest"] for text in "xy"}

    def churn(seed):
        chance = random.Random(seed)
        for _ in range(15):
            name = chance.choice("abc")
            if chance.random() < 0.3:
                done = mayfly("image", "remove", name, text=False)
                assert done.returncode == 0 or b"no image named" in done.stderr
            else:
                text = chance.choice("xy")
                assert add(mayfly, name, text)["digest"] == digests[text]
            assert not any("error" in record for record in oci.stored(mayfly, "list"))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(churn, range(6)))
    named = {oci.blob_of(mayfly, record) for record in oci.stored(mayfly, "list")[1:]}
    assert set(blobs(mayfly)) == named
    assert all(oci.digest(blob.read_bytes())[7:] == blob.stem for blob in named)


@pytest.fixture
def halfway(mayfly):
    """An import over the image "a" that has read half of its input, and the converter's pid."""
    add(mayfly, "a")
    with mayfly.popen("image", "import", "a", "-", stdin=subprocess.PIPE, text=False) as importer:
        importer.stdin.write(BIG[:len(BIG) // 2])
        importer.stdin.flush()
        [converter] = descendants(importer.pid)
        yield importer, converter
        importer.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_import_killed_halfway(mayfly, halfway, number):
    importer, converter = halfway
    before = oci.store_files(mayfly)
    importer.send_signal(number)
    wait_until(lambda: not is_running(converter), 20)
    assert oci.store_files(mayfly) == before and len(before) == 2
    assert oci.stored(mayfly, "import", "a", "-", input=BIG)["size"] > 3000000


def test_a_converter_killed_halfway(mayfly, halfway):
    importer, converter = halfway
    before = oci.store_files(mayfly)
    os.kill(converter, signal.SIGKILL)
    assert importer.wait() == 125 and b"killed" in importer.stderr.read()
    assert oci.store_files(mayfly) == before


def test_the_converter_is_jailed(halfway):
    _, converter = halfway
    status = process_status(converter)
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapEff"], 16)) == ("2", "1", 0)
    assert "0" not in status["Uid"].split()
    with open(f"/proc/{converter}/limits") as limits:
        soft = {line[:26].strip(): line[26:].split()[0] for line in limits}
    assert (soft["Max address space"], soft["Max cpu time"]) == (str(4 << 30), "3600")


def test_what_a_crash_during_the_commit_left_is_cleared(mayfly):
    add(mayfly, "a")
    left = [mayfly.home / "images/incoming", mayfly.home / f"images/blobs/{'0' * 64}.sqfs"]
    for path in left:
        path.write_text("half")
    add(mayfly, "b")
    assert not any(path.exists() for path in left)


@pytest.mark.parametrize("room", ["2m", "5m", "7m"])
def test_a_full_disk(mayfly, tmp_path, room):
    """It fills while the input is copied, while it is read, and while the image is written."""
    (tmp_path / "small").mkdir()
    script = f"""mount -t tmpfs -o size={room} none small && "$0" image import a -
                 status=$?; find small -type f; exit $status"""
    done = oci.with_own_mounts(mayfly, script, tmp_path / "small", input=BIG.decode("latin-1"))
    assert done.returncode == 125 and done.stdout == ""
    assert "No space left" in done.stderr or "disk full" in done.stderr
