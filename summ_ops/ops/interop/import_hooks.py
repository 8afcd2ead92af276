"""Defers a registration until its torch module is imported, because importing one takes longer than `summ_ops` does."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _PostImportFinder:
    """Finds no module itself: it appends the pending callbacks to the execution of a module that another finds."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[], None]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_notify(module: ModuleType) -> None:
            execute(module)
            for callback in self.callbacks.pop(module.__name__, ()):
                callback()

        spec.loader.exec_module = execute_and_notify
        return spec


_finder = _PostImportFinder()
sys.meta_path.insert(0, _finder)


def call_after_import(module_name: str, callback: Callable[[], None]) -> None:
    """Calls `callback` now if `module_name` has been imported, and otherwise at the end of its import."""
    if module_name in sys.modules:
        callback()
    else:
        _finder.callbacks.setdefault(module_name, []).append(callback)
