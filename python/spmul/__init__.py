"""Sparse matrix multiplication on GPUs and CPUs, for the arrays of NumPy, PyTorch and CuPy."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from spmul._core.activation import Activation
from spmul._core.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    FormatError,
    GradientError,
    InternalError,
    MissingExtraError,
    OutOfMemoryError,
    PatternError,
    PlanWarning,
)
from spmul._core.log import set_log
from spmul._core.machine import version as _version
from spmul._general.matrix import SparseMatrix, as_sparse
from spmul._general.sampling import sddmm
from spmul._io.checkpoint import load, save
from spmul._io.matrices import read_matrix, write_matrix
from spmul._matmul import matmul
from spmul._structured.grouped import grouped_linear
from spmul._structured.linear import explain, linear, tune
from spmul._structured.plan import Plan
from spmul._structured.weight import Sparse24, compress, is_pruned, prune, quantize

__version__ = _version()

__all__ = [
    "Activation",
    "ArgumentError",
    "DTypeError",
    "DeviceError",
    "Error",
    "FormatError",
    "GradientError",
    "InternalError",
    "MissingExtraError",
    "OutOfMemoryError",
    "PatternError",
    "Plan",
    "PlanWarning",
    "Sparse24",
    "SparseMatrix",
    "as_sparse",
    "compress",
    "explain",
    "grouped_linear",
    "is_pruned",
    "linear",
    "load",
    "matmul",
    "prune",
    "quantize",
    "read_matrix",
    "save",
    "sddmm",
    "set_log",
    "tune",
    "write_matrix",
]


def __getattr__(name: str) -> _ModuleType:
    """The subpackages that need PyTorch are imported on first use."""
    if name not in ("compat", "models", "torch"):
        raise AttributeError(f"module 'spmul' has no attribute {name!r}")
    return _importlib.import_module(f"spmul.{name}")
