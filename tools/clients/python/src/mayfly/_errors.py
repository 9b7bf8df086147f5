"""The exceptions, and which of the server's answers raises each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._records import Denial, Json, load

if TYPE_CHECKING:
    from ._result import Result


class MayflyError(Exception):
    """`code` is the API's name for the cause, such as "denied". `status` is the HTTP status."""

    def __init__(self, message: str, code: str | None = None, status: int | None = None,
                 result: Result | None = None, denials: list[Denial] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.result = result
        self.denials = denials or []
        # Set if a run had been accepted. Client.get_run() may still find its result.
        self.run_id: str | None = None


class Denied(MayflyError):
    """The policy does not grant it, or this key may not do it."""

    @property
    def denial(self) -> Denial:
        """Where the server gives only a reason, the kind is "request"."""
        return self.denials[0] if self.denials else Denial("request", "", str(self), None)


class ApprovalDenied(Denied):
    """The call needed approval, which was refused or did not come in time."""


class CommandFailed(MayflyError):
    """The result is not `ok`."""

    result: Result


class ToolFailed(CommandFailed):
    """A tool failed, or its input or output did not match its schema."""


class InvalidInput(ToolFailed):
    """The input did not match the tool's schema, so nothing ran."""


class BadRequest(MayflyError):
    """An option or a path cannot be used."""


class TooLarge(BadRequest):
    """The request is over a limit, which the message names."""


class Unauthorized(MayflyError):
    """The key is missing, wrong, revoked or expired."""


class NotFound(MayflyError):
    """There is no such thing, or it has ended or expired."""


class Conflict(MayflyError):
    """A name or a volume is in use, or the sandbox is paused."""


class Busy(MayflyError):
    """The server is full or stopping, or the key is at a quota. Nothing ran."""


class ServerError(MayflyError):
    """The server failed, could not be started, or gave an answer that is not mayfly's."""


class ConnectionFailed(MayflyError):
    """The server cannot be reached, or its answer broke off. A command may have run."""


class UnsafePath(MayflyError):
    """Saving a file would have led out of the folder, or through a link."""


BY_STATUS: dict[int, type[MayflyError]] = {
    400: BadRequest, 401: Unauthorized, 403: Denied, 404: NotFound, 409: Conflict, 410: NotFound,
    413: TooLarge, 422: ToolFailed, 429: Busy,
}


def refusal(status: int, document: Json, result: Result | None = None) -> MayflyError:
    error = document.get("error") or {}
    code = error.get("code")
    kind = Busy if code == "draining" else BY_STATUS.get(status, ServerError)
    if kind is Denied and str(code).startswith("approval_"):
        kind = ApprovalDenied
    elif document.get("status") == "invalid_input":
        kind = InvalidInput
    message = result.describe() if result else error.get("message", f"HTTP status {status}")
    denials = [load(Denial, each) for each in document.get("denials", [])]
    return kind(message, code, status, result, denials)
