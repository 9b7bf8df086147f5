"""Builds Dockerfiles on a tiny base image."""

import json

import oci
from oci import busybox, file, folder, symlink, tar
from trees import write_files

APPLETS = """cat chmod chown cp echo env grep id ln ls mkdir mkfifo mv rm rmdir sleep sort stat
             touch wget""".split()
BASE = tar(
    folder("bin"), *busybox(*APPLETS), folder("etc"), folder("tmp", 0o1777), folder("usr"),
    folder("usr/lib"), symlink("lib", "usr/lib"), folder("srv", 0o750, uid=7, gid=8),
    file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"),
    file("etc/group", "root:x:0:\napp:x:1001:\nstaff:x:50:app\n"))
# Emulated guests boot sooner with less.
SMALL = ("--memory", "256M", "--cpus", "1", "--disk", "1G")


class Project:
    """A context folder, and a store that has the image `base`."""

    def __init__(self, mayfly, name="context"):
        self.mayfly = mayfly
        self.path = mayfly.cwd / name
        self.path.mkdir()
        if "base" not in oci.names(mayfly):
            oci.stored(mayfly, "import", "base", "-", input=BASE)
        self.base = next(each for each in oci.stored(mayfly, "list") if each["name"] == "base")

    def write(self, files):
        write_files(self.path, files)

    def __call__(self, text, *args, name="built", size=SMALL, **options):
        """`mayfly image build`, as a CompletedProcess."""
        self.write({"Dockerfile": text})
        return self.mayfly("image", "build", name, *size, *args, self.path, **options)

    def attempt(self, text, *args, **options):
        done = self(text, "--json", *args, **options)
        assert done.stderr == ""
        return {**json.loads(done.stdout), "returncode": done.returncode}

    def build(self, text, *args, **options):
        result = self.attempt(text, *args, **options)
        assert result["ok"], (result["error"], (result["failed"] or {}).get("stdout"))
        return result

    def added(self, result):
        """What the image has that `base` has not, as oci.outline() gives it."""
        base = oci.outline(self.mayfly, self.base)
        return {path: text for path, text in oci.outline(self.mayfly, result["built"]).items()
                if base.get(path) != text}

    def owners(self, result):
        """{path: "UID:GID MODE"}."""
        return {path: f"{info.uid}:{info.gid} {info.mode:o}"
                for path, (info, _) in oci.members(self.mayfly, result["built"]).items()}

    def events(self, name):
        lines = self.mayfly("audit", "show", "--json").stdout.splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == name]


def outcomes(result, *instructions):
    """Those of the steps that begin with one of `instructions`."""
    return [step["outcome"] for step in result["steps"]
            if step["instruction"].startswith(instructions)]
