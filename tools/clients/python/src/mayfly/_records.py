"""The API's documents. Fields have the names in openapi.json, and times are RFC 3339 text."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Json = dict[str, Any]
Record = TypeVar("Record", bound="DataclassInstance")


def load(kind: type[Record], document: Json, /, **given: Any) -> Record:
    """Ignores members that a newer server has added. Those that are missing become None."""
    return kind(**{each.name: document.get(each.name) for each in fields(kind)} | given)


def exact_bytes(document: Json, name: str) -> bytes:
    """A member that is also sent in base64 if it is not UTF-8."""
    encoded = document.get(name + "_base64")
    return base64.b64decode(encoded) if encoded else str(document.get(name, "")).encode()


@dataclass(frozen=True)
class Denial:
    """Something that the policy refused. `rule` refused it, or is the key that lacked a rule."""

    kind: str
    target: str
    reason: str
    rule: str | None


@dataclass(frozen=True)
class Usage:
    start_ms: float | None
    wall_ms: float
    cpu_ms: float
    max_memory_bytes: int
    oom_kills: int


@dataclass(frozen=True)
class File:
    """A file that came back. The guest chose its path, so write it with Result.save()."""

    path: str
    data: bytes = field(repr=False)
    executable: bool


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class Saved:
    """The files that were written on this machine, and what was left out."""

    paths: list[Path]
    skipped: list[Skipped]


@dataclass(frozen=True)
class Output:
    """A piece of a command's output. `text` has U+FFFD where `data` is not UTF-8."""

    stream: Literal["stdout", "stderr"]
    text: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Logs:
    stdout: str
    stderr: str
    stdout_truncated: bool
    stderr_truncated: bool


@dataclass(frozen=True)
class RunInfo:
    id: str
    state: Literal["queued", "awaiting_approval", "running", "finished"]
    created: str
    tool: str | None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    input_schema: Any
    output_schema: Any
    accepts: list[str]
    requires: list[str]
    returns: list[str]
    approval: bool


@dataclass(frozen=True)
class Approval:
    """A call that waits for an answer. `input` is the exact text that it would get."""

    id: str
    tool: str | None
    task: str | None
    command: list[str]
    input: str
    files: list[Json]
    caller: Json
    rule: str
    reason: str
    asked: str
    expires: str


@dataclass(frozen=True)
class SandboxInfo:
    """A sandbox, or a snapshot of the sandbox `source`."""

    id: str
    name: str | None
    state: Literal["starting", "running", "paused", "snapshot"]
    image: str
    key: str | None
    task: str | None
    created: str
    expires: str | None
    engine: str
    memory: int
    disk: int
    cpus: int
    workdir: str
    labels: dict[str, str]
    source: str | None
    saved: Json | None


@dataclass(frozen=True)
class Port:
    """`link` holds the token, for a browser. A server on a Unix socket gives no addresses."""

    port: int
    public: bool
    host: str | None
    url: str | None
    link: str | None = field(repr=False)
    token: str = field(repr=False)


@dataclass(frozen=True)
class Volume:
    id: str
    name: str
    size: int
    used: int
    created: str
    state: Literal["free", "in_use", "unreadable"]


@dataclass(frozen=True)
class AuditPage:
    """While `more` is true, pass `next` as the cursor. After that it gives later records."""

    records: list[Json]
    more: bool
    next: str
