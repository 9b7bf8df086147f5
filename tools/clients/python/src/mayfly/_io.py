"""The only code that differs between the sync and async clients.

All the rest is written once, as coroutines over an IO. BlockingIO's methods block and never
suspend, so such a coroutine finishes in one step, with no event loop: see _blocking.py.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any, BinaryIO, Protocol, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread
import httpx

T = TypeVar("T")
PIECE_SIZE = 256 << 10

# Both use httpx's transports, and not its clients. So no redirect is followed, and no cookie,
# proxy variable or .netrc is read.


class IO(Protocol):
    async def send(self, request: httpx.Request) -> httpx.Response:
        """Returns once the head has come. The response must be released."""

    def read(self, response: httpx.Response) -> AsyncIterator[bytes]: ...

    async def release(self, response: httpx.Response) -> None: ...

    def body(self, file: BinaryIO) -> Iterable[bytes] | AsyncIterable[bytes]: ...

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """For work on this machine's files."""

    def shield(self) -> contextlib.AbstractContextManager[object]:
        """For cleaning up in a task that is being cancelled."""

    async def close(self) -> None: ...


class BlockingIO:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._pool = os.getpid(), httpx.HTTPTransport(**settings)

    async def send(self, request: httpx.Request) -> httpx.Response:
        # A forked child must not use its parent's connections.
        if self._pool[0] != os.getpid():
            self._pool = os.getpid(), httpx.HTTPTransport(**self._settings)
        return self._pool[1].handle_request(request)

    async def read(self, response: httpx.Response) -> AsyncIterator[bytes]:
        for piece in response.iter_raw():
            yield piece

    async def release(self, response: httpx.Response) -> None:
        response.close()

    def body(self, file: BinaryIO) -> Iterable[bytes]:
        while piece := file.read(PIECE_SIZE):
            yield piece

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def shield(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    async def close(self) -> None:
        self._pool[1].close()


class AsyncIO:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._pool: tuple[object, httpx.AsyncHTTPTransport] | None = None

    def _transport(self) -> httpx.AsyncHTTPTransport:
        """A connection belongs to one event loop, in one process."""
        owner, pool = (os.getpid(), anyio.lowlevel.current_token()), self._pool
        if not pool or pool[0] != owner:
            pool = self._pool = owner, httpx.AsyncHTTPTransport(**self._settings)
        return pool[1]

    async def send(self, request: httpx.Request) -> httpx.Response:
        return await self._transport().handle_async_request(request)

    def read(self, response: httpx.Response) -> AsyncIterator[bytes]:
        return response.aiter_raw()

    async def release(self, response: httpx.Response) -> None:
        with self.shield():
            await response.aclose()

    async def body(self, file: BinaryIO) -> AsyncIterable[bytes]:
        while piece := await anyio.to_thread.run_sync(file.read, PIECE_SIZE):
            yield piece

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work)

    def shield(self) -> contextlib.AbstractContextManager[object]:
        return anyio.CancelScope(shield=True)

    async def close(self) -> None:
        await self._transport().aclose()
