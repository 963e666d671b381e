"""One way to describe, allocate and move the arrays of NumPy, PyTorch and CuPy. Neither of the last two is imported
until the caller has used it or asks for it."""

from spmul._core.arrays.library import Array, Description, Gpu, Library, device_name
from spmul._core.arrays.registry import destination, find_library, library_named, library_of, move
from spmul._core.arrays.types import Type, type_of

__all__ = [
    "Array",
    "Description",
    "Gpu",
    "Library",
    "Type",
    "destination",
    "device_name",
    "find_library",
    "library_named",
    "library_of",
    "move",
    "type_of",
]
