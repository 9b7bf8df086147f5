"""The streams to the host. Cells get other streams, so their output cannot pass for a message."""

import codecs
import contextlib
import json
import os
import re
import select
import signal
import sys
import threading
import time
from typing import Any, Callable, Dict, Iterator, Optional

Message = Dict[str, Any]

SURROGATES = re.compile("[\ud800-\udfff]")
READ_SIZE = 1 << 16
# A pipe holds at most this much, unless root has raised the limit.
PIPE_SIZE_MAX = 1 << 20


class Channel:
    def __init__(self) -> None:
        self.requests = os.dup(0)
        self.unread = bytearray()
        self.replies = open(os.dup(1), "wb")
        self.encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
        self.cell: Optional[int] = None  # Between cells, messages are dropped.
        self.lock = threading.RLock()
        self.pid = os.getpid()
        self.may_interrupt = False
        self.interrupt_pending = False
        self.pipes: Dict[int, Any] = {}

        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        for fd, name in ((1, "stdout"), (2, "stderr")):
            source, sink = os.pipe()
            os.dup2(sink, fd)
            os.close(sink)
            os.set_blocking(source, False)
            self.pipes[source] = name, codecs.getincrementaldecoder("utf-8")("replace")
            setattr(sys, name, open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False))
        os.register_at_fork(after_in_child=self.disown)
        signal.signal(signal.SIGINT, self.on_interrupt)
        threading.Thread(target=self.pump, daemon=True).start()

    def disown(self) -> None:
        """A forked child must not speak for the context."""
        self.lock = threading.RLock()
        self.cell = None
        self.pipes = {}

    def on_interrupt(self, *_: Any) -> None:
        self.interrupt_pending = not self.may_interrupt
        if self.may_interrupt:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Within this, SIGINT raises KeyboardInterrupt. So does one since the request came."""
        try:
            self.may_interrupt = True
            if self.interrupt_pending:
                self.on_interrupt()
            yield
        finally:
            self.may_interrupt = False

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Holds the lock, and puts off an interrupt, so that no message is cut short."""
        shield = self.may_interrupt and threading.current_thread() is threading.main_thread()
        if shield:
            self.may_interrupt = False
        try:
            with self.lock:
                yield
        finally:
            if shield:
                self.may_interrupt = True
                if self.interrupt_pending:
                    self.on_interrupt()

    def receive(self, idle: Callable[[int], None]) -> Optional[Message]:
        """The next request, or None after the last."""
        if os.getpid() != self.pid:
            os._exit(0)
        scanned = 0
        while (end := self.unread.find(b"\n", scanned)) < 0:
            scanned = len(self.unread)
            idle(self.requests)
            data = os.read(self.requests, READ_SIZE)
            if not data:
                return None
            self.unread += data
        self.interrupt_pending = False
        request: Message = json.loads(self.unread[:end])
        del self.unread[:end + 1]
        return request

    def write(self, message: Message) -> None:
        line = self.encoder.encode({**message, "cell": self.cell})
        if self.cell is not None:
            self.replies.write(SURROGATES.sub("\ufffd", line).encode() + b"\n")
            self.replies.flush()

    def write_text(self, stream: str, text: str) -> None:
        self.write({"type": stream, "text": text, "timestamp": time.time_ns()})

    def drain(self) -> None:
        for source, (name, decoder) in list(self.pipes.items()):
            try:
                data = os.read(source, PIPE_SIZE_MAX)
            except BlockingIOError:
                continue
            if not data:
                del self.pipes[source]
            if text := decoder.decode(data):
                self.write_text(name, text)

    def pump(self) -> None:
        while self.pipes:
            select.select(list(self.pipes), [], [])
            with self.lock:
                self.drain()

    def send(self, kind: str, **members: Any) -> None:
        """Sends a message, after all that has been printed."""
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except Exception:
                pass  # A cell may have closed or replaced it.
        with self.whole():
            self.drain()
            self.write({"type": kind, **members})
            if kind == "end_of_execution":
                self.cell = None

    def send_ready(self, **members: Any) -> None:
        """The first line. What was printed before it is dropped."""
        with self.lock:
            self.send("ready")
            self.cell = 0
            self.write({"type": "ready", **members})
            self.cell = None
