"""Handle, descriptor and plan classes in the manner of cuSPARSELt, over addresses such as `tensor.data_ptr()`.

A is the 2:4 operand. Addresses may be on a GPU or the CPU, and nothing can check the sizes of their buffers. A stream
is a cudaStream_t as an integer, a PyTorch or CuPy stream, or None for the default stream.
"""

from __future__ import annotations

from typing import Any, Generic, NamedTuple, TypeVar

from spmul._core.arrays import Type, type_of
from spmul._core.errors import ArgumentError, DTypeError, choose
from spmul._structured.weight import packed_bytes
from spmul.compat import _addresses
from spmul.compat._checks import integer, require_product_shapes

__all__ = [
    "CUSPARSELT_PRUNE_SPMMA_STRIP",
    "CUSPARSELT_PRUNE_SPMMA_TILE",
    "CUSPARSELT_SPARSE_FORMAT_STOC_2_4",
    "cusparseLtHandle",
    "cusparseLtMatDescriptor",
    "cusparseLtMatmul",
    "cusparseLtMatmulAlgSelection",
    "cusparseLtMatmulDescriptor",
    "cusparseLtMatmulPlan",
    "cusparseLtSpMMCompress",
    "cusparseLtSpMMCompressedSize",
    "cusparseLtSpMMPrune",
]

CUSPARSELT_PRUNE_SPMMA_TILE = 0
CUSPARSELT_PRUNE_SPMMA_STRIP = 1
CUSPARSELT_SPARSE_FORMAT_STOC_2_4 = 0

_NATIVE_METHODS = {CUSPARSELT_PRUNE_SPMMA_STRIP: 0, CUSPARSELT_PRUNE_SPMMA_TILE: 1}

State = TypeVar("State")
Self = TypeVar("Self", bound="_Object[Any]")


def _address(value: int, name: str) -> int:
    if hasattr(value, "data_ptr"):
        raise DTypeError(f"{name} is a {type(value).__name__}; expected its address, {name}.data_ptr()")
    return integer(value, name, 1)


def _stream(stream: Any) -> int:
    return 0 if stream is None else integer(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)), "stream")


class _Matrix(NamedTuple):
    rows: int
    cols: int
    strides: tuple[int, int]
    type: Type

    def _buffer(self, address: int, name: str) -> tuple[Any, ...]:
        address = _address(address, name)
        return address, _addresses.UNKNOWN_BYTES, self.type, _addresses.device_of(address)

    def dense(self, address: int, name: str) -> _addresses.Dense:
        return _addresses.Dense(*self._buffer(address, name), self.rows, self.cols, *self.strides)

    def packed(self, address: int, name: str) -> _addresses.Packed:
        return _addresses.Packed(*self._buffer(address, name), rows=self.rows, cols=self.cols)


class _Product(NamedTuple):
    a: _Matrix
    b: _Matrix
    c: _Matrix
    d: _Matrix


class _Object(Generic[State]):
    """Usable from `init`, which returns the object, until `destroy`. It owns no memory."""

    _state: State | None = None

    def _start(self: Self, state: Any) -> Self:
        self._state = state
        return self

    def destroy(self) -> None:
        self._state = None

    @classmethod
    def _read(cls, given: object, name: str) -> State:
        if not isinstance(given, cls):
            raise DTypeError(f"{name} is a {type(given).__name__}; expected a {cls.__name__}")
        if given._state is None:
            raise ArgumentError(f"{name} was never initialised, or has been destroyed; call its init first")
        return given._state


class cusparseLtHandle(_Object[bool]):
    """Serves every thread and device."""

    def init(self) -> cusparseLtHandle:
        return self._start(True)


class cusparseLtMatDescriptor(_Object[_Matrix]):
    """The shape and layout of a matrix, before any compression."""

    def init(self, rows: int, cols: int, ld: int, alignment: int, dtype: Any, order: str) -> cusparseLtMatDescriptor:
        """`order` is "row" or "col". Any sizes will do, and only a compressed matrix needs aligning, to 16 bytes."""
        rows, cols = integer(rows, "rows", 1), integer(cols, "cols", 1)
        integer(alignment, "alignment", 1)
        is_row_major = choose("order", order, {"row": True, "col": False})
        ld = integer(ld, "ld", cols if is_row_major else rows)
        return self._start(_Matrix(rows, cols, (ld, 1) if is_row_major else (1, ld), type_of(dtype)))


class cusparseLtMatmulDescriptor(_Object[_Product]):
    """The operands of D = alpha A B + beta C."""

    def init(
        self,
        handle: cusparseLtHandle,
        matA: cusparseLtMatDescriptor,
        matB: cusparseLtMatDescriptor,
        matC: cusparseLtMatDescriptor,
        matD: cusparseLtMatDescriptor,
        compute_type: Any,
    ) -> cusparseLtMatmulDescriptor:
        """Sums are in int32 for int8, and otherwise in fp32 even if `compute_type` is fp16."""
        cusparseLtHandle._read(handle, "handle")
        given = {"matA": matA, "matB": matB, "matC": matC, "matD": matD}
        a, b, c, d = (cusparseLtMatDescriptor._read(matrix, name) for name, matrix in given.items())
        require_product_shapes((a.rows, a.cols), (b.rows, b.cols), C=(c.rows, c.cols), D=(d.rows, d.cols))
        if b.type != a.type:
            raise DTypeError(f"matB has type {b.type}; expected matA's, {a.type}")
        sums = (Type.int32,) if a.type is Type.int8 else (Type.float32, Type.float16)
        if type_of(compute_type, "compute_type") not in sums:
            raise DTypeError(f"compute_type is {compute_type}; expected {sums[0]} for {a.type}")
        return self._start(_Product(a, b, c, d))


class cusparseLtMatmulAlgSelection(_Object[bool]):
    """Holds nothing: spmul chooses the kernel at each call."""

    def init(
        self, handle: cusparseLtHandle, matmul: cusparseLtMatmulDescriptor, sparse_format: int
    ) -> cusparseLtMatmulAlgSelection:
        cusparseLtHandle._read(handle, "handle")
        cusparseLtMatmulDescriptor._read(matmul, "matmul")
        if sparse_format != CUSPARSELT_SPARSE_FORMAT_STOC_2_4:
            raise ArgumentError(f"sparse_format is {sparse_format!r}; expected CUSPARSELT_SPARSE_FORMAT_STOC_2_4")
        return self._start(True)


class cusparseLtMatmulPlan(_Object[_Product]):
    """Serves any number of weights of its shape, on any thread."""

    def init(
        self, handle: cusparseLtHandle, matmul: cusparseLtMatmulDescriptor, alg_sel: cusparseLtMatmulAlgSelection
    ) -> cusparseLtMatmulPlan:
        cusparseLtHandle._read(handle, "handle")
        cusparseLtMatmulAlgSelection._read(alg_sel, "alg_sel")
        return self._start(cusparseLtMatmulDescriptor._read(matmul, "matmul"))


def _weight(handle: cusparseLtHandle, matA: cusparseLtMatDescriptor) -> _Matrix:
    cusparseLtHandle._read(handle, "handle")
    return cusparseLtMatDescriptor._read(matA, "matA")


def cusparseLtSpMMPrune(
    handle: cusparseLtHandle,
    matA: cusparseLtMatDescriptor,
    a_in: int,
    a_out: int,
    prune_alg: int = CUSPARSELT_PRUNE_SPMMA_TILE,
    stream: Any = None,
) -> None:
    """Prunes A to 2:4 along its rows. `a_out` may be `a_in`."""
    if not isinstance(matA, cusparseLtMatDescriptor):
        raise DTypeError(
            f"matA is a {type(matA).__name__}, and a bare pointer has no shape; call "
            "cusparseLtSpMMPrune(handle, matA, a_in, a_out, CUSPARSELT_PRUNE_SPMMA_TILE, stream)"
        )
    a, method = _weight(handle, matA), _NATIVE_METHODS[integer(prune_alg, "prune_alg", 0, 1)]
    _addresses.prune(a.dense(a_in, "a_in"), a.dense(a_out, "a_out"), method, _stream(stream))


def cusparseLtSpMMCompressedSize(handle: cusparseLtHandle, matA: cusparseLtMatDescriptor) -> int:
    """The bytes that `cusparseLtSpMMCompress` writes."""
    a = _weight(handle, matA)
    return packed_bytes((a.rows, a.cols), a.type)


def cusparseLtSpMMCompress(
    handle: cusparseLtHandle, matA: cusparseLtMatDescriptor, a: int, packed: int, stream: Any = None
) -> None:
    """Waits for the stream. A matrix that is not pruned raises PatternError."""
    matrix = _weight(handle, matA)
    _addresses.compress(matrix.dense(a, "a"), matrix.packed(packed, "packed"), _stream(stream))


def cusparseLtMatmul(
    handle: cusparseLtHandle,
    plan: cusparseLtMatmulPlan,
    packed: int,
    b: int,
    c: int,
    d: int,
    workspace: int | None = None,
    stream: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """D = alpha A B + beta C. `c` may be `d`, and is not read while beta is 0. No workspace is needed."""
    cusparseLtHandle._read(handle, "handle")
    product = cusparseLtMatmulPlan._read(plan, "plan")
    addend = product.c.dense(c, "c") if beta else None
    operands = product.a.packed(packed, "packed"), product.b.dense(b, "b"), addend, product.d.dense(d, "d")
    _addresses.matmul(*operands, alpha, beta, _stream(stream))
