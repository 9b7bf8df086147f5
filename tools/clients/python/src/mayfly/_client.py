"""The async client and its sandboxes. The sync ones in _blocking.py run this same code."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import ssl
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import quote

import httpx

from . import _private, _runs, _transfer
from ._errors import BadRequest, Busy, MayflyError, NotFound, ServerError
from ._files import base_name
from ._http import Connection, Request, route
from ._io import IO, AsyncIO
from ._options import (
    AuditFilter, CallOptions, Command, Duration, ExecOptions, HostPath, Policy, RunOptions,
    SandboxFilter, SandboxOptions, Size,
)
from ._records import (
    Approval, AuditPage, Json, Logs, Port, RunInfo, SandboxInfo, Saved, Tool, Volume, load,
)
from ._result import Result
from ._runs import Approver, AsyncRun, AsyncStream, command_fields

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

PORT_ANSWER_MAX = 256 << 20
NO_INPUT: Any = {}


class AsyncClient:
    """A server's API.

    With no `url` it uses $MAYFLY_URL. Without that, or with a `policy` or `server_options`, it
    starts a private server, which ends with close() or with the program.

    `key` defaults to $MAYFLY_API_KEY, and `approver_key` answers approvals. `allow` and `secret`
    are the egress of each run and sandbox that names none. `node` picks one of a cluster's.
    """

    def __init__(self, url: str | None = None, key: str | None = None, *,
                 policy: Policy | None = None, server_options: Sequence[str] = (),
                 allow: Sequence[str] | None = None, secret: Sequence[str] | None = None,
                 approver_key: str | None = None, node: str | None = None, retries: int = 5,
                 ssl_context: ssl.SSLContext | None = None, proxy: str | None = None) -> None:
        wants_private = policy is not None or bool(server_options)
        if url is None and not wants_private:
            url = os.environ.get("MAYFLY_URL") or None
        if url is not None and wants_private:
            raise ValueError("policy and server_options are for a private server, which has no url")
        if url is None and (key, approver_key, node, proxy) != (None,) * 4:
            raise ValueError("a key, a node or a proxy needs a server's url, or MAYFLY_URL")
        if key is None:
            key = os.environ.get("MAYFLY_API_KEY") or None
        server = self._start_server(policy, server_options) if url is None else url
        self._connection = Connection(self._make_io, server, key, approver_key, node, retries,
                                      ssl_context, proxy)
        self._egress = {name: hosts for name, hosts in (("allow", allow), ("secret", secret))
                        if hosts is not None}
        self._task: Json = {}
        self._is_view = False

    def _make_io(self, settings: dict[str, Any]) -> IO:
        return AsyncIO(settings)

    def _start_server(self, policy: Policy | None,
                      options: Sequence[str]) -> _private.PrivateServer:
        return _private.PrivateServer(policy, options)

    def __repr__(self) -> str:
        return f"<mayfly client of {self._connection.url}>"

    async def close(self) -> None:
        """Also ends a private server, with its sandboxes."""
        if self._is_view:
            return
        with self._connection.io.shield():
            await self._connection.io.close()
            if self._connection.private:
                await self._connection.io.offload(self._connection.private.stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def task(self, id: str) -> Self:
        """A view of this client in which all work, and all that is listed, belongs to one task."""
        if not id:
            raise ValueError("a task's id cannot be empty")
        view = copy.copy(self)
        view._task, view._is_view = self._in_task({"task": id}), True
        return view

    def _in_task(self, options: Mapping[str, Any]) -> Json:
        if self._task and options.get("task") not in (None, self._task["task"]):
            raise ValueError(f"this client is for the task {self._task['task']!r}")
        return dict(options) | self._task

    async def _ask(self, method: str, *parts: object, json: Json | None = None,
                   query: Mapping[str, object] | None = None) -> Json:
        return await self._connection.ask(Request(method, route(*parts), query or {}, json))

    # Runs and tools

    async def _run_request(self, command: Command, options: RunOptions,
                           is_stream: bool = False) -> Request:
        fields = self._egress | self._in_task(options) | command_fields(command)
        return await _runs.prepare(self._connection, route("run"), fields, is_stream)

    async def _call_request(self, tool: str, input: Any, options: CallOptions) -> Request:
        fields = self._in_task(options) | {"input": input}
        return await _runs.prepare(self._connection, route("tools", tool), fields)

    async def run(self, command: Command, *, on_approval: Approver | None = None,
                  **options: Unpack[RunOptions]) -> Result:
        """Runs a command in a new VM. If the command fails, the result says so: see check()."""
        request = await self._run_request(command, options)
        return await _runs.complete(self._connection, request, on_approval)

    async def start(self, command: Command, **options: Unpack[RunOptions]) -> AsyncRun:
        """As run(), but returns once the server has accepted it."""
        return await _runs.start(self._connection, await self._run_request(command, options))

    def stream(self, command: Command, **options: Unpack[RunOptions]) -> AsyncStream:
        """As run(), with the output as it comes."""
        return AsyncStream(self._connection, lambda: self._run_request(command, options, True))

    async def call(self, tool: str, input: Any = NO_INPUT, *, on_approval: Approver | None = None,
                   **options: Unpack[CallOptions]) -> Result:
        """Calls one of the policy's tools, and waits for any approval. Raises ToolFailed unless
        the result is `ok`."""
        request = await self._call_request(tool, input, options)
        return await _runs.complete(self._connection, request, on_approval)

    async def start_call(self, tool: str, input: Any = NO_INPUT,
                         **options: Unpack[CallOptions]) -> AsyncRun:
        """As call(), but returns once the server has accepted it."""
        return await _runs.start(self._connection, await self._call_request(tool, input, options))

    async def tools(self) -> list[Tool]:
        return [load(Tool, each) for each in (await self._ask("GET", "tools"))["tools"]]

    async def runs(self) -> list[RunInfo]:
        """This key's unfinished and stored runs, of every task."""
        return [load(RunInfo, each) for each in (await self._ask("GET", "runs"))["runs"]]

    async def get_run(self, id: str) -> AsyncRun:
        """A stored run. If it was refused, this raises that."""
        return AsyncRun(self._connection, await self._ask("GET", "runs", id))

    async def approvals(self) -> list[Approval]:
        """The calls that wait for an answer."""
        return [each for each in await _runs.list_approvals(self._connection)
                if not self._task or each.task == self._task["task"]]

    async def approve(self, id: str, reason: str | None = None) -> None:
        await _runs.answer_approval(self._connection, id, True, reason)

    async def deny(self, id: str, reason: str | None = None) -> None:
        await _runs.answer_approval(self._connection, id, False, reason)

    # Sandboxes and snapshots

    def sandbox(self, **options: Unpack[SandboxOptions]) -> AsyncSandbox:
        """A new sandbox, for `await` or `async with`."""
        return AsyncSandbox(client=self, **options)

    async def get_sandbox(self, id: str) -> AsyncSandbox:
        """One that exists, by its id or name."""
        return AsyncSandbox(client=self)._update(await self._ask("GET", "sandboxes", id))

    async def sandboxes(self, **filters: Unpack[SandboxFilter]) -> list[SandboxInfo]:
        answer = await self._ask("GET", "sandboxes", query=self._in_task(filters))
        return [load(SandboxInfo, each) for each in answer["sandboxes"]]

    async def snapshots(self, **filters: Unpack[SandboxFilter]) -> list[SandboxInfo]:
        answer = await self._ask("GET", "snapshots", query=self._in_task(filters))
        return [load(SandboxInfo, each) for each in answer["snapshots"]]

    async def remove_snapshot(self, id: str) -> None:
        await self._ask("DELETE", "snapshots", id)

    # Volumes

    async def create_volume(self, name: str, size: Size | None = None) -> Volume:
        return load(Volume, await self._ask("POST", "volumes", json={"name": name, "size": size}))

    async def volumes(self) -> list[Volume]:
        return [load(Volume, each) for each in (await self._ask("GET", "volumes"))["volumes"]]

    async def remove_volume(self, name: str) -> None:
        await self._ask("DELETE", "volumes", name)

    async def export_volume(self, name: str, archive: HostPath) -> None:
        """Writes its files to a tar archive, which a guest made: unpack that with care."""
        response = await self._connection.open(Request("GET", route("volumes", name, "export")))
        await self._connection.save(response, Path(archive))

    async def import_volume(self, name: str, archive: HostPath, overwrite: bool = False) -> Volume:
        with open(archive, "rb") as file:
            return load(Volume, await self._connection.ask(Request(
                "POST", route("volumes", name, "import"), {"overwrite": str(overwrite).lower()},
                content=file)))

    # The audit log

    async def audit_page(self, **filters: Unpack[AuditFilter]) -> AuditPage:
        return load(AuditPage, await self._ask("GET", "audit", query=self._in_task(filters)))

    async def audit(self, **filters: Unpack[AuditFilter]) -> AsyncIterator[Json]:
        """The records of all pages, oldest first."""
        while True:
            page = await self.audit_page(**filters)
            for record in page.records:
                yield record
            if not page.more:
                return
            filters["cursor"] = page.next


class DefaultClient(AsyncClient):
    """What is used when no client is given. All of these share one private server."""

    def _start_server(self, policy: Policy | None,
                      options: Sequence[str]) -> _private.PrivateServer:
        return _private.shared.get()

    @classmethod
    def get(cls) -> AsyncClient:
        url = os.environ.get("MAYFLY_URL") or _private.shared.get().url
        kind: Callable[[], AsyncClient] = cls
        return _default(kind, url, os.environ.get("MAYFLY_API_KEY"))


@functools.lru_cache(maxsize=2)
def _default(kind: Callable[[], AsyncClient], *settings: str | None) -> AsyncClient:
    """Keeps a sync and an async client, with their connections, until their settings change."""
    return kind()


class AsyncSandbox:
    """A VM that takes many commands. `await` starts it. So does `async with`, which then kills it.

    `info` is as it was last seen: see refresh().
    """

    def __init__(self, *, client: AsyncClient | None = None,
                 **options: Unpack[SandboxOptions]) -> None:
        self._client = client or DefaultClient.get()
        self._connection = self._client._connection
        self._options = options
        self._info: SandboxInfo | None = None

    def __repr__(self) -> str:
        return f"<sandbox {self.id} {self.info.state}>" if self._info else "<sandbox, not started>"

    @property
    def info(self) -> SandboxInfo:
        if not self._info:
            raise RuntimeError("the sandbox has not started: use `await` or `async with`")
        return self._info

    @property
    def id(self) -> str:
        return self.info.id

    def _update(self, document: Json) -> Self:
        self._info = load(SandboxInfo, document)
        return self

    async def _start(self) -> Self:
        if self._info:
            return self
        fields = self._client._egress | self._client._in_task(self._options)
        if "snapshot" in fields:
            fields["from"] = fields.pop("snapshot")
        request = await _runs.prepare(self._connection, route("sandboxes"), fields)
        try:
            return self._update(await self._connection.ask(request))
        except BaseException as error:
            # The server keeps it for a retry, which is the only way to learn its id.
            if request.is_repeatable and not isinstance(error, Exception):
                if made := await _runs.clean_up(self._connection, request):
                    await _runs.clean_up(self._connection,
                                         Request("DELETE", route("sandboxes", made["id"])))
            raise

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    async def __aenter__(self) -> Self:
        self._entered_by = os.getpid()
        return await self._start()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # A forked child that exits leaves its parent's `with` too.
        if self._entered_by != os.getpid():
            return
        with self._connection.io.shield():
            try:
                await self.kill()
            except MayflyError:
                if not error:
                    raise

    def _route(self, *parts: object) -> str:
        return route("sandboxes", self.id, *parts)

    async def _post(self, action: str, is_repeatable: bool = True, **fields: object) -> Json:
        return await self._connection.ask(
            Request("POST", self._route(action), json=fields, is_repeatable=is_repeatable))

    async def refresh(self) -> SandboxInfo:
        return self._update(await self._connection.ask(Request("GET", self._route()))).info

    async def kill(self) -> None:
        """Destroys it, unless it has gone already."""
        with contextlib.suppress(NotFound):
            await self._connection.ask(Request("DELETE", self._route(), is_repeatable=True))

    # Commands

    async def _exec_request(self, command: Command, options: ExecOptions,
                            is_stream: bool = False) -> Request:
        fields = dict(options) | command_fields(command)
        return await _runs.prepare(self._connection, self._route("exec"), fields, is_stream)

    async def exec(self, command: Command, **options: Unpack[ExecOptions]) -> Result:
        """Runs a command. With `detach` it returns at once, and the output goes to logs()."""
        return await _runs.complete(self._connection, await self._exec_request(command, options))

    async def start(self, command: Command, **options: Unpack[ExecOptions]) -> AsyncRun:
        """As exec(), but returns once the server has accepted it."""
        return await _runs.start(self._connection, await self._exec_request(command, options))

    def stream(self, command: Command, **options: Unpack[ExecOptions]) -> AsyncStream:
        """As exec(), with the output as it comes."""
        return AsyncStream(self._connection, lambda: self._exec_request(command, options, True))

    async def logs(self) -> Logs:
        """What its background commands have written."""
        return load(Logs, await self._connection.ask(Request("GET", self._route("logs"))))

    def follow_logs(self) -> AsyncStream:
        """The same, as it comes, until the sandbox ends or pauses."""
        async def request() -> Request:
            return Request("GET", self._route("logs"), {"follow": "true"})

        return AsyncStream(self._connection, request)

    # Files

    async def write(self, path: str, content: str | bytes | BinaryIO,
                    user: str | None = None) -> None:
        """Writes a file, and makes its folders."""
        data = (content.encode() if isinstance(content, str)
                else bytes(content) if isinstance(content, (bytearray, memoryview)) else content)
        if not isinstance(data, bytes) and not hasattr(data, "read"):
            raise TypeError("content is text, bytes or an open file: for a path, use upload()")
        await self._connection.ask(_transfer.file_request("PUT", self.id, path, user, data))

    async def read(self, path: str, user: str | None = None) -> bytes:
        response = await self._connection.open(_transfer.file_request("GET", self.id, path, user))
        return await self._connection.read_all(response)

    async def read_text(self, path: str, user: str | None = None) -> str:
        return (await self.read(path, user)).decode()

    async def upload(self, source: HostPath, path: str | None = None,
                     exclude: Sequence[str] = ()) -> None:
        """Copies a file or a folder of this machine to `path`, which is its base name by default.
        Folders merge."""
        await _transfer.upload(self._connection, self.id, Path(source), path or base_name(source),
                               exclude)

    async def download(self, path: str, target: HostPath, exclude: Sequence[str] = ()) -> Saved:
        """Copies a file, or a folder's files, to `target` on this machine."""
        return await _transfer.download(self._connection, self.id, path, Path(target), exclude)

    # The network

    async def allow(self, hosts: Sequence[str]) -> None:
        """Replaces the hosts that it may reach. An empty list closes its network."""
        self._update(await self._post("allow", allow=hosts))

    async def port(self, port: int) -> Port:
        return load(Port, await self._connection.ask(Request("GET", self._route("ports", port))))

    async def request(self, port: int, path: str = "/", *, method: str = "GET",
                      headers: Mapping[str, str] | None = None, content: bytes | None = None,
                      json: Any = None, timeout: float = 60) -> httpx.Response:
        """An HTTP request to a server in the sandbox. It is 502 while nothing listens."""
        if not path.startswith("/"):
            raise BadRequest("the path must begin with /")
        token = (await self.port(port)).token
        sent = {**(headers or {}), "E2b-Sandbox-Id": self.id, "E2b-Sandbox-Port": str(port),
                "E2B-Traffic-Access-Token": token}
        answer = await self._connection.send_once(Request(
            method, quote(path, safe="/?&=%+:@!$'()*,;"), json=json, content=content, headers=sent,
            timeout=timeout))
        # The body is not decompressed, since the guest could make it any size.
        response = httpx.Response(
            answer.status_code, content=await self._connection.read_all(answer, PORT_ANSWER_MAX),
            request=httpx.Request(method, f"http://localhost:{port}{path}"))
        response.headers = answer.headers
        return response

    # Time and saved state

    async def extend(self, lifetime: Duration) -> None:
        """It then expires that long from now."""
        self._update(await self._post("extend", lifetime=lifetime))

    async def pause(self, disk_only: bool = False) -> None:
        self._update(await self._post("pause", disk_only=disk_only))

    async def resume(self, lifetime: Duration | None = None, disk_only: bool = False) -> None:
        self._update(await self._post("resume", lifetime=lifetime, disk_only=disk_only))

    async def fork(self, count: int = 1, lifetime: Duration | None = None,
                   disk_only: bool = False) -> list[AsyncSandbox]:
        """Starts copies of it. If any cannot start, none is left."""
        answer = await self._post("fork", False, count=count, lifetime=lifetime,
                                  disk_only=disk_only)
        forks = [AsyncSandbox(client=self._client)._update(each) for each in answer["sandboxes"]]
        if not answer["errors"]:
            return forks
        for fork in forks:
            await fork.kill()
        error = answer["errors"][0]
        kind = Busy if error["code"] in ("quota_exceeded", "overloaded") else ServerError
        raise kind(f"only {len(forks)} of {count} forks could start: {error['message']}",
                   error["code"])

    async def snapshot(self, name: str | None = None, disk_only: bool = False) -> SandboxInfo:
        """Saves a copy of it, from which `snapshot=` starts new sandboxes."""
        answer = await self._post("snapshots", False, name=name, disk_only=disk_only)
        return load(SandboxInfo, answer)
