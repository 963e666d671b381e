"""Modules that come late, since `import spmul` imports no framework."""

import importlib
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_found = types.SimpleNamespace()
_loaded: set[str] = set()

# A child that is forked in the middle of another thread's import would wait for that import for ever.
importing = threading.RLock()
os.register_at_fork(before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release)


def untraced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, with no import: Dynamo runs the function once, and does not trace it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@untraced  # `sys.modules` changes during a trace, and guards on it cannot be saved.
def _find(name: str, attribute: str) -> bool:
    vars(_found)[attribute] = module = sys.modules.get(name)
    return module is not None


@untraced
def load(name: str) -> bool:
    """Comes before an import statement in a function. The statement stays, since Dynamo can trace only that."""
    if name not in _loaded:
        with importing:
            importlib.import_module(name)
        _loaded.add(name)
    return True


def imported(name: str) -> Any:
    """The module if the program has imported it, or None."""
    attribute = name.replace(".", "_")
    return getattr(_found, attribute) if _find(name, attribute) else None
