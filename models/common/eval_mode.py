"""Disables dropout during generation. Threads may overlap, and an interrupt may arrive at any point."""

import threading
from collections.abc import Callable

from torch import nn

_lock = threading.RLock()
_modules_to_restore: dict[object, list[nn.Module]] = {}  # for each call in progress


def run_in_eval_mode[Result](model: nn.Module, function: Callable[[], Result]) -> Result:
    """Returns `function()` with `model` in eval mode. The last call that overlaps restores each module's mode.

    A context manager would not restore the mode after a KeyboardInterrupt in its own `__enter__` or `__exit__`.
    """
    call = object()
    try:
        try:
            _disable_training(model, call)
            return function()
        finally:
            _restore_training(call)
    finally:
        _restore_training(call)  # completes an attempt that was interrupted


def _disable_training(model: nn.Module, call: object) -> None:
    with _lock:
        shared = _get_modules_of_other_calls(call)
        _modules_to_restore[call] = [module for module in model.modules() if module.training or module in shared]
        for module in _modules_to_restore[call]:
            module.training = False


def _restore_training(call: object) -> None:
    """Idempotent: `call` is removed only after all of its modules have been restored."""
    with _lock:
        for module in set(_modules_to_restore.get(call, ())) - _get_modules_of_other_calls(call):
            module.training = True
        _modules_to_restore.pop(call, None)


def _get_modules_of_other_calls(call: object) -> set[nn.Module]:
    return {module for other, modules in _modules_to_restore.items() if other is not call for module in modules}
