"""What Python cells have with or without IPython. They run in this process."""

import abc
import builtins
import contextlib
import gc
import os
import signal
import site
import sys
import types
from importlib import machinery
from typing import Any, Iterator, List

from .event_loop import EventLoop
from .import_hook import after_import
from .language import Language, Variables
from .outputs import Outputs

# Python rewrites a function's code during its first calls. In a clone, each write copies a page.
REHEARSAL_ROUNDS = 10

# Once another module is __main__, nothing else would keep the names of __init__.py alive.
first_module = sys.modules["__main__"]


@contextlib.contextmanager
def variables(env: Variables) -> Iterator[None]:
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


def extend_path() -> None:
    """Adds the working directory after the standard library, as Jupyter does. Also adds the folder
    that the user's first `pip install` will make, so that its packages need no restart."""
    folders = [""]
    if site.ENABLE_USER_SITE and site.USER_SITE and site.USER_SITE not in sys.path:
        folders.append(site.USER_SITE)
        # Python would remember that the folder is missing. This finder looks each time.
        sys.path_importer_cache[site.USER_SITE] = machinery.FileFinder(
            site.USER_SITE, (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES))
    at = next((index for index, folder in enumerate(sys.path)
               if folder.endswith(("site-packages", "dist-packages"))), len(sys.path))
    sys.path[at:at] = folders


def show_pil_images(image_show: Any) -> None:
    """PIL would prefer a desktop's viewer, if the image has one."""
    def show(image: Any, **_: Any) -> bool:
        getattr(builtins, "display")(image)
        return True

    image_show.register(types.SimpleNamespace(show=show), 0)


class PythonCells(Language):
    def __init__(self, outputs: Outputs) -> None:
        self.outputs = outputs
        self.event_loop = EventLoop()
        extend_path()
        after_import("PIL.ImageShow", show_pil_images)

    @abc.abstractmethod
    def execute(self, code: str) -> None:
        """Runs the code and shows its results."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forgets all cells and their variables."""

    def run(self, code: str, env: Variables) -> None:
        if "asyncio" in code:
            self.event_loop.make_current()
        try:
            with variables(env):
                self.execute(code)
        finally:
            # The cell may have set a handler of its own.
            signal.signal(signal.SIGINT, self.outputs.channel.on_interrupt)

    def idle(self, requests: int) -> None:
        self.event_loop.run_until_readable(requests)

    def reseed(self) -> None:
        """Covers the generators that a process has without asking."""
        modules: Any = sys.modules
        for name in ("random", "numpy.random"):
            if name in modules:
                modules[name].seed()
        if "_ssl" in modules:
            modules["_ssl"].RAND_add(os.urandom(48), 48.0)
        if "tempfile" in modules:
            modules["tempfile"]._name_sequence = None

    def rehearsal(self) -> List[str]:
        cells = ["1 / 0", "[{'a': 'b'}]"]
        if "pandas" in sys.modules:
            cells.append("import pandas; pandas.DataFrame({'a': [1.5]})")
        if "matplotlib.pyplot" in sys.modules:
            cells.append("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")
        return cells + ["x = 1; print(x); x"] * REHEARSAL_ROUNDS

    def end_rehearsal(self) -> None:
        self.reset()
        # A collection in a clone would write to every object that it visits.
        gc.collect()
        gc.freeze()
