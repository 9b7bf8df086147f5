"""Host writes behind an output fail, one at a time. Success must then mean the right bytes."""

import collections
import json
import os
import shutil

import oci
import pytest
from faults import WRITE_FAULTS, Faulty
from harness import PATIENCE
from trees import write_files

NUMBERS = "".join(f"{number}\n" for number in range(1, 60001))
FULL_DISK = ("enospc", "edquot", "torn")


def contents(root):
    return {str(path.relative_to(root)): "-> " + os.readlink(path) if path.is_symlink()
            else path.read_text() for path in root.rglob("*")
            if path.is_symlink() or not path.is_dir()}


class Output:
    """A run that turns the files `old` into `new`, in the folder "host"."""

    def __init__(self, script, options, old, new):
        self.script, self.options, self.old, self.new = script, options, old, new

    def attempt(self, mayfly, fault, nth):
        """Returns the calls that were made, and the error's code or None."""
        host = mayfly.cwd / "host"
        shutil.rmtree(host, ignore_errors=True)
        host.mkdir()
        write_files(host, self.old)
        faulty = Faulty(mayfly, f"{host}*", fault, nth)
        result = faulty.result(self.script, *self.options)
        found = contents(host)
        if "r/changes.json" in found and found["r/changes.json"] != self.old["r/changes.json"]:
            assert json.loads(found["r/changes.json"])["changes"] == result["changes"]
            found["r/changes.json"] = "the list"
        if result["ok"]:
            assert found == self.new
            return faulty.calls, None
        assert result["returncode"] == 125 and set(self.old) <= set(found)
        assert all(text in (self.old.get(path), self.new[path]) for path, text in found.items())
        return faulty.calls, result["error"]["code"]


class Stdout:
    """A run whose stdout is a file or a named pipe, streamed or as one document."""

    def __init__(self, *options, is_pipe=False):
        self.options, self.is_pipe = options, is_pipe

    def attempt(self, mayfly, fault, nth):
        path = mayfly.cwd / "stdout"
        path.unlink(missing_ok=True)
        faulty = Faulty(mayfly, str(path), fault, nth)
        if self.is_pipe:
            os.mkfifo(path)
        with open(path, "r+b" if self.is_pipe else "wb", 0) as stdout:
            task = faulty.popen("run", *self.options, "seq", "60000", stdout=stdout)
            piped = path.open() if self.is_pipe else None
        with task, piped or path.open() as reader:
            text = reader.read() if piped else ""
            complaint = task.communicate(timeout=PATIENCE)[1]
            text += reader.read()
        if task.returncode == 0:
            assert (json.loads(text)["stdout"] if self.options else text) == NUMBERS
            return faulty.calls, None
        assert task.returncode == 125 and "cannot write" in complaint
        full = "No space left" in complaint or "quota" in complaint
        return faulty.calls, "disk_full" if full else "host_error"


class Layer:
    """A build that replaces an image."""

    BASE = oci.tar(*oci.busybox("seq"), oci.file("numbers", "old"))

    def attempt(self, mayfly, fault, nth):
        oci.stored(mayfly, "import", "base", "-", input=self.BASE)
        faulty = Faulty(mayfly, f"{mayfly.home}/images*", fault, nth)
        result = json.loads(faulty("image", "build", "base", "--from", "base", "--json", "--",
                                   "sh", "-c", "seq 60000 >/numbers").stdout)
        text = oci.outline(mayfly, oci.stored(mayfly, "list")[1])["numbers"]
        assert text == NUMBERS if result["ok"] else text in ("old", NUMBERS)
        return faulty.calls, None if result["ok"] else result["error"]["code"]


TREE = """mkdir -p out/sub; cd out; seq 60000 >big; printf new >sub/small; ln big twin
          ln -s ../big sub/link; truncate -s 64K hole"""
TREE_FILES = {"big": NUMBERS, "sub/small": "new", "twin": NUMBERS, "sub/link": "-> ../big",
              "hole": "\0" * 65536}

OUTPUTS = {
    "file": Output("seq 60000 >f", ["--out", "f:host/f"], {"f": "good"}, {"f": NUMBERS}),
    "folder": Output(TREE, ["--out", "out:host", "--overwrite"],
                     {"big": "good", "twin": "good", "mine": "good"},
                     {**TREE_FILES, "mine": "good"}),
    "new folder": Output(TREE, ["--out", "out:host/a/b"], {},
                         {f"a/b/{path}": text for path, text in TREE_FILES.items()}),
    "changes": Output(TREE, ["--changes", "out:host/r", "--overwrite"],
                      {"r/changes.json": "good", "r/files/big": "good"},
                      {"r/changes.json": "the list",
                       **{f"r/files/{path}": text for path, text in TREE_FILES.items()}}),
    "stdout": Stdout(),
    "stdout pipe": Stdout(is_pipe=True),
    "document": Stdout("--json"),
    "layer": Layer(),
}


def check(output, mayfly, fault, nth):
    """Returns how the run ended."""
    calls, code = output.attempt(mayfly, fault, nth)
    if not any(call.faulted for call in calls):
        assert code is None
        return "not reached"
    if code and fault in FULL_DISK:
        assert code == "disk_full", (fault, nth, calls)
    return code or "ok"


@pytest.mark.once
@pytest.mark.parametrize("name, fault, nth, ending", [
    ("file", "torn", 2, "disk_full"),
    ("folder", "eio", 3, "write_failed"),
    ("stdout", "enospc", 1, "disk_full"),
])
def test_a_failed_write_is_reported_and_destroys_nothing(mayfly, name, fault, nth, ending):
    assert check(OUTPUTS[name], mayfly, fault, nth) == ending


@pytest.mark.long
@pytest.mark.once
@pytest.mark.parametrize("name", OUTPUTS)
def test_every_write_fails_in_every_way(fresh_mayfly, name):
    calls, code = OUTPUTS[name].attempt(fresh_mayfly, "enospc", 0)
    assert calls and code is None
    endings = collections.Counter(
        check(OUTPUTS[name], fresh_mayfly, fault, nth)
        for nth, call in enumerate(calls, 1) for fault in WRITE_FAULTS
        if "write" in call.name or fault not in ("short", "torn"))
    print(f"{name}: {len(calls)} calls, {dict(endings)}")
    assert endings["disk_full"]
