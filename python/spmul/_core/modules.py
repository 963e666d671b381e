"""Finds a package only if the program has imported it, since `import spmul` imports no framework."""

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_found = types.SimpleNamespace()


def untraced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, with no import: Dynamo runs the function once, and does not trace it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@untraced  # `sys.modules` changes during a trace, and guards on it cannot be saved.
def _find(name: str, attribute: str) -> bool:
    vars(_found)[attribute] = module = sys.modules.get(name)
    return module is not None


def imported(name: str) -> Any:
    """The module, or None."""
    attribute = name.replace(".", "_")
    return getattr(_found, attribute) if _find(name, attribute) else None
