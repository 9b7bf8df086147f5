"""How a command or a tool's call ended."""

from __future__ import annotations

import base64
import os
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _files
from ._errors import CommandFailed, NotFound
from ._options import HostPath
from ._records import Denial, File, Json, Saved, Skipped, Usage, exact_bytes, load

STDERR_QUOTED = 1000


@dataclass(frozen=True)
class Result:
    """The result of `mayfly run --json`. `document` is all of it, but for the files' contents."""

    id: str
    ok: bool
    status: Literal["exited", "signaled", "timed_out", "out_of_memory", "spawn_failed", "allowed",
                    "denied", "invalid_input", "invalid_output", "cancelled", "error"]
    exit_code: int | None
    signal: int | None
    stdout: str
    stderr: str
    stdout_truncated: bool
    stderr_truncated: bool
    output: Any
    files: list[File]
    skipped: list[Skipped]
    denials: list[Denial]
    usage: Usage
    error: dict[str, str] | None
    document: Json = field(repr=False)

    @classmethod
    def parse(cls, document: Json) -> Result:
        files = [File(os.fsdecode(exact_bytes(each, "path")),
                      base64.b64decode(each.pop("content_base64")), each.get("executable", False))
                 for each in document["files"]]
        return load(cls, document, files=files, document=document,
                    usage=load(Usage, document["usage"]),
                    skipped=[load(Skipped, each) for each in document.get("skipped", [])],
                    denials=[load(Denial, each) for each in document["denials"]])

    @property
    def stdout_bytes(self) -> bytes:
        return exact_bytes(self.document, "stdout")

    @property
    def stderr_bytes(self) -> bytes:
        return exact_bytes(self.document, "stderr")

    def describe(self) -> str:
        """How it ended, in one line. The guest's text is escaped."""
        if self.error:
            return self.error["message"]
        ending = (f"exited with {self.exit_code}" if self.status == "exited"
                  else f"ended with the status {self.status}")
        quoted = f": {self.stderr[-STDERR_QUOTED:]!r}" if self.stderr else ""
        return f"the command {ending}{quoted}"

    def check(self) -> Result:
        """Raises CommandFailed unless it is `ok`."""
        if not self.ok:
            code = self.error["code"] if self.error else None
            raise CommandFailed(self.describe(), code, result=self, denials=self.denials)
        return self

    def read(self, path: str) -> bytes:
        """The content of one of `files`."""
        for file in self.files:
            if file.path == path:
                return file.data
        raise NotFound(f"{path!r} did not come back: is it in `collect`? ({self.describe()})")

    def save(self, folder: HostPath) -> Saved:
        """Writes `files` below `folder`, replacing files of the same names."""
        return _files.save(folder, self.files, self.skipped)
