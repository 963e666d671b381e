"""Optional packages, and what to say when one is missing."""

import importlib
import importlib.util
from typing import Any

from spmul._core.errors import MissingExtraError
from spmul._core.modules import importing

_EXTRAS = {
    "PIL": "models",
    "datasets": "models",
    "matplotlib": "bench",
    "safetensors": "models",
    "scipy": "scipy",
    "torch": "torch",
    "transformers": "models",
}


def is_installed(package: str) -> bool:
    """Whether a top-level package can be imported, without the cost of importing it."""
    return importlib.util.find_spec(package) is not None


def install_command(package: str) -> str:
    if package == "cupy":
        return "pip install cupy-cuda13x (or cupy-cuda12x)"
    return f"pip install 'spmul[{_EXTRAS[package]}]'" if package in _EXTRAS else f"pip install {package}"


def require(module: str, purpose: str) -> Any:
    """Imports `module`, or says that `purpose` needs it and which extra has it."""
    package = module.partition(".")[0]
    try:
        with importing:
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingExtraError(f"{purpose} needs {package}: {install_command(package)}", name=package) from None
