"""Makes the host's file operations fail under mayfly, by tests/programs/fail_writes.c."""

import collections
import tempfile

from harness import BUILD, Mayfly

Call = collections.namedtuple("Call", "faulted name path")

# See the program for what each means.
WRITE_FAULTS = ("enospc", "eio", "short", "torn")


class Faulty(Mayfly):
    """The command, where call number `nth` on the paths that match a glob suffers `fault`.

    With nth=0 nothing fails, and `calls` then shows what there is to fail.
    """

    def __init__(self, mayfly, pattern, fault="enospc", nth=0):
        super().__init__(mayfly.home, mayfly.cwd, mayfly.program)
        self._report = tempfile.NamedTemporaryFile("r", errors="replace")
        self.wrapper = [BUILD / "tests/fail_writes", pattern, fault, str(nth), self._report.name]

    def _prepare(self, args, options):
        return [*self.wrapper, *super()._prepare(args, options)]

    @property
    def calls(self):
        """The calls that the latest command made on those paths."""
        self._report.seek(0)
        lines = (line.rstrip("\n").split(" ", 2) for line in self._report)
        return [Call(mark == "fault", name, path) for mark, name, path in lines]

    @property
    def injected(self):
        return any(call.faulted for call in self.calls)


def spread(count, most):
    """Call numbers from 1 to `count`: all of them, or `most` that include the first and last."""
    if count <= most:
        return list(range(1, count + 1))
    return sorted({1 + i * (count - 1) // (most - 1) for i in range(most)})
