"""Python cells in an image that has no IPython: results and `await`, but no magics."""

import ast
import builtins
import contextlib
import inspect
import linecache
import os
import re
import sys
import types
from typing import Any, List

from .import_hook import after_import
from .outputs import TEXT_MEMBERS, Bundle, Outputs
from .python import PythonCells
from .values import close_if_figure, complete

# The methods by which objects offer themselves to a notebook.
METHODS = {kind: f"_repr_{name}_"
           for kind, name in {**TEXT_MEMBERS, "application/json": "json"}.items() if name != "text"}
MAGIC = re.compile(r"\s*([\w, ]+=\s*)?[%!]")


def represent(value: Any) -> Bundle:
    bundle: Bundle = {"text/plain": repr(value)}
    for kind, name in METHODS.items():
        with contextlib.suppress(Exception):
            content = getattr(type(value), name)(value)
            bundle[kind] = content[0] if isinstance(content, tuple) else content
    complete(bundle, value)
    return bundle


def dedent(code: str) -> str:
    """Takes the first line's indentation from every line that has it."""
    first = re.search(r"^([ \t]*)\S", code, re.MULTILINE)
    return re.sub(f"(?m)^{first[1]}", "", code) if first and first[1] else code


class PlainCells(PythonCells):
    def __init__(self, outputs: Outputs, why_no_ipython: str) -> None:
        super().__init__(outputs)
        self.why_no_ipython = why_no_ipython
        self.reset()
        os.environ.setdefault("MPLBACKEND", "Agg")
        after_import("matplotlib.pyplot", lambda pyplot: setattr(pyplot, "show", self.show_figures))
        setattr(builtins, "display", self.display)

    def reset(self) -> None:
        self.count = 0
        vars(builtins).pop("_", None)
        # A real module, so that pickle and multiprocessing find what cells define.
        self.main = sys.modules["__main__"] = types.ModuleType("__main__")

    def display(self, *values: Any, is_main: bool = False) -> None:
        for value in values:
            self.outputs.show(represent(value), is_main)
            close_if_figure(value)

    def show_figures(self, *_: Any, **__: Any) -> None:
        pyplot: Any = sys.modules.get("matplotlib.pyplot")
        if pyplot:
            figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
            # First, so that one which cannot be drawn does not fail every later cell.
            pyplot.close("all")
            self.display(*figures)

    def parse(self, code: str, name: str) -> ast.Module:
        lines = [f"{line}\n" for line in code.split("\n")]
        linecache.cache[name] = (len(code), None, lines, name)
        try:
            tree: ast.Module = compile(code, name, "exec", ast.PyCF_ONLY_AST)
        except SyntaxError as error:
            if MAGIC.match(error.text or ""):
                error.msg = f"%magics and !commands need IPython, which {self.why_no_ipython}"
            raise
        return tree

    async def await_steps(self, steps: List[types.CodeType]) -> Any:
        for step in steps:
            value = eval(step, vars(self.main))
            value = await value if step.co_flags & inspect.CO_COROUTINE else value
        return value

    def run_statements(self, code: str, name: str) -> None:
        tree = self.parse(code, name)
        parts: List[Any] = [(tree, "exec")]
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr) and not code.rstrip().endswith(";"):
            tree.body.pop()
            parts.append((ast.Expression(last.value), "eval"))
        steps = [compile(part, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT) for part, mode in parts]
        if any(step.co_flags & inspect.CO_COROUTINE for step in steps):
            value = self.event_loop.run(self.await_steps(steps))
        else:
            value = [eval(step, vars(self.main)) for step in steps][-1]
        if value is not None:
            setattr(builtins, "_", value)
            self.display(value, is_main=True)

    def execute(self, code: str) -> None:
        self.count += bool(code.strip())
        try:
            self.run_statements(dedent(code), f"<cell {self.count}>")
        except BaseException as error:
            self.outputs.exception(error)
        self.show_figures()
