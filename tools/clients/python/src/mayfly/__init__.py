"""Runs untrusted code in microVMs, through mayfly's native HTTP API.

    mayfly.run(["python3", "-c", "print(6 * 7)"]).stdout

The functions here, and Sandbox(), use the server at $MAYFLY_URL. Without that they start a private
one, which ends with the program.
"""

from ._blocking import Client, Run, Sandbox, Stream, call, run, stream
from ._client import AsyncClient, AsyncSandbox
from ._errors import (
    ApprovalDenied, BadRequest, Busy, CommandFailed, Conflict, ConnectionFailed, Denied,
    InvalidInput, MayflyError, NotFound, ServerError, ToolFailed, TooLarge, Unauthorized,
    UnsafePath,
)
from ._options import CallOptions, ExecOptions, RunOptions, SandboxOptions
from ._records import (
    Approval, AuditPage, Denial, File, Logs, Output, Port, RunInfo, SandboxInfo, Saved, Skipped,
    Tool, Usage, Volume,
)
from ._result import Result
from ._runs import AsyncRun, AsyncStream

__all__ = [
    "Approval", "ApprovalDenied", "AsyncClient", "AsyncRun", "AsyncSandbox", "AsyncStream",
    "AuditPage", "BadRequest", "Busy", "CallOptions", "Client", "CommandFailed", "Conflict",
    "ConnectionFailed", "Denial", "Denied", "ExecOptions", "File", "InvalidInput", "Logs",
    "MayflyError", "NotFound", "Output", "Port", "Result", "Run", "RunInfo", "RunOptions",
    "Sandbox", "SandboxInfo", "SandboxOptions", "Saved", "ServerError", "Skipped", "Stream",
    "TooLarge", "Tool", "ToolFailed", "Unauthorized", "UnsafePath", "Usage", "Volume", "call",
    "run", "stream",
]
