"""What the tests of installed copies share."""

import os
import re
import shutil
import subprocess

from harness import BUILD, PATIENCE, ROOT, Mayfly


def installation(folder, home, name, content):
    """A copy of mayfly in which one shipped file is replaced."""
    shipped = folder / "lib/mayfly"
    shipped.mkdir(parents=True)
    for file in (BUILD / "lib/mayfly").iterdir():
        if file.name != name:
            (shipped / file.name).symlink_to(file)
    (shipped / name).write_bytes(content)
    (shipped / name).chmod(0o644)
    return Mayfly(home, folder, shutil.copy(BUILD / "mayfly", folder))


def make(*args, cwd=ROOT, **options):
    """`make ARGS`, apart from any make that is running the tests."""
    env = {name: value for name, value in os.environ.items()
           if not name.startswith(("MAKE", "MFLAGS"))}
    options.setdefault("timeout", PATIENCE)
    return subprocess.run(["make", *map(str, args)], cwd=cwd, env=env, text=True,
                          stdin=subprocess.DEVNULL, capture_output=True, **options)


def succeeded(done):
    assert done.returncode == 0, (done.stdout[-3000:], done.stderr[-3000:])
    return done.stdout


def helps(mayfly, words=()):
    """The --help of every command and action, by its words."""
    text = succeeded(mayfly(*words, "--help"))
    found = {words: text}
    for name in re.findall(r"(?m)^  (\S+)", section(text, "Commands") + section(text, "Actions")):
        found |= helps(mayfly, (*words, name))
    return found


def section(text, title):
    match = re.search(rf"(?m)^{title}.*:\n((?:  .*\n)+)", text)
    return match[1] if match else ""


def options(text):
    return re.findall(r"(?m)^  (?:-\w, )?(--[a-z-]+)", section(text, "Options"))
