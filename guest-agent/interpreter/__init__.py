"""The guest's end of the code interpreter, for Python, bash and Jupyter kernels. See main.py.

It needs only Python 3.8. It is not installed in the image: the build joins these files into one
text, which the host passes in a variable. This file comes first, and makes the others importable.
"""

import importlib
import importlib.machinery
import sys
import types
from typing import Any, List, Optional

PACKAGE = "mayfly_interpreter"


class Importer:
    """Compiles a module when it is first imported."""

    def __init__(self, files: List[str]) -> None:
        """Each of `files` is a file's name, a newline and its text."""
        parts = (file.partition(".py\n") for file in files)
        self.sources = {f"{PACKAGE}.{name}": text for name, _, text in parts}

    def find_spec(self, name: str, *_: Any) -> Optional[importlib.machinery.ModuleSpec]:
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader) if name in self.sources else None

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        exec(compile(self.sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


def start(files: List[str]) -> None:
    # A user's json.py in the working directory must not take the place of the library's.
    sys.path[:] = filter(None, sys.path)
    sys.modules[PACKAGE] = package = types.ModuleType(PACKAGE)
    package.__path__ = []
    importer: Any = Importer(files)
    sys.meta_path.insert(0, importer)
    importlib.import_module(f"{PACKAGE}.main").main()
