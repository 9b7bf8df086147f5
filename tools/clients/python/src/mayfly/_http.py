"""Requests to one server: addresses, keys, retries and errors."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import re
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import httpx

from ._errors import BadRequest, Busy, ConnectionFailed, MayflyError, ServerError, TooLarge, refusal
from ._files import replacing
from ._io import IO
from ._options import encode
from ._private import PrivateServer
from ._records import Json
from ._result import Result

CONNECT_TIMEOUT = 30
# A server elsewhere that is silent for this long is taken to have gone. It may queue a request for
# 5 minutes, and then pull an image.
SILENCE_MAX = 900
BACKOFF_FIRST, BACKOFF_MAX = 0.5, 8
HELD_MAX = 2 << 30
PROXY_FAILURES = (502, 503, 504)
UNSENT = (httpx.ConnectError, httpx.ConnectTimeout)


def escape(text: object) -> str:
    return quote(str(text), safe="", errors="surrogateescape")


def route(*parts: object) -> str:
    """The server decodes a path before it routes it, so an escaped slash would still be one."""
    for part in map(str, parts):
        if part in ("", ".", "..") or "/" in part:
            raise BadRequest(f"{part!r} cannot be a name or an id", "bad_request")
    return "/v1/" + "/".join(map(escape, parts))


def _bearer(key: str | None) -> dict[str, str]:
    """Checked here, since httpx would quote a bad header in its error."""
    if key is None:
        return {}
    key = key.strip("\ufeff \t\r\n")
    if not re.fullmatch("[ -~]+", key):
        raise ValueError("the API key is empty, or has a character that no key has")
    return {"Authorization": "Bearer " + key}


def _failure_code(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(error, UNSENT):
        return "interrupted"
    return "bad_certificate" if cause else "unreachable"


@dataclass
class Request:
    method: str
    path: str
    query: Mapping[str, object] = field(default_factory=dict)
    json: Json | None = None
    content: bytes | BinaryIO | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Sending it twice does no harm. That is always so for GET.
    is_repeatable: bool = False
    as_approver: bool = False
    retries: int | None = None
    timeout: float | None = None


class Connection:
    def __init__(self, make_io: Callable[[dict[str, Any]], IO], server: str | PrivateServer,
                 key: str | None = None, approver_key: str | None = None, node: str | None = None,
                 retries: int = 5, ssl_context: ssl.SSLContext | None = None,
                 proxy: str | None = None) -> None:
        self.private = None
        if isinstance(server, PrivateServer):
            self.private = server
            key, approver_key = server.key, server.approver_key
            server = server.url
        self.url = server.strip()
        socket = re.sub("^unix:(//)?", "", self.url) if self.url.startswith("unix:") else None
        self._base = self._parse("http://localhost" if socket else self.url)
        self._key = _bearer(key)
        self._approver_key = _bearer(approver_key) or self._key
        self._node = {"Mayfly-Node": escape(node)} if node else {}
        self._retries = retries
        if not ssl_context:
            # Loading the roots is slow, so it is done only if they are needed.
            ssl_context = (ssl.create_default_context() if self._base.scheme == "https"
                           else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        # A local connection costs nothing, and a new one cannot have been closed while idle.
        kept = 0 if socket or self.private else 20
        self.io = make_io({
            "uds": socket and os.path.abspath(socket), "verify": ssl_context, "proxy": proxy,
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=kept)})

    @staticmethod
    def _parse(text: str) -> httpx.URL:
        """The error does not quote the text, which may be a key in the wrong place."""
        with contextlib.suppress(httpx.InvalidURL):
            url = httpx.URL(text)
            if url.scheme in ("http", "https") and url.host and not (
                    url.userinfo or url.query or url.fragment):
                return url
        raise ValueError("a server's URL is http://HOST:PORT, https://HOST or unix:PATH, with no "
                         "user or query")

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            raise ConnectionFailed(
                f"the connection to {self.url} failed: {str(error) or type(error).__name__}",
                _failure_code(error)) from None

    async def send_once(self, request: Request) -> httpx.Response:
        """Sends no key but what `request.headers` has. The response must be released."""
        query = "&".join(f"{name}={escape(value)}" for name, value in request.query.items()
                         if value is not None)
        target = self._base.raw_path.rstrip(b"/") + request.path.encode()
        url = self._base.copy_with(raw_path=target + (b"?" + query.encode() if query else b""))
        headers = self._node | dict(request.headers)
        content: Any = request.content
        if request.json is not None:
            headers["Content-Type"] = "application/json"
            content = encode(request.json)
        elif content is not None and not isinstance(content, bytes):
            content = self.io.body(content)
        silence = request.timeout or (None if self.private else SILENCE_MAX)
        timeout = httpx.Timeout(silence, connect=min(silence or CONNECT_TIMEOUT, CONNECT_TIMEOUT))
        sent = httpx.Request(request.method, url, headers=headers, content=content,
                             extensions={"timeout": timeout.as_dict()})
        with self._translating():
            return await self.io.send(sent)

    async def pieces(self, response: httpx.Response) -> AsyncIterator[bytes]:
        with self._translating():
            async for piece in self.io.read(response):
                yield piece

    async def read_all(self, response: httpx.Response, limit: int = HELD_MAX) -> bytes:
        """Releases the response."""
        body = bytearray()
        try:
            async for piece in self.pieces(response):
                body += piece
                if len(body) > limit:
                    raise TooLarge(f"the answer is over {limit} bytes, too much to hold in memory")
        finally:
            await self.io.release(response)
        return bytes(body)

    async def _read_document(self, response: httpx.Response) -> Json:
        body = await self.read_all(response)
        status = response.status_code
        with contextlib.suppress(ValueError):
            document = {} if status == 204 else json.loads(body)
            if isinstance(document, dict) and (status < 300 or document.get("ok") is False):
                return document
        hint = "a redirect, which is not followed" if 300 <= status < 400 else "not mayfly's"
        raise ServerError(f"the answer from {self.url}, with status {status}, is {hint}",
                          status=status)

    async def _open_once(self, request: Request) -> httpx.Response:
        key = self._approver_key if request.as_approver else self._key
        response = await self.send_once(replace(request, headers=key | dict(request.headers)))
        if response.is_success:
            return response
        document = await self._read_document(response)
        result = Result.parse(document) if "status" in document else None
        raise refusal(response.status_code, document, result)

    def _may_retry(self, request: Request, error: MayflyError) -> bool:
        """Only if the server did nothing, or will recognise the repeat."""
        if error.code == "bad_certificate" or self.private and isinstance(error, ConnectionFailed):
            return False
        if error.code == "unreachable":
            return True
        # A file may have been read in part.
        if not isinstance(request.content, (bytes, type(None))):
            return False
        if isinstance(error, Busy):
            return not error.denials
        return (request.is_repeatable or request.method == "GET") and (
            isinstance(error, ConnectionFailed) or error.status in PROXY_FAILURES)

    async def _retrying(self, request: Request, reads: bool) -> tuple[httpx.Response, Json]:
        retries = self._retries if request.retries is None else request.retries
        attempt = 0
        while True:
            try:
                response = await self._open_once(request)
                return response, await self._read_document(response) if reads else {}
            except MayflyError as error:
                if attempt >= retries or not self._may_retry(request, error):
                    raise
            await self.io.sleep(
                min(BACKOFF_FIRST * 2 ** attempt, BACKOFF_MAX) * random.uniform(0.75, 1.25))
            attempt += 1

    async def open(self, request: Request) -> httpx.Response:
        """The head of an answer that is a success. The response must be released."""
        return (await self._retrying(request, reads=False))[0]

    async def ask(self, request: Request) -> Json:
        return (await self._retrying(request, reads=True))[1]

    async def save(self, response: httpx.Response, path: Path) -> None:
        """Releases the response. One that breaks off leaves any old file."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                async for piece in self.pieces(response):
                    await self.io.offload(functools.partial(file.write, piece))
        finally:
            await self.io.release(response)
