"""Runs cells of Python in one namespace, as a notebook does. It needs only Python 3.8.

Its arguments name modules to import first. Each line of stdin is {"cell", "code", "env", "session",
"session_env"}. Each line of stdout is a message of E2B's code interpreter, with its "cell". Cells
get other streams, so nothing that they print can pass for one.
"""

import ast
import base64
import builtins
import codecs
import contextlib
import datetime
import importlib.abc
import importlib.machinery
import inspect
import io
import json
import linecache
import math
import numbers
import os
import re
import select
import shlex
import signal
import sys
import threading
import time
import traceback
import types
from typing import Any, Dict, Iterator, Optional

Message = Dict[str, Any]

# The methods by which objects offer themselves to a notebook, as `_repr_html_`.
FORMATS = ("html", "markdown", "svg", "png", "jpeg", "pdf", "latex", "json", "javascript")
SURROGATES = re.compile("[\ud800-\udfff]")
LINE_END = re.compile(r"\r\n|\r|\n")
PIPE_READ_SIZE = 1 << 20
TABLE_CELLS_MAX = 100_000
# The host refuses a number that is too large for a double, and very deep nesting.
INTEGER_LIMIT = 10 ** 308
DEPTH_MAX = 50


class Channel:
    """The host's streams, and what the cell and its children write to their own."""

    def __init__(self) -> None:
        self.requests = open(os.dup(0), "rb")
        self.replies = open(os.dup(1), "wb")
        self.cell: Optional[int] = None
        self.lock = threading.RLock()
        self.pid = os.getpid()
        self.interruptible = False
        self.interrupted = False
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
        """A forked child must not speak for the kernel."""
        self.lock = threading.RLock()
        self.cell = None
        self.pipes = {}

    def on_interrupt(self, *_: Any) -> None:
        self.interrupted = not self.interruptible
        if self.interruptible:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Holds the lock, and puts off an interrupt, so that no message is cut short."""
        shield = threading.current_thread() is threading.main_thread() and self.interruptible
        if shield:
            self.interruptible = False
        try:
            with self.lock:
                yield
        finally:
            if shield:
                self.interruptible = True
                if self.interrupted:
                    self.on_interrupt()

    def write(self, message: Message) -> None:
        if self.cell is not None:
            line = json.dumps({**message, "cell": self.cell}, ensure_ascii=False, allow_nan=False)
            self.replies.write(SURROGATES.sub("\ufffd", line).encode() + b"\n")
            self.replies.flush()

    def drain(self) -> None:
        for source, (name, decoder) in list(self.pipes.items()):
            with contextlib.suppress(BlockingIOError):
                data = os.read(source, PIPE_READ_SIZE)
                if not data:
                    del self.pipes[source]
                if text := decoder.decode(data):
                    self.write({"type": name, "text": text, "timestamp": time.time_ns()})

    def pump(self) -> None:
        while self.pipes:
            select.select(list(self.pipes), [], [])
            with self.lock:
                self.drain()

    def send(self, kind: str, **members: Any) -> None:
        """Sends a message, after all that has been printed."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        with self.whole():
            self.drain()
            self.write({"type": kind, **members})
            if kind in ("ready", "end_of_execution"):
                self.cell = None


def is_figure(value: Any) -> bool:
    module = sys.modules.get("matplotlib.figure")
    return module is not None and isinstance(value, module.Figure)


def offered(value: Any, name: str) -> Any:
    if name == "png" and is_figure(value):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        return image.getvalue()
    method = getattr(type(value), f"_repr_{name}_", None)
    content = None
    with contextlib.suppress(Exception):
        content = method(value) if method else None
    return content[0] if isinstance(content, tuple) else content


def host_can_read(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict) and any("\0" in key for key in value):
        return False
    if isinstance(value, (dict, list)):
        items = value.values() if isinstance(value, dict) else value
        return depth < DEPTH_MAX and all(host_can_read(item, depth + 1) for item in items)
    return not isinstance(value, int) or abs(value) < INTEGER_LIMIT


def unique_members(pairs: Any) -> Message:
    """The keys 1 and "1" are one key in JSON, which would lose a value."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError
    return members


def as_json(value: Any) -> Any:
    """A copy of plain data; None if JSON cannot hold it."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        copy = json.loads(json.dumps(value, allow_nan=False), object_pairs_hook=unique_members)
        return copy if host_can_read(copy) else None
    return None


def distinct_keys(pairs: Any) -> Message:
    """An object with every value. A repeated name gets ".1", ".2" and so on, as in read_csv."""
    pairs = [(str(key), value) for key, value in pairs]
    given = {key for key, _ in pairs}
    repeats: Dict[str, int] = {}
    result: Message = {}
    for key, value in pairs:
        name = key
        while name in result or (name != key and name in given):
            repeats[key] = repeats.get(key, 0) + 1
            name = f"{key}.{repeats[key]}"
        result[name] = value
    return result


def exact_number(value: Any) -> Any:
    """A Decimal, Fraction or long double: as a number if that loses no digit, or else as text."""
    with contextlib.suppress(OverflowError, ValueError):
        if abs(float(value)) < INTEGER_LIMIT and value == int(value):
            return int(value)
        if value == float(value) or value == type(value)(repr(float(value))):
            return table_cell(float(value))
    return str(value)


def exact_time(value: Any) -> str:
    """ISO 8601, in UTC if it has a zone, with milliseconds or as many more digits as it has."""
    zone = ""
    if value.tzinfo:
        value, zone = value.astimezone(datetime.timezone.utc), "Z"
    fraction = f"{value.microsecond:06}{getattr(value, 'nanosecond', 0):03}"
    return f"{value.isoformat()[:19]}.{re.sub('(000){1,2}$', '', fraction)}{zone}"


def table_cell(value: Any) -> Any:
    """A DataFrame's value for JSON. pandas' own to_json() rounds numbers and times."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < INTEGER_LIMIT else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    pandas: Any = sys.modules["pandas"]
    numpy: Any = sys.modules["numpy"]
    if isinstance(value, dict):
        return distinct_keys((key, table_cell(item)) for key, item in value.items())
    if isinstance(value, numpy.ndarray) and value.ndim == 0:
        return table_cell(value[()])
    if isinstance(value, (list, tuple, set, frozenset, numpy.ndarray, pandas.Series)):
        return [table_cell(item) for item in value]
    if pandas.isna(value) is True:
        return None
    if isinstance(value, (datetime.timedelta, numpy.timedelta64)):
        return pandas.Timedelta(value).isoformat()
    if isinstance(value, numpy.datetime64):
        return exact_time(pandas.Timestamp(value))
    if isinstance(value, datetime.datetime):
        return exact_time(value)
    if isinstance(value, datetime.date):
        return exact_time(datetime.datetime.combine(value, datetime.time()))
    if isinstance(value, (complex, numpy.complexfloating)):
        return {"real": table_cell(value.real), "imag": table_cell(value.imag)}
    if isinstance(value, numpy.generic) and not isinstance(value, numpy.longdouble):
        return table_cell(value.item())
    if isinstance(value, numbers.Number):
        return exact_number(value)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def represent(value: Any) -> Message:
    result: Message = {"text": value if isinstance(value, str) else repr(value)}
    for name in FORMATS:
        content = offered(value, name)
        if name == "json":
            content = as_json(value if type(value) in (dict, list) else content)
        elif isinstance(content, bytes):
            content = base64.b64encode(content).decode()
        elif not isinstance(content, str):
            continue
        if content is not None:
            result[name] = content
    pandas: Any = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame) and value.size <= TABLE_CELLS_MAX:
        with contextlib.suppress(Exception):
            data = distinct_keys((name, [table_cell(item) for item in column.tolist()])
                                 for name, column in value.items())
            if host_can_read(data):
                result["data"] = data
    return result


class PyplotHook(importlib.abc.MetaPathFinder):
    """Replaces pyplot.show when pyplot is imported, so that other cells do not pay for that."""

    def __init__(self, show: Any) -> None:
        self.show = show

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "matplotlib.pyplot":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                module.show = lambda *_, **__: self.show()

            spec.loader.exec_module = load_and_patch
        return spec


def translate(line: str) -> str:
    """Python for a notebook's `!command`, `%pip`, `%cd` or `%matplotlib`."""
    text = line.strip()
    indent = line[:len(line) - len(line.lstrip())]
    word, _, rest = text.partition(" ")
    if word == "%matplotlib":
        return f"{indent}pass"
    if word == "%cd":
        return f"{indent}__import__('os').chdir({os.path.expanduser(rest.strip() or '~')!r})"
    if word == "%pip":
        text = f"!{shlex.quote(sys.executable)} -m pip {rest}"
    if not text.startswith("!"):
        return line
    return f"{indent}__import__('subprocess').run({text[1:]!r}, shell=True) and None"


def parse(code: str, name: str) -> ast.Module:
    """Only a line that Python refuses is translated, so text in strings stays as it is."""
    lines = LINE_END.split(code[code.startswith("\ufeff"):])
    linecache.cache[name] = (len(code), None, [line + "\n" for line in lines], name)
    while True:
        try:
            return ast.parse("\n".join(lines), name)
        except SyntaxError as error:
            index = (error.lineno or 0) - 1
            if not 0 <= index < len(lines) or translate(lines[index]) == lines[index]:
                raise
            lines[index] = translate(lines[index])


@contextlib.contextmanager
def variables(env: Dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in env}
    try:
        os.environ.update(env)
        yield
    finally:
        for name, value in before.items():
            if value is not None:
                os.environ[name] = value
            elif name in os.environ:
                del os.environ[name]


def reseed() -> None:
    """The generators that a process has without asking. The guest's kernel has been reseeded."""
    modules: Dict[str, Any] = sys.modules
    for name in ("random", "numpy.random"):
        if name in modules:
            modules[name].seed()
    if "_ssl" in modules:
        modules["_ssl"].RAND_add(os.urandom(48), 48.0)
    if "tempfile" in modules:
        modules["tempfile"]._name_sequence = None


class Kernel:
    def __init__(self) -> None:
        self.imports = " ".join(sys.argv[1:]).replace(",", " ").split()
        self.session = ""
        self.session_env = dict(os.environ)
        self.count = 0
        self.channel = Channel()
        self.loop: Any = None
        # A real module, so that pickle and multiprocessing find what cells define.
        self.main = sys.modules["__main__"] = types.ModuleType("__main__")
        sys.argv = [""]
        os.environ.setdefault("MPLBACKEND", "Agg")
        sys.meta_path.insert(0, PyplotHook(self.show_figures))
        setattr(builtins, "display", self.display)

    def display(self, *values: Any, main: bool = False) -> None:
        for value in values:
            self.channel.send("result", **represent(value), is_main_result=main)
            if is_figure(value) and "matplotlib.pyplot" in sys.modules:
                sys.modules["matplotlib.pyplot"].close(value)

    def show_figures(self) -> None:
        pyplot: Any = sys.modules.get("matplotlib.pyplot")
        if pyplot:
            figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
            # First, so that one which cannot be drawn does not fail every later cell.
            pyplot.close("all")
            self.display(*figures)

    def evaluate(self, tree: Any, name: str, mode: str) -> Any:
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        value = eval(code, vars(self.main))
        if not code.co_flags & inspect.CO_COROUTINE:
            return value
        import asyncio
        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def run(self, code: str, name: str) -> None:
        tree = parse(code, name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr) or code.rstrip().endswith(";"):
            self.evaluate(tree, name, "exec")
            return
        tree.body.pop()
        self.evaluate(tree, name, "exec")
        value = self.evaluate(ast.Expression(last.value), name, "eval")
        if value is not None:
            setattr(builtins, "_", value)
            self.display(value, main=True)

    def report(self, error: BaseException) -> None:
        frames = error.__traceback__
        while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell "):
            frames = frames.tb_next
        value = ""
        with contextlib.suppress(Exception):
            value = str(error)
        self.channel.send("error", name=type(error).__name__, value=value,
                          traceback="".join(traceback.format_exception(type(error), error, frames)))

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Within this, code may be interrupted, and whatever it raises is reported."""
        try:
            try:
                self.channel.interrupted = False
                self.channel.interruptible = True
                yield
            finally:
                self.channel.interruptible = False
        except BaseException as error:
            self.report(error)
        if os.getpid() != self.channel.pid:
            os._exit(0)

    def get_ready(self) -> None:
        failure = None
        try:
            for name in self.imports:
                __import__(name)
        except Exception as error:
            failure = f"cannot import {name}: {error}"
        self.channel.cell = 0
        self.channel.send("ready", cwd=os.getcwd(), failure=failure)

    def join(self, request: Message) -> None:
        """A process that was saved may wake in another session, as one of many copies."""
        if request["session"] != self.session:
            self.session = request["session"]
            reseed()
        for name, _, value in (each.partition("=") for each in request["session_env"]):
            if self.session_env.get(name) != value:
                os.environ[name] = self.session_env[name] = value

    def serve(self) -> None:
        self.get_ready()
        for line in self.channel.requests:
            request = json.loads(line)
            self.join(request)
            self.count += 1
            self.channel.cell = request["cell"]
            self.channel.send("number_of_executions", execution_count=self.count)
            with self.guarded(), variables(request["env"] or {}):
                self.run(request["code"], f"<cell {self.count}>")
            with self.guarded():
                self.show_figures()
            self.channel.send("end_of_execution")


# Once another module is __main__, nothing else would keep this one's names alive.
own_module = sys.modules["__main__"]
Kernel().serve()
