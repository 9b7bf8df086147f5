"""Folders to copy, and a way to compare them."""

import os
import stat


def make_project(root):
    """All that an ordinary project folder holds, and some of what an unusual one does."""
    deep = root.joinpath(*["level"] * 40)
    for folder in [deep, root / "empty", root / ".git/refs", root / "src", root / "src.d"]:
        folder.mkdir(parents=True)
    names = ["with space", "-dash", "new\nline", "quote'\"\\", "a:b", "*?[", "é€😀", "e\u0301",
             ".hidden", "..dots", ".wh.x", "README", "readme", "n" * 255, os.fsdecode(b"caf\xe9")]
    for name in [*names, ".git/HEAD", "src/main.c", "src.d/x", deep / "leaf"]:
        (root / name).write_bytes(os.fsencode(name))
    (root / "blank").touch()
    with open(root / "sparse", "wb") as sparse:
        sparse.seek(1 << 20)
        sparse.write(b"middle")
        sparse.truncate(3 << 20)
    for name, target in [("relative", "src/main.c"), ("absolute", "/usr/bin/python3"),
                         ("dangling", "nowhere"), ("loop", "loop"), ("src/up", "..")]:
        (root / name).symlink_to(target)
    os.link(root / "src/main.c", root / "twin.c")
    os.utime(root / "README", ns=(0, 1234567890123456789))
    os.utime(root / "readme", (0, 0))
    for name, mode in [("README", 0o444), ("-dash", 0o755), (".hidden", 0o600), ("src.d", 0o555)]:
        (root / name).chmod(mode)


def describe(root):
    """Each path under `root`, with its kind, mode, time, content, and count of names."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in [".", *folders, *files]):
            info = os.lstat(path)
            content = None
            if stat.S_ISLNK(info.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(info.st_mode):
                with open(path, "rb") as file:
                    content = (file.read(), info.st_nlink)
            found[os.path.relpath(path, root)] = (info.st_mode, info.st_mtime_ns, content)
    return found


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def read_files(root):
    """The text of each regular file under `root`."""
    return {str(path.relative_to(root)): path.read_text()
            for path in root.rglob("*") if path.is_file() and not path.is_symlink()}


def skipped(result):
    """The reason for each path that a result's copies left out."""
    return {each["path"]: each["reason"] for each in result["skipped"]}
