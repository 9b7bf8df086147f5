"""Starting a command or a tool's call, and following it to its result."""

from __future__ import annotations

import base64
import contextlib
import inspect
import json
import math
import os
import re
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

from ._errors import ConnectionFailed, MayflyError, NotFound, refusal
from ._files import encode_files
from ._http import Connection, Request, escape, route
from ._options import Command
from ._records import Approval, Json, Logs, Output, exact_bytes, load
from ._result import Result

POLL_TIME = 30
POLL_GRACE = 60
POLL_INTERVAL_MIN = 0.25
CLEANUP_TIMEOUT = 40

# True allows the call, False denies it, and None leaves it for someone else to answer.
Approver = Callable[[Approval], "bool | None | Awaitable[bool | None]"]


def command_fields(command: Command) -> Json:
    if isinstance(command, (str, bytes)):
        raise TypeError('a command is a list, such as ["ls", "-l"] or ["sh", "-c", SCRIPT]')
    return {"command": [os.fspath(word) for word in command]}


async def prepare(connection: Connection, path: str, options: Mapping[str, Any],
                  is_stream: bool = False) -> Request:
    """The request for a run, a call, an exec or a new sandbox."""
    fields = dict(options)
    key = fields.pop("idempotency_key", None)
    if isinstance(fields.get("stdin"), (bytes, bytearray)):
        fields["stdin_base64"] = base64.b64encode(fields.pop("stdin")).decode()
    if fields.get("files") is not None:
        fields["files"] = await connection.io.offload(
            lambda: encode_files(options["files"], options.get("exclude") or ()))
    if is_stream:
        fields["stream"] = True
    # A key makes the server store the request. With a private server there is no network to fail.
    elif key is None and not connection.private:
        key = secrets.token_hex(16)
    headers = {} if key is None else {"Idempotency-Key": escape(key)}
    return Request("POST", path, json=fields, headers=headers, is_repeatable=key is not None)


async def list_approvals(connection: Connection) -> list[Approval]:
    answer = await connection.ask(Request("GET", route("approvals"), as_approver=True))
    return [load(Approval, each) for each in answer["approvals"]]


async def answer_approval(connection: Connection, id: str, allow: bool, reason: str | None) -> None:
    await connection.ask(Request("POST", route("approvals", id, "allow" if allow else "deny"),
                                 json={"reason": reason} if reason else {}, as_approver=True))


class AsyncRun:
    """A command or a call that the server has accepted. `state` is as it was last seen."""

    def __init__(self, connection: Connection, document: Json) -> None:
        self._connection = connection
        self._result: Result | None = None
        self.id: str = document.get("run") or document["id"]
        self._update(document)

    def __repr__(self) -> str:
        return f"<run {self.id} {self.state}>"

    def _update(self, document: Json) -> None:
        self.state: str = document.get("state", "finished")
        if "status" in document:
            self._result = Result.parse(document)

    async def _poll(self, seconds: float) -> None:
        began = time.monotonic()
        wait = f"{math.ceil(seconds * 1000)}ms" if seconds > 0 else None
        try:
            self._update(await self._connection.ask(Request(
                "GET", route("runs", self.id), {"wait": wait}, timeout=seconds + POLL_GRACE)))
        except MayflyError as error:
            error.run_id = self.id
            raise
        # A server that is stopping answers at once.
        rest = min(seconds, POLL_INTERVAL_MIN) - (time.monotonic() - began)
        if not self._result and rest > 0:
            await self._connection.io.sleep(rest)

    async def _consult(self, approver: Approver) -> None:
        for approval in await list_approvals(self._connection):
            if approval.id != self.id:
                continue
            verdict = approver(approval)
            if inspect.isawaitable(verdict):
                verdict = await verdict
            # Text such as "no" is true, and must not approve anything.
            if not isinstance(verdict, (bool, type(None))):
                raise TypeError("on_approval must return True, False or None")
            # Someone else may have answered, or the time run out. The result says which.
            with contextlib.suppress(NotFound):
                if verdict is not None:
                    await answer_approval(self._connection, self.id, verdict, None)

    async def wait(self, timeout: float | None = None,
                   on_approval: Approver | None = None) -> Result:
        """Its result. After `timeout` seconds this raises TimeoutError, and the run goes on."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._result:
            if on_approval and self.state == "awaiting_approval":
                await self._consult(on_approval)
                on_approval = None
            # The server does not end a poll when a queued run begins to await approval.
            longest = 1 if on_approval and self.state == "queued" else POLL_TIME
            await self._poll(max(0, min(longest, deadline - time.monotonic())))
            if not self._result and time.monotonic() >= deadline:
                raise TimeoutError(f"the run {self.id} is still {self.state}")
        return self._result

    async def cancel(self) -> None:
        """Ends it, unless it has finished."""
        if not self._result:
            await self._connection.ask(
                Request("POST", route("runs", self.id, "cancel"), is_repeatable=True))

    async def logs(self) -> Logs:
        """What it has written so far."""
        answer = await self._connection.ask(Request("GET", route("runs", self.id, "logs")))
        return load(Logs, answer)


async def start(connection: Connection, request: Request) -> AsyncRun:
    """If the caller is interrupted before the run's id has come, its key cancels it."""
    key = {"Idempotency-Key": request.headers.get("Idempotency-Key") or secrets.token_hex(16)}
    request.headers = {**request.headers, **key, "Prefer": "respond-async"}
    try:
        return AsyncRun(connection, await connection.ask(request))
    except BaseException as error:
        if not isinstance(error, Exception):
            # In a cluster, a command is on the node that its sandbox's id names.
            node = re.match("/v1/sandboxes/([a-z0-9]+)-", request.path)
            headers = key | ({"Mayfly-Node": node[1]} if node else {})
            await clean_up(connection, Request("POST", route("run", "cancel"), headers=headers))
        raise


async def clean_up(connection: Connection, request: Request) -> Json | None:
    """One brief attempt, which must not hide the exception that is on its way."""
    request.retries, request.timeout = 0, CLEANUP_TIMEOUT
    with connection.io.shield(), contextlib.suppress(MayflyError):
        return await connection.ask(request)
    return None


async def complete(connection: Connection, request: Request,
                   on_approval: Approver | None = None) -> Result:
    """Cancels the run if the caller is interrupted. Hanging up does that unless the run is stored,
    so one with an idempotency key is started asynchronously, which gives its id."""
    run = (await start(connection, request) if request.is_repeatable
           else AsyncRun(connection, await connection.ask(request)))
    try:
        return await run.wait(on_approval=on_approval)
    except BaseException as error:
        if not (isinstance(error, MayflyError) and error.run_id):
            await clean_up(connection, Request("POST", route("runs", run.id, "cancel")))
        raise


class AsyncStream:
    """Output as it comes. The request is sent when reading begins. Closing a command's stream
    early ends the command."""

    def __init__(self, connection: Connection, request: Callable[[], Awaitable[Request]]) -> None:
        self._result: Result | None = None
        self._outputs = self._read(connection, request)

    @property
    def result(self) -> Result:
        """The command's result, which repeats no output."""
        if not self._result:
            raise RuntimeError("only a command's stream that was read to its end has a result")
        return self._result

    async def _read(self, connection: Connection,
                    request: Callable[[], Awaitable[Request]]) -> AsyncGenerator[Output, None]:
        response = await connection.open(await request())
        partial = bytearray()
        try:
            # httpx's iter_lines() would also split at U+2028, which JSON does not escape.
            async for piece in connection.pieces(response):
                partial += piece
                if b"\n" not in piece:
                    continue
                *lines, partial = partial.split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    if event["event"] in ("stdout", "stderr"):
                        yield Output(event["event"], event["data"], exact_bytes(event, "data"))
                    elif event["event"] in ("result", "end"):
                        self._finish(event.get("result"))
                        return
        finally:
            await connection.io.release(response)
        raise ConnectionFailed("the stream was cut short", "interrupted")

    def _finish(self, document: Json | None) -> None:
        self._result = Result.parse(document) if document else None
        if document and document["status"] == "denied":
            raise refusal(403, document, self._result)

    async def close(self) -> None:
        await self._outputs.aclose()

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Output:
        return await self._outputs.__anext__()

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
