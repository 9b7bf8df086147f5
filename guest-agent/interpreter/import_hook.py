"""Adapts a library when a cell first imports it, so that other cells do not pay for it."""

import importlib.machinery
import sys
from typing import Any, Callable


class ImportHook:
    def __init__(self, name: str, adapt: Callable[[Any], None]) -> None:
        self.name = name
        self.adapt = adapt

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = name == self.name and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_adapt(module: Any) -> None:
            load(module)
            self.adapt(module)

        spec.loader.exec_module = load_and_adapt
        return spec


def after_import(name: str, adapt: Callable[[Any], None]) -> None:
    hook: Any = ImportHook(name, adapt)
    sys.meta_path.insert(0, hook)
