"""Files on this machine: reading those that are sent, and writing those that come back."""

from __future__ import annotations

import base64
import contextlib
import errno
import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

from ._errors import BadRequest, TooLarge, UnsafePath
from ._options import Files, HostPath
from ._records import File, Json, Saved, Skipped

# No server takes a larger request.
SENT_MAX = 1 << 30


@dataclass(frozen=True)
class Entry:
    """A file, folder or link to send. `path` is its place in the copy."""

    path: str
    source: Path
    info: os.stat_result

    @property
    def is_executable(self) -> bool:
        return bool(self.info.st_mode & stat.S_IXUSR)

    def encode(self) -> Json:
        if stat.S_ISDIR(self.info.st_mode):
            return {"path": self.path, "folder": True}
        if stat.S_ISLNK(self.info.st_mode):
            return {"path": self.path, "link": os.readlink(self.source)}
        return inline(self.path, self.source.read_bytes()) | {"executable": self.is_executable}


def inline(path: str, content: str | bytes) -> Json:
    data = content.encode() if isinstance(content, str) else content
    return {"path": path, "content_base64": base64.b64encode(data).decode()}


def is_excluded(path: str, is_folder: bool, patterns: Sequence[str]) -> bool:
    """The rule of `mayfly run --exclude`."""
    for pattern in patterns:
        glob = pattern.removesuffix("/")
        if glob != pattern and not is_folder:
            continue
        subject = path if "/" in glob else path.rpartition("/")[2]
        glob = re.sub(r"^\.?/", "", glob).replace("[^", "[!")
        if fnmatchcase(subject, glob) or fnmatchcase(subject, glob.removeprefix("**/")):
            return True
    return False


def walk(folder: Path, exclude: Sequence[str], prefix: str = "") -> Iterator[Entry]:
    """Follows no link, and leaves out devices, sockets and FIFOs."""
    if isinstance(exclude, str):
        raise TypeError("exclude is a list of patterns")
    for source in sorted(folder.iterdir()):
        path, info = prefix + source.name, source.lstat()
        kind = stat.S_IFMT(info.st_mode)
        if (kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
                or is_excluded(path, kind == stat.S_IFDIR, exclude)):
            continue
        if any("\ud800" <= character <= "\udfff" for character in path):
            raise BadRequest(f"cannot send {str(source)!r}, whose name is not UTF-8")
        yield Entry(path, source, info)
        if kind == stat.S_IFDIR:
            yield from walk(source, exclude, path + "/")


def base_name(path: HostPath) -> str:
    return os.path.basename(os.path.abspath(path))


def encode_files(files: Files, exclude: Sequence[str]) -> list[Json]:
    """A request's "files"."""
    if isinstance(files, (str, os.PathLike)):
        raise TypeError("files is a list of paths, or a dict of contents by path")
    pairs = (files.items() if isinstance(files, Mapping)
             else [(base_name(path), Path(path)) for path in files])
    items, size = [], 0
    for path, content in pairs:
        if not isinstance(content, os.PathLike):
            items.append(inline(path, content))
            continue
        source = Path(content)
        is_folder = source.is_dir()
        entries = list(walk(source, exclude)) if is_folder else [Entry(path, source, source.stat())]
        size += sum(entry.info.st_size for entry in entries)
        if size > SENT_MAX:
            raise TooLarge("the files are over 1G, too much for one request: use Sandbox.upload()")
        encoded = [entry.encode() for entry in entries]
        items.append({"path": path, "entries": encoded} if is_folder else encoded[0])
    return items


@contextlib.contextmanager
def replacing(path: HostPath, folder: int | None = None, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. A link there is not followed."""
    draft = os.path.join(os.path.dirname(path), f".mayfly-{secrets.token_hex(8)}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(draft, path, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(draft, dir_fd=folder)
        raise


def split(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def write_below(root: Path, parts: Sequence[str], file: File) -> None:
    """Opens each folder from the one above it, so that no link is followed on the way."""
    with contextlib.ExitStack() as stack:
        folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        for part in parts[:-1]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(part, dir_fd=folder)
            try:
                folder = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            except OSError as error:
                if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                    raise
                raise UnsafePath(f"cannot save {file.path!r} in {root}: {part!r} is a link, or is "
                                 "not a folder") from None
            stack.callback(os.close, folder)
        with replacing(parts[-1], folder, 0o777 if file.executable else 0o666) as output:
            output.write(file.data)


def save(folder: HostPath, files: Iterable[File], skipped: Iterable[Skipped],
         origin: str = "") -> Saved:
    """Each file's path must begin with `origin`, which `folder` stands for."""
    root, top = Path(folder), split(origin)
    places: dict[tuple[str, ...], File] = {}
    left_out = list(skipped)
    for number, file in enumerate(files):
        whole = split(file.path)
        parts = whole[len(top):]
        if whole[:len(top)] != top or not parts or ".." in parts or "\0" in file.path:
            raise UnsafePath(f"cannot save {file.path!r}, which would not be in {root}")
        # Git runs the programs that its config and hooks name.
        if any(part.lower() == ".git" for part in parts):
            left_out.append(Skipped(file.path, "git_data"))
            continue
        # A tool may hide its files' names, and they are then all "*".
        while tuple(parts) in places:
            parts[-1] += f".{number}"
        places[tuple(parts)] = file
    root.mkdir(parents=True, exist_ok=True)
    for place, file in places.items():
        write_below(root, place, file)
    return Saved([root.joinpath(*place) for place in places], left_out)
