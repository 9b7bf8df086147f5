"""The sync client. Each method runs the async one's code over BlockingIO."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from ._client import AsyncClient, AsyncSandbox, DefaultClient
from ._io import IO, BlockingIO
from ._options import ClientOptions, SandboxOptions
from ._records import Output, SandboxInfo
from ._result import Result
from ._runs import AsyncRun, AsyncStream

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def _finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    coroutine.close()
    raise TypeError("the sync client cannot wait for an async callback: use AsyncClient")


def _iterate(items: AsyncIterator[T]) -> Iterator[T]:
    async def advance() -> list[T]:
        async for item in items:
            return [item]
        return []

    while found := _finish(advance()):
        yield found[0]


def _forward(method: Callable[Concatenate[Any, P], T],
             convert: Callable[[T], U]) -> Callable[Concatenate[Any, P], U]:
    """A method that calls `method` on the async object in `_inner`, and converts its result."""
    @functools.wraps(method)
    def forwarded(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return convert(method(self._inner, *args, **kwargs))

    return forwarded


def _sync(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
          ) -> Callable[Concatenate[Any, P], T]:
    return _forward(method, _finish)


def _wrap(kind: type[T], inner: object) -> T:
    wrapper = object.__new__(kind)
    vars(wrapper)["_inner"] = inner
    return wrapper


class _BlockingClient(AsyncClient):
    def _make_io(self, settings: dict[str, Any]) -> IO:
        return BlockingIO(settings)


class _BlockingDefault(_BlockingClient, DefaultClient):
    pass


class Run:
    """A command or a call that the server has accepted. `state` is as it was last seen."""

    _inner: AsyncRun

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def state(self) -> str:
        return self._inner.state

    wait = _sync(AsyncRun.wait)
    cancel = _sync(AsyncRun.cancel)
    logs = _sync(AsyncRun.logs)


class Stream:
    """Output as it comes. The request is sent when reading begins. Leaving the loop over a
    command's stream early ends the command."""

    _inner: AsyncStream

    @property
    def result(self) -> Result:
        """The command's result, which repeats no output."""
        return self._inner.result

    close = _sync(AsyncStream.close)

    def __iter__(self) -> Iterator[Output]:
        with self:
            yield from _iterate(self._inner)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _as_run(started: Coroutine[Any, Any, AsyncRun]) -> Run:
    return _wrap(Run, _finish(started))


def _as_stream(inner: AsyncStream) -> Stream:
    return _wrap(Stream, inner)


def _as_sandbox(inner: AsyncSandbox) -> Sandbox:
    return _wrap(Sandbox, _finish(inner._start()))


def _as_sandboxes(forked: Coroutine[Any, Any, list[AsyncSandbox]]) -> list[Sandbox]:
    return [_as_sandbox(each) for each in _finish(forked)]


class Sandbox:
    """A VM that takes many commands. It starts at once, and `with` kills it afterwards.

    `info` is as it was last seen: see refresh().
    """

    def __init__(self, *, client: Client | None = None, **options: Unpack[SandboxOptions]) -> None:
        self._inner = AsyncSandbox(client=client._inner if client else _BlockingDefault.get(),
                                   **options)
        _finish(self._inner._start())

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Sandbox:
        _finish(self._inner.__aenter__())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        _finish(self._inner.__aexit__(kind, error, trace))

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def info(self) -> SandboxInfo:
        return self._inner.info

    refresh = _sync(AsyncSandbox.refresh)
    kill = _sync(AsyncSandbox.kill)
    exec = _sync(AsyncSandbox.exec)
    start = _forward(AsyncSandbox.start, _as_run)
    stream = _forward(AsyncSandbox.stream, _as_stream)
    logs = _sync(AsyncSandbox.logs)
    follow_logs = _forward(AsyncSandbox.follow_logs, _as_stream)
    write = _sync(AsyncSandbox.write)
    read = _sync(AsyncSandbox.read)
    read_text = _sync(AsyncSandbox.read_text)
    upload = _sync(AsyncSandbox.upload)
    download = _sync(AsyncSandbox.download)
    allow = _sync(AsyncSandbox.allow)
    port = _sync(AsyncSandbox.port)
    request = _sync(AsyncSandbox.request)
    extend = _sync(AsyncSandbox.extend)
    pause = _sync(AsyncSandbox.pause)
    resume = _sync(AsyncSandbox.resume)
    fork = _forward(AsyncSandbox.fork, _as_sandboxes)
    snapshot = _sync(AsyncSandbox.snapshot)


class Client:
    __doc__ = AsyncClient.__doc__

    def __init__(self, url: str | None = None, key: str | None = None,
                 **options: Unpack[ClientOptions]) -> None:
        self._inner = _BlockingClient(url, key, **options)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def task(self, id: str) -> Client:
        """A view of this client in which all work, and all that is listed, belongs to one task."""
        return _wrap(Client, self._inner.task(id))

    def sandbox(self, **options: Unpack[SandboxOptions]) -> Sandbox:
        """Starts a new sandbox."""
        return Sandbox(client=self, **options)

    def get_sandbox(self, id: str) -> Sandbox:
        """One that exists, by its id or name."""
        return _as_sandbox(_finish(self._inner.get_sandbox(id)))

    close = _sync(AsyncClient.close)
    run = _sync(AsyncClient.run)
    start = _forward(AsyncClient.start, _as_run)
    stream = _forward(AsyncClient.stream, _as_stream)
    call = _sync(AsyncClient.call)
    start_call = _forward(AsyncClient.start_call, _as_run)
    tools = _sync(AsyncClient.tools)
    runs = _sync(AsyncClient.runs)
    get_run = _forward(AsyncClient.get_run, _as_run)
    approvals = _sync(AsyncClient.approvals)
    approve = _sync(AsyncClient.approve)
    deny = _sync(AsyncClient.deny)
    sandboxes = _sync(AsyncClient.sandboxes)
    snapshots = _sync(AsyncClient.snapshots)
    remove_snapshot = _sync(AsyncClient.remove_snapshot)
    create_volume = _sync(AsyncClient.create_volume)
    volumes = _sync(AsyncClient.volumes)
    remove_volume = _sync(AsyncClient.remove_volume)
    export_volume = _sync(AsyncClient.export_volume)
    import_volume = _sync(AsyncClient.import_volume)
    audit_page = _sync(AsyncClient.audit_page)
    audit = _forward(AsyncClient.audit, _iterate)


def _on_default(method: Callable[Concatenate[Any, P], T]) -> Callable[P, T]:
    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        return method(_wrap(Client, _BlockingDefault.get()), *args, **kwargs)

    function.__name__ = function.__qualname__ = method.__name__
    function.__doc__ = method.__doc__
    return function


run = _on_default(Client.run)
stream = _on_default(Client.stream)
call = _on_default(Client.call)
