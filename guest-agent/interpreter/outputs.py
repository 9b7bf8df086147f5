"""Turns what a notebook would show, Jupyter's MIME bundles and errors, into messages."""

import base64
import contextlib
import re
import traceback
from typing import Any, Dict, Iterator, Optional

from .channel import Channel, Message
from .json_values import as_json
from .language import CellError

Bundle = Dict[str, Any]

TABLE = "application/vnd.mayfly.table+json"
CHART = "application/vnd.mayfly.chart+json"
TEXT_MEMBERS = {
    "text/plain": "text", "text/html": "html", "text/markdown": "markdown", "image/svg+xml": "svg",
    "image/png": "png", "image/jpeg": "jpeg", "application/pdf": "pdf", "text/latex": "latex",
    "application/javascript": "javascript",
}
JSON_MEMBERS = {"application/json": "json", TABLE: "data", CHART: "chart"}
BINARY_MEMBERS = ("png", "jpeg", "pdf")
COLOURS = re.compile("\x1b\\[[0-9;]*m")
HELD_MAX = 1000


def without_colours(text: str) -> str:
    return COLOURS.sub("", text)


def result_of(bundle: Bundle) -> Message:
    """Leaves out whatever the host could not read."""
    result: Message = {}
    for kind, content in bundle.items():
        member = TEXT_MEMBERS.get(kind)
        if isinstance(content, bytes):
            is_text = member and member not in BINARY_MEMBERS
            content = (content if is_text else base64.b64encode(content)).decode(errors="replace")
        if member:
            if isinstance(content, str):
                result[member] = content.replace("\n", "") if member in BINARY_MEMBERS else content
        elif kind in JSON_MEMBERS:
            if (content := as_json(content)) is not None:
                result[JSON_MEMBERS[kind]] = content
        elif other := as_json({kind: content}):
            result.setdefault("extra", {}).update(other)
    return result


def is_own_frame(frame: Any) -> bool:
    return bool(frame.tb_frame.f_globals.get("__package__") == __package__)


def trim_traceback(first: Any) -> Any:
    """Removes the interpreter's own frames from both ends."""
    while first and is_own_frame(first):
        first = first.tb_next
    last = frame = first
    while frame:
        last = last if is_own_frame(frame) else frame
        frame = frame.tb_next
    if last:
        last.tb_next = None
    return first


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


class Outputs:
    """A result that has been sent cannot be taken back. So once a cell may replace or clear its
    results, they are held until it ends, and the client gets those that a notebook would keep."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.held: Dict[object, Message] = {}  # By display id, if the result has one.
        self.holding = False
        self.clear_before_next = False
        self.has_error = False

    def begin(self, code: str) -> None:
        self.held = {}
        self.holding = "clear_output" in code
        self.clear_before_next = self.has_error = False

    def show(self, bundle: Bundle, is_main: bool = False, display_id: Optional[str] = None) -> None:
        result = result_of(bundle)
        if self.clear_before_next:
            self.clear(wait=False)
        self.holding = self.holding or display_id is not None
        if result:
            self.held[display_id or object()] = {**result, "is_main_result": is_main}
        if not self.holding or len(self.held) > HELD_MAX:
            self.flush()

    def clear(self, wait: bool) -> None:
        self.holding = True
        self.clear_before_next = wait
        if not wait:
            self.held = {}

    def flush(self) -> None:
        held, self.held = self.held, {}
        for result in held.values():
            self.channel.send("result", **result)

    def error(self, name: str, value: str, trace: str) -> None:
        self.has_error = True
        self.flush()
        self.channel.send("error", name=name, value=value, traceback=without_colours(trace))

    def exception(self, error: BaseException) -> None:
        lines = traceback.format_exception(type(error), error, trim_traceback(error.__traceback__))
        self.error(type(error).__name__, text_of(error), "".join(lines))

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            self.error(error.name, str(error), f"{error.name}: {error}\n")
        except BaseException as error:
            self.exception(error)
