"""The asyncio loop of Python cells. It runs for a cell that awaits, and between cells.

It does not run during other cells, so that they can call asyncio.run().
"""

import contextlib
import select
from typing import Any


class EventLoop:
    def __init__(self) -> None:
        self.loop: Any = None

    def make_current(self) -> None:
        import asyncio
        if not self.loop or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)

    def run(self, coroutine: Any) -> Any:
        self.make_current()
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        except KeyboardInterrupt:
            if task.cancel():
                with contextlib.suppress(BaseException):
                    self.loop.run_until_complete(task)
            raise

    def run_until_readable(self, fd: int) -> None:
        loop = self.loop
        if not loop or loop.is_closed() or loop.is_running():
            return
        loop.add_reader(fd, loop.stop)
        while not select.select([fd], [], [], 0)[0]:
            # A background task that exits must not end the interpreter.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        loop.remove_reader(fd)
