"""What `torch.nn.Module` asks of a buffer, and the functions of PyTorch that take a general sparse matrix."""

from __future__ import annotations

import functools
import sys
from itertools import islice
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, NoReturn

from spmul._core.arrays import destination, library_named
from spmul._core.errors import ArgumentError, DeviceError, GradientError
from spmul._core.modules import imported
from spmul._core.operand import SparseOperand
from spmul._core.tracing import is_observed, is_parameter
from spmul._general.algebra import converted
from spmul._general.promotion import Kind, general_type, kind_of
from spmul._general.sources import convert
from spmul._general.stored import StoredMatrix, is_followed

if TYPE_CHECKING:
    from typing_extensions import Self


def _is_pytorchs(value: object, class_name: str) -> bool:
    return isinstance(value, getattr(imported("torch"), class_name, ()))


@functools.cache
def _spare_matrices(decorators: Any) -> None:
    mark = decorators.mark_static_address

    def mark_tensors(t: Any, *arguments: Any, **options: Any) -> None:
        if not isinstance(t, ModuleBuffer):
            mark(t, *arguments, **options)

    decorators.mark_static_address = mark_tensors


def _is_module_converting() -> bool:
    """Whether `Module._apply` called `to`, through a function of its own and perhaps a method such as `half`."""
    return not is_observed() and any(
        each.f_code.co_name == "_apply" for each, _ in islice(walk_stack(sys._getframe(2)), 3)
    )


class ModuleBuffer(StoredMatrix):
    """The part of SparseMatrix that lets `register_buffer` take it."""

    __slots__ = ()

    _products = (*SparseOperand._products, "mm", "mv", "spmm", "_sparse_mm")
    is_meta = False

    def __hash__(self) -> int:
        """Dynamo marks the address of each buffer as static, and raises for one that is no tensor.

        It hashes each buffer just before, so this is the moment to tell it otherwise.
        """
        if hasattr(decorators := sys.modules.get("torch._dynamo.decorators"), "mark_static_address"):
            _spare_matrices(decorators)
        return id(self)

    def to(self, device: Any, dtype: Any = None, non_blocking: bool = False, *, framework: str | None = None) -> Self:
        """The matrix on `device`, in `dtype`, and belonging to `framework` ("numpy", "torch" or "cupy").

        None keeps the present one, but a GPU or a type in PyTorch's spelling takes NumPy's matrix to PyTorch.
        As for a tensor, the type may come first. The call always waits.
        """
        matrix = self
        if _is_pytorchs(device, "dtype"):
            device, dtype = None, device
        if str(device) == "meta":
            raise DeviceError("a SparseMatrix cannot go to the meta device; register it once the module has memory")
        names_torch = _is_pytorchs(dtype, "dtype") or (_is_pytorchs(device, "device") and device.type != "cpu")
        if framework is None and names_torch and matrix._library.name == "numpy":
            framework = "torch"
        element = None if dtype is None else general_type(dtype, "dtype")
        if device is not None or framework is not None:
            device = matrix.device if device is None else device
            matrix = matrix._moved(*destination(matrix._library, device, framework))
        matrix = matrix if element is None or element is matrix._type else converted(matrix, element)
        if matrix._lent is not self._lent and is_parameter(self._lent) and _is_module_converting():
            raise GradientError(
                "a module would convert this matrix before its Parameter, which it would then no longer follow; "
                "register the matrix in the module that has the Parameter, or call with_values in forward"
            )
        return matrix

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda" if device is None else device, framework="torch")

    def half(self) -> Self:
        return self.to(None, "float16", framework="torch")

    def bfloat16(self) -> Self:
        return self.to(None, "bfloat16", framework="torch")

    def float(self) -> Self:
        return self.to(None, "float32", framework="torch")

    def double(self) -> Self:
        return self.to(None, "float64", framework="torch")

    def type(self, dtype: Any) -> Self:
        """Takes one of PyTorch's types, or a class of tensor or its name, which also gives the device."""
        model = library_named("torch").empty((0,), self._type, self._gpu).type(dtype)
        return self.to(model.device, model.dtype)

    def share_memory_(self) -> NoReturn:
        """To do nothing would be wrong, since a load in one process would not reach the others."""
        raise DeviceError(
            "a SparseMatrix cannot be in shared memory; call share_memory_() on each of the module's tensors, "
            "and each process will have its own copy of the matrix"
        )

    def dim(self) -> int:
        return self._ndim

    def is_floating_point(self) -> bool:
        return kind_of(self._type) == Kind.real

    def is_complex(self) -> bool:
        return kind_of(self._type) == Kind.complex

    def detach(self) -> Self:
        """The present contents, with no gradient, as PyTorch's. A state dict holds this."""
        matrix = self._moved(library_named("torch"), self._gpu)
        contents = matrix._shared[0]
        if contents.values is not None:
            contents = contents._replace(values=None if contents.is_stored else contents.values.detach().clone())
        return matrix._view([contents], matrix._operation, matrix._layout, matrix._ndim)

    def copy_(self, source: Any) -> Self:
        """Takes the pattern and the values of a matrix of its shape, and keeps its own type and device."""
        source = convert(type(self), source)
        if source.shape != self.shape:
            raise ArgumentError(f"source is {list(source.shape)}; expected {list(self.shape)}")
        source = source.detach()._moved(self._library, self._gpu).to(None, self.dtype)
        # Values that were computed have no optimizer, and copies of the matrix share them.
        if not (is_followed(followed := self._lent) and followed.is_leaf):  # type: ignore[union-attr]
            self._replace(source)
            return self
        if source.nnz != self.nnz:
            raise ArgumentError(f"source has {source.nnz} entries; expected {self.nnz}, as the Parameter has")
        unviewed = source._view(source._shared, source._operation ^ self._operation, source._layout)
        followed.copy_(unviewed.values)  # type: ignore[union-attr]
        self._shared[0] = unviewed._with(followed)._shared[0]
        return self
