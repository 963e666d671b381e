"""The slot interface of the `spmm` extension: `from spmul.compat import spmm` replaces `import spmm`.

A slot holds the shapes of C[b] = A B[b] and one compressed A. Tensors are fp32, fp16, bf16 or int8, on a GPU or the
CPU. Calls run on the current stream and record no gradient. They return 0, and raise an error if they fail.
"""

import dataclasses
import math
import sys
import warnings
from typing import NamedTuple

import spmul
from spmul._core.arrays import Array, Type, device_name, library_of, type_of
from spmul._core.errors import ArgumentError, DeviceError, DTypeError
from spmul._core.machine import gpu_info
from spmul.compat._checks import integer, require_product_shapes

__all__ = [
    "checkCusparseLt",
    "checkPrunned",
    "compressMatrix",
    "initSpmmDescriptor",
    "initSpmmNum",
    "pruneMatrix",
    "searchKernel",
    "spmm",
]

_MOST_SLOTS = 2**31 - 1


class _Layout(NamedTuple):
    batches: int
    rows: int
    cols: int
    ld: int

    def view(self, tensor: Array, name: str) -> Array:
        """`tensor` as [..., rows, cols], without a copy."""
        tensor = library_of(tensor, name).detached(tensor)
        batches, rows, cols, ld = self
        if tuple(tensor.shape) in ((batches * rows * ld,), (batches * rows, ld)):
            tensor = tensor.reshape(batches, rows, ld)
        if math.prod(tensor.shape[:-2]) != batches or tuple(tensor.shape[-2:]) not in ((rows, cols), (rows, ld)):
            expected = [batches, rows, ld] if batches > 1 else [rows, ld]
            raise ArgumentError(f"{name} is {list(tensor.shape)}; the slot's descriptor expects {expected}")
        return (tensor.reshape(tensor.shape[-2:]) if batches == 1 else tensor)[..., :cols]


@dataclasses.dataclass
class _Slot:
    a: _Layout
    b: _Layout
    c: _Layout
    weight: spmul.Sparse24 | None = None
    plan: spmul.Plan | None = None


@dataclasses.dataclass
class _Table:
    size: int = 0
    slots: dict[int, _Slot] = dataclasses.field(default_factory=dict)

    def checked(self, index: int) -> int:
        if self.size == 0:
            raise ArgumentError("there are no slots; call initSpmmNum first")
        return integer(index, "index", 0, self.size - 1)

    def __getitem__(self, index: int) -> _Slot:
        slot = self.slots.get(self.checked(index))
        if slot is None:
            raise ArgumentError(f"slot {index} has no descriptor; call initSpmmDescriptor first")
        return slot


_table = _Table()


def _layout(name: str, batches: int, rows: int, cols: int, ld: int) -> _Layout:
    cols = integer(cols, f"num_{name}_cols", 1)
    return _Layout(batches, integer(rows, f"num_{name}_rows", 1), cols, integer(ld, f"ld{name.lower()}", cols))


def _is_fp32(tensor: Array) -> bool:
    return type_of(tensor.dtype, "the type of A") is Type.float32


def _may_use_tf32(weight: spmul.Sparse24) -> bool:
    torch = sys.modules.get("torch")
    if weight.pattern != "1:2" or torch is None:
        return False
    return getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "tf32"


def _operands(index: int, B: Array, C: Array) -> tuple[_Slot, spmul.Sparse24, Array, Array]:
    slot = _table[index]
    if slot.weight is None:
        raise ArgumentError(f"slot {index} has no weight; call compressMatrix first")
    return slot, slot.weight, slot.b.view(B, "B"), slot.c.view(C, "C")


def initSpmmNum(num: int) -> int:
    """Makes the slots 0 to `num` - 1. Those that exist stay as they are, and any beyond them are freed."""
    _table.size = integer(num, "num", 0, _MOST_SLOTS)
    _table.slots = {index: slot for index, slot in _table.slots.items() if index < num}
    return 0


def checkCusparseLt() -> int:
    """2 if PyTorch has a GPU that spmul cannot multiply on, else 0. CPU tensors always work."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        return 0
    try:
        return 0 if gpu_info().compute_capability >= 80 else 2
    except DeviceError:
        return 2


def initSpmmDescriptor(
    index: int,
    num_batches: int,
    num_A_rows: int,
    num_A_cols: int,
    lda: int,
    num_B_rows: int,
    num_B_cols: int,
    ldb: int,
    num_C_rows: int,
    num_C_cols: int,
    ldc: int,
) -> int:
    """Gives a slot its row-major shapes, and frees any weight that it had. One A serves every batch."""
    index, batches = _table.checked(index), integer(num_batches, "num_batches", 1)
    a = _layout("A", 1, num_A_rows, num_A_cols, lda)
    b = _layout("B", batches, num_B_rows, num_B_cols, ldb)
    c = _layout("C", batches, num_C_rows, num_C_cols, ldc)
    require_product_shapes((a.rows, a.cols), (b.rows, b.cols), C=(c.rows, c.cols))
    _table.slots[index] = _Slot(a, b, c)
    return 0


def pruneMatrix(index: int, A: Array, A_prunned: Array) -> int:
    """Keeps the two largest of each four along a row, or in fp32 the larger of each two. `A_prunned` may be `A`."""
    layout = _table[index].a
    source, target = layout.view(A, "A"), layout.view(A_prunned, "A_prunned")
    if target.dtype != source.dtype:
        raise DTypeError(f"A_prunned has type {target.dtype}; expected A's, {source.dtype}")
    here, there = (device_name(library_of(tensor).gpu(tensor)) for tensor in (source, target))
    if here != there:
        raise DeviceError(f"A_prunned is on {there}, but A is on {here}; expected one device")
    target[...] = spmul.prune(source, pattern="1:2" if _is_fp32(source) else "2:4")
    return 0


def checkPrunned(index: int, A_prunned: Array) -> int:
    """0 if the matrix is 2:4, as every 1:2 matrix is. Otherwise 1, with a warning."""
    if spmul.is_pruned(_table[index].a.view(A_prunned, "A_prunned")):
        return 0
    warnings.warn(f"the matrix for slot {index} has more than two nonzeros in a group of four", stacklevel=2)
    return 1


def compressMatrix(index: int, A_prunned: Array) -> int:
    """Keeps a compressed copy in the slot, and frees the one before. A matrix that is not 2:4 raises PatternError."""
    slot = _table[index]
    values = slot.a.view(A_prunned, "A_prunned")
    suits_tf32 = _is_fp32(values) and spmul.is_pruned(values, pattern="1:2")
    slot.weight = spmul.compress(values, pattern="1:2" if suits_tf32 else "2:4")
    return 0


def spmm(index: int, B: Array, C: Array) -> int:
    """C[b] = A B[b]. A 1:2 fp32 weight runs in TF32 only if PyTorch's own matrix products may."""
    slot, weight, b, c = _operands(index, B, C)
    spmul.matmul(weight, b, out=c, plan=slot.plan, fast=_may_use_tf32(weight))
    return 0


def searchKernel(index: int, B: Array, C: Array) -> int:
    """Finds the fastest kernel for the slot's later calls, and then does what `spmm` does."""
    slot, weight, b, c = _operands(index, B, C)
    slot.plan = spmul.tune(b.swapaxes(-1, -2), weight, out=c.swapaxes(-1, -2), fast=_may_use_tf32(weight))
    return spmm(index, B, C)
