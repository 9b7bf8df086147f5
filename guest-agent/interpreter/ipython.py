"""Python cells, run by the image's IPython. This does for it what ipykernel does in Jupyter."""

import builtins
import contextlib
import getpass
import glob
import importlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from typing import Any, Callable, ContextManager, List, NoReturn, Optional

from .outputs import Bundle, Outputs, text_of, trim_traceback, without_colours
from .python import PythonCells
from .values import close_if_figure, complete

INLINE_BACKEND = "module://matplotlib_inline.backend_inline"
NEEDS_RUNNING_LOOP = re.compile(r"asyncio\.(create_task|get_running_loop)\(")
RUNS_OWN_LOOP = re.compile(r"\.(run|run_until_complete|run_forever)\(")


def core(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"IPython.core.{module}"), name)


# IPython 8 would load jedi, which is slow to load and only completes what a person types.
modules: Any = sys.modules
modules["jedi"] = None
try:
    InteractiveShell: Any = core("interactiveshell", "InteractiveShell")
finally:
    del modules["jedi"]
DisplayFormatter: Any = core("formatters", "DisplayFormatter")
DisplayHook: Any = core("displayhook", "DisplayHook")
DisplayPublisher: Any = core("displaypub", "DisplayPublisher")
ExitAutocall: Any = core("autocall", "ExitAutocall")
NoStdin: Any = core("error", "StdinNotImplementedError")


class StdinNotImplementedError(NoStdin, EOFError):  # type: ignore[misc]
    """Jupyter's error when nobody can type. Scripts expect an EOFError."""


def unless_nobody_types(read: Callable[..., str]) -> Callable[..., str]:
    """A cell may still supply input, by replacing sys.stdin."""
    def checked(*arguments: Any, **options: Any) -> str:
        if sys.stdin is sys.__stdin__:
            raise StdinNotImplementedError("a cell cannot ask for input")
        return read(*arguments, **options)

    return checked


class Exit(ExitAutocall):  # type: ignore[misc]
    """exit() ends the cell, as sys.exit() does, and the variables stay."""

    def __call__(self, status: Any = None) -> NoReturn:
        raise SystemExit(status)


class Formatter(DisplayFormatter):  # type: ignore[misc]
    def format(self, value: Any, include: Any = None, exclude: Any = None) -> Any:
        bundle, metadata = super().format(value, include, exclude)
        if bundle and not include and not exclude:
            complete(bundle, value)
        return bundle, metadata


class MainResult(DisplayHook):  # type: ignore[misc]
    def write_output_prompt(self) -> None:
        """There is no "Out[1]:"."""

    def compute_format_data(self, value: Any) -> Any:
        formatted = super().compute_format_data(value)
        close_if_figure(value)
        return formatted

    def write_format_data(self, bundle: Bundle, metadata: Any = None) -> None:
        self.shell.outputs.show(bundle, is_main=True)


class Publisher(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: Bundle, *_: Any, transient: Any = None, **__: Any) -> None:
        self.shell.outputs.show(data, display_id=(transient or {}).get("display_id"))

    def clear_output(self, wait: bool = False) -> None:
        self.shell.outputs.clear(wait)


def show_page(shell: Any, data: Any, *_: Any, **__: Any) -> None:
    """What Jupyter shows in its pager, as for `len?`, is a result."""
    text = data["text/plain"] if isinstance(data, dict) else data
    shell.outputs.show({"text/plain": without_colours(text)})


class Shell(InteractiveShell):  # type: ignore[misc]
    outputs: Outputs
    # By this attribute pandas and others tell a notebook from a terminal.
    kernel = None

    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)
        self.configurables.append(self.display_formatter)

    def init_virtualenv(self) -> None:
        """As in Jupyter, VIRTUAL_ENV does not change where this Python finds its packages."""

    def _tee(self, channel: str) -> ContextManager[None]:
        """IPython 9 would keep a copy of all that cells print."""
        return contextlib.nullcontext()

    def enable_gui(self, gui: Optional[str] = None) -> None:
        """There is no display, and so no window's event loop to run."""

    def enable_matplotlib(self, gui: Optional[str] = None) -> Any:
        """`%matplotlib inline` may come before matplotlib is installed."""
        if gui == "inline" and not importlib.util.find_spec("matplotlib"):
            return gui, INLINE_BACKEND
        return super().enable_matplotlib(gui)

    def should_run_async(self, code: str, **options: Any) -> bool:
        """In Jupyter a loop is always running, so a cell need not await to start a task."""
        if "asyncio" in code and NEEDS_RUNNING_LOOP.search(code) and not RUNS_OWN_LOOP.search(code):
            return True
        return ("await" in code or "async" in code) and super().should_run_async(code, **options)

    def system(self, command: str) -> None:
        """Runs `!command`. IPython's own gives it a terminal, where a prompt waits for ever."""
        sys.stdout.flush()
        self.user_ns["_exit_code"] = subprocess.call(
            self.var_expand(command, depth=1), shell=True, executable=shutil.which("bash"),
            stderr=subprocess.STDOUT, env={"PYTHONUNBUFFERED": "1", **os.environ})

    def showtraceback(self, *arguments: Any, **options: Any) -> None:
        trim_traceback(sys.exc_info()[2])
        super().showtraceback(*arguments, **options)

    def _showtraceback(self, kind: type, error: BaseException, lines: List[str]) -> None:
        self.outputs.error(kind.__name__, text_of(error), "\n".join(lines))


def start_shell(outputs: Outputs) -> Any:
    config = importlib.import_module("traitlets.config").Config()
    # No database and no thread. `In`, `Out` and %history still have this context's cells.
    config.HistoryManager.enabled = False
    config.HistoryManager.hist_file = ":memory:"
    shell = Shell.instance(config=config, colors="nocolor", displayhook_class=MainResult,
                           display_pub_class=Publisher, exiter=Exit(), separate_out2="")
    shell.outputs = outputs
    shell.set_hook("show_in_pager", show_page, 99)
    return shell


class IPythonCells(PythonCells):
    def __init__(self, outputs: Outputs) -> None:
        self.shell = start_shell(outputs)
        super().__init__(outputs)
        self.shell.loop_runner = self.event_loop.run
        # Images set Agg only to say that there is no display.
        if os.environ.get("MPLBACKEND", "agg").lower() == "agg":
            os.environ["MPLBACKEND"] = INLINE_BACKEND
        setattr(builtins, "input", unless_nobody_types(input))
        setattr(getpass, "getpass", unless_nobody_types(getpass.getpass))
        self.run_startup_files()
        self.first_variables = dict(self.shell.user_ns)

    def run_startup_files(self) -> None:
        for path in sorted(glob.glob(f"{glob.escape(self.shell.profile_dir.startup_dir)}/*")):
            if path.endswith(".py"):
                self.shell.safe_execfile(path, self.shell.user_ns)
            elif path.endswith(".ipy"):
                self.shell.safe_execfile_ipy(path)

    def reset(self) -> None:
        self.shell.reset()
        for name, value in self.first_variables.items():
            self.shell.user_ns.setdefault(name, value)
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)

    def execute(self, code: str) -> None:
        result = self.shell.run_cell(code, store_history=True)
        # IPython only prints some errors, such as that of an unknown magic.
        if result and not result.success and not self.outputs.has_error:
            error = result.error_before_exec or result.error_in_exec
            self.outputs.exception(error.with_traceback(None))
