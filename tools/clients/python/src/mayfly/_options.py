"""The options of requests. They are the API's fields, which docs/serve.md and docs/api.md list."""

from __future__ import annotations

import json
import os
import ssl
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypedDict

HostPath = str | os.PathLike[str]
Policy = HostPath | Mapping[str, Any]  # a file, or what it would hold
Command = Sequence[HostPath]
Duration = float | str | timedelta  # seconds, or such as "1h30m"
Size = int | str  # bytes, or such as "512M"
# Paths on this machine, which keep their base names. Or by path in the guest: text, bytes, or a
# pathlib.Path on this machine.
Files = Sequence[HostPath] | Mapping[str, str | bytes | os.PathLike[str]]


def _to_json(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"cannot send a {type(value).__name__} as JSON")


def encode(fields: Mapping[str, Any]) -> bytes:
    """One line of JSON."""
    return json.dumps(fields, default=_to_json, allow_nan=False).encode()


class ClientOptions(TypedDict, total=False):
    policy: Policy | None
    server_options: Sequence[str]
    allow: Sequence[str] | None
    secret: Sequence[str] | None
    approver_key: str | None
    node: str | None
    retries: int
    ssl_context: ssl.SSLContext | None
    proxy: str | None


class _Inputs(TypedDict, total=False):
    files: Files


class _Machine(TypedDict, total=False):
    memory: Size
    disk: Size
    cpus: int
    cpu_time: Duration
    allow: Sequence[str]
    secret: Sequence[str]
    engine: str
    cold: bool
    task: str
    labels: Mapping[str, str]


class _Environment(TypedDict, total=False):
    env: Mapping[str, str]
    workdir: str
    user: str
    exclude: Sequence[str]


class _Disks(TypedDict, total=False):
    image: str
    volumes: Sequence[str]


class _Process(TypedDict, total=False):
    timeout: Duration
    max_output: Size
    collect: Sequence[str]
    webhook: str
    idempotency_key: str


class CallOptions(_Inputs, _Machine, _Process, total=False):
    dry_run: bool


class _Command(_Inputs, _Environment, _Process, total=False):
    stdin: str | bytes
    tty: bool
    changes: str


class ExecOptions(_Command, total=False):
    detach: bool


class RunOptions(_Command, CallOptions, _Disks, total=False):
    pass


class SandboxOptions(_Inputs, _Machine, _Environment, _Disks, total=False):
    name: str
    lifetime: Duration
    idle: Duration
    snapshot: str  # the API's "from"
    disk_only: bool
    idempotency_key: str


class SandboxFilter(TypedDict, total=False):
    name: str
    state: str
    image: str
    key: str
    task: str
    source: str


class AuditFilter(TypedDict, total=False):
    id: str
    task: str
    tool: str
    key: str
    event: str
    status: str
    label: str
    since: str
    until: str
    limit: int
    cursor: str
    log: str
