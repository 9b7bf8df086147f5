"""Copies of files and folders, to and from a sandbox that is running."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from . import _files
from ._errors import BadRequest, NotFound, ServerError, TooLarge
from ._http import Connection, Request, route
from ._records import Json, Saved
from ._result import Result
from ._runs import complete, prepare

# A folder is sent in requests of about this size, and a larger file in a stream of its own.
BATCH_SIZE = 4 << 20
ENTRY_COST = 512


def file_request(method: str, id: str, path: str, user: str | None = None,
                 content: bytes | BinaryIO | None = None) -> Request:
    return Request(method, route("sandboxes", id, "files"), {"path": path, "user": user},
                   content=content, is_repeatable=True)


async def _copy(connection: Connection, id: str, fields: Json, files: list[Json]) -> Result:
    """An exec with no command."""
    request = await prepare(connection, route("sandboxes", id, "exec"), fields)
    request.json = fields | {"files": files}
    result = await complete(connection, request)
    if result.error:
        code = result.error["code"]
        kinds = {"output_missing": NotFound, "too_large": TooLarge, "bad_path": BadRequest}
        raise kinds.get(code, ServerError)(result.describe(), code, result=result)
    return result


def _is_large(entry: _files.Entry) -> bool:
    return stat.S_ISREG(entry.info.st_mode) and entry.info.st_size > BATCH_SIZE


def _batches(entries: Sequence[_files.Entry]) -> Iterator[list[Json]]:
    """All but the large files."""
    batch: list[Json] = []
    size = 0
    for entry in itertools.filterfalse(_is_large, entries):
        batch.append(entry.encode())
        size += ENTRY_COST + entry.info.st_size
        if size > BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch or not entries:
        yield batch


async def upload(connection: Connection, id: str, source: Path, path: str,
                 exclude: Sequence[str]) -> None:
    is_folder = source.is_dir()
    entries = (await connection.io.offload(lambda: list(_files.walk(source, exclude))) if is_folder
               else [_files.Entry(path, source, source.stat())])
    batches = _batches(entries)
    while (batch := await connection.io.offload(lambda: next(batches, None))) is not None:
        await _copy(connection, id, {}, [{"path": path, "entries": batch}] if is_folder else batch)
    for entry in filter(_is_large, entries):
        with entry.source.open("rb") as file:
            place = posixpath.join(path, entry.path) if is_folder else path
            request = file_request("PUT", id, place, content=file)
            request.query = {**request.query, "executable": str(entry.is_executable).lower()}
            await connection.ask(request)


async def download(connection: Connection, id: str, path: str, target: Path,
                   exclude: Sequence[str]) -> Saved:
    # The server refuses to read a folder as a file.
    with contextlib.suppress(BadRequest):
        response = await connection.open(file_request("GET", id, path))
        place = target / posixpath.basename(path) if target.is_dir() else target
        await connection.save(response, place)
        return Saved([place], [])
    result = await _copy(connection, id, {"collect": [path], "exclude": exclude}, [])
    return await connection.io.offload(
        lambda: _files.save(target, result.files, result.skipped, origin=path))
